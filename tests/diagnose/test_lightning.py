"""A LightningModule needs only a batch."""

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F

from lightning_amp_guard import diagnose
from tests.diagnose.support import Net, batch
from tests.diagnose.test_no_trace import everything
from tests.models import Evaluated, Regressor, assert_identical, batches, fit, fit_plain, is_finite

STEM = {"stem": torch.float32}


def hot():
    return batches(1, hot=[0]).dataset[:]


def test_a_batch_is_enough_and_nothing_is_left_behind(caplog):
    model, data = Regressor(), hot()
    before = everything(model, data, model.losses, model.seen, model.error.metric_state)
    assert diagnose(model, data).plan == diagnose(model, batch=data).plan == STEM
    assert_identical(everything(model, data, model.losses, model.seen, model.error.metric_state), before)
    with pytest.raises(RuntimeError, match="not attached to a `Trainer`"):
        model.trainer  # noqa: B018
    assert not caplog.records


@pytest.mark.parametrize("package", [L, pl])
def test_a_step_that_uses_its_trainer(package):
    class Chatty(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * 1e5, batch[1]

        def training_step(self, batch):
            assert self.trainer.training
            self.log_dict({"lr": self.optimizers().param_groups[0]["lr"], "epoch": self.current_epoch})
            self.logger.experiment.add_scalar("step", self.global_step)
            return {"loss": self.net.loss(batch)}

        def configure_optimizers(self):
            self.adam = torch.optim.Adam(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(self.adam, 0.1, self.trainer.estimated_stepping_batches)
            return [self.adam], [schedule]

    model = Chatty()
    assert diagnose(model, batch()).plan == {"net.stem": torch.float32}
    assert not hasattr(model, "adam")


class Manual(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.clip_gradients(optimizer, 1e9, "norm")
        optimizer.step()
        self.untoggle_optimizer(optimizer)


class OwnCode(Regressor):
    def training_step(self, batch, batch_idx):
        scaled = self(batch[0]) * 1e3
        return (scaled * scaled).mean().log()


@pytest.mark.parametrize("build", [Regressor, Manual, OwnCode])
def test_the_fix_cures_a_run_under_stock_16_mixed(build):
    def run(fix):
        exec(fix, {"model": (model := build())})
        loader = batches(3, hot=[] if build is OwnCode else [0, 1, 2])
        return fit_plain(model, loader, scaler=torch.amp.GradScaler("cpu", 256))

    def learned(trainer):
        return is_finite(trainer.model) and not torch.equal(trainer.model.stem.weight, build().stem.weight)

    model = build()
    before = everything(model)
    report = diagnose(model, batch() if build is OwnCode else hot())
    assert_identical(everything(model), before)
    assert not learned(run(""))
    assert learned(run(report.fix))


def test_after_a_run_its_trainer_is_left_alone():
    trainer = fit(Manual(), batches(2), {"init_scale": 256})
    model = trainer.lightning_module

    def state():
        return everything(model, trainer.optimizers[0].state_dict()["state"], trainer.global_step)

    before, stage = state(), trainer.state.stage
    assert diagnose(model, hot()).plan == STEM
    assert_identical(state(), before)
    assert (model.trainer, trainer.state.stage) == (trainer, stage)


def test_an_evaluation_step_is_judged_by_what_it_logs():
    model, (x, y) = Evaluated(), hot()
    model.norm.running_var.fill_(1e10)
    report = diagnose(model, model.validation_step, (x, y))
    assert "stem" in report.plan
    assert "validation_step of Evaluated, forward only" in str(report)
    assert model.training


def test_any_function_may_log():
    def step(data):
        model.log("loss", loss := F.mse_loss(model(data[0]), data[1]))
        return loss

    model = Regressor()
    assert diagnose(model, step, hot()).plan == STEM


class Late(Regressor):
    def setup(self, stage):
        self.extra = torch.nn.Linear(8, 8, bias=False)
        self.head.weight.data.zero_()
        assert (stage, self.trainer.precision) == ("fit", "16-mixed")

    def on_train_start(self):
        self.gain = 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.trainer.datamodule.rate)

    def training_step(self, batch, batch_idx):
        return self.gain * super().training_step((self.extra(batch[0] * 100), batch[1]), batch_idx)


def test_the_hooks_that_a_step_needs_are_run_and_undone():
    model = Late()
    before = everything(model)
    report = diagnose(model, hot())
    assert "extra" in report.plan
    assert "the step needs setup and on_train_start" in str(report)
    assert_identical(everything(model), before)


def test_a_step_that_needs_no_hook_runs_none():
    class Loading(Regressor):
        def setup(self, stage):
            raise AssertionError

    assert diagnose(Loading(), hot()).plan == STEM


def test_what_cannot_be_run_is_refused():
    class Pulling(Regressor):
        def training_step(self, dataloader_iter):
            pass

    with pytest.raises(TypeError, match="needs a batch for training_step"):
        diagnose(Regressor())
    with pytest.raises(TypeError, match=r"next\(iter\(loader\)\)"):
        diagnose(Regressor(), batches())
    with pytest.raises(TypeError, match=r"dtype=torch\.bfloat16"):
        diagnose(Regressor(), hot(), torch.bfloat16)
    with pytest.raises(ValueError, match="takes dataloader_iter"):
        diagnose(Pulling(), hot())
    model = Late()
    model.automatic_optimization = False
    with pytest.raises(RuntimeError, match=r"configure_optimizers raised .* Pass a function"):
        diagnose(model, hot())
