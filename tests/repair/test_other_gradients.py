"""Tensors that get gradients and are in none of the step's optimizers."""

import pytest
import torch
from torch import nn

from lightning_amp_guard import GuardedScaler
from tests.front_ends import in_turn
from tests.models import BATCH, Apply, Regressor, assert_identical, batches

OPTIONS = {"init_scale": 256}


class Perturbed(Regressor):
    """Adds to its inputs a tensor that is no weight, and whose gradient adds up over the whole run."""

    def __init__(self, middle=None):
        super().__init__(middle)
        self.delta = torch.zeros(BATCH, 8, requires_grad=True)

    def forward(self, x):
        return super().forward(x + self.delta)


@in_turn("accumulate", [1, 2])
def test_a_redo_adds_its_gradient_once(front_end, accumulate):
    def train(**options):
        model = Perturbed(Apply(lambda x: x * model.factors[model.seen // BATCH] / model.factors[model.seen // BATCH]))
        model.factors = [1.0] * 5 + [2.0**20] * 3
        return front_end.train(model, batches(), OPTIONS | options, accumulate=accumulate)

    run = train()
    assert run.incident.repaired and run.updates == (8 // accumulate, 0)
    got, wanted = run.model.delta.grad, train(plan=run.plan).model.delta.grad
    assert (got - wanted).norm() < 0.02 * wanted.norm()


def test_the_replays_of_a_harmless_suspect_add_nothing(front_end):
    def build():
        other = nn.Linear(16, 16)
        return Perturbed(nn.Sequential(Apply(lambda x: x + 1e-3 * other((x + 8192) - 8192))))

    torch.manual_seed(0)
    stock = front_end.train_stock(build(), batches(3), OPTIONS)
    torch.manual_seed(0)
    run = front_end.train(build(), batches(3), OPTIONS)
    assert run.dismissed and not run.incidents
    assert_identical(run.model.delta.grad, stock.model.delta.grad)


def test_a_skipped_batch_leaves_no_nan(front_end):
    run = front_end.train(Perturbed(), batches(4, nan=[2]), OPTIONS)
    assert run.updates == (3, 1)
    assert run.model.delta.grad.isfinite().all()


def test_a_lazy_layer_that_has_not_run_does_not_prevent_a_repair(front_end):
    model = Regressor()
    model.configure_optimizers = lambda: torch.optim.SGD([*model.stem.parameters(), *model.head.parameters()], 0.01)
    model.later = nn.LazyLinear(2)
    assert front_end.train(model, batches(3, hot=[1]), OPTIONS).incident.repaired


@pytest.mark.parametrize("clears_late", [False, True])
def test_a_leaf_that_a_loop_hands_to_the_model_gets_the_gradient_of_the_redo(clears_late):
    def train(**options):
        model, delta = Regressor(), torch.zeros(BATCH, 8, requires_grad=True)
        optimizer = model.configure_optimizers()
        with GuardedScaler(model, **OPTIONS, **options) as scaler:
            for x, y in batches(4, hot=[3]):
                optimizer.zero_grad()
                delta.grad = delta.grad if clears_late else None
                with torch.autocast("cpu", torch.float16):
                    loss = (model(x + delta) - y).square().mean()
                delta.grad = None
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        return scaler.plan, delta.grad

    plan, got = train()
    _, wanted = train(plan=plan)
    assert plan and (got - wanted).norm() < 0.02 * wanted.norm()


def test_a_leaf_that_the_step_resizes(front_end):
    class Resizing(Perturbed):
        def training_step(self, batch, batch_idx):
            rows = BATCH if batch_idx < 3 else BATCH // 2
            if rows != len(self.delta):
                self.delta.grad, self.delta.data = None, torch.zeros(rows, 8)
            return super().training_step([part[:rows] for part in batch], batch_idx)

    run = front_end.train(Resizing(), batches(4, hot=[3]), OPTIONS)
    assert run.incident.repaired and run.model.delta.grad.isfinite().all()
