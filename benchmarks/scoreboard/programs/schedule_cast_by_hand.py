"""The noise schedule is cast to the run's compute dtype, as diffusion scripts do with everything frozen. Its first
entries round to exactly 1, so those timesteps add no noise and their signal-to-noise weight is inf / inf. The hand fix
keeps the table in fp32.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.scoreboard.programs import compute_dtype

STEPS = 100
KIND = "underflow"
CULPRIT = ("schedule",)
FIX = ()

BATCH = 64


class Schedule(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = (1 - torch.linspace(1e-4, 0.1, 100)).cumprod(0)
        self.compute_dtype = torch.float32

    def forward(self, clean, noise, timesteps):
        kept = self.kept.to(clean.device, self.compute_dtype)[timesteps, None]
        ratio = kept / (1 - kept)
        return kept.sqrt() * clean + (1 - kept).sqrt() * noise, ratio.clamp(max=5) / ratio, ratio.log() / 10


class Model(L.LightningModule):
    casts_schedule = True

    def __init__(self):
        super().__init__()
        self.schedule = Schedule()
        self.denoiser = nn.Sequential(nn.Linear(9, 64), nn.SiLU(), nn.Linear(64, 8))

    def setup(self, stage):
        if self.casts_schedule:
            self.schedule.compute_dtype = compute_dtype(self.trainer)

    def training_step(self, batch, batch_idx):
        clean, noise, timesteps = batch
        noisy, weight, level = self.schedule(clean, noise, timesteps)
        return (weight * (self.denoiser(torch.cat([noisy, level], 1)) - noise) ** 2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def mend(model):
    model.casts_schedule = False


def build() -> tuple[L.LightningModule, DataLoader]:
    torch.manual_seed(0)
    n = STEPS * BATCH
    data = TensorDataset(0.5 * torch.randn(n, 8), torch.randn(n, 8), torch.randint(100, (n,)))
    return Model(), DataLoader(data, batch_size=BATCH)
