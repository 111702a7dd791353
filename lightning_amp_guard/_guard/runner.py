"""Settling a window: the one loop that has a step diagnosed, repaired and redone."""

from __future__ import annotations

import abc
import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from lightning_amp_guard._diagnosis.finding import Fault, Finding, PrecisionFault, repair_of
from lightning_amp_guard._distributed.ranks import SOLO
from lightning_amp_guard._guard.diagnoser import Diagnoser
from lightning_amp_guard._guard.step import Arguments, Replay, Step
from lightning_amp_guard._incident import AmpGuardError, Incident
from lightning_amp_guard._plan.promotions import Promotion
from lightning_amp_guard._report import messages, wording
from lightning_amp_guard._report.listener import log
from lightning_amp_guard._report.wording import Handling
from lightning_amp_guard._rollback.gradients import OtherGradients
from lightning_amp_guard._rollback.health import Health
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._run.decision import APPLY, MOST_REDOS, Apply, Decision, Raise, Redo, Skip, StepReport, decide
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.errors import deferring_signals, raise_if_interrupt
from lightning_amp_guard._utils.memory import is_out_of_memory


class Runner(abc.ABC):
    """Runs the windows of one step. `Training` and `Evaluation` say how a window is checked and undone."""

    def __init__(self, run: Run, step: Step) -> None:
        self.run, self.step = run, step
        self.peers = step.ranks if step.stage == "train" else SOLO
        """The ranks that come to a verdict together. In evaluation they need not have as many batches."""
        self.diagnoser = Diagnoser(run, step, self.peers, self._replaying)
        self.window: Window | None = None
        """The record of the calls so far. None if they could not be recorded."""
        self.replay: Replay | None = None
        """The replay that is running, if one is."""
        self.fault: Incident | None = None
        """The last incident that was not repaired."""
        self.readings: list[Health] = []
        """What the checks of the gradients have shown, in the latest real run of the batch."""
        self.left_out: frozenset[int] | None = None
        """In the redo that saves what it can of a window with no repair, the parts that it does without."""
        self.others = OtherGradients(step.optimizers)
        """The gradients of what a loss reaches besides the optimizers' weights."""

    @abc.abstractmethod
    def _redo(self, window: Window, decision: Redo) -> StepReport:
        """Go back to the window's start and run it for real. A collective of `peers`."""

    def _diagnose(self, report: StepReport, *, repair: bool) -> tuple[StepReport, Finding]:
        """Return the report as the ranks see it, and the finding on it. A collective of `peers`."""
        return self.diagnoser.diagnose(self.window, report, repair=repair)

    def _conclude(self, report: StepReport, finding: Finding | None, verdict: Apply | Skip) -> bool:
        """Carry out a verdict. Return whether the window needs a redo all the same. A collective of `peers`."""
        if verdict.handling is not None:
            batch = self._batch_for(finding)
            if verdict.handling != "unchanged":
                self.undo(only_damage=isinstance(verdict, Apply) or verdict.only_damage)
            self.fault = self._report(finding, verdict.handling, batch)
        return False

    def undo(self, *, only_damage: bool) -> None:  # noqa: B027 (the results of an evaluation step stand)
        """Put back what the window wrote, or only what turned non-finite."""

    @property
    def applied(self) -> int:
        """How many optimizer steps inside the user's code have gone through in the batch at hand."""
        return 0

    @property
    def poisoned(self) -> list[str]:
        """The names of the buffers that `readings` have shown to turn non-finite."""
        return [slot.name for health in self.readings for slot in health.poisoned]

    @contextlib.contextmanager
    def _replaying(self, window: Window, scale: float) -> Iterator[Replay]:
        """A context for one replay of `window` at this loss scale."""
        self.replay = Replay(self.step, window.start, self.others, self._on_gradients)
        try:
            yield self.replay
        finally:
            self.replay = None

    def _on_gradients(self, optimizers: Any) -> None:  # noqa: B027
        """As for `Replay`."""

    def record(self, calls: Sequence[Arguments], window: Window | None = None, *, full: bool = False) -> Window | None:
        """Add calls to `window`, or to a new one that may be `full`. Return None if they cannot be recorded."""
        try:
            if window is None:
                if self.run.state.inventory.outline.has_changed():
                    self.run.state.scan()
                window = Window(self.run.state, self.run.device, full=full, one_stream=len(calls) > 1)
            for arguments in calls:
                window.add((None,) if self.step.unreplayable else arguments)
        except Exception as error:
            if window is not None:
                window.close()
            raise_if_interrupt(error)
            message = f"a step could not be recorded ({error!r}), so it could not be repaired either."
            self.run.warnings.warn("record", message)
            return None
        return window

    def learn(self) -> None:
        """Note which buffers and attributes the micro-batches have changed, so that later rollbacks restore them."""
        if self.window is not None:
            try:
                self.window.learn()
            except Exception as error:
                self.run.warnings.tolerate(error, "looking at what a step changed", "a rollback may miss some of it")

    def release_window(self) -> None:
        window, self.window = self.window, None
        if window is not None:
            window.close()

    @property
    def can_redo(self) -> bool:
        return self.window is not None and not (self.step.unreplayable or self.diagnoser.flaw)

    def attempt(self, function: Callable[..., StepReport], *arguments: Any) -> StepReport:
        """Return the report that `function` gives, or one of its exception if a diagnosis can follow."""
        try:
            return function(*arguments)
        except Exception as error:
            if self.step.ranks.knows_all(is_out_of_memory(error)) and self._withdraw_precautions():
                traceback.clear_frames(error.__traceback__)  # They hold activations.
                return StepReport(needs_redo=True)
            if self.peers.is_final(error):
                raise
            return StepReport("exception", error=error)

    def settle(self, report: StepReport) -> Apply | Skip:
        """Return whether to keep the window, after as many diagnoses and redos as it takes.

        Call it on all `peers`. Unless the report is clean on all of them, it is a collective.
        """
        if report.is_clean and not self._conclude(report, None, APPLY):
            return APPLY
        with deferring_signals():
            try:
                return self._settle(StepReport(needs_redo=True) if report.is_clean else report)
            except BaseException:
                self.undo(only_damage=True)  # A checkpoint may be saved on the way up.
                raise

    def _settle(self, report: StepReport) -> Apply | Skip:
        """Diagnose, decide and redo in turn, until the decision is to apply or skip. Return that. A collective."""
        redos_left, finding = MOST_REDOS, None
        while True:
            if report.is_clean:
                decision: Decision = APPLY
            else:
                if report.left_out is None and not report.needs_redo:
                    report, finding = self._diagnose(report, repair=redos_left > 0)
                decision = decide(report, finding, self.run.options.on_fault, redos_left)
            if type(decision) is Raise:
                self._raise(report, finding, decision.handling)
            if type(decision) is Redo:
                self._prepare_redo(report, finding, decision)
                if redos_left and not decision.back_off:  # The lowest scale sets an end to those.
                    redos_left -= 1
            elif not self._conclude(report, finding, decision):  # type: ignore[arg-type]
                return decision  # type: ignore[return-value]
            assert self.window is not None
            self.diagnoser.find_effects(self.window)
            with self.window.redoing(raised=report.symptom == "exception"):
                report = self.attempt(self._redo, self.window, decision if type(decision) is Redo else Redo())

    def _prepare_redo(self, report: StepReport, finding: Finding | None, decision: Redo) -> None:
        """Adopt the repair or report the fault that `decision` names, ahead of the redo. A collective."""
        if decision.repair is not None:
            assert isinstance(finding, PrecisionFault)
            poisoned = 0 if finding.lost else max(self.peers.gather(len(set(self.poisoned))))
            self.diagnoser.forget(report.suspects)
            done = wording.redone(poisoned, training=self.step.stage == "train", audited=report.symptom is None)
            self.adopt(finding, self._batch_for(finding), done, self._updates_given_up())
        elif decision.handling is not None:
            self._report(finding, decision.handling, self._batch_for(finding))
        if report.error is not None:
            traceback.clear_frames(report.error.__traceback__)  # They hold activations, and the redo needs the memory.

    def _updates_given_up(self) -> int:
        """Choose the updates that the redo after a repair must skip, and return how many. A collective of `peers`."""
        return 0

    def adopt(self, fault: PrecisionFault, batch: Any, done: str, skipped: int = 0) -> None:
        """Follow the repair that `fault` holds from now on, and announce it. `done` says what happens to the step."""
        run, stage, repair, before = self.run, self.step.stage, repair_of(fault), self.diagnoser.plan
        assert repair is not None
        run.guard_state.promote(Promotion.between(before, repair.plan, for_training=stage == "train", step=run.now))
        run.attachment.attach(self.diagnoser.plan)
        self._announce(run.wording.repaired(fault, before, done, skipped, step=run.now, stage=stage), batch)

    def _withdraw_precautions(self) -> bool:
        """Take back the promotions that no failure has called for. Return whether there were any."""
        run = self.run
        if not (self.can_redo and run.guard_state.withdraw_precautions()):
            return False
        run.attachment.attach(self.diagnoser.plan)
        log.warning("%s", messages.precautions_withdrawn(run.now, run.guard_state.plan))
        return True

    def _raise(self, report: StepReport, finding: Finding | None, handling: Handling | None) -> NoReturn:
        """Report the finding if there is a `handling`, and raise the step's exception or ours. A collective."""
        error, batch = report.error, self._batch_for(finding)
        if report.symptom != "exception":
            self.undo(only_damage=False)
            raise AmpGuardError(self._report(finding, "stopped", batch))
        errors = self.peers.errors(error)
        if handling is None and not self.peers.any(error is None):
            assert error is not None
            raise error
        incident = self._report(finding, handling or "all ranks stop", batch)
        if handling == "stopped":
            raise AmpGuardError(incident) from error
        raise error or AmpGuardError(incident, f"The step raised {wording.first_error(errors)}.")

    def _report(self, fault: Finding | None, handling: Handling, batch: Any) -> Incident:
        """Announce a fault that is not being repaired, and return its incident."""
        assert isinstance(fault, Fault)
        run, plan = self.run, self.diagnoser.plan
        incident = run.wording.unrepaired(fault, plan, handling, self._tally(), step=run.now, stage=self.step.stage)
        return self._announce(incident, batch)

    def _tally(self) -> wording.Tally:
        """Return how the parts of the window have fared."""
        return wording.Tally(len(self.window or ()), self.applied, len(self.left_out or ()))

    def _announce(self, incident: Incident, batch: Any) -> Incident:
        return self.run.announce(incident, batch, prints=self.peers.rank == 0)

    def _batch_for(self, finding: Finding | None) -> Any:
        """Return the batch to show for a fault: the first micro-batch that is known to be bad, or else the last."""
        if not self.window:
            return None
        position = min([*(getattr(finding, "bad_parts", None) or ()), len(self.window) - 1])
        return next(iter(self.window.arguments(position)), None)
