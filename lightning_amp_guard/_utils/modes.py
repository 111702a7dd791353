"""Watching the ops of one thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKENDS = {"cpu": "CPU", "cuda": "CUDA"}


class Mode(TorchDispatchMode):
    """A dispatch mode that leaves the rest of the process, and compiled code, as they are.

    Entering torch's own sets flags for all threads, which two overlapping uses would leave set for good.
    """

    supports_higher_order_operators = True
    paused = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo would give up a compiled function that is called in the mode, for good.

    def __enter__(self) -> Any:
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    @contextlib.contextmanager
    def pause(self, paused: bool = True) -> Iterator[None]:
        before, self.paused = self.paused, paused
        try:
            yield
        finally:
            self.paused = before

    def decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an op that `is_composite`, and watch the ops that it is made of."""
        _push_mode(self)  # Not `with self`, which for a subclass ends a stretch of the step.
        try:
            return op._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            _pop_mode()


@contextlib.contextmanager
def beneath(mode: Mode) -> Iterator[None]:
    """Enter a mode below all others. One of the user's hooks may enter a FLOP counter, for another to leave."""
    _restack(lambda modes: [mode, *modes])
    try:
        yield
    finally:
        _restack(lambda modes: [other for other in modes if other is not mode])


@contextlib.contextmanager
def without(kind: type[Mode]) -> Iterator[None]:
    """Take the modes of one class, which were entered `beneath`, away for a while."""
    taken = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, kind)]
    _restack(lambda modes: [mode for mode in modes if not isinstance(mode, kind)])
    try:
        yield
    finally:
        _restack(lambda modes: [*taken, *modes])


def _restack(edit: Callable[[list[Any]], list[Any]]) -> None:
    modes = [_pop_mode() for _ in _get_current_dispatch_mode_stack()]
    for mode in edit(modes[::-1]):
        _push_mode(mode)


def is_composite(op: Any, args: Any) -> bool:
    """Whether `op` is one such as `linear` or `to`, which only inference mode lets a mode see whole."""
    if not torch.is_inference_mode_enabled():
        return False
    # The op's own has_kernel_for_dispatch_key also counts Python decompositions, on which _op_dk crashes.
    has_kernel, name = torch._C._dispatch_has_kernel_for_dispatch_key, op.name()
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    if not has_kernel(name, _COMPOSITE) or any(t.layout != torch.strided or t.is_nested for t in tensors):
        return False
    return not any(has_kernel(name, _BACKENDS.get(tensor.device.type, "PrivateUse1")) for tensor in tensors[:1])


def unseen() -> contextlib.AbstractContextManager[Any]:
    """A context for our own ops on plain tensors, which no mode should see or count."""
    return torch._C._DisableTorchDispatch()
