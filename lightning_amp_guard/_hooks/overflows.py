"""Keeping gradients that have overflowed from doing harm in the hooks that read them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.rescue import is_final
from lightning_amp_guard._hooks.hook import Hook, HookCall, Result, watching
from lightning_amp_guard._hooks.leftovers import Leftovers
from lightning_amp_guard._incident import AmpGuardError
from lightning_amp_guard._report import hook_wording
from lightning_amp_guard._rollback.changes import Change, poisoned
from lightning_amp_guard._rollback.effects import changes_since
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.state import GRADIENTS
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.scaler import Scaler
from lightning_amp_guard._utils.errors import Failure
from lightning_amp_guard._utils.tensors import found_inf_in, gradients_of, read, read_all
from lightning_amp_guard._utils.torch_private import foreach_norm

_Run = Callable[[], Any]
_SMALL_GRADIENT = 1e-4
"""Takes the place of NaN and inf in a trial. It is not 0, by which a hook might divide."""


class Overflows:
    """Hooks are called on a skipped update as they are in stock. What that call does harm with is put back.

    `drop_logs(start, method)` takes a non-finite value out of the epoch's means that a hook has logged since `start`.
    """

    def __init__(self, run: Run, ranks: Ranks, scaler: Scaler, drop_logs: Callable[[Snapshot, str], None]) -> None:
        self.skipped = False
        """Whether an update has been skipped since the last backward pass began."""
        self.leftovers = Leftovers(run, ranks)
        self._run = run
        self._ranks = ranks
        self._scaler = scaler
        self._drop_logs = drop_logs
        self._routine = False
        self._harm: dict[Hook, tuple[list[str], Exception | None]] = {}
        """The paths that each hook has poisoned since the last update, and what it has raised."""
        self._cut_short: list[HookCall] = []
        """The calls since the last update that raised or stored NaN. A later hook may need what they store if sound."""
        self._store_numbers: set[Hook] = set()
        self._holder: tuple[HookCall, contextlib.ExitStack] | None = None
        self._since_overflow: Snapshot | None = None
        self._told: Collection[Hook] = ()

    @property
    def is_busy(self) -> bool:
        """Whether `conclude` has anything to do after an update that was applied."""
        return bool(self._harm or self._cut_short or self._told or self.leftovers.calls)

    def before_verdict(self, call: HookCall, inner: _Run) -> Any:
        """Run a hook that reads gradients which have not been checked yet.

        To check them costs a wait for the device, so that is done only for a hook that is seen to store numbers.
        """
        hook = call.hook
        if self.leftovers.are_watched or hook in self._store_numbers:
            return self._on_overflow(call, inner) if gradients_overflowed(self._run) else self._on_sound(call, inner)
        if hook.is_watched and self._run.options.dtype == torch.float16:
            return self._on_overflow(call, inner)
        return self._unwatched(call, inner)

    def before_update(self, call: HookCall, inner: _Run) -> Any:
        """Run a hook that works on the gradients of an update."""
        return self._on_overflow(call, inner) if self.skipped else self._on_sound(call, inner)

    def after_update(self, call: HookCall, inner: _Run) -> Any:
        """Run a hook that may read the gradients which an update has left."""
        if not self.skipped:
            return self._on_sound(call, inner) if self.leftovers.are_watched else self._unwatched(call, inner)
        if not self._routine:  # The loss may be NaN as well, and such hooks are there to see it.
            return inner()
        # Only if a routine overflow leaves the loss finite is a NaN in a hook known to be from gradients.
        result = self._unwatched(call, inner) if self._scaler.reaches_loss else self._on_overflow(call, inner)
        self.conclude(skipped=True, routine=True)
        return result

    def elsewhere(self, call: HookCall, inner: _Run) -> Any:
        """Run a hook that has no use for gradients, and may read what others have stored."""
        return self._on_sound(call, inner, has_gradients=False)

    def around_update(self, call: HookCall, inner: _Run) -> Any:
        """Run a hook that makes the update itself, and so may work on gradients between two backward passes."""
        try:
            with contextlib.ExitStack() as stack:
                self._holder = call, stack
                return inner()
        finally:
            self._holder = self._since_overflow = None

    def after_own_pass(self) -> None:
        """The hook of `around_update` has asked for a backward pass, whose gradients it gets unchecked."""
        if self._holder is None or self._since_overflow is not None or not gradients_overflowed(self._run):
            return
        call, stack = self._holder
        if (before := self._snapshot(call)) is not None:
            self._since_overflow = before
            stack.callback(self._after_holder)
            stack.enter_context(watching(before))

    def before_pass(self) -> None:
        """Undo what the hook of `around_update` has made of an overflow, so that the step meets sound weights."""
        before = self._since_overflow
        if self._holder is not None and before is not None and (bad := poisoned(changes_since(before))):
            before.restore()
            self._harm[self._holder[0].hook] = _paths(bad), None

    def _after_holder(self) -> None:
        self.before_pass()
        self._harm = {hook: harm for hook, harm in self._harm.items() if hook not in self._told}
        self.conclude(skipped=True, routine=True)

    def _unwatched(self, call: HookCall, inner: _Run) -> Any:
        result = Result.of(inner)
        if result.error is not None and self.leftovers.calls and not self._overflowed():
            return self._without_leftovers(call, result)
        if result.error is None or not self._is_due_to_overflow(call, result.error, call.start_over):
            return result.unwrap()
        self._harm[call.hook] = [], result.error
        self._cut_short.append(call)
        return None

    def _on_overflow(self, call: HookCall, inner: _Run) -> Any:
        """Run a hook on gradients that may have overflowed."""
        hook = call.hook
        if (before := self._snapshot(call)) is None:
            return self._unwatched(call, inner)
        with watching(before):
            value, error = Result.of(inner)
        if error is not None and not self._is_due_to_overflow(call, error, before.restore):
            raise error
        undone: list[Change] = []
        with self._tolerating():
            changes = changes_since(before)
            # `start_over` takes back no more than an attribute of the owner.
            if any(change.holder is not vars(hook.owner) or type(change.new) is not int for change in changes):
                self._store_numbers.add(hook)
            bad = poisoned(changes)
            if bad and self._overflowed() and not self.leftovers.admit(hook, changes, bad):
                undone = bad
                before.restore()
            elif self.skipped:
                self._drop_logs(before, hook.method)
        if undone or error:
            self._harm[hook] = _paths(undone), error
        if error or (self._overflowed() and (undone or self.leftovers.are_watched)):
            self._cut_short.append(call)
        return value

    def _is_due_to_overflow(self, call: HookCall, error: Exception, go_back: Callable[[], None]) -> bool:
        """Return whether the call raises `error` again on these gradients, and nothing on finite ones."""
        if is_final(error) or not self._overflowed():
            return False
        with self._tolerating():
            if gradients_overflowed(self._run):  # A shard may be sound though another rank's is not.
                with call.trial(go_back):
                    again = Result.of(call).error
                if again is None or not Failure.of(error).recurs_as(Failure.of(again)):
                    return False
            with call.trial(go_back, self.leftovers.undo):
                for gradient in gradients_of(self._run.model.parameters()):
                    gradient.nan_to_num_(_SMALL_GRADIENT, _SMALL_GRADIENT, -_SMALL_GRADIENT)
                earlier = {other.hook: other for other in self._cut_short if other.hook is not call.hook}
                return all(Result.of(one).error is None for one in (*earlier.values(), call))
        return False

    def _on_sound(self, call: HookCall, inner: _Run, *, has_gradients: bool = True) -> Any:
        """Run a hook on sound gradients. If it goes wrong beside leftovers, run it again without them."""
        run, leftovers = self._run, self.leftovers
        if not leftovers.are_watched or (before := self._snapshot(call, gradients=has_gradients)) is None:
            return self._without_leftovers(call, Result.of(inner)) if leftovers.calls else inner()

        def outcome(result: Result, start: Snapshot) -> list[list[float]] | None:
            """Return the norms of the gradients, or None if the call that began at `start` has gone wrong."""
            norms = read_all(gradient_norms(run.model.parameters(), 2)) if has_gradients else []
            is_sound = result.error is None and all(math.isfinite(norm) for (norm,) in norms)
            return norms if is_sound and not poisoned(changes_since(start)) else None

        with watching(before):
            first = Result.of(inner)
        with self._tolerating():
            # An inf among the norms from which a hook takes its limit only switches the clipping off.
            may_be_silent = leftovers.are_in_a_history() and any(change.path == GRADIENTS for change in before.diff())
            with_them, standing = outcome(first, before), leftovers.left_standing_by(call.hook)
            if (with_them is None or may_be_silent or standing) and not (first.error and is_final(first.error)):
                with call.trial(before.restore, leftovers.undo) as keep:
                    start = call.snapshot()
                    with watching(start):
                        second = Result.of(call)
                    without = outcome(second, start)
                    overwrites = any(change.current is not change.old for change in standing)
                    if is_cured := without is not None and (without != with_them or overwrites):
                        keep()
                if is_cured:
                    first = second
                    leftovers.convict()
        return first.unwrap()

    def _without_leftovers(self, call: HookCall, first: Result) -> Any:
        """If a hook has raised, and does so only beside leftovers, return what it gives without them."""
        if first.error is not None and not is_final(first.error):
            with self._tolerating():
                with call.trial(call.start_over):
                    again = Result.of(call).error
                with call.trial(call.start_over, self.leftovers.undo) as keep:
                    if is_cured := again is not None and (second := Result.of(call)).error is None:
                        keep()
                if is_cured:
                    self.leftovers.convict()
                    return second.value
        return first.unwrap()

    def _snapshot(self, call: HookCall, *, gradients: bool = False) -> Snapshot | None:
        with self._tolerating():
            return call.snapshot(gradients=gradients)
        return None

    def _tolerating(self) -> contextlib.AbstractContextManager[None]:
        return self._run.warnings.tolerating(
            "looking at a hook", "an overflow may spoil what it keeps", (AmpGuardError, Warning)
        )

    def _overflowed(self) -> bool:
        return self.skipped or gradients_overflowed(self._run)

    def conclude(self, *, skipped: bool, routine: bool) -> None:
        """Call when an update has been made or skipped, after its hooks. `routine` is a skip for the loss scale."""
        harm, self._harm = self._harm, {}
        self.skipped, self._routine, self._told = skipped, routine, harm if skipped else ()
        self.leftovers.after_update(applied=not skipped, routine=routine)
        if not skipped:
            self._cut_short = []
            return
        for hook, (names, error) in harm.items():
            if routine:  # A fault has an incident of its own.
                self._run.resolve(hook_wording.overflow_reached(hook, names, error), self._ranks)
            elif error is not None:
                raise error  # The user's check has met a real fault, as it would in fp32.


def _paths(changes: Iterable[Change]) -> list[str]:
    return list(dict.fromkeys(change.path for change in changes))


def gradients_overflowed(run: Run, weights: Iterable[Tensor] | None = None) -> bool:
    """Whether any gradient on this rank, of `weights` or else of the model, is not finite. Waits for the device."""
    return any(read(found_inf_in(gradients_of(run.model.parameters() if weights is None else weights)), run.device))


def gradient_norms(weights: Iterable[Tensor], order: float = math.inf) -> list[Tensor]:
    """Return the norm of the gradient of each of the weights that `has_gradient`."""
    gradients = gradients_of(weights)
    return list(foreach_norm(gradients, order)) if gradients else []


def has_gradient(weight: Tensor) -> bool:
    return bool(gradients_of([weight]))
