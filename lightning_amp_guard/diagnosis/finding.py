"""What a diagnosis may do, and what it concludes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lightning_amp_guard.incident import PRECISION_CAUSES, Cause
from lightning_amp_guard.plan import Plan
from lightning_amp_guard.rollback.health import Symptom
from lightning_amp_guard.tracing.trace import Event


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The run as it stands, and the limits that the user has set."""

    plan: Plan
    scale: float = 1.0
    top_scale: float = 1.0
    """The highest loss scale at which to try a repair."""
    min_scale: float = 1.0
    forbidden: tuple[str, ...] = ()
    allow_bf16: bool = False
    max_fp32_share: float = 1.0
    may_dismiss: bool = True
    """Whether this process alone may decide to stop watching a buffer."""
    negligible_gradient: float = math.inf
    """Gradients above this move their weights at full speed, as under Adam, however small beside the others."""


@dataclass(frozen=True, kw_only=True)
class Repair:
    """A plan and a loss scale at which a replay agreed with fp32."""

    plan: Plan
    scale: float
    error: float | None
    """None if the step gives no floating point values to compare."""
    half_flop_share: float
    also: tuple[Event, ...] = ()
    """Other faults that came to light behind the first."""
    needs_scale: bool = False
    """The scale is part of the repair, and not merely one that did not overflow."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The result of a diagnosis. With no `cause`, the loss scale was merely too high."""

    cause: Cause | None
    origin: Event | None = None
    repair: Repair | None = None
    helps_down_to: float | None = None
    """With no cause, a loss scale at which the step is sound."""
    dismissed: bool = False
    """With no cause: what turned non-finite was meant to, and the step can be redone as it is."""
    fp32_symptom: Symptom | None = None
    bad_parts: frozenset[int] | None = None
    """The parts of the window whose gradients cannot be had, if that is known."""
    any_gradient: bool = True
    bad_values: bool = False
    """Whether the batch holds non-finite values, harmless or not."""
    notes: tuple[str, ...] = ()
    replays: int = 0

    @property
    def explains_exception(self) -> bool:
        """Whether there is more to say of a step that raised than that the user has a bug."""
        return self.cause == "data" or (self.cause not in (None, "unknown") and self.fp32_symptom != "exception")

    @property
    def is_about_precision(self) -> bool:
        return self.cause in PRECISION_CAUSES
