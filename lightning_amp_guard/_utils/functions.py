"""Inspecting the user's functions: which variables they can reach, and whose code they are."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
import sysconfig
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any

from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.frameworks import is_framework

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def captured(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of a function's defaults, globals and closure variables, and a partial's arguments.

    It unwraps methods and decorators, and skips a framework's function. `inspect.getclosurevars` is far slower.
    """
    if isinstance(function, functools.partial):
        yield from ((f"args[{index}]", value) for index, value in enumerate(function.args))
        yield from function.keywords.items()
        yield from captured(function.func)
        return
    function = inspect.unwrap(getattr(function, "__func__", function))
    function = getattr(function, "__func__", function)
    if inspect.isfunction(function) and not is_framework(function.__module__):
        yield from variables_of(function).items()


def variables_of(function: Any) -> dict[str, Any]:
    """Return the globals that a function names, the defaults of its arguments, and the variables in its closure."""
    scope, code = function.__globals__, function.__code__
    arguments, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    variables = dict(zip(reversed(arguments), reversed(defaults), strict=False))
    variables |= {name: scope[name] for name in globals_in(code) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with ignoring(ValueError):  # It is not assigned yet.
            variables[name] = cell.cell_contents
    return variables


@functools.cache
def globals_in(code: types.CodeType) -> frozenset[str]:
    """Return the names of the globals that a function, or one nested in it, reads or writes."""
    own = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL")}
    return frozenset(own).union(*(globals_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


@functools.cache
def is_installed(module_name: str | None) -> bool:
    """Return whether a module is a framework's, or lies in the standard library or in site-packages."""
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if file is None:
        installed = module_name in sys.modules and module_name != "__main__"
    else:
        installed = file.startswith(_STANDARD_LIBRARY) or f"-packages{os.sep}" in file
    return installed or is_framework(module_name)


def other_thread_runs_users_code() -> bool:
    """Return whether any thread but this one is inside code that is not `is_installed`."""
    frames = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    stacks = (outer for frame in frames for outer, _ in traceback.walk_stack(frame))
    return not all(is_installed(frame.f_globals.get("__name__")) for frame in stacks)
