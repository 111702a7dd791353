"""Describing a suspect: what went wrong at its op, and which earlier op lost the digits."""

from __future__ import annotations

import math
from operator import attrgetter

from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._tracing import thresholds
from lightning_amp_guard._tracing.results import Value
from lightning_amp_guard._tracing.trace import Event
from lightning_amp_guard._utils.formats import HALF


def event_at(origin: Value) -> Event:
    """Return the event for the value at which an error began."""
    cause = origin.cause
    assert cause is not None
    event = Event(cause, origin.site, origin.order, feeders=origin.feeders)
    event.dtype = origin.dtype if origin.dtype in HALF else None
    if cause == "tie":
        event.lost_at = _cast_of_integers(origin)
    elif cause == "drift":
        event.lost_at = _magnified_rounding(origin)
    else:
        magnitude = origin.measured.high if cause == "overflow" else origin.peak
        event.magnitude = magnitude if magnitude and magnitude < math.inf else None
    if cause == "overflow" and not origin.overflowed:
        event.kind = "singular"  # The true result would have fitted.
    return event


def _cast_of_integers(value: Value) -> Site | None:
    """Return the cast of integers to 16 bits, such as timesteps, to which all the error of `value` goes back."""
    while not value.matmul:
        inexact = [parent for parent in value.parents if parent.error]
        if len(inexact) != 1:
            break
        value = inexact[0]
    return value.site if value.indexed and value.site.op == "_to_copy" else None


def _magnified_rounding(value: Value) -> Site | None:
    """Return the 16-bit op whose rounding error has grown into that of `value`, through pointwise ops and casts.

    It is None if there is no such op, or if that was exact or only passed on an error from another module.
    """
    source = value
    while source is value or source.dtype not in HALF:
        if not (source.parents and (source.pointwise or source.site.op == "_to_copy")):
            return None
        source = _worst_parent(source)
    while _hands_on(source) and not (source.pointwise or source.matmul):
        source = _worst_parent(source)  # It is only a copy or a selection.
    elsewhere = source.site.module != value.site.module
    return source.site if source.error and not (elsewhere and _hands_on(source)) else None


def _worst_parent(value: Value) -> Value:
    return max(value.parents, key=attrgetter("absolute_error"))


def _hands_on(value: Value) -> bool:
    """Return whether an input had most of the error of `value` already."""
    return any(parent.absolute_error > thresholds.HANDED_ON * value.absolute_error for parent in value.parents)
