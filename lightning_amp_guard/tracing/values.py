"""What the tracer knows of the values in a tensor, and how it finds out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard.base.formats import HALF
from lightning_amp_guard.base.tensors import is_measurable
from lightning_amp_guard.base.tree import map_tensors, tensors_in
from lightning_amp_guard.tracing.sites import Site
from lightning_amp_guard.tracing.trace import Event

_MOST_EVENTS = 8


class ValueStats(NamedTuple):
    """What is known of the values in one storage. `low` and `high` leave non-finite values out."""

    low: float = 0.0
    high: float = 0.0
    bad: frozenset[str] = frozenset()
    events: tuple[Event, ...] = ()
    feeder: str | None = None
    half: torch.dtype | None = None
    lost_at: Site | None = None
    """The op that last rounded the largest or the least of them onto 0 or 1, if no matmul has mixed them since."""

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)

    @property
    def unmasked_peak(self) -> float:
        """Large values that are all negative are taken for a mask."""
        return self.peak if self.high > self.peak / 64 else self.high


def measure(tensor: Tensor) -> ValueStats:
    low, high = torch.stack(torch.aminmax(tensor.detach())).tolist()
    if math.isfinite(low) and math.isfinite(high):
        return ValueStats(low, high)
    tests = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    bad = frozenset(name for name, test in tests.items() if test(tensor).any())
    return measure(tensor.detach().nan_to_num(0.0, 0.0, 0.0))._replace(bad=bad)


def in_float32(op: Any, args: Any, kwargs: Any) -> ValueStats | None:
    """What an op gives on the same inputs in fp32, if it can be run a second time."""
    if op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags or "batch_norm" in op.__name__:
        return None
    args, kwargs = map_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF else tensor, (args, kwargs))
    try:
        output = op(*args, **{key: torch.float32 if value in HALF else value for key, value in kwargs.items()})
    except RuntimeError:
        return None
    results = [measure(tensor) for tensor in tensors_in(output) if is_measurable(tensor)]
    return max(results, key=lambda facts: (bool(facts.bad), facts.peak), default=None)


def feeders_of(facts: list[ValueStats]) -> tuple[str, ...]:
    nearest = [fact for fact in facts if fact.half] or facts
    return tuple(dict.fromkeys(fact.feeder for fact in nearest if fact.feeder is not None))


def merge_events(groups: Iterable[Iterable[Event]]) -> tuple[Event, ...]:
    """The events of all groups, cut to the earliest few. Masks are the first to go."""
    events = {event for group in groups for event in group}
    ranked = sorted(events, key=lambda event: (event.kind == "constant" or event.masklike, event.order))
    return tuple(ranked[:_MOST_EVENTS])
