"""Putting a finding into words."""

from __future__ import annotations

import torch
from torch import nn

from lightning_amp_guard.diagnosis.finding import Finding, Repair
from lightning_amp_guard.incident import FP16_MAX, Action, Incident, counted, figure, listing, module_name
from lightning_amp_guard.plan import Plan, uses_fp16
from lightning_amp_guard.plan.modules import named_modules
from lightning_amp_guard.plan.paths import dtype_at, is_within
from lightning_amp_guard.tracing.trace import Event


def to_incident(
    finding: Finding, model: nn.Module, *, step: int, stage: str, action: Action, outcome: tuple[str, ...]
) -> Incident:
    """`outcome` holds the lines that say what was done."""
    origin, repair = finding.origin, finding.repair
    module = dict(named_modules(model)).get(origin.site.module) if origin else None
    lines = [*([_what_happened(origin, finding)] if origin else []), *finding.notes]
    for other in repair.also if repair else ():
        lines.append(f"behind that, in {module_name(other.site.module)}: {_what_happened(other, finding)}")
    lines += outcome
    if finding.replays:
        lines[-1] += f" ({counted(finding.replays, 'replay')})"
    return Incident(
        step=step,
        stage=stage,
        cause=finding.cause or "unknown",
        action=action,
        module=origin.site.module if origin else None,
        module_type=None if module is None else type(module).__name__,
        phase=origin.site.phase if origin else None,
        op=(origin.consumer or origin.site.op) if origin else None,
        source=origin.site.source if origin else None,
        magnitude=origin.magnitude if origin else None,
        input_magnitude=origin.input_magnitude if origin else None,
        plan=repair.plan if repair else Plan(),
        error=repair.error if repair else None,
        half_flop_share=repair.half_flop_share if repair else None,
        replays=finding.replays,
        details=tuple(lines),
    )


def _what_happened(origin: Event, finding: Finding) -> str:
    if origin.kind == "raised" and origin.site.op is None and finding.fp32_symptom is None:
        return f"{origin.site.source or 'the step'} raises under autocast, and runs in fp32"
    op = "a cast" if origin.site.op == "_to_copy" else origin.site.op or "the code"
    op = f"an input of {origin.consumer}" if origin.consumer else op
    where = op + (f" at {origin.site.source}" if origin.site.source else "")
    size = figure(origin.magnitude) if origin.magnitude else None
    if origin.kind == "overflow" and size:
        verb = "has reached" if origin.magnitude and origin.magnitude < FP16_MAX else "reaches"
        sign = "-" if origin.masklike else ""
        return f"{where} {verb} {sign}{size} in fp32; fp16 ends at 65504"
    if origin.victim is not None:
        return f"{where} rounds away digits that {origin.victim.op} in {module_name(origin.victim.module)} needs"
    if origin.kind == "singular" and finding.fp32_symptom is None:
        return f"{where} meets a value that fp16 rounded " + ("to zero" if origin.met_zero else "out of its domain")
    return {
        "overflow": f"{where} overflows" + " fp32 too" * (finding.fp32_symptom is not None),
        "singular": f"{where} turns finite values into NaN or inf" + ", and one of them is zero" * origin.met_zero,
        "underflow": f"{where} gives at most {size}{' with the loss scale' * origin.site.scaled}; fp16 ends at 6e-8",
        "data": f"{where} is the first to read them",
        "weight": f"{where} reads weights that are already NaN or inf; resume from an earlier checkpoint",
        "spread": f"{where} turns inf into NaN",
        "constant": f"{where} brings in inf or NaN",
        "raised": f"{where} raises" + " under autocast, and runs in fp32" * (finding.fp32_symptom is None),
        "drift": f"{where} is the first op whose result is far from fp32's",
    }[origin.kind]


def action_of(repair: Repair, before: Plan) -> Action:
    if repair.plan == before:
        return "rescaled"
    return "bf16" if uses_fp16(before) and repair.plan.get("") == torch.bfloat16 else "promoted"


def change_made(repair: Repair, before: Plan) -> str:
    """Such as "moved a and b to fp32; 98% of FLOPs stay in fp16"."""
    after = repair.plan
    changes = [f"raised the loss scale to {figure(repair.scale)}"] if repair.needs_scale else []
    moved = [path for path in after if after[path] == torch.float32 != dtype_at(before, path)]
    moved += [path for path in before if path not in after and before[path] != torch.float32 == dtype_at(after, path)]
    if action_of(repair, before) == "bf16":
        changes.append("switched from fp16 to bf16")
    elif moved:
        shells = [path for path in moved if any(other != path and is_within(other, path) for other in after)]
        if whole := [path or "the whole model" for path in moved if path not in shells]:
            changes.append(f"moved {listing(whole)} to fp32")
        if shells:
            changes.append(
                f"moved {listing(path or 'the LightningModule' for path in shells)} to fp32, but not the layers inside"
            )
    half = "fp16" if uses_fp16(after) else "16 bits"
    return "; ".join([*changes, f"{percent(repair.half_flop_share)} of FLOPs stay in {half}"])


def agreement(repair: Repair, subject: str) -> str:
    if repair.error is None:
        return "nothing overflows now, but the step gives no floating point values to verify against fp32"
    if repair.error > 0.75:
        return f"could not verify it: {subject} lie {percent(repair.error)} from fp32's, which are as unstable"
    if repair.error > 0.1:
        return f"{subject} lie {percent(repair.error)} from fp32's, which is within this model's rounding noise"
    return f"{subject} are within {percent(max(repair.error, 1e-4))} of fp32"


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.0f}%"
