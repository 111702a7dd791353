"""What all front ends of a step that does not train have in common."""

from __future__ import annotations

import abc
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard.base.repeats import is_due
from lightning_amp_guard.distributed.evaluation import BatchRuns, Unshared
from lightning_amp_guard.distributed.ranks import Ranks
from lightning_amp_guard.guard.decision import Attempt
from lightning_amp_guard.guard.guard import Guard
from lightning_amp_guard.guard.step import Step
from lightning_amp_guard.incident import AmpGuardError, Incident
from lightning_amp_guard.ranges.hooks import RangeHooks
from lightning_amp_guard.report.wording import first_error
from lightning_amp_guard.rollback.health import bad_outputs

_LONGEST_GAP = 64


class EvaluationStep(Step):
    """Checks what each batch of one stage returns, logs and stores. Its repairs apply to evaluation only."""

    returns_targets = True
    """Whether its results may hold arrays with NaN on purpose, such as masked targets."""

    def __init__(self, guard: Guard, ranks: Ranks, stage: str) -> None:
        super().__init__(ranks)
        self.guard = guard
        self.stage = stage
        self.output: Any = None
        self.runs = BatchRuns(ranks, guard.attachment)
        self.failed_here = True
        self._bad: list[Tensor] = []
        self._tolerated = 0
        self._count = 0

    @abc.abstractmethod
    def call(self, arguments: tuple[Any, ...], *, again: bool) -> Any:
        """Run the user's code for real."""

    def logged(self) -> list[Tensor]:
        """The results of the batch that are neither returned nor stored in the model."""
        return []

    def before_batch(self) -> None:
        """Called once the batch has been recorded."""

    def run(self, arguments: tuple[Any, ...]) -> None:
        """Guard one batch, and leave its result in `output`. For a sharded model this is a collective."""
        guard, ranks = self.guard, self.ranks
        guard.prepare(self)
        self.runs, self.failed_here = BatchRuns(ranks, guard.attachment), True
        window = guard.record(self, None, arguments)
        self.window = None if ranks.sharded and ranks.group.any(window is None) else window
        try:
            if self.window is None:
                self._call(arguments, again=False)
                return
            self.before_batch()
            verdict = guard.settle(self, self.attempt(self._attempt, arguments, False))
        except Unshared as unshared:
            error = unshared.error or self.stopped_by(unshared.elsewhere)
            raise error from error.__cause__
        if verdict.fate is None and self._only_arrays_are_bad():
            self._tolerated = max(self._tolerated, len(self._bad))
        self._bad = []

    def take_output(self) -> Any:
        """The result of the batch. The step keeps nothing of it alive."""
        output, self.output, self.window = self.output, None, None
        return output

    def redo(self, without: frozenset[int] | None) -> Attempt:
        assert self.window is not None
        (arguments,) = self.window.rewind()
        return self._attempt(arguments, True)

    def stopped_by(self, errors: dict[int, str]) -> AmpGuardError:
        """What a rank raises when the step has raised on others."""
        details = (f"the step raised {first_error(errors)}",)
        step = self.guard.clock()
        return AmpGuardError(Incident(step=step, stage=self.stage, cause="unknown", action="raised", details=details))

    def _call(self, arguments: tuple[Any, ...], *, again: bool) -> None:
        if self.ranks.several:
            self.output = self.runs.run(lambda: self.call(arguments, again=again))
        else:
            self.output = self.call(arguments, again=again)

    def _attempt(self, arguments: tuple[Any, ...], again: bool) -> Attempt:
        guard = self.guard
        self._count += 1
        # Tokens and accuracies are finite whatever the logits were, so some batches get hooks on every module.
        due = guard.options.audit and not self.ranks.several and (is_due(self._count) or not self._count % _LONGEST_GAP)
        hooks = RangeHooks(guard.model, [torch.float16]) if due else None
        try:
            self._call(arguments, again=again)
        finally:
            if hooks is not None:
                hooks.remove()
        suspicious = hooks is not None and hooks.saw_non_finite(guard.device)
        failed = not self._is_sound()
        if self.ranks.sharded:
            self.failed_here, failed = failed, self.ranks.group.any(failed)
        meant = self.returns_targets and self._only_arrays_are_bad() and not self.ranks.sharded
        return Attempt("output" if failed else None, "results", suspicious=suspicious, may_be_meant=meant)

    def _is_sound(self) -> bool:
        assert self.window is not None
        self._bad = []
        with self.guard.warnings.tolerating("checking the outputs of an evaluation step", "they go unchecked"):
            self._bad = bad_outputs([self.output, self.logged()], self.window.start, self.window.device)
        return len(self._bad) <= self._tolerated and self._only_arrays_are_bad()

    def _only_arrays_are_bad(self) -> bool:
        return all(tensor.numel() > 1 for tensor in self._bad)
