"""Reading the shadows of a step: which wrong values matter, and whether a lower loss scale would help.

Healthy steps are full of values that are wrong and do no harm: the gradient of a bias before a norm is all rounding
noise, a mask overflows, a tiny term flushes to zero. So an error counts by where it began and by what it reaches.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from lightning_amp_guard._tracing.samples import SAMPLE, Comparison
from lightning_amp_guard._tracing.sites import Site
from lightning_amp_guard._tracing.trace import Event, Kind
from lightning_amp_guard._utils.formats import FP16, HALF

_TAINTED = 0.05
"""The relative error from which a value is followed. Healthy ResNets and transformers stay below 0.01."""
_WRONG = 0.2
_BLOWN_UP = 10
_UNEQUAL = 0.3
_REGRETS = {"choice": 0.02, "order": 0.1, "test": _UNEQUAL}
_SUBNORMAL = 1e-6
_NORMAL = 1e-4
_SIZEABLE = 0.1
_FEW = 8
_GROWTH = 3


@dataclass(eq=False)
class Result:
    """One output of one op that had a shadow."""

    site: Site
    order: int
    kind: Literal["values", "integer", "choice", "order", "test"]
    index: int
    """Its place among the comparisons, or for the last three kinds among the regrets."""
    dtype: torch.dtype
    size: int
    parents: list[Result]
    """The results whose shadows went into this one's."""
    feeders: tuple[str, ...]
    scaled: bool
    matmul: bool
    pointwise: bool
    indexed: bool
    reduces: bool
    unary: bool
    after_unchecked: bool
    escapes: bool = False
    """An op has read it without its shadow."""
    feeds_matmul: bool = False
    feeds_backward: bool = False
    kept: bool = False

    @property
    def feeder(self) -> str:
        """The module that last computed these values in 16 bits."""
        return self.site.module if self.dtype in HALF or not self.feeders else self.feeders[0]


class Suspect(NamedTuple):
    """The op where an error that matters began."""

    event: Event
    size: float
    """How bad it is, for telling later whether it has grown."""
    only_gradients: bool = False
    """It is rounding that reaches nothing else. At an optimum, where gradients vanish, any rounding does that."""


@dataclass(eq=False)
class _Value:
    """A result, with what was measured of it."""

    result: Result
    error: float
    broken: bool = False
    overflowed: bool = False
    typical: float = 0.0
    """The root mean square of the shadow."""
    measured: Comparison | None = None
    origin: _Value | None = None
    """For a tainted value, where the error began. None if there is an innocent reason for it."""
    cause: Kind = "drift"
    parents: list[_Value] = field(default_factory=list)
    children: list[_Value] = field(default_factory=list)

    @property
    def tainted(self) -> bool:
        return self.error > _TAINTED or self.broken or self.overflowed

    @property
    def peak(self) -> float:
        """The shadow's largest magnitude. NaN or inf if it is not finite."""
        return math.nan if self.measured is None else max(self.measured.high, -self.measured.low)


class Reading:
    def __init__(self, results: list[Result], comparisons: list[Comparison], regrets: list[float]) -> None:
        self._values = [_measured(result, comparisons, regrets) for result in results]
        for value in self._values:
            value.parents = [self._values[parent.order] for parent in value.result.parents]
            for parent in value.parents:
                parent.children.append(value)
            if value.tainted:
                _trace_back(value, value.parents)

    def suspects(self, negligible: float = math.inf) -> list[Suspect]:
        """In the order of the step. `negligible` is the size, with the loss scale, below which no gradient counts."""
        gradients = (value.typical for value in self._values if value.result.scaled and value.result.matmul)
        largest = max(gradients, default=0.0)
        found: dict[Site, Suspect] = {}
        for value in self._values:
            origin = value.origin
            if origin is None or (origin.result.site in found and not found[origin.result.site].only_gradients):
                continue
            if _matters_in_backward(value, largest, negligible) if value.result.scaled else _matters(value):
                suspect = _suspect(origin, value)
                first = found.get(origin.result.site, suspect)
                found[origin.result.site] = first._replace(only_gradients=suspect.only_gradients)
        return sorted(found.values(), key=lambda suspect: suspect.event.order)

    def errors(self) -> dict[str, float]:
        """The largest relative error among each module's forward results, leaving out those that mean nothing."""
        worst: dict[str, float] = {}
        for value in self._values:
            site = value.result.site
            if site.phase == "forward" and value.result.kind == "values" and (value.origin or not value.tainted):
                worst[site.module] = max(worst.get(site.module, 0.0), value.error)
        return worst

    @property
    def gradient_peak(self) -> float:
        """The largest finite value that fp16 had to hold of the scaled gradients."""
        scaled = [value for value in self._values if value.result.scaled and value.result.dtype == torch.float16]
        return max((value.peak for value in scaled if value.peak < math.inf), default=0.0)

    def backing_off_helps(self) -> bool | None:
        """Whether the first bad gradient is merely too large. None if no op that had a shadow saw one."""
        for value in self._values:
            result = value.result
            if not result.scaled:
                if value.overflowed and result.site.phase == "backward":
                    return False  # As in a second derivative, it is as large at any scale.
            elif result.kind == "values" and (value.broken or value.overflowed or not value.peak < math.inf):
                inputs = [parent for parent in value.parents if not parent.result.scaled]
                if any(given.origin and given.origin.cause == "underflow" for given in inputs):
                    return False  # It may have divided by that zero, which fails at any scale.
                # At the root of 0 the shadow is not finite either.
                return value.overflowed or (result.after_unchecked and not value.peak < math.inf)
        return None


class Screen(NamedTuple):
    """Which suspects count."""

    negligible: float = math.inf
    """True gradients above this move their weights at full speed, as under Adam, however small beside the others."""
    dismissed: Mapping[Site, float] = {}
    """Sites that have been looked into, with how bad they were. They count again once they have grown."""

    def suspects(self, reading: Reading, scale: float) -> list[Suspect]:
        found = reading.suspects(self.negligible * scale)
        return [suspect for suspect in found if suspect.size > _GROWTH * self.dismissed.get(suspect.event.site, 0.0)]


def _measured(result: Result, comparisons: list[Comparison], regrets: list[float]) -> _Value:
    if result.kind in _REGRETS:
        return _Value(result, float(regrets[result.index] > _REGRETS[result.kind]))
    measured, count = comparisons[result.index], min(result.size, SAMPLE)
    if result.kind == "integer":
        # Among a few values, some may fall on the other side of a whole number by chance, and are then off by one.
        telling = count >= _FEW or measured.difference**2 > 2 * measured.unequal
        if result.dtype.itemsize == 1:  # Pixels and quantized values bear being off by a level or two.
            telling &= measured.difference > _WRONG * measured.wanted
        share = _TAINTED if any(_skips_integers(parent, comparisons) for parent in result.parents) else _UNEQUAL
        return _Value(result, float(telling and measured.unequal > share * count))
    error = measured.difference / max(measured.wanted, measured.got) if measured.difference else 0.0
    peak = max(measured.high, -measured.low)
    if result.indexed and _NORMAL < peak < FP16.largest / 2:
        error = max(error, abs(1 - measured.peak / peak))
    # Large values that are all negative are a mask, unless they are gradients.
    overflowed = result.dtype == torch.float16 and FP16.largest < (peak if result.scaled else measured.high) < math.inf
    return _Value(result, error, measured.broken > 0, overflowed, measured.wanted / math.sqrt(count), measured)


def _skips_integers(result: Result, comparisons: list[Comparison]) -> bool:
    """Whether the values are so large that their dtype cannot hold each integer, as from 256 on in bf16."""
    if result.dtype not in HALF:
        return False
    measured = comparisons[result.index]
    return max(measured.high, -measured.low) * torch.finfo(result.dtype).eps > 2


def _trace_back(value: _Value, parents: list[_Value]) -> None:
    tainted = [parent for parent in parents if parent.tainted]
    origins = [parent.origin for parent in tainted if parent.origin is not None]
    if origins and not (value.overflowed and all(origin.cause != "overflow" for origin in origins)):
        value.origin = min(origins, key=lambda origin: (origin.cause != "overflow", origin.result.order))
    elif value.overflowed or value.broken:
        value.origin, value.cause = value, "overflow"
    elif not tainted and value.measured is None:
        value.origin, value.cause = value, "tie"
    elif not tainted and value.measured is not None:
        flushed = value.result.dtype == torch.float16 and value.typical < _SUBNORMAL
        if flushed and value.measured.got <= 2 * value.measured.wanted:
            value.origin, value.cause = value, "underflow"
        elif not _is_innocent(value, value.measured, parents):
            value.origin = value
    elif tainted and _outlives_zero(value, tainted):
        value.origin = value


def _outlives_zero(value: _Value, tainted: list[_Value]) -> bool:
    """Whether noise around a true zero has gone into a value that is not zero, as into the exp of a log-ratio."""
    result, measured = value.result, value.measured
    if measured is None or result.site.phase != "forward" or not result.pointwise or _is_zero(measured):
        return False
    # Noise that has been blown up, as by a division by its own spread, is still noise.
    most = _absolute_error(value) / _BLOWN_UP
    return all(parent.measured and _is_zero(parent.measured) and _absolute_error(parent) > most for parent in tainted)


def _is_zero(measured: Comparison) -> bool:
    """Whether the value is zero by construction, so that all there is of it in 16 bits is noise."""
    return measured.wanted < 0.02 * measured.got


def _is_innocent(value: _Value, measured: Comparison, parents: list[_Value]) -> bool:
    """Whether a relative error that begins here says nothing, as the value is zero by construction or meets a step."""
    result = value.result
    if _is_zero(measured):
        return True
    if result.indexed or any(parent.error > _TAINTED / 2 for parent in parents):
        return False
    if result.size == 1 or (result.reduces and not result.matmul):
        return True  # A sum is as good as its terms.
    return result.pointwise and measured.common_difference < _TAINTED * measured.wanted


def _matters(value: _Value) -> bool:
    result, origin = value.result, value.origin
    assert origin is not None
    if result.kind != "values":
        return True
    if value.broken or origin.cause == "overflow":
        # Only an op that makes the right thing of it, as a sigmoid does of inf, clears it. A division by inf does not.
        seen = all(child.result.size == result.size or child.result.size <= SAMPLE for child in value.children)
        wiped = origin.overflowed and any(child.measured and child.measured.zeroed for child in value.children)
        cleared = value.broken and value.children and seen and not wiped
        return not cleared or result.escapes or result.kept or result.feeds_matmul
    if value.error < _WRONG:
        return False
    stored = result.kept or any(child.result.kept for child in value.children)
    if origin.cause == "underflow":
        return value.typical > _NORMAL or (result.kept and result.size > 1)
    if result.feeds_matmul:
        return True
    # Two runs of one network differ by exactly 0, and their shadows by the rounding of one of them.
    # So does a ratio of theirs from 1, but what is lost beside a large constant is no such noise.
    beside_constant = origin.result.unary and origin.typical > _SIZEABLE
    if origin.measured is not None and not origin.measured.got and not beside_constant:
        return False
    lasts = all(child.tainted or child.result.reduces or child.result.scaled for child in value.children)
    return stored or (result.feeds_backward and lasts)


def _matters_in_backward(value: _Value, largest: float, negligible: float) -> bool:
    assert value.origin is not None
    if not value.result.matmul or value.error < _WRONG or value.origin.cause == "overflow":
        return False
    if value.origin.cause == "underflow" and value.typical > negligible:
        return True
    exact_zero = value.origin.cause == "drift" and value.origin.measured and not value.origin.measured.got
    return value.error * value.typical > 0.1 * largest and not exact_zero


def _rounded_integers(value: _Value) -> Site | None:
    """The cast of integers to 16 bits, such as timesteps or positions, to which all the error of `value` goes back."""
    while len(inexact := [parent for parent in value.parents if parent.error]) == 1 and not value.result.matmul:
        value = inexact[0]
    return value.result.site if value.result.indexed and value.result.site.op == "_to_copy" else None


def _magnified(value: _Value) -> Site | None:
    """The op whose rounding a pointwise op has magnified, as it cannot be that far off itself."""
    source = value
    while source is value or source.result.dtype not in HALF:
        if not (source.parents and (source.result.pointwise or source.result.site.op == "_to_copy")):
            return None
        source = max(source.parents, key=_absolute_error)
    while _hands_on(source) and not (source.result.pointwise or source.result.matmul):
        source = max(source.parents, key=_absolute_error)  # It is only a copy or a selection.
    elsewhere = source.result.site.module != value.result.site.module
    return source.result.site if source.error and not (elsewhere and _hands_on(source)) else None


def _absolute_error(value: _Value) -> float:
    """The root mean square of what the real value is off by."""
    return value.measured.difference / math.sqrt(min(value.result.size, SAMPLE)) if value.measured else 0.0


def _hands_on(value: _Value) -> bool:
    """Whether an input had most of the error of `value` already."""
    return any(2 * _absolute_error(parent) > _absolute_error(value) for parent in value.parents)


def _suspect(origin: _Value, witness: _Value) -> Suspect:
    result = origin.result
    magnitude = origin.peak if origin.cause != "overflow" else origin.measured and origin.measured.high
    known = origin.cause in ("overflow", "underflow") and magnitude and magnitude < math.inf
    cause: Kind = "singular" if origin.cause == "overflow" and not origin.overflowed else origin.cause
    event = Event(cause, result.site, result.order, magnitude if known else None, feeders=result.feeders)
    event.dtype = result.dtype if result.dtype in HALF else None
    event.lost_at = _rounded_integers(origin) if cause == "tie" else _magnified(origin) if cause == "drift" else None
    reached = witness.result
    in_forward = not reached.scaled and (reached.feeds_matmul or reached.kept or not reached.feeds_backward)
    size = origin.peak if origin.overflowed else max(witness.error, _WRONG)
    in_gradients = not in_forward or result.site.phase == "backward"  # The step's own too, as for a penalty.
    return Suspect(event, size, cause == "drift" and reached.kind == "values" and in_gradients)
