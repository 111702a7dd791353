"""Confirming a fault in a step that has not failed.

Near an optimum the rounding of every layer shows, so there a suspect counts only if the loss is wrong too or the
gradients are beyond the noise floor, or wholly off from a forward op, and a cheap plan cures it. The same goes for a
step whose fp32 results are only noise.

A dismissed suspicion of rounding in the gradients alone comes back only if it grows.
"""

from __future__ import annotations

from collections.abc import Mapping

from lightning_amp_guard._diagnosis.finding import PrecisionFault, Settings
from lightning_amp_guard._diagnosis.origin import suspected_origin
from lightning_amp_guard._diagnosis.reference import Reference
from lightning_amp_guard._diagnosis.repair import Repairer
from lightning_amp_guard._replay.outcome import ReplayError, is_noise, loss_error, worst_part
from lightning_amp_guard._replay.replayer import Replayer
from lightning_amp_guard._tracing.trace import Event

_HARM = 0.1
"""The distance from the reference, in any part of the step's results, from which a suspect counts."""
_MUCH = 0.5
"""A repair is cheap if it leaves this share of the FLOPs in 16 bits."""
_WRONG_LOSS = 0.25
"""The error of the loss that no noise floor excuses."""
_CURE = 20
"""A repair cures an error if it makes it this many times smaller."""


def confirm(replayer: Replayer, settings: Settings, *, expected: bool, repair: bool) -> PrecisionFault | None:
    """Return the fault behind the step's suspects, or None if replays show that it changes too little.

    Unless suspects are `expected`, the real step had no shadows, and the first replay is all that a sound one costs.
    """
    # The 16-bit replay goes first, so that any cache outside the model is filled as the real step fills it.
    half = replayer.run(settings.plan, settings.scale, trace=expected, compare=expected, screen=settings.screen)
    if half.error is not None:
        raise ReplayError(f"a replay raises {half.error!r}, which the step did not")
    if not half.suspects:
        return None
    if not expected:
        half = replayer.run(settings.plan, settings.scale, trace=True, screen=settings.screen)
    reference = Reference(replayer, settings)
    if reference.outcome.symptom is not None or not half.suspects:
        return None
    part, error = worst_part(half, reference.outcome)
    if error < _HARM:
        return None
    # Other suspects get no excuse from the noise floor, since a high floor may be their own doing.
    only_gradients = all(suspect.only_gradients for suspect in half.suspects)
    in_loss = 0.0 if is_noise(reference.outcome) else loss_error(half, reference.outcome)
    on_the_whole_sound = only_gradients and reference.agrees(half) and in_loss < _WRONG_LOSS
    in_forward = any(suspect.event.site.phase == "forward" for suspect in half.suspects)
    if on_the_whole_sound and not reference.stands_out(error, of_forward=in_forward):
        return None
    origin = suspected_origin(half, reference.outcome.trace)
    repairer = Repairer(replayer, reference, half.trace, settings, origin, screened=True)
    found = repairer.find() if repair else None
    cheap = found is not None and found.half_flop_share >= _MUCH
    left = (found.error or 0.0) if found else 0.0
    # At an optimum the rounding of every layer shows, in the loss too. A fault is that of a few, and goes with them.
    near_optimum = only_gradients and in_loss > _HARM and reference.is_sensitive
    if (near_optimum or on_the_whole_sound) and (not cheap or _CURE * left > error):
        return None
    if (not cheap or left > _HARM) and reference.is_noise():
        return None
    if half.symptom not in (None, "output"):
        return repairer.fault(found)
    return repairer.fault(found, distance_note(part, error))


def distance_note(part: str, error: float) -> str:
    """Return the sentence that says how far a `part` of a step that did not fail lay from the reference."""
    return f"the step did not fail, but {part} lay {f'{error:.0%}' if error < 10 else 'far'} from fp32's"


def promote_early(replayer: Replayer, settings: Settings, peaks: Mapping[str, float]) -> PrecisionFault | None:
    """Return a finding that promotes the modules whose `peaks` near fp16's limit, or None if replays verify none."""
    reference = Reference(replayer, settings)
    if reference.outcome.symptom is not None:
        return None
    half = replayer.run(settings.plan, settings.scale, trace=True)
    forced = {site: stats.forced_peak for site, stats in reference.outcome.trace.sites.items()}
    # A module that only hands large values on, such as an activation or a container, follows its source into fp32.
    sources = {
        site: forced[site]
        for site, stats in half.trace.sites.items()
        if site.module in peaks and stats.half and not site.scaled and forced.get(site, 0.0) > peaks[site.module] / 4
        if site in half.trace.matmuls or stats.peak > 1.25 * stats.input_peak
    }
    if not sources:
        return None
    site = max(sources, key=sources.__getitem__)
    origin = Event("overflow", site, 0, magnitude=max(peaks[site.module], sources[site]))
    repair = Repairer(replayer, reference, half.trace, settings, origin).find({site.module for site in sources})
    # The real step has no host to fall back on, and a precaution must not be what ends the run.
    if repair is None or replayer.offloading:
        return None
    return PrecisionFault(cause="overflow", origin=origin, repair=repair, notes=("no step has failed yet",))
