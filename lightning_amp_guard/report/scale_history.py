"""The story of a loss scale, and whether it has collapsed. Plain values, with no Trainer in sight."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from lightning_amp_guard.integrations.callbacks.base import Update

KEPT_CHANGES = 1000
SETTLED_AFTER = 20  # Applied updates in a row, after which the search for a scale is over.
COLLAPSE_BITS = 10  # Eight back-offs in a row happen in healthy runs.


@dataclass
class ScaleHistory:
    changes: list[tuple[int, float]] = field(default_factory=list)
    """The first step that used each scale, and the scale."""
    applied: dict[int, int] = field(default_factory=dict)
    skipped: dict[int, int] = field(default_factory=dict)
    settled: tuple[int, float] | None = None
    """The last step at which the scale was steady, and the scale. None during the search."""
    collapsed: bool = False
    streak: int = 0

    def note_scale(self, step: int, scale: float) -> bool:
        """Whether `scale`, in force from `step` on, is news."""
        if self.changes and self.changes[-1][1] == scale:
            return False
        self.changes.append((step, scale))
        del self.changes[:-KEPT_CHANGES]
        return True

    def note_update(self, step: int, update: Update, floor: float) -> bool:
        """Whether a collapse begins with this update."""
        index, scale = update.optimizer, update.scale_after
        self.applied[index] = self.applied.get(index, 0) + update.applied
        self.skipped[index] = self.skipped.get(index, 0) + (not update.applied)
        self.streak = self.streak + 1 if update.applied else 0
        if self.streak >= SETTLED_AFTER:
            self.settled = (step, scale)
            self.collapsed = self.collapsed and scale < floor
        if update.applied or self.collapsed or scale >= update.scale_before:
            return False
        self.collapsed = scale < floor or (self.settled is not None and scale <= self.settled[1] / 2**COLLAPSE_BITS)
        return self.collapsed

    def search_again(self) -> None:
        self.settled, self.collapsed, self.streak = None, False, 0


def log2(scale: float) -> float:
    """A stock scaler halves its way to exactly zero, which is shown one below float32's smallest power of two."""
    return math.log2(scale) if scale > 0 else -150.0
