"""The record of one replay, op by op."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from lightning_amp_guard._ops.sites import Site

Kind = Literal[
    "data", "weight", "overflow", "singular", "underflow", "spread", "constant", "raised", "drift", "lossy", "tie"
]


@dataclass(eq=False)
class Event:
    """An op where something began.

    - `data`, `weight`: it read a non-finite value from the batch, or from a parameter.
    - `overflow`, `underflow`: its result fits fp32 but not the dtype that it has.
    - `singular`: it turns finite inputs into inf or NaN in any dtype, as 1/0 does.
    - `spread`: it turned inf into NaN.
    - `constant`: it was asked for inf, as masks do.
    - `raised`: it raised an exception.
    - `drift`: its result is the first that lies far from the fp32 replay's.
    - `lossy`: its result is close to fp32's, but lacks digits that its `victim` needs.
    - `tie`: it picks among, compares, or makes integers of values that 16 bits cannot tell apart.
    """

    kind: Kind
    site: Site
    order: int
    magnitude: float | None = None
    input_magnitude: float | None = None
    feeders: tuple[str, ...] = ()
    """The modules that last computed its inputs in 16 bits."""
    masklike: bool = False
    """All that it lost was large negative numbers, to -inf."""
    met_zero: bool = False
    consumer: str | None = None
    """For a cast that autocast made, the op that it was made for."""
    victim: Site | None = None
    dtype: torch.dtype | None = None
    """The half dtype that the op read or wrote."""
    lost_at: Site | None = None
    """For `singular`, the op that last rounded one of its inputs onto 0 or 1. For `tie` and `drift`, the one
    whose rounding it shows."""


@dataclass
class SiteStats:
    """What all calls of one site had in common."""

    order: int
    peak: float = 0.0
    """The largest finite output."""
    gradient_peak: float = 0.0
    """The largest finite output that grows with the loss scale, as a derivative's own factors do not."""
    input_peak: float = 0.0
    forced_peak: float = 0.0
    """The largest value that autocast would put in 16 bits here, even if all the inputs came in fp32."""
    half: bool = False
    in_fp16: bool = False
    feeders: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()
    """The events behind its first non-finite result."""
    sample: Tensor | None = None


@dataclass
class Kernel:
    """What the kernels that one module calls were given."""

    site: Site
    """The first of them."""
    dtypes: list[torch.dtype] = field(default_factory=list)
    """Those of their floating point tensors, in the order in which they got them."""
    makers: dict[Site, torch.dtype] = field(default_factory=dict)
    """The forward ops that made the 16-bit ones."""


@dataclass
class Trace:
    sites: dict[Site, SiteStats] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    flops: Counter[str] = field(default_factory=Counter)
    half_flops: Counter[str] = field(default_factory=Counter)
    matmuls: set[Site] = field(default_factory=set)
    """The sites that have FLOPs: matmuls, convolutions and attention."""
    in_tf32: set[str] = field(default_factory=set)
    """The modules that have such a site in fp32, where torch's settings let it drop bits."""
    kernels: dict[str, Kernel] = field(default_factory=dict)
    """By module, the code that works where no mode can see it."""
    refusals: list[Site] = field(default_factory=list)
    """The ops that have raised, though they may have been run again in another dtype."""
    draws_compiled: bool = False
    """Whether it drew random numbers in code that the real step runs compiled."""
    swallowed: tuple[Event, ...] = ()
    """The events whose bad values went into a choice, such as an argmax, and left only integers behind."""
    blamed: tuple[Event, ...] = ()
    """The events whose bad values reached the failure."""

    @functools.cached_property
    def module_peaks(self) -> dict[str, float]:
        """The largest finite input or output of each module's own ops. Read it only once the trace is complete."""
        peaks: dict[str, float] = {}
        for site, stats in self.sites.items():
            peaks[site.module] = max(peaks.get(site.module, 0.0), stats.peak, stats.input_peak)
        return peaks

    @property
    def half_flop_share(self) -> float:
        total = self.flops.total()
        return self.half_flops.total() / total if total else 1.0
