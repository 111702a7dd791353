"""Sharpness-aware training moves the weights along the first backward pass's gradients and takes the move back after
the second. No scaler looks at the first pass, so its routine overflow makes the move NaN and the weights stay NaN. The
hand fix makes no move when that norm is not finite.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 100
KIND = "poisoned_state"
CULPRIT = ("", "net")
FIX = ()

BATCH = 32


class Model(L.LightningModule):
    checks = False

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch, batch_idx):
        x, y = batch
        optimizer = self.optimizers()
        loss = F.mse_loss(self.net(x), y)
        self.manual_backward(loss)
        with torch.no_grad():
            norm = torch.stack([weight.grad.norm() for weight in self.parameters()]).norm()
            moves = [0.05 * weight.grad / norm for weight in self.parameters()]
            if self.checks and not norm.isfinite():
                moves = [torch.zeros_like(move) for move in moves]
            for weight, move in zip(self.parameters(), moves, strict=True):
                weight.add_(move)
        optimizer.zero_grad()
        self.manual_backward(F.mse_loss(self.net(x), y))
        with torch.no_grad():
            for weight, move in zip(self.parameters(), moves, strict=True):
                weight.sub_(move)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=2e-2, momentum=0.9)


def mend(model):
    model.checks = True


def build() -> tuple[L.LightningModule, DataLoader]:
    torch.manual_seed(0)
    x = torch.randn(STEPS * BATCH, 8)
    y = 2 + x[:, :2].sum(1, keepdim=True) + 0.3 * torch.randn(len(x), 1)
    return Model(), DataLoader(TensorDataset(x, y), batch_size=BATCH)
