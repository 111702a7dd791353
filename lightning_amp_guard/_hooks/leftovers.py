"""NaN and inf that the user's code has stored from gradients which overflowed.

A list of norms for a plot may keep them, and a running mean may not. Nothing tells the two apart until later code
meets such a value. So they stay, as in stock, and are taken back once an experiment shows that they do harm.

That is the next sound batch: a hook or the step raises, stores another such value, or leaves other gradients than it
does without it. What is stored in a tensor or an optimizer is taken back at once. A norm that is only logged is left
out of an epoch's mean.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._hooks.hook import Hook, HookCall, Result
from lightning_amp_guard._report.observations import overflow_reached
from lightning_amp_guard._rollback.changes import Change, poisoned
from lightning_amp_guard._rollback.effects import changes_since
from lightning_amp_guard._rollback.state import GRADIENTS
from lightning_amp_guard._rollback.targets import is_large
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.tensors import gradients_of, non_finite, read_all
from lightning_amp_guard._utils.torch_private import foreach_norm

_MOST_KEPT = 256


@dataclass
class _Call:
    """One call of a hook on gradients that had overflowed."""

    hook: Hook
    changes: list[Change]
    poisoned: list[Change]
    step: int
    routine: bool = True
    updates_since: int = 0


class Leftovers:
    """The `calls` that have stored such values, and the hooks that run while those stand."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self.calls: list[_Call] = []
        self.are_watched = False
        """Whether each hook gets a snapshot, so that harm can be seen and undone."""
        self._run, self._ranks = run, ranks
        self._harmful: set[Hook] = set()

    def admit(self, hook: Hook, changes: list[Change], poisoned: list[Change]) -> bool:
        """Note what a call has stored, and return whether it may stay for now.

        It may not if it is in a tensor or an optimizer, where the next update would meet it, or has done harm before.
        """
        if hook in self._harmful or any(c.in_place or c.path.startswith("optimizers[") for c in poisoned):
            return False
        # Weights may have been updated by the time that the call is undone, and their copies would take memory.
        small = [
            c for c in changes if not (isinstance(c.holder, Tensor) and (c.holder.requires_grad or is_large(c.holder)))
        ]
        self.calls = [*self.calls[-_MOST_KEPT:], _Call(hook, small, poisoned, self._run.now)]
        self.are_watched = True
        return True

    def run(self, call: HookCall, *, has_gradients: bool = True) -> Any:
        """Run a hook on sound gradients, and return its value. If leftovers make it go wrong, redo it without them."""
        if not self.calls:
            return call.proceed()
        first = Result.of(call.proceed, call.try_snapshot(gradients=has_gradients) if self.are_watched else None)
        if first.start is None:
            return self.retry(call, first)

        def norms_after(result: Result) -> list[list[float]] | None:
            """Return the norms of the gradients, or None if the call has gone wrong."""
            norms = read_all(gradient_norms(self._run.model.parameters(), 2)) if has_gradients else []
            is_sound = result.error is None and all(math.isfinite(norm) for (norm,) in norms)
            return norms if is_sound and result.start and not poisoned(changes_since(result.start)) else None

        def is_cured(second: Result) -> bool:
            without = norms_after(second)
            return without is not None and (without != norms or any(c.current is not c.old for c in standing))

        with call.tolerating():
            # An inf among the norms from which a hook takes its limit only switches the clipping off.
            in_a_history = any(not change.is_assignment for change in self._poisoned())
            may_be_silent = in_a_history and any(change.path == GRADIENTS for change in first.start.diff())
            # What the hook has assigned, and has not overwritten now, may be a running maximum.
            standing = [c for c in self._poisoned(call.hook) if c.is_assignment and c.current is c.new]
            if (norms := norms_after(first)) is None or may_be_silent or standing:
                first = self._redo(call, first, is_cured)
        return first.unwrap()

    def retry(self, call: HookCall, first: Result) -> Any:
        """Return the value of a hook's `first` call or, if that raises only beside leftovers, of one without them."""
        with call.tolerating():
            if call.raises_again(first):
                first = self._redo(call, first, Result.succeeded)
        return first.unwrap()

    def _redo(self, call: HookCall, first: Result, is_cured: Callable[[Result], bool]) -> Result:
        """Return the result of a call without the leftovers if that `is_cured`, and then they stay undone."""
        if second := call.trial(first, self.undo, passes=is_cured, keep=True):
            self.convict()
        return second or first

    def _poisoned(self, hook: Hook | None = None) -> list[Change]:
        """Return the changes that have stored NaN or inf, by one hook or by all."""
        return [change for call in self.calls if hook in (None, call.hook) for change in call.poisoned]

    def after_update(self, *, applied: bool, routine: bool) -> None:
        """Count an update that was `applied`. Unless a skip was for the loss scale, its calls are not `routine`."""
        for call in self.calls:
            call.updates_since += applied
            call.routine &= routine or call.step != self._run.now

    def before_batch(self) -> None:
        """Stop watching every hook once a whole batch with an update has had no trouble with the leftovers.

        They are still taken back if a hook raises on them, or carries one on, as one that acts only now and then may.
        """
        if self.calls[-1].updates_since:
            if not self.are_watched:
                self.convict_if_carried_on()
            self.are_watched = False
            if not any(map(_remains, self._poisoned())):
                self.calls = []

    def convict_if_carried_on(self) -> None:
        if self.are_carried_on():
            self.undo()
            self.convict()

    def are_carried_on(self) -> bool:
        """Return whether one has been overwritten since by another value that is not finite, as a running mean is."""
        latest = {change.path: change for change in self._poisoned() if change.is_assignment}
        return any(non_finite([change.current for change in latest.values() if change.current is not change.new]))

    def undo(self) -> None:
        """Take back all that those calls wrote, so that a sum and its count do not part."""
        for call in reversed(self.calls):
            for change in reversed(call.changes):
                change.undo()

    def convict(self) -> None:
        """Announce the calls, which have been undone. From now on those of the same hooks are undone at once."""
        calls, self.calls, self.are_watched = self.calls, [], False
        for call in {(call.hook, call.step): call for call in calls}.values():
            self._harmful.add(call.hook)
            if call.routine:  # A fault has an incident of its own.
                finding = overflow_reached(call.hook, [change.path for change in call.poisoned], None)
                self._run.resolve(finding, self._ranks, call.step)


def _remains(change: Change) -> bool:
    """Return whether the value that a change has stored may still be there."""
    return (
        change.current is change.new if change.is_assignment else len(change.holder) >= change.offset + len(change.new)
    )


def gradient_norms(weights: Iterable[Tensor], order: float = math.inf) -> list[Tensor]:
    """Return the norm of the gradient of each of the weights that has one."""
    gradients = gradients_of(weights)
    return list(foreach_norm(gradients, order)) if gradients else []
