"""Layers and steps that several behaviour tests put into a `Regressor`."""

import random
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.models import Apply, Regressor, batches


class Noisy(nn.Module):
    """Draws from every generator there is, in the dtype of its input."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)
        self.numpy = np.random.default_rng(1)

    def forward(self, x):
        shift = random.random() + np.random.randn() + self.numpy.random() + torch.rand((), generator=self.generator)
        return x + 2 * torch.randn_like(x) + 0.1 * shift


class MomentumTeacher(nn.Module):
    """Writes to its own frozen weights in every step, through `.data`."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(16, 16), nn.Linear(16, 16).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(2048, 16))

    def forward(self, x):
        self.teacher.weight.data = 0.9 * self.teacher.weight.data + 0.1 * self.student.weight.data
        self.queue.data.copy_(self.queue.roll(len(x), 0))
        self.queue[: len(x)] = x.detach()
        return self.student(x) + self.teacher(x) + self.queue.mean(0)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 1, 8, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.layer(x.view(-1, 4, 4), nn.Transformer.generate_square_subsequent_mask(4)).flatten(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 4, 4))[0].flatten(1)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.reentrant = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5)), reentrant

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


class Observer(nn.Module):
    """Holds buffers that start at infinity, one that is expanded, and one that appears on first use."""

    def __init__(self):
        super().__init__()
        self.register_buffer("low", torch.full((17,), torch.inf))
        self.register_buffer("ones", torch.ones(1).expand(16))

    def forward(self, x):
        self.low = torch.minimum(self.low, F.pad(x.detach().float().amin(0), (0, 1), value=torch.inf))
        if not hasattr(self, "mask"):
            self.register_buffer("mask", torch.full((16, 16), -torch.inf).triu(1))
        return (x @ x.T / 4 + self.mask).softmax(-1) @ x * self.ones


class Prototypes(nn.Module):
    """Keeps state in a NumPy array and in tensors within a list."""

    def __init__(self):
        super().__init__()
        self.visits = np.zeros(1)
        self.centres = [torch.zeros(16), torch.zeros(16)]

    def forward(self, x):
        self.visits += 1
        self.centres[0].lerp_(x.detach().float().mean(0), 0.5)
        return x + self.centres[0] + self.visits.item() / 10


def scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        return torch.jit.script(nn.Sequential(nn.Linear(16, 16), nn.ReLU()))


MIDDLES = {
    "arrays and lists": Prototypes,
    "saturated gate": lambda: nn.Sequential(nn.Linear(16, 16), Apply(lambda x: (x / 8 + 12).sigmoid())),
    "noise": Noisy,
    "momentum teacher": MomentumTeacher,
    "attention dropout": Attending,
    "rnn dropout": Recurrent,
    "reentrant checkpoint": lambda: Checkpointed(True),
    "checkpoint": lambda: Checkpointed(False),
    "odd buffers": Observer,
    "scripted": scripted,
    "lazy": lambda: nn.LazyLinear(16),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    "harmless overflow": lambda: Apply(lambda x: (x + torch.tensor([0.0, -1e9] * 8).to(x.dtype)).softmax(-1)),
}


class SecondLoader(Regressor):
    def __init__(self):
        super().__init__()
        self.unlabelled = iter(batches(12))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.head(next(self.unlabelled)[0].repeat(1, 2)).mean() / 8


class FusedAtInference(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.layer(x) if self.training else (x + self.layer.bias).addmm_(x, self.layer.weight.T)


def lose_digits(x):
    """The identity in fp32, and nearly so in fp16."""
    return (x + 300) - 300


def hide_overflow(x):
    return (x * 1e9).nan_to_num() / 1e9
