"""The guard's logger, and the progress of a long diagnosis."""

from __future__ import annotations

import logging
import time

import torch

from lightning_amp_guard._incident import counted, listing
from lightning_amp_guard._plan import Plan

log = logging.getLogger("lightning_amp_guard")

QUIET_SECONDS = 5.0
_LONGEST_GAP = 60.0


class ProgressLog:
    """Logs the progress of a diagnosis, after a few seconds and then ever more rarely. Call it before each replay."""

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
    """Return what a progress line says that a replay is doing."""
    if reference:
        return "running the step in fp32"
    wide = [path or "the step's own code" for path in plan if plan[path] == torch.float32]
    return f"trying {listing(wide, most=1)} in fp32" if wide else "running the step in 16 bits"
