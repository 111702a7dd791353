"""The loss scale, as a value with pure transitions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lightning_amp_guard._utils.formats import FP32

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

    @property
    def is_fixed(self) -> bool:
        """Whether this is `NO_SCALE`."""
        return self.growth_factor == 1

    def after_update(self) -> LossScale:
        """Return the scale after a sound update. It grows once `growth_interval` have come in a row."""
        if self.clean_steps + 1 < self.growth_interval:
            return LossScale(*self[:5], self.clean_steps + 1)
        grown = self.value * self.growth_factor
        value = _as_float32(grown) if grown <= FP32.largest else self.value
        return self._replace(value=value, clean_steps=0, helps_down_to=None)

    def after_overflow(self) -> LossScale:
        return self._replace(value=max(_as_float32(self.value * self.backoff_factor), self.minimum), clean_steps=0)

    def for_redo(self, tries: int) -> LossScale:
        """For a step that must go through, and has overflowed so many times. The strides grow, up to a factor of 16."""
        wanted = min(self.helps_down_to or 0.0, self.value / 2**tries)
        return self.reset_to(max(wanted, self.value / 16, self.minimum))

    def reset_to(self, value: float) -> LossScale:
        return self if self.is_fixed else self._replace(value=value, clean_steps=0, helps_down_to=None)

    def to_record(self) -> dict[str, Any]:
        """In GradScaler's own format."""
        return {
            "scale": self.value,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "_growth_tracker": self.clean_steps,
        }

    def resumed(self, record: Mapping[str, Any]) -> LossScale:
        """With the scale of `record` and its progress towards growth. The settings stay as they are."""
        if self.is_fixed or record.get("growth_factor") == 1:  # One of the two runs has no scale.
            return self
        return self.reset_to(float(record["scale"]))._replace(clean_steps=int(record["_growth_tracker"]))


NO_SCALE = LossScale(1.0, growth_factor=1.0, backoff_factor=1.0, growth_interval=1, minimum=1.0)
"""That of a run in bf16."""


def _as_float32(value: float) -> float:
    return float(np.float32(value))
