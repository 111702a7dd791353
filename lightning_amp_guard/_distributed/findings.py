"""Making one finding out of those of all ranks. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from lightning_amp_guard._diagnosis.finding import Fault, Finding, OtherFault, PrecisionFault, ScaleTooHigh, Undiagnosed
from lightning_amp_guard._incident import Incident, on_ranks
from lightning_amp_guard._plan import merge
from lightning_amp_guard._plan.paths import dtype_at

F = TypeVar("F", bound=Fault)


def combine(findings: Mapping[int, Finding]) -> Finding:
    """Return one finding from those by rank. A rank that failed only through another's values has found nothing."""
    faults = {rank: found for rank, found in findings.items() if isinstance(found, (PrecisionFault, OtherFault))}
    if not faults:
        unknown = next((found for found in findings.values() if isinstance(found, Undiagnosed)), None)
        routine = [found for found in findings.values() if isinstance(found, ScaleTooHigh)]
        return unknown or min(routine, key=lambda found: found.helps_down_to or 0.0, default=findings[min(findings)])
    # What cannot be repaired shows again when the step is redone, and gets an incident of its own.
    mendable = {rank: fault for rank, fault in faults.items() if isinstance(fault, PrecisionFault) and fault.repair}
    if repairs := [fault.repair for fault in mendable.values() if fault.repair]:
        plan, errors = merge(*(repair.plan for repair in repairs)), [repair.error for repair in repairs]
        shares = [
            sum(v for path, v in r.half_flops.items() if dtype_at(plan, path) != torch.float32)
            if r.half_flops
            else r.half_flop_share
            for r in repairs
        ]
        repair = replace(
            repairs[0],
            plan=plan,
            scale=min(repair.scale for repair in repairs),
            error=None if None in errors else max(error or 0.0 for error in errors),
            half_flop_share=min(shares),
            without_tf32=frozenset().union(*(repair.without_tf32 for repair in repairs)),
        )
        return replace(_first_of(mendable), repair=repair)
    first = _first_of(faults)
    if not isinstance(first, OtherFault):
        return first
    others = [fault for fault in faults.values() if isinstance(fault, OtherFault)]
    parts = [fault.bad_parts for fault in others if fault.bad_parts is not None]
    return replace(
        first,
        bad_parts=frozenset().union(*parts) if len(parts) == len(faults) else None,
        any_gradient=len(others) < len(findings) or any(fault.any_gradient for fault in others),
    )


def _first_of(faults: Mapping[int, F]) -> F:
    """Return the lowest rank's finding, with the other places that failed."""
    places: dict[str | None, tuple[int, ...]] = {}
    for rank, fault in faults.items():
        module = fault.origin.site.module if fault.origin else None
        places[module] = (*places.get(module, ()), rank)
    (_, ranks), *others = places.items()
    return replace(faults[ranks[0]], arose_on=ranks, elsewhere=tuple(others))


def located(held: Iterable[tuple[int, Hashable, Incident]]) -> list[Incident]:
    """From each rank's incidents with a key for their fault, return one for each fault that says where it arose."""
    faults: dict[Hashable, tuple[Incident, set[int]]] = {}
    for rank, key, incident in held:
        faults.setdefault(key, (incident, set()))[1].add(rank)
    return [replace(first, details=(*first.details, f"it arose {on_ranks(ranks)}")) for first, ranks in faults.values()]
