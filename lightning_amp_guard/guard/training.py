"""What guarding a training step takes under both automatic and manual optimization."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard.base.memory import is_out_of_memory
from lightning_amp_guard.base.tensors import as_scalar
from lightning_amp_guard.diagnosis.finding import Finding
from lightning_amp_guard.distributed.signal import FailureSignal
from lightning_amp_guard.distributed.verdict import shared_verdict
from lightning_amp_guard.guard.audits import Auditor
from lightning_amp_guard.guard.guard import Session
from lightning_amp_guard.guard.half_weights import HalfWeights
from lightning_amp_guard.guard.loss_scale import LossScale
from lightning_amp_guard.incident import AmpGuardError, Incident, counted
from lightning_amp_guard.integrations import private
from lightning_amp_guard.integrations.callbacks.base import Update
from lightning_amp_guard.integrations.training_loop import is_due, loop_state, weights_of
from lightning_amp_guard.plan import uses_fp16
from lightning_amp_guard.replay.replayer import Step
from lightning_amp_guard.rollback.health import Health, HealthCheck, Symptom
from lightning_amp_guard.rollback.window import Window

_FULL_SNAPSHOTS = 2
"""The first windows copy everything, to learn which parameters and large buffers the step writes to."""


class TrainingGuard:
    """The base of the two guards of a training step."""

    def __init__(self, session: Session, step: Step) -> None:
        self.session = session
        self.auditor = Auditor(session, step)
        self.spreading = session.ranks.several
        """Whether a rank's failure is being passed to the others through the gradients."""
        self._step = step
        self._watch = HealthCheck(session.state, session.device)
        self._spreader = FailureSignal(self._watch)
        self._half_weights = HalfWeights(session)
        self._window: Window | None = None
        self._windows = 0
        self._epoch = -1
        self._losses: list[Tensor] = []
        self._fault: Incident | None = None

    def attach(self, stack: contextlib.ExitStack) -> None:
        """Put the guard between Lightning and the step, until `stack` closes."""
        raise NotImplementedError

    def optimizer_step(self, optimizer: Optimizer, closure: Any, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def widened_at_start(self, paths: list[str]) -> None:
        self._half_weights.unreported = paths

    def before_backward(self, loss: Tensor) -> Tensor:
        self._losses.append(as_scalar(loss))
        raised = self.session.ranks.raised is not None
        return self._spreader.spread(loss, raised=raised) if self.spreading or raised else loss

    def _open_window(self, arguments: tuple[Any, ...], moving: Sequence[Tensor] = ()) -> None:
        """Start a window with this call, after any audit that is due."""
        session = self.session
        self._window = None
        self._losses = []
        self._half_weights.check()
        epoch = session.trainer.current_epoch
        if epoch != self._epoch or is_due(self._windows):
            self._epoch = epoch
            session.state.scan()
        self.auditor.before_window(arguments, moving)
        self._windows += 1
        if self.spreading:
            self._spreader.start()
        self._window = session.record(None, arguments, full=self._windows <= _FULL_SNAPSHOTS, moving=moving)

    def _learn(self) -> None:
        if self._window is not None and self._windows <= _FULL_SNAPSHOTS:
            self._window.start.learn(self._window.keep)

    def _read(self, optimizer: Optimizer) -> Health:
        """Unscale the gradients and make the step's one transfer to the host."""
        scaling = self.session.scaling
        self._half_weights.check()
        found_inf = scaling.unscale(optimizer)
        losses, self._losses = self._losses, []
        reading = self._watch.read(self._window.start if self._window else None, losses, found_inf, scaling.tensor)
        scaling.observe(reading.scale)
        if not self.session.ranks.several:
            return reading
        shared = self.session.ranks.align(reading, weights_of(optimizer), spreading=self.spreading)
        if reading.symptom and not shared.symptom:
            self._undo_damage(reading)
        return shared

    def _diagnose(self, symptom: Symptom, policy: LossScale, *, repair: bool = True) -> Finding:
        """The verdict that all ranks share. `policy` is the loss scale as the step found it."""
        session = self.session
        symptoms = session.ranks.symptoms(symptom)
        only_gradients = all(other == "gradient" for other in symptoms)
        if only_gradients and policy.backing_off_helps:
            return Finding(cause=None, helps_down_to=policy.helps_down_to)
        finding = shared_verdict(session, self._window, self._step, symptoms, repair=repair)
        if finding.cause == "unknown" and only_gradients and policy.value > policy.minimum:
            return Finding(cause=None, helps_down_to=policy.minimum)  # With no replay, do as GradScaler does.
        return finding

    def _diagnose_error(self, error: Exception, *, repair: bool) -> Finding:
        """The repair for a step that raised. Where there is none, the user's own exception goes up."""
        session = self.session
        # With several ranks, an exception that gets this far could not be told to the others.
        if session.ranks.several or is_out_of_memory(error) or isinstance(error, (AmpGuardError, StopIteration)):
            raise error
        finding = self._diagnose("exception", session.scaling.policy, repair=repair)
        if session.will_repair(finding):
            traceback.clear_frames(error.__traceback__)  # They hold the activations, and the redo needs the room.
            return finding
        if finding.explains_exception:
            session.give_up(finding, "reported", "the exception goes up", self._batch(finding))
        raise error

    def _mend_without_update(self, backwards: int) -> bool:
        """Check a batch that makes no update, after that many backward passes. Returns whether it was repaired."""
        session = self.session
        if session.ranks.several or self._window is None:
            return False
        losses = self._losses[len(self._losses) - backwards :]
        reading = self._watch.read(self._window.start, losses, [], session.scaling.tensor)
        if reading.symptom is None:
            return not backwards and self.auditor.after_skip(self._window)
        finding = self._diagnose(reading.symptom, session.scaling.policy)
        if session.will_repair(finding):
            self._repair(finding, reading.poisoned)
            return True
        if finding.cause and not backwards:  # Otherwise the optimizer step that ends the window sees to it.
            self._undo_damage(reading)
            session.give_up(
                finding, "skipped", "the step made no update; restored what it poisoned", self._batch(finding)
            )
        return False

    def _batch(self, finding: Finding) -> Any:
        """The batch to show for a fault."""
        if not self._window:
            return None
        one_part_a_batch = self.session.model.automatic_optimization and finding.bad_parts
        return self._window.arguments(min(finding.bad_parts or ()) if one_part_a_batch else -1)[0]

    def _repair(self, finding: Finding, poisoned: Sequence[Any] = (), caveats: tuple[str, ...] = ()) -> None:
        count = max(self.session.ranks.gather(len(poisoned)))
        restored = f"restored {counted(count, 'poisoned buffer')} and " if count else ""
        self.session.repair(finding, self._batch(finding), f"{restored}redid the step", caveats)

    def _undo_damage(self, reading: Health) -> None:
        """For a step whose update is kept: put back just the buffers and logged values that turned non-finite."""
        if self._window is None:
            return
        start = self._window.start
        for slot in reading.poisoned:
            start.restore_slot(slot)
        private.drop_bad_logs(self.session.trainer, start)

    def _skip_window(self) -> None:
        """Undo the window. It still counts towards `global_step` and the schedulers, as it does under 16-mixed."""
        if self._window is None:
            return
        now = [(holder, dict(holder)) for holder in loop_state(self.session.trainer)]
        with self._window.keeping_progress():
            for _ in self._window.rewind():
                pass
        for holder, entries in now:
            holder.update(entries)
        private.forget_logged_step(self.session.trainer)

    def _grown(self) -> LossScale:
        """The loss scale after a sound update. Without fp16 in the plan there is nothing for it to track."""
        policy = self.session.scaling.policy
        return policy.after_update() if uses_fp16(self.session.plan) else policy._replace(helps_down_to=None)

    def _count(self, update: Update, *, stalled: bool | None) -> None:
        """Record an update. `stalled` says whether a fault kept it from learning; None for the search of the scale."""
        session = self.session
        count = session.ledger.count_of(update.optimizer)
        count.applied += update.applied
        count.skipped += not update.applied
        count.searching += stalled is None and not update.applied
        if stalled is not None:
            count.stalled = count.stalled + 1 if stalled else 0
        for monitor in session.monitors:
            monitor.on_guard_update(session.trainer, update)
        # Bad data often comes in stretches, and a run that has been learning would learn again after one.
        lenient = self._fault is not None and self._fault.cause == "data" and count.applied > 0
        if stalled and self._fault and count.has_stopped(session.options.patience * (2 if lenient else 1)):
            who = f"optimizer {update.optimizer}" if len(session.trainer.optimizers) > 1 else "the run"
            reason = f"{who} has stopped learning: its last {count.stalled} updates were all lost to this fault"
            if session.options.on_fault == "warn":
                session.warn_once(f"stalled {update.optimizer}", f"{reason}\n{self._fault}")
            elif not private.is_tuning(session.trainer):
                raise AmpGuardError(self._fault, f"{reason[0].upper()}{reason[1:]}.")
