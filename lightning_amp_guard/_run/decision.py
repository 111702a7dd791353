"""What to do about a step that is not clean. This is pure: it knows no model, no rank and no text."""

from __future__ import annotations

from typing import Literal, NamedTuple

from lightning_amp_guard._diagnosis.finding import (
    Finding,
    Harmless,
    OtherFault,
    PrecisionFault,
    Remedy,
    Repair,
    ScaleTooHigh,
    Undiagnosed,
    fp32_symptom_of,
    repair_of,
)
from lightning_amp_guard._report.wording import Handling
from lightning_amp_guard._rollback.health import Symptom
from lightning_amp_guard._run.loss_scale import LossScale
from lightning_amp_guard._run.options import OnFault
from lightning_amp_guard._tracing.suspects import Suspect

StepKind = Literal["update", "steps", "gradients", "state", "results"]
"""What the step has produced, which waits for the verdict.

- `update`: one optimizer step, which waits for the verdict. Its parts are the micro-batches.
- `steps`: optimizer steps inside the user's code, of which the sound ones have been made. Its parts are the
  batches before the last, which only accumulate, and then those steps.
- `gradients`: gradients that a later update will take.
- `state`: only what the step wrote, as it made no backward pass.
- `results`: what an evaluation step returned, logged and stored.
"""


class StepReport(NamedTuple):
    """How one real run of a step went."""

    symptom: Symptom | None = None
    kind: StepKind = "update"
    error: Exception | None = None
    """With the symptom `exception`, what this rank raised."""
    suspicious: bool = False
    """It has no symptom of its own, and still needs a diagnosis."""
    suspects: tuple[Suspect, ...] = ()
    """What this rank's shadows have shown."""
    helps_down_to: float | None = None
    """For gradients that overflowed, how far this rank holds backing off to be the cure. inf is no opinion."""
    surprising: bool = False
    """Whether they overflowed out of the blue."""
    loss: float | None = None
    parts: frozenset[int] = frozenset()
    """The parts that wait for the verdict."""
    gradients_finite: bool = True
    """Whether finite gradients are at hand, or a redo may give them."""
    spoiled: bool = False
    """Whether it takes a redo to get sound gradients or results: they were dropped, or reached by a rank's failure."""
    left_out: frozenset[int] | None = None
    """For the redo that saves what it can of a step with no repair, the parts that it did without."""
    may_be_meant: bool = False
    """Whether its non-finite results are all arrays, such as targets that are masked with NaN."""
    repaired: bool = False
    """It is the redo after a repair, which has promised an update, and the loss scale can still be lowered."""
    scale: LossScale | None = None
    """The loss scale that the failure met, if the step has backed off by itself since."""
    needs_redo: bool = False
    """Whether the cause has been taken away already, so that only the redo is left to do."""

    @property
    def is_clean(self) -> bool:
        return self.symptom is None and not self.suspicious and self.left_out is None and not self.needs_redo


class Apply(NamedTuple):
    """Keep the step. With a `handling`, undo what turned non-finite and report the finding."""

    handling: Handling | None = None
    stalled: bool = False
    """Whether the update teaches nothing, because of a fault."""


class Skip(NamedTuple):
    """Make no update. With a `handling`, undo the step or `only_damage`, and report the finding."""

    handling: Handling | None = None
    only_damage: bool = False
    back_off: bool = False

    @property
    def stalled(self) -> bool | None:
        return None if self.handling is None else True


class Redo(NamedTuple):
    """Go back and run the step again: under a `repair`, `without` some parts, or as it is."""

    repair: Repair | None = None
    without: frozenset[int] | None = None
    handling: Handling | None = None
    """If given, the finding is reported first."""
    back_off: bool = False


class Raise(NamedTuple):
    """End with the step's own exception, or with ours. With a `handling`, report the finding first."""

    handling: Handling | None = None


Decision = Apply | Skip | Redo | Raise
CLEAN, APPLY = StepReport(), Apply()
MOST_REDOS = 4


def decide_observed(remedy: Remedy, on_fault: OnFault) -> Apply | Raise:
    """Return what to do about an `Observation` with this kind of remedy. A plain `Apply` stands for applying it."""
    if on_fault == "warn":
        return Apply("unchanged") if remedy in ("optional", "impossible") else APPLY
    if remedy == "impossible":
        return Raise()
    return Raise("stopped") if on_fault == "raise" and remedy != "exception" else APPLY


def decide(report: StepReport, finding: Finding | None, on_fault: OnFault, redos_left: int) -> Decision:
    """Return what to do about a step that is not clean, given the finding on it."""
    if report.needs_redo or finding is None:
        return Redo()
    repair = repair_of(finding)
    if repair is not None and on_fault == "repair" and redos_left:
        return Redo(repair)
    if report.symptom == "exception":
        if not _explains_exception(finding):
            return Raise()
        return Raise("stopped" if on_fault == "raise" else "exception")
    if report.symptom is None and report.left_out is None:
        handling: Handling | None = "unchanged" if isinstance(finding, PrecisionFault) else None
        if handling and on_fault == "raise":
            return Raise("stopped")
        return Redo(handling=handling) if report.spoiled else Apply(handling)
    if isinstance(finding, (ScaleTooHigh, Harmless)):
        if report.kind not in ("update", "steps"):
            return Apply()
        if isinstance(finding, ScaleTooHigh) and report.repaired:
            return Redo(back_off=True)
        return Redo() if isinstance(finding, Harmless) and redos_left else Skip(back_off=report.kind == "update")
    if report.kind == "gradients" or (report.may_be_meant and fp32_symptom_of(finding) == "output"):
        return Apply()  # The update that takes such gradients sees to them.
    if on_fault == "raise":
        return Raise("stopped")
    if report.kind == "results":
        if report.spoiled and isinstance(finding, Undiagnosed) and on_fault == "repair":
            return Redo(handling="redone alone")  # A replay is sound, so the bad values came from another rank.
        return Apply("results stand")
    if report.kind == "state":
        return Skip("no update", only_damage=True)
    return _salvage(report, finding)


def _explains_exception(finding: Finding) -> bool:
    """Whether there is more to say of a step that raised than that the user has a bug."""
    if isinstance(finding, (ScaleTooHigh, Harmless, Undiagnosed)):
        return False
    return finding.cause == "data" or fp32_symptom_of(finding) != "exception"


def _salvage(report: StepReport, finding: Finding) -> Decision:
    """Keep the parts of a step that a fault with no repair does not touch."""
    other = finding if isinstance(finding, OtherFault) else None
    diverged = other is not None and other.cause == "divergence"
    bad = report.left_out
    if bad is None:
        bad = other.bad_parts if other and not (diverged and report.kind == "steps") else None
        if bad is None:
            bad = frozenset() if report.gradients_finite and not diverged else report.parts
        if bad >= report.parts:
            return Skip("some steps" if report.kind == "steps" else "skipped")
        if bad or report.spoiled:
            return Redo(without=bad)
    if not report.gradients_finite:
        return Skip("some steps") if report.kind == "steps" else Skip("overflowed too", only_damage=True, back_off=True)
    return Apply("left out" if bad else "kept", stalled=other is not None and not other.any_gradient)
