"""What differs from one kind of device to another."""

from __future__ import annotations

import gc

import torch

from lightning_amp_guard._utils.host import host_budget


def has_native_bf16(device: torch.device) -> bool:
    # By default torch also says yes on a T4 or a V100, where bf16 is emulated and slower than fp32.
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def free_memory(device: torch.device) -> float:
    """The bytes that a GPU has left, beside the most that this process has needed of it."""
    if device.type != "cuda":
        return host_budget()
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)


def release_cached_memory(device: torch.device) -> None:
    """Call after replays, whose fp32 blocks would otherwise fragment the allocator's pool for the real steps."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
