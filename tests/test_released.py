"""What earlier releases wrote still opens. Commit 1baa1c2 wrote the files named v1, and e314795 those named v2."""

import copy
import json
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import lightning_amp_guard
from lightning_amp_guard import GuardedPrecision, Incident, LossScaleMonitor, Plan
from lightning_amp_guard._incident import from_record
from tests.models import QUIET, Regressor, batches, count_updates, guarded

FIXTURES = Path(__file__).parent / "fixtures"
PLAN = {"head": torch.float32, "stem": torch.float32}


@pytest.fixture
def pickles():
    return torch.load(FIXTURES / "pickles_v1.pt", weights_only=False)


def test_a_model_with_a_plan_and_sampling_hooks(pickles):
    model = pickles["model"]
    with torch.autocast("cpu", torch.float16):
        assert [layer(torch.ones(4)).dtype for layer in model] == [torch.float32, torch.float16]


def test_a_plan_incidents_and_an_error(pickles):
    assert type(pickles["plan"]) is Plan and pickles["plan"] == PLAN
    overflow, data = pickles["incidents"]
    assert type(overflow) is Incident and overflow.plan == PLAN
    assert str(overflow).startswith("amp-guard, step 3: fp16 overflow in stem (Linear), forward\n  addmm at")
    assert (pickles["error"].incident, pickles["error"].reason) == (data, "Stopped.")


def test_a_plugin_and_monitors_go_on_where_they_were():
    """Some libraries keep the Trainer's arguments among their hyperparameters, and so in their checkpoints."""
    saved = torch.load(FIXTURES / "pickled_plugin_v1.pt", weights_only=False)
    plugin, (scales, ranges, detector) = pickle.loads(pickle.dumps((saved["plugin"], saved["monitors"])))
    assert type(plugin) is GuardedPrecision and plugin.plan == PLAN and plugin.scaler.get_scale() == 512
    assert (scales.collapse_below, scales.skipped_updates, ranges.top_k, detector.on_fault) == (0.5, {0: 1}, 3, "warn")
    assert ranges.ranges["stem"].activation.peak > 1
    trainer = guarded(plugins=[plugin], callbacks=[scales, ranges, detector], **QUIET)
    trainer.fit(Regressor(), batches(hot=[3]))
    assert [incident.cause for incident in plugin.incidents] == ["overflow", "data"]
    assert count_updates(trainer) == [(15, 1)]


def test_the_state_of_a_checkpoint_migrates_whole():
    old = torch.load(FIXTURES / "checkpoint_v1.ckpt", weights_only=True)["GuardedPrecision"]
    plugin = GuardedPrecision()
    plugin.load_state_dict(old)
    new = plugin.state_dict()
    assert new["version"] == 2
    del old["audit"]["second_looks"]  # Audits no longer take any.
    old["incidents"] = [incident | {"dtype": "fp16"} for incident in old["incidents"]]
    assert {key: new[key] for key in old} == old | {"version": 2}


def test_a_version_1_plan_keeps_every_entry():
    old = torch.load(FIXTURES / "checkpoint_v1.ckpt", weights_only=True)["GuardedPrecision"]
    training = {"": "float32", "a": "float16", "a.b": "bfloat16", "c": "float32"}
    plugin = GuardedPrecision()
    plugin.load_state_dict(old | {"training_plan": training, "plan": training | {"a.d": "float32"}})
    assert (plugin.training_plan, plugin.plan) == (Plan(training), Plan(training | {"a.d": "float32"}))


def test_the_incident_log_and_the_plan_file():
    for record in map(json.loads, (FIXTURES / "incidents_v1.jsonl").read_text().splitlines()):
        assert str(from_record(record)) == record["message"]
    assert Plan.load(FIXTURES / "plan_v1.json")


@pytest.fixture(params=["as written", "pickled again", "copied"])
def pickles_v2(request):
    saved = torch.load(FIXTURES / "pickles_v2.pt", weights_only=False)
    return {"pickled again": pickle.loads(pickle.dumps(saved)), "copied": copy.deepcopy(saved)}.get(
        request.param, saved
    )


def test_version_2_of_a_plugin_and_monitors_opens_whole(pickles_v2):
    plugin, (scales, ranges, detector) = pickles_v2["plugin"], pickles_v2["monitors"]
    assert [part.state_dict() for part in (plugin, scales, ranges)] == pickles_v2["states"]
    assert (scales.collapse_below, ranges.top_k, detector.save_batch) == (0.5, 3, True)
    assert ranges.ranges["stem"].activation.peak > 1
    assert [incident.cause for incident in pickles_v2["detector"].incidents] == ["data"]
    trainer = guarded(plugins=[plugin], callbacks=[scales, ranges, detector])
    trainer.fit(Regressor(), batches(hot=[3]))
    assert (len(plugin.incidents), count_updates(trainer)) == (2, [(15, 1)])


def test_version_2_of_a_plugin_of_the_other_namespace(pickles_v2):
    import pytorch_lightning

    plugin = pickles_v2["legacy_plugin"]
    assert isinstance(plugin, pytorch_lightning.plugins.MixedPrecision) and plugin.precision == "bf16-mixed"


def test_version_2_of_values_and_of_models_with_a_plan(pickles_v2):
    assert pickles_v2["plan"] == Plan({"stem": "float32", "head": "float32-strict"})
    assert [incident.cause for incident in pickles_v2["incidents"]] == ["overflow", "data"]
    assert pickles_v2["error"].incident == pickles_v2["incidents"][1]
    first, (strict, spared), last = pickles_v2["model"]
    with torch.autocast("cpu", torch.float16):
        dtypes = [layer(torch.ones(4)).dtype for layer in (first, strict, spared, last)]
    assert dtypes == [torch.float32, torch.float32, torch.float16, torch.float16]
    assert pickles_v2["half_model"](torch.ones(4).half()).dtype == torch.float16


def test_pickles_hold_only_public_names(pickles_v2):
    names = [name for op, name, _ in pickletools.genops(pickle.dumps(pickles_v2, 2)) if op.name == "GLOBAL"]
    ours = {name for name in names if name.startswith("lightning_amp_guard")}
    assert ours and ours <= {f"lightning_amp_guard {name}" for name in lightning_amp_guard.__all__}


class Labelled(LossScaleMonitor):
    def __init__(self, label):
        super().__init__(collapse_below=0.25)
        self._label = label


def test_a_subclass_keeps_its_own_attributes():
    twin = pickle.loads(pickle.dumps(Labelled("a")))
    assert (type(twin), twin._label, twin.collapse_below) == (Labelled, "a", 0.25)


def test_a_pickle_from_a_later_release_is_refused():
    _, *rest = LossScaleMonitor().__getstate__()["amp_guard_state"]
    with pytest.raises(ValueError, match="Upgrade lightning_amp_guard"):
        LossScaleMonitor().__setstate__({"amp_guard_state": (99, *rest)})
