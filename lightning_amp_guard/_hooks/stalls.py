"""Widening state that is stored in 16 bits and has stopped moving, such as a moving average of the weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._diagnosis.finding import Observation
from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._hooks.hook import Hook, HookCall
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._plan.weights import own_tensors, set_dtype, widen_own
from lightning_amp_guard._report import observations
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._run.decision import APPLY
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._tracing.stalls import StallObserver
from lightning_amp_guard._utils.formats import FORMATS, HALF
from lightning_amp_guard._utils.tensors import is_dense, weights_of

_LOST = 0.5
_BURST = 32
"""A hook is observed until it works on 16-bit state, or for this many calls: many do so on every tenth."""


class _Found(NamedTuple):
    finding: Observation
    """Its `hook` is None for the step itself."""
    stalled: set[str]
    slow: set[str]
    """All that moves as slowly, and would stall sooner or later."""
    again: bool
    """It has been widened before."""


class Stalls:
    """Finds stalls in audited steps and in some calls of hooks, and widens the state between two steps."""

    def __init__(self, run: Run, on_found: Callable[[], None]) -> None:
        self._on_found = on_found
        self._run = run
        self._optimizers: Sequence[Optimizer] = ()
        self._found: list[_Found] = []
        self._hooks: dict[str, Hook] = {}
        self._observers: dict[Hook, tuple[StallObserver, int]] = {}
        self._told: set[str] = set()
        self._in_step: StallObserver | None = None

    def before_window(self, optimizers: Sequence[Optimizer], ranks: Ranks, *, audited: bool) -> None:
        """Widen what has been found. Before a window that all ranks are to audit, this is a collective."""
        self._optimizers, self._in_step = optimizers, None
        if audited or ranks.knows_all(bool(self._found)):
            own, self._found = self._found, []
            for found in itertools.chain.from_iterable(ranks.gather(own)):
                self._widen(found)

    def follower_for(self, start: Snapshot) -> StallObserver | None:
        """Return what follows the 16-bit state through an audited window, which began with `start`."""
        holds_halves = start.is_deep and any(tensor.dtype in HALF for tensor in start.targets.watched)
        self._in_step = self._follower() if holds_halves else None
        return self._in_step

    def after_window(self, *, sound: bool) -> None:
        follower, self._in_step = self._in_step, None
        if follower is not None and sound:
            self._judge(follower)

    def run(self, call: HookCall) -> Any:
        """Run a hook that may keep an average."""
        hook = call.hook
        if hook.is_watched and (new := self._follower(hook)):
            self._observers[hook], self._hooks[hook.name] = (new, _BURST), hook
        if hook not in self._observers:
            return call.proceed()
        follower, calls_left = self._observers.pop(hook)
        with OpMode(follower, below_others=True):
            result = call.proceed()
        if follower.has_followed:
            self._judge(follower, hook)
        elif calls_left > 1:
            self._observers[hook] = follower, calls_left - 1
        return result

    def _follower(self, hook: Hook | None = None) -> StallObserver | None:
        """For one burst of a hook's calls, or else one window of steps. None if it can reach no state in 16 bits."""
        with self._tolerating():
            state = self._state(hook) if self._run.options.audit else None
            return StallObserver(state) if state else None
        return None

    def _judge(self, follower: StallObserver, hook: Hook | None = None) -> None:
        """Call when the code has run."""
        with self._tolerating():
            state = self._state(hook) if follower.has_followed else {}
            slow = follower.read(state, self._run.device)
            if stalled := {name: lost for name, lost in slow.items() if lost > _LOST}:
                dtype = FORMATS[state[next(iter(stalled))].dtype].name
                again = self._told.issuperset(stalled)
                finding = observations.stalled(self._run.model, stalled, slow, hook, dtype, again=again)
                self._found.append(_Found(finding, set(stalled), set(slow), again))
                self._on_found()

    def _widen(self, found: _Found) -> None:
        """Announce stalled tensors that are new, and if the policy agrees store them in fp32."""
        run, hook = self._run, self._hooks.get(found.finding.hook or "")
        if self._told.issuperset(found.stalled) and not (found.again and run.decide("optional") == APPLY):
            return
        self._told.update(found.slow)
        slow = [tensor for name, tensor in self._state(hook).items() if name in found.slow]
        ids = set(map(id, slow))
        owners = {path: module for path, module in named_modules(run.model) if ids & _ids(module)}
        if run.resolve(found.finding) and not found.again:
            trained = self._trained()
            for module in owners.values():  # Norm kernels want all of a layer's tensors in one dtype.
                widen_own(module, [tensor for tensor in own_tensors(module) if id(tensor) not in trained])
            for tensor in slow:
                set_dtype(tensor, torch.float32)
            run.guard_state.widened += [path for path in owners if path not in run.guard_state.widened]
            run.state.scan()
            if hook is not None:
                hook.needs_casts = True

    def _state(self, hook: Hook | None) -> dict[str, Tensor]:
        """The 16-bit tensors that the code can reach, apart from what optimizers update and keep."""
        state = self._run.state if hook is None else hook.state(self._run.state)
        trained = self._trained()
        tensors = ((node, node.value) for node in state.reachable() if isinstance(node.value, Tensor))
        return {
            node.path: value
            for node, value in tensors
            if value.dtype in HALF and is_dense(value) and value.is_leaf
            if id(value) not in trained and not node.pattern[0].startswith("optimizers[")
        }

    def _trained(self) -> set[int]:
        return {id(weight) for weight in weights_of(*self._optimizers) if weight.requires_grad}

    def _tolerating(self) -> Any:
        return self._run.warnings.tolerating("following 16-bit state", "an average that stalls may go unnoticed")


def _ids(module: Any) -> set[int]:
    return set(map(id, [*own_tensors(module), *vars(module).values()]))
