"""A Trainer's sanity check, validation and test, and what they log."""

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn

from tests.layers import FusedAtInference
from tests.models import Apply, Evaluated, Regressor, assert_identical, batches, fit, guarded, only_incident


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize(("middle", "hot", "module"), [(None, [1], "stem"), (FusedAtInference, [], "middle")])
def test_evaluation_without_a_fit_is_repaired(stage, middle, hot, module):
    def run(options=None):
        torch.manual_seed(0)
        model = Evaluated(middle and middle())
        model.norm.running_var.fill_(1e6)
        trainer = guarded(options)
        return trainer, getattr(trainer, stage)(model, batches(3, hot=hot), verbose=False)

    trainer, results = run()
    assert (only_incident(trainer).stage, only_incident(trainer).module) == (stage, module)
    _, wanted = run({"plan": {"": "float32"}})
    torch.testing.assert_close(results, wanted, rtol=0.01, atol=0.05, check_dtype=False)


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_fix_that_only_evaluation_needs_leaves_training_alone(sanity_steps):
    def run(**options):
        torch.manual_seed(0)
        return fit(Evaluated(FusedAtInference()), val=batches(2), max_epochs=2, **options)

    trainer = run(num_sanity_val_steps=sanity_steps)
    assert only_incident(trainer).stage == ("sanity_check" if sanity_steps else "validate")
    assert trainer.precision_plugin.plan
    assert not trainer.precision_plugin.training_plan
    assert trainer.callback_metrics["val_loss"].isfinite()


def test_a_redone_batch_counts_once_in_the_epoch_mean():
    def run(options):
        trainer = guarded(options)
        return trainer.validate(Evaluated(), batches(3, hot=[0]), verbose=False), trainer.precision_plugin.plan

    repaired, plan = run({})
    assert_identical(repaired, run({"plan": plan})[0])


def test_a_metric_that_is_built_for_each_validation_is_checked():
    class Fresh(Evaluated):
        def on_validation_epoch_start(self):
            self.mean = torchmetrics.MeanSquaredError()

        def validation_step(self, batch, batch_idx):
            gain = 8000 if (self.current_epoch, batch_idx) == (2, 3) else 1
            hidden = self.stem(batch[0] * gain).float()
            self.mean.update(hidden, torch.zeros_like(hidden))

    trainer = fit(Fresh(), batches(2), val=batches(10), max_epochs=3, num_sanity_val_steps=0)
    assert only_incident(trainer).repaired
    assert trainer.lightning_module.mean.sum_squared_error.isfinite().all()


def test_inference_mode_hides_nothing_from_the_trace():
    def run(inference_mode):
        trainer = guarded(inference_mode=inference_mode)
        trainer.validate(Evaluated(), batches(3, hot=[0]), verbose=False)
        return only_incident(trainer)

    incident = run(True)
    assert incident == run(False)
    assert (incident.op, "" in incident.plan) == ("addmm", False)
    assert incident.half_flop_share < 0.5


def test_bad_data_is_reported_and_not_hidden():
    trainer = guarded()
    (results,) = trainer.validate(Evaluated(), batches(4, nan=[1]), verbose=False)
    assert (only_incident(trainer).cause, only_incident(trainer).count) == ("data", 1)
    assert results["val_loss"] != results["val_loss"]


def test_targets_that_are_nan_on_purpose_are_no_fault():
    class Returning(Evaluated):
        def validation_step(self, batch, batch_idx):
            return self(batch[0]), batch[1].masked_fill(batch[1] > 0, torch.nan)

    trainer = guarded()
    trainer.validate(Returning(), batches(3), verbose=False)
    assert not trainer.precision_plugin.incidents


def test_an_overflow_that_only_validation_has_and_hides_is_found_by_an_audit():
    class Saturating(nn.Module):
        def forward(self, x):
            return x if self.training else (x * 1e6).nan_to_num() / 1e6

    trainer = fit(Evaluated(Saturating()), batches(30), val=batches(2), num_sanity_val_steps=0)
    assert (only_incident(trainer).stage, only_incident(trainer).module) == ("validate", "middle")


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_train_epoch_end"])
def test_a_metric_that_turns_non_finite_at_epoch_end_is_named(hook):
    def log_total(self):
        self.log("total", torch.full((4,), 3e4, dtype=torch.float16).sum())

    with pytest.warns(UserWarning, match="'total' ended epoch"):
        fit(type("Summing", (Evaluated,), {hook: log_total})(), batches(2), val=batches(2))


def test_validation_in_the_middle_of_a_window_survives_its_repair():
    class Collect(L.Callback):
        def on_validation_end(self, trainer, pl_module):
            pl_module.losses.append("validated")

    options = {"accumulate_grad_batches": 4, "val_check_interval": 2, "num_sanity_val_steps": 0}
    trainer = fit(Evaluated(), batches(4, hot=[3]), val=batches(1), callbacks=[Collect()], **options)
    assert [isinstance(entry, str) for entry in trainer.model.losses] == [False, False, True] * 2
    assert trainer.model.training


@pytest.mark.parametrize("fault", [{"hot": [0]}, {"nan": [0]}])
def test_a_fault_that_every_stage_meets_is_printed_once(fault, caplog):
    model = Evaluated()
    trainer = fit(model, batches(2, **fault), val=batches(1, **fault))
    trainer.predict(model, batches(1, **fault))
    assert len({incident.stage for incident in trainer.precision_plugin.incidents}) > 1
    assert sum(" at " in message and message.startswith("amp-guard, step") for message in caplog.messages) == 1


def test_an_overflow_that_the_step_tests_for_and_replaces():
    class Careful(Regressor):
        def validation_step(self, batch, batch_idx):
            size = self.middle(self.stem(batch[0])).abs().mean()
            self.log("size", size if size.isfinite() else -1.0)

    (logged,) = guarded().validate(Careful(Apply(lambda x: x * 1e5)), batches(1), verbose=False)
    assert logged["size"] > 1e5


def test_a_fault_that_only_reaches_a_python_number():
    class Measured(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("size", self.middle(self.stem(batch[0]) / 8).abs().mean().item())

    (logged,) = guarded().validate(Measured(Apply(lambda x: (x + 8192) - 8192)), batches(1), verbose=False)
    assert logged["size"] == pytest.approx(Regressor().stem(batches(1).dataset[:][0]).abs().mean().item() / 8, rel=0.01)
