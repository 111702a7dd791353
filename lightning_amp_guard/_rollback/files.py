"""Dropping what a step appends to files when it runs again, since no snapshot could take that back."""

from __future__ import annotations

import builtins
import contextlib
import io
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, Any

from lightning_amp_guard._utils.patches import in_this_thread


@contextlib.contextmanager
def dropping_appends(held: Iterable[IO[Any]], only: Collection[str] | None = None) -> Iterator[set[str]]:
    """A context in which nothing reaches the `held` files, those that this thread opens to append, or a log file.

    It spares all but the paths in `only`, if that is given. The set that it yields has in the end the paths of the
    files that were written to.
    """
    written: set[str] = set()
    thread = threading.get_ident()
    real_open: Callable[..., Any]

    def is_chosen(name: Any) -> bool:
        return not isinstance(name, int) and (only is None or _path(name) in only)

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "a" not in mode or "+" in mode or "opener" in kwargs or not is_chosen(file):
            return real_open(file, mode, *args, **kwargs)
        written.add(path := _path(file))
        opened = real_open(file, mode, *args, **kwargs, opener=lambda _, flags: os.open(os.devnull, flags))
        stack.callback(_connect, opened, path)
        return opened

    def drop_records(handler: logging.FileHandler) -> None:
        def passes(record: logging.LogRecord) -> bool:
            if threading.get_ident() != thread or record.name.startswith("lightning_amp_guard"):
                return True
            written.add(handler.baseFilename)
            return False

        handler.addFilter(passes)
        stack.callback(handler.removeFilter, passes)

    with contextlib.ExitStack() as stack:
        for file in held:
            if not file.closed and is_chosen(file.name):
                stack.enter_context(_diverted(file, written))
        for logger in (logging.root, *logging.root.manager.loggerDict.copy().values()):
            for handler in getattr(logger, "handlers", ()):
                if isinstance(handler, logging.FileHandler) and is_chosen(handler.baseFilename):
                    drop_records(handler)
        real_open = stack.enter_context(in_this_thread(builtins, "open", open_file))
        stack.enter_context(in_this_thread(io, "open", open_file))
        yield written


def _path(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name))


def _connect(file: IO[Any], path: str) -> None:
    """Let a file that the step has opened and kept write to its `path` from now on."""
    if not file.closed:
        file.flush()
        with io.FileIO(path, "a") as real:
            os.dup2(real.fileno(), file.fileno(), inheritable=False)


@contextlib.contextmanager
def _diverted(file: IO[Any], written: set[str]) -> Iterator[None]:
    """A context in which an open file writes to a temporary one. If it does, its path is added to `written`."""
    file.flush()
    with tempfile.TemporaryFile() as sink, io.FileIO(os.dup(file.fileno()), "w") as real:
        os.dup2(sink.fileno(), file.fileno(), inheritable=False)
        try:
            yield
        finally:
            if not file.closed:
                file.flush()
                os.dup2(real.fileno(), file.fileno(), inheritable=False)
            if os.fstat(sink.fileno()).st_size:
                written.add(_path(file.name))
