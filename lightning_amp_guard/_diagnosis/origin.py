"""Reading traces: where a fault arose, and which modules are about to follow."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from lightning_amp_guard._incident import Cause
from lightning_amp_guard._replay.outcome import Outcome
from lightning_amp_guard._tracing.trace import Event, Trace
from lightning_amp_guard._utils.formats import FP16, LIKELY, is_mask

NEAR_LIMIT = FP16.largest / 2
_DRIFT = 0.1


def origin_in_fp32(trace: Trace) -> Event | None:
    """Return the event at which a replay that fails in fp32 first went wrong."""
    ranks = {"weight": 0, "data": 1, "singular": 2, "overflow": 2, "spread": 3, "raised": 4}
    return min(trace.blamed, key=lambda event: (ranks.get(event.kind, 5), event.order), default=None)


def precision_origin(failing: Trace, reference: Trace) -> Event | None:
    """Return the event that most likely made a 16-bit replay fail, or None if there is no candidate.

    Events that the `reference` lacks come first. In this order: one whose values reached the failure, an op that
    raised, an overflow that a later op hid, any other that reached the failure, and the first drift from fp32.
    """
    in_fp32_too = {event.site for event in reference.events if event.kind != "raised"}

    def is_new(event: Event) -> bool:
        return event.kind in ("overflow", "singular", "underflow") and event.site not in in_fp32_too

    def is_large_in_fp32(event: Event) -> bool:
        """Return whether the reference nears fp16's limit there too, so that no earlier fault is to blame.

        That is taken to hold for all scaled gradients.
        """
        return event.site.scaled or reference.module_peaks.get(event.site.module, 0.0) >= NEAR_LIMIT

    blamed = sorted(filter(is_new, failing.blamed), key=lambda event: (event.masklike, event.order))
    raised = next((event for event in failing.blamed if event.kind == "raised"), None)
    if blamed and not blamed[0].masklike and (blamed[0].kind != "overflow" or is_large_in_fp32(blamed[0])):
        return blamed[0]
    if raised and raised.site.op and not any(not event.masklike for event in blamed):
        return raised
    # An argmin, a clamp or a division may have hidden the overflow that started it.
    hidden = [event for event in failing.events if is_new(event) and not event.masklike]
    overflows = [event for event in hidden if event.kind == "overflow" and is_large_in_fp32(event)]
    if overflows and not (blamed and blamed[0].masklike):
        return overflows[0]
    if blamed or raised:
        return blamed[0] if blamed else raised
    drift = first_drift(failing, reference)
    before_drift = [event for event in hidden if drift is None or event.order <= drift.order]
    return next(iter(before_drift), drift) or origin_in_fp32(failing)


def suspected_origin(outcome: Outcome, reference: Trace) -> Event | None:
    """Return the event at which a replay with shadows went wrong. The trace's own is preferred, as it says more."""
    if not outcome.suspects or outcome.symptom not in (None, "output"):
        return precision_origin(outcome.trace, reference)
    suspect = outcome.suspects[0].event
    if suspect.kind == "singular":  # The samples have missed what led to it.
        return precision_origin(outcome.trace, reference) or suspect
    alike = (e for e in outcome.trace.events if e.kind == suspect.kind and e.site[1:4] == suspect.site[1:4])
    stats = outcome.trace.sites.get(suspect.site)
    own = replace(suspect, order=stats.order if stats else suspect.order)
    return min(alike, key=lambda event: (event.site.module != suspect.site.module, event.order), default=own)


def first_drift(failing: Trace, reference: Trace) -> Event | None:
    """Return an event for the first op whose sampled output, masks aside, lies far from the reference's."""
    for site, stats in failing.sites.items():
        wanted = reference.sites[site].sample if site in reference.sites else None
        if stats.sample is None or wanted is None or wanted.shape != stats.sample.shape:
            continue
        kept = wanted.isfinite() & ~is_mask(wanted, LIKELY)
        # Rounding noise around a true zero is no drift, so the size of the module's other values counts too.
        size = float(wanted[kept].double().norm()) + 1e-6 * min(reference.module_peaks[site.module], 1.0)
        if not float((stats.sample - wanted)[kept].double().norm()) <= _DRIFT * size:
            return Event("drift", site, stats.order, magnitude=stats.peak, feeders=stats.feeders)
    return None


def where_lost(origin: Event | None) -> Event | None:
    """Return the line that lost a value, in place of the later one that met it."""
    if origin is None or origin.lost_at is None or origin.lost_at.source == origin.site.source:
        return origin
    return replace(origin, kind="lossy", site=origin.lost_at, victim=origin.site)


def cause_of(origin: Event | None) -> Cause:
    """Return the cause that an incident gives for a fault that began at `origin`."""
    if origin is None:
        return "rounding"
    if origin.kind == "singular":
        return "underflow" if origin.met_zero else "rounding"
    causes: dict[str, Cause] = {"overflow": "overflow", "underflow": "underflow", "raised": "dtype"}
    return causes.get(origin.kind, "rounding")


def near_limit(failing: Trace, reference: Trace) -> set[str]:
    """Return the modules that compute in fp16 values which the reference shows beyond half of fp16's range."""
    return {
        site.module
        for site, stats in reference.sites.items()
        if stats.forced_peak >= NEAR_LIMIT and not site.scaled and site in failing.sites and failing.sites[site].in_fp16
    }


def twins(origin: Event, reference: Trace) -> set[str]:
    """Return the modules that run the same op on the same line, such as one layer's attention in every other layer."""
    same = [site for site in reference.sites if site.source == origin.site.source]
    return {site.module for site in [site for site in same if site.op == origin.site.op] or same}


def gradient_peaks(failing: Trace, reference: Trace, scale: float) -> dict[str, float]:
    """Return the largest unscaled gradient that each module handles in fp16. `scale` is that of the fp32 replay."""
    in_half = {site.module for site, stats in failing.sites.items() if stats.in_fp16}
    peaks: dict[str, float] = {}
    for site, stats in reference.sites.items():
        half = failing.sites[site].in_fp16 if site in failing.sites else site.module in in_half
        if site.scaled and half:
            peaks[site.module] = max(peaks.get(site.module, 0.0), stats.gradient_peak / scale)
    return peaks


def fitting_scale(peaks: dict[str, float], wide: Collection[str], top: float = 2.0**64) -> float:
    """Return `top` if the gradients of all but the `wide` modules fit at that scale, or else a power of two."""
    peak = max((peak for module, peak in peaks.items() if module not in wide), default=0.0)
    return top if peak * top < 0.95 * FP16.largest else min(2.0 ** math.floor(math.log2(NEAR_LIMIT / peak)), top)
