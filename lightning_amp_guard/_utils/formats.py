"""The limits of each floating point dtype, and telling a mask from a value that has gone beyond them.

A mask is a negative number so large that a softmax or a maximum ignores its place: -inf, -1e9 or `finfo.min`. It may
overflow to -inf, and what is added to it is lost, but neither does harm. NaN and +inf are never masks.

Above `CERTAIN`, the range monitor also looks for a gap, since it must tell a mask of -1e4 from an activation of -6e4.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class FloatFormat(NamedTuple):
    dtype: torch.dtype
    name: str
    largest: float
    rounding: float
    """The most that rounding changes a normal value by, as a share of it."""


def _format(dtype: torch.dtype, name: str) -> FloatFormat:
    limits = torch.finfo(dtype)
    return FloatFormat(dtype, name, limits.max, limits.eps / 2)


FP16 = _format(torch.float16, "fp16")
BF16 = _format(torch.bfloat16, "bf16")
FP32 = _format(torch.float32, "fp32")
FORMATS = {entry.dtype: entry for entry in (FP16, BF16, FP32)}
HALF = (torch.float16, torch.bfloat16)


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """Return `torch.promote_types(dtype, torch.float32)`, also for float8, which that refuses."""
    return torch.float32 if dtype.itemsize == 1 else torch.promote_types(dtype, torch.float32)


LIKELY = -FP16.largest / 2
"""Low enough for a mask that was written for fp16. Use it where a real value that is taken for one costs little, as
when it drops out of a sample."""
CERTAIN = -1e8
"""No activation or input is this low. Use it where a real value that is taken for a mask would hide a fault."""
_LOPSIDED = 64
"""Real values spread to both sides of zero. A tensor that goes this many times further down than up holds a mask."""


def is_mask(values: Tensor, limit: float | Tensor) -> Tensor:
    """Return which of `values` are masks, where `limit` is `LIKELY`, `CERTAIN`, or what a gap in them suggests."""
    return values <= limit


def unmasked_max(tensor: Tensor) -> Tensor:
    """Return a scalar that is finite unless `tensor` holds NaN or +inf, or is all -inf. It does not wait."""
    return tensor if tensor.ndim == 0 else tensor.detach().amax()


def unmasked_peak(low: float, high: float) -> float:
    """Return the largest magnitude in a tensor with these extremes, or `high` if `low` is a mask."""
    peak = max(high, -low)
    return peak if high > peak / _LOPSIDED else high
