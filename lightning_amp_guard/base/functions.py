"""Looking into the user's functions."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from lightning_amp_guard.base.frameworks import is_framework


def captured(function: Any) -> Iterator[tuple[str, Any]]:
    """The names and values that a function may read besides its arguments. `inspect.getclosurevars` is far slower."""
    if isinstance(function, functools.partial):
        yield from ((f"args[{index}]", value) for index, value in enumerate(function.args))
        yield from function.keywords.items()
        yield from captured(function.func)
        return
    function = inspect.unwrap(getattr(function, "__func__", function))
    function = getattr(function, "__func__", function)
    if inspect.isfunction(function) and not is_framework(function.__module__):
        code, defaults = function.__code__, function.__defaults__ or ()
        yield from ((name, function.__globals__.get(name)) for name in code.co_names)
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                yield name, cell.cell_contents
