"""Reading the shadows of a step: which wrong values matter, and whether a lower loss scale would help.

Healthy steps are full of values that are wrong and do no harm: the gradient of a bias before a norm is all rounding
noise, a mask overflows, a tiny term flushes to zero. So an error counts by where it began and by what it reaches.
This module walks over a step's results, and asks the tables of `rules.py` about each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._tracing import rules, thresholds
from lightning_amp_guard._tracing.blame import event_at
from lightning_amp_guard._tracing.results import Result, Value
from lightning_amp_guard._tracing.samples import Comparison
from lightning_amp_guard._tracing.trace import Event
from lightning_amp_guard._utils.formats import BF16, FP16, HALF, unmasked_peak


class Suspect(NamedTuple):
    """The op where an error that matters began."""

    event: Event
    size: float
    """How bad it is, for telling later whether it has grown."""
    only_gradients: bool = False
    """It is rounding that reaches nothing else. At an optimum, where gradients vanish, any rounding does that."""


class Reading:
    """The results of one step, in its order, with the comparisons and regrets that `Samples.read` gave for them."""

    def __init__(self, results: list[Result], comparisons: list[Comparison], regrets: list[float]) -> None:
        self._values: list[Value] = []
        for result in results:
            value = Value(**vars(result))
            value.parents = [self._values[parent.order] for parent in result.parents]
            self._values.append(value)
            for parent in value.parents:
                parent.children.append(value)
            _measure(value, comparisons, regrets)
            if value.tainted:
                _find_origin(value)

    def suspects(self, negligible: float = math.inf) -> list[Suspect]:
        """Return one suspect for each site where a harmful error began, in the order of the step.

        `negligible` is the size, with the loss scale, below which no gradient counts.
        """
        scaled = [value for value in self._values if value.scaled]
        of_loss = itertools.takewhile(lambda value: not value.matmul, scaled)
        inputs = [*(v for v in of_loss if v.size > 1 and not v.reduces), *(v for v in scaled if v.feeds_matmul)]
        sizes = rules.GradientSizes(_largest(v for v in scaled if v.matmul), _largest(inputs), negligible)
        found: dict[Site, Suspect] = {}
        for value in self._values:
            if (origin := value.origin) is None:
                continue
            harmful = rules.gradient_does_harm(value, sizes) if value.scaled else rules.does_harm(value)
            if harmful:
                site = origin.site
                if site not in found:
                    size = origin.peak if origin.overflowed else max(value.error, thresholds.WRONG)
                    found[site] = Suspect(event_at(origin), size, only_gradients=True)
                if not _is_rounding_in_gradients(value, origin):
                    found[site] = found[site]._replace(only_gradients=False)
        return sorted(found.values(), key=lambda suspect: suspect.event.order)

    def errors(self) -> dict[str, float]:
        """Return the largest relative error among each module's forward results, leaving out the innocent ones."""
        worst: dict[str, float] = {}
        for value in self._values:
            site = value.site
            if site.phase == "forward" and value.kind == "values" and (value.origin or not value.tainted):
                worst[site.module] = max(worst.get(site.module, 0.0), value.error)
        return worst

    def peaks(self) -> dict[str, float]:
        """Return the largest value that 16 bits had to hold among each module's forward results, masks aside."""
        largest: dict[str, float] = {}
        for value in self._values:
            peak, site = unmasked_peak(value.measured.low, value.measured.high), value.site
            # The search for a minimum is masked with finfo.max.
            if site.phase == "forward" and value.dtype in HALF and peak < BF16.largest and peak != FP16.largest:
                largest[site.module] = max(largest.get(site.module, 0.0), peak)
        return largest

    @property
    def gradient_peak(self) -> float:
        """The largest finite value that fp16 had to hold of the scaled gradients."""
        scaled = [value for value in self._values if value.scaled and value.dtype == torch.float16]
        return max((value.peak for value in scaled if value.peak < math.inf), default=0.0)

    def backing_off_helps(self) -> bool | None:
        """Return whether the first bad gradient is merely too large, or None if no op that had a shadow saw one."""
        return next((helps for helps in map(rules.backing_off_helps, self._values) if helps is not None), None)


class Screen(NamedTuple):
    """Which suspects count."""

    negligible: float = math.inf
    """True gradients above this move their weights at full speed, as under Adam, however small beside the others."""
    dismissed: Mapping[Site, float] = {}
    """Sites that replays have found harmless, with how bad they were. They count again once they have grown."""

    def suspects(self, reading: Reading, scale: float) -> list[Suspect]:
        """Return the suspects of a step that ran at the loss scale `scale`, without those that stay dismissed."""
        found = reading.suspects(self.negligible * scale)
        return [s for s in found if s.size > thresholds.GROWTH * self.dismissed.get(s.event.site, 0.0)]


def _largest(values: Iterable[Value]) -> float:
    return max((value.typical for value in values), default=0.0)


def _measure(value: Value, comparisons: list[Comparison], regrets: list[float]) -> None:
    """Fill in how far `value` is from its shadow."""
    if value.kind == "integer":
        value.error = float(rules.are_wrong_integers(value, comparisons[value.index]))
    elif value.kind == "number":
        measured = comparisons[value.index]
        is_count = measured.high.is_integer() and abs(measured.high) < thresholds.LARGEST_COUNT
        value.error = float((value.comes_back or is_count) and rules.are_wrong_integers(value, measured))
    elif value.kind != "values":
        value.error = float(rules.is_wrong_choice(value.kind, regrets[value.index]))
    else:
        value.measured = measured = comparisons[value.index]
        value.error = measured.difference / max(measured.wanted, measured.got) if measured.difference else 0.0
        if value.indexed and thresholds.NORMAL < value.peak < thresholds.HIGHEST_PEAK:
            # An op that adds into chosen places can saturate in one of them, which the sample would miss.
            value.error = max(value.error, abs(1 - measured.peak / value.peak))
        # Large values that are all negative are a mask, unless they are gradients.
        largest = value.peak if value.scaled else measured.high
        value.overflowed = value.dtype == torch.float16 and FP16.largest < largest < math.inf


def _find_origin(value: Value) -> None:
    """Fill in where the error of a tainted value began, and why. Of several, an overflow wins, then the first."""
    cause = rules.cause_at(value)
    if cause == "inherited":
        origins = [parent.origin for parent in value.parents if parent.origin is not None]
        value.origin = min(origins, key=lambda origin: (origin.cause != "overflow", origin.order))
        value.cause = value.origin.cause
    elif cause is not None:
        value.origin, value.cause = value, cause


def _is_rounding_in_gradients(value: Value, origin: Value) -> bool:
    """Return whether the harm at `value` is rounding that only gradients see, the step's own too, as for a penalty."""
    only_backward_reads = value.feeds_backward and not (value.feeds_matmul or value.kept)
    in_gradients = value.scaled or only_backward_reads or origin.site.phase == "backward"
    return value.cause == "drift" and value.kind == "values" and in_gradients
