"""Honouring code that names "cuda": its autocast blocks, `custom_fwd`, and `torch.is_autocast_enabled()`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.amp import autocast_mode

from lightning_amp_guard._emulation.overrides import Overrides


def install(overrides: Overrides) -> None:
    """Make CUDA's autocast the CPU's, and keep CUDA's flags equal to the CPU's. A machine with a GPU is left alone."""
    if torch.cuda.is_available():
        return
    cls: Any = torch.autocast
    init, enter, leave, cast = cls.__init__, cls.__enter__, cls.__exit__, autocast_mode._cast

    @functools.wraps(init)
    def __init__(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
            enabled = enabled and dtype != torch.float32
        init(self, device_type, dtype, enabled, cache_enabled)

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        if self.device not in ("cpu", "cuda"):
            return enter(self)
        # One that was made earlier, as a decorator is, has been switched off by torch for want of a GPU.
        inner = self if self.device == "cpu" else torch.autocast("cpu", enabled=False)
        vars(self).setdefault("_emulated", []).append(
            (inner, torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
        )
        enter(inner)
        _set_for_cuda(
            torch.is_autocast_enabled("cpu"),
            inner.fast_dtype if inner._enabled or inner.fast_dtype == torch.float32 else None,
        )
        return self

    @functools.wraps(leave)
    def __exit__(self: Any, *error: Any) -> Any:
        if not vars(self).get("_emulated"):
            return leave(self, *error)
        inner, enabled, dtype = self._emulated.pop()
        _set_for_cuda(enabled, dtype)
        return leave(inner, *error)

    def _cast(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(value, "cpu" if device_type == "cuda" else device_type, dtype)

    overrides.set(cls, "__init__", __init__)
    overrides.set(cls, "__enter__", __enter__)
    overrides.set(cls, "__exit__", __exit__)
    overrides.set(autocast_mode, "_cast", _cast)


def _set_for_cuda(enabled: bool, dtype: torch.dtype | None) -> None:
    torch.set_autocast_enabled("cuda", enabled)
    if dtype is not None:
        torch.set_autocast_dtype("cuda", dtype)
