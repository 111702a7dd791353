"""Deciding why a step failed."""

from __future__ import annotations

from dataclasses import replace

from lightning_amp_guard._diagnosis.finding import (
    SEARCH_FLOOR,
    Fault,
    Finding,
    Harmless,
    OtherFault,
    PrecisionFault,
    ScaleTooHigh,
    Settings,
    Undiagnosed,
)
from lightning_amp_guard._diagnosis.origin import origin_in_fp32, precision_origin
from lightning_amp_guard._diagnosis.reference import Reference
from lightning_amp_guard._diagnosis.repair import Repairer
from lightning_amp_guard._incident import figure, first_line, listing
from lightning_amp_guard._ops.weights import Alteration
from lightning_amp_guard._replay.outcome import Outcome, ReplayError
from lightning_amp_guard._replay.replayer import Replayer
from lightning_amp_guard._rollback.health import Symptom
from lightning_amp_guard._tracing.trace import Event
from lightning_amp_guard._utils.patches import patched

_MOST_REDRAWS = 64
_SYMPTOMS: dict[Symptom, str] = {
    "exception": "the step raised an exception",
    "loss": "the loss is not finite",
    "buffer": "a buffer is no longer finite",
    "gradient": "the gradients are not finite, even at the lowest loss scale",
    "output": "an output or a logged value is not finite",
}
_UNTESTED = ("fp32 could not be tried, since a part stays in fp16, such as a backward pass inside your own autocast",)


def diagnose(
    replayer: Replayer,
    settings: Settings,
    symptom: Symptom,
    *,
    runaway: tuple[float, float] | None = None,
    earlier: Fault | None = None,
    repair: bool = True,
) -> Finding:
    """Return the cause of `symptom` and, with `repair`, a remedy. Raises `ReplayError` if replays cannot tell.

    `runaway` is where the loss has come from and gone to, if it is running away. `earlier` is a fault with the same
    symptom that could not be repaired; if this one arises at the same op, there is no second search.
    """
    scale = settings.scale
    if symptom == "gradient":
        scale = min(scale, SEARCH_FLOOR)
        if scale < settings.scale and replayer.run(settings.plan, scale, compare=False).symptom is None:
            return ScaleTooHigh(scale)
    bad_values = replayer.bad_values()
    reference = Reference(replayer, settings, raised=symptom == "exception")
    if reference.outcome.symptom == "output" and _more_outputs_fail(replayer, settings, reference.outcome):
        reference = Reference(replayer, settings)
    if reference.overflows_in_fp16:
        origin = origin_in_fp32(replayer.run(settings.plan, scale, trace=True, compare=False).trace)
        notes = reference.kernel_note(origin.site.module) if origin else ()
        return PrecisionFault(cause="overflow", origin=origin, notes=notes if reference.half_kernels else _UNTESTED)
    if reference.outcome.symptom is not None:
        fault = _fails_in_fp32(reference.outcome, bad_values, runaway)
        if replayer.pieces > 1:
            if fault.cause != "data":
                raise ReplayError("it fails, which the whole batch may not")
            fault = replace(fault, bad_parts=None)  # They number the pieces.
        if fault.cause != "data" and replayer.window.lost:
            # The replay has started from what the failed step left, so it says nothing of fp32.
            raise ReplayError(f"the rollback could not restore {listing(replayer.window.lost)}")
        if fault.cause == "model" and _is_bookkeeping(reference):
            return Harmless()
        return fault
    failing = replayer.run(
        settings.plan, scale, trace=True, compare=False, screen=settings.screen if symptom == "exception" else None
    )
    if failing.symptom is None and failing.trace.draws_compiled and _fails_on_other_draws(replayer, settings, scale):
        return diagnose(replayer, settings, symptom, runaway=runaway, earlier=earlier, repair=repair)
    if failing.symptom is None or not replayer.reproduces_exception(failing):
        raise ReplayError("a replay does not fail as the step did; it may draw on state or randomness that is hidden")
    runaway = None if symptom == "exception" else runaway
    return _fails_in_half(reference, failing, runaway, repair, earlier)


def _fails_on_other_draws(replayer: Replayer, settings: Settings, scale: float) -> bool:
    """Return whether some other random numbers make the step fail. If so, later replays draw those.

    A compiler draws in its own way, which no uncompiled replay can repeat. The redo shows whether the repair holds.
    """
    if replayer.redraws or replayer.is_collective:
        return False
    for replayer.redraws in range(1, _MOST_REDRAWS + 1):
        if replayer.run(settings.plan, scale, compare=False).symptom is not None:
            return True
    return False


def _more_outputs_fail(replayer: Replayer, settings: Settings, fp32: Outcome) -> bool:
    """Return whether 16 bits spoil outputs that fp32 does not. If so, later replays pass over those bad in both."""
    replayer.excused = fp32.bad_outputs
    if replayer.run(settings.plan, settings.scale, compare=False).symptom is None:
        replayer.excused = frozenset()
    return bool(replayer.excused)


def undiagnosed(symptom: Symptom, error: ReplayError) -> Undiagnosed:
    """Return the finding for a failed step that cannot be replayed."""
    return Undiagnosed(notes=(_SYMPTOMS[symptom], f"the step cannot be replayed: {error}"), reason=str(error))


def _fails_in_fp32(fp32: Outcome, bad_values: int, runaway: tuple[float, float] | None) -> OtherFault:
    """Return the finding for a step whose reference fails too: bad data, divergence, or a bug in the model."""
    origin, bad_parts = origin_in_fp32(fp32.trace), frozenset(fp32.bad_parts)
    notes = (f"it writes non-finite values into {listing(fp32.poisoned)}",) if fp32.poisoned else ()
    fault = OtherFault(
        cause="model", origin=origin, fp32_symptom=fp32.symptom, bad_parts=bad_parts, any_gradient=fp32.any_gradient
    )
    # To the tracer, a tensor that the step makes from an array is a constant.
    if bad_values and (origin is None or origin.kind in ("data", "raised", "constant")):
        values = "1 value in the batch is" if bad_values == 1 else f"{bad_values} values in the batch are"
        return replace(fault, cause="data", notes=(f"{values} NaN or inf; check the data pipeline", *notes))
    if runaway:
        return replace(fault, cause="divergence", notes=_runaway_note(runaway))
    return replace(fault, notes=notes)


def _is_bookkeeping(reference: Reference) -> bool:
    """Return whether training never reads the state that turned non-finite, such as the recall of an absent class.

    If so, it is no longer watched. The buffers of torch's own layers always matter, if only in evaluation.
    """
    state, fp32 = reference.replayer.window.state, reference.outcome
    slots = [slot for slot in state.inventory.slots if slot.name in fp32.poisoned]
    if not state.watch_attributes or fp32.symptom != "buffer" or fp32.bad_parts or any(slot.builtin for slot in slots):
        return False
    with patched(reference.replayer, carried=slots):
        carried_on = reference.run(compare=False)
    if carried_on.symptom not in (None, "buffer") or carried_on.bad_parts:
        return False
    state.unwatched.update(fp32.poisoned)
    return True


def _fails_in_half(
    reference: Reference, failing: Outcome, runaway: tuple[float, float] | None, repair: bool, earlier: Fault | None
) -> Finding:
    """Return the finding for a step that only fails in 16 bits, and search for a repair if `repair` is set."""
    replayer, settings = reference.replayer, reference.settings
    origin = precision_origin(failing.trace, reference.outcome.trace)
    may_be_carried = failing.scale > SEARCH_FLOOR and _may_stem_from_scale(failing, origin, settings)
    if may_be_carried and replayer.run(settings.plan, SEARCH_FLOOR, compare=False).symptom is None:
        return ScaleTooHigh(SEARCH_FLOOR)
    if runaway and _weights_are_to_blame(reference):
        return OtherFault(cause="divergence", origin=origin, notes=_runaway_note(runaway))
    if origin is not None and origin.kind == "raised":
        # An index that is out of range in 16 bits only is no dtype error. Shadows show where it was rounded.
        origin = next((suspect.event for suspect in failing.suspects), origin)
    error = failing.error
    notes = [f"the step raised {type(error).__name__}: {first_line(error)[:200]}"] if error else []
    repairer = Repairer(replayer, reference, failing.trace, settings, origin)
    if failing.symptom == "gradient" and (lower := repairer.lower_scale()):
        return ScaleTooHigh(lower)
    known = earlier.origin if isinstance(earlier, PrecisionFault) else None
    if earlier and known and origin and origin.site in (known.site, known.victim):
        return earlier
    return repairer.fault(repairer.find() if repair else None, *notes)


def _may_stem_from_scale(failing: Outcome, origin: Event | None, settings: Settings) -> bool:
    """Return whether code that works on scaled gradients may have carried them into a later loss or a buffer."""
    if not settings.reads_gradients:  # Then only a tensor's hook sees them.
        return failing.symptom == "buffer" and origin is not None and origin.site.scaled
    backward = [stats.order for site, stats in failing.trace.sites.items() if site.scaled]
    return failing.symptom in ("loss", "buffer") and (origin is None or origin.order >= min(backward, default=0))


def _weights_are_to_blame(reference: Reference) -> bool:
    """Return whether halving the weights lowers the loss. If not, it has soared because the targets have grown."""
    halved = reference.run(alter=Alteration(factor=0.5))
    return sum(map(abs, halved.losses)) < 0.75 * sum(map(abs, reference.outcome.losses))


def _runaway_note(runaway: tuple[float, float]) -> tuple[str, ...]:
    before, now = map(figure, runaway)
    return (f"the loss had already gone from {before} to {now}; lower the learning rate or clip gradients",)
