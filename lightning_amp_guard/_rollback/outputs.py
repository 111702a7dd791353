"""Noticing what code that runs again sends to a queue, a socket, a database or another process.

No snapshot can take that back. Nor can it be dropped as an append is, since the code may go on to wait for an answer.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from lightning_amp_guard._ops.mode import Proceed, Rewrite
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._ops.sites import short_path, users_frames
from lightning_amp_guard._rollback.classify import kind_of
from lightning_amp_guard._rollback.files import dropping_appends
from lightning_amp_guard._rollback.kinds import FILE
from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.functions import is_installed

_VERBS = ("send", "put", "execute", "get")
"""What the names of such calls begin with, in any library."""
_IN_C = (*_VERBS, "write", "tofile", "system", "fork", "posix_spawn")
_IN_PYTHON = (*_VERBS, "setvalue", "__setitem__")
_TAKE_AN_ITEM = ("Queue.get", "Queue.get_nowait")


@contextlib.contextmanager
def holding_outputs(files: Iterable[Any], repeated: set[str] | None) -> Iterator[dict[str, float]]:
    """As `dropping_appends`, and add this thread's other outputs to `repeated`, as in `Queue.put at train.py:12`.

    That takes a look at every Python call, so it is slow, and it gives way to a profiler.
    """
    with dropping_appends(files) as dropped:
        if repeated is not None and sys.getprofile() is not None:
            repeated.add("whatever the step sends elsewhere (unseen under a profiler)")
        if repeated is None or sys.getprofile() is not None:
            yield dropped
            return
        calls: dict[str, tuple[str, str | None]] = {}
        sys.setprofile(functools.partial(_note_call, calls))
        try:
            yield dropped
        finally:
            sys.setprofile(None)
            repeated.update(f"{call} at {source}" for source, (call, path) in calls.items() if path not in dropped)


class SkipOps(Rewrite):
    """Keeps `holding_outputs` from looking into the handlers after it, which make most of a replay's Python calls."""

    optional = True

    def handle(self, op: Op, proceed: Proceed) -> Any:
        profile = sys.getprofile()
        if getattr(profile, "func", None) is not _note_call:
            return proceed(op)
        sys.setprofile(None)
        try:
            return proceed(op)
        finally:
            sys.setprofile(profile)


def _note_call(calls: dict[str, tuple[str, str | None]], frame: types.FrameType, event: str, function: Any) -> None:
    """A profile function, which adds the name of each output and the path of any file to `calls`, by line."""
    code = frame.f_code
    if event == "c_call" and function.__name__.startswith(_IN_C):
        owner, method = function.__self__, function.__name__
    elif event == "call" and code.co_name.startswith(_IN_PYTHON) and code.co_varnames[:1] == ("self",):
        owner, method = frame.f_locals.get("self"), code.co_name
    else:
        return
    with ignoring(Exception):  # It would come out of the user's call.
        if (call := _output(owner, method)) and (source := _source_of(frame)):
            # Of the calls that one line leads to, the outermost is the one that the user knows.
            calls.setdefault(source, (call, _path_of(owner)))


def _output(owner: Any, method: str) -> str | None:
    """Return the name of a call, if it may change something that no snapshot holds."""
    is_module = isinstance(owner, types.ModuleType)
    name = f"{owner.__name__ if is_module else type(owner).__name__}.{method}"
    if method.startswith("get"):
        is_output = name.endswith(_TAKE_AN_ITEM)
    elif method == "__setitem__":
        is_output = hasattr(type(owner), "close")  # It stands for a file, as a shelf does.
    elif is_module:
        is_output = owner.__name__ in (os.name, "_posixsubprocess")
    elif (path := _path_of(owner)) is not None:
        is_output = path != os.devnull and not path.endswith(">")  # The console has a name such as <stderr>.
    else:
        is_ours = type(owner).__module__.startswith("lightning_amp_guard.")
        is_output = not is_ours and (method == "tofile" or kind_of(owner) in (None, FILE))
    return (method if name.startswith("pybind11") else name) if is_output else None


def _path_of(owner: Any) -> str | None:
    """Return the absolute path of an open file, or None for any other object."""
    name = getattr(owner, "name", None) if isinstance(owner, io.IOBase) else None
    return os.path.abspath(name) if isinstance(name, (str, os.PathLike)) else None


def _source_of(frame: types.FrameType) -> str | None:
    """Return the innermost `file:line` of the user's own that leads to `frame`, or else the outermost of a library."""
    frames = [outer for outer in users_frames(frame) if "__name__" in outer.f_globals]
    own = [outer for outer in frames if not is_installed(outer.f_globals["__name__"])] or frames[-1:]
    return f"{short_path(own[0].f_code.co_filename)}:{own[0].f_lineno}" if own else None
