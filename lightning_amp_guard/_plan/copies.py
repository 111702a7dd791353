"""Calling the method behind a region, also for a shallow copy of its module, as meta-learning makes for other weights.

A copy of the module's `__dict__` holds the original's regions, which are bound to the original. Nothing tells of the
copying, so the copy gets regions of its own when it is first called.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn

_AROUND_A_METHOD = (__package__, "torch._dynamo")
"""The packages whose frames lie between `nn.Module.__call__` and a method in a region."""


def call_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call what a module's class now has under the name of its bound `method`, on it or on a shallow copy of it."""
    owner: nn.Module = method.__self__
    name = method.__name__
    called: Any = owner if torch.compiler.is_dynamo_compiling() else _called_module()
    if called is owner or not isinstance(called, type(owner)) or _method_in(vars(called).get(name)) != method:
        return getattr(type(owner), name)(owner, *args, **kwargs)
    for key, value in vars(called).items():
        if getattr(_method_in(value), "__self__", None) is owner:
            vars(called)[key] = _rebound(value, owner, called)
    return getattr(type(called), name)(called, *args, **kwargs)


def _called_module() -> Any:
    """Return the module whose `__call__` has entered the region that is running, if any has."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") in _AROUND_A_METHOD:
        frame = frame.f_back
    # To read the locals of any other frame would keep its tensors alive.
    return frame.f_locals.get("self") if frame and frame.f_globals.get("__name__") == nn.Module.__module__ else None


def _method_in(value: Any) -> Any:
    """Return the method that a region calls, or None if `value` is no region."""
    return inspect.unwrap(value, stop=inspect.ismethod) if isinstance(value, functools.partial) else None


def _rebound(value: Any, owner: nn.Module, twin: nn.Module) -> Any:
    """Return a region of `owner`, or a part of one, for `twin`."""
    if inspect.ismethod(value) and value.__self__ is owner:
        return getattr(type(twin), value.__name__).__get__(twin)
    if not isinstance(value, functools.partial):
        return twin if value is owner else value
    region = functools.partial(value.func, *(_rebound(argument, owner, twin) for argument in value.args))
    vars(region).update({name: _rebound(entry, owner, twin) for name, entry in vars(value).items()})
    return region
