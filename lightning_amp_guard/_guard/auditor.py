"""Auditing the steps of one training front end, and telling routine overflow from faults with no replay."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from types import CodeType

from torch import Tensor

from lightning_amp_guard._diagnosis.audit import promote_early
from lightning_amp_guard._diagnosis.finding import SEARCH_FLOOR, PrecisionFault
from lightning_amp_guard._guard.audit import Audit
from lightning_amp_guard._guard.runner import Runner
from lightning_amp_guard._guard.step import Arguments
from lightning_amp_guard._guard.updates import Updates
from lightning_amp_guard._hooks.clipping import finite_peak
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._rollback.effects import state_tensors
from lightning_amp_guard._run.decision import StepReport
from lightning_amp_guard._run.scaler import Scaler
from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.formats import FP16
from lightning_amp_guard._utils.tensors import gradients_of, read, weights_of

_FIRST_WINDOWS = 2
_SURPRISE = 32
"""How many times larger than all that is known of them gradients must be, to overflow out of the blue."""


class Auditor:
    def __init__(self, runner: Runner, updates: Updates, scaler: Scaler) -> None:
        self.audit: Audit | None = None
        """That of the window at hand."""
        self.due = self.learns = False
        """Whether that window is due by the schedule, and whether it takes a deep snapshot. Both hold on all ranks."""
        self.near_limit: dict[str, float] = {}
        """The modules that a sample has shown near fp16's limit, with their peaks, until the next step acts on it."""
        self.clipping_code: set[CodeType | None] = set()
        """What shadows have shown to clamp or measure scaled gradients inside a backward pass."""
        self._runner, self._updates, self._scaler = runner, updates, scaler
        self._run, self._step, self._ranks = runner.run, runner.step, runner.step.ranks
        self._scheduled = self._failed = self._anomalous = self._audited = False
        self._unexplained = True
        """Whether shadows have yet to show how large the gradients are: at the start, and after an overflow."""
        self._peak: float | None = None
        """The largest unscaled gradient in fp16 that is known not to be a fault."""

    def audit_soon(self) -> None:
        """Make the next window due. Call it on all ranks."""
        self._updates.progress.schedule.next_step = 0

    def before_window(self, arguments: Arguments) -> None:
        """Decide whether all ranks audit the window that begins with this call. Call it on all ranks."""
        if self.near_limit:
            self._promote_early(arguments)
        run, progress = self._run, self._updates.progress
        self.audit, self._failed, self._anomalous, self._audited = None, False, False, False
        # While the scale is known to be too high, an audit could judge nothing.
        searching = progress.scale.helps_down_to is not None and progress.scale.backing_off_helps
        self._scheduled = not searching and progress.schedule.is_due(progress.scale.value)
        is_first, audits = self._runner.diagnoser.number <= _FIRST_WINDOWS, self._scheduled and run.options.audit
        self.due, self.learns = self._scheduled or is_first, audits or is_first
        if audits:
            run.listener.on_replay()  # One step should not pay for a sample too.
        if self.learns or (self._unexplained and not searching):
            self._start(everywhere=True)

    def before_batch(self, batch: Iterable[Tensor]) -> None:
        """Audit an unusual batch on this rank, from here to the end of the window."""
        run, schedule = self._run, self._updates.progress.schedule
        unusual = schedule.is_largest_yet(batch) or (schedule.extra > 0 and not run.compiled)
        if unusual and self.audit is None and run.options.audit:
            everywhere = self._ranks.knows_all(unusual)
            # One rank calls the others through the gradients. A manual step may apply those first.
            if everywhere or not (run.compiled or self._step.manual):
                self._start(everywhere=everywhere)

    def _start(self, *, everywhere: bool) -> None:
        self.audit = Audit(self._run, self._runner.diagnoser, everywhere=everywhere, scale=self._scaler.tensor)
        self._audited = True

    def pause(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.audit is None else self.audit.pause()

    def _read(self, audit: Audit) -> None:
        window = self._runner.window
        changes = state_tensors(window.start, self._run.state.inventory.slots) if window else ()
        audit.read(new for _, new, _ in changes)

    def is_suspicious(self) -> bool:
        """Return whether the step so far needs a replay. For an audit on all ranks this is a collective."""
        audit = self.audit
        if audit is None:
            return False
        self._read(audit)
        suspicious = bool(audit.suspects(self._updates.scale.value))
        return self._ranks.any(suspicious) if audit.everywhere else suspicious

    def judge(self, report: StepReport) -> StepReport:
        """Return the report with what audits know of its window. Call it on all ranks."""
        audit, ranks = self.audit, self._ranks
        if report.kind == "state":  # The user's own check for NaN skips the update too, and would hide a fault.
            self._anomalous = True
        if audit is None and report.symptom is None:
            return report
        scale = (report.scale or self._updates.scale).value
        if audit is not None:
            self._read(audit)
            report = report._replace(suspects=audit.suspects(scale))
        self._failed |= report.symptom is not None
        # What one rank sees as a bad loss or buffer, the others see as an overflow, and all must audit the same steps.
        self._unexplained |= self._failed and not ranks.knows_all(self._failed)
        if report.symptom == "gradient":
            return self._judge_overflow(report, scale)
        if audit is None or report.symptom is not None:
            self._anomalous |= not self._runner.can_redo  # Only shadows can name its fault.
            return report
        if report.kind in ("update", "steps"):
            self._unexplained = False
            self._peak = None if audit.reading is None else audit.reading.gradient_peak / scale
        needs_replay = audit.needs_replay if self._scheduled else ranks.knows_all(audit.needs_replay)
        suspicious = bool(report.suspects) or needs_replay
        if audit.everywhere:
            return report._replace(suspicious=ranks.any(suspicious) or report.suspicious)
        if suspicious:  # It came too late to tell the others.
            self._anomalous, self._audited = True, False
        return report._replace(suspects=())

    def _judge_overflow(self, report: StepReport, scale: float) -> StepReport:
        """Return the report of gradients that overflowed, with how far backing off helps if that is known."""
        progress, audit = self._updates.progress, self.audit
        self._unexplained = True
        # Where the loss depends on the scale, only a replay can tell why it is not finite.
        if self._run.compiled or progress.scale.backing_off_helps or (self._scaler.reaches_loss and not report.loss):
            return report
        if audit is not None and not audit.everywhere and report.suspects:
            return report._replace(suspicious=True)  # This rank has spoiled the gradients, to be heard.
        surprising = False
        if audit is not None and audit.everywhere:
            helps = audit.helps_down_to(scale, report.loss)
        else:
            surprising = self._is_surprising(report, scale)
            helps = None if surprising else scale * progress.scale.backoff_factor
        if helps is not None and (
            scale <= progress.scale.minimum or (helps < SEARCH_FLOOR and progress.trend.runaway())
        ):
            helps = None
        self._peak = max(self._peak or 0.0, FP16.largest / scale)
        return report._replace(helps_down_to=helps, surprising=surprising)

    def _is_surprising(self, report: StepReport, scale: float) -> bool:
        """Whether nothing is near fp16's limit: not the last audit's gradients, nor the finite ones of this step."""
        limit = FP16.largest / _SURPRISE
        if self._peak is None or self._peak * scale > limit or self._updates.progress.trend.is_spike(report.loss):
            return False
        peaks = list(map(finite_peak, gradients_of(weights_of(*self._step.optimizers()))))
        return max(read(peaks, self._run.device), default=0.0) * scale < limit

    def end_audit(self, *, repaired: bool = False) -> None:
        """Hand the readings of any audit to the monitors and to `clipping_code`, and drop it."""
        audit, self.audit = self.audit, None
        if audit is not None:
            self.clipping_code |= audit.clipping_code
            audit.tell_errors(repaired=repaired)

    def after_window(self) -> None:
        """Move the schedule on."""
        progress = self._updates.progress
        if self._scheduled and not (self._failed and progress.scale.helps_down_to is not None):
            progress.schedule.after_due_step(progress.scale.value, conclusive=not self._failed)
        progress.schedule.after_step(jumped=progress.trend.is_odd(), anomalous=self._anomalous, audited=self._audited)
        self._scheduled = False
        if self.audit is not None:
            self.end_audit()

    def _promote_early(self, arguments: Arguments) -> None:
        """Act on a sample that has shown modules near fp16's limit, ahead of the step. A collective."""
        runner, guard_state = self._runner, self._run.guard_state
        peaks, self.near_limit, own = self.near_limit, {}, None
        if (precautions := guard_state.precautions) is None:
            return
        window, settings = runner.record([arguments]), runner.diagnoser.settings()
        with ignoring(ReplayError):
            own = runner.diagnoser.replay(window, lambda replayer: promote_early(replayer, settings, peaks))
        if window is not None:
            window.close()
        finding = self._ranks.agree(own and replace(own, lost=()))  # No real step has written anything yet.
        # Values that grow because the run diverges are left to fail, so that it gets the right verdict.
        if isinstance(finding, PrecisionFault) and not self._ranks.any(bool(self._updates.progress.trend.runaway())):
            known = len(guard_state.promotions)
            runner.adopt(finding, next(iter(arguments), None), "done ahead of the step")
            precautions += [promotion for promotion in guard_state.promotions[known:] if not promotion.to_bf16]
        else:
            guard_state.dismissed += 1
