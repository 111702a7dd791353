"""Seeded random models: one planted fault is named and repaired, and without it the run equals stock."""

import random

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from tests.front_ends import in_turn
from tests.harm.support import assert_equals_stock
from tests.models import batches, is_finite

WIDTH, STEPS = 16, 12
SEEDS = range(24)


# Each is the identity in fp32, for the values that occur here.
FAULTS = {
    "overflow": lambda x: x * 1e7 / 1e7,
    "matmul overflow": lambda x: x @ (1e6 * torch.eye(WIDTH)) / 1e6,
    "underflow": lambda x: x * (x * 0 + 1e-9) / (x * 0 + 1e-9),
    "underflow in backward": lambda x: x + (x * 0 + 1e-10).sqrt(),
    "dtype error": lambda x: x.masked_fill(x > 1e4, -1e9),
    "silent overflow": lambda x: (x * 1e9).nan_to_num() / 1e9,
}


class Block(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.norm = rng.choice([nn.LayerNorm, nn.BatchNorm1d, nn.Identity])(WIDTH)
        self.after = rng.choice([nn.ReLU(inplace=True), nn.GELU(), nn.SiLU(), nn.Dropout(0.2)])
        self.residual = rng.random() < 0.5
        self.fault = None

    def forward(self, x):
        h = self.layer(x)
        h = self.after(self.norm(self.fault(h) if self.fault else h))
        return x + h if self.residual else h


def random_tree(rng, depth=0):
    if depth == 2 or (depth and rng.random() < 0.5):
        return Block(rng)
    return nn.Sequential(*(random_tree(rng, depth + 1) for _ in range(rng.randint(2, 3))))


class RandomModel(L.LightningModule):
    def __init__(self, seed, faulty):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.stem, self.body, self.head = nn.Linear(8, WIDTH), random_tree(rng), nn.Linear(WIDTH, 2)
        self.window = rng.choice([1, 1, 3])
        self.optimizer_class = rng.choice([torch.optim.Adam, torch.optim.SGD])
        self.kind = list(FAULTS)[seed % len(FAULTS)]
        self.culprit = rng.choice([path for path, module in self.named_modules() if isinstance(module, Block)])
        # A silent fault is found by the next audit, so it has to start before the last one.
        self.onset = rng.randrange(5 if "silent" in self.kind else STEPS) if faulty else STEPS

    def training_step(self, batch, batch_idx):
        self.get_submodule(self.culprit).fault = FAULTS[self.kind] if batch_idx >= self.onset else None
        loss = F.mse_loss(self.head(self.body(self.stem(batch[0]))), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=1e-2)


@in_turn("seed", SEEDS)
def test_a_planted_fault_is_named_and_repaired(front_end, seed):
    model = RandomModel(seed, faulty=True)
    run = front_end.train(model, batches(STEPS), {"init_scale": 1024}, accumulate=model.window)
    (incident,) = run.incidents
    assert (incident.module, incident.action) == (model.culprit, "promoted")
    assert incident.cause in model.kind
    if "silent" not in model.kind:
        assert incident.step == model.onset // model.window
        assert run.updates == (STEPS // model.window, 0)
    assert is_finite(model)
    assert not front_end.has_trainer or run.logged["loss"].isfinite()
    assert all(value.isfinite().all() for state in run.optimizer.state.values() for value in state.values())


@in_turn("seed", SEEDS)
def test_without_the_fault_the_run_equals_stock(front_end, seed):
    window = RandomModel(seed, faulty=False).window
    assert_equals_stock(front_end, lambda: RandomModel(seed, faulty=False), lambda: batches(STEPS), accumulate=window)
