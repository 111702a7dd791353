"""The one schedule: which steps are audited, and so get all the other checks that a plain step cannot afford.

Beside the steps that are due, these are audited:

- one whose batch is much larger or longer than any before;
- the one after an overflow, a steep fall of the loss scale, or a sample of ranges that is not finite;
- up to 32 after one that made no update, or whose loss jumped and gave back half of its fall so far. Late in a run that
  takes two jumps within 32 steps.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_amp_guard._utils.repeats import next_due

STORED = ("step", "next_step", "scale", "retried")
"""The fields that go into a checkpoint."""

_EARLY = (1, 2, 4, 8, 19, 37, 70, 135)
"""The steps that are due after the first, and before only powers of two are. They meet all of a cycle of 8 batches."""

_SCALE_DROP = 64
_RECORD = 1.5
_MOST_EXTRA = 32


@dataclass
class Schedule:
    """A step is due on all ranks each time that the run has about doubled, and when the loss scale has fallen far.

    A rank adds extra audits of its own, for faults that only some batches have.
    """

    step: int = 0
    next_step: int = 0
    scale: float = 0.0
    """The loss scale at the last audit."""

    retried: bool = False
    """Whether the last audit met a step that failed, and so could judge nothing."""

    longest_gap: int = 4096

    def __post_init__(self) -> None:
        self.extra = 0
        """How many of the next steps are to be audited, unless the anomaly recurs first."""
        self._largest = (0, 0)
        self._shapes: list[torch.Size] = []
        self._spent = self._calm_until = self._last_jump = 0

    def is_due(self, scale: float = 1.0) -> bool:
        """Return whether the step at hand is due. The answer is the same on all ranks."""
        return self.step >= self.next_step or scale * _SCALE_DROP <= self.scale

    def is_largest_yet(self, batch: Iterable[Tensor]) -> bool:
        """Return whether a batch is far larger or longer than any before that this was true of."""
        shapes = [tensor.shape for tensor in batch if not tensor.is_nested]
        if not shapes or shapes == self._shapes:
            return False
        self._shapes, shapes = shapes, list(filter(None, shapes))
        size, length = sum(shape.numel() for shape in shapes), max(map(max, shapes), default=0)
        if size <= _RECORD * self._largest[0] and length <= _RECORD * self._largest[1]:
            return False
        self._largest = max(size, self._largest[0]), max(length, self._largest[1])
        return True

    def after_due_step(self, scale: float = 0.0, *, conclusive: bool = True) -> None:
        """Choose the next step that is due. After an audit that was not `conclusive`, that is the very next, once."""
        self.retried = not (conclusive or self.retried)
        if not self.retried:
            early = (step for step in _EARLY if step > self.step)
            self.next_step, self.scale = next(early, next_due(self.step, self.longest_gap)), scale

    def after_step(self, *, jumped: bool = False, anomalous: bool = False, audited: bool = False) -> None:
        """Count a step. After an anomalous one, audit up to 32 steps, until the anomaly recurs.

        A loss that `jumped` is anomalous early in a run, or the second time: more audits meet only a fault that recurs.
        """
        self.step += 1
        if jumped:
            anomalous |= self.step <= _EARLY[-1] or self.step - self._last_jump <= _MOST_EXTRA
            self._last_jump = self.step
        if self.extra:
            self.extra, self._spent = self.extra - 1, self._spent + 1
        if anomalous and audited:
            self.extra, self._calm_until = 0, 2 * self.step
        elif anomalous and not self.extra and self.step >= self._calm_until:
            self.extra = max(min(_MOST_EXTRA, _MOST_EXTRA + self.step // 200 - self._spent), 0)
