"""The sizes of many tensors, and the distances between them, with a wait or two for the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lightning_amp_guard._utils.formats import CERTAIN, is_mask
from lightning_amp_guard._utils.tensors import read_all

_PART = 1 << 22
"""So many values are compared at a time, which bounds the memory that it takes."""

Pair = tuple[Tensor | None, Tensor]


def relative(groups: Sequence[tuple[Mapping[str, Tensor], Mapping[str, Tensor]]]) -> list[float]:
    """Return `norm(got - wanted) / norm(wanted)` for each `(got, wanted)`, taken over all tensors of the pair.

    For integers it is the share that differ. What is missing counts as zero, and masks are left out.
    """
    pairs = [(got.get(name), values) for got, wanted in groups for name, values in wanted.items()]
    squares, errors = iter(_squares(pairs)), []
    for _, wanted in groups:
        sums = [next(squares) for _ in wanted]
        difference, size = sum(entry[0] for entry in sums), sum(entry[1] for entry in sums)
        error = math.sqrt(difference / size) if size else 0.0
        if any(map(_is_integer, wanted.values())):
            error = error**2
        errors.append(math.inf if math.isnan(difference) else error)
    return errors


def typical(tensors: Sequence[Tensor]) -> list[float]:
    """Return the root mean square of each tensor."""
    sums = _squares([(tensor, tensor) for tensor in tensors])
    return [math.sqrt(size / max(tensor.numel(), 1)) for tensor, (_, size) in zip(tensors, sums, strict=True)]


def _squares(pairs: Sequence[Pair]) -> list[list[float]]:
    """Return for each `(got, wanted)` the squared norms of `got - wanted` and of `wanted`, in fp64 where needed."""
    sums = _summed(pairs, _norms)
    # Squares leave fp32's range long before the values do, and a second tensor that is so large may hold a mask.
    odd = [index for index, (gap, size) in enumerate(sums) if not (1e-12 < size < CERTAIN**2 and gap < 1e36)]
    for index, exact in zip(odd, _summed([pairs[index] for index in odd], _norms_in_fp64), strict=True):
        sums[index] = exact
    return sums


def _summed(pairs: Sequence[Pair], norms: Callable[[Tensor, Tensor], Tensor]) -> list[list[float]]:
    """Return for each pair the squares of its two `norms`, computed in chunks and fetched together."""
    parts = []
    for index, (got, wanted) in enumerate(pairs):
        if got is None or got.shape != wanted.shape:
            got = wanted.new_zeros(1).expand(wanted.numel())
        for ours, theirs in zip(got.reshape(-1).split(_PART), wanted.reshape(-1).split(_PART), strict=True):
            parts.append((index, _on_device_or_host(_mismatches if _is_integer(wanted) else norms, ours, theirs)))
    sums = [[0.0, 0.0] for _ in pairs]
    for (index, _), values in zip(parts, read_all([part for _, part in parts]), strict=True):
        sums[index] = [total + value * value for total, value in zip(sums[index], values, strict=True)]
    return sums


def _on_device_or_host(norms: Callable[[Tensor, Tensor], Tensor], got: Tensor, wanted: Tensor) -> Tensor:
    """Return `norms(got, wanted)`, computed on the host if the devices differ or the device is out of memory."""
    if got.device == wanted.device:
        try:
            return norms(got, wanted)
        except torch.OutOfMemoryError:
            pass
    return norms(got.cpu(), wanted.cpu())


def _norms(got: Tensor, wanted: Tensor) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(got - wanted), torch.linalg.vector_norm(wanted)])


def _norms_in_fp64(got: Tensor, wanted: Tensor) -> Tensor:
    """As `_norms`, in double precision and without the masks and non-finite values of `wanted`."""
    if wanted.is_complex():
        return _norms(got.to(torch.complex128), wanted.to(torch.complex128))
    kept = wanted.isfinite() & (got.isfinite() | ~is_mask(wanted, CERTAIN))
    return _norms(got.double().where(kept, 0.0), wanted.double().where(kept, 0.0))


def _mismatches(got: Tensor, wanted: Tensor) -> Tensor:
    """Return the square roots of the unequal and the total count, which `_summed` squares as it does norms."""
    count = (got != wanted).sum()
    return torch.stack([count, torch.full_like(count, wanted.numel())]).sqrt()


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
