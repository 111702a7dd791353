"""Making an `Incident` of a finding and of what was done about it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import nn

from lightning_amp_guard._diagnosis.finding import (
    Fault,
    Observation,
    PrecisionFault,
    repair_of,
)
from lightning_amp_guard._incident import Action, Incident, counted, listing, module_name, on_ranks
from lightning_amp_guard._plan import Plan, encode, uses_fp16
from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._report.explanations import action_of, agreement, change_made, families, what_happened

Handling = Literal[
    "skipped", "overflowed too", "left out", "kept", "some steps", "no update", "results stand", "unchanged",
    "exception", "all ranks stop", "stopped", "redone alone",
]  # fmt: skip
"""What becomes of a step whose fault is not repaired."""

_LITTLE = 0.2
INEXACT = "this batch's results are not exact: the step's collectives were over, so the redo answered them locally"


class _Sentence(NamedTuple):
    """How a `Handling` shows in an incident."""

    action: Action
    done: str
    undone: str = ""
    """Follows `done`, unless the rollback could not put everything back."""


_SENTENCES: dict[Handling, _Sentence] = {
    "skipped": _Sentence("skipped", "skipped the update", " and undid what the step wrote"),
    "overflowed too": _Sentence("skipped", "skipped the update, as the gradients also overflow at this loss scale"),
    "left out": _Sentence("skipped", "left out {left_out} of {parts} accumulated batches and kept the update"),
    "kept": _Sentence("kept", "the gradients are finite, so the update was kept, as under {stock}"),
    "some steps": _Sentence("skipped", "skipped {parts} of {steps}", " and restored what turned non-finite"),
    "no update": _Sentence("skipped", "the step made no update", "; restored what it poisoned"),
    "results stand": _Sentence("reported", "the results of this batch stand as they are"),
    "unchanged": _Sentence("reported", "the run goes on unchanged"),
    "exception": _Sentence("reported", "the exception goes up"),
    "all ranks stop": _Sentence("raised", "the exception goes up, and every rank stops"),
    "stopped": _Sentence("raised", "stopped, as on_fault is 'raise'"),
    "redone alone": _Sentence("reported", INEXACT),
}


class Vocabulary(NamedTuple):
    """What a front end and its parts are called."""

    root: str
    """The owner of the code at the path `""`."""
    root_is_module: bool
    constructor: str = ""
    """The call that takes the options, up to where they go."""
    handle: str = ""
    """The expression that gives the object with `plan` and `incidents`."""
    stock: str = ""
    """What mixed precision without the guard is called."""

    def in_bf16(self) -> Vocabulary:
        return self._replace(constructor=f"{self.constructor}dtype=torch.bfloat16, ", stock="plain bf16 autocast")


class Tally(NamedTuple):
    """How many parts of a step were pending, were applied before the failure, and were left out.

    A part is a micro-batch or, under manual optimization, an optimizer step.
    """

    parts: int
    applied: int
    left_out: int


class Wording:
    """Makes the incidents of one model. `limited` says whether `never_promote` rules some of it out."""

    def __init__(
        self, model: nn.Module, vocabulary: Vocabulary, dtype: torch.dtype = torch.float16, *, limited: bool = False
    ) -> None:
        self._dtype = dtype
        self._model = model
        self.words = vocabulary if dtype == torch.float16 else vocabulary.in_bf16()
        self._limited = limited

    def repaired(
        self, fault: PrecisionFault, before: Plan, done: str, skipped: int, *, step: int, stage: str
    ) -> Incident:
        """Return the incident of a repair to the plan `before`.

        `done` says what happened to the step, and `skipped` how many of its optimizer steps could not be redone.
        """
        repair, training = fault.repair, stage == "train"
        assert repair is not None
        change = change_made(repair, before, self._dtype, self.words.root)
        lines = [change if training else f"for evaluation only, {change}"]
        lines += families(repair, before, dict(named_modules(self._model)))
        if skipped:
            steps = counted(skipped, "optimizer step")
            lines.append(f"skipped {steps} of this batch, whose gradients need values that had been overwritten")
        if repair.half_flop_share < _LITTLE:
            lines.append("so little stays in 16 bits that plain fp32 is likely the better choice")
        lines.append(f"{done}; {agreement(repair.error, training=training)}")
        return self.incident(fault, action_of(repair, before), lines, plan=before, step=step, stage=stage)

    def proposed(self, fault: Fault, before: Plan, *, training: bool, stage: str) -> Incident:
        """Return the incident of a fault that `diagnose` has found. Its action is always "reported".

        It describes the change from the plan `before` that a replay has verified or, for a precision fault with none,
        why.
        """
        lines = []
        if repair := repair_of(fault):
            change = change_made(repair, before, self._dtype, self.words.root)
            others = families(repair, before, dict(named_modules(self._model)))
            lines = [f"in a replay, {change}", *others, agreement(repair.error, training=training)]
        elif isinstance(fault, PrecisionFault):
            lines = self._why_no_repair(fault)
        return self.incident(fault, "reported", lines, plan=before, step=0, stage=stage)

    def unrepaired(
        self, fault: Fault, plan: Plan, handling: Handling, tally: Tally, *, step: int, stage: str
    ) -> Incident:
        """Return the incident of a fault that stays, with the repair that was not adopted or why there is none."""
        lines = []
        repair = repair_of(fault)
        if repair and repair.casts:
            lines.append(f"a replay agrees with fp32 if that op's inputs are cast to {repair.casts}")
            if repair.plan:
                lines.append(f"that also takes {self.words.constructor}plan={encode(repair.plan)})")
        elif repair:
            scale = f", init_scale=2.0**{round(math.log2(repair.scale))}" if repair.needs_scale else ""
            lines.append(f"a replay agrees with fp32 under {self.words.constructor}plan={encode(repair.plan)}{scale})")
        elif isinstance(fault, PrecisionFault) and fault.unverified and fault.origin:
            lines.append(f"this could not be verified or repaired, as {fault.unverified}")
            lines.append(f"try {self.words.constructor}plan={[fault.origin.site.module]})")
        elif isinstance(fault, PrecisionFault):
            lines += self._why_no_repair(fault)
        action, done, undone = _SENTENCES[handling]
        if not fault.lost:
            done += undone
        steps = counted(tally.parts + tally.applied, "optimizer step")
        lines.append(done.format(**tally._asdict(), steps=steps, stock=self.words.stock))
        return self.incident(fault, action, lines, plan=plan, step=step, stage=stage)

    def _why_no_repair(self, fault: PrecisionFault) -> list[str]:
        """Return the lines that say why a precision fault has no repair."""
        if fault.too_large is not None:
            return [
                f"the step agrees with fp32 under plan={encode(fault.too_large)}, but then runs out of memory",
                "make room with a smaller batch or activation checkpointing, or train in bf16",
            ]
        limit = ", within what never_promote allows" if self._limited else ""
        return [f"no plan was found that makes the step agree with fp32{limit}"]

    def incident(
        self, fault: Fault, action: Action, outcome: Sequence[str], *, plan: Plan | None = None, step: int, stage: str
    ) -> Incident:
        """Return the incident of a diagnosed fault. `outcome` holds the lines that say what was done."""
        origin, repair, root = fault.origin, repair_of(fault), self.words.root
        in_fp16 = origin.dtype == torch.float16 if origin and origin.dtype else uses_fp16(plan or Plan(), self._dtype)
        half = "fp16" if in_fp16 else "bf16"
        lines = [what_happened(origin, fault, half, root)] if origin else []
        lines += fault.notes
        if fault.arose_on:
            lines.append(f"it arose {on_ranks(fault.arose_on)}")
        for path, ranks in fault.elsewhere:
            lines.append(f"{'the step' if path is None else module_name(path, root)} failed too, {on_ranks(ranks)}")
        if repair:
            for other in repair.also:
                what = what_happened(other, fault, half, root)
                lines.append(f"behind that, in {module_name(other.site.module, root)}: {what}")
        if fault.lost:
            lines.append(
                f"not exact: the rollback could not put back {listing(fault.lost)}; see state= and is_replaying()"
            )
        lines += outcome
        if fault.replays and lines:
            lines[-1] += f" ({counted(fault.replays, 'replay')})"
        incident = Incident(
            step=step,
            stage=stage,
            cause=fault.cause,
            action=action,
            replays=fault.replays,
            dtype=half,
            details=tuple(lines),
        )
        if repair:
            incident = replace(incident, plan=repair.plan, error=repair.error, half_flop_share=repair.half_flop_share)
        if origin is None:
            return incident
        site = origin.site
        return replace(
            incident,
            module=site.module,
            module_type=self._type_of(site.module),
            phase=site.phase,
            op=origin.consumer or site.op,
            source=site.source,
            magnitude=origin.magnitude,
            input_magnitude=origin.input_magnitude,
        )

    def observed(self, finding: Observation, handling: Handling | None, *, step: int, stage: str) -> Incident:
        """Return the incident of a fault that needed no replay. A `handling` replaces the finding's own action."""
        action, outcome = finding.action, finding.done
        if handling is not None:
            action, done, undone = _SENTENCES[handling]
            outcome = (done + undone, *finding.advice)
        return Incident(
            step=step,
            stage=stage,
            cause=finding.cause,
            action=action,
            module=finding.module,
            module_type=self._type_of(finding.module) if finding.module or not finding.hook else None,
            op=finding.hook,
            source=finding.source,
            dtype=finding.dtype,
            half_flop_share=finding.half_flop_share,
            details=(*finding.notes, *outcome),
        )

    def _type_of(self, path: str) -> str | None:
        """Return the class name of the module at `path`, or None if the user has no module there."""
        module = dict(named_modules(self._model)).get(path)
        return None if module is None or not (path or self.words.root_is_module) else type(module).__name__


def redone(poisoned: int, *, training: bool, audited: bool) -> str:
    """Return the words for a step that is redone, after this many `poisoned` buffers were restored."""
    found = "found by an audit; " if audited else ""
    restored = f"restored {counted(poisoned, 'poisoned buffer')} and " if poisoned else ""
    return f"{found}{restored}redid the {'step' if training else 'batch'}"


def first_error(errors: Mapping[int, str]) -> str:
    """Return the first of the ranks' errors, and which ranks had one."""
    return f"{next(iter(errors.values()))} {on_ranks(errors)}"
