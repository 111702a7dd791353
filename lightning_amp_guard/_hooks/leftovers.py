"""NaN and inf that the user's code has stored from gradients which overflowed.

A list of norms for a plot may keep them, and a running mean may not. Nothing tells the two apart until later code
meets such a value. So they stay, as in stock, and are taken back once an experiment shows that they do harm.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._hooks.hook import Hook
from lightning_amp_guard._report.hook_wording import overflow_reached
from lightning_amp_guard._rollback.changes import Change
from lightning_amp_guard._rollback.targets import is_large
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.tensors import non_finite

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

    def after_update(self, *, applied: bool, routine: bool) -> None:
        for call in self.calls:
            call.updates_since += applied
            call.routine &= routine or call.step != self._run.now

    def before_batch(self) -> None:
        """Stop watching every hook once a whole batch with an update has had no trouble with the leftovers.

        They are still taken back if a hook raises on them, or carries one on, as one that acts only now and then may.
        """
        if self.calls[-1].updates_since:
            if not self.are_watched and self.are_carried_on():
                self.undo()
                self.convict()
            self.are_watched = False
            if not any(_remains(change) for call in self.calls for change in call.poisoned):
                self.calls = []

    def are_carried_on(self) -> bool:
        """Return whether one has been overwritten since by another value that is not finite, as a running mean is."""
        latest = {change.path: change for call in self.calls for change in call.poisoned if change.is_assignment}
        return any(non_finite([change.current for change in latest.values() if change.current is not change.new]))

    def are_in_a_history(self) -> bool:
        return any(not change.is_assignment for call in self.calls for change in call.poisoned)

    def left_standing_by(self, hook: Hook) -> list[Change]:
        """Return what `hook` has assigned and, on sound gradients, not overwritten, as with a running maximum."""
        own = (change for call in self.calls if call.hook is hook for change in call.poisoned)
        return [change for change in own if change.is_assignment and change.current is change.new]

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
    return (
        change.current is change.new if change.is_assignment else len(change.holder) >= change.offset + len(change.new)
    )
