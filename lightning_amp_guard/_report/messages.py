"""What the guard prints about a run as a whole, apart from its incidents."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from lightning_amp_guard._incident import Incident, counted, listing
from lightning_amp_guard._ops.sites import short_path
from lightning_amp_guard._plan import Plan, encode
from lightning_amp_guard._report.wording import Vocabulary

EMULATING = "amp-guard: no GPU in use, so autocast computes as it would on CUDA (emulate_cuda=True)"


def precautions_withdrawn(step: int, plan: Plan) -> str:
    """Return the line for a run that has gone back to `plan` for lack of memory."""
    return (
        f"amp-guard, step {step}: out of memory, so what was moved to fp32 as a precaution goes back; the plan is now "
        f"{encode(plan)}"
    )


def repaired_again(incident: Incident) -> str:
    """Return the line for a fault that has been printed in full when another stage met it."""
    stage = "training" if incident.stage == "train" else incident.stage.replace("_", " ")
    return f"amp-guard, step {incident.step}: {stage} meets that fault too, and now follows {encode(incident.plan)}"


def dropped(paths: Collection[str]) -> str:
    """Return the line for entries of a stored plan whose modules are gone."""
    return f"amp-guard: the stored plan names {listing(paths)}, which the model no longer has, so that is dropped"


def overruled(stored: Plan, allowed: Plan) -> str:
    """Return the line for a `stored` plan of which the options allow only a part."""
    return (
        f"amp-guard: the stored plan is {encode(stored)}, but never_promote and allow_bf16 of this run win, so it "
        f"follows {encode(allowed)}"
    )


def summary(
    words: Vocabulary, incidents: Sequence[Incident], updates: Sequence[tuple[int, ...]], plan: Plan, dismissed: int
) -> str:
    """Return the text that ends a run.

    `updates` has for each optimizer how many were applied, skipped, and skipped in the search for a scale.
    """
    lines = [f"amp-guard: {counted(len(incidents), 'incident')} in this run"]
    for incident in incidents[:10]:
        times = f", {incident.count} times" if incident.count > 1 else ""
        lines.append(f"{incident.headline}: {incident.action}{times}")
    if len(incidents) > 10:
        lines.append(f"the rest are in {words.handle}.incidents")
    for index, (applied, skipped, searching) in enumerate(updates):
        who = f"optimizer {index}: " if len(updates) > 1 else ""
        routine = f" ({searching} in the usual search for a loss scale)" if searching else ""
        lines.append(f"{who}{counted(applied, 'update')} applied, {skipped} skipped{routine}")
    if updates and not any(applied for applied, _, _ in updates):
        lines.append("no update was made, so the model has learned nothing")
    if dismissed:
        lines.append(f"{counted(dismissed, 'suspicion')} dismissed, each after a replay of its step")
    if len(plan) > 6:
        lines.append(f'to keep the plan: {words.handle}.plan.save("plan.json")')
    elif plan:
        lines.append(f"to start with this plan next time: {words.constructor}plan={encode(plan)})")
    return "\n  ".join(lines)


def beyond_rollback(
    files: Collection[str] = (), too_large: Collection[str] = (), repeated: Collection[str] = ()
) -> Iterator[str]:
    """Yield the lines on the files that a step has appended to, what was too large to save, and `repeated` calls."""
    if repeated:
        yield f"replays repeated {listing(sorted(repeated))}, which the rollback does not undo; see is_replaying()"
    if files:
        yield f"what the step had already appended to {listing(map(short_path, sorted(files)))} stays there"
    if too_large:
        yield f"what the step changes in {listing(sorted(too_large))} is unchecked: that is too large, or a mapped file"
