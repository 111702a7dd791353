"""The moving average of the weights is stored in bf16 to save memory, so its small steps towards the live weights
round to nothing and it stays near its first values. Training looks perfect; only validation, which uses the average,
shows it.
"""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 200
DTYPE = torch.bfloat16
KIND = "silent"
CULPRIT = ("average",)
FIX = ()  # Keeping the average in fp32 is enough, and the hand arm starts from fp32 weights.
TRAINER = {"val_check_interval": 100}

BATCH = 32


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
        self.average = copy.deepcopy(self.net).requires_grad_(False).to(DTYPE)
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        for weight in self.target.parameters():  # As in fine-tuning, the way to go is short beside the weights.
            weight.mul_(1 + 0.1 * torch.randn_like(weight))

    def error(self, net, x):
        return 1e3 * F.mse_loss(
            net(x).float(), self.target(x).float() + 0.005 * torch.randn(len(x), 4, device=x.device)
        )

    def training_step(self, batch, batch_idx):
        return self.error(self.net, batch[0])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.error(self.average, batch[0]))

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        for slow, fast in zip(self.average.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(fast.to(slow.dtype), 0.015)

    def val_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(256, 16)), batch_size=256)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=1e-3)


def build() -> tuple[L.LightningModule, DataLoader]:
    torch.manual_seed(0)
    return Model(), DataLoader(TensorDataset(torch.randn(STEPS * BATCH, 16)), batch_size=BATCH)
