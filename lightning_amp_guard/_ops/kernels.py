"""Noticing code that reads and writes tensors where no dispatch mode can see it. The manual calls that a kernel.

It is code that takes a tensor's pointer or reads its bytes as another dtype, a `forward` or `backward` that makes an
array of one, and a custom `autograd.Function` that allocates one. An op outside ATen is a kernel too, but is seen.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._ops.mode import Observer, OpMode, Proceed
from lightning_amp_guard._ops.op import Op, tensors_of
from lightning_amp_guard._ops.sites import frames_of_step
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.frameworks import is_framework, is_users_frame
from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.torch_private import CALL_MODULE, function_called_in, mode_stack, no_dispatch

_TO_DLPACK = Tensor.__dlpack__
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
        """Look at dense tensors that a kernel is about to read, or to write to."""

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(_pointers.watched())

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
        """Call `exposed`, with the care that `before` and `after` get."""
        if self.paused or self.error is not None:
            return
        try:
            with no_dispatch():
                self.exposed(list(filter(is_dense, tensors)), launch)
        except Exception as error:
            raise_if_interrupt(error)
            self.failed(error)


def _launch_at(start: FrameType) -> Launch:
    """Return the launch that a frame is part of. A Function that merely runs modules, as a checkpoint, is none."""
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


# Dynamo treats these as the tensor's own methods only if they have those names, and must not compile them.
@torch.compiler.disable
def data_ptr(tensor: Tensor) -> int:
    if is_users_frame(frame := _caller()):
        for observer in _observers():
            observer.expose([tensor], _launch_at(frame))
    return super(Tensor, tensor).data_ptr()


@torch.compiler.disable
def numpy(tensor: Tensor, **options: Any) -> Any:
    _expose_array(tensor, _caller())
    return super(Tensor, tensor).numpy(**options)


@torch.compiler.disable
def __dlpack__(tensor: Tensor, **options: Any) -> Any:
    _expose_array(tensor, _caller())
    return _TO_DLPACK(tensor, **options)


def _expose_array(tensor: Tensor, frame: FrameType) -> None:
    # Outside the model an array is as a rule only read, for a metric or a plot.
    if (observers := _observers()) and (launch := _launch_at(frame)).frame.f_code.co_name in _PASSES:
        for observer in observers:
            observer.expose([tensor], launch)


def _caller() -> FrameType:
    """Return the frame that has called one of the overrides."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("torch._dynamo"):
        frame = frame.f_back
    return frame


def _observers() -> list[KernelObserver]:
    modes = [mode for mode in mode_stack() if isinstance(mode, OpMode) and not (mode.paused or mode.met_compiled_code)]
    return [handler for mode in modes for handler in mode.handlers if isinstance(handler, KernelObserver)]


class _Pointers:
    """Overrides the methods that hand out a tensor's memory, for as long as any thread has an observer."""

    def __init__(self) -> None:
        self._users = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        overrides = {"data_ptr": data_ptr, "numpy": numpy}
        try:
            with self._lock:
                self._users += 1
                for name in overrides.keys() - vars(Tensor).keys():
                    setattr(Tensor, name, overrides[name])
                Tensor.__dlpack__ = __dlpack__  # type: ignore[method-assign]
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    Tensor.__dlpack__ = _TO_DLPACK  # type: ignore[method-assign]
                for name, override in overrides.items():
                    if not self._users and vars(Tensor).get(name) is override:
                        delattr(Tensor, name)


_pointers = _Pointers()
