"""What all front ends of a step that does not train have in common."""

from __future__ import annotations

import abc
import contextlib
import itertools
from typing import Any

from torch import Tensor

from lightning_amp_guard._distributed.evaluation import BatchRuns, Unshared
from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._guard.audit import Audit
from lightning_amp_guard._guard.decision import Attempt
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.precautions import withdraw_precautions
from lightning_amp_guard._guard.schedule import OFF_BEAT, Rarities
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._incident import AmpGuardError, Incident
from lightning_amp_guard._report.wording import first_error
from lightning_amp_guard._rollback.health import bad_outputs
from lightning_amp_guard._rollback.state import Slot, version
from lightning_amp_guard._tracing.suspects import Suspect
from lightning_amp_guard._utils.repeats import is_due
from lightning_amp_guard._utils.tensors import hold
from lightning_amp_guard._utils.tree import tensors_in

_LONGEST_GAP = 128


class EvaluationStep(Step):
    """Checks what each batch of one stage returns, logs and stores. Its repairs apply to evaluation only."""

    returns_targets = True
    """Whether its results may hold arrays with NaN on purpose, such as masked targets."""
    may_replay = False
    """Whether a sound batch of compiled code may run again, to be audited. Steps that predict often write files."""

    def __init__(self, guard: Guard, ranks: Ranks, stage: str) -> None:
        super().__init__(ranks)
        self.guard = guard
        self.stage = stage
        self.output: Any = None
        self.runs = BatchRuns(ranks, guard.attachment)
        self.failed_here = True
        self._bad: dict[int, Tensor] = {}
        self._meant: set[tuple[int, ...]] = set()
        """The `_kinds` of the arrays that were not finite in fp32 either, such as masked targets."""
        self._count = 0
        self._rarities = Rarities()

    @abc.abstractmethod
    def call(self, arguments: tuple[Any, ...], *, again: bool) -> Any:
        """Run the user's code for real."""

    def logged(self) -> list[Tensor]:
        """The results of the batch that are neither returned nor stored in the model."""
        return []

    def run(self, arguments: tuple[Any, ...]) -> None:
        """Guard one batch, and leave its result in `output`. For a sharded model this is a collective."""
        guard, ranks = self.guard, self.ranks
        guard.prepare(self)
        self.runs, self.failed_here = BatchRuns(ranks, guard.attachment), True
        self.number = self._count = self._count + 1
        scheduled = is_due(self._count) or self._count in OFF_BEAT or not self._count % _LONGEST_GAP
        record = guard.options.audit and not ranks.sharded and self._rarities.is_record(arguments)
        due = self._count == 1 or (guard.options.audit and (scheduled or record))
        self.window = guard.record(self, None, arguments, full=due and is_due(self._count))
        if ranks.sharded and ranks.group.any(self.window is None):
            self.release_window()
        try:
            if self.window is None:
                self._call(arguments, again=False)
                return
            own = arguments if self.unreplayable else self.window.arguments(0)
            verdict = guard.settle(self, self.attempt(self._attempt, own, False, due))
        except Unshared as unshared:
            error = unshared.error or self.stopped_by(unshared.elsewhere)
            raise error from error.__cause__
        finally:
            if self.window is not None:
                self.window.close()
        if verdict.fate is None and self._only_arrays_are_bad():
            self._meant |= self._kinds()
        self._bad = {}

    def take_output(self) -> Any:
        """The result of the batch. The step keeps nothing of it alive."""
        output, self.output, self.window = self.output, None, None
        return output

    def make_room(self) -> bool:
        return withdraw_precautions(self.guard, self)

    def redo(self, without: frozenset[int] | None) -> Attempt:
        assert self.window is not None
        (arguments,) = self.window.rewind()
        return self._attempt(arguments, True)

    def stopped_by(self, errors: dict[int, str]) -> AmpGuardError:
        """What a rank raises when the step has raised on others."""
        details = (f"the step raised {first_error(errors)}",)
        step = self.guard.now
        return AmpGuardError(Incident(step=step, stage=self.stage, cause="unknown", action="raised", details=details))

    def _call(self, arguments: tuple[Any, ...], *, again: bool) -> None:
        if self.ranks.several:
            self.output = self.runs.run(lambda: self.call(arguments, again=again))
        else:
            self.output = self.call(arguments, again=again)

    def _attempt(self, arguments: tuple[Any, ...], again: bool, audited: bool = False) -> Attempt:
        guard, sharded = self.guard, self.ranks.sharded
        audit = Audit(guard, self, everywhere=sharded) if audited else None
        own = [(slot, version(slot.tensor)) for slot in guard.state.slots if not slot.builtin]
        with audit.watching(self.window) if audit else contextlib.nullcontext():
            self._call(arguments, again=again)
        written = [slot for slot, before in own if before is None or version(slot.tensor) != before]
        if self.window is not None and not again:
            with guard.warnings.tolerating("looking at what a step changed", "a rollback may miss some of it"):
                self.window.learn()
        suspects: tuple[Suspect, ...] = ()
        suspicious = False
        if audit is not None and self.window is not None:
            stored = (new for new, _ in self.window.start.produced(written=written))
            audit.read(itertools.chain(tensors_in([self.output, self.logged()]), stored))
            suspects = audit.suspects()
            suspicious = bool(suspects) or (audit.needs_replay and self.may_replay and is_due(self._count))
        failed = not self._is_sound(written)
        if sharded:
            self.failed_here, failed = failed or bool(suspects), self.ranks.group.any(failed)
            suspicious = audit is not None and self.ranks.group.any(suspicious)
        meant = self.returns_targets and self._only_arrays_are_bad() and not self.ranks.sharded
        return Attempt(
            "output" if failed else None, "results", suspicious=suspicious, suspects=suspects, may_be_meant=meant
        )

    def _is_sound(self, written: list[Slot]) -> bool:
        assert self.window is not None
        self._bad = {}
        with self.guard.warnings.tolerating("checking the outputs of an evaluation step", "they go unchecked"):
            stored = self.window.start.produced(written=written)
            self._bad = bad_outputs([self.output, self.logged()], stored)
        return self._only_arrays_are_bad() and self._kinds() <= self._meant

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
