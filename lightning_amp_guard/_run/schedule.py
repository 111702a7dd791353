"""Which steps are audited."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._utils.repeats import next_due

_LONGEST_GAP = 4096
OFF_BEAT = (19, 37, 70, 135)
"""With the powers of two, these meet every place in a cycle of eight batches."""
_SCALE_DROP = 64
_RECORD = 1.5
_MOST_EXTRA = 32


class Schedule(NamedTuple):
    """Steps 0, 1, 2, 4, 8 and so on, and whenever the loss scale has fallen far. It is the same on all ranks."""

    step: int = 0
    next_step: int = 0
    scale: float = 0.0
    """The loss scale at the last audit."""
    retried: bool = False
    """Whether the last audit met a step that failed, and so could judge nothing."""

    def is_due(self, scale: float) -> bool:
        return self.step >= self.next_step or self.step in OFF_BEAT or scale * _SCALE_DROP <= self.scale

    def after_audit(self, scale: float, *, conclusive: bool = True) -> Schedule:
        if not conclusive and not self.retried:
            return self._replace(retried=True)
        return Schedule(self.step, next_due(self.step, _LONGEST_GAP), scale)

    def after_step(self) -> Schedule:
        return Schedule(self.step + 1, *self[1:])

    def brought_forward(self) -> Schedule:
        return self._replace(next_step=self.step)


class ExtraAudits:
    """Picks more steps to audit on this rank, for faults that only some batches have."""

    def __init__(self) -> None:
        self.remaining = 0
        """How many of the next steps are to be audited, unless the anomaly recurs first."""
        self._largest = (0, 0)
        self._last: list[torch.Size] = []
        self._steps = 0
        self._spent = 0
        self._calm_until = 0
        self._last_jump = 0

    def is_record(self, batch: Iterable[Tensor]) -> bool:
        """Return whether a batch is far larger or longer than any before that this was true of."""
        shapes = [tensor.shape for tensor in batch if not tensor.is_nested]
        if shapes == self._last:
            return False
        self._last, shapes = shapes, list(filter(None, shapes))
        size, length = sum(shape.numel() for shape in shapes), max(map(max, shapes), default=0)
        if size <= _RECORD * self._largest[0] and length <= _RECORD * self._largest[1]:
            return False
        self._largest = max(size, self._largest[0]), max(length, self._largest[1])
        return True

    def after_step(self, *, anomalous: bool, audited: bool, jumped: bool = False) -> None:
        """After an anomalous step, audit up to 32 steps, until the anomaly recurs.

        A loss that `jumped` is anomalous early in a run, or the second time: more audits meet only a fault that recurs.
        """
        self._steps += 1
        if jumped:
            anomalous |= self._steps <= OFF_BEAT[-1] or self._steps - self._last_jump <= _MOST_EXTRA
            self._last_jump = self._steps
        if self.remaining:
            self.remaining, self._spent = self.remaining - 1, self._spent + 1
        if anomalous and audited:
            self.remaining, self._calm_until = 0, 2 * self._steps
        elif anomalous and not self.remaining and self._steps >= self._calm_until:
            self.remaining = max(min(_MOST_EXTRA, _MOST_EXTRA + self._steps // 200 - self._spent), 0)
