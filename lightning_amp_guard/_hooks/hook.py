"""One piece of the user's code, the state that it can reach, and running it again as an experiment."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from lightning_amp_guard._distributed.collectives import LocalCollectives
from lightning_amp_guard._ops.mode import BeforeWrite, OpMode
from lightning_amp_guard._ops.sites import short_path
from lightning_amp_guard._plan.casting import Casting
from lightning_amp_guard._replay.flag import replaying
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.state import ModelState, OuterState
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.patches import silenced
from lightning_amp_guard._utils.repeats import is_due

LONGEST_GAP = 1024
"""The most calls between two at which a hook is watched closely."""


@dataclass(eq=False, repr=False)
class Hook:
    """The method of `owner` that a framework calls by the name `method`.

    `muted` gives a context in which the framework's loggers drop what they are given.
    """

    owner: Any
    method: str
    muted: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def __post_init__(self) -> None:
        self.function: Callable[..., Any] = getattr(self.owner, self.method)
        self.name = f"{type(self.owner).__name__}.{self.method}()"
        self.calls = 0
        self.needs_casts = False

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> Hook:
        hook = cls(SimpleNamespace(function=function), "function")
        name = getattr(function, "__name__" if inspect.isbuiltin(function) else "__qualname__", type(function).__name__)
        hook.name = f"{name.replace('.<locals>', '')}()"
        return hook

    @property
    def is_watched(self) -> bool:
        """Whether the call at hand is one of the few that are watched closely."""
        return is_due(self.calls, LONGEST_GAP)

    @property
    def source(self) -> str | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return code and f"{short_path(code.co_filename)}:{code.co_firstlineno}"

    def state(self, step_state: ModelState, more: Mapping[str, Any] | None = None) -> ModelState:
        """All that a step can reach, what this hook can besides, and `more`. Walks the whole model."""
        roots = {self.name: self.function, **(more or {})}
        if self.owner is not step_state.model:
            roots[type(self.owner).__name__] = vars(self.owner)
        return ModelState(step_state.model, _AroundHook(step_state.around, roots, self.owner))


class Result(NamedTuple):
    value: Any = None
    error: Exception | None = None

    @classmethod
    def of(cls, function: Callable[[], Any]) -> Result:
        """Call `function`, and return what it returned or raised. An interrupt goes up."""
        try:
            return cls(function())
        except Exception as error:
            raise_if_interrupt(error)
            return cls(error=error)

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class HookCall:
    """One call of a hook. Calling it runs the user's code."""

    def __init__(self, run: Run, hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.hook, self.args, self.kwargs = hook, args, kwargs
        self._run = run
        self._attributes = vars(hook.owner).copy()

    def __call__(self) -> Any:
        with Casting() if self.hook.needs_casts else contextlib.nullcontext():
            return self.hook.function(*self.args, **self.kwargs)

    def start_over(self) -> None:
        """Give the hook's owner the attributes that it had before this call, as hooks often count their calls."""
        vars(self.hook.owner).clear()
        vars(self.hook.owner).update(self._attributes)

    def snapshot(self, more: Mapping[str, Any] | None = None, **options: bool) -> Snapshot:
        """Return a deep snapshot of all that the hook can reach, and of `more`."""
        return self.hook.state(self._run.state, more).snapshot(self._run.device, deep=True, **options)

    @contextlib.contextmanager
    def trial(self, *preparations: Callable[[], None]) -> Iterator[Callable[[], Any]]:
        """A context in which a hook prints nothing and reaches no logger or other rank. `preparations` run in it first.

        Afterwards all is as before, unless the function that this yields has been called.
        """
        before = self.snapshot(for_replay=True, gradients=True)
        with contextlib.ExitStack() as undo:
            undo.callback(before.restore)
            with silenced(), self.hook.muted(), replaying(), watching(before), OpMode(LocalCollectives()):
                for prepare in preparations:
                    prepare()
                yield undo.pop_all


def watching(snapshot: Snapshot) -> OpMode:
    """Return a context in which a deep snapshot copies each tensor before a hook writes to it."""
    return OpMode(BeforeWrite(snapshot.before_write), below_others=True)


@dataclass(eq=False)
class AroundCalls(TorchFunctionMode):
    """Calls `before` and `after` around each call of one of torch's `functions`, or with None, of any of them.

    `after` gets the arguments, with the values of the keywords last.
    """

    functions: Collection[Any] | None
    after: Callable[[Any], None]
    before: Callable[[], None] = lambda: None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.functions is not None and function not in self.functions:
            return function(*args, **kwargs)
        self.before()
        result = function(*args, **kwargs)
        self.after((*args, *kwargs.values()))
        return result


class _AroundHook(OuterState):
    def __init__(self, around: OuterState, roots: Mapping[str, Any], owner: Any) -> None:
        self.stateful = around.stateful
        self._around = around
        self._roots = roots
        self._owner = owner

    def logs(self) -> Iterable[dict[Any, Any]]:
        return self._around.logs()

    def distant_roots(self) -> Mapping[str, Any]:
        return {**self._roots, **self._around.distant_roots()}

    def replay_roots(self) -> Mapping[str, Any]:
        return self._around.replay_roots()

    def managed(self) -> Iterable[Any]:
        return [*self._around.managed(), self._owner]
