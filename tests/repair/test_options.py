"""The user's say, half weights and the bf16 retry."""

import contextlib
import logging
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_amp_guard import AmpGuardError, GuardedPrecision
from tests.models import QUIET, Apply, Regressor, batches, count_updates, fit, guarded, is_finite, only_incident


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


@pytest.mark.parametrize(
    ("plan", "paths"),
    [
        ("stem", ["stem"]),
        (["st*", "head"], ["head", "stem"]),
        (nn.Linear, ["head", "stem"]),
        ({"stem": "fp32"}, ["stem"]),
    ],
)
def test_pinned_modules_never_fail(plan, paths):
    plugin = fit(Regressor(), batches(3, hot=[1]), {"plan": plan}).precision_plugin
    assert (list(plugin.plan), plugin.incidents) == (paths, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": ["stme"]}, "'stme' in plan matches no module of Regressor. Did you mean 'stem'"),
        ({"never_promote": ["haed.*"]}, "in never_promote matches no module"),
        ({"plan": [nn.Conv2d]}, "Its modules are of the classes BatchNorm1d"),
        ({"plan": "plan.json"}, "Plan.load"),
        ({"plan": ["stem"], "never_promote": [nn.Linear]}, "Remove it from one"),
    ],
)
def test_a_pattern_that_matches_nothing_suggests_names(options, message):
    with pytest.raises(ValueError, match=message):
        fit(Regressor(), options=options)


def test_never_promote_is_respected_and_the_batch_skipped():
    trainer = fit(Regressor(), batches(hot=[3]), {"never_promote": ["stem"]})
    assert not trainer.precision_plugin.plan
    assert "never_promote" in str(only_incident(trainer))
    assert count_updates(trainer) == [(7, 1)]
    assert is_finite(trainer.model)


def test_warn_suggests_the_plan_once_and_changes_nothing():
    with pytest.warns(UserWarning, match=r"GuardedPrecision\(plan=\{'stem': 'float32'\}\)") as caught:
        trainer = fit(Regressor(), batches(hot=[2, 3, 5]), {"on_fault": "warn"})
    incident = only_incident(trainer)
    assert (sum("amp-guard" in str(warning.message) for warning in caught), incident.count, incident.plan) == (
        1,
        3,
        {"stem": torch.float32},
    )
    assert not trainer.precision_plugin.plan
    assert is_finite(trainer.model)


def test_raise_stops_at_the_first_fault_with_the_plan():
    trainer, model = guarded({"on_fault": "raise"}), Regressor()
    with pytest.raises(AmpGuardError, match="step 3: fp16 overflow in stem") as raised:
        trainer.fit(model, batches(hot=[3]))
    assert raised.value.incident.plan == {"stem": torch.float32}
    assert is_finite(model)


@pytest.mark.parametrize(("hold", "steps"), [(False, 8), (True, 6)])
def test_the_scheduler_can_be_held_back_on_skipped_updates(hold, steps):
    class Scheduled(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]

    trainer = fit(Scheduled(), batches(nan=[0, 4]), {"hold_scheduler_on_skip": hold})
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == steps


@pytest.mark.parametrize(
    ("options", "plan"),
    [
        ({}, {"stem": torch.float32}),
        ({"allow_bf16": True}, {"": torch.bfloat16}),
        ({"allow_bf16": True, "max_fp32_share": 0.9}, {"stem": torch.float32}),
        ({"allow_bf16": True, "max_fp32_share": 0.9, "never_promote": "stem"}, {"": torch.bfloat16}),
    ],
    ids=str,
)
def test_bf16_replaces_a_costly_plan_and_bad_steps_are_still_skipped(options, plan):
    trainer = fit(Regressor(), batches(hot=[2, 4], nan=[6]), options)
    assert trainer.precision_plugin.plan == plan
    assert count_updates(trainer) == [(7, 1)]
    assert is_finite(trainer.model)


def test_bf16_is_refused_where_it_is_finite_but_wrong():
    identity = torch.eye(16)
    offset = Apply(lambda x: ((x.float() + 300) @ (300 * identity) - 9e4) / 300)
    trainer = fit(Regressor(offset), options={"allow_bf16": True, "max_fp32_share": 0.0})
    assert trainer.precision_plugin.plan == {"middle": torch.float32}


@pytest.mark.parametrize("native", [True, False])
def test_bf16_is_allowed_by_default_only_where_the_gpu_has_it(native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert GuardedPrecision()._options.bf16_allowed(torch.device("cuda")) == native


def half_model():
    model = Regressor(nn.Linear(16, 16)).half()
    model.middle.requires_grad_(False)
    return model


def test_trainable_half_weights_are_widened_and_frozen_ones_are_not():
    trainer = fit(half_model())
    model = trainer.model
    assert (only_incident(trainer).cause, only_incident(trainer).action) == ("dtype", "widened")
    assert {model.stem.weight.dtype, model.norm.running_var.dtype, model.head.bias.dtype} == {torch.float32}
    assert model.middle.weight.dtype == torch.float16
    assert count_updates(trainer) == [(8, 0)]


def test_half_weights_that_are_unfrozen_later_are_widened_then():
    class Unfreeze(L.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            if batch_idx == 3:
                trainer.optimizers[0].add_param_group({"params": pl_module.middle.requires_grad_().parameters()})

    trainer = fit(half_model(), callbacks=[Unfreeze()])
    assert [(i.step, i.module) for i in trainer.precision_plugin.incidents] == [(0, "stem"), (3, "middle")]
    assert not torch.equal(trainer.model.middle.weight, half_model().middle.weight.float())


def test_frozen_half_weights_of_a_promoted_module_are_widened_for_the_run():
    model = Regressor()
    model.stem.half().requires_grad_(False)
    dtypes = []
    model.on_train_epoch_end = lambda: dtypes.append(model.stem.weight.dtype)
    assert count_updates(fit(model, batches(hot=[3]))) == [(8, 0)]
    assert [*dtypes, model.stem.weight.dtype] == [torch.float32, torch.float16]


def emulating():
    with torch.autocast("cpu", torch.float16):
        return torch.ones(2, dtype=torch.float16).sum().dtype == torch.float32


@pytest.mark.parametrize("emulate", [True, False])
@pytest.mark.parametrize("fails", [True, False])
def test_the_emulation_lasts_as_long_as_the_run(emulate, fails, caplog):
    class Probing(Regressor):
        def on_train_start(self):
            assert emulating() == emulate
            if fails:
                raise KeyError

    with caplog.at_level(logging.WARNING), pytest.raises(KeyError) if fails else contextlib.nullcontext():
        fit(Probing(), batches(1), {"emulate_cuda": emulate})
    assert ("as it would on CUDA" in caplog.text) == emulate
    assert not emulating()
