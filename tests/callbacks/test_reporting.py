import html
import json
import math
import re

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_amp_guard._frontends.callbacks.base import Monitors
from lightning_amp_guard._incident import Incident, from_record
from lightning_amp_guard._monitors import board
from lightning_amp_guard._plan import Plan
from tests.callbacks.support import Model, Reporter, batches, events, fit

INCIDENT = Incident(
    step=1, cause="overflow", action="promoted", module="net.0", plan=Plan({"net.0": "float32"}), details=("a", "b")
)


class Announces(L.Callback):
    def __init__(self, *incidents):
        self.incidents = incidents

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        for incident in self.incidents:
            if incident.step == batch_idx:
                Monitors(model).on_incident(incident, batch)


def report(*incidents, save_batch=False, **options):
    return fit(Model(), [Reporter(save_batch=save_batch), Announces(*incidents)], 3, precision="32-true", **options)


def records(folder):
    lines = (folder / "amp_guard" / "incidents.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def texts(folder):
    logged = events(folder).Tensors(f"{board.INCIDENTS}/text_summary")
    return {event.step: event.tensor_proto.string_val[0].decode() for event in logged}


def test_is_on_disk_before_the_step_ends(tmp_path):
    class Checks(L.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            if batch_idx == 1:
                (record,) = records(tmp_path)
                assert (record["version"], record["message"], record["batch"]) == (2, str(INCIDENT), None)
                assert from_record(record) == INCIDENT
                assert str(INCIDENT) in texts(tmp_path)[1]

    fit(Model(), [Reporter(), Announces(INCIDENT), Checks()], 3, logs=tmp_path)


def test_json_is_strict(tmp_path):
    report(Incident(step=0, cause="data", action="skipped", magnitude=math.inf, error=math.nan), logs=tmp_path)
    (record,) = records(tmp_path)
    assert (record["magnitude"], record["error"]) == ("Infinity", "NaN")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("__init__*a*_b_ [x](y) | <img src=x> &amp;", None),
        ("a\n```\n# title\n````\n</code></pre><b>", None),
        ("层\x00\x02\r\u202e\ud800", "层\\x00\\x02\\r\\u202e\\ud800"),
    ],
)
@pytest.mark.filterwarnings("ignore:html5lib's sanitizer is deprecated")
def test_names_stay_literal(tmp_path, name, shown):
    from tensorboard.plugin_util import markdown_to_safe_html

    report(Incident(step=0, cause="overflow", action="reported", module=name), logs=tmp_path)
    page = markdown_to_safe_html(texts(tmp_path)[0])
    assert re.findall("<[^>]*>", page) == ["<pre>", "<code>", "</code>", "</pre>"]
    assert (shown or name) in html.unescape(page)
    assert records(tmp_path)[0]["module"] == name


def test_two_incidents_of_one_step_both_show(tmp_path):
    other = Incident(step=1, cause="data", action="skipped")
    report(INCIDENT, other, logs=tmp_path)
    assert str(INCIDENT) in texts(tmp_path)[1] and str(other) in texts(tmp_path)[1]
    assert len(records(tmp_path)) == 2


def test_without_a_logger_the_incident_log_begins_with_the_first_incident(tmp_path):
    report(default_root_dir=tmp_path)
    assert not list(tmp_path.iterdir())
    report(INCIDENT, default_root_dir=tmp_path)
    assert len(records(tmp_path)) == 1


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_uses_the_runs_own_folder(tmp_path, logger):
    report(INCIDENT, logger=logger(tmp_path, name="run"))
    assert records(tmp_path / "run" / "version_0")


def test_saves_the_batch_and_not_its_data_set(tmp_path):
    data = batches(1000)
    for _ in range(2):
        report(INCIDENT, save_batch=True, default_root_dir=tmp_path, data=data, max_steps=2)
    files = [tmp_path / "amp_guard" / record["batch"] for record in records(tmp_path)]
    assert [file.name for file in files] == ["batch-step1-rank0.pt", "batch-step1-rank0-2.pt"]
    assert torch.equal(torch.load(files[0], weights_only=True), data.dataset[1])
    assert files[0].stat().st_size < 5000


def test_a_batch_that_cannot_be_saved_does_not_cost_the_record(tmp_path):
    reporter = Reporter(save_batch=True)
    trainer = fit(Model(), [reporter], 1, default_root_dir=tmp_path)
    with pytest.warns(UserWarning, match="failing batch"):
        reporter.on_guard_incident(trainer, trainer.lightning_module, INCIDENT, {"transform": lambda x: x})
    assert records(tmp_path)[0]["batch"] is None


def test_a_torn_line_does_not_spoil_the_next(tmp_path):
    file = tmp_path / "amp_guard" / "incidents.jsonl"
    file.parent.mkdir()
    file.write_text('{"version": 1, "st')
    report(INCIDENT, default_root_dir=tmp_path)
    assert json.loads(file.read_text().splitlines()[1])["step"] == 1


def test_an_unwritable_folder_costs_a_warning(tmp_path):
    (tmp_path / "amp_guard").write_text("in the way")
    with pytest.warns(UserWarning, match="writing to incidents.jsonl failed"):
        assert report(INCIDENT, logs=tmp_path).global_step == 3
    assert texts(tmp_path)
