"""Getting one finding on a step, from replays on this rank or on all."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeVar, cast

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
)
from lightning_amp_guard._diagnosis.origin import cause_of
from lightning_amp_guard._distributed.ranks import SOLO, Ranks
from lightning_amp_guard._guard.step import Replay, Step
from lightning_amp_guard._hooks.leftovers import Leftovers
from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._replay.calls import Calls
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Replayer
from lightning_amp_guard._report import messages
from lightning_amp_guard._report.listener import ProgressLog, log
from lightning_amp_guard._rollback.changes import Change, assign_all
from lightning_amp_guard._rollback.health import Symptom
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._run.decision import StepReport
from lightning_amp_guard._run.loss_scale import NO_SCALE
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._tracing.suspects import Screen, Suspect
from lightning_amp_guard._utils.errors import Failure, ignoring, raise_if_interrupt
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.repeats import is_due

T = TypeVar("T")
_LEAST_GRADIENT = 1e-8
"""Below this a gradient is lost in any healthy fp16 run, and an optimizer with a smaller `eps` only follows noise."""
_SAME_LOSS = 0.01
"""How far two runs of one step may differ, with kernels that are not deterministic."""
_EXPIRY = 1.8
"""How many times as long a run must get for a dismissed suspect to count again, which it has by the next due audit."""
_ANOTHER_LOSS = "its recording gives another loss. AmpGuard, which is handed the function, needs no recording"


class Diagnoser:
    """Replays the windows of one step.

    Args:
        peers: The ranks that come to a verdict together.
        replaying: Returns the context for one replay of a window at a loss scale, which yields what runs the step.
    """

    def __init__(
        self, run: Run, step: Step, peers: Ranks, replaying: Callable[[Window, float], AbstractContextManager[Replay]]
    ) -> None:
        self.number = 0
        """That of the window at hand, counted from 1."""
        self.flaw: str | None = None
        """Why the window at hand cannot be replayed, if the front end knows that its recording is not the step."""
        self.review: Callable[[Replayer, Fault], Fault] = lambda _, fault: fault
        """Gets each fault that replays have found, and may run more, to see what a redo would get wrong."""
        self._run, self._step, self._peers, self._replaying = run, step, peers, replaying
        self._training = step.stage == "train"
        self._unrepaired: dict[tuple[Plan, Symptom], tuple[Fault, int]] = {}
        """The last fault that was not repaired, and how often it has been met. Another plan may have cured it."""
        self._dismissed: dict[Site, tuple[float, float]] = {}
        """The sites that replays have been run for: how bad each was, and the window from which it counts again."""

    @property
    def plan(self) -> Plan:
        return self._run.guard_state.training_plan if self._training else self._run.guard_state.plan

    def screen(self) -> Screen:
        """Return what picks the suspects of an audit: above the optimizers' `eps`, and not recently dismissed."""
        groups = [group for optimizer in self._step.optimizers() for group in optimizer.param_groups]
        eps = min((group["eps"] for group in groups if isinstance(group.get("eps"), float)), default=math.inf)
        sizes = {site: size for site, (size, until) in self._dismissed.items() if self.number < until}
        return Screen(max(eps, _LEAST_GRADIENT), sizes)

    def settings(self) -> Settings:
        """Return the run as it stands, for a diagnosis."""
        run = self._run
        scale = run.guard_state.progress[self._step.optimizer_key].scale if self._training else NO_SCALE
        settings = run.options.settings(self.plan, scale, run.forbidden, run.device, self.screen())
        return replace(settings, reads_gradients=self._step.manual, allow_casts=self._training)

    def replay(
        self,
        window: Window | None,
        procedure: Callable[[Replayer], T],
        *,
        peers: Ranks | None = None,
        raised: Exception | None = None,
    ) -> T:
        """Return what `procedure` makes of replays of `window`, or raise ReplayError.

        It is a collective of `peers`, which are by default the ranks that can only run the model together.
        """
        run, step, ranks = self._run, self._step, self._step.ranks
        run.listener.on_replay()
        run.replays += 1
        if step.unreplayable:
            raise ReplayError(step.unreplayable)
        peers = peers or ranks.shards
        if peers.any(window is None) or window is None:
            raise ReplayError(self.flaw or "it could not be recorded")

        def replay(calls: Calls, recorder: Recorder) -> None:
            with self._replaying(window, recorder.outcome.scale) as run_step:
                run_step(calls, recorder)

        def prepared(replayer: Replayer) -> T:
            replayer.before_run = ProgressLog() if run.prints else None
            # Where ranks replay together, ballast that ran one of them out of memory would hang the others.
            replayer.optimizers = () if replayer.is_collective else step.optimizers()
            if window.losses and not run.compiled:  # A compiler draws and rounds in its own way.
                self._reproduce_losses(replayer)
            result = procedure(replayer)
            return cast(T, self.review(replayer, result)) if isinstance(result, Fault) else result

        began = time.monotonic()
        try:
            with run.attachment.detached():
                result, count = ranks.replay(window, replay, prepared, peers, raised)
        except Exception as error:
            raise_if_interrupt(error)
            log.debug("A replay failed", exc_info=True)
            raise ReplayError.of(error) from None
        finally:
            run.replay_seconds += time.monotonic() - began
            if self._training:
                ranks.wrapper.forget_replays()
        run.replays_made += count
        if not isinstance(result, Fault):
            return result
        beyond = messages.beyond_rollback(window.appended or (), run.state.too_large, run.state.repeated)
        return replace(result, replays=count, lost=tuple(window.lost), notes=(*result.notes, *beyond))

    def _reproduce_losses(self, replayer: Replayer) -> None:
        """Raise ReplayError unless a replay of a recording gives each loss that was finite in the real step."""
        wanted = {position: float(loss.sum()) for position, loss in replayer.window.losses.items()}
        wanted = {position: loss for position, loss in wanted.items() if math.isfinite(loss)}
        if not replayer.on_all_ranks(not wanted):
            got = enumerate(replayer.run(self.plan, 1.0, compare=False).losses)
            same = all(math.isclose(loss, wanted[i], rel_tol=_SAME_LOSS) for i, loss in got if i in wanted)
            if not replayer.on_all_ranks(same):
                raise ReplayError(_ANOTHER_LOSS)
        replayer.window.losses = {}

    def diagnose(self, window: Window | None, report: StepReport, *, repair: bool) -> tuple[StepReport, Finding]:
        """Return the report as the ranks see it, and the finding on it. A collective of `peers`."""
        window = None if self.flaw else window
        if report.symptom is None:
            return report, self._confirm(window, report, repair)
        peers, scale = self._peers, self._run.guard_state.progress[self._step.optimizer_key].scale
        error, failed_window = peers.take_raised() or (report.error, window)
        own = "exception" if error else report.symptom, report.helps_down_to, report.surprising, report.suspicious
        in_forward = tuple(suspect for suspect in report.suspects if not suspect.event.site.scaled)
        symptoms, opinions, surprised, suspicious, suspecting = zip(
            *peers.gather((*own, bool(in_forward))), strict=True
        )
        if "exception" in symptoms:
            report = report._replace(symptom="exception", error=error)
        only_gradients = all(symptom == "gradient" for symptom in symptoms)
        if only_gradients and any(suspicious):
            report = report._replace(symptom=None, suspicious=True, spoiled=True)
            return report, self._confirm(window, report, repair)
        if only_gradients and scale.backing_off_helps:
            return report, ScaleTooHigh(scale.helps_down_to)

        diagnose_here = functools.partial(self._diagnose_failure, failed_window, repair, error)
        helps = _agreed(opinions, surprised) if only_gradients else None
        finding = ScaleTooHigh(helps) if helps else peers.diagnose(diagnose_here, symptoms, recorded=window is not None)
        self._run.guard_state.dismissed += all(surprised) and isinstance(finding, ScaleTooHigh)
        if isinstance(finding, ScaleTooHigh) and any(suspecting):
            # A fault that stays finite in the forward pass often inflates the gradients too.
            report, helps = report._replace(suspects=in_forward), finding.helps_down_to or 1.0
            hidden = self._confirm(window, report, repair, max(helps / 16, min(helps, 1.0)))
            return report, hidden if isinstance(hidden, Fault) else finding
        if isinstance(finding, Undiagnosed) and only_gradients and scale.value > scale.minimum:
            return report, ScaleTooHigh(scale.minimum)  # With no replay, do as GradScaler does.
        if isinstance(finding, Undiagnosed) and report.symptom != "exception":
            return report, peers.agree(_unverified(report, finding.reason, finding.notes[:1])) or finding
        return report, finding

    def forget(self, suspects: Sequence[Suspect]) -> None:
        """Call when the last finding is repaired, so that it and its `suspects` are diagnosed afresh if they recur."""
        self._unrepaired.clear()
        for suspect in suspects:
            self._dismissed.pop(suspect.event.site, None)

    def _confirm(self, window: Window | None, report: StepReport, repair: bool, scale: float | None = None) -> Finding:
        """Replay on the ranks that have suspects. If none has, the step is compiled, and all of them replay."""
        run, own = self._run, None
        suspected = self._step.ranks.shards.any(bool(report.suspects))
        expected = self._peers.any(suspected)
        settings = self.settings() if scale is None else replace(self.settings(), scale=scale)
        if suspected or not expected:
            try:
                own = self.replay(
                    window, lambda replayer: confirm(replayer, settings, expected=expected, repair=repair)
                )
            except ReplayError as error:
                own = _unverified(report, str(error))
                if own is None:
                    message = f"a step could not be compared with fp32, because {error}. Training goes on."
                    run.warnings.warn("audit", message)
        finding = self._peers.agree(own) or Harmless()
        for suspect in report.suspects:
            # A wrong value that does no harm now may do so later, as under a loss weight that is ramped up.
            # Rounding in the gradients alone is judged by its size, since any fit that converges ends in it.
            expires = isinstance(finding, Harmless) and not suspect.only_gradients
            self._dismissed[suspect.event.site] = suspect.size, _EXPIRY * self.number - 1 if expires else math.inf
        run.guard_state.dismissed += expected and isinstance(finding, Harmless)
        return finding

    def _diagnose_failure(
        self, window: Window | None, repair: bool, raised: Exception | None, symptom: Symptom, peers: Ranks | None
    ) -> Finding:
        """Return what replays find in a window that has failed. A collective of `peers`."""
        run, key = self._run, (self._run.guard_state.plan, symptom)
        earlier, times = self._unrepaired.get(key, (None, 0))
        # A fault that keeps coming back is diagnosed afresh ever more rarely, in case it is another by now.
        earlier = None if times > 4 and is_due(times) else earlier
        runaway = run.guard_state.progress[self._step.optimizer_key].trend.runaway() if self._training else None

        def procedure(replayer: Replayer) -> Finding:
            return diagnose(replayer, self.settings(), symptom, runaway=runaway, earlier=earlier, repair=repair)

        try:
            finding = self.replay(window, procedure, peers=peers, raised=raised)
        except ReplayError as error:
            return replace(undiagnosed(symptom, error), lost=tuple(window.lost if window else ()))
        if isinstance(finding, Fault) and symptom != "exception":
            self._unrepaired[key] = finding, times + 1
        return finding

    def raises_again(self, window: Window | None, error: Exception, scale: float) -> bool:
        """Return whether a replay at this loss scale raises `error` too. It is True if this rank cannot tell."""
        with ignoring(ReplayError):
            again = self.replay(
                window, lambda replayer: replayer.run(self.plan, scale, compare=False), peers=SOLO, raised=error
            )
            return Failure.of(error).recurs_as(again.failure)
        return True

    def is_sound_without(self, window: Window | None, leftovers: Leftovers, peers: Ranks | None = None) -> bool:
        """Return whether a replay is sound without what has been stored from gradients that overflowed.

        It is a collective of `peers`, as for `replay`.
        """
        carried_on = []

        def procedure(replayer: Replayer) -> bool:
            replayer.after_run = lambda: carried_on.append(leftovers.are_carried_on())
            return self._is_sound(replayer, leftovers.undo) and not any(carried_on)

        with ignoring(ReplayError):
            return self.replay(window, procedure, peers=peers)
        return False

    def find_effects(self, window: Window) -> None:
        """Make sure that a replay has shown what a redo must not do a second time, if this rank can run one."""
        if window.appended is None:
            with ignoring(ReplayError):
                self.replay(window, lambda replayer: self._is_sound(replayer, window.after_rewind), peers=SOLO)

    def passes_after(self, window: Window | None, counters: Sequence[Change], batches: int) -> bool:
        """Return whether a replay is sound with the counters as after so many batches, and only so.

        It is False if this rank cannot tell.
        """
        later = [c._replace(new=c.old + batches * (c.new - c.old)) if type(c.old) is int else c for c in counters]

        def procedure(replayer: Replayer) -> bool:
            return self._is_sound(replayer, lambda: assign_all(later)) and not self._is_sound(replayer, None)

        with ignoring(ReplayError):
            return self.replay(window, procedure, peers=SOLO)
        return False

    def _is_sound(self, replayer: Replayer, after_rewind: Callable[[], None] | None) -> bool:
        with patched(replayer.window, after_rewind=after_rewind):
            return replayer.run(self.plan, 1.0, compare=False).symptom is None


def _agreed(opinions: Sequence[float | None], surprised: Sequence[bool]) -> float | None:
    """Return how far to back off with no replay. One rank with a reason for its overflow explains it to all."""
    given = [opinion for opinion, puzzled in zip(opinions, surprised, strict=True) if not puzzled]
    if None in given or min(given, default=math.inf) == math.inf:  # type: ignore[type-var]
        return None
    return min(given)  # type: ignore[type-var]


def _unverified(report: StepReport, reason: str, notes: tuple[str, ...] = ()) -> PrecisionFault | None:
    """Return the fault as the shadows of the real step have seen it."""
    if not report.suspects:
        return None
    origin = report.suspects[0].event
    return PrecisionFault(cause=cause_of(origin), origin=origin, notes=notes, unverified=reason)
