"""Looking for faults in steps that have not failed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lightning_amp_guard.diagnosis.finding import PrecisionFault, Settings
from lightning_amp_guard.diagnosis.origin import cause_of
from lightning_amp_guard.diagnosis.reference import Reference
from lightning_amp_guard.diagnosis.repair import Repairer
from lightning_amp_guard.replay.outcome import ReplayError, loss_error
from lightning_amp_guard.replay.replayer import Replayer
from lightning_amp_guard.tracing.sites import Site
from lightning_amp_guard.tracing.trace import Event

_LONGEST_GAP = 4096
_SECOND_LOOKS = 3
_SCALE_DROP = 64


@dataclass(frozen=True)
class Audit:
    """What an audit saw. One that is not `conclusive` is repeated on the next step."""

    conclusive: bool = True
    suspicious: bool = False
    finding: PrecisionFault | None = None


class Schedule(NamedTuple):
    """Steps 0, 1, 2, 4, 8 and so on, the steps after a suspicion, and whenever the loss scale has fallen far."""

    step: int = 0
    next_step: int = 0
    second_looks: int = 0
    scale: float = 0.0
    retried: bool = False

    def is_due(self, scale: float) -> bool:
        return self.step >= self.next_step or self.second_looks > 0 or scale * _SCALE_DROP <= self.scale

    def after_audit(self, audit: Audit, scale: float) -> Schedule:
        if not audit.conclusive and not self.retried:
            return self._replace(retried=True)
        looks = _SECOND_LOOKS if audit.suspicious else 0 if audit.finding else max(self.second_looks - 1, 0)
        next_step = min(1 << self.step.bit_length(), self.step + _LONGEST_GAP)
        return Schedule(self.step, next_step, looks, scale)

    def after_step(self) -> Schedule:
        return Schedule(self.step + 1, *self[1:])

    def brought_forward(self) -> Schedule:
        return self._replace(next_step=self.step)


def audit(replayer: Replayer, settings: Settings, *, suspected: bool) -> Audit:
    """Compare the coming step with fp32. `suspected` says that an audit of a recent batch raised an alarm."""
    # The 16-bit replay goes first, so that any cache outside the model is filled as the real step would fill it.
    half = replayer.run(settings.plan, settings.scale)
    if half.symptom is not None:
        return Audit(conclusive=False)  # The real step is about to show the same, and gets a diagnosis.
    reference = Reference(replayer, settings, trace=False)
    if reference.outcome.error is not None:
        reference.spare_half_only_modules()
    if reference.outcome.error is not None:
        raise ReplayError(f"its fp32 replay raises {reference.outcome.error!r}")
    if reference.outcome.symptom is not None or not reference.alarms(half, samples=1):
        return Audit()

    reference.trace()
    half = replayer.run(settings.plan, settings.scale, trace=True)
    repairer = Repairer(replayer, reference, half.trace, settings)
    origin = repairer.origin
    kind = origin.kind if origin else None
    if kind not in ("overflow", "underflow"):
        reference.lost.clear()  # A saturated gate has no gradient to speak of in fp32 either.
    # Without such evidence, one near-tie that fell the other way could be all there is to it.
    if not (kind == "overflow" or reference.lost):
        only_a_tie = origin is None and half.trace.selects and loss_error(half, reference.outcome) < 0.01
        if only_a_tie or not reference.alarms(half, samples=3):
            return Audit()
        if not suspected:
            return Audit(suspicious=True)
    note = f"the step did not fail, but {reference.complaint(half)}"
    repair = repairer.find()
    return Audit(finding=PrecisionFault(cause=cause_of(origin), origin=repairer.origin, repair=repair, notes=(note,)))


def promote_early(replayer: Replayer, settings: Settings, peaks: Mapping[str, float]) -> PrecisionFault | None:
    """Move modules whose outputs near fp16's limit to fp32, if the coming step then agrees with fp32."""
    reference = Reference(replayer, settings, trace=True)
    if reference.outcome.symptom is not None:
        return None
    half = replayer.run(settings.plan, settings.scale, trace=True)
    forced: dict[Site, float] = {site: stats.forced_peak for site, stats in reference.outcome.trace.sites.items()}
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
    if repair is None:
        return None
    return PrecisionFault(cause="overflow", origin=origin, repair=repair, notes=("no step has failed yet",))
