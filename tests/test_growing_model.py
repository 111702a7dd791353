"""The guard remembers the model's modules and parameters between steps, and must see every change to them."""

import pytest
import torch
from torch import nn

from lightning_amp_guard import AmpGuard
from tests.front_ends import in_turn
from tests.models import BATCH, Apply, Regressor, batches, is_finite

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


@in_turn("first", [10, 13])
def test_a_large_buffer_is_checked_in_each_step_that_replaces_it(front_end, first):
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.zeros(50_000))

        def forward(self, x):
            if model.seen >= first * BATCH:
                self.bank = self.bank.roll(1)
                self.bank[0] = x.detach().abs().max() * (1e5 if model.seen >= 13 * BATCH else 1)
            return x

    model = Regressor(Queue())
    assert front_end.train(model, batches(15), {"init_scale": 1024}).incident.repaired
    assert is_finite(model)
