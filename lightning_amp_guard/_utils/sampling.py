"""Picking a few values from all over a tensor, with no random numbers and, where the layout allows, no kernel."""

from __future__ import annotations

import math

from torch import Tensor


def sample(tensor: Tensor, count: int) -> Tensor:
    """Return at most `count` evenly spaced values of `tensor`, in one dimension.

    Tensors of the same shape are sampled at the same indices. The result is a view, of a copy if `tensor` cannot be
    flattened without one. Pass it through `in_memory_order` first to avoid that copy.
    """
    size, step = tensor.numel(), 1
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1)
        step = tensor.stride(0)
    stride = sample_stride(size, count)
    return tensor.as_strided((math.ceil(size / stride),), (stride * step,))


def sample_stride(size: int, count: int) -> int:
    """Return the stride at which a sample takes at most `count` out of `size` items."""
    stride = math.ceil(size / count)
    # A stride that shares a factor with some dimension would visit only a few of its channels.
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a view with the dimensions sorted by stride, which makes a transposed or channels-last one contiguous."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
