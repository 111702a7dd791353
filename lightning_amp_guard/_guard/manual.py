"""The updates that a step makes inside itself, as under Lightning's manual optimization.

Each `optimizer.step()` is checked, and so is a batch that has none. Clipping gets true gradients, and pending ones
follow a change of the loss scale. A bad batch among those accumulated by hand runs in the redo, and adds nothing. Once
there is a plan, backward passes and updates run outside autocast, which would undo a promotion.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._diagnosis.finding import Fault, repair_of
from lightning_amp_guard._distributed.ranks import SOLO
from lightning_amp_guard._distributed.rescue import is_final
from lightning_amp_guard._guard.direct_steps import DirectSteps
from lightning_amp_guard._guard.half_weights import HalfWeights
from lightning_amp_guard._guard.overflow_harm import OverflowHarm
from lightning_amp_guard._guard.stale import StaleUpdates
from lightning_amp_guard._guard.step import Arguments, Call, Replay, Step
from lightning_amp_guard._guard.training import Training
from lightning_amp_guard._hooks.hook import Hook
from lightning_amp_guard._hooks.leftovers import gradient_norms
from lightning_amp_guard._monitors.scale_log import Update
from lightning_amp_guard._replay.replayer import Replayer
from lightning_amp_guard._report.wording import Tally
from lightning_amp_guard._rollback.files import dropping_appends
from lightning_amp_guard._rollback.gradients import PendingGradients
from lightning_amp_guard._rollback.health import Health, Symptom
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._run.decision import APPLY, Apply, Skip, StepReport
from lightning_amp_guard._run.loss_scale import LossScale
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.scaler import Scaler
from lightning_amp_guard._utils.tensors import (
    GradientVersion,
    gradient_versions,
    hold,
    optimizers_in,
    weights_of,
)
from lightning_amp_guard._utils.torch_private import step_post_hooks
from lightning_amp_guard._utils.tree import tensors_in

LONGEST_WINDOW = 128
"""The most batches that are kept while no optimizer steps."""
_BY_HAND = (
    "training_step moves the weights with no call of self.optimizers().step(), so nothing checks the gradients before "
    "they are applied, and in fp16 they still carry the loss scale. Make the update in the optimizer's step()."
)


class _Part(NamedTuple):
    """One call of an optimizer's `step`."""

    optimizer: Optimizer
    update: Update
    health: Health
    scale: LossScale
    """The loss scale as the call found it."""
    moved: Sequence[Tensor] = ()
    """The weights that it has updated."""


class ManualTraining(Training):
    """Lets a failing step run to its end with its updates held back, since an exception would leave
    `toggle_optimizer` stuck. A redo suppresses the updates that were already applied.

    A window is a run of batches that ends with one in which an optimizer steps.
    """

    def __init__(self, run: Run, step: Step, scaler: Scaler, half_weights: HalfWeights) -> None:
        super().__init__(run, step, scaler, half_weights)
        self.own_code = Hook(run.model, "training_step")
        """The step's code after a backward pass has the gradients, as a hook does."""
        self.updating = False
        """Whether the hooks before an update are running, which see unscaled gradients."""
        self.clipping.add(self.own_code)
        self.direct_steps = DirectSteps(self, self.own_code, lambda: self.updating, self._hide_scale)
        self._pending = PendingGradients()
        self._parts: dict[int, _Part] = {}
        self._commits = self._backwards = 0
        self._most_backwards = 1
        self.diagnoser.review = self._find_stale
        self._stale_updates = StaleUpdates(run.state)
        self._hooked: set[int] = set()
        """The numbers of the batch's updates whose hooks have run."""
        self._unstepped: list[Optimizer] = []
        self._in_step = False
        """Whether the user's step is running. A hook outside it may step an optimizer too."""
        self._holding = False
        """Whether the rest of the batch's updates wait for its verdict."""
        self._starts_over = False
        """Whether the batch is to be redone as it is, but with true gradients for some code."""
        self._accumulated: set[GradientVersion] = set()
        """The gradients that the last batch has left, if its window is still open."""
        self._harm = OverflowHarm(self, self.own_code)
        self._before_bad_batch: Snapshot | None = None
        """In a redo that leaves out the batch at hand, the state before it."""

    @property
    def applied(self) -> int:
        return sum(part.update.applied for part in self._parts.values())

    def _tally(self) -> Tally:
        batches, skipped = len(self.outputs), len(self._parts) - self.applied
        left_out = {min(part, batches - 1) for part in self.left_out or ()}
        return Tally(skipped or batches, self.applied, len(left_out))

    def has_skipped(self, optimizer: Optimizer) -> bool:
        """Return whether the latest update of `optimizer` in the call that is running was not applied."""
        index = self._index(optimizer)
        own = [
            part for number, part in self._parts.items() if number < self._commits and part.update.optimizer == index
        ]
        return bool(own) and not own[-1].update.applied

    def call(self, calls: Sequence[Arguments], *, first: bool) -> list[Any]:
        # Ranks must open their windows together, even if one of them has failed to record its own.
        first |= len(self.outputs) >= LONGEST_WINDOW or self.ranks.knows_all(self.window is None)
        first |= bool(self.losses) and self._were_cleared()
        self._parts, self.readings, self._harm = {}, [], OverflowHarm(self, self.own_code)
        self.stale, self._given_up, self._hooked = frozenset(), frozenset(), set()
        self.direct_steps.drop_overflowed()
        return super().call(calls, first=first)

    def _were_cleared(self) -> bool:
        """Return whether the accumulated gradients have been cleared between two batches, as ahead of validation."""
        weights = weights_of(*self.step.optimizers())
        return gradient_versions(weights) != self._accumulated and not any(hold(gradient_norms(weights)))

    def _open(self, calls: Sequence[Arguments]) -> None:
        weights = weights_of(*self.step.optimizers())
        super()._open(calls)
        self._pending.save(weights, self.scaler.carried, learning=bool(self.window and self.window.full))
        if self.window is not None:
            self.window.also_tell = self._pending.before_write

    def _reset_gradients(self) -> None:
        self._pending.restore(self.run.model, self.scaler.carried)

    @contextlib.contextmanager
    def _replaying(self, window: Window, scale: float) -> Iterator[Replay]:
        with super()._replaying(window, scale) as replay, self._stale_updates.altering(replay):
            replay.scaled, replay.has_scaled = self.direct_steps.scaled, self.direct_steps.has_scaled
            yield replay

    def _find_stale(self, replayer: Replayer, fault: Fault) -> Fault:
        """Note which updates depend on weights as they were before another, if `fault` has a repair. Return it."""
        applied = {number: part.moved for number, part in self._parts.items() if part.update.applied}
        if applied and (repair := repair_of(fault)) is not None:
            self.stale |= self._stale_updates.find(replayer, repair, applied)
        return fault

    def _after_calls(self, report: StepReport) -> None:
        """Settle the batch and count its updates. Close the window, unless gradients are still accumulating."""
        verdict = self.settle(report)
        self._harm.conclude()
        if self._parts:
            self._after_updates(verdict)
        # A graph that is carried to a later batch's backward pass is part of the window.
        is_over = not (self.losses or any(self.graphs.in_modules())) or (report.kind == "state" and self._backwards > 0)
        if self._parts or self.ranks.knows_all(is_over):
            self.close()
        else:
            self.pause()
            self._accumulated = gradient_versions(weights_of(*self.step.optimizers()))

    def _after_updates(self, verdict: Apply | Skip) -> None:
        """Count the batch's updates, and take back what an earlier overflow has left if that does harm."""
        leftovers = self.overflows.leftovers
        skipped = len(self._parts) > self.applied
        self.after_hooks(verdict, skipped=skipped)
        if not skipped:
            self.clipping.after_update()
            suspect = leftovers.are_watched and leftovers.are_carried_on()
            if suspect and self.diagnoser.is_sound_without(self.window, leftovers, SOLO):
                leftovers.undo()
                leftovers.convict()
        for update in (part.update for part in self._parts.values()):
            if verdict.stalled and not update.applied:  # Its back-off has been taken back.
                update = update._replace(scale_before=self.scaler.value, scale_after=self.scaler.value)
            spared = update.applied and type(verdict) is Skip  # The fault was that of another update.
            self.updates.count(update, False if spared else verdict.stalled, self.fault)

    def _run_call(self, call: Call) -> Any:
        """Call the step. One that raises on gradients that have overflowed ends with its update skipped."""
        self._commits, self._backwards, self._unstepped = 0, 0, []
        self._in_step, self._holding, self._starts_over, self._harm.raised = True, False, False, None
        left_out, self._before_bad_batch = self.left_out or frozenset(), None
        if call.position in left_out and not left_out.issuperset(range(len(self.outputs))):
            self._before_bad_batch = self.run.state.snapshot(self.run.device)
        try:
            return self.step.call(call)
        except Exception as error:
            self.clipping.end()
            if self.ranks.knows_all(self._starts_over) and not is_final(error):
                return None  # It may have missed the update that was held back. If not, the redo raises too.
            if is_final(error) or (overflowed := self._harm.blame(error, self._unstepped)) is None:
                raise
            self.commit([overflowed], None)  # That skips the update which the step was about to make.
        finally:
            self.clipping.end()
            self._in_step = False

    def backward(self, loss: Tensor, run: Callable[[Tensor], Any]) -> Any:
        self._backwards += 1
        if self._backwards > self._most_backwards:  # Such a step may have begun to move weights, which an audit learns.
            self._most_backwards = self._backwards
            if self.auditor.audit is None:
                self.auditor.audit_soon()
        self.clipping.end()
        with self.direct_steps.around_backward(loss), contextlib.ExitStack() as stack:
            if self._before_bad_batch is not None and not self._commits:
                self._leave_out(stack, self._before_bad_batch)
            result = super().backward(loss, run)
        self._hand_over(list(self.step.optimizers()))
        return result

    def _leave_out(self, stack: contextlib.ExitStack, before: Snapshot) -> None:
        """Until `stack` closes, add nothing to the accumulated gradients. Then put the buffers back as `before`.

        The backward pass still has to run, since DDP may reduce the gradients of the whole window in it.
        """
        for weight in weights_of(*self.step.optimizers()):
            if weight.requires_grad:
                stack.enter_context(weight.register_hook(torch.zeros_like))
        for slot in self.run.state.inventory.slots:
            if not slot.attribute:
                stack.callback(before.restore_slot, slot)
        stack.callback(self.step.drop_bad_logs, before)

    def _on_gradients(self, optimizers: Sequence[Optimizer]) -> None:
        if self.own_code in self.clipping.given:
            self.clipping.end()
            self.clipping.begin(self.own_code, optimizers)

    def _hand_over(self, unstepped: list[Optimizer]) -> None:
        """The step's own code has the gradients of these optimizers from here on, until `Clipping.end`."""
        self._unstepped = unstepped
        if self._in_step and (self.clipping.checking or self.clipping.given):
            self.clipping.begin(self.own_code, unstepped)

    def _hide_scale(self) -> None:
        """Give the user's code true gradients for good, and redo what may have kept scaled ones. A collective."""
        self.clipping.end()
        self.scaler.hide(set(weights_of(*self.step.optimizers())))
        if self._in_step and not (self._holding or self.ranks.any(not self.can_redo)):
            self._holding = True
            self._starts_over = not self.auditor.is_suspicious()  # A suspect is diagnosed first, and then redone.

    @contextlib.contextmanager
    def unscaled(self, optimizer: Optimizer) -> Iterator[None]:
        """A context in which the optimizer's gradients are true ones."""
        scaler = self.scaler
        if not self.direct_steps.has_scaled:
            yield
            return
        with self.clipping.unwatched():
            found_inf = scaler.unscale(optimizer)
            yield
            if found_inf:
                scaler.rescale(weights_of(optimizer), found_inf)
        self.direct_steps.note_gradients(optimizer)

    def commit(self, optimizers: Sequence[Optimizer], update: Callable[[bool], Any] | None) -> bool:
        """As `Guard.commit`. An update that is not sound is held back, and the verdict comes when the call ends."""
        (optimizer,) = optimizers
        self.direct_steps.check_scaled(optimizer)
        self.clipping.end()
        with self.auditor.pause():
            applied = self._commit(optimizer, update)
        self._hand_over([other for other in self._unstepped if optimizer not in optimizers_in(other)])
        self.ranks.after_optimizer_step()
        return applied

    def _commit(self, optimizer: Optimizer, update: Callable[[bool], Any] | None) -> bool:
        """Make, hold back or skip one update, and return whether it was made. A redo makes none a second time."""
        updates, ranks = self.updates, self.ranks
        health = self.read(optimizer)
        number, self._commits = self._commits, self._commits + 1
        if self._in_step and number in self._parts and (self._parts[number].update.applied or ranks.repeating):
            if not ranks.repeating:  # What the hooks before it did has been rolled back.
                self._call_update(update, False, health, again=optimizer)
            return False
        if self._in_step and number in self._given_up:
            scale = updates.scale
            skipped = Update(self._index(optimizer), False, scale.value, scale.value)
            self._parts[number] = _Part(optimizer, skipped, health, scale)
            return False
        self._hold_if_needed(optimizer, health)
        applies, scale = health.gradients_finite and not self._holding, updates.scale
        if applies and self.window is not None:
            self.window.before_update(weights_of(optimizer))
        moved = [weight for weight in weights_of(optimizer) if weight.grad is not None] if applies else []
        again = optimizer if self._in_step and number in self._hooked else None
        if not self._starts_over:
            self._hooked.add(number)
            self._call_update(update, applies, health, again=again)
        own = set(map(id, weights_of(optimizer)))
        others = [weight for weight in weights_of(*self.step.optimizers()) if id(weight) not in own]
        if applies:
            updates.grow_scale(others)
        elif not self._holding and self.left_out is None:
            updates.set_scale(scale.after_overflow(), others)
        outcome = Update(self._index(optimizer), applies, scale.value, updates.scale.value)
        if self._in_step:
            self._parts[number] = _Part(optimizer, outcome, health, scale, moved)
        else:  # Stepped from a hook, where there is nothing to replay.
            self.readings = []
            if self.outputs:  # A redo must not add these batches again.
                self.close()
            self.after_hooks(APPLY, skipped=not applies)
            updates.count(outcome, None, self.fault)
        return applies

    def _call_update(
        self, update: Callable[[bool], Any] | None, applies: bool, health: Health, *, again: Optimizer | None
    ) -> None:
        """Have the front end update. If it calls the hooks before an optimizer's step `again`, they append nothing."""
        self.updating, self.overflows.skipped = True, not health.gradients_finite
        try:
            with contextlib.ExitStack() as stack:
                if again is not None and self.window is not None and step_post_hooks(again) is not None:
                    dropping = stack.enter_context(contextlib.ExitStack())
                    dropping.enter_context(dropping_appends(self.window.files))
                    stack.enter_context(again.register_step_pre_hook(lambda *_: dropping.close()))
                if update is not None:
                    update(applies)
        finally:
            self.updating = False

    def _hold_if_needed(self, optimizer: Optimizer, health: Health) -> None:
        """Set `_holding`, which puts off this update and the batch's later ones until the step has been diagnosed.

        The reasons are a fault other than gradients that overflow, an audit's suspect, and code that may clip scaled
        gradients. It may be a collective.
        """
        if not self._in_step:
            return
        if self.clipping.checking and health.symptom is None and not self._holding:
            self._holding = self._starts_over = self.clipping.wants_redo(optimizer, can_redo=self.can_redo)
        # Gradients alone may overflow in a healthy run, and there the other optimizers must step as in stock.
        if health.symptom is not None and self.left_out is None:
            self._holding |= self.ranks.any(health.symptom != "gradient" or self.ranks.raised is not None)
        elif not self._holding:
            self._holding = not self.step.unreplayable and self.auditor.is_suspicious()

    def _index(self, optimizer: Optimizer) -> int:
        optimizers = self.step.optimizers()
        return next((index for index, one in enumerate(optimizers) if optimizer in optimizers_in(one)), len(optimizers))

    def _check(self) -> StepReport:
        """Return what the updates of the batch have shown. Call it on all ranks."""
        window = self.window
        if self._starts_over:
            return StepReport(needs_redo=True)
        if not self._parts:
            report = self.read_without_update(self._backwards)
            if not self._updates_by_hand():
                return report
            self.run.warnings.warn("by hand", _BY_HAND)
            return report._replace(kind="state")
        earlier = len(self.outputs) - 1
        waiting = {number for number, part in self._parts.items() if not part.update.applied} - self._given_up
        failed = {earlier + number: self._parts[number] for number in sorted(waiting)}
        if window is not None and (window.full or failed):
            self._keep_applied(window)
        loss = sum(abs(part.health.loss or 0.0) for part in self._parts.values())
        if not failed and self.left_out is None:
            return self.judged(StepReport(loss=loss, kind="steps"))
        symptoms = [part.health.symptom for part in failed.values() if part.health.symptom]
        any_finite = self.signalling or any(part.health.gradients_finite for part in failed.values())
        can_redo = not self.ranks.any(not self.can_redo)
        symptom: Symptom = next((one for one in symptoms if one != "gradient"), "gradient")
        only_suspected = self.left_out is None and not symptoms
        report = StepReport(
            None if only_suspected else symptom,
            "steps",
            suspicious=only_suspected,
            loss=loss,
            parts=frozenset(failed).union(range(earlier)),
            gradients_finite=not failed or (any_finite and can_redo),
            spoiled=True,
            left_out=self.left_out,
            scale=next((part.scale for part in failed.values()), None),
        )
        return self.judged(report)

    def _updates_by_hand(self) -> bool:
        """Return whether the step has never called an optimizer's `step`, and yet moves all of its weights."""
        if self.updates.progress.counts or not self._backwards:
            return False
        trained = ([weight for weight in weights_of(one) if weight.requires_grad] for one in self.step.optimizers())
        written, is_full = self.run.state.written, len(self.outputs) >= LONGEST_WINDOW
        # Gradients that remain may be accumulating for an update, until the window is full.
        return any(some and all(id(w) in written and (is_full or w.grad is None) for w in some) for some in trained)

    def _keep_applied(self, window: Window) -> None:
        """Going back must leave the state of an optimizer that has stepped."""
        for part in self._parts.values():
            if part.update.applied:
                window.keep |= set(map(id, tensors_in(list(part.optimizer.state.values()))))

    def _wants_redo(self, verdict: Apply | Skip) -> bool:
        """Return whether a routine overflow has done harm. After a skip for the loss scale, it is a collective."""
        if type(verdict) is not Skip or verdict.handling is not None or len(self._parts) == self.applied:
            return False
        scale = max(part.scale.value for part in self._parts.values())
        unjudged = self.scaler.reaches_loss and any(part.health.loss is None for part in self._parts.values())
        return self._harm.wants_redo(scale, held=self._holding, unjudged=unjudged)
