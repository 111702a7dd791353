"""Seeing a loop's autocast blocks, its outermost calls of a model's modules, and the torch calls between those."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_amp_guard._utils.torch_private import (
    WRAPPED_CALL,
    DeviceContext,
    function_modes,
    in_func_transform,
    set_function_modes,
)

_increment_nesting = torch.autocast_increment_nesting
_module_call = types.FunctionType(WRAPPED_CALL.__code__, WRAPPED_CALL.__globals__)
"""A copy of `nn.Module.__call__` that `_patch` leaves alone."""
_active: list[Interception] = []
"""Of those of one thread, only the last gets blocks and torch functions."""
_pauses: list[set[Interception]] = []
"""For each pause, those that are to listen when it is over."""


class Handler(Protocol):
    def takes(self, module: nn.Module) -> bool:
        """Return whether it gets the calls of this module."""

    def on_block(self) -> None:
        """An outermost autocast block has been entered."""

    def on_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Make an outermost call of a module, and return its output."""

    def on_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call of a torch function outside the modules, and return its output."""


class Interception(TorchFunctionMode):
    """Hands what this thread does to `handler`. Torch functions are handed over only while it `listens`.

    Nothing is put on the model, and inside a call of a module torch is as it always is.
    """

    def __init__(self, handler: Handler, stack: contextlib.ExitStack) -> None:
        super().__init__()
        self.handler, self.thread = handler, threading.get_ident()
        WRAPPED_CALL.__globals__["_intercepted_call"] = _intercepted_call
        self.lead()
        torch.autocast_increment_nesting = _enter_autocast
        stack.callback(self._close)

    def lead(self) -> None:
        """Become the one of this thread that gets blocks and torch functions."""
        for other in _in_this_thread():
            other.listen(False)
        _active[:] = [*(other for other in _active if other is not self), self]
        _patch()

    def _close(self) -> None:
        self.listen(False)
        _active.remove(self)
        _patch()
        if not _active:
            torch.autocast_increment_nesting = _increment_nesting

    def listen(self, listens: bool = True) -> None:
        """Go onto this thread's stack of function modes, or off it. Other modes can still be left in their order."""
        if listens and _pauses:
            _pauses[-1].add(self)
            return
        modes = [mode for mode in function_modes() if mode is not self]
        if listens:
            modes.insert(sum(isinstance(mode, DeviceContext) for mode in modes), self)
        set_function_modes(modes)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _passes():
            return function(*args, **kwargs or {})
        # Torch has taken this mode off the stack already.
        _pauses.append(set())
        _patch()
        try:
            return self.handler.on_function(function, args, kwargs or {})
        finally:
            _pauses.pop()
            _patch()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A context in which no handler gets anything."""
    modes = function_modes()
    set_function_modes([mode for mode in modes if not isinstance(mode, Interception)])
    _pauses.append(listening := {mode for mode in modes if isinstance(mode, Interception)})
    _patch()
    try:
        yield
    finally:
        _pauses.pop()
        _patch()
        for mode in listening.intersection(_active):
            mode.listen()


def _passes() -> bool:
    """Return whether calls go past the handlers. Those that a compiler or `torch.func` makes could not be repeated."""
    return torch.compiler.is_compiling() or bool(_pauses) or torch.jit.is_tracing() or in_func_transform()


def _patch() -> None:
    """Give `nn.Module.__call__` the code that is wanted now.

    Assigning another function would take a millisecond, since Python then visits every subclass.
    """
    WRAPPED_CALL.__code__ = (_hand_over if _active and not _pauses else _module_call).__code__


def _in_this_thread() -> list[Interception]:
    """Return those of this thread, the newest first."""
    return [interception for interception in reversed(_active) if interception.thread == threading.get_ident()]


def _enter_autocast() -> int:
    """Stand in for `autocast_increment_nesting`, and tell the leading handler of an outermost block."""
    depth = _increment_nesting()
    if depth == 1 and not _passes():
        for interception in _in_this_thread()[:1]:
            interception.handler.on_block()
    return depth


def _intercepted_call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a module through the handler that takes it, or else as torch does. Return its output."""
    if _passes():
        return _module_call(self, *args, **kwargs)
    interceptions = _in_this_thread()
    taking = next((one for one in interceptions if one.handler.takes(self)), None)
    if taking is None:
        return _module_call(self, *args, **kwargs)
    if taking is not interceptions[0]:  # The process trains several models, each with a scaler of its own.
        taking.lead()
        taking.handler.on_block()
        return _intercepted_call(self, *args, **kwargs)
    with paused():
        return taking.handler.on_module(self, args, kwargs)


def _hand_over(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The code for `nn.Module.__call__`. It runs with torch's globals, and Dynamo needs it to keep the signature."""
    return _intercepted_call(self, *args, **kwargs)
