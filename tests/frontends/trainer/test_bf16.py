"""bf16 under a Trainer: closures, hooks and charts."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_amp_guard import Plan
from tests.layers import lose_digits
from tests.models import BF16, Apply, Regressor, assert_identical, batches, fit, fit_plain, only_incident, outcome


class Manual(Regressor):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)
        optimizer.step()


class Skipping(Regressor):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 4 == 3 else super().training_step(batch, batch_idx)


class WithClosure(Regressor):
    def __init__(self):
        super().__init__(optimizer=torch.optim.LBFGS, max_iter=3)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := F.mse_loss(self(batch[0]), batch[1]))
            return loss

        self.optimizers().step(closure=closure)


class Sharp(torch.optim.SGD):
    """Takes its gradient a little way uphill, from a closure. With `primed`, the first one is there already."""

    primed = False

    def step(self, closure):
        loss = None if self.primed else closure()
        moves = [(weight, 0.01 * weight.grad) for weight in self.param_groups[0]["params"]]
        for weight, move in moves:
            weight.data += move
        closure()
        for weight, move in moves:
            weight.data -= move
        super().step()
        return loss


class SharpByHand(WithClosure):
    def configure_optimizers(self):
        optimizer = Sharp(self.parameters(), 0.01)
        optimizer.primed = True
        return optimizer

    def training_step(self, batch, batch_idx):
        self.manual_backward(F.mse_loss(self(batch[0]), batch[1]))
        super().training_step(batch, batch_idx)


HEALTHY = {
    "an optimizer that calls its closure twice": (lambda: Regressor(optimizer=Sharp), {}),
    "one that moves the weights first": (SharpByHand, {}),
    "plain": (Regressor, {}),
    "manual": (Manual, {}),
    "None at the end of a window": (Skipping, {"accumulate_grad_batches": 2}),
    "LBFGS": (lambda: Regressor(optimizer=torch.optim.LBFGS, max_iter=3), {}),
    "LBFGS by hand": (WithClosure, {}),
}


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("setting", HEALTHY)
def test_a_healthy_run_equals_bf16_mixed(setting):
    build, options = HEALTHY[setting]
    stock = outcome(fit_plain(build(), batches(), "bf16-mixed", **options))
    trainer = fit(build(), batches(), BF16, **options)
    assert_identical(outcome(trainer), stock)
    plugin = trainer.precision_plugin
    assert (trainer.precision, plugin.scaler, plugin.incidents, plugin.plan) == ("bf16-mixed", None, [], {})


def test_a_run_that_switches_to_bf16_drops_its_scale():
    class Watching(Regressor):
        def on_after_backward(self):
            self.norm_seen = self.head.weight.grad.norm()

        def on_before_optimizer_step(self, optimizer):
            self.norm_applied = self.head.weight.grad.norm()

    trainer = fit(model := Watching(), batches(hot=[2]), {"allow_bf16": True})
    assert only_incident(trainer).action == "bf16"
    assert trainer.precision_plugin.scaler.get_scale() == 1
    assert model.norm_seen == model.norm_applied > 0


def stock_bf16(model, **options):
    return fit_plain(model, batches(4), "bf16-mixed", **options)


def guarded_bf16(model, **options):
    return fit(model, batches(4), BF16, **options)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize(("first", "second"), [(stock_bf16, guarded_bf16), (guarded_bf16, stock_bf16)])
def test_resuming_from_and_into_bf16_mixed(first, second):
    stock_bf16(Regressor()).save_checkpoint("stock.ckpt")
    wanted = outcome(stock_bf16(Regressor(), ckpt_path="stock.ckpt", max_epochs=2))
    first(Regressor()).save_checkpoint("run.ckpt")
    assert_identical(outcome(second(Regressor(), ckpt_path="run.ckpt", max_epochs=2)), wanted)


def test_the_plan_of_a_bf16_checkpoint_loads():
    guarded_bf16(Regressor(Apply(lose_digits))).save_checkpoint("bf16.ckpt")
    assert Plan.load("bf16.ckpt") == {"middle": torch.float32}


def test_the_charts_show_rounding_errors_and_no_loss_scale(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    fit(Regressor(Apply(lose_digits)), batches(3), BF16, logger=logger)
    events = EventAccumulator(logger.log_dir).Reload()
    before, *after = (event.value for event in events.Scalars("amp_guard/rounding_error/middle"))
    assert before > 0.2 > 0.02 > max(after)
    assert "amp_guard/loss_scale_log2" not in events.Tags()["scalars"] and not events.Tags()["images"]
    (table,) = events.Tensors("amp_guard/rounding_errors/text_summary")
    assert all(name in table.tensor_proto.string_val[0].decode() for name in ("stem", "norm", "head"))
