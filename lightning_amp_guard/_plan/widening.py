"""Computing in fp32 even where the code asks for 16 bits by name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.modes import Mode, is_composite, unseen
from lightning_amp_guard._utils.ops import OpInfo, info_of, tensors_of
from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.tf32 import WithoutTF32
from lightning_amp_guard._utils.tree import map_tensors


class Widening(WithoutTF32):
    """Casts to 16 bits give fp32, those of autocast too, and half inputs are widened one op at a time.

    Only an op that refuses fp32 runs in 16 bits, and none in TF32.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.follow_last()
        if any(hasattr(cls, "to_local") for cls in types):
            return NotImplemented
        if self.paused or types or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if is_composite(op, args):
            return self.decomposed(op, args, kwargs)
        info = info_of(op)
        if op.is_view or torch.Tag.inplace_view in op.tags or info.name in ("set_", "_unsafe_view"):
            return op(*args, **kwargs)
        # Autograd's own casts have to give each gradient the dtype of its tensor.
        in_backward = torch._C._current_autograd_node() is not None and not torch.is_grad_enabled()
        asked = next(
            (value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype) and value in HALF), None
        )
        if in_backward and (asked or not any(tensor.dtype == torch.float32 for tensor in tensors_of(args, kwargs))):
            return op(*args, **kwargs)
        self.note(info, asked)
        written = set(map(id, info.written_in(args, kwargs)))
        if info.misreads_fp32:
            return _in_half(op, args, kwargs, written)
        with unseen():
            wide_args, wide_kwargs = (
                _converted(args, written),
                dict(zip(kwargs, _converted(kwargs.values(), written), strict=True)),
            )
        try:
            return self.run(op, wide_args, wide_kwargs)
        except RuntimeError as error:
            raise_if_interrupt(error)
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                raise
            return _in_half(op, args, kwargs, written, error)

    def note(self, info: OpInfo, asked: torch.dtype | None) -> None:
        """An op is about to run in fp32. It has `asked` for this half dtype, if for any."""


class Mixing(Mode):
    """An op that refuses its mix of half and fp32 inputs gets them all in fp32. Every other op runs as it is."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            raise_if_interrupt(error)
            if getattr(op, "namespace", None) != "aten" or is_out_of_memory(error):
                raise
        written = set(map(id, info_of(op).written_in(args, kwargs)))
        return op(*_converted(args, written), **dict(zip(kwargs, _converted(kwargs.values(), written), strict=True)))


class WidenedOnReading(Mode):
    """Hands each op an fp32 copy of these half `weights`, so that only those of one op exist at a time."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._storages = {weight.untyped_storage() for weight in weights}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if is_composite(op, args):
            return self.decomposed(op, args, kwargs)
        if not (info_of(op).moves_no_values or info_of(op).written):
            with unseen():
                args = map_tensors(self._widen, args)
        return op(*args, **kwargs)

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.float() if is_dense(tensor) and tensor.untyped_storage() in self._storages else tensor


def _converted(values: Any, written: set[int], to: torch.dtype = torch.float32) -> list[Any]:
    sources = HALF if to == torch.float32 else (torch.float32,)

    def convert(value: Any) -> Any:
        if type(value) in (list, tuple):
            return _converted(value, written, to)
        if isinstance(value, Tensor):
            return value.to(to) if value.dtype in sources and id(value) not in written and is_dense(value) else value
        return to if to == torch.float32 and isinstance(value, torch.dtype) and value in HALF else value

    return list(map(convert, values))


def _in_half(op: Any, args: Any, kwargs: Any, written: set[int], error: RuntimeError | None = None) -> Any:
    halves = [tensor.dtype for tensor in tensors_of(args, kwargs) if tensor.dtype in HALF]
    # Attention kernels keep this statistic in fp32 for their backward pass, whatever the other dtypes.
    untouched = written | {id(info_of(op).named(args, kwargs).get("logsumexp"))}
    try:
        with unseen():
            args = _converted(args, untouched, next(iter(halves), torch.float16))
        output = op(*args, **kwargs)
    except RuntimeError as other:
        raise_if_interrupt(other)
        raise error or other from None
    with unseen():
        return map_tensors(lambda tensor: _converted([tensor], written)[0], output)


@contextlib.contextmanager
def widening(*, active: bool = True) -> Iterator[None]:
    """Switch the thread's `Widening` on or off for a while, or start one."""
    mode = next((mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Widening)), None)
    with mode.pause(not active) if mode else Widening() if active else contextlib.nullcontext():
        yield
