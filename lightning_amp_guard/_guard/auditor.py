"""Auditing the steps of one training front end, and telling routine overflow from faults with no replay."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._diagnosis.audit import promote_early
from lightning_amp_guard._diagnosis.finding import SEARCH_FLOOR, PrecisionFault
from lightning_amp_guard._guard.audit import Audit
from lightning_amp_guard._guard.decision import Attempt
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.schedule import Rarities
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._guard.track import Track
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.formats import FP16
from lightning_amp_guard._utils.tensors import is_measurable, local, read, weights_of

_FIRST_WINDOWS = 2
_SURPRISE = 32
"""How many times larger than all that is known of them gradients must be, to overflow out of the blue."""


class Auditor:
    def __init__(self, guard: Guard, step: Step) -> None:
        self.audit: Audit | None = None
        """That of the window at hand."""
        self._guard = guard
        self._step = step
        self._rarities = Rarities()
        self._scheduled = False
        self._windows = 0
        self._unexplained = True
        """Whether shadows have yet to show how large the gradients are: at the start, and after an overflow."""
        self._peak: float | None = None
        """The largest unscaled gradient in fp16 that is known not to be a fault."""
        self._failed = self._odd = self._audited = False
        self.uses_scale = False
        """Whether shadows have shown the loss itself to depend on the loss scale, as a gradient penalty may."""
        self.bends_gradients = False
        """Whether they have shown the user's code to clamp or measure scaled gradients inside a backward pass."""

    @property
    def _track(self) -> Track:
        return self._guard.ledger.track(self._step.track)

    def before_backward(self, loss: Tensor) -> None:
        self.uses_scale |= self.audit is not None and self.audit.descends_from_scale(loss)

    def before_window(self, calls: Sequence[tuple[Any, ...]], scale: Tensor, how: dict[str, Any]) -> bool:
        """Decide whether to audit the window that begins with these calls. Call it on all ranks.

        Returns whether the window should take a census, to learn what steps change.
        """
        guard = self._guard
        if guard.near_limit:
            self._promote_early(calls[0], how)
        track = self._track
        self.audit, self._failed, self._odd, self._audited = None, False, False, False
        # While the scale is known to be too high, an audit could judge nothing.
        searching = track.scale.backing_off_helps
        self._scheduled = guard.options.audit and not searching and track.schedule.is_due(track.scale.value)
        self._windows += 1
        learning = self._scheduled or self._windows <= _FIRST_WINDOWS
        if self._scheduled:
            guard.listener.on_replay()  # One step should not pay for a sample too.
        if learning or (self._unexplained and not searching):
            self._start(scale, everywhere=True)
        for arguments in calls:
            self.before_call(arguments, scale)
        return learning

    def before_call(self, arguments: tuple[Any, ...], scale: Tensor) -> None:
        """Audit an unusual batch on this rank, from here to the end of the window."""
        step, guard = self._step, self._guard
        if not guard.options.audit or (step.ranks.several and step.steps_inside):
            return
        rare = self._rarities.is_record(arguments) or (self._rarities.hunting and not guard.compiled)
        if rare and self.audit is None and not (guard.compiled and step.ranks.several):
            self._start(scale, everywhere=not step.ranks.several)

    def _start(self, scale: Tensor, *, everywhere: bool) -> None:
        self.audit, self._audited = Audit(self._guard, self._step, everywhere=everywhere, scale=scale), True

    def watching(self, window: Window | None) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.audit is None else self.audit.watching(window)

    def pause(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.audit is None else self.audit.pause()

    def is_suspicious(self, kept: Iterable[Tensor]) -> bool:
        """Whether the step so far needs a replay. For an audit on all ranks this is a collective."""
        audit = self.audit
        if audit is None:
            return False
        audit.read(kept)
        suspicious = bool(audit.suspects(self._track.scale.value))
        return self._step.group.any(suspicious) if audit.everywhere else suspicious

    def judge(self, attempt: Attempt, kept: Iterable[Tensor], scale: float) -> Attempt:
        """Add what is known of the window to an attempt at the loss scale `scale`. Call it on all ranks."""
        audit = self.audit
        if attempt.stake == "state":  # The user's own check for NaN skips the update too, and would hide a fault.
            self._odd = True
        if audit is None and attempt.symptom is None:
            return attempt
        if audit is not None:
            audit.read(kept)
            attempt = attempt._replace(suspects=audit.suspects(scale))
        self._failed |= attempt.symptom is not None
        # What one rank sees as a bad loss or buffer, the others see as an overflow, and all must audit the same steps.
        self._unexplained |= self._failed and self._step.ranks.several
        if attempt.symptom == "gradient":
            return self._judge_overflow(attempt, scale)
        if audit is None or attempt.symptom is not None:
            self._odd |= bool(self._step.unreplayable)  # Only shadows can name its fault.
            return attempt
        if attempt.stake in ("update", "steps"):
            self._unexplained = False
            self._peak = audit.gradient_peak / scale if audit.saw else None
        suspicious = bool(attempt.suspects) or (
            audit.needs_replay and (self._scheduled or not self._step.ranks.several)
        )
        if audit.everywhere:
            return attempt._replace(suspicious=self._step.group.any(suspicious) or attempt.suspicious)
        self._rarities.after_step(odd=suspicious, audited=False)  # It came too late to tell the others.
        return attempt._replace(suspects=())

    def _judge_overflow(self, attempt: Attempt, scale: float) -> Attempt:
        track, audit = self._track, self.audit
        self._unexplained = True
        # Where the loss depends on the scale, only a replay can tell why it is not finite.
        if self._guard.compiled or track.scale.backing_off_helps or (self.uses_scale and not attempt.loss):
            return attempt
        if audit is not None and not audit.everywhere and attempt.suspects:
            return attempt._replace(suspicious=True)  # This rank has spoiled the gradients, to be heard.
        surprising = False
        if audit is not None and audit.everywhere:
            helps = audit.helps_down_to(scale, attempt.loss)
        else:
            surprising = self._is_surprising(attempt, scale)
            helps = None if surprising else scale * track.scale.backoff_factor
        if helps is not None and (scale <= track.scale.minimum or (helps < SEARCH_FLOOR and track.trend.runaway())):
            helps = None
        self._peak = max(self._peak or 0.0, FP16.largest / scale)
        return attempt._replace(helps_down_to=helps, surprising=surprising)

    def _is_surprising(self, attempt: Attempt, scale: float) -> bool:
        """Whether nothing is near fp16's limit: not the last audit's gradients, nor the finite ones of this step."""
        limit = FP16.largest / _SURPRISE
        if self._peak is None or self._peak * scale > limit or self._track.trend.is_spike(attempt.loss):
            return False
        gradients = [local(weight.grad) for weight in weights_of(*self._step.optimizers) if weight.grad is not None]
        peaks = [torch.linalg.vector_norm(g.nan_to_num(0.0, 0.0, 0.0), math.inf) for g in gradients if is_measurable(g)]
        return max(read(peaks, self._guard.device), default=0.0) * scale < limit

    def before_redo(self) -> None:
        self._end_audit()

    def _end_audit(self) -> None:
        audit, self.audit = self.audit, None
        if audit is not None:
            self.bends_gradients |= audit.bends_gradients
            audit.tell_errors()

    def after_window(self) -> None:
        guard, track = self._guard, self._track
        schedule = track.schedule
        if self._scheduled and not (self._failed and track.scale.helps_down_to is not None):
            schedule = schedule.after_audit(track.scale.value, conclusive=not self._failed)
        guard.ledger.tracks[self._step.track] = track._replace(schedule=schedule.after_step())
        if guard.options.audit:
            self._rarities.after_step(odd=self._odd, audited=self._audited, jumped=track.trend.is_odd())
        self._end_audit()
        self._scheduled = False

    def _promote_early(self, arguments: tuple[Any, ...], how: dict[str, Any]) -> None:
        """Act on a sample that has shown modules near fp16's limit, ahead of the step. A collective."""
        guard, step = self._guard, self._step
        peaks, guard.near_limit, own = guard.near_limit, {}, None
        if (precautions := guard.ledger.precautions) is None:
            return
        window, settings = guard.record(step, None, arguments, **how), guard.examiner.settings(step)
        with ignoring(ReplayError):
            own, replays = guard.examiner.replay(
                step, window, lambda replayer: promote_early(replayer, settings, peaks)
            )
            own = own and replace(own, replays=replays)
        if window is not None:
            window.close()
        # Values that grow because the run diverges are left to fail, so that it gets the right verdict.
        ranks = step.group.gather((own, self._track.trend.runaway()))
        finding = step.ranks.combine([finding for finding, _ in ranks])
        if isinstance(finding, PrecisionFault) and not any(runaway for _, runaway in ranks):
            known = len(guard.ledger.promotions)
            guard.adopt(step, finding, next(iter(arguments), None), "done ahead of the step")
            precautions += [promotion for promotion in guard.ledger.promotions[known:] if not promotion.to_bf16]
        else:
            guard.ledger.dismissed += 1
