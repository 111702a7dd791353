"""A small network with a place for a fault, and running a step as a user of plain autocast would."""

import torch
import torch.nn.functional as F
from torch import nn

from lightning_amp_guard import cuda_numerics


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm, self.head = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 2)
        self.middle = middle or nn.Identity()

    def forward(self, x):
        return self.head(self.middle(self.norm(self.stem(x)).to(self.stem(x[:1]).dtype)))

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])


def batch(gain=1.0):
    generator = torch.Generator().manual_seed(0)
    return gain * torch.randn(16, 8, generator=generator), torch.randn(16, 2, generator=generator)


def gradients(model, step, data, dtype=None, scale=1.0):
    """Those of one step in fp32, or under autocast, as one vector. NaN if it raises."""
    model.zero_grad()
    try:
        with cuda_numerics():
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = step(data)
            (loss * scale).backward()
    except RuntimeError:
        return torch.tensor(torch.nan)
    return torch.cat([weight.grad.flatten().float() / scale for weight in model.parameters() if weight.requires_grad])


def is_close(got, wanted, share=0.05):
    return bool((got - wanted).norm() < share * wanted.norm())
