"""Detecting code that reads and writes tensors where no dispatch mode can see it. The manual calls that a kernel.

It is code that takes a tensor's pointer or reads its bytes as another dtype, a `forward` or `backward` that makes an
array of one, and a custom `autograd.Function` that allocates one. An op outside ATen is a kernel too, but is seen.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from types import FrameType, MethodType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from lightning_amp_guard._ops.mode import Observer, OpMode, Proceed
from lightning_amp_guard._ops.op import Op, tensors_of
from lightning_amp_guard._ops.sites import frames_of_step
from lightning_amp_guard._utils.frameworks import is_framework, is_users_frame
from lightning_amp_guard._utils.patches import SharedPatch
from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.torch_private import CALL_MODULE, function_called_in, mode_stack

_DATA_PTR = Tensor.data_ptr
_UNNAMED = "a kernel"
_PASSES = ("forward", "backward")


class Launch(NamedTuple):
    """The place from which a kernel is called."""

    name: str
    frame: FrameType
    """That of the innermost `forward` or `backward`, since the pointer is as a rule taken deep in a launcher."""
    arguments: list[Tensor] | None
    """Those of the custom `autograd.Function`, if it is in one."""


class KernelObserver(Observer):
    """An observer that is also told of the tensors that kernels get."""

    def exposed(self, tensors: list[Tensor], launch: Launch) -> None:
        """Run before a kernel gets these dense tensors, which it may read or write to."""

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(_overrides.applied())

    def handle(self, op: Op, proceed: Proceed) -> Any:
        output = super().handle(op, proceed)
        if op.frame is None:
            return output
        if op.func is torch.ops.aten.view.dtype:
            self.expose(op.tensors, _launch_at(op.frame))
        elif op.info.allocates and not torch.is_grad_enabled():
            launch = _launch_at(op.frame)
            if launch.arguments is not None:  # An extension in C++ takes its pointers unseen.
                self.expose([*launch.arguments, output], launch)
        return output

    def expose(self, tensors: list[Tensor], launch: Launch) -> None:
        """Call `exposed` with dispatch modes off, and pass its exception to `failed`, as for `before` and `after`."""
        if not self.paused and self.error is None:
            self._call(self.exposed, list(filter(is_dense, tensors)), launch)


def _launch_at(start: FrameType) -> Launch:
    """Return the `Launch` for a kernel that is called from the frame `start`.

    A custom Function that only runs modules, as a checkpoint does, does not count as the kernel.
    """
    method = None
    for frame in frames_of_step(start):
        if frame.f_code is CALL_MODULE:
            break
        if (called := function_called_in(frame)) is not None:
            function, arguments = called
            if is_framework(function.__module__):
                break
            return Launch(function.__name__, method or start, tensors_of(arguments))
        if method is None and frame.f_code.co_name in _PASSES and is_users_frame(frame):
            method = frame
    return Launch(_UNNAMED, method or start, None)


class _Override:
    """A method of `Tensor` that tells the observers of each call.

    It compares equal to the original, since a subclass's `__torch_function__` may look it up in a table.
    """

    def __init__(self, name: str) -> None:
        self._original = getattr(Tensor, name)
        functools.update_wrapper(self, self._original)

    def __get__(self, tensor: Tensor | None, _: type) -> Any:
        return self if tensor is None else MethodType(self, tensor)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    @torch.compiler.disable
    def __call__(self, tensor: Tensor, **options: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("torch._dynamo"):
            frame = frame.f_back
        for observer in _observers():
            launch = _launch_at(frame)
            # Outside the model an array is as a rule only read, for a metric or a plot.
            in_model = launch.frame.f_code.co_name in _PASSES
            is_kernel = is_users_frame(frame) if self._original is _DATA_PTR else in_model
            if is_kernel:
                observer.expose([tensor], launch)
        return self._original(tensor, **options)


def _observers() -> list[KernelObserver]:
    """Return the kernel observers in this thread's active modes."""
    modes = [mode for mode in mode_stack() if isinstance(mode, OpMode) and not (mode.paused or mode.met_compiled_code)]
    return [handler for mode in modes for handler in mode.handlers if isinstance(handler, KernelObserver)]


def _override_methods(undo: contextlib.ExitStack) -> None:
    """Override the methods that hand out a tensor's memory, until `undo` closes."""
    for name in ("data_ptr", "numpy", "__dlpack__"):
        undo.enter_context(mock.patch.object(Tensor, name, _Override(name)))


_overrides = SharedPatch(_override_methods)
