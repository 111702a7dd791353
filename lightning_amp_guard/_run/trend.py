"""Telling a loss that is running away from one that merely overflowed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable

_MEMORY = 100
_RECENT = 3
_OVER_LOWEST = 30
_OVER_FIRST = 10
_BELOW_ZERO = 1000
_CALM = 8
_JUMP = 1.25
_SETBACK = 0.5
_SPIKE = 3
_USUAL = 16


class LossTrend:
    """The first loss of a run and its latest ones."""

    def __init__(self, first: float | None = None, latest: Iterable[float] = ()) -> None:
        self.first, self.latest = first, list(latest)

    def note(self, loss: float | None) -> None:
        """Add the loss of a step, if it has a finite one."""
        if loss is not None and math.isfinite(loss):
            self.first = loss if self.first is None else self.first
            self.latest.append(loss)
            del self.latest[:-_MEMORY]

    def runaway(self) -> tuple[float, float] | None:
        """The level that the loss had and the one that it has now, if it has risen far above both that and its start.

        Medians and maxima over a few steps keep one outlier, or a loss that passes through zero, from counting.
        """
        losses = self.latest
        if self.first is None or len(losses) <= _RECENT:
            return None
        now = statistics.median(losses[-_RECENT:])
        sizes = [abs(loss) for loss in losses]
        lowest = min(max(sizes[max(0, end - _RECENT) : end]) for end in range(2, len(sizes)))
        # Many sound losses go below zero, so there it takes far more.
        beyond_start = now > _OVER_FIRST * abs(self.first) or now < -_BELOW_ZERO * max(abs(self.first), 1.0)
        return (lowest, now) if beyond_start and abs(now) > _OVER_LOWEST * lowest else None

    def is_spike(self, loss: float | None) -> bool:
        """Whether `loss` is several times the usual one."""
        return (
            loss is not None
            and bool(self.latest)
            and abs(loss) > _SPIKE * statistics.median(map(abs, self.latest[-_USUAL:]))
        )

    def is_odd(self) -> bool:
        """Whether the last loss is a spike, or the last few are all well above the many before.

        Late in a run a hard batch does that too, so the loss must also have given back much of its fall.
        """
        latest = self.latest[-2 * _CALM :]
        if len(latest) < _CALM or latest[-1] <= _JUMP * latest[0] or min(latest) <= 0:
            return False
        usual = statistics.median(latest)
        if latest[-1] - usual < _SETBACK * ((self.first or 0.0) - usual):
            return False
        return self.is_spike(latest[-1]) or min(latest[-_RECENT:]) > _JUMP * max(latest[:-_CALM], default=math.inf)
