"""Keeping gradients that have overflowed from doing harm in the hooks that read them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.rescue import is_final
from lightning_amp_guard._hooks.hook import Hook, HookCall, Result, watching
from lightning_amp_guard._hooks.leftovers import Leftovers
from lightning_amp_guard._report import observations
from lightning_amp_guard._rollback.changes import Change, poisoned
from lightning_amp_guard._rollback.effects import changes_since
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.scaler import Scaler
from lightning_amp_guard._utils.tensors import found_inf_in, gradients_of, read

_SMALL_GRADIENT = 1e-4
"""Takes the place of NaN and inf in a trial. It is not 0, by which a hook might divide."""


class Overflows:
    """Hooks are called on a skipped update as they are in stock. A call that does harm is undone.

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
        """Whether that skip was only for the loss scale."""
        self._harm: dict[Hook, tuple[list[str], Exception | None]] = {}
        """The paths that each hook has poisoned since the last update, and what it has raised."""
        self._cut_short: list[HookCall] = []
        """The calls since the last update that raised or stored NaN. A later hook may need what they store if sound."""
        self._store_numbers: set[Hook] = set()
        """The hooks that have been seen to store more than a count."""
        self._holder: tuple[HookCall, contextlib.ExitStack] | None = None
        """The call of `around_update` that is running, and what ends with it."""
        self._since_overflow: Snapshot | None = None
        """The state in which that call first got gradients that had overflowed."""
        self._told: Collection[Hook] = ()
        """The hooks whose harm has been announced for the latest skip."""

    @property
    def is_busy(self) -> bool:
        """Whether `conclude` has anything to do after an update that was applied."""
        return bool(self._harm or self._cut_short or self._told or self.leftovers.calls)

    def before_verdict(self, call: HookCall) -> Any:
        """Run a hook that reads gradients which have not been checked yet.

        To check them costs a wait for the device, so that is done only for a hook that is seen to store numbers.
        """
        hook = call.hook
        if not (self.leftovers.are_watched or hook in self._store_numbers):
            return self._run_hook(call, watched=hook.is_watched and self._run.options.dtype == torch.float16)
        return self._run_hook(call) if gradients_overflowed(self._run) else self.leftovers.run(call)

    def before_update(self, call: HookCall) -> Any:
        """Run a hook that works on the gradients of an update."""
        return self._run_hook(call) if self.skipped else self.leftovers.run(call)

    def after_update(self, call: HookCall) -> Any:
        """Run a hook that may read the gradients which an update has left."""
        if not self.skipped:
            leftovers = self.leftovers
            return leftovers.run(call) if leftovers.are_watched else self._run_hook(call, watched=False)
        if not self._routine:  # The loss may be NaN as well, and such hooks are there to see it.
            return call.proceed()
        # Only if a routine overflow leaves the loss finite is a NaN in a hook known to be from gradients.
        result = self._run_hook(call, watched=not self._scaler.reaches_loss)
        self.conclude(skipped=True, routine=True)
        return result

    def around_update(self, call: HookCall) -> Any:
        """Run a hook that makes the update itself, and so may work on gradients between two backward passes."""
        try:
            with contextlib.ExitStack() as stack:
                self._holder = call, stack
                value = call.proceed()
        finally:
            self._holder = self._since_overflow = None
        if self.leftovers.are_watched and not self.skipped:  # Such a hook cannot be called again as a trial.
            self.leftovers.convict_if_carried_on()
        return value

    def after_own_pass(self) -> None:
        """The hook of `around_update` has asked for a backward pass, whose gradients it gets unchecked."""
        if self._holder is None or self._since_overflow is not None or not gradients_overflowed(self._run):
            return
        call, stack = self._holder
        if (before := call.try_snapshot()) is not None:
            self._since_overflow = before
            stack.callback(self._after_holder)
            stack.enter_context(watching(before))

    def after_skip(self) -> None:
        """Call when an update has been skipped, whose gradients the hook of `around_update` may go on to read."""
        if self._routine:
            self.after_own_pass()

    def before_pass(self) -> None:
        """Undo what the hook of `around_update` has made of an overflow, so that the step meets sound weights."""
        if self._holder is None or (before := self._since_overflow) is None:
            return
        hook, changes = self._holder[0].hook, changes_since(before)
        if (bad := poisoned(changes)) and not (self.skipped and self.leftovers.admit(hook, changes, bad)):
            before.restore()
            self._harm[hook] = _paths(bad), None

    def _after_holder(self) -> None:
        self.before_pass()
        self._harm = {hook: harm for hook, harm in self._harm.items() if hook not in self._told}
        self.conclude(skipped=True, routine=True)

    def _run_hook(self, call: HookCall, *, watched: bool = True) -> Any:
        """Run a hook on gradients that may have overflowed, and drop an exception that is due to that.

        If it is `watched`, NaN or inf that it stores is dealt with too.
        """
        value, error, start = first = Result.of(call.proceed, call.try_snapshot() if watched else None)
        if error is not None:
            if start is None and self.leftovers.calls and not self._overflowed():
                return self.leftovers.retry(call, first)
            if is_final(error) or not self._is_due_to_overflow(call, first):
                raise error
        undone = self._undo_harm(call, start) if start else []
        if undone or error:
            self._harm[call.hook] = _paths(undone), error
        if error or (start and self._overflowed() and (undone or self.leftovers.are_watched)):
            self._cut_short.append(call)
        return value

    def _undo_harm(self, call: HookCall, start: Snapshot) -> list[Change]:
        """Undo a call that has stored NaN or inf from an overflow, unless that may stay. Return those changes if so."""
        hook = call.hook
        with call.tolerating():
            changes = changes_since(start)
            # `start_over` takes back no more than an attribute of the owner.
            if any(change.holder is not vars(hook.owner) or type(change.new) is not int for change in changes):
                self._store_numbers.add(hook)
            bad = poisoned(changes)
            if bad and self._overflowed() and not self.leftovers.admit(hook, changes, bad):
                start.restore()
                return bad
            if self.skipped:
                self._drop_logs(start, hook.method)
        return []

    def spoiled_in(self, window: Window, code: Hook, *, is_redone: bool) -> list[str]:
        """Return where a step's own `code` has stored NaN or inf from an overflow, unless that may stay."""
        with self._run.warnings.tolerating("looking at what a step changed", "an overflow may have spoiled it"):
            # What hooks have stored, they have answered for themselves.
            of_hooks = {(id(change.holder), change.key) for call in self.leftovers.calls for change in call.changes}
            changes = [c for c in changes_since(window.start, window.keep) if (id(c.holder), c.key) not in of_hooks]
            if (bad := poisoned(changes)) and (is_redone or not self.leftovers.admit(code, changes, bad)):
                return [change.path for change in bad]
        return []

    def _is_due_to_overflow(self, call: HookCall, first: Result) -> bool:
        """Return whether the call raises again on gradients that have overflowed, and not on finite ones."""
        earlier = {other.hook: other for other in self._cut_short if other.hook is not call.hook}
        results: list[Result] = []

        def make_finite() -> None:
            for gradient in gradients_of(self._run.model.parameters()):
                gradient.nan_to_num_(_SMALL_GRADIENT, _SMALL_GRADIENT, -_SMALL_GRADIENT)
            results.extend(map(Result.of, earlier.values()))

        with call.tolerating():
            # A shard may be sound though another rank's is not.
            recurs = call.raises_again(first) if gradients_overflowed(self._run) else self.skipped
            if recurs and call.trial(first, self.leftovers.undo, make_finite):
                return all(map(Result.succeeded, results))
        return False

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
                self._run.resolve(observations.overflow_reached(hook, names, error), self._ranks)
            elif error is not None:
                raise error  # The user's check has met a real fault, as it would in fp32.


def _paths(changes: Iterable[Change]) -> list[str]:
    return list(dict.fromkeys(change.path for change in changes))


def gradients_overflowed(run: Run, weights: Iterable[Tensor] | None = None) -> bool:
    """Whether any gradient on this rank, of `weights` or else of the model, is not finite. Waits for the device."""
    return any(read(found_inf_in(gradients_of(run.model.parameters() if weights is None else weights)), run.device))
