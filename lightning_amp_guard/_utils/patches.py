"""Replacing, for a while, attributes of objects that we do not own.

What Python and torch have only one of is replaced for the calling thread alone.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.torch_private import eager_stance

AS_IT_IS = contextlib.nullcontext()
"""The context for when nothing needs replacing."""
_lock = threading.Lock()


@contextlib.contextmanager
def patched(owner: object, **replacements: Any) -> Iterator[None]:
    """Set attributes on one instance. Afterwards its `__dict__` is as before, so it still pickles."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in replacements if name in attributes}
    attributes.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            attributes.pop(name, None)
        attributes.update(before)


class SharedPatch:
    """A process-wide patch that is installed when its first user enters, and removed when the last one leaves.

    `install` makes the changes, and pushes what undoes them on the stack that it is given.
    """

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self.users = 0
        self._install = install
        self._lock = threading.Lock()
        self._undo: contextlib.ExitStack | None = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Return a context in which the patch is installed. Uses may nest, or overlap across threads."""
        try:
            with self._lock:
                self.users += 1
                if self._undo is None:
                    with contextlib.ExitStack() as stack:
                        self._install(stack)
                        self._undo = stack.pop_all()
            yield
        finally:
            with self._lock:
                self.users -= 1
                if not self.users and self._undo is not None:
                    undo, self._undo = self._undo, None
                    undo.close()


class _ByThread:
    """A proxy that forwards to the calling thread's replacement, or to the original if that thread has none."""

    def __init__(self, original: Any) -> None:
        vars(self).update(_original=original, _replacements={})

    def _current(self) -> Any:
        return self._replacements.get(threading.get_ident(), self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._current()(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._current().__get__(instance, owner)


@contextlib.contextmanager
def in_this_thread(owner: object, name: str, replacement: Any) -> Iterator[Any]:
    """Replace `owner.name` with `replacement` for the calling thread only. Yields the previous value."""
    thread = threading.get_ident()
    with _lock:
        proxy = getattr(owner, name)
        if type(proxy) is not _ByThread:
            setattr(owner, name, proxy := _ByThread(proxy))
        before, nested = proxy._current(), thread in proxy._replacements
        proxy._replacements[thread] = replacement
    try:
        yield before
    finally:
        with _lock:
            proxy._replacements[thread] = before
            if not nested:
                del proxy._replacements[thread]
            if not proxy._replacements and getattr(owner, name) is proxy:
                setattr(owner, name, proxy._original)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """A context like `torch.compiler.set_stance("force_eager")`, for the calling thread only.

    Backward passes stay in that thread too, where a GPU's would have their own, since a checkpoint recomputes there.
    """
    with in_this_thread(*eager_stance()), torch.autograd.set_multithreading_enabled(False):
        yield


@dataclasses.dataclass(eq=False)
class _FromThread:
    """Takes the place of a warning filter's regex, and matches every warning that `thread` issues."""

    thread: int
    pattern = "in a replay"

    def match(self, _: str) -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop what the calling thread prints, and all its warnings."""
    ignore, filters = ("ignore", _FromThread(threading.get_ident()), Warning, None, 0), warnings.filters
    filters.insert(0, ignore)  # type: ignore[attr-defined]
    try:
        with (
            open(os.devnull, "w", encoding="utf-8", errors="replace") as sink,
            in_this_thread(sys, "stdout", sink),
            in_this_thread(sys, "stderr", sink),
        ):
            yield
    finally:
        with ignoring(ValueError):  # The step has reset the filters.
            filters.remove(ignore)  # type: ignore[attr-defined]


class Temporary:
    """The base of a hook that the guard puts on a model and takes off itself, so that no rollback may bring it back."""
