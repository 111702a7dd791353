"""The report that ends each run: how it was watched, how near the edge it came, and which dtype suits the next."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_amp_guard._incident import Incident, counted, figure, listing, printable
from lightning_amp_guard._monitors import board
from lightning_amp_guard._monitors.extremes import Extremes, Seen
from lightning_amp_guard._monitors.recorder import headroom
from lightning_amp_guard._monitors.view import RunView
from lightning_amp_guard._plan import Plan, encode
from lightning_amp_guard._plan.paths import dtype_at, named_modules
from lightning_amp_guard._report.incident_log import FOLDER, make_folder
from lightning_amp_guard._utils.formats import BF16, FP16

FILE = "report.md"
_SAFE_BITS = 2
"""The headroom that leaves room for another seed, a longer run, and the steps between two samples."""
_COARSE = 0.1
"""The rounding error in one module from which bf16 is in doubt."""
_BF16_PER_FP16 = BF16.rounding / FP16.rounding
_MOST_MODULES = 3
_MOST_ENTRIES = 6


class Advice(NamedTuple):
    """The dtype for the next run, in a few plain words, and the reasons in Markdown."""

    choice: str
    reasons: Sequence[str]


@dataclass
class RunReport:
    """What is known of a run that has ended. `root` owns the code at the path `""`."""

    view: RunView
    root: str
    extremes: Extremes
    updates: tuple[int, int] | None
    """How many were applied and how many skipped, if they were counted."""
    plan: Plan = field(default_factory=Plan)
    replays: int = 0
    replay_seconds: float = 0.0
    seconds: float = 0.0
    """How long the guard has been attached."""

    def __post_init__(self) -> None:
        for one in self.view.incidents:  # No sample has seen a step that was replayed.
            overflowed = one.cause == "overflow" and one.phase == "forward"
            if overflowed and one.module is not None and one.magnitude and math.isfinite(one.magnitude):
                self.extremes.add_peak(Seen(one.magnitude, one.module, one.step))

    def publish(self, folder: str | None) -> str:
        """Write the report to TensorBoard and below `folder`. Return a console line with the advice and the file."""
        out, advice = self.view.board, self._advice()
        text, words = self._markdown(advice), f"next run: {advice.choice}"
        out.markdown(board.REPORT, text, self.view.step)
        if folder is not None:
            with out.tolerating(FILE):
                filesystem, path = make_folder(folder)
                filesystem.pipe_file(f"{path}/{FILE}", text.encode())
                words += f"; see {printable(os.path.join(folder, FOLDER, FILE))}"
        return words

    def headline(self) -> str:
        """Return the run in a few plain words."""
        view, extremes = self.view, self.extremes
        facts = [f"{counted(view.step, 'step')} in {view.dtype}"]
        if view.handle is not None:
            facts.append(counted(extremes.audits, "audit"))
        facts.append(counted(len(view.incidents), "incident") if view.detects else "not checked for faults")
        if peaks := extremes.largest():
            facts.append(f"{headroom(peaks[0].value):.1f} bits of fp16 headroom")
        return ", ".join(facts)

    def _markdown(self, advice: Advice) -> str:
        # TensorBoard shows about twenty lines of a text at once.
        parts = [
            f"### amp-guard: {self.headline()}",
            " ".join([f"**Next run: {advice.choice}.**", *advice.reasons]),
            " ".join(["**How it was watched.**", *self._watching()]),
            "**How near the edge it came:**",
            "\n".join(f"- {line}" for line in self._edges()),
            " ".join(["**What happened.**", *self._repairs()]),
        ]
        return "\n\n".join(parts) + "\n"

    def _watching(self) -> Iterator[str]:
        """Yield the sentences on which checks ran, and how often."""
        view, extremes = self.view, self.extremes
        if view.handle is not None:
            yield "The guard checked each update."
        elif view.detects:
            yield "`NonFiniteDetector` checked each update. There was no guard, so nothing was audited or repaired."
        else:
            yield "There was no guard and no `NonFiniteDetector`, so no update was checked for faults."
        if self.updates is not None:
            yield f"{counted(self.updates[0], 'update')} applied, {self.updates[1]} skipped."
        audits = f" and {counted(extremes.audits, 'audit')} against fp32" if view.handle is not None else ""
        yield f"{counted(extremes.samples, 'sample')} of ranges{audits}, since the run began or was resumed."
        if worst := extremes.worst_error:
            yield f"The worst error that an audit saw was {worst.value:.2%}, in {self._place(worst)}."

    def _edges(self) -> Iterator[str]:
        """Yield the lines on the modules that came closest to overflow and to underflow in fp16."""
        extremes = self.extremes
        if not extremes.peaks and not extremes.non_finite:
            yield "No range was measured. That takes `ActivationRangeMonitor`, two steps, and modules that it can see."
            return
        followers = self._followers()
        ranked = sorted(extremes.largest(), key=lambda peak: (headroom(peak.value) >= _SAFE_BITS, peak in followers))
        for peak in ranked[:_MOST_MODULES]:
            bits = headroom(peak.value)
            line = f"{bits:.1f} bits of fp16 headroom in {self._place(peak)}, at a peak of {figure(peak.value)}."
            if dtype_at(self.plan, peak.path) not in (None, FP16.dtype):
                line += " The plan covers it."
            elif peak in followers:
                line += " It has no weights, and may only hand on the values of a module above."
            elif bits < _SAFE_BITS:
                line += " For fp16, keep this module in fp32 with `plan=`, or scale its values down."
            yield line
        if extremes.non_finite:
            yield f"The first sampled output with NaN or inf was that of {self._place(extremes.non_finite)}."
        underflows = extremes.underflows()
        if not extremes.has_gradients:
            yield "No gradient was sampled, so nothing is known of underflow."
            return
        if not underflows:
            yield "No sampled module loses half of its gradients to underflow in fp16."
            return
        names = listing((f"{self._name(one.path)} ({one.share:.0%})" for one in underflows), _MOST_MODULES)
        if underflows[0].whole:
            remedy = "In the first even the largest do. Scale its share of the loss up, keep it in fp32, or use bf16."
        else:
            remedy = "The largest of each fit, so act only if these modules fail to learn: keep them in fp32."
        yield f"Gradients underflow in fp16 in {names}. {remedy}"

    def _followers(self) -> set[Seen]:
        """Return the peaks near the limit that a module with weights may explain, as that of a dropout after it."""
        near = {peak for peak in self.extremes.largest() if headroom(peak.value) < _SAFE_BITS}
        weighted = {path for path, module in named_modules(self.view.model) if list(module.parameters(recurse=False))}
        sources = {peak for peak in near if peak.path in weighted or peak.path in self.plan}
        return {peak for peak in near - sources if any(0.5 <= peak.value / other.value <= 2 for other in sources)}

    def _repairs(self) -> Iterator[str]:
        """Yield the sentences on the incidents, the final plan, and the time that the guard took."""
        view = self.view
        for incident in view.incidents[:_MOST_ENTRIES]:
            times = f", {incident.count} times" if incident.count > 1 else ""
            yield f"{_code(incident.headline)}: {incident.action}{times}."
        if len(view.incidents) > _MOST_ENTRIES:
            yield f"{len(view.incidents) - _MOST_ENTRIES} more are in the incident log."
        if not view.incidents:
            yield "No incident."
        if view.handle is None:
            return
        entries = [_code(f"{json.dumps(path, ensure_ascii=False)}: {to}") for path, to in encode(self.plan).items()]
        yield f"The final plan: {listing(entries, _MOST_ENTRIES)}." if entries else "The plan is empty."
        # Only a repair measures the share.
        if any(one.repaired and one.stage == "train" and one.half_flop_share is not None for one in view.incidents):
            yield f"It leaves {view.half_flop_share:.0%} of the FLOPs of training in 16 bits."
        yield (
            f"Of {self.seconds:.1f} s, {counted(self.replays, 'replay')} took {self.replay_seconds:.1f} s, "
            f"and the audited steps {self.extremes.audit_seconds:.1f} s."
        )

    def _advice(self) -> Advice:
        """Return the dtype for the next run, weighing fp16's range against bf16's rounding."""
        peaks = self.extremes.largest()
        too_narrow, too_coarse = list(self._against_fp16()), list(self._against_bf16())
        if not (peaks or too_narrow):
            return Advice("too little was measured to choose a dtype", [*too_coarse, "No range was measured."])
        reasons = too_narrow or [f"It fits fp16, with {headroom(peaks[0].value):.1f} bits to spare."]
        if not (too_narrow or self.extremes.audits):
            reasons.append("That is of modules' outputs only. Under the guard, audits measure the ops inside too.")
        if (error := self._bf16_error()) is None:
            reasons += [*too_coarse, "Rounding was not measured, which takes the guard's audits."]
        else:
            measured = f"By the last audit, bf16 rounds by about {error.value:.1%}, in {self._place(error)}."
            reasons += too_coarse or [measured]
        refusals = [one for one in self.view.incidents if one.cause == "dtype"]
        if refusals:
            reasons.append(f"An op refuses its 16-bit inputs: {_code(refusals[0].headline)}.")
        if refusals or (too_narrow and too_coarse):
            choice = "either dtype needs the guard or a plan"
        elif too_narrow:
            repaired = self.view.dtype == "fp16" and any(one.action == "promoted" for one in self.view.incidents)
            choice = "bf16, or fp16 with this plan" if repaired else "bf16, or fp16 under the guard"
        else:
            choice = "fp16" if too_coarse else "fp16 fits, and rounds less than bf16"
            if self.plan:
                choice += " (measured under this plan)"
        return Advice(choice, reasons)

    def _against_fp16(self) -> Iterator[str]:
        """Yield the evidence that fp16's range is too narrow for this model."""
        extremes = self.extremes
        faults = [one for one in self._precision_faults() if one.dtype == "fp16" and one.cause != "rounding"]
        if faults:
            yield f"fp16 lacks the range: {_code(faults[0].headline)}."
            return
        peaks = extremes.largest()
        if peaks and headroom(peaks[0].value) < _SAFE_BITS:
            yield f"It does not fit fp16 safely: {self._place(peaks[0])} reaches {figure(peaks[0].value)} of 65504."
        if self.view.dtype == "fp16" and any(one.cause == "unknown" for one in self.view.incidents):
            yield "A failure could not be diagnosed, and may be an overflow."
        unexplained = self.view.handle is None and not self.view.incidents
        if extremes.non_finite and self.view.dtype == "fp16" and unexplained:
            yield f"NaN or inf in the output of {self._place(extremes.non_finite)} may be an overflow."
        underflows = extremes.underflows()
        if underflows and underflows[0].whole:
            yield f"The gradients of {self._name(underflows[0].path)} are too small for fp16."

    def _against_bf16(self) -> Iterator[str]:
        """Yield the evidence that bf16 has too few digits for this model."""
        faults = [one for one in self._precision_faults() if one.dtype == "bf16" or one.cause == "rounding"]
        if faults:
            yield f"bf16 lacks the digits: {_code(faults[0].headline)}."
        elif (error := self._bf16_error()) and error.value >= _COARSE:
            yield f"bf16 is coarse here: it rounds by about {error.value:.0%} in {self._place(error)}."

    def _precision_faults(self) -> list[Incident]:
        return [one for one in self.view.incidents if one.cause in ("overflow", "underflow", "rounding")]

    def _bf16_error(self) -> Seen | None:
        """Return the worst error of the last audit, as measured in bf16 or as estimated from fp16's."""
        error, incidents = self.extremes.last_error, self.view.incidents
        # An audit that a repair has followed may have measured the fault.
        if error is None or any(one.step >= error.step for one in self._precision_faults()):
            return None
        in_bf16 = self.view.dtype == "bf16" or any(one.action == "bf16" for one in incidents)
        return error if in_bf16 else error._replace(value=min(error.value * _BF16_PER_FP16, 1.0))

    def _place(self, seen: Seen) -> str:
        return f"{self._name(seen.path)} (step {seen.step})"

    def _name(self, path: str) -> str:
        return _code(path) if path else f"{self.root}'s own code"


def _code(text: str) -> str:
    """Return Markdown that shows `text` as it is, within a line."""
    text = printable(text)
    fence = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence} {text} {fence}" if "`" in text or text.endswith("\\") else f"`{text}`"
