"""Making one finding out of those of all ranks."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from lightning_amp_guard.diagnosis.finding import Finding
from lightning_amp_guard.incident import listing, module_name
from lightning_amp_guard.plan import merge


def combine(findings: Mapping[int, Finding]) -> Finding:
    """One verdict from the findings by rank. A rank that failed only through another's values has found nothing."""
    faults = {rank: finding for rank, finding in findings.items() if finding.cause not in (None, "unknown")}
    if not faults:
        unknown = next((finding for finding in findings.values() if finding.cause), None)
        return unknown or min(findings.values(), key=lambda finding: finding.helps_down_to or 0.0)
    repairs = [finding.repair for finding in faults.values() if finding.repair is not None]
    if not repairs:
        parts = [finding.bad_parts for finding in faults.values() if finding.bad_parts is not None]
        return replace(
            _first_of(faults),
            bad_parts=frozenset().union(*parts) if len(parts) == len(faults) else None,
            any_gradient=any(finding.any_gradient for finding in findings.values()),
        )
    # What cannot be repaired shows again when the step is redone, and gets an incident of its own.
    repair = replace(
        repairs[0],
        plan=merge(*(repair.plan for repair in repairs)),
        scale=min(repair.scale for repair in repairs),
        error=max(repair.error or 0.0 for repair in repairs),
        half_flop_share=min(repair.half_flop_share for repair in repairs),
    )
    return replace(_first_of({rank: fault for rank, fault in faults.items() if fault.repair}), repair=repair)


def on_ranks(ranks: Collection[int]) -> str:
    return f"on rank{'s' * (len(ranks) > 1)} {listing(map(str, sorted(ranks)))}"


def seen_on(finding: Finding, ranks: Collection[int]) -> Finding:
    return replace(finding, notes=(*finding.notes, f"it arose {on_ranks(ranks)}"))


def _first_of(faults: Mapping[int, Finding]) -> Finding:
    """The lowest rank's finding, with a line for each other place that failed."""
    places: dict[str | None, list[int]] = {}
    for rank, finding in faults.items():
        places.setdefault(finding.origin.site.module if finding.origin else None, []).append(rank)
    (_, ranks), *others = places.items()
    first = seen_on(faults[ranks[0]], ranks)
    notes = [f"{'the step' if path is None else module_name(path)} failed too, {on_ranks(at)}" for path, at in others]
    return replace(first, notes=(*first.notes, *notes))
