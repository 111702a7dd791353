"""Deciding which exceptions the guard may handle.

A signal handler can raise anywhere, also inside our own `try`. So every `except` in the package either raises again or
begins with `raise_if_interrupt`, and `ignoring` takes the place of `contextlib.suppress`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import signal
import traceback
from collections.abc import Callable, Iterator
from threading import current_thread, main_thread
from types import FrameType
from typing import Any, NamedTuple

from lightning_amp_guard._utils.frameworks import is_users_frame
from lightning_amp_guard._utils.torch_private import enters_compiled_code

_REQUESTS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
_ONE_OFF = "amp-guard: this was raised while the step was being replayed, and not by a second replay."


def is_interrupt(error: BaseException) -> bool:
    """Return whether `error` arrived from outside the code that it passed through, as from a signal handler."""
    if _ONE_OFF in getattr(error, "__notes__", ()):
        return True
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A handler may have uninstalled itself. It is then still known by its argument, the frame that it interrupted.
    if any(inner.f_code in handlers or _was_given(inner, outer) for outer, inner in itertools.pairwise(frames)):
        return True
    # Code on the way may have caught it and raised another in its place, as Lightning's loggers do.
    earlier = error.__context__
    return bool(
        earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame in frames and is_interrupt(earlier)
    )


def raise_if_interrupt(error: BaseException) -> None:
    """Raise `error` again if it came from a signal handler, or has been marked by `as_interrupt`."""
    if is_interrupt(error):
        raise error


def as_interrupt(error: Exception) -> Exception:
    """Return `error`, marked so that no `except` of ours handles it. It is for one that did not recur in a replay."""
    add_note(error, _ONE_OFF)
    return error


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Delay the user's handlers of SIGTERM and similar signals until the context exits.

    Inside it they would find the state of a replay, and what they stored would be rolled back. Timers and Python's own
    handler of Ctrl-C act at once, as does a signal that comes a second time.
    """
    waiting: set[int] = set()

    def defer(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        if number in waiting:
            waiting.remove(number)
            handler(number, frame)
        else:
            waiting.add(number)

    with contextlib.ExitStack() as stack:
        stack.callback(lambda: list(map(signal.raise_signal, waiting)))
        for number in signal.Signals:
            handler = signal.getsignal(number) if number.name in _REQUESTS else None
            if callable(handler) and handler is not signal.default_int_handler and current_thread() is main_thread():
                stack.callback(signal.signal, number, signal.signal(number, functools.partial(defer, handler)))
        yield


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    error.__notes__ = [*getattr(error, "__notes__", ()), note]


class Failure(NamedTuple):
    """An exception's type and line, to tell whether it recurs. Unlike a traceback, this holds no activations."""

    kind: type[BaseException]
    line: tuple[str, int] | None
    """The user's innermost file and line. None if there is none, or if compiled code has stood in for it."""

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        frames = list(traceback.walk_tb(error.__traceback__))
        lines = [(frame.f_code.co_filename, line) for frame, line in frames if is_users_frame(frame)]
        compiled = any(enters_compiled_code(frame) for frame, _ in frames)
        return cls(type(error), lines[-1] if lines and not compiled else None)

    def recurs_as(self, other: Failure | None) -> bool:
        """Return whether `other` is the same failure. Compiled code raises subclasses of the eager errors."""
        if other is None or not (issubclass(self.kind, other.kind) or issubclass(other.kind, self.kind)):
            return False
        return None in (self.line, other.line) or self.line == other.line


class ignoring(contextlib.suppress):
    """`contextlib.suppress` that lets interrupts through."""

    def __exit__(self, kind: Any, error: BaseException | None, frames: Any) -> bool:
        return error is not None and super().__exit__(kind, error, frames) and not is_interrupt(error)


def _code_of(handler: Any) -> Any:
    """Return the code that calling a function, method, partial or other callable begins with, or None."""
    handler = getattr(handler, "func", handler)
    return getattr(handler if inspect.isroutine(handler) else type(handler).__call__, "__code__", None)


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """Return whether `frame` is that of a call such as `handler(signal_number, interrupted)`."""
    names, varargs, _, values = inspect.getargvalues(frame)
    arguments = [*map(values.get, names), *values.get(varargs or "", ())]
    return any(isinstance(number, int) and given is interrupted for number, given in itertools.pairwise(arguments))
