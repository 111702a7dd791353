"""The plain records that the rules for suspects read. None of them holds a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._tracing import thresholds
from lightning_amp_guard._tracing.samples import SAMPLE, Comparison
from lightning_amp_guard._tracing.trace import Kind
from lightning_amp_guard._utils.formats import HALF

NOT_COMPARED = Comparison(*[0.0] * len(Comparison._fields))._replace(high=math.nan, low=math.nan)
"""Stands for the comparison of indices, integers and booleans, which are either right or wrong."""


@dataclass(eq=False)
class Result:
    """One output of one op that had a shadow."""

    site: Site
    order: int
    kind: Literal["values", "integer", "number", "choice", "order", "test"]
    index: int
    """Its place among the comparisons, or for the last three kinds among the regrets."""
    dtype: torch.dtype
    size: int
    parents: Sequence[Result]
    """The results whose shadows went into this one's."""
    feeders: tuple[str, ...]
    """The modules that last computed its inputs in 16 bits."""
    scaled: bool
    """It is multiplied by the loss scale, as gradients are."""
    matmul: bool
    pointwise: bool
    indexed: bool
    """The op took integer indices, or coordinates."""
    reduces: bool
    unary: bool
    after_unchecked: bool
    """An input descends from an fp16 op that had no shadow."""
    escapes: bool = False
    """An op has read it without its shadow."""
    feeds_matmul: bool = False
    feeds_backward: bool = False
    kept: bool = False
    """It outlives the step, as a buffer, an output or a Python number."""
    comes_back: bool = False
    """It is a Python number, and a later op has got the integer next to it as an argument."""
    ranked: bool = False
    """A metric collects it, or what is made of it element by element, and may rank those scores in `compute`."""

    @property
    def feeder(self) -> str:
        """The module that last computed these values in 16 bits."""
        return self.site.module if self.dtype in HALF or not self.feeders else self.feeders[0]


@dataclass(eq=False)
class Value(Result):
    """A copy of a result with what was measured of it, linked to the values that it came from and went into."""

    parents: Sequence[Value]
    measured: Comparison = NOT_COMPARED
    error: float = 0.0
    """Its relative distance from the shadow. For indices, integers and booleans it is 0 or 1."""
    overflowed: bool = False
    """The shadow is finite, and too large for the real value's fp16."""
    children: list[Value] = field(default_factory=list)
    origin: Value | None = None
    """For a tainted value, where the error began. None if there is an innocent reason for it."""
    cause: Kind | None = None
    """What went wrong at the origin."""

    @property
    def broken(self) -> bool:
        """Whether it is non-finite where its shadow is finite."""
        return self.measured.broken > 0

    @property
    def tainted(self) -> bool:
        """Whether it is far enough from its shadow for the rules to follow it."""
        return self.error > thresholds.TAINTED or self.broken or self.overflowed or self.has_ties

    @property
    def peak(self) -> float:
        """The shadow's largest magnitude. NaN or inf if it is not finite."""
        return max(self.measured.high, -self.measured.low)

    @property
    def sampled(self) -> int:
        """About how many of its elements were compared."""
        return min(self.size, SAMPLE)

    @property
    def typical(self) -> float:
        """The root mean square of the shadow."""
        return self.measured.wanted / math.sqrt(self.sampled)

    @property
    def absolute_error(self) -> float:
        """The root mean square of what the real value is off by."""
        return self.measured.difference / math.sqrt(self.sampled)

    @property
    def has_ties(self) -> bool:
        """Whether a metric may rank it, and many of its elements are equal where the shadow's are not."""
        return self.ranked and self.measured.tied > thresholds.TIED * self.sampled

    @property
    def is_noise(self) -> bool:
        """Whether it is zero by construction, so that all there is of it in 16 bits is rounding noise."""
        return self.measured.wanted < thresholds.ZERO * self.measured.got
