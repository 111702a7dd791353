"""The one wrapper around a hook, and what it does for each kind of hook."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, Literal

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._hooks.clipping import Clipping
from lightning_amp_guard._hooks.dtypes import MixedDtypes
from lightning_amp_guard._hooks.handed_on import HandedOn
from lightning_amp_guard._hooks.hook import Hook, HookCall
from lightning_amp_guard._hooks.overflows import Overflows
from lightning_amp_guard._hooks.stalls import Stalls
from lightning_amp_guard._run.run import Run

Role = Literal["backward", "scaled", "unscaled", "update", "after update", "other"]
"""Where a hook stands in a training batch.

- `backward`, `update`: it makes the backward pass, or the optimizer step, itself.
- `scaled`, `unscaled`: it has the gradients, before or after they are checked.
"""
Layer = Callable[[HookCall, Callable[[], Any]], Any]


class Hooks:
    """Wraps the hooks of one run."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self.handed_on = HandedOn(run, ranks)
        self._run = run
        self._dtypes = MixedDtypes(run, ranks)
        self._by_role: dict[Role, list[Layer]] = {}
        self._clipping: Clipping | None = None
        self._stalls: Stalls | None = None

    def watch_training(self, overflows: Overflows, clipping: Clipping, stalls: Stalls) -> None:
        """Call before `wrap`, in a run that trains."""
        self._clipping, self._stalls = clipping, stalls
        self._by_role = {
            "other": [functools.partial(overflows.leftovers.run, has_gradients=False)],
            "backward": [functools.partial(clipping.run, makes_backward=True)],
            "scaled": [overflows.before_verdict, clipping.run],
            "unscaled": [overflows.before_update],
            "update": [overflows.around_update],
            "after update": [overflows.after_update],
        }

    def wrap(self, hook: Hook, role: Role, *, may_average: bool, inner: list[Layer]) -> Callable[..., Any]:
        """Return what takes the place of `hook`. The front end's own layers come `inner`most."""
        layers = [*inner, *([self._stalls.run] if may_average and self._stalls else []), *self._by_role.get(role, ())]
        if self._clipping is not None and role in ("backward", "scaled"):
            self._clipping.add(hook)
        # Part of the step runs inside a hook that makes the pass or the update, and that has its own repairs.
        return _Wrapper(self._run, hook, _call_as_it_is if role in ("backward", "update") else self._dtypes.run, layers)


def _call_as_it_is(call: HookCall) -> Any:
    return call.hook.function(*call.args, **call.kwargs)


class _Wrapper:
    """Stands among the attributes of the hook's owner. A copy or a pickle of the owner gets the plain hook."""

    def __init__(self, run: Run, hook: Hook, innermost: Callable[[HookCall], Any], layers: list[Layer]) -> None:
        self.__wrapped__ = hook.function
        self.__signature__ = inspect.signature(hook.function)
        self._run, self._hook, self._innermost, self._layers = run, hook, innermost, layers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._hook.calls += 1
        call = HookCall(self._run, self._hook, args, kwargs)
        inner: Callable[[], Any] = functools.partial(self._innermost, call)
        for layer in self._layers:
            inner = functools.partial(layer, call, inner)
        return inner()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)
