"""Choosing the guard for a Trainer, and its options."""

from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_amp_guard import GuardedPrecision
from tests.layers import lose_digits
from tests.models import (
    QUIET,
    Apply,
    Evaluated,
    Regressor,
    batches,
    count_updates,
    fit,
    fit_plain,
    guarded,
    only_incident,
)


def test_one_word_guards_a_trainer():
    trainer = L.Trainer(accelerator="cpu", precision="guarded16", max_epochs=1, **QUIET)
    trainer.fit(Regressor(), batches(hot=[3]))
    assert (only_incident(trainer).module, count_updates(trainer)) == ("stem", [(8, 0)])
    assert trainer.precision_plugin.plan == {"stem": torch.float32}
    assert trainer.scaler.get_scale() == trainer.precision_plugin.state_dict()["scaler"]["scale"]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true", None])
def test_other_precisions_are_as_before(precision):
    trainer = L.Trainer(accelerator="cpu", precision=precision, max_epochs=1, **QUIET)
    trainer.fit(Regressor(), batches(2))
    assert type(trainer.precision_plugin).__module__.startswith("lightning.pytorch")
    assert trainer.callbacks == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_fault": "ignore"}, "on_fault must be"),
        ({"max_fp32_share": 25}, "share from 0 to 1"),
        ({"audit": "no"}, "True or False"),
        ({"allow_bf16": 1}, "True, False or None"),
        ({"patience": 0}, "1 or more"),
        ({"init_scale": 0}, "init_scale must be"),
        ({"growth_factor": 1}, "above 1"),
        ({"backoff_factor": 2}, "between 0 and 1"),
        ({"growth_interval": 2.5}, "number of steps"),
        ({"min_scale": float("nan")}, "min_scale must be"),
        ({"plan": {"stem": torch.int8}}, "Use float32, float16 or bfloat16"),
        ({"plan": [nn.Linear(1, 1)]}, "an instance of Linear"),
        ({"plan": Path("plan.json")}, "Plan.load"),
        ({"alow_bf16": True}, r"GuardedPrecision\(\) got an unexpected"),
        ({"never_promote": 3}, "by path"),
    ],
    ids=str,
)
def test_options_are_checked_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GuardedPrecision(**options)


def test_the_string_goes_with_our_plugin_and_with_no_other():
    plugin = GuardedPrecision(audit=False)
    assert L.Trainer(accelerator="cpu", precision="guarded16", plugins=plugin, **QUIET).precision_plugin is plugin
    with pytest.raises(ValueError, match="both set the precision"):
        L.Trainer(precision="guarded16", plugins=[MixedPrecision("16-mixed", "cpu")])


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_the_precision_string_in_both_namespaces(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 16), Apply(lose_digits), nn.Linear(16, 2))

        def training_step(self, batch, batch_idx):
            return F.mse_loss(self.net(batch[0]), batch[1])

        configure_optimizers = lambda self: torch.optim.SGD(self.parameters(), 0.1)  # noqa: E731

    trainer = package.Trainer(accelerator="cpu", precision="guarded-bf16", max_epochs=1, **QUIET)
    trainer.fit(Model(), batches(2))
    assert (trainer.precision, only_incident(trainer).module) == ("bf16-mixed", "net.1")


@pytest.mark.parametrize(
    "lines",
    [
        "precision: guarded-bf16",
        "plugins: [{class_path: lightning_amp_guard.GuardedPrecision, init_args: {dtype: bfloat16}}]",
    ],
)
def test_from_yaml(lines, tmp_path, monkeypatch):
    class Model(L.LightningModule):
        pass

    monkeypatch.setattr("sys.argv", ["train"])
    (tmp_path / "run.yaml").write_text(f"trainer:\n  accelerator: cpu\n  {lines}\n")
    cli = LightningCLI(Model, run=False, seed_everything_default=0, args=["--config", str(tmp_path / "run.yaml")])
    assert isinstance(cli.trainer.precision_plugin, GuardedPrecision)
    assert cli.trainer.precision == "bf16-mixed"
    assert "bf" in cli.parser.dump(cli.config)


def test_bad_choices_are_explained():
    with pytest.raises(ValueError, match=r"dtype must be torch\.float16 or torch\.bfloat16"):
        GuardedPrecision(dtype=torch.float32)
    with pytest.raises(ValueError, match="disagree"):
        L.Trainer(precision="guarded-bf16", plugins=[GuardedPrecision()])


def test_a_plan_follows_its_model_to_the_next_trainer():
    model = Evaluated()
    plan = fit(model, batches(3, hot=[1]), val=batches(1)).precision_plugin.plan
    later = guarded()
    assert torch.cat(later.predict(model, batches(2, hot=[1]))).isfinite().all()
    assert later.precision_plugin.plan == plan
    assert not later.precision_plugin.incidents


def test_a_stock_trainer_that_leaves_the_repairs_behind_is_named(caplog):
    model = Regressor()
    plan = fit(model, batches(2, hot=[1])).precision_plugin.plan
    fit_plain(Regressor(), batches(1))
    fit_plain(model, batches(1), "32-true")
    with plan.apply(model):
        fit_plain(model, batches(1))
    assert "without the repairs" not in caplog.text
    fit_plain(model, batches(1))
    assert (
        "Regressor was run with the plan {'stem': 'float32'}, and a Trainer in plain 16-mixed does not" in caplog.text
    )


@pytest.mark.parametrize(
    ("given", "meant"), [("guarded-16", "guarded16"), ("guarded-fp16", "guarded16"), ("Guarded_bf16", "guarded-bf16")]
)
def test_a_misspelt_precision_gets_ours(given, meant):
    with pytest.raises(ValueError, match=f"16-mixed.*Did you mean '{meant}'"):
        L.Trainer(precision=given)


def test_the_plugin_is_no_callback():
    with pytest.raises(TypeError, match="plugins="):
        L.Trainer(callbacks=[GuardedPrecision()])
