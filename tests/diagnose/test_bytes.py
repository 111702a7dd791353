"""`diagnose` leaves every byte of a model as it was, whatever the model holds and its step does to it."""

import random

import pytest
import torch
from torch import nn

from lightning_amp_guard import diagnose
from tests.kernels import WIDTH, Dequantized, Fused, Packed, Wrapped, load, stack, store


class CastsItsBias(nn.Linear):
    def forward(self, hidden):
        self.bias.data = self.bias.data.half()
        return super().forward(hidden)


class HandsOverItsScale(nn.Linear):
    """Its first call moves an attribute of the weight into a state of its own."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.weight.scale, self.state = torch.rand(WIDTH), {}

    def forward(self, hidden):
        if self.weight.scale is not None:
            self.state["scale"], self.weight.scale = self.weight.scale, None
        return super().forward(hidden) * self.state["scale"]


class CountsByPointer(nn.Module):
    def __init__(self, size, held):
        super().__init__()
        if held == "buffer":
            self.register_buffer("counts", torch.zeros(size))
        else:
            self.counts = nn.Parameter(torch.zeros(size), requires_grad=held == "trained")

    def forward(self, hidden):
        store(self.counts, load(self.counts) + 1)
        return hidden


PARTS = [
    lambda: Packed("subclass", torch.bfloat16, rows=4096),
    lambda: Packed("parameter"),
    lambda: Packed("buffer", torch.bfloat16),
    lambda: Packed("buffer", rows=16384),
    lambda: Wrapped("parameter"),
    lambda: Wrapped("buffer"),
    lambda: CastsItsBias(WIDTH, WIDTH),
    lambda: CountsByPointer(4, "buffer"),
    lambda: CountsByPointer(50_000, "buffer"),
    lambda: CountsByPointer(4, "parameter"),
    lambda: CountsByPointer(500_000, "parameter"),
    lambda: CountsByPointer(50_000, "parameter"),
    lambda: Fused(in_place=True),
    lambda: nn.Linear(WIDTH, WIDTH).half(),
    lambda: nn.BatchNorm1d(WIDTH),
    HandsOverItsScale,
    Dequantized,
    lambda: CountsByPointer(4, "trained"),
    lambda: CountsByPointer(50_000, "trained"),
]


def bytes_in(value):
    """Return all that a model holds, as plain values that compare by their bits."""
    if isinstance(value, nn.Module):
        return bytes_in(vars(value))
    if isinstance(value, dict):
        return {key: bytes_in(item) for key, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return repr(value)
    raw = None if hasattr(value, "inner") else value.detach().reshape(-1).view(torch.uint8).numpy().tobytes()
    return id(value), type(value), value.dtype, value.shape, value.requires_grad, raw, bytes_in(vars(value))


@pytest.mark.parametrize("seed", range(len(PARTS)))
def test_every_byte_is_as_it_was(seed):
    torch.manual_seed(seed)
    parts = [PARTS[seed], *random.Random(seed).sample(PARTS, seed % 3)]
    model = stack(nn.LayerNorm(WIDTH), *(part() for part in parts), gain=2e5 if seed % 3 else 1.0)
    before = bytes_in(model)
    dtype = torch.bfloat16 if seed == 3 else torch.float16
    diagnose(model, lambda batch: model(batch).float().square().mean(), torch.randn(16, WIDTH), dtype=dtype)
    assert bytes_in(model) == before
