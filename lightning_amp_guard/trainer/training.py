"""What guarding a training step takes under both automatic and manual optimization."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard.callbacks.base import Update
from lightning_amp_guard.callbacks.steps import weights_of
from lightning_amp_guard.engine.audit import Audit, audit, forestall
from lightning_amp_guard.engine.finding import Finding
from lightning_amp_guard.engine.replay import ReplayError, Step, is_out_of_memory
from lightning_amp_guard.engine.scale import LossScale
from lightning_amp_guard.engine.watch import Reading, Symptom, Watch
from lightning_amp_guard.engine.window import Window
from lightning_amp_guard.incident import AmpGuardError, Incident, counted
from lightning_amp_guard.plan import uses_fp16
from lightning_amp_guard.trainer import private
from lightning_amp_guard.trainer.distributed.spread import Spreader
from lightning_amp_guard.trainer.distributed.verdict import shared_verdict
from lightning_amp_guard.trainer.half_weights import HalfWeights
from lightning_amp_guard.trainer.session import Session

_FULL_SNAPSHOTS = 2
"""The first windows copy everything, to learn which parameters and large buffers the step writes to."""


class TrainingGuard:
    """The base of the two guards of a training step."""

    def __init__(self, session: Session, step: Step) -> None:
        self.session = session
        self.forewarned: dict[str, float] = {}
        self.spreading = session.ranks.several
        """Whether a rank's failure is being passed to the others through the gradients."""
        self._step = step
        self._watch = Watch(session.state, session.device)
        self._spreader = Spreader(self._watch)
        self._half_weights = HalfWeights(session)
        self._window: Window | None = None
        self._windows = 0
        self._epoch = -1
        self._losses: list[Tensor] = []
        self._dismissed: set[str] = set()
        self._fault: Incident | None = None

    def attach(self, stack: contextlib.ExitStack) -> None:
        """Put the guard between Lightning and the step, until `stack` closes."""
        raise NotImplementedError

    def optimizer_step(self, optimizer: Optimizer, closure: Any, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def widened_at_start(self, paths: list[str]) -> None:
        self._half_weights.unreported = paths

    def before_backward(self, loss: Tensor) -> Tensor:
        self._losses.append(loss.detach())
        raised = self.session.ranks.raised is not None
        return self._spreader.spread(loss, raised=raised) if self.spreading or raised else loss

    def _open_window(self, arguments: tuple[Any, ...], moving: Sequence[Tensor] = ()) -> None:
        """Start a window with this call, after any audit that is due."""
        session, ledger = self.session, self.session.ledger
        self._window = None
        self._losses = []
        self._half_weights.check()
        epoch = session.trainer.current_epoch
        if epoch != self._epoch or not self._windows & (self._windows - 1):
            self._epoch = epoch
            session.state.scan()
        if self.forewarned:
            self._forestall(arguments, moving)
        # While the scale is still backing off, an audit could compare nothing.
        due = session.options.audit and ledger.schedule.is_due(session.scaling.value)
        if due and not session.scaling.policy.backing_off_helps and not self._is_lazy():
            self._audit(arguments, moving)
        ledger.schedule = ledger.schedule.after_step()
        self._windows += 1
        if self.spreading:
            self._spreader.start()
        self._window = session.record(None, arguments, full=self._windows <= _FULL_SNAPSHOTS, moving=moving)

    def _is_lazy(self) -> bool:
        return any(isinstance(weight, nn.UninitializedParameter) for weight in self.session.model.parameters())

    def _audit(self, arguments: tuple[Any, ...], moving: Sequence[Tensor]) -> None:
        session, ledger = self.session, self.session.ledger
        suspected = ledger.schedule.second_looks > 0
        try:
            window = session.record(None, arguments, moving=moving)
            result, replays = session.examine(
                window, self._step, lambda replayer: audit(replayer, session.terms(), suspected=suspected)
            )
        except ReplayError as error:
            session.warn_once("audit", f"a step could not be compared with fp32, because {error}. Training goes on.")
            result, replays = Audit(), 0
        results = session.ranks.gather(
            replace(result, finding=result.finding and replace(result.finding, replays=replays))
        )
        finding = session.ranks.combine([result.finding for result in results])
        conclusive, suspicious = all(r.conclusive for r in results), any(r.suspicious for r in results)
        if finding is not None and session.will_repair(finding):
            session.repair(finding, arguments[0], "found by an audit, before the step")
        elif finding is not None:
            session.give_up(finding, "reported", "training goes on unchanged", arguments[0])
        result = Audit(conclusive or finding is not None, suspicious and finding is None, finding)
        ledger.schedule = ledger.schedule.after_audit(result, session.scaling.value)

    def forewarn(self, peaks: Mapping[str, float]) -> None:
        if self.session.options.on_fault == "repair" and not peaks.keys() <= self._dismissed:
            self.forewarned = dict(peaks)

    def _forestall(self, arguments: tuple[Any, ...], moving: Sequence[Tensor]) -> None:
        session = self.session
        peaks, self.forewarned = self.forewarned, {}
        finding = None
        with contextlib.suppress(ReplayError):
            window = session.record(None, arguments, moving=moving)
            finding, replays = session.examine(window, self._step, lambda r: forestall(r, session.terms(), peaks))
            finding = finding and replace(finding, replays=replays)
        # Values that grow because the run diverges are left to fail, so that it gets the right verdict.
        ranks = session.ranks.gather((finding, session.ledger.trend.runaway()))
        finding = session.ranks.combine([finding for finding, _ in ranks])
        if finding and not any(runaway for _, runaway in ranks):
            session.repair(finding, arguments[0], "done ahead of the step")
        else:
            self._dismissed.update(peaks)

    def _learn(self) -> None:
        if self._window is not None and self._windows <= _FULL_SNAPSHOTS:
            self._window.start.learn(self._window.keep)

    def _read(self, optimizer: Optimizer) -> Reading:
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
            return finding
        if finding.cause not in (None, "unknown") and finding.fp32_symptom != "exception":
            session.give_up(finding, "reported", "the exception goes up", self._batch(finding))
        raise error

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

    def _undo_damage(self, reading: Reading) -> None:
        """For a step whose update is kept: put back just the buffers and logged values that turned non-finite."""
        if self._window is None:
            return
        start = self._window.start
        for slot in reading.poisoned:
            start.restore_slot(slot)
        private.drop_bad_logs(self.session.trainer, start)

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
        if stalled is not None:
            count.stalled = count.stalled + 1 if stalled else 0
        for monitor in session.monitors:
            monitor.on_guard_update(session.trainer, update)
        if stalled and self._fault and count.has_stopped(session.options.patience):
            who = f"optimizer {update.optimizer}" if len(session.trainer.optimizers) > 1 else "the run"
            reason = f"{who} has stopped learning: its last {count.stalled} updates were all lost to this fault"
            if session.options.on_fault == "warn":
                session.warn_once(f"stalled {update.optimizer}", f"{reason}\n{self._fault}")
            elif not private.is_tuning(session.trainer):
                raise AmpGuardError(self._fault, f"{reason[0].upper()}{reason[1:]}.")
