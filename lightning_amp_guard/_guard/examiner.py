"""Getting one finding on a step, from replays on this rank or on all."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from lightning_amp_guard._diagnosis.audit import confirm
from lightning_amp_guard._diagnosis.failure import diagnose, undiagnosed
from lightning_amp_guard._diagnosis.finding import (
    Fault,
    Finding,
    Harmless,
    PrecisionFault,
    ScaleTooHigh,
    Settings,
    Undiagnosed,
    repair_of,
)
from lightning_amp_guard._diagnosis.origin import cause_of
from lightning_amp_guard._distributed.findings import combine
from lightning_amp_guard._distributed.ranks import Raised
from lightning_amp_guard._guard.decision import Attempt
from lightning_amp_guard._guard.ledger import Ledger
from lightning_amp_guard._guard.loss_scale import COLLAPSED, NO_SCALE
from lightning_amp_guard._guard.options import Options
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._plan.attachment import Attachment
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls, Replayer
from lightning_amp_guard._report.listener import Listener, log
from lightning_amp_guard._report.progress import ProgressLog
from lightning_amp_guard._report.wording import on_ranks
from lightning_amp_guard._rollback.health import Symptom
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._tracing.sites import Site
from lightning_amp_guard._tracing.suspects import Screen
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.repeats import Once, is_due

T = TypeVar("T")
_LEAST_GRADIENT = 1e-8
"""Below this a gradient is lost in any healthy fp16 run, and an optimizer with a smaller `eps` only follows noise."""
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
        self.warnings = Once()
        self.replays = 0
        """How often it has set out to replay a step."""
        self._device = device
        self._forbidden = forbidden
        self._unrepaired: dict[tuple[str, str, Symptom], tuple[Fault, int]] = {}
        self._dismissed: dict[str, dict[Site, tuple[float, float]]] = {}
        """For each stage, the sites that replays have looked into: how bad each was, and when it counts again."""

    def forget(self) -> None:
        """Call when the plan has changed, which may have cured the faults that had no repair."""
        self._unrepaired.clear()

    def screen(self, step: Step) -> Screen:
        groups = [group for optimizer in step.optimizers for group in optimizer.param_groups]
        eps = min((group["eps"] for group in groups if isinstance(group.get("eps"), float)), default=math.inf)
        dismissed = self._dismissed.get(step.stage, {}).items()
        sizes = {site: size for site, (size, until) in dismissed if step.number < until}
        return Screen(max(eps, _LEAST_GRADIENT), sizes)

    def settings(self, step: Step) -> Settings:
        options, scaling = self._options, self._ledger.track(step.track).scale if step.training else NO_SCALE
        scale = scaling.value
        return Settings(
            plan=self._ledger.training_plan if step.training else self._ledger.plan,
            dtype=options.dtype,
            scale=scale,
            has_scale=not scaling.is_fixed,
            top_scale=max(scale, options.init_scale) if scale <= COLLAPSED and not scaling.is_fixed else scale,
            min_scale=scaling.minimum,
            forbidden=self._forbidden,
            allow_bf16=options.bf16_allowed(self._device),
            max_fp32_share=options.max_fp32_share,
            reads_gradients=step.steps_inside,
            may_dismiss=not step.ranks.several,
            screen=self.screen(step),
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
        self.replays += 1
        ranks, together = step.ranks, together or step.ranks.sharded
        if step.unreplayable:
            raise ReplayError(step.unreplayable)
        if (together and ranks.group.any(window is None)) or window is None:
            raise ReplayError("it could not be recorded")

        def replay(calls: Calls, recorder: Recorder) -> None:
            with step.replaying_at(recorder.outcome.scale):
                step.replay(calls, recorder)

        def prepared(replayer: Replayer) -> T:
            replayer.before_run = ProgressLog() if ranks.group.rank == 0 else None
            # Where ranks replay together, ballast that ran one of them out of memory would hang the others.
            replayer.optimizers = () if together else step.optimizers
            return procedure(replayer)

        try:
            with self._attachment.detached():
                return ranks.replay(window, replay, prepared, together=together, raised=raised)
        except ReplayError:
            raise
        except Exception as error:
            raise_if_interrupt(error)
            log.debug("A replay failed", exc_info=True)
            raise ReplayError(f"replaying it failed with {error!r}") from error
        finally:
            if step.training:
                ranks.wrapper.forget_replays()

    def examine(self, step: Step, attempt: Attempt, *, repair: bool) -> tuple[Attempt, Finding]:
        """The finding on an attempt, and the attempt as the ranks see it. A collective of `step.group`."""
        if attempt.symptom is None:
            return attempt, self._confirm(step, attempt, repair)
        ranks, scale = step.ranks, self._ledger.track(step.track).scale
        raised, ranks.raised = (ranks.raised, None) if step.training else (None, ranks.raised)
        own = "exception" if raised else attempt.symptom, attempt.helps_down_to, attempt.surprising, attempt.suspicious
        in_forward = any(not suspect.event.site.scaled for suspect in attempt.suspects)
        symptoms, opinions, surprised, suspicious, suspecting = zip(*step.group.gather((*own, in_forward)), strict=True)
        if "exception" in symptoms:
            attempt = attempt._replace(symptom="exception", error=raised.error if raised else attempt.error)
        only_gradients = all(symptom == "gradient" for symptom in symptoms)
        if only_gradients and any(suspicious):
            attempt = attempt._replace(symptom=None, suspicious=True, gradients_lost=True)
            return attempt, self._confirm(step, attempt, repair)
        if only_gradients and scale.backing_off_helps:
            return attempt, ScaleTooHigh(scale.helps_down_to)
        if only_gradients and (helps := _agreed(opinions, surprised)):
            finding: Finding = ScaleTooHigh(helps)
        elif len(symptoms) == 1:
            finding = self._diagnose(step, step.window, symptoms[0], repair, raised=attempt.error)
        else:
            finding = self._diagnose_on_all_ranks(step, raised, symptoms, repair)
        self._ledger.dismissed += all(surprised) and isinstance(finding, ScaleTooHigh)
        if isinstance(finding, ScaleTooHigh) and any(suspecting):
            # A fault that stays finite in the forward pass often inflates the gradients too.
            attempt = attempt._replace(suspects=tuple(s for s in attempt.suspects if not s.event.site.scaled))
            helps = finding.helps_down_to or 1.0
            hidden = self._confirm(step, attempt, repair, max(helps / 16, min(helps, 1.0)))
            return attempt, hidden if isinstance(hidden, Fault) else finding
        if isinstance(finding, Undiagnosed) and only_gradients and scale.value > scale.minimum:
            return attempt, ScaleTooHigh(scale.minimum)  # With no replay, do as GradScaler does.
        if isinstance(finding, Undiagnosed) and step.unreplayable and attempt.symptom != "exception":
            named = _unverified(attempt, step.unreplayable, finding.notes[:1])
            return attempt, ranks.combine(step.group.gather(named)) or finding if step.training else named or finding
        return attempt, finding

    def _confirm(self, step: Step, attempt: Attempt, repair: bool, scale: float | None = None) -> Finding:
        """Replay on the ranks that have suspects. If none has, the step is compiled, and all of them replay."""
        sharing = step.ranks.group if step.ranks.sharded else step.group
        expected, settings, own = sharing.any(bool(attempt.suspects)), self.settings(step), None
        settings = settings if scale is None else replace(settings, scale=scale)
        if attempt.suspects or step.ranks.sharded or not expected:
            try:
                own, replays = self.replay(
                    step, step.window, lambda r: confirm(r, settings, expected=expected, repair=repair)
                )
                own = own and replace(own, replays=replays, lost=tuple(step.window.lost if step.window else ()))
            except ReplayError as error:
                own = _unverified(attempt, str(error))
                if own is None:
                    self.warnings.warn(
                        "audit", f"a step could not be compared with fp32, because {error}. Training goes on."
                    )
        finding = (step.ranks.combine(step.group.gather(own)) if step.training else own) or Harmless()
        if not (repair_of(finding) and self._options.on_fault == "repair"):
            # What does no harm now may do so later, as under a loss weight that is ramped up.
            until = 2 * step.number if isinstance(finding, Harmless) else math.inf
            sites = {suspect.event.site: (suspect.size, until) for suspect in attempt.suspects}
            self._dismissed.setdefault(step.stage, {}).update(sites)
        self._ledger.dismissed += expected and isinstance(finding, Harmless)
        return finding

    def _diagnose_on_all_ranks(
        self, step: Step, raised: Raised | None, symptoms: Sequence[Symptom], repair: bool
    ) -> Finding:
        ranks, group = step.ranks, step.group
        error, window = raised or (None, step.window)
        worst = min(symptoms, key=_WORST_FIRST.index)
        if worst == "exception":
            ranks.wrapper.start_over()
        if unrecorded := [rank for rank, missing in enumerate(group.gather(step.window is None)) if missing]:
            # That rank could not redo the step with the others.
            return undiagnosed(worst, ReplayError(f"it could not be recorded {on_ranks(unrecorded)}"))
        if not ranks.sharded:
            answered = ranks.answered
            own = self._diagnose(step, window, symptoms[group.rank], repair, raised=error)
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
            return replace(undiagnosed(symptom, error), lost=tuple(window.lost if window else ()))
        if not isinstance(finding, Fault):
            return finding
        if symptom != "exception" and not (repair_of(finding) and self._options.on_fault == "repair"):
            self._unrepaired[key] = finding, times + 1
        return replace(finding, replays=replays, lost=tuple(window.lost if window else ()))


def _agreed(opinions: Sequence[float | None], surprised: Sequence[bool]) -> float | None:
    """How far to back off with no replay. One rank with a reason for its overflow explains it to all."""
    given = [opinion for opinion, puzzled in zip(opinions, surprised, strict=True) if not puzzled]
    if None in given or min(given, default=math.inf) == math.inf:  # type: ignore[type-var]
        return None
    return min(given)  # type: ignore[type-var]


def _unverified(attempt: Attempt, reason: str, notes: tuple[str, ...] = ()) -> PrecisionFault | None:
    """The fault as the shadows of the real step have seen it."""
    if not attempt.suspects:
        return None
    origin = attempt.suspects[0].event
    return PrecisionFault(cause=cause_of(origin), origin=origin, notes=notes, unverified=reason)
