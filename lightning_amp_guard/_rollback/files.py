"""Dropping what a step appends to files when it runs again, since no snapshot could take that back."""

from __future__ import annotations

import builtins
import contextlib
import io
import logging
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard.writer import FileWriter

from lightning_amp_guard._utils.patches import in_this_thread, patched


@contextlib.contextmanager
def dropping_appends(held: Iterable[Any], limits: Mapping[str, float] | None = None) -> Iterator[dict[str, float]]:
    """A context in which this thread adds nothing to the `held` text files, a file that it opens to append, or a log.

    With `limits`, it drops only so many writes to each of those paths, and lets all others through. It yields the
    number of writes that it has dropped, by path. That of a binary file is infinite, as no part could be left out.
    """
    dropped: dict[str, float] = defaultdict(int)
    read: set[str] = set()
    thread = threading.get_ident()
    real_open: Callable[..., Any]
    real_add_event: Callable[..., Any]

    def drops(name: Any, writes: float = 1) -> bool:
        path = os.path.abspath(os.fsdecode(name))
        limit = math.inf if limits is None else limits.get(path, 0)
        if threading.get_ident() != thread or (limit < math.inf and dropped.get(path, 0) >= limit):
            return False
        dropped[path] += writes
        return True

    def mute(file: Any) -> None:
        if file.closed or isinstance(file.name, int):
            return
        is_text = isinstance(file, io.TextIOWrapper)
        if is_text:  # Each write then reaches the buffer at once, in its own thread. A csv.writer knows no other way.
            stack.callback(_write_through, file, file.write_through)
            _write_through(file, True)
        below = file.buffer if is_text else file
        write, writes = below.write, 1 if is_text else math.inf
        stack.enter_context(patched(below, write=lambda data: len(data) if drops(file.name, writes) else write(data)))

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # To write over a file that it has just read, as a history in JSON, is a step's other way to add to it.
        rewrites = mode in ("w", "wt") and str(file) in read
        if rewrites and not isinstance(file, int) and os.path.isfile(file) and drops(file, math.inf):
            stack.callback(Path(file).write_bytes, Path(file).read_bytes())
        opened = real_open(file, mode, *args, **kwargs)
        if "a" in mode:
            mute(opened)
        elif mode in ("r", "rt"):
            read.add(str(file))
        return opened

    def add_event(writer: Any, *args: Any, **kwargs: Any) -> None:
        if not drops(writer.get_logdir()):
            real_add_event(writer, *args, **kwargs)

    def drop_records(handler: logging.Handler) -> None:
        def passes(record: logging.LogRecord) -> bool:
            if record.name.startswith("lightning_amp_guard"):
                return True
            if isinstance(handler, logging.FileHandler):
                return not drops(handler.baseFilename)
            return limits is not None or threading.get_ident() != thread

        handler.addFilter(passes)
        stack.callback(handler.removeFilter, passes)

    with contextlib.ExitStack() as stack:
        for file in held:
            mute(file)
        loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
        for handler in {id(one): one for logger in loggers for one in getattr(logger, "handlers", ())}.values():
            drop_records(handler)
        real_add_event = stack.enter_context(in_this_thread(FileWriter, "add_event", add_event))
        real_open = stack.enter_context(in_this_thread(builtins, "open", open_file))
        for owner in (io, Path):  # Python 3.10's `Path` has a reference of its own to `io.open`.
            stack.enter_context(in_this_thread(owner, "open", open_file))
        yield dropped


def _write_through(file: io.TextIOWrapper, value: bool) -> None:
    if not file.closed:
        file.reconfigure(write_through=value)
