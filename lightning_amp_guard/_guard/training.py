"""The windows of a training step: recording them, the one read of their health, and their update."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._diagnosis.finding import Fault, Finding, PrecisionFault, ScaleTooHigh
from lightning_amp_guard._distributed.rescue import Rerun
from lightning_amp_guard._guard.auditor import Auditor
from lightning_amp_guard._guard.half_weights import HalfWeights
from lightning_amp_guard._guard.runner import Runner
from lightning_amp_guard._guard.step import Arguments, Call, Replay, Step
from lightning_amp_guard._guard.updates import Updates
from lightning_amp_guard._hooks.clipping import Clipping
from lightning_amp_guard._hooks.overflows import Overflows
from lightning_amp_guard._monitors.scale_log import Update
from lightning_amp_guard._report import observations
from lightning_amp_guard._rollback.changes import Change
from lightning_amp_guard._rollback.graphs import EarlierGraphs
from lightning_amp_guard._rollback.health import Health, HealthCheck
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._run.decision import APPLY, CLEAN, Apply, Redo, Skip, StepReport
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.scaler import Scaler
from lightning_amp_guard._utils.tensors import as_scalar, clear_gradients, weights_of


class Training(Runner):
    """Records a window of batches, and reads its health where GradScaler would: just before an optimizer steps."""

    def __init__(self, run: Run, step: Step, scaler: Scaler, half_weights: HalfWeights) -> None:
        super().__init__(run, step)
        self.ranks, self.scaler, self.half_weights = step.ranks, scaler, half_weights
        scaler.widen = half_weights.widen_narrowed
        self.updates = Updates(run, step, scaler)
        self.auditor = Auditor(self, self.updates, scaler)
        self.clipping = Clipping(run, step.ranks, scaler, step.optimizers)
        self.overflows = Overflows(run, step.ranks, scaler, step.drop_bad_logs)
        self.graphs = EarlierGraphs(run.state)
        self.outputs: list[Any] = []
        """One for each call of the window. It is empty between two windows."""
        self.losses: list[Tensor] = []
        self.stale = frozenset[int]()
        """The numbers of the updates that a redo would get wrong on this rank, as what they read has changed."""
        self._given_up = frozenset[int]()
        """Those that the redo after a repair leaves out on all ranks."""
        self._health = HealthCheck(run.state, run.device)
        self._signal = step.ranks.failure_signal(self._health)
        self._committing: Sequence[Optimizer] = ()
        self._repaired = False
        self._back_offs = 0

    @property
    def signalling(self) -> bool:
        """Whether a rank's failure is being passed to the others through the gradients."""
        return self._signal is not None and self.left_out is None

    def call(self, calls: Sequence[Arguments], *, first: bool) -> list[Any]:
        """As `Guard.train`."""
        calls, outputs = self.begin(calls, first=first), self.outputs
        self._after_calls(self.attempt(self._run_calls, calls, len(outputs) - len(calls)))
        return outputs

    def begin(self, calls: Sequence[Arguments], *, first: bool) -> Sequence[Arguments]:
        """Record calls that are about to be made, and return the arguments to make them with."""
        if self.overflows.leftovers.calls:
            self.overflows.leftovers.before_batch()
        if first or not self.outputs:
            self._open(calls)
        else:
            self.window = self.window and self.record(calls, self.window)
        window, start = self.window, len(self.outputs)
        self.outputs += [None] * len(calls)
        if window is not None and not self.step.unreplayable:
            calls = []
            for batch in window.batches[start:]:
                calls.append(batch.arguments)
                self.graphs.find(batch, in_modules=not start)
                self.auditor.before_batch(batch.tensors)
        self._repaired, self._back_offs = False, 0
        return calls

    def _open(self, calls: Sequence[Arguments]) -> None:
        """Start a window with these calls. Call it on all ranks."""
        auditor, half_weights = self.auditor, self.half_weights
        self.diagnoser.number += 1
        self.release_window()
        self.outputs, self.losses, self.readings, self.left_out = [], [], [], None
        self.stale = self._given_up = frozenset()
        if half_weights.pending:
            half_weights.check()
        auditor.before_window(calls[0])
        if not self.step.opens_alone:
            self.prepare()
        if auditor.due:
            self.run.state.scan()
            self.graphs.rescan()
        if self._signal is not None:
            self._signal.start()
        if self.others.are_known:
            self.others.save()
        self.window = self.record(calls, full=auditor.learns)
        if auditor.learns and auditor.audit and self.window:
            auditor.audit.follow(half_weights.stalls.follower_for(self.window.start))

    def prepare(self) -> None:
        """Start the checks and widen the weights that are due between two windows. It may be a collective."""
        auditor = self.auditor
        if self.clipping.checking or auditor.due:
            self.clipping.before_window(due=auditor.due, clipping_code=auditor.clipping_code)
        if self.half_weights.pending or auditor.learns:
            self.half_weights.before_window(self.step, audited=auditor.learns)

    def keep_calls(self, count: int) -> None:
        """Forget all but the window's first `count` calls, since the others have turned out to be no part of it."""
        del self.outputs[count:]
        if self.window is not None:
            self.window.keep_calls(count)

    def pause(self) -> None:
        """Note that a call has ended, and that another will join its window after other code has run."""
        try:
            if self.window is not None:
                self.window.pause()
        except MemoryError as error:
            self.run.warnings.warn("host", f"{error}. Training goes on, but such an update cannot be repaired.")
            self.release_window()

    def close(self) -> None:
        """End the window."""
        if self.auditor.audit is not None:
            self.half_weights.stalls.after_window(sound=True)
        self.auditor.after_window()
        self.release_window()
        if self._signal is not None:
            self._signal.stop()
        self.outputs, self.left_out, self._committing, self.graphs.nodes = [], None, (), {}

    def _run_calls(self, calls: Iterable[Arguments], start: int, is_redo: bool = False) -> StepReport:
        """Make the window's calls from position `start` on, for real. Return what is known of the window by then."""
        without = () if self.step.manual else self.left_out or ()  # Any call of a manual step may step or zero.
        last = len(self.outputs) - 1
        while last in without:
            last -= 1
        for position, arguments in enumerate(calls, start):
            self.outputs[position] = None
            if position not in without:
                call = Call(arguments, position, position == last, is_redo)
                with self.step.around(call):
                    self.outputs[position] = self.ranks.run_training(self._run_watched, call, self._rerun)
        return self._check()

    def watching(self, *, goes_on: bool = False) -> contextlib.AbstractContextManager[Any]:
        """Return the context for the user's code in a real call: the check for clipping, and `Audit.watching`."""
        if (audit := self.auditor.audit) is None:
            return self.clipping.watching()
        stack = contextlib.ExitStack()
        stack.enter_context(self.clipping.watching())
        stack.enter_context(audit.watching(self.window, goes_on=goes_on))
        return stack

    def _run_watched(self, call: Call) -> Any:
        """Call the step, under the audit and the check for clipping if either is on. Return its output."""
        if self.auditor.audit is None and not (self.clipping.checking or self.clipping.given):
            return self._run_call(call)
        with self.watching():
            return self._run_call(call)

    def _run_call(self, call: Call) -> Any:
        return self.step.call(call)

    def _rerun(self, call: Call) -> Rerun | None:
        """Return how to see a call through that has raised on this rank."""
        if self.window is None or self.step.unreplayable:
            return None
        stand_in = self.step.stand_in and functools.partial(self.step.stand_in, call)
        again = lambda arguments: self._run_call(call._replace(arguments=arguments))  # noqa: E731
        return Rerun(self.window, call.position, self.run.attachment, again, stand_in)

    def _check(self) -> StepReport:
        """Return what is known of the window once its calls so far are over. Call it on all ranks."""
        return self._report_on(self._read_window(self._committing)) if self._committing else CLEAN

    def _after_calls(self, report: StepReport) -> None:
        if report is not CLEAN:
            self.settle(report)

    def backward(self, loss: Tensor, run: Callable[..., Any]) -> Any:
        """As `Guard.backward`."""
        audit, self.overflows.skipped = self.auditor.audit, False
        self.losses.append(as_scalar(loss))
        if audit is not None:
            self.scaler.reaches_loss |= audit.descends_from_scale(loss)
            self.others.find(loss)
        if self.graphs.nodes and self.window is not None:
            self.window.retains_graph |= self.graphs.reach(loss)
        if self._signal is not None and (self.left_out is None or self.ranks.raised is not None):
            with self.auditor.pause():
                # A rank that audits alone has only the gradients by which to call the others.
                alarmed = audit is not None and not audit.everywhere and self.auditor.is_suspicious()
                loss = self._signal.spread(loss, raised=alarmed or self.ranks.raised is not None)
        is_scaled = self.run.options.dtype is torch.float16
        if is_scaled and audit is None and self.step.takes_gradient:
            loss = loss.float()  # To start from the scale gives the same gradients, and spares two kernels.
            run = functools.partial(run, gradient=torch.full_like(loss, self.scaler.value))
        elif is_scaled:
            loss = self.scaler.scale(loss)
        elif audit is not None:  # The scale is 1, but shadows know gradients by their descent from it.
            loss = loss * self.scaler.tensor.to(loss.dtype)
        return self.ranks.backward(run, loss)

    def commit(self, optimizers: Sequence[Optimizer], update: Callable[[bool], Any] | None) -> bool:
        """As `Guard.commit`."""
        health, scale = self._read_window(optimizers), self.scaler.value
        verdict = self._settle_window(health)
        applies = type(verdict) is Apply and not self._given_up
        self.overflows.skipped = not applies
        if update is not None:
            update(applies)
        self.after_hooks(verdict, skipped=not applies)
        if applies:
            self.updates.grow_scale()
        self.updates.count(Update(0, applies, scale, self.scaler.value), verdict.stalled, self.fault)
        return applies

    def check_again(self, optimizer: Optimizer) -> bool:
        """As `commit`, for a closure that `optimizer` calls again within one update. A collective."""
        return type(self._settle_window(self._read_window([optimizer]))) is Apply

    def _settle_window(self, health: Health) -> Apply | Skip:
        """Return whether to apply the gradients that have just been read, and close the window. As `settle`."""
        if health.symptom is None and self.left_out is None and not (self.auditor.audit or self.clipping.checking):
            verdict: Apply | Skip = APPLY  # A plain step ends here.
            self.learn()
            self.updates.progress.trend.note(health.loss)
        else:
            verdict = self.settle(self._report_on(health))
        self.close()
        return verdict

    def after_hooks(self, verdict: Apply | Skip, *, skipped: bool) -> None:
        """Call on all ranks, when an update has been made or `skipped` and the hooks before it have run."""
        if skipped or self.overflows.is_busy:
            self.overflows.conclude(skipped=skipped, routine=verdict.handling is None)
        if skipped or self.auditor.due:
            self.run.share(self.ranks)

    def read(self, *optimizers: Optimizer) -> Health:
        """Unscale the gradients and make the step's one transfer to the host. Call it on all ranks."""
        scaler, found_inf = self.scaler, []
        if self._signal is not None:
            self._signal.stop()
        for optimizer in optimizers:
            if self.half_weights.pending or not self.half_weights.steps.is_known(optimizer):
                self.half_weights.before_update(optimizer)
            found_inf += scaler.unscale(optimizer)
        losses, self.losses = self.losses, []
        health = self._health.read(
            self.window.start if self.window is not None else None, losses, found_inf, scaler.tensor
        )
        if health.gradients_finite:
            scaler.note_clear(found_inf)
        if health.scale != scaler.value and not scaler.is_hidden:  # The user has set it.
            scaler.value = health.scale
            self.updates.set_value(health.scale)
        if scaler.reaches_loss and health.symptom == "loss" and not (health.gradients_finite or health.poisoned):
            health = health._replace(loss=None)  # A scale that is too high reaches the loss of such a step too.
        if self._signal is not None:
            own, health = health, self.ranks.align(health, weights_of(*optimizers), signalling=self.signalling)
            if own.symptom and not health.symptom:
                self._restore(own)
        self.readings.append(health)
        return health

    def _read_window(self, optimizers: Sequence[Optimizer]) -> Health:
        """As `read`, for the update that ends the window."""
        self._committing, self.readings = optimizers, []
        return self.read(*optimizers)

    def _report_on(self, health: Health) -> StepReport:
        """Return the report on a window with this health. Call it on all ranks: with a symptom it is a collective."""
        if health.symptom is None and self.left_out is None:
            return self.judged(StepReport(loss=health.loss))
        report = StepReport(
            health.symptom,
            loss=health.loss,
            parts=frozenset(range(min(self.ranks.gather(len(self.outputs) or 1)))),  # Those that every rank has.
            gradients_finite=health.gradients_finite,
            spoiled=self.signalling,
            left_out=self.left_out,
        )
        return self.judged(report)

    def read_without_update(self, backwards: int = 0) -> StepReport:
        """Check a batch that makes no update, after that many backward passes. Several ranks could not agree on it."""
        start = self.window.start if self.window else None
        if not self.ranks.knows_all(start is not None):
            return CLEAN
        health = self._health.read(start, self.losses[len(self.losses) - backwards :], [], self.scaler.tensor)
        self.readings = [health]
        return self.judged(StepReport(health.symptom, "gradients" if backwards else "state"))

    def judged(self, report: StepReport) -> StepReport:
        """Add what audits know to a report that has just been read. Call it on all ranks."""
        if self.left_out is not None:
            return report
        self.learn()
        return self.auditor.judge(report)

    def _diagnose(self, report: StepReport, *, repair: bool) -> tuple[StepReport, Finding]:
        # A step that has backed off by itself is diagnosed at the scale that it met, and may have to go back to it.
        updates, scale = self.updates, self.updates.scale
        updates.progress.scale = report.scale or scale
        report, finding = super()._diagnose(report, repair=repair)
        if isinstance(finding, ScaleTooHigh):
            updates.set_scale(scale._replace(helps_down_to=finding.helps_down_to))
        elif report.scale is not None:
            updates.set_scale(report.scale, weights_of(*self.step.optimizers()))
        if isinstance(finding, Fault) and finding.cause in ("model", "unknown") and self._is_due_to_leftovers():
            return report._replace(needs_redo=True), finding
        if isinstance(finding, Fault) and finding.cause in ("model", "unknown") and not self.step.may_diverge():
            self.half_weights.steps.check_weights(self.ranks)
        repaired = self._repaired and not self.peers.any(not self.can_redo)
        return report._replace(repaired=repaired and updates.scale.value > updates.scale.minimum), finding

    def _is_due_to_leftovers(self) -> bool:
        """Return whether the step fails only on what an earlier overflow has left, which a redo will be without."""
        leftovers, peers = self.overflows.leftovers, self.peers
        if not peers.any(bool(leftovers.calls)) or peers.any(
            not self.diagnoser.is_sound_without(self.window, leftovers)
        ):
            return False
        assert self.window is not None
        self.window.after_rewind = copy.copy(leftovers).undo
        leftovers.convict()
        return True

    def _updates_given_up(self) -> int:
        self._given_up = self.stale.union(*self.peers.gather(self.stale))
        return len(self._given_up)

    def adopt(self, fault: PrecisionFault, batch: Any, done: str, skipped: int = 0) -> None:
        assert fault.repair is not None
        self.run.guard_state.half_flop_share = fault.repair.half_flop_share
        self.run.guard_state.casts = fault.repair.casts or self.run.guard_state.casts
        done = "checked that in a replay" if skipped and not self.step.manual else done
        super().adopt(fault, batch, self.updates.scale_for(fault.repair) + done, skipped)
        self.updates.set_scale(self.updates.scale)  # A switch to bf16 has dropped it.

    def _conclude(self, report: StepReport, finding: Finding | None, verdict: Apply | Skip) -> bool:
        """Carry out a verdict, and back off if it says so. Return whether to redo all the same. A collective."""
        backs_off = type(verdict) is Skip and verdict.back_off
        if backs_off:
            self.updates.set_scale(self.updates.scale.after_overflow())
        if verdict.handling is not None:
            super()._conclude(report, finding, verdict)
        else:
            self.updates.progress.trend.note(report.loss)
        if backs_off and verdict.handling is None:
            self._undo_overflow()
        return self._wants_redo(verdict)

    def _wants_redo(self, verdict: Apply | Skip) -> bool:
        """Return whether code is suspected of clipping scaled gradients, which a redo on true ones will show."""
        if not (self.clipping.checking and self._committing and type(verdict) is Apply):
            return False
        if self.clipping.wants_redo(*self._committing, can_redo=self.can_redo):
            return True
        self.clipping.after_update()
        return False

    def _undo_overflow(self) -> None:
        """Put back what hooks on tensors have made of a routine overflow. A collective."""
        if names := list(dict.fromkeys(name for of_rank in self.peers.gather(self.poisoned) for name in of_rank)):
            self.undo(only_damage=True)
            self.run.resolve(observations.overflow_reached(None, names, None))

    def _redo(self, window: Window, decision: Redo) -> StepReport:
        self._repaired |= decision.repair is not None
        if decision.back_off:
            self._back_offs += 1
            self.updates.set_scale(self.updates.scale.for_redo(self._back_offs))
        self.losses, self.readings, self.left_out = [], [], decision.without
        self.auditor.end_audit(repaired=decision.repair is not None)
        self.half_weights.before_redo(self.ranks)
        with contextlib.nullcontext() if decision.without is None else window.keeping_progress(self._must_advance):
            self._reset_gradients()
            calls = window.rewind()
            self.others.restore()
            return self._run_calls(calls, 0, is_redo=True)

    def _must_advance(self, counters: Sequence[Change]) -> bool:
        """Return whether these counters lead past the fault: at once, or if it recurs, before patience runs out."""
        recurs = any(count.stalled for count in self.updates.progress.counts)
        return self.diagnoser.passes_after(self.window, counters, self.run.options.patience if recurs else 1)

    def _reset_gradients(self) -> None:
        """Leave the weights with the gradients that the window began with."""
        clear_gradients(weights_of(*self.step.optimizers()))

    def undo(self, *, only_damage: bool) -> None:
        self.half_weights.stalls.after_window(sound=False)
        if only_damage or self.applied:
            for health in self.readings:
                self._restore(health)
        elif self.window is not None:
            with self.step.undoing(), self.window.keeping_progress(self._must_advance):
                list(self.window.rewind())
                self.others.restore()

    def _restore(self, health: Health) -> None:
        """Put back what had turned non-finite."""
        if self.window is not None:
            for slot in health.poisoned:
                self.window.start.restore_slot(slot)
            self.step.drop_bad_logs(self.window.start)

    @contextlib.contextmanager
    def _replaying(self, window: Window, scale: float) -> Iterator[Replay]:
        if self._signal is not None:
            self._signal.stop()
        before = self.scaler.value
        self.scaler.set(scale)  # For code that asks.
        try:
            with self.clipping.watching(), super()._replaying(window, scale) as replay:
                yield replay
        finally:
            self.scaler.set(before)
