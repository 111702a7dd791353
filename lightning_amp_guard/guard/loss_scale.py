"""The loss scale, as a value with pure transitions."""

from __future__ import annotations

import struct
from typing import NamedTuple

SEARCH_FLOOR = 1.0
"""Gradients that overflow above this scale are routine. To go below it, a replay must agree with fp32 down there."""
COLLAPSED = 16.0


class LossScale(NamedTuple):
    """Follows GradScaler's rule, and remembers how far the current run of back-offs is known to help."""

    value: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    minimum: float
    clean_steps: int = 0
    helps_down_to: float | None = None

    @property
    def backing_off_helps(self) -> bool:
        return self.helps_down_to is not None and self.value > max(self.helps_down_to, self.minimum)

    def after_update(self) -> LossScale:
        if self.clean_steps + 1 < self.growth_interval:
            return LossScale(*self[:5], clean_steps=self.clean_steps + 1)
        grown = self.value * self.growth_factor
        value = _as_float32(grown) if grown < 2.0**127 else self.value
        return self._replace(value=value, clean_steps=0, helps_down_to=None)

    def after_overflow(self) -> LossScale:
        return self._replace(value=max(_as_float32(self.value * self.backoff_factor), self.minimum), clean_steps=0)

    def reset_to(self, value: float) -> LossScale:
        return self._replace(value=value, clean_steps=0, helps_down_to=None)


def _as_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]
