"""When to look at a step that has not failed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lightning_amp_guard.base.repeats import is_due
from lightning_amp_guard.diagnosis.audit import audit
from lightning_amp_guard.diagnosis.finding import Finding, Harmless, repair_of
from lightning_amp_guard.guard.decision import Attempt
from lightning_amp_guard.guard.examiner import Examiner
from lightning_amp_guard.guard.ledger import Ledger
from lightning_amp_guard.guard.options import Options
from lightning_amp_guard.guard.step import Step
from lightning_amp_guard.replay.outcome import ReplayError
from lightning_amp_guard.report.range_log import Advisor


class Auditor:
    def __init__(self, options: Options, ledger: Ledger, examiner: Examiner) -> None:
        self._options = options
        self._ledger = ledger
        self._examiner = examiner
        self.near_limit: dict[str, float] = {}
        self.dismissed: set[str] = set()
        self.calm_until = 0
        self._skips = 0

    def for_track(self, key: str) -> Advisor:
        return Advisor(lambda: self.audit_soon(key), self.request_promotion)

    def audit_soon(self, key: str) -> None:
        """Have the next step of a track compared with fp32. Every rank must make the same call."""
        track = self._ledger.track(key)
        self._ledger.tracks[key] = track._replace(schedule=track.schedule.brought_forward())

    def request_promotion(self, peaks: Mapping[str, float]) -> None:
        """Ask that these modules, whose fp16 outputs reached these values, move to fp32. Every rank must ask."""
        if self._options.on_fault == "repair" and not peaks.keys() <= self.dismissed:
            self.near_limit = dict(peaks)

    def suspects_skip(self) -> bool:
        """Whether to look at a step that chose to make no update. Call it once for each."""
        self._skips += 1
        return self._options.audit and is_due(self._skips)

    def confirm(self, step: Step, attempt: Attempt, *, repair: bool) -> Finding:
        """The finding on an attempt that has no symptom."""
        examiner = self._examiner
        if attempt.stake == "results":
            return examiner.examine(step, attempt._replace(symptom="output"), repair=repair)[1]
        try:
            result, replays = examiner.replay(
                step, step.window, lambda r: audit(r, examiner.settings(step), suspected=True)
            )
        except ReplayError:
            return Harmless()
        if result.finding is None:
            return Harmless()
        self._skips = 0 if repair_of(result.finding) and self._options.on_fault == "repair" else self._skips
        return replace(result.finding, replays=replays, notes=("the step skips its update in fp16, and not in fp32",))
