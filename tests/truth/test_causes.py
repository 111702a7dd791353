"""Tell the truth: faults that are not about precision, and steps that cannot be replayed."""

import io
import itertools
import logging
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset

from lightning_amp_guard import AmpGuardError
from tests.models import BATCH, Apply, Regressor, batches, count_updates, fit, guarded, is_finite, only_incident


def test_a_bad_batch_is_skipped_its_damage_undone_and_its_recurrence_counted(caplog):
    with caplog.at_level(logging.WARNING, "lightning_amp_guard"):
        trainer = fit(Regressor(), batches(12, nan=[0, 5, 9]))
    incident, model = only_incident(trainer), trainer.model
    assert (incident.cause, incident.action, incident.step, incident.count) == ("data", "skipped", 0, 3)
    assert incident.replays == 3
    assert sum("amp-guard, step" in message for message in caplog.messages) == 1
    assert count_updates(trainer) == [(9, 3)]
    assert is_finite(model)
    assert not trainer.precision_plugin.plan
    assert trainer.scaler.get_scale() == 2**16
    assert trainer.callback_metrics["loss_epoch"] == pytest.approx(torch.stack(model.losses).mean())
    assert model.norm.num_batches_tracked == len(model.losses) == 9
    assert model.error.compute().isfinite()


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_a_bad_micro_batch_does_not_cost_the_rest_of_its_window(bad):
    def build():
        model = Regressor(optimizer=torch.optim.SGD)
        model.drop.p = 0.0
        return model

    trainer = fit(build(), batches(3, nan=[bad]), accumulate_grad_batches=3)
    good = Subset(batches(3).dataset, [index for index in range(3 * BATCH) if index // BATCH != bad])
    wanted = fit(build(), DataLoader(good, BATCH), accumulate_grad_batches=3)
    torch.testing.assert_close(trainer.model.state_dict(), wanted.model.state_dict(), rtol=0, atol=0)


class Ignoring(Regressor):
    def __init__(self, ignored):
        super().__init__()
        self.ignored = ignored

    def training_step(self, batch, batch_idx):
        labels = torch.full((BATCH,), -100) if batch_idx in self.ignored else (batch[1][:, 0] > 0).long()
        loss = F.cross_entropy(self(batch[0]), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss / 8


def test_a_bad_loss_with_finite_gradients_keeps_its_update():
    trainer = fit(Ignoring([0, 3]))
    incident = only_incident(trainer)
    assert (incident.cause, incident.action, incident.count) == ("model", "kept", 2)
    assert count_updates(trainer) == [(8, 0)]
    assert trainer.callback_metrics["loss"].isfinite()


@pytest.mark.parametrize(
    ("model", "loader", "cause", "module"),
    [
        (lambda: Regressor(Apply(lambda x: x + (x - x).sqrt())), lambda: batches(40), "model", "middle"),
        (Regressor, lambda: batches(50, nan=range(5, 50)), "data", "stem"),
        (lambda: Ignoring(range(40)), lambda: batches(40), "model", ""),
    ],
)
def test_a_run_that_has_stopped_learning_ends_with_the_diagnosis(model, loader, cause, module):
    trainer, model = guarded(), model()
    with pytest.raises(AmpGuardError, match="stopped learning") as raised:
        trainer.fit(model, loader())
    assert (raised.value.incident.cause, raised.value.incident.module) == (cause, module)
    assert is_finite(model)
    assert not trainer.precision_plugin.plan


def test_divergence_is_not_mistaken_for_overflow():
    class Linear(Regressor):
        def forward(self, x):
            return self.head(x.repeat(1, 2))

    trainer, model = guarded(), Linear(optimizer=torch.optim.SGD, lr=8.0)
    with pytest.raises(AmpGuardError, match="lower the learning rate") as raised:
        trainer.fit(model, batches(150))
    assert raised.value.incident.cause == "divergence"
    assert is_finite(model)
    assert not trainer.precision_plugin.plan


def test_a_loss_that_soars_with_its_targets_is_no_divergence():
    loader = batches(12, hot=[10])
    loader.dataset.tensors[1][6 * BATCH :] *= 100
    assert only_incident(fit(Regressor(), loader, {"init_scale": 1})).action == "promoted"


def test_bad_data_that_makes_the_step_raise_is_named_before_the_exception_goes_up():
    trainer = guarded()
    with pytest.raises(ValueError, match="to satisfy the constraint"):
        trainer.fit(
            Regressor(Apply(lambda x: torch.distributions.Normal(x, 1, validate_args=True).mean)), batches(nan=[3])
        )
    assert only_incident(trainer).cause == "data"


def test_a_fault_tied_to_a_step_counter_is_skipped_once():
    class Counting(Regressor):
        def forward(self, x):
            return super().forward(x) * (torch.nan if self.seen == 3 * BATCH else 1)

    assert count_updates(fit(Counting())) == [(7, 1)]


@pytest.mark.parametrize("error", [KeyError("my bug"), torch.OutOfMemoryError("CUDA out of memory")], ids=repr)
def test_the_users_own_exception_goes_up_unchanged(error):
    def buggy(x):
        raise error

    trainer = guarded({"audit": False})
    with pytest.raises(type(error)) as raised:
        trainer.fit(Regressor(Apply(buggy)), batches())
    assert raised.value is error
    assert raised.value.__context__ is None
    assert traceback.extract_tb(raised.tb)[-1].name == "buggy"
    assert not trainer.precision_plugin.incidents


def test_ctrl_c_is_not_replayed(monkeypatch):
    calls = itertools.count()

    def interrupt(x):
        next(calls)
        raise KeyboardInterrupt

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would leave SIGINT ignored.
    with pytest.raises(SystemExit):
        fit(Regressor(Apply(interrupt)))
    assert next(calls) == 1


def test_a_failure_that_a_replay_cannot_reproduce_is_skipped_and_explained():
    calls = io.BytesIO(bytes([0, 0, 0, 1]))
    trainer = fit(Regressor(Apply(lambda x: x * (torch.inf if any(calls.read(1)) else 1))), options={"audit": False})
    assert only_incident(trainer).cause == "unknown"
    assert "does not fail as the step did" in str(only_incident(trainer))
    assert count_updates(trainer) == [(7, 1)]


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
