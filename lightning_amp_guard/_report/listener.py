"""How the guard tells others what it does: its logger, the calls that monitors get, and a long diagnosis's progress."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from lightning_amp_guard._incident import Incident, counted, listing
from lightning_amp_guard._monitors.scale_log import Update
from lightning_amp_guard._plan import Plan

__all__ = ["Listener", "ProgressLog", "Update", "log"]

log = logging.getLogger("lightning_amp_guard")

QUIET_SECONDS = 5.0
_LONGEST_GAP = 60.0


class Listener(Protocol):
    """All ranks get these calls, but not always at the same time, so none may make a collective."""

    def on_update(self, update: Update) -> None:
        """An optimizer step was applied or skipped."""

    def on_replay(self) -> None:
        """The current step is about to be audited or run again. Remove hooks and forget what they saw of it."""

    def on_audit(self, errors: Mapping[str, float], step: int) -> None:
        """An audit of a training step has measured how far each module's results lie from fp32's."""

    def on_incident(self, incident: Incident, batch: Any) -> None:
        """A new incident, with the batch that provoked it if there is one. Recurrences are not announced."""


class ProgressLog:
    """Says nothing for a few seconds, and then logs ever more rarely. Call it before each replay, outside it."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = QUIET_SECONDS
        self._replays = 0

    def __call__(self, plan: Plan, reference: bool) -> None:
        seconds = time.monotonic() - self._start
        if self._replays and seconds >= self._due:
            self._due = seconds + min(seconds, _LONGEST_GAP)
            done = f"{counted(self._replays, 'replay')} in {seconds:.0f} s"
            log.warning("amp-guard: still diagnosing, after %s; now %s", done, _activity(plan, reference))
        self._replays += 1


def _activity(plan: Plan, reference: bool) -> str:
    if reference:
        return "running the step in fp32"
    wide = [path or "the step's own code" for path in plan if plan[path] == torch.float32]
    return f"trying {listing(wide, most=1)} in fp32" if wide else "running the step in 16 bits"
