"""On a card without bf16, a Muon optimizer orthogonalises its momentum in fp16, and casts before it normalises. The
output layer starts at zero, so the first layer has no gradient yet, and with the norm's floor gone its update is 0 / 0.
The hand fix normalises first.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.scoreboard.programs import compute_dtype

STEPS = 80
KIND = "poisoned_state"
CULPRIT = ("net", "")
FIX = ()

BATCH = 64


class Muon(torch.optim.Optimizer):
    def __init__(self, params, lr, dtype, casts_first):
        super().__init__(params, {"lr": lr})
        self.dtype, self.casts_first = dtype, casts_first

    def orthogonal(self, matrix):
        x = (
            F.normalize((matrix.to(self.dtype) if self.casts_first else matrix).flatten(), dim=0)
            .view_as(matrix)
            .to(self.dtype)
        )
        for _ in range(8):
            x = 1.5 * x - 0.5 * (x @ x.T) @ x
        return x

    def step(self, closure=None):
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    momentum = (
                        self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
                    )
                    weight.sub_(self.orthogonal(momentum), alpha=group["lr"])
        return loss


class Model(L.LightningModule):
    casts_first = True

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32, bias=False), nn.GELU(), nn.Linear(32, 8, bias=False))
        nn.init.zeros_(self.net[2].weight)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return Muon(self.parameters(), 0.03, compute_dtype(self.trainer), self.casts_first)


def mend(model):
    model.casts_first = False


def build() -> tuple[L.LightningModule, DataLoader]:
    torch.manual_seed(0)
    x = torch.randn(STEPS * BATCH, 16)
    return Model(), DataLoader(TensorDataset(x, x[:, :8] + 0.2 * torch.randn(len(x), 8)), batch_size=BATCH)
