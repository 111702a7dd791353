"""How much memory a device has left, telling when it has run out, and the one budget for copies in host memory.

Linux kills a process that takes too much, where other systems swap or raise, so only there is there a limit.
"""

from __future__ import annotations

import gc
import math
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.tensors import local

_SHARE = 0.4
"""With the small transfers that are not counted, the guard then stays below half of what is free."""
_ROOT = Path("/")
_CGROUPS = {
    "": ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
}
"""For version 2 and version 1: the mount, the limits, the usage, and the part of that which is idle cache."""
_RANKS_ON_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` reports a failed allocation, on the host or on a device."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # The host allocator, CUDA itself, cuBLAS and cuDNN have no class for it. These are the words of their C++ code.
    signs = ("DefaultCPUAllocator: ", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Return the bytes that the values of `tensors` take on this rank."""
    return sum(values.numel() * values.element_size() for values in map(local, tensors) if not is_lazy(values))


def has_native_bf16(device: torch.device) -> bool:
    # By default torch also says yes on a T4 or a V100, where bf16 is emulated and slower than fp32.
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def free_memory(device: torch.device) -> float:
    """Return the bytes that a GPU has left at this process's peak usage. For other devices, `host_budget()`."""
    if device.type != "cuda":
        return host_budget()
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)


def release_cached_memory(device: torch.device) -> None:
    """Empty CUDA's cache. Call it after replays, whose fp32 blocks would fragment the pool for the real steps."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


class _Account:
    """The bytes that the live copies from `to_host` take, and the most that they may."""

    held = 0
    limit = math.inf


def host_budget() -> float:
    """Return the bytes that `to_host` may still allocate. The limit is measured anew whenever no copy is alive."""
    if not _Account.held:
        _Account.limit = _SHARE * _free() / _ranks_on_node()
    return _Account.limit - _Account.held


def to_host(tensor: Tensor, dtype: torch.dtype | None = None, *, background: bool = False) -> Tensor | None:
    """Return a CPU copy that counts against `host_budget` while it lives, or None if it does not fit.

    With `background`, a CUDA tensor is copied to pinned memory with `non_blocking=True`. Do not read that copy on the
    host: only copy it back to the device.
    """
    dtype = dtype or tensor.dtype
    pinned = background and tensor.is_cuda and tensor.layout == torch.strided
    size = (tensor._values() if tensor.is_sparse else tensor).numel() * dtype.itemsize
    if pinned:
        size = 1 << (size - 1).bit_length()  # Torch's allocator rounds up to a power of two.
    if size > host_budget():
        return None
    copy = tensor.to("cpu", dtype, non_blocking=pinned, copy=True)
    _charge(size)
    weakref.finalize(copy, _charge, -size)
    return copy


def _charge(size: int) -> None:
    _Account.held += size


def _free() -> float:
    """Return the bytes of host memory that are available, within the limits of any cgroup."""
    return min([1024 * _number(_ROOT / "proc/meminfo", "MemAvailable:", math.inf), *_left_in_cgroups()])


def _left_in_cgroups() -> Iterator[float]:
    """Yield the bytes left in each cgroup of this process. A container sees its own at the mount, whatever its path."""
    for controllers, path in re.findall(r"^\d+:(.*?):/(.*)$", _text(_ROOT / "proc/self/cgroup"), re.MULTILINE):
        for mount, limits, usage, cache in filter(None, map(_CGROUPS.get, controllers.split(","))):
            for group in (_ROOT / mount / inner for inner in (Path(path), *Path(path).parents)):
                if (limit := min(_number(group / name, "", math.inf) for name in limits)) < 2**62:
                    yield max(limit - _number(group / usage, "", 0) + _number(group / "memory.stat", cache, 0), 0)


def _ranks_on_node() -> int:
    """Return how many ranks share this machine's memory, or an estimate. Not a collective."""
    for name in _RANKS_ON_NODE:
        if counts := re.findall(r"(?:^|,)([1-9]\d*)", os.environ.get(name, "")):  # Slurm writes "4(x2),3".
            return max(map(int, counts))
    # Lightning's own launchers do not say.
    world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return min(world, torch.cuda.device_count() or world) if world > 1 else 1


def _number(file: Path, label: str, default: float) -> float:
    """Return the integer after `label` at the start of a line of `file`, or `default`."""
    found = re.search(rf"^{label}\s*(\d+)", _text(file), re.MULTILINE)
    return int(found[1]) if found else default


def _text(file: Path) -> str:
    with ignoring(OSError):
        return file.read_text() if os.access(file, os.R_OK) else ""  # Most are missing, and `ignoring` is slow.
    return ""
