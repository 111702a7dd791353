"""One piece of the user's code, the wrapper around it, the state that it can reach, and calling it again in a trial."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from lightning_amp_guard._distributed.collectives import LocalCollectives
from lightning_amp_guard._distributed.rescue import is_final
from lightning_amp_guard._incident import AmpGuardError
from lightning_amp_guard._ops.mode import BeforeWrite, OpMode
from lightning_amp_guard._ops.sites import short_path
from lightning_amp_guard._plan.casting import Casting
from lightning_amp_guard._replay.flag import replaying
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._rollback.outputs import holding_outputs
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.errors import Failure, raise_if_interrupt
from lightning_amp_guard._utils.patches import AS_IT_IS, silenced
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
        self.is_watched = True
        """Whether the call at hand is one of the few that are watched closely."""
        self.needs_casts = False

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> Hook:
        """Return a hook for a function that has no owner, such as one on a tensor."""
        hook = cls(SimpleNamespace(function=function), "function")
        name = getattr(function, "__name__" if inspect.isbuiltin(function) else "__qualname__", type(function).__name__)
        hook.name = f"{name.replace('.<locals>', '')}()"
        return hook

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
    """What one call of a hook has returned or raised."""

    value: Any = None
    error: Exception | None = None
    start: Snapshot | None = None
    """The state before the call, if it was watched."""

    @classmethod
    def of(cls, function: Callable[[], Any], start: Snapshot | None = None) -> Result:
        """Call `function`, and have `start` copy what it writes to. An interrupt goes up."""
        try:
            if start is None:
                return cls(function())
            with watching(start):
                return cls(function(), start=start)
        except Exception as error:
            raise_if_interrupt(error)
            return cls(error=error, start=start)

    @property
    def failure(self) -> Failure | None:
        return None if self.error is None else Failure.of(self.error)

    def succeeded(self) -> bool:
        return self.error is None

    def unwrap(self) -> Any:
        """Return the value, or raise the error."""
        if self.error is not None:
            raise self.error
        return self.value


@dataclass(eq=False, repr=False)
class HookCall:
    """One call of a hook. Calling it runs the user's code."""

    run: Run
    hook: Hook
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    layers: list[Layer]
    """Those that have yet to be entered, innermost first."""

    def __post_init__(self) -> None:
        self._attributes = vars(self.hook.owner).copy()

    def proceed(self) -> Any:
        """Go on with the next layer, and return the hook's value."""
        return self.layers.pop()(self)

    def __call__(self) -> Any:
        """Return what the user's code gives, with casts if it is known to need them."""
        if not self.hook.needs_casts:
            return self.without_casts()
        with Casting():
            return self.without_casts()

    def without_casts(self) -> Any:
        """Return what the user's code gives as it is."""
        return self.hook.function(*self.args, **self.kwargs)

    def start_over(self) -> None:
        """Give the hook's owner the attributes that it had before this call, as hooks often count their calls."""
        vars(self.hook.owner).clear()
        vars(self.hook.owner).update(self._attributes)

    def snapshot(self, more: Mapping[str, Any] | None = None, **options: bool) -> Snapshot:
        """Return a deep snapshot of all that the hook can reach, and of `more`."""
        return self.hook.state(self.run.state, more).deep_snapshot(self.run.device, **options)

    def try_snapshot(self, *, gradients: bool = False) -> Snapshot | None:
        """As `snapshot`, but warn and return None if that fails."""
        with self.tolerating():
            return self.snapshot(gradients=gradients)
        return None

    def tolerating(
        self, consequence: str = "an overflow may spoil what it keeps"
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context that turns a fault in our own checks of the hook into a warning."""
        return self.run.warnings.tolerating("looking at a hook", consequence, (AmpGuardError, Warning))

    def trial(
        self,
        first: Result,
        *preparations: Callable[[], None],
        under: contextlib.AbstractContextManager[Any] = AS_IT_IS,
        passes: Callable[[Result], Any] = Result.succeeded,
        keep: bool = False,
    ) -> Result | None:
        """Call the hook again from the state before its `first` call. Return the result if it `passes`, or else None.

        The hook prints and appends nothing, and reaches no logger or other rank. It is watched if the first call was.
        After an error that a second call could only make worse, such as running out of memory, there is no trial.

        Args:
            preparations: Change that state before the call.
            under: The context for the call.
            passes: Judges the result, while the state is as the call has left it.
            keep: Have a call that passes take the place of the first. Otherwise all is put back as it is now.
        """
        if first.error is not None and is_final(first.error):
            return None
        now = self.snapshot(for_replay=True, gradients=True)
        with contextlib.ExitStack() as undo:
            undo.callback(now.restore)
            with (
                silenced(),
                self.hook.muted(),
                holding_outputs(now.targets.files, self.run.state.repeated),
                replaying(),
                watching(now),
                OpMode(LocalCollectives()),
            ):
                for prepare in (first.start.restore if first.start else self.start_over, *preparations):
                    prepare()
                start = first.start and self.snapshot()
                with under:
                    second = Result.of(self, start)
                if not passes(second):
                    return None
                if keep:
                    undo.pop_all()
                return second

    def raises_again(self, first: Result) -> bool:
        """Return whether the exception of the `first` call recurs in a trial that changes nothing."""
        failure = first.failure
        return bool(failure and self.trial(first, passes=lambda again: failure.recurs_as(again.failure)))


Layer = Callable[[HookCall], Any]
"""Does its work around one `HookCall.proceed`, and returns the hook's value. The innermost calls the hook itself."""


class Wrapper:
    """Takes the place of a hook among its owner's attributes. A copy or a pickle of the owner gets the plain hook.

    Each of the `layers` goes around those before it.
    """

    def __init__(self, run: Run, hook: Hook, layers: list[Layer]) -> None:
        self.__wrapped__ = hook.function
        self.__signature__ = inspect.signature(hook.function)
        self._run, self._hook, self._layers = run, hook, layers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hook = self._hook
        hook.calls += 1
        hook.is_watched = is_due(hook.calls, LONGEST_GAP)
        return HookCall(self._run, hook, args, kwargs, self._layers.copy()).proceed()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)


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


@dataclass(eq=False)
class _AroundHook(OuterState):
    """The state `around` a step, with a hook's `own_roots`. Its `owner` is only entered through those."""

    around: OuterState
    own_roots: Mapping[str, Any]
    owner: Any

    def __post_init__(self) -> None:
        self.stateful = self.around.stateful

    def logs(self) -> Sequence[dict[Any, Any]]:
        return self.around.logs()

    def distant_roots(self) -> Mapping[str, Any]:
        return {**self.own_roots, **self.around.distant_roots()}

    def replay_roots(self) -> Mapping[str, Any]:
        return self.around.replay_roots()

    def managed(self) -> Iterable[Any]:
        return [*self.around.managed(), self.owner]
