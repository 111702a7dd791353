"""What the tracer knows of the values in a tensor, and how it finds out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._tracing.trace import Event
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import unmasked_peak
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.tensors import is_measurable
from lightning_amp_guard._utils.tree import tensors_in

_MOST_EVENTS = 8
_PARTS = 8


class ValueStats(NamedTuple):
    """What is known of the values in one storage. `low` and `high` leave non-finite values out."""

    low: float = 0.0
    high: float = 0.0
    bad: frozenset[str] = frozenset()
    """Which of "nan", "inf" and "-inf" occur."""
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
        return unmasked_peak(self.low, self.high)


def extremes(tensor: Tensor, *, wait: bool) -> Tensor:
    """Return a vector of the least and the largest finite value, followed by any NaN, inf or -inf in `tensor`.

    Finite values may follow too. If it may `wait` for the device, a finite tensor takes one pass, and no tensor takes
    much memory.
    """
    tensor = tensor.detach()
    plain = torch.aminmax(tensor)
    if wait and all(map(math.isfinite, (bounds := torch.stack(plain)).tolist())):
        return bounds
    longest = max(range(tensor.ndim), key=tensor.size, default=None)
    finite: list[Tensor] = []
    rest = [plain.max]
    for part in tensor.chunk(_PARTS, longest) if wait and longest is not None else [tensor]:
        part = part.nan_to_num(0.0, math.inf, -math.inf)
        rest += torch.aminmax(part)
        finite += torch.aminmax(part.nan_to_num_(0.0, 0.0, 0.0))
    return torch.stack([*(torch.aminmax(torch.stack(finite)) if wait else finite), *rest])


def worst_of(measured: list[list[float]]) -> ValueStats | None:
    """Return the stats of the worst tensor, given the `extremes` of each: non-finite first, then by magnitude."""
    results = [
        ValueStats(low, high, frozenset(str(value) for value in rest if not math.isfinite(value)))
        for low, high, *rest in measured
    ]
    return max(results, key=lambda facts: (bool(facts.bad), facts.peak), default=None)


def extremes_in_fp32(op: Op, *, wait: bool) -> list[Tensor]:
    """Return the `extremes` of what an op that has just run gives in fp32, or none if that cannot be had."""
    # A write has replaced an input by now. Attention in fp32 may need memory in the square of the sequence.
    if not op.can_run_twice or op.info.written or "attention" in op.info.name:
        return []
    try:
        output = op.in_fp32(on_copies=True).run()
        return [extremes(tensor, wait=wait) for tensor in tensors_in(output) if is_measurable(tensor)]
    except RuntimeError as error:
        raise_if_interrupt(error)
        if is_out_of_memory(error) and not wait:
            raise  # A trace that waits needs less memory.
        return []


def feeders_of(facts: list[ValueStats]) -> tuple[str, ...]:
    """Return the modules that last computed these values in 16 bits: those of the 16-bit ones, if there are any."""
    nearest = [fact for fact in facts if fact.half] or facts
    return tuple(dict.fromkeys(fact.feeder for fact in nearest if fact.feeder is not None))


def merge_events(groups: Iterable[Iterable[Event]]) -> tuple[Event, ...]:
    """Return the earliest few distinct events of all groups. Those of masks are dropped first."""
    events = {event for group in groups for event in group}
    ranked = sorted(events, key=lambda event: (event.kind == "constant" or event.masklike, event.order))
    return tuple(ranked[:_MOST_EVENTS])
