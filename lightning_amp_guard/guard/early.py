"""Audits and promotions that come ahead of a step."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from torch import nn

from lightning_amp_guard.diagnosis.audit import Audit, audit, promote_early
from lightning_amp_guard.diagnosis.finding import PrecisionFault
from lightning_amp_guard.guard.guard import Guard
from lightning_amp_guard.guard.step import Step
from lightning_amp_guard.incident import AmpGuardError
from lightning_amp_guard.replay.outcome import ReplayError


def before_window(guard: Guard, step: Step, arguments: tuple[Any, ...], how: dict[str, Any]) -> None:
    """Do whatever is due on the batch that is about to be trained on. Call it on all ranks."""
    if guard.auditor.near_limit:
        _promote(guard, step, arguments, how)
    track = guard.ledger.track(step.track)
    if guard.options.audit and (track.schedule.is_due(track.scale.value) or _loss_has_jumped(guard, step)):
        lazy = any(isinstance(weight, nn.UninitializedParameter) for weight in guard.model.parameters())
        # While the scale is still backing off, an audit could compare nothing.
        if not lazy and not track.scale.backing_off_helps:
            _audit(guard, step, arguments, how)
    track = guard.ledger.track(step.track)
    guard.ledger.tracks[step.track] = track._replace(schedule=track.schedule.after_step())


def act_on(guard: Guard, step: Step, fault: PrecisionFault, batch: Any, done: str) -> None:
    if fault.repair and guard.options.on_fault == "repair":
        guard.adopt(step, fault, batch, done)
    elif guard.options.on_fault == "raise":
        raise AmpGuardError(guard.report(step, fault, "stopped", batch))
    else:
        guard.report(step, fault, "unchanged", batch)


def _loss_has_jumped(guard: Guard, step: Step) -> bool:
    track = guard.ledger.track(step.track)
    number = track.schedule.step
    # Each rank has its own losses, and all have to audit together.
    if number % 4 or number < guard.auditor.calm_until or step.ranks.several or not track.trend.has_jumped():
        return False
    guard.auditor.calm_until = number + max(number // 2, 16)
    return True


def _audit(guard: Guard, step: Step, arguments: tuple[Any, ...], how: dict[str, Any]) -> None:
    examiner, suspected = guard.examiner, guard.ledger.track(step.track).schedule.second_looks > 0
    try:
        window = guard.record(step, None, arguments, **how)
        own, replays = examiner.replay(step, window, lambda r: audit(r, examiner.settings(step), suspected=suspected))
    except ReplayError as error:
        guard.warnings.warn("audit", f"a step could not be compared with fp32, because {error}. Training goes on.")
        own, replays = Audit(), 0
    results = step.group.gather(replace(own, finding=own.finding and replace(own.finding, replays=replays)))
    finding = step.ranks.combine([result.finding for result in results])
    if isinstance(finding, PrecisionFault):
        shared = Audit(finding=finding)
        act_on(guard, step, finding, next(iter(arguments), None), "found by an audit, before the step")
    else:
        shared = Audit(all(result.conclusive for result in results), any(result.suspicious for result in results))
    track = guard.ledger.track(step.track)
    guard.ledger.tracks[step.track] = track._replace(schedule=track.schedule.after_audit(shared, track.scale.value))


def _promote(guard: Guard, step: Step, arguments: tuple[Any, ...], how: dict[str, Any]) -> None:
    examiner, peaks = guard.examiner, guard.auditor.near_limit
    guard.auditor.near_limit, own = {}, None
    with contextlib.suppress(ReplayError):
        window = guard.record(step, None, arguments, **how)
        own, replays = examiner.replay(step, window, lambda r: promote_early(r, examiner.settings(step), peaks))
        own = own and replace(own, replays=replays)
    # Values that grow because the run diverges are left to fail, so that it gets the right verdict.
    ranks = step.group.gather((own, guard.ledger.track(step.track).trend.runaway()))
    finding = step.ranks.combine([finding for finding, _ in ranks])
    if isinstance(finding, PrecisionFault) and not any(runaway for _, runaway in ranks):
        guard.adopt(step, finding, next(iter(arguments), None), "done ahead of the step")
    else:
        guard.auditor.dismissed.update(peaks)
