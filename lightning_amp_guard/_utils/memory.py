"""Telling when memory has run out."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_amp_guard._utils.tensors import local


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # The host allocator, cuBLAS, cuDNN and MPS report it as a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(values.numel() * values.element_size() for values in map(local, tensors))
