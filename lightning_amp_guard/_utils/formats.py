"""The limits of each floating point dtype."""

from __future__ import annotations

from typing import NamedTuple

import torch


class FloatFormat(NamedTuple):
    dtype: torch.dtype
    name: str
    largest: float
    rounding: float
    """The most that rounding changes a normal value by, as a share of it."""
    needs_scale: bool
    """Whether its range is so narrow that gradients need a loss scale."""


def _format(dtype: torch.dtype, name: str, *, needs_scale: bool = False) -> FloatFormat:
    limits = torch.finfo(dtype)
    return FloatFormat(dtype, name, limits.max, limits.eps / 2, needs_scale)


FP16 = _format(torch.float16, "fp16", needs_scale=True)
BF16 = _format(torch.bfloat16, "bf16")
FP32 = _format(torch.float32, "fp32")
FORMATS = {entry.dtype: entry for entry in (FP16, BF16, FP32)}
HALF = (torch.float16, torch.bfloat16)
