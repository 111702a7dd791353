"""What a diagnosis may do, and what it concludes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from lightning_amp_guard._incident import Action, Cause
from lightning_amp_guard._plan import Plan, uses_fp16
from lightning_amp_guard._rollback.health import Symptom
from lightning_amp_guard._tracing.suspects import Screen
from lightning_amp_guard._tracing.trace import Event

Remedy = Literal["optional", "necessary", "exception", "impossible"]
SEARCH_FLOOR = 1.0
"""Gradients that overflow above this scale are routine. To go below it, a replay must agree with fp32 down there."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The run as it stands, and the limits that the user has set."""

    plan: Plan
    dtype: torch.dtype = torch.float16
    """That of the run's autocast."""
    has_scale: bool = True
    scale: float = 1.0
    top_scale: float = 1.0
    """The highest loss scale at which to try a repair."""
    min_scale: float = 1.0
    forbidden: tuple[str, ...] = ()
    allow_bf16: bool = False
    allow_casts: bool = False
    """Whether a repair may have `casts`, which no plan can hold."""
    max_fp32_share: float = 1.0
    reads_gradients: bool = False
    """Whether the step's own code goes on after a backward pass."""
    screen: Screen = Screen()  # noqa: RUF009

    @property
    def in_fp16(self) -> bool:
        return uses_fp16(self.plan, self.dtype)


@dataclass(frozen=True, kw_only=True)
class Repair:
    """A plan and a loss scale at which a replay agreed with fp32."""

    plan: Plan
    scale: float
    error: float | None
    """None if the step gives no floating point values to compare."""
    half_flop_share: float
    half_flops: Mapping[str, float] = field(default_factory=dict)
    """Each module's part of that share."""
    also: tuple[Event, ...] = ()
    """Other faults that came to light behind the first."""
    without_tf32: frozenset[str] = frozenset()
    """The modules that are strict only because TF32 has too few bits for them."""
    needs_scale: bool = False
    """The scale is part of the repair, and not merely one that did not overflow."""
    casts: torch.dtype | None = None
    """The dtype for ops that refuse their inputs in a backward pass, such as those of a hook."""


@dataclass(frozen=True)
class ScaleTooHigh:
    """Nothing is wrong that backing off will not cure."""

    helps_down_to: float | None = None
    """A loss scale at which the step is sound."""


@dataclass(frozen=True)
class Harmless:
    """What turned non-finite was meant to, or what looked suspicious is sound."""


@dataclass(frozen=True, kw_only=True)
class Fault:
    """What the findings that make an incident have in common."""

    cause: Cause
    origin: Event | None = None
    notes: tuple[str, ...] = ()
    replays: int = 0
    lost: tuple[str, ...] = ()
    """The names of what the step changes, and the rollback has not put back."""
    arose_on: tuple[int, ...] = ()
    """The ranks that have this fault, if there are several."""
    elsewhere: tuple[tuple[str | None, tuple[int, ...]], ...] = ()
    """Other modules that failed in the same step, each with its ranks."""


@dataclass(frozen=True, kw_only=True)
class PrecisionFault(Fault):
    """The step is sound in fp32."""

    repair: Repair | None = None
    too_large: Plan | None = None
    """A plan that agrees with fp32, under which the step does not fit in memory."""
    unverified: str | None = None
    """Why no replay has confirmed the fault, if none has."""


@dataclass(frozen=True, kw_only=True)
class OtherFault(Fault):
    """Bad data, a bug or divergence, which no precision mends."""

    fp32_symptom: Symptom | None = None
    bad_parts: frozenset[int] | None = None
    """The parts of the window whose gradients cannot be had, if that is known."""
    any_gradient: bool = True


@dataclass(frozen=True, kw_only=True)
class Undiagnosed(Fault):
    """The step cannot be replayed."""

    cause: Cause = "unknown"
    reason: str = ""
    """Why not."""


@dataclass(frozen=True, kw_only=True)
class Observation(Fault):
    """A fault that shows without a replay of the step: in a hook, in how state is stored, or in the final weights."""

    action: Action
    """What is done about it, unless `on_fault` says otherwise."""
    remedy: Remedy
    """Whether a run that only warns does without that action. With `exception` the user's own ends the run anyway, and
    with `impossible` the run cannot go on."""
    done: tuple[str, ...] = ()
    """The lines that say what was done."""
    advice: tuple[str, ...] = ()
    """The lines that say what the user can do, if nothing was."""
    module: str = ""
    hook: str | None = None
    source: str | None = None
    dtype: str = "fp16"
    half_flop_share: float | None = None
    once: bool = False
    """Whether it is not counted again when a resumed run meets it."""


Finding = ScaleTooHigh | Harmless | Fault


def repair_of(finding: Finding | None) -> Repair | None:
    """Return the verified repair that `finding` carries, if any."""
    return finding.repair if isinstance(finding, PrecisionFault) else None


def fp32_symptom_of(finding: Finding) -> Symptom | None:
    """Return how the reference failed, or None if it did not."""
    return finding.fp32_symptom if isinstance(finding, OtherFault) else None
