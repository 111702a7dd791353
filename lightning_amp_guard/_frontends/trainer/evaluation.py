"""Sending a Trainer's validation, test and prediction steps to the guard."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import LightningModule

from lightning_amp_guard._distributed.ranks import Ranks, located
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.steps import muted, why_unreplayable
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.step import Call, Step
from lightning_amp_guard._incident import AmpGuardError, Incident
from lightning_amp_guard._ops.sites import boundary
from lightning_amp_guard._utils.patches import patched

_METHODS = {
    "sanity_check": "validation_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
_Held = list[tuple[int, Incident]]


def attach_evaluation(
    stack: contextlib.ExitStack, model: LightningModule, guard: Guard, ranks: Ranks
) -> Callable[[], None]:
    """Get between the strategy and the evaluation steps, until `stack` closes.

    Returns what to call after the last batch of each loop, ahead of the epoch's hooks. That is a collective.
    """
    trainer, stages = model.trainer, {stage: _Stage(model, guard, ranks, stage) for stage in _METHODS}

    def validation_step(*arguments: Any) -> Any:
        return stages["sanity_check" if trainer.sanity_checking else "validate"](*arguments)

    methods = {"validation_step": validation_step, "test_step": stages["test"], "predict_step": stages["predict"]}
    stack.enter_context(patched(trainer.strategy, **methods))

    def share() -> None:
        if trainer.state.stage is not None:
            stages[trainer.state.stage.value].share()

    return share


class _Stage:
    """Takes the place of the strategy's method for one stage.

    Ranks need not have the same number of batches. So each repairs its own, and what the others have yet to hear of
    is shared when the loop ends. A sharded model runs every batch on all ranks, which diagnose and redo it together.
    """

    def __init__(self, model: LightningModule, guard: Guard, ranks: Ranks, stage: str) -> None:
        self._trainer, self._guard, self._ranks, name = model.trainer, guard, ranks, _METHODS[stage]
        method = getattr(self._trainer.strategy, name)

        @boundary
        def call(call: Call) -> Any:
            if call.is_redo:
                private.begin_batch(model, call.arguments[0], name)
            return method(*call.arguments)

        self._step = Step(
            call,
            functools.partial(muted, model),
            stage,
            ranks,
            unreplayable=why_unreplayable(getattr(model, name)),
            logged=functools.partial(private.first_logged, self._trainer),
            defer=self._hold,
        )
        self._evaluation = guard.evaluation(self._step)
        self._number = 0
        self._held: _Held = []
        self._batches: dict[str, Any] = {}
        self._error: Exception | None = None
        """What the user's step has raised."""
        self._is_quiet = False
        """Whether this loop's last step went through without a collective."""

    def __call__(self, *arguments: Any) -> Any:
        self._number += 1
        self._ranks.wrapper.before_step(training=False)
        self._guard.run.now = self._trainer.global_step
        try:
            output = self._guard.evaluate(self._step, arguments)
        except Exception as error:
            runs = self._evaluation.runs
            if not runs.may_postpone(error):
                raise
            if isinstance(error, AmpGuardError) and runs.finished:
                output = self._evaluation.output  # The others may yet need this rank. The incident stops all later.
            elif self._is_quiet and not runs.made and private.has_one_loader(self._trainer):
                self._error = None if isinstance(error, AmpGuardError) else error
                raise StopIteration from None  # Lightning then ends the loop, where the others are told.
            else:
                self._announce([(self._ranks.rank, self._held)])
                raise
        self._is_quiet, self._evaluation.output = not self._evaluation.runs.made, None
        return output

    def _hold(self, incident: Incident, batch: Any) -> None:
        self._held.append((self._number, incident))
        self._batches.setdefault(incident.headline, batch)

    def share(self) -> None:
        """Leave all ranks with one plan and the same incidents, or stop them all. A collective, at the loop's end."""
        run, guard_state = self._guard.run, self._guard.run.guard_state
        error, self._error, self._is_quiet, self._number = self._error, None, False, 0
        promotions, held = zip(*self._ranks.gather((guard_state.promotions, self._held)), strict=True)
        if any(own != promotions[0] for own in promotions):
            guard_state.promotions = []
            guard_state.promote(*(promotion for own in promotions for promotion in own))
            # DDP can broadcast only buffers that have the same dtype everywhere.
            run.attachment.attach(guard_state.plan)
        errors, incidents = self._ranks.errors(error), self._announce(enumerate(held))
        if error is not None:
            raise error
        if errors:
            raise self._evaluation.stopped_by(errors)
        for incident in incidents:
            if incident.action == "raised":
                raise AmpGuardError(incident)

    def _announce(self, held: Iterable[tuple[int, _Held]]) -> list[Incident]:
        """Announce the incidents that each rank has held back, one for each fault however many ranks met it."""
        entries = [(number, rank, incident) for rank, own in held for number, incident in own]
        # A rank that found nothing in a batch where another found a fault has only received that rank's values.
        explained = {number for number, _, incident in entries if incident.cause != "unknown"}
        faults = located(
            (rank, (incident.headline, incident.plan if incident.repaired else number), incident)
            for number, rank, incident in sorted(entries, key=lambda entry: entry[:2])
            if incident.cause != "unknown" or number not in explained
        )
        batches, self._held, self._batches = self._batches, [], {}
        return [self._guard.run.announce(incident, batches.get(incident.headline)) for incident in faults]
