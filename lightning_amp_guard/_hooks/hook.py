"""One piece of the user's code, and the state that it can reach."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from lightning_amp_guard._rollback.state import ModelState, Surroundings
from lightning_amp_guard._tracing.sites import short_path
from lightning_amp_guard._utils.repeats import is_due

_LONGEST_GAP = 1024


def is_looked_at(number: int) -> bool:
    """Whether the call with this number, counted from 1, gets a closer look."""
    return is_due(number) or not number % _LONGEST_GAP


class Hook:
    """The method of `owner` that a framework calls by the name `method`."""

    def __init__(self, owner: Any, method: str) -> None:
        self.owner = owner
        self.method = method
        self.function: Callable[..., Any] = getattr(owner, method)
        self.name = f"{type(owner).__name__}.{method}()"
        self.calls = 0

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> Hook:
        hook = cls(SimpleNamespace(function=function), "function")
        name = getattr(function, "__name__" if inspect.isbuiltin(function) else "__qualname__", type(function).__name__)
        hook.name = f"{name.replace('.<locals>', '')}()"
        return hook

    @property
    def source(self) -> str | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return code and f"{short_path(code.co_filename)}:{code.co_firstlineno}"

    def state(self, step_state: ModelState, arguments: Any = None) -> ModelState:
        """All that a step can reach, and what this hook can besides. Walks the whole model."""
        roots = {self.name: self.function, "its arguments": arguments}
        if self.owner is not step_state.model:
            roots[type(self.owner).__name__] = vars(self.owner)
        return ModelState(step_state.model, _AroundHook(step_state.around, roots, self.owner))


class _AroundHook(Surroundings):
    def __init__(self, around: Surroundings, roots: Mapping[str, Any], owner: Any) -> None:
        self.stateful = around.stateful
        self._around = around
        self._roots = roots
        self._owner = owner

    def logs(self) -> Iterable[dict[Any, Any]]:
        return self._around.logs()

    def distant_roots(self) -> Mapping[str, Any]:
        return {**self._roots, **self._around.distant_roots()}

    def managed(self) -> Iterable[Any]:
        return [*self._around.managed(), self._owner]
