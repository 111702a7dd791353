"""The sentences on a diagnosed fault: what went wrong at an op, what a repair changed, and how close that is to fp32.

`root` is what the front end calls the owner of the code at the path `""`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

import torch
from torch import nn

from lightning_amp_guard._diagnosis.finding import Fault, Repair, fp32_symptom_of
from lightning_amp_guard._incident import Action, figure, listing, module_name
from lightning_amp_guard._plan import Plan, uses_fp16
from lightning_amp_guard._plan.paths import dtype_at, is_within, parent_of
from lightning_amp_guard._tracing.trace import Event
from lightning_amp_guard._utils.formats import FORMATS, FP16

UNVERIFIABLE = 0.75
"""The distance from fp32 beyond which a comparison says nothing."""
_MOST_FAMILIES = 2


def what_happened(origin: Event, fault: Fault, half: str, root: str) -> str:
    """Return the sentence that says what went wrong at `origin`, in the format named `half`."""
    in_fp32_too = fp32_symptom_of(fault) is not None
    if origin.kind == "raised" and origin.site.op is None and not in_fp32_too:
        return f"{origin.site.source or 'the step'} raises under autocast, and runs in fp32"
    if origin.consumer:
        op = f"an input of {origin.consumer}"
    elif origin.site.op == "_to_copy":
        op = "a cast"
    else:
        op = origin.site.op or "the code"
    where = op + (f" at {origin.site.source}" if origin.site.source else "")
    size = figure(origin.magnitude) if origin.magnitude else None
    if origin.kind == "overflow" and size and half == "fp16":
        verb = "has reached" if origin.magnitude and origin.magnitude < FP16.largest else "reaches"
        return f"{where} {verb} {'-' if origin.masklike else ''}{size} in fp32; fp16 ends at 65504"
    if origin.victim is not None:
        victim = origin.victim
        place = f"at {victim.source}" if origin.lost_at else f"in {module_name(victim.module, root)}"
        needy = "the cast" if victim.op == "_to_copy" else victim.op
        needy = needy if victim.phase == "forward" else "the derivative"  # Its ops are not those on the line.
        return f"{where} rounds away digits that {needy} {place} needs"
    if origin.kind == "singular" and not in_fp32_too:
        how = "to zero" if origin.met_zero else "out of its domain"
        return f"{where} meets a value that {half} rounded {how}"
    scaled = " with the loss scale" if origin.site.scaled else ""
    zero = ", and one of them is zero" if origin.met_zero else ""
    return {
        "overflow": f"{where} overflows fp32 too" if in_fp32_too else f"{where} overflows",
        "singular": f"{where} turns finite values into NaN or inf{zero}",
        "underflow": f"{where} gives at most {size}{scaled}; fp16 ends at 6e-8",
        "data": f"{where} is the first to read them",
        "weight": f"{where} reads weights that are already NaN or inf; resume from an earlier checkpoint",
        "spread": f"{where} turns inf into NaN",
        "constant": f"{where} brings in inf or NaN",
        "raised": f"{where} raises" if in_fp32_too else f"{where} raises under autocast, and runs in fp32",
        "tie": f"{where} decides otherwise than in fp32, on values that 16 bits cannot tell apart",
        "drift": f"{where} is the first op whose result is far from fp32's",
    }[origin.kind]


def change_made(repair: Repair, before: Plan, dtype: torch.dtype, root: str) -> str:
    """Return what a repair changed, such as "moved a and b to fp32; 98% of FLOPs stay in fp16"."""
    after = repair.plan
    changes = [f"raised the loss scale to {figure(repair.scale)}"] if repair.needs_scale else []
    moved = _promoted(before, after)
    dropped = [path for path in before if path not in after and before[path] != torch.float32]
    moved += [path for path in dropped if dtype_at(after, path) == torch.float32]
    moved += [path for path in sorted(after.strict - before.strict) if path not in moved]
    if action_of(repair, before) == "bf16":
        changes.append("switched from fp16 to bf16, which needs no loss scale")
    elif moved:
        spared = [path for path in after if after[path] != torch.float32]
        spared = [path for path in spared if any(is_within(path, outer) for outer in moved)]
        whole = "everything" if spared else "the whole model"
        names = listing(f"module {path}" if path.isdigit() else path or whole for path in moved)
        changes.append(f"moved {names} to fp32" + (f", except for {listing(spared)}" if spared else ""))
    if after.strict - before.strict - repair.without_tf32:
        changes.append("that cast is undone")
    if repair.casts is not None:
        changes.append(f"an op that refuses its dtypes in the backward pass now runs in {FORMATS[repair.casts].name}")
    if repair.without_tf32:
        changes.append(f"TF32 is off in {listing(module_name(path, root) for path in sorted(repair.without_tf32))}")
    if uses_fp16(after, dtype):
        half = "fp16"
    elif dtype == torch.bfloat16:
        half = "bf16"
    else:
        half = "16 bits"
    return "; ".join([*changes, f"{percent(repair.half_flop_share)} of FLOPs stay in {half}"])


def _promoted(before: Plan, after: Plan) -> list[str]:
    """Return the paths that `after` sets to fp32, and that did not run in fp32 under `before`."""
    return [path for path in after if after[path] == torch.float32 and dtype_at(before, path) != torch.float32]


def families(repair: Repair, before: Plan, modules: Mapping[str, nn.Module]) -> Iterator[str]:
    """Yield a sentence for each kind of repeated module of which a repair has promoted only some."""
    after = repair.plan
    moved = [path for path in _promoted(before, after) if path in modules]
    for glob in list(dict.fromkeys(filter(None, map(_family_of, moved))))[:_MOST_FAMILIES]:
        matched = {path for path in modules if fnmatchcase(path, glob)}
        members = [path for path in matched if parent_of(path) not in matched]
        rest = [path for path in members if dtype_at(after, path) != torch.float32]
        if rest and len({type(modules[path]) for path in members}) == 1:
            own = (share for path, share in repair.half_flops.items() if any(is_within(path, m) for m in members))
            yield (
                f"{len(members) - len(rest)} of the {len(members)} modules {glob!r} moved; that glob in plan= takes "
                f"them all, for {percent(sum(own))} more of the FLOPs"
            )


def _family_of(path: str) -> str | None:
    """Return a glob for the modules that have this one's place in a numbered block, or are the blocks beside it."""
    if inside := re.fullmatch(r"(?:.*\.)?\d+(\.\D.*)", path):
        return f"*{inside[1]}"
    parent, _, last = path.rpartition(".")
    return f"{parent}.*" if parent and last.isdigit() else None


def action_of(repair: Repair, before: Plan) -> Action:
    """Return what an incident calls a repair of the plan `before`."""
    if repair.plan == before:
        return "rescaled" if repair.casts is None else "widened"
    return "bf16" if uses_fp16(before) and repair.plan.get("") == torch.bfloat16 else "promoted"


def agreement(error: float | None, *, training: bool) -> str:
    """Return the sentence that says how far a step's gradients, or else its outputs, lie from fp32's."""
    compared = "gradients" if training else "outputs"
    if error is None:
        return "nothing overflows now, but the step gives no floating point values to verify against fp32"
    if error > UNVERIFIABLE:
        return f"could not verify it: {compared} lie {percent(error)} from fp32's, which are as unstable"
    if error > 0.1:
        return f"{compared} lie {percent(error)} from fp32's, which is within this model's rounding noise"
    return f"{compared} are within {percent(max(error, 1e-4))} of fp32"


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.0f}%"
