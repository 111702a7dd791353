"""The step casts its latents to the run's compute dtype, and the schedule casts the timesteps to match. In bf16 999
becomes 1000, one past the end of the table, so the run raises IndexError on the first batch that draws it.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.scoreboard.programs import compute_dtype

STEPS = 100
DTYPE = torch.bfloat16
KIND = "dtype_error"
CULPRIT = ("schedule", "")
FIX = ("schedule",)

BATCH = 32


class Schedule(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", (1 - torch.linspace(1e-4, 2e-2, 1000)).cumprod(0))

    def forward(self, latents, noise, timesteps):
        timesteps = timesteps.to(latents.dtype)
        kept = self.kept[timesteps.long(), None]
        return torch.cat([kept.sqrt() * latents + (1 - kept).sqrt() * noise, timesteps[:, None] / 1000], 1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.schedule = Schedule()
        self.denoiser = nn.Sequential(nn.Linear(9, 64), nn.SiLU(), nn.Linear(64, 8))

    def setup(self, stage):
        self.compute_dtype = compute_dtype(self.trainer)

    def training_step(self, batch, batch_idx):
        latents, noise, timesteps = batch
        return F.mse_loss(self.denoiser(self.schedule(latents.to(self.compute_dtype), noise, timesteps)), noise)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build() -> tuple[L.LightningModule, DataLoader]:
    torch.manual_seed(0)
    n = STEPS * BATCH
    data = TensorDataset(0.5 * torch.randn(n, 8), torch.randn(n, 8), torch.randint(1000, (n,)))
    return Model(), DataLoader(data, batch_size=BATCH)
