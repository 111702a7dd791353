"""Faults that are not about precision, and steps that cannot be replayed."""

import collections
import itertools
import logging
import queue
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset

from benchmarks.scoreboard.programs import learning_rate_divergence
from lightning_amp_guard import AmpGuard, AmpGuardError
from tests.front_ends import Automatic, in_turn, usually_through
from tests.models import BATCH, Apply, Regressor, batches, is_finite


def test_a_bad_batch_is_skipped_its_damage_undone_and_its_recurrence_counted(front_end, caplog):
    with caplog.at_level(logging.WARNING, "lightning_amp_guard"):
        run = front_end.train(Regressor(), batches(12, nan=[0, 5, 9]))
    incident, model = run.incident, run.model
    assert (incident.cause, incident.action, incident.step, incident.count) == ("data", "skipped", 0, 3)
    assert incident.replays == 3
    assert sum("amp-guard, step" in message for message in caplog.messages) == 1
    assert run.updates == (9, 3)
    assert is_finite(model)
    assert not run.plan
    assert run.scale == 2**16
    if front_end.has_trainer:
        assert run.logged["loss_epoch"] == pytest.approx(torch.stack(model.losses).mean())
    assert model.norm.num_batches_tracked == len(model.losses) == 9
    assert model.error.compute().isfinite()


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_a_bad_micro_batch_does_not_cost_the_rest_of_its_window(front_end, bad):
    def build():
        model = Regressor(optimizer=torch.optim.SGD)
        model.drop.p = 0.0
        return model

    run = front_end.train(build(), batches(3, nan=[bad]), accumulate=3)
    good = Subset(batches(3).dataset, [index for index in range(3 * BATCH) if index // BATCH != bad])
    # A Trainer divides a short window by the full count, as all must here.
    wanted = Automatic().train(build(), DataLoader(good, BATCH), accumulate=3)
    torch.testing.assert_close(run.weights, wanted.weights, rtol=0, atol=0)
    assert "left out 1 of 3 accumulated batches and kept the update" in str(run.incident)


def test_a_redo_of_an_epochs_last_window_updates_where_the_first_run_did(front_end):
    run = front_end.train(Regressor(), batches(3, hot=[2]), accumulate=3)
    given = front_end.train(Regressor(), batches(3, hot=[2]), {"plan": run.plan}, accumulate=3)
    torch.testing.assert_close(run.weights, given.weights, rtol=0, atol=0)


@pytest.mark.parametrize("pack", [lambda batch: [part.numpy() for part in batch], collections.deque, iter])
def test_bad_data_is_named_whatever_holds_it(pack):
    def loss_of(batch):
        x, y = map(torch.as_tensor, batch)
        return F.mse_loss(model(x), y) / 8

    optimizer = torch.optim.SGD((model := Regressor()).parameters(), 0.1)
    with AmpGuard(model) as guard:
        assert (
            guard.backward(loss_of, pack(next(iter(batches(1, nan=[0])))), optimizer=optimizer).incident.cause == "data"
        )


class Ignoring(Regressor):
    def __init__(self, ignored):
        super().__init__()
        self.ignored = ignored

    def training_step(self, batch, batch_idx):
        labels = torch.full((BATCH,), -100) if batch_idx in self.ignored else (batch[1][:, 0] > 0).long()
        loss = F.cross_entropy(self(batch[0]), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss / 8


def test_a_bad_loss_with_finite_gradients_keeps_its_update(front_end):
    run = front_end.train(Ignoring([0, 3]))
    incident = run.incident
    assert (incident.cause, incident.action, incident.count) == ("model", "kept", 2)
    assert run.updates == (8, 0)
    assert not front_end.has_trainer or run.logged["loss"].isfinite()


def assert_stops(front_end, model, loader, cause, module, options):
    with pytest.raises(AmpGuardError, match="stopped learning") as raised:
        front_end.train(model, loader, options)
    assert (raised.value.incident.cause, raised.value.incident.module) == (cause, module)
    assert is_finite(model)
    assert not front_end.latest.plan


DEAD_ENDS = {
    "singularity": (lambda: Regressor(Apply(lambda x: x + (x - x).sqrt())), lambda: batches(40), "model", "middle"),
    "bad data": (Regressor, lambda: batches(50, nan=range(5, 50)), "data", "stem"),
}
IMPATIENT = {"patience": 5}
"""Each lost update is diagnosed, which takes time."""


@in_turn(("model", "loader", "cause", "module"), DEAD_ENDS)
def test_a_run_that_has_stopped_learning_ends_with_the_diagnosis(front_end, model, loader, cause, module):
    assert_stops(front_end, model(), loader(), cause, module, IMPATIENT)


@usually_through("loop")
@pytest.mark.parametrize(("model", "loader", "cause", "module"), DEAD_ENDS.values(), ids=DEAD_ENDS)
def test_it_does_so_by_default(front_end, model, loader, cause, module):
    assert_stops(front_end, model(), loader(), cause, module, {})


def test_so_does_one_whose_every_loss_is_nan(front_end):
    assert_stops(front_end, Ignoring(range(40)), batches(40), "model", "", IMPATIENT)


def test_patience_says_how_soon(front_end):
    with pytest.raises(AmpGuardError, match=r"(?s)has stopped learning.*bad values in the batch"):
        front_end.train(Regressor(), batches(nan=range(8)), {"patience": 3})


@usually_through("automatic")
@pytest.mark.filterwarnings("ignore:.*the loss scale has collapsed")
def test_divergence_is_not_mistaken_for_overflow(front_end):
    model, loader = learning_rate_divergence.build()
    with pytest.raises(AmpGuardError, match="lower the learning rate") as raised:
        front_end.train(model, loader)
    assert raised.value.incident.cause == "divergence"
    assert is_finite(model)
    assert not front_end.latest.plan


def test_a_loss_that_soars_with_its_targets_is_no_divergence(front_end):
    loader = batches(12, hot=[10])
    loader.dataset.tensors[1][6 * BATCH :] *= 100
    assert front_end.train(Regressor(), loader, {"init_scale": 1}).incident.action == "promoted"


def test_bad_data_that_makes_the_step_raise_is_named_before_the_exception_goes_up(front_end):
    with pytest.raises(ValueError, match="to satisfy the constraint"):
        front_end.train(
            Regressor(Apply(lambda x: torch.distributions.Normal(x, 1, validate_args=True).mean)), batches(nan=[3])
        )
    assert front_end.latest.incident.cause == "data"


def test_a_fault_tied_to_a_step_counter_is_skipped_once(front_end):
    class Counting(Regressor):
        def forward(self, x):
            return super().forward(x) * (torch.nan if self.seen == 3 * BATCH else 1)

    assert front_end.train(Counting()).updates == (7, 1)


def test_a_fault_that_lasts_for_some_counts_passes(front_end):
    class Counting(Regressor):
        def forward(self, x):
            return super().forward(x) * (torch.nan if 2 * BATCH <= self.seen < 5 * BATCH else 1)

    assert front_end.train(Counting()).updates == (4, 4)  # One skip shows that it recurs.


@in_turn("error", [KeyError("my bug"), torch.OutOfMemoryError("CUDA out of memory")])
def test_the_users_own_exception_goes_up_unchanged(front_end, error):
    def buggy(x):
        raise error

    with pytest.raises(type(error)) as raised:
        front_end.train(Regressor(Apply(buggy)), batches(), {"audit": False})
    assert raised.value is error
    assert raised.value.__context__ is None
    assert traceback.extract_tb(raised.tb)[-1].name == "buggy"
    assert not front_end.latest.incidents


def test_ctrl_c_is_not_replayed(front_end, monkeypatch):
    calls = itertools.count()

    def interrupt(x):
        next(calls)
        raise KeyboardInterrupt

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would leave SIGINT ignored.
    with pytest.raises(SystemExit if front_end.has_trainer else KeyboardInterrupt):
        front_end.train(Regressor(Apply(interrupt)))
    assert next(calls) == 1


def test_a_failure_that_a_replay_cannot_reproduce_is_skipped_and_explained(front_end):
    fails = queue.SimpleQueue()  # No rollback reaches it.
    for call in range(20):
        fails.put(call == 3)
    run = front_end.train(
        Regressor(Apply(lambda x: x * (torch.inf if fails.get_nowait() else 1))), options={"audit": False}
    )
    assert run.incident.cause == "unknown"
    assert "does not fail as the step did" in str(run.incident)
    assert run.updates == (7, 1)


def test_an_overflow_in_a_backward_pass_under_the_users_autocast_is_not_blamed_on_the_model():
    def loss_of(x):
        with torch.autocast("cpu", torch.float16):
            model(x).float().square().mean().backward()
        return torch.zeros((), requires_grad=True)

    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    with AmpGuard(model) as guard:
        guard.backward(loss_of, 1e5 * torch.randn(8, 8), optimizer=torch.optim.SGD(model.parameters(), 0.1))
    assert [(incident.cause, incident.module) for incident in guard.incidents] == [("overflow", "0")]
    assert "fp32 could not be tried" in str(guard.incidents[0])
