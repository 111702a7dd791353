"""The guard remembers the model's modules and parameters between steps, and must see every change to them."""

import pytest
import torch
from torch import nn

from lightning_amp_guard import AmpGuard, NonFiniteDetector
from tests.front_ends import in_turn
from tests.models import BATCH, Apply, Regressor, batches, fit_plain, is_finite

CHANGES = {
    "a new module": lambda model: model.append(nn.Linear(4, 4)),
    "a replaced module": lambda model: model.__setitem__(1, nn.Linear(4, 4)),
    "a replaced weight": lambda model: setattr(model[1], "weight", nn.Parameter(torch.eye(4))),
    "an unfrozen weight": lambda model: model[1].requires_grad_(True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_weight_outside_the_optimizer_keeps_its_gradient(change):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    optimizer = torch.optim.SGD(model[0].parameters(), 0.01)
    with AmpGuard(model, init_scale=8) as guard:
        for step in range(4):
            if step == 3:
                change(model)
                model[-1].weight.grad = kept = torch.ones(4, 4)
            assert guard.backward(lambda x: model(x).float().square().mean(), torch.ones(2, 4), optimizer=optimizer).ok
            optimizer.step()
    assert model[-1].weight.grad is kept
    assert torch.equal(kept, torch.ones(4, 4))


@in_turn("cause", ["nan", "hot"])
def test_a_module_that_arrives_between_two_audits_is_rolled_back(front_end, cause):
    def swap(batch_idx, guard):
        if batch_idx in (5, 7, 9, 10, 11):
            model.middle = nn.BatchNorm1d(16, affine=False)

    model = Regressor(nn.BatchNorm1d(16, affine=False))
    run = front_end.train(model, batches(15, **{cause: [13]}), before_batch=swap)
    assert is_finite(model)
    assert model.middle.num_batches_tracked == 3 + run.incident.repaired


def test_a_scan_in_every_step_misses_no_write_to_a_large_buffer(front_end):
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.zeros(50_000))

        def forward(self, x):
            self.inner = Apply(torch.tanh)
            if model.seen >= 10 * BATCH:
                self.bank.add_(x.detach().float().abs().mean())
            return self.inner(x)

    model = Regressor(Queue())
    assert front_end.train(model, batches(14, hot=[13])).incident.repaired
    assert is_finite(model)


@in_turn("factor", [1e5, -1e5])
@pytest.mark.parametrize("shift", [lambda bank: bank.roll(1), lambda bank: torch.cat([bank[-1:], bank[:-1]])])
def test_a_large_buffer_that_steps_begin_to_replace_is_checked(front_end, factor, shift):
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.zeros(50_000))

        def forward(self, x):
            if model.seen >= 10 * BATCH:
                self.bank = shift(self.bank)
                self.bank[0] = x.detach().abs().max() * (factor if model.seen >= 13 * BATCH else 1)
            return x

    model = Regressor(Queue())
    assert front_end.train(model, batches(15), {"init_scale": 1024}).incident.repaired
    assert is_finite(model)


class Bank(nn.Module):
    """Writes to a large buffer in the calls that `writes`, and hands it to `then`. Call 14 overflows there."""

    def __init__(self, writes, then=lambda bank: bank):
        super().__init__()
        self.register_buffer("bank", torch.ones(50_000))
        self.calls, self.writes, self.then = 0, writes, then

    def forward(self, x):
        if self.calls in self.writes:
            self.bank[:2].add_(x.detach().abs().max() * (1e5 if self.calls == 14 else 1))
            self.bank = self.then(self.bank)
        self.calls += 1
        return x


@in_turn("then", [lambda bank: bank / bank.norm(), torch.Tensor.detach])
def test_a_large_buffer_that_is_written_to_and_then_replaced_is_repaired(front_end, then):
    model = Regressor(Bank(range(10, 16), then))
    assert front_end.train(model, batches(16), {"init_scale": 1024}).incident.repaired
    assert is_finite(model)


def test_the_detector_learns_of_a_write_in_an_earlier_micro_batch():
    model, detector = Regressor(Bank(range(10, 16, 2))), NonFiniteDetector()
    scaler = torch.amp.GradScaler("cpu", 256)
    with pytest.warns(UserWarning, match="fp16 overflow in middle"):
        fit_plain(model, batches(16), scaler=scaler, callbacks=[detector], accumulate_grad_batches=2)
    assert len(detector.incidents) == 1


@in_turn("first", [0, 9])
def test_a_large_average_with_a_rare_write_is_rolled_back(front_end, first):
    class Codebook(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.ones(50_000))

        def forward(self, x):
            if x.isnan().any():  # No audit has seen this write, and it moves no version counter.
                self.codes.data[0] += x.detach().sum()
            if model.seen >= first * BATCH:
                self.codes = 0.99 * self.codes
            return x

    model = Regressor(Codebook())
    front_end.train(model, batches(15, nan=[13]), {"init_scale": 1024})
    assert is_finite(model)


def test_a_large_buffer_that_only_some_steps_replace_is_checked(front_end):
    class Bank(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.zeros(50_000))

        def forward(self, x):
            if (step := model.seen // BATCH) in (10, 13, 16):
                self.bank = self.bank + x.detach().abs().max() * (1e5 if step == 16 else 1)
            return x

    model = Regressor(Bank())
    assert front_end.train(model, batches(18), {"init_scale": 1024}).incident.repaired
    assert is_finite(model)
