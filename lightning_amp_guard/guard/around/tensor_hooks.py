"""Hooks that the user has put on weights, as in `weight.register_hook(lambda g: g.clamp(-1, 1))`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from lightning_amp_guard.base.frameworks import is_framework
from lightning_amp_guard.guard.around.hook import Hook

_Around = Callable[[Hook, Callable[[Tensor], Any], Tensor], Any]


class TensorHooks:
    """Has `around(hook, function, gradient)` called in the place of each. Those with the same code are one `Hook`."""

    def __init__(self, around: _Around) -> None:
        self._around = around
        self._hooks: dict[Any, Hook] = {}
        self._wrapped: list[tuple[dict[int, Any], int, Any]] = []

    def wrap(self, weights: Iterable[Tensor]) -> list[Hook]:
        """Wrap the hooks that the weights have now, and return those that are new."""
        self.unwrap()
        known = len(self._hooks)
        for table in filter(None, (weight._backward_hooks for weight in weights)):
            for key, function in table.items():
                inner = getattr(function, "func", function)
                if not is_framework(getattr(inner, "__module__", None)):
                    hook = self._hooks.setdefault(getattr(inner, "__code__", type(inner)), Hook.of_function(inner))
                    self._wrapped.append((table, key, function))
                    table[key] = functools.wraps(function)(functools.partial(self._around, hook, function))
        return list(self._hooks.values())[known:]

    def unwrap(self) -> None:
        for table, key, function in self._wrapped:
            if key in table:
                table[key] = function
        self._wrapped = []
