"""Making modules compute in the dtype that a plan gives them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard.base.formats import HALF
from lightning_amp_guard.base.frameworks import ENTRY_POINTS, is_framework
from lightning_amp_guard.base.tree import map_tensors
from lightning_amp_guard.plan.modules import named_modules
from lightning_amp_guard.plan.paths import dtype_at, near_names
from lightning_amp_guard.plan.weights import own_tensors, store_as

_DEVICE_TYPES = ("cuda", "mps", "cpu")


class Regions:
    """A plan, attached to a model until `remove()` is called or the `with` block ends.

    Each covered method is replaced on the instance by a `functools.partial`. Hooks would be ignored by a model that
    is already compiled, a closure would make a deep copy use the original's weights, and a bound method or a swapped
    class would break pickle.
    """

    def __init__(self, model: nn.Module, plan: Mapping[str, torch.dtype]) -> None:
        modules = dict(named_modules(model, shared=True))
        for path in plan:
            if path not in modules:
                raise ValueError(
                    f"The plan names {path!r}, which {type(model).__name__} does not have. {near_names(path, modules)}"
                )
        self._methods: list[tuple[nn.Module, str, Any, Any]] = []
        self._widened: list[tuple[nn.Module, list[tuple[Tensor, torch.dtype]]]] = []
        done = set()
        # A module that is registered under several paths follows the one that the plan names.
        try:
            for path in [*plan, *modules]:
                module, dtype = modules[path], dtype_at(plan, path)
                if dtype is not None and id(module) not in done:
                    done.add(id(module))
                    self._cover(module, dtype, named=path in plan)
        except BaseException:  # Widening a large half model can run out of memory part of the way.
            self.remove()
            raise
        self.attach()

    def _cover(self, module: nn.Module, dtype: torch.dtype, named: bool) -> None:
        halves = [(tensor, tensor.dtype) for tensor in own_tensors(module) if tensor.dtype in HALF]
        if halves and dtype == torch.float32:
            self._widened.append((module, halves))
            store_as(module, [(tensor, dtype) for tensor, _ in halves])
        for name in _entry_points(module, named):
            method = getattr(module, name)
            region = functools.partial(call_in, dtype, method)
            vars(region).update(__wrapped__=method, __name__=name)
            self._methods.append((module, name, region, vars(module).get(name)))

    def attach(self) -> None:
        """Put the same regions back after `detach()`. New ones would make `torch.compile` compile again."""
        for module, name, region, _ in self._methods:
            vars(module)[name] = region

    def detach(self) -> None:
        """Take the regions off, and leave the half weights of fp32 modules widened."""
        for module, name, region, previous in self._methods:
            if vars(module).get(name) is region:
                del vars(module)[name]
                if previous is not None:
                    vars(module)[name] = previous

    def remove(self) -> None:
        """Leave the model as it was before the plan."""
        self.detach()
        while self._widened:
            store_as(*self._widened.pop())

    def __enter__(self) -> Regions:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def is_ours(value: object) -> bool:
    return isinstance(value, functools.partial) and value.func is call_in


def _entry_points(module: nn.Module, named: bool) -> Iterator[str]:
    """`forward`, and for a module that the plan names also its other ways in, such as `encode`."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    if type(module).forward is not nn.Module.forward:
        yield "forward"
    if not named:
        return
    ours = [cls for cls in type(module).__mro__ if not is_framework(cls.__module__)]
    inherited = {name for cls in type(module).__mro__ if cls not in ours for name in vars(cls)}
    yield from sorted(ENTRY_POINTS & inherited)
    for name in sorted({name for cls in ours for name in vars(cls)} - inherited):
        if not name.startswith("_") and inspect.isfunction(inspect.getattr_static(type(module), name)):
            yield name


def call_in(dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `method` in a region of `dtype`."""
    if dtype == torch.float32:
        args, kwargs = map_tensors(_widen, (args, kwargs))
    # An fp32 region is autocast switched off with its dtype set to float32. That tells it from code that runs
    # without autocast, where a plan leaves it off, and activation checkpointing restores it along with the rest.
    for device in _DEVICE_TYPES:
        current = torch.get_autocast_dtype(device)
        if torch.is_autocast_enabled(device) or current == torch.float32:
            break
    else:
        return method(*args, **kwargs)
    if dtype == torch.float32:
        with torch.autocast(device, dtype=dtype, enabled=False):
            return method(*args, **kwargs)
    if dtype == current:
        return method(*args, **kwargs)
    with torch.autocast(device, dtype=dtype):
        output = method(*args, **kwargs)
    # The caller computes in another dtype, and with autocast off it would go on in whichever it is handed.
    return map_tensors(_widen, output)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor
