"""The report that ends each run, guarded or under the monitors alone."""

import ctypes
import html
import re
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_amp_guard import (
    ActivationRangeMonitor,
    AmpGuard,
    AmpGuardError,
    LossScaleMonitor,
    NonFiniteDetector,
    is_replaying,
)
from tests.callbacks.support import Model, batches, curve, events, fit, loud, mlp
from tests.models import Apply, Regressor
from tests.models import batches as regression_batches


def written(folder="."):
    return Path(folder, "amp_guard/report.md").read_text(encoding="utf-8")


def around(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Apply(function), nn.Linear(8, 8))


class Clock:
    """It keeps the time in C, where no rollback reaches it."""

    def __init__(self):
        self._seconds = ctypes.c_double()

    def advance(self, seconds):
        self._seconds.value += seconds

    def read(self):
        return self._seconds.value


def monitors(**options):
    return [LossScaleMonitor(), ActivationRangeMonitor(), NonFiniteDetector(**options)]


def test_a_healthy_run_ends_with_one_line(front_end, caplog):
    front_end.train(Regressor(), regression_batches(4))
    line = caplog.messages[-1]
    assert re.match(r"amp-guard: 4 steps in fp16, [1-4] audits?, 0 incidents, .* next run: fp16 fits", line)
    assert "\n" not in line


def test_a_run_that_was_audited_and_never_sampled_gives_no_all_clear_on_underflow(tmp_path):
    fit(Model(), [], 1, logs=tmp_path, precision="guarded16")
    assert "bits of fp16 headroom" in written(tmp_path)
    assert "nothing is known of underflow" in written(tmp_path)


def test_a_repaired_run_gives_its_plan_and_its_cost(tmp_path):
    trainer = fit(Model(around(lambda x: x * 1e6 * 1e-6)), [], 6, logs=tmp_path, precision="guarded16")
    (incident,) = trainer.precision_plugin.incidents
    (event,) = events(tmp_path).Tensors("amp_guard/report/text_summary")
    assert event.tensor_proto.string_val[0].decode() == (text := written(tmp_path))
    for part in (incident.headline, '"net.1": float32', f"{incident.replays} replays took", "100% of the FLOPs"):
        assert part in text
    assert "Next run: bf16, or fp16 with this plan" in text
    assert re.search(r"- -[\d.]+ bits of fp16 headroom in `net.1` .* The plan covers it", text)


@pytest.mark.parametrize(
    ("function", "choice"),
    [
        (torch.tanh, "fp16 fits"),
        (lambda x: (x + torch.tensor([-1e9] + [0.0] * 7, dtype=x.dtype)).softmax(-1), "fp16 fits"),
        (lambda x: x * 1e6 * 1e-6, "bf16"),
        (lambda x: x * 1e-12, "bf16"),
    ],
    ids=["plain", "mask", "large inside a module", "tiny gradients"],
)
def test_a_bf16_run_says_whether_it_would_fit_fp16(function, choice):
    fit(Model(around(function)), [], 8, precision="guarded-bf16")
    assert f"Next run: {choice}" in written()


def test_the_advice_names_the_layer_and_not_the_dropout_after_it():
    (net := loud(1e5)).insert(2, nn.Dropout(0.2))
    fit(Model(net), [], 8, precision="guarded-bf16")
    layer, dropout = re.findall(r"- \S+ bits of fp16 headroom in (.*)", written())[:2]
    assert layer.startswith("`net.1`") and "keep this module in fp32" in layer
    assert dropout.startswith("`net.2`") and "may only hand on" in dropout


def test_the_replays_of_an_audited_step_count_once(monkeypatch):
    def slow_in_replays(x):
        clock.advance(100 * is_replaying())
        return x * 1e6 * 1e-6

    clock = Clock()
    monkeypatch.setattr(time, "monotonic", clock.read)
    fit(Model(around(slow_in_replays)), [], 1, precision="guarded16")
    assert re.search(r"Of (\d+00.0) s, \d+ replays took \1 s, and the audited steps 0.0 s", written())


def test_bad_data_is_not_held_against_fp16():
    fit(Model(bad={3}), [], 6, precision="guarded16")
    assert "1 incident" in written() and "Next run: fp16 fits" in written()


@pytest.mark.filterwarnings("ignore:html5lib's sanitizer is deprecated")
@pytest.mark.parametrize("name", ["__a__ *b* [x](y) | <img src=x> &amp;", "`a`` <b>\\", "<div><!-- a\n\n# b"])
def test_names_stay_text(name):
    from tensorboard.plugin_util import markdown_to_safe_html

    model = nn.Sequential()
    model.add_module(name, nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with AmpGuard(model, log_dir="logs", init_scale=1.0) as guard:
        guard.backward(lambda batch: model(batch).mean(), torch.ones(4, 8), optimizer=optimizer)
        optimizer.step()
    page = markdown_to_safe_html(written("logs"))
    assert set(re.findall(r"<(\w+)", page)) == {"h3", "p", "strong", "ul", "li", "code"}
    assert name.replace("\n", "\\n") in map(html.unescape, re.findall("<code>(.*?)</code>", page))
    assert len(list(Path("logs").glob("events*"))) == 1


@pytest.mark.parametrize("precision", ["guarded16", "32-true"])
def test_a_report_that_cannot_be_written_costs_a_warning(precision, caplog):
    Path("amp_guard").write_text("in the way")
    with pytest.warns(UserWarning, match="writing to report.md failed"):
        assert fit(Model(), monitors(), 2, precision=precision).global_step == 2
    assert "next run" in caplog.text and "report.md" not in caplog.text


def test_the_monitors_alone_write_one_report(caplog):
    with pytest.warns(UserWarning, match="no harm to this run, which is in bf16"):
        fit(Model(loud(1e5)), monitors(), 4, precision="bf16-mixed")
    assert sum("next run: bf16" in message for message in caplog.messages) == 1
    assert "4 updates applied" in written() and "-0.6 bits of fp16 headroom in `net.1`" in written()


def test_a_monitor_claims_only_what_it_has_watched():
    fit(Model(), [LossScaleMonitor()], 2)
    assert "not checked for faults" in written() and "too little was measured" in written()


def test_an_overflow_that_a_clamp_hides_still_counts_against_fp16():
    fit(Model(loud(1e5)), monitors(), 3)
    assert "Next run: bf16" in written()


def test_ranges_are_charted_though_every_step_fails(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    with pytest.warns(UserWarning) as caught:
        fit(Model(bad=range(3)), monitors(), 3, logs=tmp_path, scaler=scaler)
    assert list(curve(tmp_path, "amp_guard/worst_headroom_bits")) == [0, 1, 2]
    (collapse,) = (str(warning.message) for warning in caught if "collapsed" in str(warning.message))
    assert "NonFiniteDetector has found" in collapse and "Add " not in collapse


def test_a_run_that_is_stopped_at_its_first_step_has_its_ranges(tmp_path):
    with pytest.raises(AmpGuardError):
        fit(model := Model(around(lambda x: x * 1e6 * 1e-6)), monitors(on_fault="raise"), 3, logs=tmp_path)
    assert list(curve(tmp_path, "amp_guard/worst_headroom_bits")) == [0]
    assert events(tmp_path).Images("amp_guard/headroom_map")
    assert "NaN or inf was that of `net.1` (step 0)" in written(tmp_path)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("precision", ["guarded16", "32-true"])
def test_a_healthy_run_that_asks_for_no_logs_writes_no_file(precision, caplog):
    fit(Model(), monitors(), 2, precision=precision, default_root_dir=None)
    assert "next run: fp16 fits" in caplog.text and not list(Path().iterdir())


def test_the_report_joins_an_incident_log_that_nobody_asked_for():
    fit(Model(bad={1}), [], 2, precision="guarded16", default_root_dir=None)
    assert "1 incident" in written()


def scatter(x):
    return torch.zeros(x.shape).index_add(0, torch.arange(len(x)), x)


@pytest.mark.parametrize(("function", "causes"), [(scatter, ["dtype"]), (lambda x: x.view(5, 7), [])])
def test_the_detector_explains_a_dtype_error_and_lets_it_go_up(function, causes):
    watching = monitors(on_fault="raise")
    with pytest.raises(RuntimeError, match=r"index_add|invalid for input"):
        fit(Model(around(function)), watching, 2, precision="bf16-mixed")
    assert [incident.cause for incident in watching[2].incidents] == causes
    assert all(one.module == "net.1" and "guarded-bf16" in str(one) for one in watching[2].incidents)
    assert f"{len(causes)} incident" in written()


def test_the_detector_names_the_stage_of_a_bad_metric():
    class Logs(Model):
        def training_step(self, batch, batch_idx):
            self.log("early", torch.nan)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("late", torch.inf)

        def val_dataloader(self):
            return batches(1)

    with pytest.warns(UserWarning) as caught:
        fit(Logs(mlp()), [NonFiniteDetector()], 2, precision="bf16-mixed")
    early, late = (str(warning.message) for warning in caught if "amp-guard" in str(warning.message))
    assert "'early' ended epoch 0" in early and "bf16 outputs" in early
    assert "'late' ended epoch 0 (validation)" in late and "guarded-bf16" in late


def test_values_that_only_the_failed_run_had_bring_no_advice():
    def nearest(x):
        """All distances overflow, so that the first row is chosen."""
        rows = torch.tensor([[3e4] * 8, [1.0] * 8])
        return x + rows[(x[:, :1] + torch.tensor([900.0, 300.0]).to(x.dtype)).mul(x[:, :1] + 300).argmin(1)]

    model = around(nearest)
    model[2].weight.data.fill_(0.2)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with AmpGuard(model, log_dir=".", init_scale=64) as guard:
        for x in torch.randn(4, 16, 8):
            guard.backward(lambda x: model(x).float().square().mean(), x, optimizer=optimizer)
            optimizer.step()
    assert list(guard.plan) == ["1"] and "keep this module in fp32" not in written()
