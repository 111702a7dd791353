"""Calling a module's method in the dtype that a plan gives it. These functions are named in users' pickles."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._ops.upcast import upcasting
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.torch_private import in_func_transform, no_dispatch
from lightning_amp_guard._utils.tree import map_tensors, once

_DEVICE_TYPES = ("cuda", "mps", "cpu")
_DEEPEST = 4


def call_in(dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `method` in a region of `dtype`."""
    device = autocast_device()
    if dtype == torch.float32:
        return _call_in_fp32(device, method, args, kwargs)
    if device is None or dtype == torch.get_autocast_dtype(device):
        return method(*args, **kwargs)
    with torch.autocast(device, dtype=dtype):
        output = method(*args, **kwargs)
    # The caller computes in another dtype, and with autocast off it would go on in whichever it is handed.
    return _Widened().of(output)


@torch.compiler.disable
def call_strictly(dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `method` in fp32 with TF32 off, and undo its own casts to 16 bits."""
    with upcasting():
        return call_in(dtype, method, *args, **kwargs)


@torch.compiler.disable
def call_spared(dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `method` in 16 bits, inside a module that is called strictly."""
    with upcasting(active=False):
        return call_in(dtype, method, *args, **kwargs)


def autocast_device() -> str | None:
    """Return the device type that is under autocast or inside an fp32 region, or None."""
    for device in _DEVICE_TYPES:
        if in_autocast(device):
            return device
    return None


def in_autocast(device: str) -> bool:
    """Return whether a device type is under autocast or inside an fp32 region."""
    # An fp32 region is autocast switched off with its dtype set to float32. That tells it from code that runs
    # without autocast, where a plan leaves it off, and activation checkpointing restores it along with the rest.
    return torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) == torch.float32


def _call_in_fp32(device: str | None, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `method` on upcast arguments with autocast off, and hand its writes to them back to the caller."""
    widened = _Widened()
    args, kwargs = widened.of(args), widened.of(kwargs)
    widened.note_values()
    try:
        if device is None or not torch.is_autocast_enabled(device):
            return method(*args, **kwargs)
        with torch.autocast(device, dtype=torch.float32, enabled=False):
            return method(*args, **kwargs)
    finally:
        widened.hand_back()


class _Widened:
    """Widens the tensors in a call's arguments, inside the caller's own containers, so that edits reach the caller."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._before: list[tuple[Tensor, Tensor, int, Tensor | None]] = []
        self._containers: list[Any] = []

    def of(self, value: Any, depth: int = 0) -> Any:
        """Return `value` with its 16-bit tensors upcast. Mutable containers are edited in place."""
        if isinstance(value, Tensor):
            return self._widen(value)
        entries = _entries(value) if depth < _DEEPEST else None
        if entries is None:
            return map_tensors(self._widen, value) if not isinstance(value, tuple) else self._of_tuple(value, depth)
        for key, entry in entries:
            if (new := self.of(entry, depth + 1)) is not entry:
                _assign(value, key, new)
                self._containers.append(value)
        return value

    def _of_tuple(self, value: tuple[Any, ...], depth: int) -> Any:
        """As `of`, for a tuple, which is rebuilt only if an item has changed."""
        items = [self.of(item, depth + 1) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)

    def _widen(self, tensor: Tensor) -> Tensor:
        return once(_upcast, tensor, self._pairs) if tensor.dtype in HALF else tensor

    def note_values(self) -> None:
        """Note how the tensors are before the call. A write through `.data` or a pointer shows only in values."""
        if not torch.compiler.is_compiling():
            self._before = [(narrow, wide, wide._version, _values_of(narrow)) for narrow, wide in self._pairs]

    def hand_back(self) -> None:
        """Give the caller its own tensors again, with what the call has written into them."""
        for narrow, wide, version, original in self._before:
            if wide._version != version:
                narrow.copy_(wide)
            elif original is not None and wide.shape == narrow.shape:
                _write_changes(narrow, original, wide)
        for container in self._containers:
            for key, entry in _entries(container) or ():
                old = map_tensors(self._narrow, entry) if isinstance(entry, (Tensor, tuple)) else entry
                if old is not entry:
                    _assign(container, key, old)

    def _narrow(self, tensor: Tensor) -> Tensor:
        """Return the 16-bit tensor of which `tensor` is the upcast copy, or else `tensor`."""
        for narrow, wide in self._pairs:
            if wide is tensor:
                return narrow
        return tensor


def _upcast(tensor: Tensor) -> Tensor:
    """Return `tensor` in fp32, with the attributes that other code has set on it or will set."""
    if torch.compiler.is_compiling():
        return tensor.float()
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # So that it counts the writes to it.
            wide = tensor.float()
    else:
        wide = tensor.float()
    if type(tensor) is Tensor:
        wide.__dict__ = tensor.__dict__
    return wide


def _values_of(tensor: Tensor) -> Tensor | None:
    """Return a copy of `tensor`, or None if it cannot be written to behind autograd's back."""
    if torch.jit.is_tracing() or in_func_transform() or not is_dense(tensor):
        return None
    if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        return None
    with no_dispatch():
        return tensor.detach().clone()


def _write_changes(narrow: Tensor, original: Tensor, wide: Tensor) -> None:
    """Write to `narrow` the elements of `wide` that differ from `original`, unseen by autograd and with no wait."""
    with no_dispatch():
        values = wide.detach().to(narrow.dtype)
        changed = values.view(torch.int16) != original.view(torch.int16)  # By bits, for the sake of NaN.
        if not narrow.is_cpu or changed.any():  # The host's memory may be mapped read-only.
            torch.where(changed, values, narrow.data, out=narrow.data)


def _entries(value: Any) -> list[tuple[Any, Any]] | None:
    """Return the items of a container that can be edited."""
    if isinstance(value, (list, deque)):
        return list(enumerate(value))
    if isinstance(value, MutableMapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not value.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def _assign(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, (list, deque, MutableMapping)):
        container[key] = value
    else:
        setattr(container, key, value)
