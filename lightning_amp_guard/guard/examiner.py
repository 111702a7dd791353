"""Getting one finding on a step, from replays on this rank or on all."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from lightning_amp_guard.base.repeats import is_due
from lightning_amp_guard.diagnosis.failure import diagnose, undiagnosed
from lightning_amp_guard.diagnosis.finding import Fault, Finding, ScaleTooHigh, Settings, Undiagnosed, repair_of
from lightning_amp_guard.distributed.findings import combine
from lightning_amp_guard.guard.decision import Attempt
from lightning_amp_guard.guard.ledger import Ledger
from lightning_amp_guard.guard.loss_scale import COLLAPSED
from lightning_amp_guard.guard.options import Options
from lightning_amp_guard.guard.step import Step
from lightning_amp_guard.plan.attachment import Attachment
from lightning_amp_guard.replay.outcome import ReplayError
from lightning_amp_guard.replay.replayer import Replayer
from lightning_amp_guard.report.listener import Listener, log
from lightning_amp_guard.report.wording import on_ranks
from lightning_amp_guard.rollback.health import Symptom
from lightning_amp_guard.rollback.window import Window

T = TypeVar("T")
_WORST_FIRST: tuple[Symptom, ...] = ("exception", "loss", "buffer", "gradient", "output")


class Examiner:
    def __init__(
        self,
        options: Options,
        ledger: Ledger,
        attachment: Attachment,
        listener: Listener,
        device: torch.device,
        forbidden: tuple[str, ...],
    ) -> None:
        self._options = options
        self._ledger = ledger
        self._attachment = attachment
        self._listener = listener
        self._device = device
        self._forbidden = forbidden
        self._unrepaired: dict[tuple[str, str, Symptom], tuple[Fault, int]] = {}

    def forget(self) -> None:
        """Call when the plan has changed, which may have cured the faults that had no repair."""
        self._unrepaired.clear()

    def settings(self, step: Step) -> Settings:
        options, scale = self._options, self._ledger.track(step.track).scale.value if step.training else 1.0
        groups = [group for optimizer in step.optimizers for group in optimizer.param_groups]
        return Settings(
            plan=self._ledger.training_plan if step.training else self._ledger.plan,
            scale=scale,
            top_scale=max(scale, options.init_scale) if scale <= COLLAPSED and step.training else scale,
            min_scale=options.min_scale,
            forbidden=self._forbidden,
            allow_bf16=options.bf16_allowed(self._device),
            max_fp32_share=options.max_fp32_share,
            may_dismiss=not step.ranks.several,
            negligible_gradient=min((g["eps"] for g in groups if isinstance(g.get("eps"), float)), default=math.inf),
        )

    def replay(
        self,
        step: Step,
        window: Window | None,
        procedure: Callable[[Replayer], T],
        *,
        together: bool = False,
        raised: Exception | None = None,
    ) -> tuple[T, int]:
        """Run `procedure` on replays of `window`. Returns its result and the replays it took, or raises ReplayError.

        It is a collective with `together`, and for a sharded model.
        """
        self._listener.on_replay()
        ranks, together = step.ranks, together or step.ranks.sharded
        if step.unreplayable:
            raise ReplayError(step.unreplayable)
        if (together and ranks.group.any(window is None)) or window is None:
            raise ReplayError("it could not be recorded")
        try:
            with self._attachment.detached():
                return ranks.replay(window, step.replay, procedure, together=together, raised=raised)
        except ReplayError:
            raise
        except Exception as error:
            log.debug("A replay failed", exc_info=True)
            raise ReplayError(f"replaying it failed with {error!r}") from error
        finally:
            if step.training:
                ranks.wrapper.forget_replays()

    def examine(self, step: Step, attempt: Attempt, *, repair: bool) -> tuple[Attempt, Finding]:
        """The finding on a failed attempt, and the attempt as the ranks see it. A collective of `step.group`."""
        assert attempt.symptom is not None
        ranks, scale = step.ranks, self._ledger.track(step.track).scale
        raised, ranks.raised = (ranks.raised, None) if step.training else (None, ranks.raised)
        symptoms: list[Symptom] = step.group.gather("exception" if raised else attempt.symptom)
        if "exception" in symptoms:
            attempt = attempt._replace(symptom="exception", error=raised.error if raised else attempt.error)
        only_gradients = all(symptom == "gradient" for symptom in symptoms)
        if only_gradients and scale.backing_off_helps:
            return attempt, ScaleTooHigh(scale.helps_down_to)
        if len(symptoms) == 1:
            finding = self._diagnose(step, step.window, symptoms[0], repair, raised=attempt.error)
        else:
            finding = self._diagnose_on_all_ranks(step, raised.window if raised else step.window, symptoms, repair)
        if isinstance(finding, Undiagnosed) and only_gradients and scale.value > scale.minimum:
            return attempt, ScaleTooHigh(scale.minimum)  # With no replay, do as GradScaler does.
        return attempt, finding

    def _diagnose_on_all_ranks(
        self, step: Step, window: Window | None, symptoms: Sequence[Symptom], repair: bool
    ) -> Finding:
        ranks, group = step.ranks, step.group
        worst = min(symptoms, key=_WORST_FIRST.index)
        if worst == "exception":
            ranks.wrapper.start_over()
        if unrecorded := [rank for rank, missing in enumerate(group.gather(step.window is None)) if missing]:
            # That rank could not redo the step with the others.
            return undiagnosed(worst, ReplayError(f"it could not be recorded {on_ranks(unrecorded)}"))
        if not ranks.sharded:
            answered = ranks.answered
            own = self._diagnose(step, window, symptoms[group.rank], repair)
            found, guessed = zip(*group.gather((own, ranks.answered > answered)), strict=True)
            finding = combine(dict(enumerate(found)))
            # Made-up answers to the step's collectives can hide a fault, or cause one. A repair has proved itself.
            in_doubt = isinstance(finding, Fault) and finding.cause != "data" and not repair_of(finding)
            if not (in_doubt and any(guessed)) or worst == "exception":
                return finding
        elif worst == "exception" and set(symptoms) != {"exception"}:
            reason = "the model is sharded, and a replay that raises on some ranks would hang"
            return undiagnosed(worst, ReplayError(reason))
        failed = [rank for rank, symptom in enumerate(symptoms) if symptom != "gradient"]
        return ranks.locate(self._diagnose(step, window, worst, repair, together=True), failed)

    def _diagnose(
        self,
        step: Step,
        window: Window | None,
        symptom: Symptom,
        repair: bool,
        *,
        together: bool = False,
        raised: Exception | None = None,
    ) -> Finding:
        key = step.stage, step.track, symptom
        earlier, times = self._unrepaired.get(key, (None, 0))
        # A fault that keeps coming back gets a fresh look ever more rarely, in case it is another by now.
        earlier = None if times > 4 and is_due(times) else earlier
        runaway = self._ledger.track(step.track).trend.runaway() if step.training else None

        def procedure(replayer: Replayer) -> Finding:
            return diagnose(replayer, self.settings(step), symptom, runaway=runaway, earlier=earlier, repair=repair)

        try:
            finding, replays = self.replay(step, window, procedure, together=together, raised=raised)
        except ReplayError as error:
            return undiagnosed(symptom, error)
        if not isinstance(finding, Fault):
            return finding
        if symptom != "exception" and not (repair_of(finding) and self._options.on_fault == "repair"):
            self._unrepaired[key] = finding, times + 1
        return replace(finding, replays=replays)
