"""Telling when memory has run out."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_amp_guard._utils.tensors import local


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # The host allocator, CUDA itself, cuBLAS and cuDNN have no class for it. These are the words of their C++ code.
    signs = ("DefaultCPUAllocator: ", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(values.numel() * values.element_size() for values in map(local, tensors))
