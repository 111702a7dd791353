"""Telling when memory has run out, and when it is about to."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from lightning_amp_guard.base.tensors import local


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # The host allocator, cuBLAS, cuDNN and MPS report it as a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def host_budget() -> float:
    """The bytes of host memory that copies may take: half of what is free.

    Linux kills a process that takes too much, where other systems swap or raise, so only there is it looked up.
    """
    limits = [math.inf]
    for file, pattern, unit in (
        ("/proc/meminfo", r"MemAvailable:\s+(\d+)", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
    ):
        with contextlib.suppress(OSError):
            limits += [int(number) * unit for number in re.findall(pattern, Path(file).read_text())]
    return min(limits) / 2


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(values.numel() * values.element_size() for values in map(local, tensors))
