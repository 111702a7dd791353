"""Keeping gradients that have overflowed from doing harm in the hooks that read them."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._distributed.rescue import is_final
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._hooks.hook import Hook, is_looked_at
from lightning_amp_guard._hooks.notices import Notices
from lightning_amp_guard._report import hook_wording
from lightning_amp_guard._rollback.census import Census, Journal
from lightning_amp_guard._rollback.damage import poisoned_since, statistics_kept
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._utils.modes import beneath
from lightning_amp_guard._utils.tensors import as_real, is_measurable, local, read

_CHECKS = (ArithmeticError, AssertionError, RuntimeError, ValueError)
_MISSING = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What code raises for an attribute that is absent or None, or for an empty history."""
_ABOUT_OVERFLOW = re.compile(r"\b(nan|inf)s?\b|finit|overflow|explod|gradient|histogram", re.IGNORECASE)


def may_be_check(error: Exception, *, strict: bool = False) -> bool:
    """Whether a check of the gradients may have raised `error`. If `strict`, its message has to say so."""
    says_so = bool(_ABOUT_OVERFLOW.search(str(error)))
    return not is_final(error) and (says_so or (isinstance(error, _CHECKS) and not strict))


class _Harm(NamedTuple):
    hook: Hook
    poisoned: list[str]
    error: Exception | None


class Overflows:
    """Hooks are called on a skipped update as they are in stock. What that call poisons is put back.

    `drop_logs(start, method)` takes a non-finite value out of the epoch's means that a hook has logged since `start`.
    `order` names the hooks that follow a backward pass within one batch.
    """

    def __init__(
        self, guard: Guard, notices: Notices, drop_logs: Callable[[Snapshot, str], None], order: Sequence[str]
    ) -> None:
        self.skipped = False
        """Whether an update has been skipped since the last backward pass began."""
        self.loss_is_spared = True
        """Whether a routine overflow leaves the loss finite, so that a NaN in a hook can only be from gradients."""
        self._guard = guard
        self._notices = notices
        self._drop_logs = drop_logs
        self._order = order
        self._routine = False
        self._has_undone = False
        """Whether a call has been undone since the last update. Later hooks may miss what it would have stored."""
        self._harm: list[_Harm] = []
        self._keep_statistics: set[Hook] = set()
        self._holder: tuple[Hook, contextlib.ExitStack] | None = None
        self._since_overflow: Census | None = None
        self._told: Collection[Hook] = ()

    def before_verdict(self, hook: Hook, call: Callable[[], Any]) -> Any:
        """Run a hook that reads gradients which have not been checked yet.

        To check them costs a wait for the device, so that is done only for a hook that is seen to keep a statistic.
        """
        if hook in self._keep_statistics:
            return self._run(hook, call, watch=gradients_overflowed(self._guard))
        looks = is_looked_at(hook.calls) and self._guard.options.dtype == torch.float16
        return self._run(hook, call, watch=looks, learn=looks)

    def before_update(self, hook: Hook, call: Callable[[], Any]) -> Any:
        """Run a hook that works on the gradients of an update."""
        return self._run(hook, call, watch=True) if self.skipped else call()

    def after_update(self, hook: Hook, call: Callable[[], Any]) -> Any:
        """Run a hook that may read the gradients which an update has left, and may raise for any other reason."""
        if not self.skipped:
            return self._run(hook, call, watch=False, strict=True)  # The update may be yet to come.
        if not self._routine:  # The loss may be NaN as well, and such hooks are there to see it.
            return call()
        result = self._run(hook, call, watch=self.loss_is_spared, strict=True)
        self.conclude(skipped=True, routine=self._routine)
        return result

    def around_update(self, hook: Hook, call: Callable[[], Any]) -> Any:
        """Run a hook that makes the update itself, and so may work on gradients between two backward passes."""
        try:
            with contextlib.ExitStack() as stack:
                self._holder = hook, stack
                return call()
        finally:
            self._holder = self._since_overflow = None

    def after_own_pass(self) -> None:
        """The hook of `around_update` has asked for a backward pass, whose gradients it gets unchecked."""
        if self._holder is None or self._since_overflow is not None or not gradients_overflowed(self._guard):
            return
        hook, stack = self._holder
        with self._guard.warnings.tolerating("looking at a hook", "an overflow may spoil what it keeps"):
            self._since_overflow = census = Census(hook.state(self._guard.state), self._guard.device)
            stack.callback(self._after_holder)
            stack.enter_context(beneath(Journal(census)))

    def before_pass(self) -> None:
        """Undo what the hook of `around_update` has made of an overflow, so that the step meets sound weights."""
        if self._holder is not None and (census := self._since_overflow) is not None:
            hook = self._holder[0]
            if poisoned := poisoned_since(census, self._guard.device, hook.owner):
                census.restore()
                self._harm.append(_Harm(hook, poisoned, None))

    def _after_holder(self) -> None:
        told = self._told
        self.before_pass()
        self._harm = [harm for harm in self._harm if harm.hook not in told]
        self.conclude(skipped=True, routine=True)

    def _run(
        self, hook: Hook, call: Callable[[], Any], *, watch: bool, learn: bool = False, strict: bool = False
    ) -> Any:
        guard, census, result, error = self._guard, None, None, None
        if watch:
            with guard.warnings.tolerating("looking at a hook", "an overflow may spoil what it keeps"):
                census = Census(hook.state(guard.state), guard.device)
        try:
            if census is None:
                return call()
            with beneath(Journal(census)):
                result = call()
        except Exception as caught:
            misses = self._has_undone and isinstance(caught, _MISSING) and not is_final(caught)
            if not (misses or may_be_check(caught, strict=strict)) or not self._overflowed():
                raise
            error = caught
        poisoned: list[str] = []
        with guard.warnings.tolerating("looking at a hook", "an overflow may spoil what it keeps"):
            if census is not None:
                if learn and statistics_kept(census, hook.owner):
                    self._keep_statistics.add(hook)
                later = self._order[self._order.index(hook.method) + 1 :] if hook.method in self._order else ()
                poisoned = poisoned_since(census, guard.device, hook.owner, watched=later)
                if poisoned and not self._overflowed():
                    poisoned = []  # Not for an overflow, then.
                if poisoned:
                    census.restore()
                    self._has_undone = True
                elif self.skipped:
                    self._drop_logs(census, hook.method)
        if poisoned or error:
            self._harm.append(_Harm(hook, poisoned, error))
        return result

    def _overflowed(self) -> bool:
        return self.skipped or gradients_overflowed(self._guard)  # A shard may be sound though another rank's is not.

    def conclude(self, *, skipped: bool, routine: bool) -> None:
        """Call when the fate of an update is known, and its hooks have run. `routine` is a skip for the loss scale."""
        harm, self._harm = {entry.hook: entry for entry in self._harm}, []
        self.skipped, self._routine, self._told = skipped, routine, harm if skipped else ()
        self._has_undone &= skipped
        for hook, poisoned, error in harm.values() if skipped else ():
            if error is not None and not routine:
                raise error  # The user's check has met a real fault, as it would in fp32.
            if routine:  # A fault has an incident of its own.
                self._notices.tell(hook, hook_wording.overflow_reached(poisoned, error))


def gradients_overflowed(guard: Guard, weights: Iterable[Tensor] | None = None) -> bool:
    """Whether any gradient on this rank, of `weights` or else of the model, is not finite. Waits for the device."""
    peaks = gradient_peaks(guard.model.parameters() if weights is None else weights)
    return not all(map(math.isfinite, read(peaks, guard.device)))


def gradient_peaks(weights: Iterable[Tensor]) -> list[Tensor]:
    """The largest magnitude in the gradient of each of the weights that `has_gradient`."""
    gradients = [as_real(local(weight.grad.detach())) for weight in filter(has_gradient, weights)]  # type: ignore[union-attr]
    return list(torch._foreach_norm(gradients, math.inf)) if gradients else []


def has_gradient(weight: Tensor) -> bool:
    return weight.grad is not None and is_measurable(as_real(local(weight.grad)))
