"""What only a Trainer's step can do: return None, take the iterator, or share state with hooks."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from tests.front_ends import through
from tests.harm.support import assert_equals_stock
from tests.layers import hide_overflow
from tests.models import Apply, Evaluated, Regressor, batches, count_updates, fit, guarded, is_finite, only_incident
from tests.repair.support import assert_equals_a_run_with_the_plan


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@through("automatic", "manual")
def test_a_step_that_returns_none_makes_no_update(front_end):
    class Skipping(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx % 3 == 1 else loss

    assert_equals_stock(front_end, Skipping)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_the_users_own_check_for_nan_does_not_hide_a_fault():
    class Wary(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss if loss.isfinite() else None

    trainer = fit(Wary(), batches(hot=[5]))
    assert (only_incident(trainer).step, only_incident(trainer).module) == (5, "stem")
    assert count_updates(trainer) == [(8, 0)]
    assert is_finite(trainer.model)


@pytest.mark.filterwarnings("ignore:You are using the `dataloader_iter`", "ignore:Found `dataloader_iter`")
def test_a_step_that_takes_the_iterator_is_skipped_and_explained():
    class Iterating(Regressor):
        def training_step(self, dataloader_iter):
            (x, y), _, _ = next(dataloader_iter)
            return F.mse_loss(self(x), y) / 8

    trainer = fit(Iterating(), batches(hot=[3]))
    assert "dataloader_iter" in str(only_incident(trainer))
    assert count_updates(trainer) == [(7, 1)]
    assert is_finite(trainer.model)


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_a_step_that_cannot_be_replayed_has_its_fault_named():
    class Pulling(Regressor):
        def training_step(self, dataloader_iter):
            (x, y), _, _ = next(dataloader_iter)
            return F.mse_loss(self(x), y)

    trainer = fit(Pulling(nn.Sequential(nn.Linear(16, 16), Apply(hide_overflow))), batches(3), {"init_scale": 1024})
    incident = only_incident(trainer)
    assert (incident.module, incident.cause, incident.repaired) == ("middle.1", "overflow", False)


def test_a_step_that_uses_the_scaler_loses_no_batch_to_a_real_overflow():
    class Penalised(Regressor):
        def training_step(self, batch, batch_idx):
            x, scaler = batch[0].requires_grad_(), self.trainer.scaler
            prediction = self(x)
            (slope,) = torch.autograd.grad(scaler.scale(prediction.float().mean()), x, create_graph=True)
            return F.mse_loss(prediction, batch[1]) + (slope / scaler.get_scale()).square().sum()

    model = Penalised()
    model.norm = nn.LayerNorm(16)
    trainer = fit(model, batches(5, hot=[3]), {"init_scale": 2.0**13})
    assert only_incident(trainer).module == "stem"
    assert count_updates(trainer) == [(5, 0)]


class Busy(Regressor):
    """Also changes state between the batches of an accumulation window."""

    def __init__(self):
        super().__init__()
        self.tally = torchmetrics.MeanMetric()
        self.tally.persistent(True)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(torch.tensor(float(batch_idx)))
        self.tally.update(torch.rand(2))
        self.log("index", float(batch_idx), on_step=False, on_epoch=True, batch_size=1)


@through("automatic")
@pytest.mark.parametrize("hot", [3, 4, 5, 7])
@pytest.mark.parametrize("audit", [True, False])
def test_what_hooks_do_between_the_batches_of_a_window_survives_its_repair(front_end, hot, audit):
    assert_equals_a_run_with_the_plan(front_end, Busy, hot, audit, accumulate=3)


def test_a_metric_that_the_step_and_a_hook_both_update_is_not_left_poisoned():
    class Both(Regressor):
        def on_train_batch_end(self, *_):
            self.error.update(torch.ones(2), torch.zeros(2))

    assert fit(Both(), batches(3, hot=[0]), accumulate_grad_batches=3).model.error.compute().isfinite()


@pytest.mark.parametrize("given", [False, True])
def test_a_write_to_the_datamodule_is_named_unless_that_is_given_as_state(given):
    class Data(L.LightningDataModule):
        visits = 0

        def train_dataloader(self):
            return batches(4, hot=[2])

        def state_dict(self):
            return {"visits": self.visits}

        def load_state_dict(self, state):
            self.visits = state["visits"]

    class Reporting(Regressor):
        def training_step(self, batch, batch_idx):
            self.trainer.datamodule.visits += 1
            return super().training_step(batch, batch_idx)

    data = Data()
    trainer = guarded({"init_scale": 256} | {"state": [data] * given})
    trainer.fit(Reporting(), datamodule=data)
    assert data.visits == 4
    assert ("could not put back trainer.datamodule.visits" in str(only_incident(trainer))) != given


@pytest.mark.parametrize(("hold", "steps"), [(False, 8), (True, 6)])
def test_the_scheduler_can_be_held_back_on_skipped_updates(hold, steps):
    class Scheduled(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]

    trainer = fit(Scheduled(), batches(nan=[0, 4]), {"hold_scheduler_on_skip": hold})
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == steps


def test_fit_does_not_return_with_nan_weights():
    class Spoiling(Regressor):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                nn.init.constant_(self.head.weight, float("nan"))

    with pytest.raises(RuntimeError, match=r"head\.weight"):
        fit(Spoiling(), batches(3))


class Calls:
    """Counts where no rollback can reach, so replays and redos show."""

    def __init__(self, path):
        self.path = path

    def add(self, name):
        with open(self.path, "a") as file:
            file.write(f"{name}\n")

    def __call__(self):
        return self.path.read_text().splitlines()


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls.txt")


def test_the_scale_search_and_every_stage_call_the_step_once(calls):
    class Counted(Evaluated):
        def forward(self, x):
            calls.add(self.trainer.state.stage.value)
            return super().forward(x)

    model = Counted()
    trainer = fit(model, batches(12), {"init_scale": 2.0**26}, val=batches(3))
    trainer.test(model, batches(3), verbose=False)
    trainer.predict(model, batches(3))
    assert trainer.precision_plugin.state_dict()["updates"][0]["skipped"] >= 4
    assert calls() == ["sanity_check"] * 2 + ["train"] * 12 + ["validate"] * 3 + ["test"] * 3 + ["predict"] * 3
    assert not trainer.precision_plugin.incidents
    assert trainer.precision_plugin.state_dict()["dismissed"] == 0
