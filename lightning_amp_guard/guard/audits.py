"""When to look at a training step that has not failed, and what to do about what is found."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_amp_guard.diagnosis.audit import Audit, audit, promote_early
from lightning_amp_guard.guard.guard import Session
from lightning_amp_guard.integrations.training_loop import is_due
from lightning_amp_guard.replay.outcome import ReplayError
from lightning_amp_guard.replay.replayer import Step
from lightning_amp_guard.rollback.window import Window


class Auditor:
    def __init__(self, session: Session, step: Step) -> None:
        self._session = session
        self._step = step
        self._forewarned: dict[str, float] = {}
        self._dismissed: set[str] = set()
        self._skips = 0
        self._calm_until = 0

    def request_promotion(self, peaks: Mapping[str, float]) -> None:
        if self._session.options.on_fault == "repair" and not peaks.keys() <= self._dismissed:
            self._forewarned = dict(peaks)

    def before_window(self, arguments: tuple[Any, ...], moving: Sequence[Tensor]) -> None:
        """Do whatever is due on the batch that is about to be trained on."""
        session, ledger = self._session, self._session.ledger
        if self._forewarned:
            self._promote_early(arguments, moving)
        if session.options.audit and (ledger.schedule.is_due(session.scaling.value) or self._loss_has_jumped()):
            lazy = any(isinstance(weight, nn.UninitializedParameter) for weight in session.model.parameters())
            # While the scale is still backing off, an audit could compare nothing.
            if not lazy and not session.scaling.policy.backing_off_helps:
                self._audit(arguments, moving)
        ledger.schedule = ledger.schedule.after_step()

    def after_skip(self, window: Window | None) -> bool:
        """Look at a step that chose to make no update, as a user's own check for NaN does.

        Returns whether it was repaired, and so has to be redone.
        """
        session = self._session
        self._skips += 1
        if session.ranks.several or not session.options.audit or not is_due(self._skips):
            return False
        try:
            result, replays = session.examine(
                window, self._step, lambda r: audit(r, session.settings(), suspected=True)
            )
        except ReplayError:
            return False
        if window is None or result.finding is None:
            return False
        finding = replace(
            result.finding, replays=replays, notes=("the step skips its update in fp16, and not in fp32",)
        )
        self._skips = 0 if session.will_repair(finding) else self._skips
        return session.act_on_audit(finding, window.arguments(-1)[0], "redid the step")

    def _loss_has_jumped(self) -> bool:
        session, step = self._session, self._session.ledger.schedule.step
        # Each rank has its own losses, and all have to audit together.
        if step % 4 or step < self._calm_until or session.ranks.several or not session.ledger.trend.has_jumped():
            return False
        self._calm_until = step + max(step // 2, 16)
        return True

    def _audit(self, arguments: tuple[Any, ...], moving: Sequence[Tensor]) -> None:
        session, ledger = self._session, self._session.ledger
        suspected = ledger.schedule.second_looks > 0
        try:
            window = session.record(None, arguments, moving=moving)
            own, replays = session.examine(
                window, self._step, lambda r: audit(r, session.settings(), suspected=suspected)
            )
        except ReplayError as error:
            session.warn_once("audit", f"a step could not be compared with fp32, because {error}. Training goes on.")
            own, replays = Audit(), 0
        results = session.ranks.gather(replace(own, finding=own.finding and replace(own.finding, replays=replays)))
        finding = session.ranks.combine([result.finding for result in results])
        if finding is None:
            shared = Audit(all(result.conclusive for result in results), any(result.suspicious for result in results))
        else:
            shared = Audit(finding=finding)
            session.act_on_audit(finding, arguments[0], "found by an audit, before the step")
        ledger.schedule = ledger.schedule.after_audit(shared, session.scaling.value)

    def _promote_early(self, arguments: tuple[Any, ...], moving: Sequence[Tensor]) -> None:
        session = self._session
        peaks, self._forewarned = self._forewarned, {}
        finding = None
        with contextlib.suppress(ReplayError):
            window = session.record(None, arguments, moving=moving)
            finding, replays = session.examine(
                window, self._step, lambda r: promote_early(r, session.settings(), peaks)
            )
            finding = finding and replace(finding, replays=replays)
        # Values that grow because the run diverges are left to fail, so that it gets the right verdict.
        ranks = session.ranks.gather((finding, session.ledger.trend.runaway()))
        finding = session.ranks.combine([finding for finding, _ in ranks])
        if finding and not any(runaway for _, runaway in ranks):
            session.repair(finding, arguments[0], "done ahead of the step")
        else:
            self._dismissed.update(peaks)
