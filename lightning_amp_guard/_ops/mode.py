"""The one dispatch mode, and the two kinds of handler that it shows ops to: rewrites and observers."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import DispatchKey, Tensor

from lightning_amp_guard._ops.info import info_of
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._ops.sites import in_compiled_code
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.torch_private import (
    OpOverload,
    UnwrappedMode,
    as_for_caller,
    has_kernel,
    hidden_from_dynamo,
    mode_count,
    mode_stack,
    no_dispatch,
    pop_mode,
    push_mode,
    run_kernel,
    set_mode_stack,
)

Proceed = Callable[[Op], Any]
"""Passes an op to the remaining handlers and then to its kernel, and returns the output."""
_BACKENDS = {"cpu": "CPU", "cuda": "CUDA"}


class _Pausable:
    paused = False

    def pause(self, paused: bool = True) -> contextlib.AbstractContextManager[None]:
        """Return a context in which this gets no ops. `pause(False)` lifts an enclosing pause."""
        return patched(self, paused=paused)


class Rewrite(_Pausable):
    """A handler that decides how ops run. It never gets a DTensor, but the ops on its shard."""

    takes_subclasses = True
    """Whether it gets the ops on other tensor subclasses."""
    needs_decomposition = False
    """Whether it needs the parts of an op such as `linear` or `to`, which arrives whole in inference mode."""
    optional = False
    """Whether the step is the same without it, so that it may miss ops."""

    def handle(self, op: Op, proceed: Proceed) -> Any:
        """Return the output of `op`: as a rule, that of `proceed` on it or on a changed op."""
        return proceed(op)

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        """Run when the mode is entered. What it puts on `stack` is closed when the mode exits."""


class Observer(Rewrite):
    """A handler that lets each op run as it is. No dispatch mode sees the ops that it makes itself on plain tensors."""

    error: Exception | None = None
    """What first went wrong in an `optional` observer's own code. It gets no op after that."""

    def before(self, op: Op) -> Any:
        """Run before the op. Return any note to be passed to `after`, or None to skip `after`."""

    def after(self, op: Op, output: Any, note: Any) -> None:
        """Run after the op, with its output and the note from `before`."""

    def raised(self, error: Exception, note: Any) -> None:
        """Run if the op raises, with the note from `before`. The exception then propagates."""

    def free_memory(self) -> bool:
        """Return whether this has released memory for an op that ran out. It is then run again, with no `after`."""
        return False

    def failed(self, error: Exception) -> None:
        """Handle an exception from this observer's own code: store it in `error` if `optional`, or else raise it."""
        if not self.optional:
            raise error
        self.error = error.with_traceback(None)

    def handle(self, op: Op, proceed: Proceed) -> Any:
        if self.error is not None:
            return proceed(op)
        note = self._call(self.before, op, has_subclass=op.has_subclass)
        try:
            output = proceed(op)
        except Exception as error:
            if not (is_out_of_memory(error) and self._call(self.free_memory)):
                self.raised(error, note)
                raise
        else:
            if note is not None:
                self._call(self.after, op, output, note, has_subclass=op.has_subclass)
            return output
        del note  # It may hold tensors, as the traceback did until the `except` ended.
        return proceed(op)

    def _call(self, method: Callable[..., Any], *args: Any, has_subclass: bool = False) -> Any:
        """Return `method(*args)`, whose ops on plain tensors no mode sees. Its exception goes to `failed`."""
        try:
            # As a rule there is no other mode to hide from. And only its own class can read a subclass.
            if not mode_count() or has_subclass:
                return method(*args)
            with no_dispatch():
                return method(*args)
        except Exception as error:
            raise_if_interrupt(error)
            self.failed(error)
            return None


class BeforeWrite(Observer):
    """Calls each of `callbacks` with every tensor that an op is about to write to."""

    def __init__(self, *callbacks: Callable[[Tensor], object]) -> None:
        self._callbacks = callbacks

    def before(self, op: Op) -> None:
        for tensor in op.written:
            for callback in self._callbacks:
                callback(tensor)


class OpMode(_Pausable, UnwrappedMode):
    """Passes each op of this thread through `handlers`, from the first to the last, and then to its kernel.

    Unlike torch's own modes it sets no flags for all threads, which two overlapping uses would leave set for good.

    Args:
        handlers: Rewrites and observers. None stands for one that is not needed.
        below_others: Go to the bottom of the mode stack, so that other modes can exit in any order with this one. One
            of the user's hooks may enter a FLOP counter, and another exit it.
        until_compiled: Stop for good at the first op of compiled code, whose kernels write behind any mode's back.
    """

    supports_higher_order_operators = True

    def __init__(self, *handlers: Rewrite | None, below_others: bool = False, until_compiled: bool = False) -> None:
        super().__init__()
        self.handlers = [handler for handler in handlers if handler is not None]
        self.met_compiled_code = False
        self._below_others = below_others
        self._until_compiled = until_compiled
        self._stack = contextlib.ExitStack()
        self._pending: list[Callable[[], None]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo would give up a compiled function that is called in the mode, for good.

    def __enter__(self) -> OpMode:
        for handler in self.handlers:
            handler.on_enter(self._stack)
        set_mode_stack([self, *mode_stack()] if self._below_others else [*mode_stack(), self])
        return self

    def __exit__(self, *_: object) -> None:
        set_mode_stack([mode for mode in mode_stack() if mode is not self])
        self._stack.close()
        self._run_pending()

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._pending:
            self._run_pending()
        if self.paused or self.met_compiled_code or not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        handlers = [handler for handler in self.handlers if not handler.paused]
        if types:
            if any(hasattr(cls, "to_local") for cls in types):
                return NotImplemented  # A DTensor comes back here as ops on its shard, and as collectives.
            handlers = [handler for handler in handlers if handler.takes_subclasses]
        op = Op(func, args, kwargs, info_of(func), self, sys._getframe().f_back, has_subclass=bool(types))
        if (key := _key_to_decompose(op, handlers)) is not None:
            with as_for_caller(func):
                return self.decompose(op, key)
        if self._until_compiled and in_compiled_code(op.frame):
            self.met_compiled_code = True
            return op.run()
        proceed: Proceed = Op.run
        for handler in reversed(handlers):
            proceed = functools.partial(handler.handle, proceed=proceed)
        return proceed(op)

    def decompose(self, op: Op, key: DispatchKey) -> Any:
        """Return the output of the op's composite kernel for `key`. The handlers get the ops that it is made of."""
        push_mode(self)
        try:
            return run_kernel(op.func, key, op.args, op.kwargs)
        finally:
            pop_mode()

    def after_autograd(self, callback: Callable[..., None], *args: Any) -> None:
        """Call `callback` once the current op's output has its `grad_fn`: before the next op, or on exit."""
        self._pending.append(functools.partial(callback, *args))

    def _run_pending(self) -> None:
        pending, self._pending = self._pending, []
        for callback in pending:
            callback()


def handlers_of(mode: object) -> list[Rewrite]:
    """Return the handlers of an `OpMode`, and an empty list for any other mode."""
    return mode.handlers if isinstance(mode, OpMode) else []


def has_only(mode: object, kind: type[Rewrite]) -> TypeGuard[OpMode]:
    """Return whether a dispatch mode has one handler, of exactly this class."""
    return list(map(type, handlers_of(mode))) == [kind]


@contextlib.contextmanager
def suspended(kind: type[Rewrite]) -> Iterator[None]:
    """Take off the stack, for a while, each mode that `has_only` this `kind` and was entered `below_others`."""
    taken = [mode for mode in mode_stack() if has_only(mode, kind)]
    set_mode_stack([mode for mode in mode_stack() if mode not in taken])
    try:
        yield
    finally:
        set_mode_stack([*taken, *mode_stack()])


def _key_to_decompose(op: Op, handlers: list[Rewrite]) -> DispatchKey | None:
    """Return the key of the op's composite kernel if the handlers are to get its parts, or else None."""
    if op.info.autocasts_inside:
        return DispatchKey.CompositeExplicitAutograd
    if _is_composite(op) and any(handler.needs_decomposition for handler in handlers):
        return DispatchKey.CompositeImplicitAutograd
    return None


def _is_composite(op: Op) -> bool:
    """Return whether the op is one such as `linear` or `to`, which only inference mode lets a mode see whole."""
    if not torch.is_inference_mode_enabled():
        return False
    name, tensors = op.func.name(), [value for value in op.args if isinstance(value, Tensor)]
    strided = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
    if not (strided and has_kernel(name, "CompositeImplicitAutograd")):
        return False
    return not (tensors and has_kernel(name, _BACKENDS.get(tensors[0].device.type, "PrivateUse1")))
