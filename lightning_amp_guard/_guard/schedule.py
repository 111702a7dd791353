"""Which steps are audited."""

from __future__ import annotations

from typing import Any, NamedTuple

from lightning_amp_guard._utils.tree import tensors_in

_LONGEST_GAP = 4096
OFF_BEAT = (19, 37, 70, 135)
"""With the powers of two, these meet every place in a cycle of eight batches."""
_SCALE_DROP = 64
_RECORD = 1.5
_LONGEST_HUNT = 32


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
        return Schedule(self.step, min(1 << self.step.bit_length(), self.step + _LONGEST_GAP), scale)

    def after_step(self) -> Schedule:
        return Schedule(self.step + 1, *self[1:])

    def brought_forward(self) -> Schedule:
        return self._replace(next_step=self.step)


class Rarities:
    """Picks more steps to audit on this rank, for faults that only some batches have."""

    def __init__(self) -> None:
        self._largest = (0, 0)
        self._last: list[Any] = []
        self._steps = 0
        self._hunt = 0
        self._spent = 0
        self._calm_until = 0
        self._last_jump = 0

    def is_record(self, arguments: Any) -> bool:
        """Whether a batch is far larger or longer than any before that this was true of."""
        shapes = [tensor.shape for tensor in tensors_in(arguments, objects=True) if not tensor.is_nested]
        if shapes == self._last:
            return False
        self._last, shapes = shapes, list(filter(None, shapes))
        size, length = sum(shape.numel() for shape in shapes), max(map(max, shapes), default=0)
        if size <= _RECORD * self._largest[0] and length <= _RECORD * self._largest[1]:
            return False
        self._largest = max(size, self._largest[0]), max(length, self._largest[1])
        return True

    @property
    def hunting(self) -> bool:
        return self._hunt > 0

    def after_step(self, *, odd: bool, audited: bool, jumped: bool = False) -> None:
        """A step that was `odd` is over and cannot be audited, so the next ones are, until one is as odd.

        So is one whose loss `jumped`, early in a run or for the second time: a hunt meets only a fault that recurs.
        """
        self._steps += 1
        if jumped:
            odd |= self._steps <= OFF_BEAT[-1] or self._steps - self._last_jump <= _LONGEST_HUNT
            self._last_jump = self._steps
        if self._hunt:
            self._hunt, self._spent = self._hunt - 1, self._spent + 1
        if odd and audited:
            self._hunt, self._calm_until = 0, 2 * self._steps
        elif odd and not self._hunt and self._steps >= self._calm_until:
            self._hunt = max(min(_LONGEST_HUNT, _LONGEST_HUNT + self._steps // 200 - self._spent), 0)
