"""The batches of a step that does not train."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_amp_guard._diagnosis.finding import PrecisionFault, Undiagnosed
from lightning_amp_guard._distributed.rescue import Unshared
from lightning_amp_guard._guard.audit import Audit
from lightning_amp_guard._guard.runner import Runner
from lightning_amp_guard._guard.step import Arguments, Call, Step
from lightning_amp_guard._incident import AmpGuardError, Incident
from lightning_amp_guard._report import wording
from lightning_amp_guard._rollback.effects import stored_tensors
from lightning_amp_guard._rollback.health import bad_outputs
from lightning_amp_guard._rollback.targets import Slot
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._run.decision import CLEAN, Redo, StepReport
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.schedule import Schedule
from lightning_amp_guard._tracing.metrics import collected_tensors
from lightning_amp_guard._tracing.suspects import Suspect
from lightning_amp_guard._utils.repeats import is_due
from lightning_amp_guard._utils.tensors import hold, version
from lightning_amp_guard._utils.tree import tensors_in

_LONGEST_GAP = 128
_WITH_TARGETS = ("sanity_check", "validate", "test")
"""The stages whose results may hold arrays with NaN on purpose, such as masked targets."""


class Evaluation(Runner):
    """Checks what each batch of one stage returns, logs and stores. Its repairs apply to evaluation only."""

    def __init__(self, run: Run, step: Step) -> None:
        super().__init__(run, step)
        self.runs = step.ranks.evaluation_runs(run.attachment)
        self.output: Any = None
        """What the batch gave, if `call` has raised since."""
        self._failed_here = True
        """Whether the batch failed on this rank, and not only on others that hold shards of the model."""
        self._bad: dict[int, Tensor] = {}
        self._expected: set[tuple[int, ...]] = set()
        """The `_kinds` of the arrays that were not finite in fp32 either."""
        self._schedule = Schedule(step=1, longest_gap=_LONGEST_GAP)

    def call(self, arguments: Arguments) -> Any:
        """Run one batch, check it, redo it if it is repaired, and return its output. A collective if sharded.

        A batch that cannot be recorded runs unchecked.
        """
        ranks, audits = self.step.ranks, self.run.options.audit
        self.runs, self._failed_here = ranks.evaluation_runs(self.run.attachment), True
        self.diagnoser.number = number = self.diagnoser.number + 1
        if scheduled := self._schedule.is_due():
            self._schedule.after_due_step()
        self._schedule.after_step()
        unusual = audits and ranks.shards.knows_all(self._schedule.is_largest_yet(tensors_in(arguments, objects=True)))
        # The first batch is watched even with audits off, to learn what the step writes.
        audited = number == 1 or (audits and (scheduled or is_due(number))) or unusual
        self.window = self.record([arguments], full=audited and is_due(number))
        try:
            if ranks.shards.any(self.window is None):
                self.release_window()
            if self.window is None:
                return self.runs.run(lambda: self.step.call(Call(arguments)))
            call = Call(arguments if self.step.unreplayable else self.window.arguments(0))
            if self.settle(self.attempt(self._run_and_check, self.window, call, audited)).handling is None:
                self._expected |= self._kinds()
            output, self.output = self.output, None
            return output
        except Unshared as unshared:
            error = unshared.error or self.stopped_by(unshared.elsewhere)
            raise error from error.__cause__
        finally:
            self.release_window()
            self._bad = {}

    def stopped_by(self, errors: dict[int, str]) -> AmpGuardError:
        """Return what a rank raises when the step has raised on others."""
        finding = Undiagnosed(notes=(f"the step raised {wording.first_error(errors)}",))
        return AmpGuardError(self.run.wording.incident(finding, "raised", (), step=self.run.now, stage=self.step.stage))

    def _redo(self, window: Window, decision: Redo) -> StepReport:
        (arguments,) = window.rewind()
        report = self._run_and_check(window, Call(arguments, is_redo=True), audited=False)
        return report if decision.handling is None else CLEAN

    def adopt(self, fault: PrecisionFault, batch: Any, done: str, skipped: int = 0) -> None:
        super().adopt(replace(fault, notes=(*fault.notes, wording.INEXACT)) if self.runs.made else fault, batch, done)

    def _announce(self, incident: Incident, batch: Any) -> Incident:
        if self.step.defer is None or self.step.ranks.knows_all(self._failed_here):
            return super()._announce(incident, batch)
        if self._failed_here:
            self.step.defer(incident, batch)
        return incident

    def _run_and_check(self, window: Window, call: Call, audited: bool) -> StepReport:
        """Run the batch for real, and return how that went. A collective of the ranks that hold shards."""
        shards = self.step.ranks.shards
        audit = Audit(self.run, self.diagnoser, everywhere=False) if audited else None
        own = [(slot, version(slot.tensor)) for slot in self.run.state.inventory.slots if not slot.builtin]
        with audit.watching(window) if audit else contextlib.nullcontext():
            self.output = self.runs.run(lambda: self.step.call(call))
        written = [slot for slot, before in own if before is None or version(slot.tensor) != before]
        if not call.is_redo:
            self.learn()
        results, suspicious = [self.output, self.step.logged(window.start)], False
        suspects: tuple[Suspect, ...] = ()
        if audit is not None:
            stored = (new for new, _ in stored_tensors(window.start, written))
            audit.read(itertools.chain(tensors_in(results), stored), collected_tensors(self.run.model, window.start))
            suspects = audit.suspects()
            # A sound batch of compiled code has to run again to be audited, and steps that predict often write files.
            may_replay = self.step.stage == "validate" and is_due(self.diagnoser.number)
            suspicious = bool(suspects) or (audit.needs_replay and may_replay)
        failed = not self._is_sound(window, results, written)
        self._failed_here, failed = failed or suspicious, shards.any(failed)
        return StepReport(
            "output" if failed else None,
            "results",
            suspicious=audited and shards.any(suspicious),
            suspects=suspects,
            may_be_meant=self.step.stage in _WITH_TARGETS and shards.knows_all(self._only_arrays_are_bad()),
            spoiled=failed and self.runs.made > 0 and self.can_redo,
        )

    def _is_sound(self, window: Window, results: Any, written: list[Slot]) -> bool:
        """Return whether all that the batch gave or stored is finite, or is not in the way that earlier ones meant."""
        self._bad = {}
        with self.run.warnings.tolerating("checking the outputs of an evaluation step", "they go unchecked"):
            self._bad = bad_outputs(results, stored_tensors(window.start, written))
        return self._only_arrays_are_bad() and self._kinds() <= self._expected

    def _kinds(self) -> set[tuple[int, ...]]:
        """Return for each bad array its position, whether it has NaN or inf, and whether the batch has bad values."""
        if not self._bad or self.window is None:
            return set()
        flags = hold(
            [flag for values in self._bad.values() for flag in (values.isnan().any(), values.isposinf().any())]
        )
        in_batch = bool(self.window.bad_values())
        return {(*kind, in_batch) for kind in zip(self._bad, flags[::2], flags[1::2], strict=True)}

    def _only_arrays_are_bad(self) -> bool:
        return all(tensor.numel() > 1 for tensor in self._bad.values())
