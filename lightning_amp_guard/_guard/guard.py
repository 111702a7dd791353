"""`Guard`: the one loop that diagnoses, repairs and redoes a step."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_amp_guard._diagnosis.finding import Fault, Finding, PrecisionFault, ScaleTooHigh, repair_of
from lightning_amp_guard._distributed.group import errors_by_rank
from lightning_amp_guard._guard.decision import Apply, Attempt, Raise, Redo, Skip, decide
from lightning_amp_guard._guard.examiner import Examiner
from lightning_amp_guard._guard.ledger import Ledger
from lightning_amp_guard._guard.loss_scale import COLLAPSED, LossScale
from lightning_amp_guard._guard.options import Options
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._incident import AmpGuardError, Incident, figure
from lightning_amp_guard._monitors.range_log import Advisor
from lightning_amp_guard._plan import Plan, uses_fp16
from lightning_amp_guard._plan.attachment import Attachment
from lightning_amp_guard._plan.promotions import Limits, Promotion
from lightning_amp_guard._report import wording
from lightning_amp_guard._report.listener import Listener, Update, log
from lightning_amp_guard._report.wording import Author, Fate, Vocabulary
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.tensors import weights_of

MOST_REDOS = 4
_CLEAN = Apply()


class Guard:
    """Guards the steps of one model for the length of one run. It knows no framework.

    A front end calls `prepare`, runs the step, makes the one read of its health, and hands the `Attempt` to `settle`.

    Args:
        forbidden: The paths that may never be promoted.
        clock: Gives the number of the step that is running.
        prints: Whether this process is the one that talks to the user.
    """

    def __init__(
        self,
        state: ModelState,
        device: torch.device,
        options: Options,
        ledger: Ledger,
        *,
        forbidden: tuple[str, ...],
        vocabulary: Vocabulary,
        listener: Listener,
        clock: Callable[[], int],
        prints: bool,
    ) -> None:
        self.state = state
        self.model = state.model
        self.device = device
        self.options = options
        self.ledger = ledger
        self.now = clock()
        """The number of the step at hand, as it was when the step began."""
        self._clock = clock
        self.attachment = Attachment(self.model)
        self.examiner = Examiner(options, ledger, self.attachment, listener, device, forbidden)
        self.compiled = False
        """Whether a step has been seen to run compiled code."""
        self.near_limit: dict[str, float] = {}
        """The modules that a sample has shown near fp16's limit, with their peaks, until the next step acts on it."""
        self.author = Author(self.model, vocabulary, options.dtype, limited=bool(forbidden))
        self.warnings = self.examiner.warnings
        self.latest: Incident | None = None
        """The incident that was last met or met again."""
        self.listener = listener
        self._prints = prints
        self._stage = ""
        self._told_of: Plan | None = None
        options.check_device(device)
        ledger.limit(Limits(forbidden, options.bf16_allowed(device), options.dtype))
        self._faults: dict[str, Incident] = {}

    def plan_for(self, step: Step) -> Plan:
        return self.ledger.training_plan if step.training else self.ledger.plan

    def advisor(self, track: str) -> Advisor:
        """What samples of ranges may ask for, when they are of a step on this track."""

        def audit_soon() -> None:
            now = self.ledger.track(track)
            self.ledger.tracks[track] = now._replace(schedule=now.schedule.brought_forward())

        def request_promotion(peaks: Mapping[str, float]) -> None:
            self.near_limit = dict(peaks) if self.options.on_fault == "repair" else {}

        return Advisor(audit_soon, request_promotion)

    def prepare(self, step: Step) -> None:
        """Attach the plan. Call it before each call of the user's code."""
        self.now = self._clock()
        if self.ledger.plan is not self._told_of:
            self._tell_of_limits()
        if step.stage != self._stage:
            self._stage = step.stage
            self.state.scan()
        self.attachment.attach(self.plan_for(step))

    def _tell_of_limits(self) -> None:
        """Say so if the options have overruled a plan that came from a checkpoint or an earlier run."""
        self._told_of, stored = self.ledger.plan, self.ledger.unlimited_plan
        if stored != self._told_of and self._prints and self.warnings.is_new("limits"):
            log.warning("%s", wording.overruled(stored, self._told_of))

    def record(self, step: Step, window: Window | None, arguments: tuple[Any, ...], **how: Any) -> Window | None:
        """Add a call to `window`, or to a new one that is made `how`. Returns None if it cannot be recorded."""
        try:
            window = Window(self.state, self.device, **how) if window is None else window
            window.add((None,) if step.unreplayable else arguments)
        except Exception as error:
            raise_if_interrupt(error)
            if window is not None:
                window.close()
            message = f"a step could not be recorded ({error!r}), so it could not be repaired either."
            self.warnings.warn("record", message)
            return None
        return window

    def settle(self, step: Step, attempt: Attempt) -> Apply | Skip:
        """Whether to keep the step, after as many diagnoses and redos as it takes.

        Call it on all ranks of `step.group`. Unless the attempt is clean on all of them, it is a collective.
        """
        redos_left, repaired, back_offs = MOST_REDOS, False, 0
        while not attempt.is_clean:
            if attempt.left_out is None:
                attempt, finding = self._examine(step, attempt, repair=redos_left > 0)
                if isinstance(finding, Fault) and finding.cause in ("model", "unknown") and step.heal():
                    attempt = step.attempt(step.redo, None)
                    continue
            scale = self.ledger.track(step.track).scale
            attempt = attempt._replace(repaired=repaired and scale.value > scale.minimum)
            decision = decide(attempt, finding, self.options.on_fault, redos_left)
            if isinstance(decision, Raise):
                self._raise(step, attempt, finding, decision.fate)
            if not isinstance(decision, Redo):
                self._conclude(step, attempt, finding, decision)
                return decision
            if decision.repair is not None:
                assert isinstance(finding, PrecisionFault)
                poisoned, repaired = max(step.group.gather(attempt.poisoned)) * (not finding.lost), True
                done = "found by an audit; " * (attempt.symptom is None) + wording.redone(
                    poisoned, training=step.training
                )
                self.adopt(step, finding, step.batch(finding), done, attempt.applied)
            elif decision.back_off:
                back_offs += 1
                self.set_scale(step, scale.for_redo(back_offs))
            elif decision.fate is not None:
                self.report(step, finding, decision.fate, step.batch(finding))
            if attempt.error is not None:
                traceback.clear_frames(attempt.error.__traceback__)  # They hold activations, and the redo needs room.
            attempt = step.attempt(step.redo, decision.without)
            redos_left = max(redos_left - (not decision.back_off), 0)  # The lowest scale sets an end to those.
        self._note_loss(step, attempt)
        return _CLEAN

    def _examine(self, step: Step, attempt: Attempt, *, repair: bool) -> tuple[Attempt, Finding]:
        # A step that has backed off by itself is diagnosed at the scale that it met, and may have to go back to it.
        track = self.ledger.track(step.track)
        met = attempt.scale or track.scale
        self.ledger.tracks[step.track] = track._replace(scale=met)
        attempt, finding = self.examiner.examine(step, attempt, repair=repair)
        if isinstance(finding, ScaleTooHigh):
            self.set_scale(step, track.scale._replace(helps_down_to=finding.helps_down_to))
        elif attempt.scale is not None:
            self.set_scale(step, met, weights_of(*step.optimizers))
        return attempt, finding

    def _conclude(self, step: Step, attempt: Attempt, finding: Finding, decision: Apply | Skip) -> None:
        if isinstance(decision, Skip) and decision.back_off:
            self.set_scale(step, self.ledger.track(step.track).scale.after_overflow())
        if decision.fate is None:
            if isinstance(decision, Skip) and decision.back_off:
                step.after_overflow()
            self._note_loss(step, attempt)
            return
        batch = step.batch(finding)
        if decision.fate != "unchanged":
            step.undo(only_damage=isinstance(decision, Apply) or decision.only_damage)
        self._faults[step.track] = self.report(step, finding, decision.fate, batch, attempt)

    def _raise(self, step: Step, attempt: Attempt, finding: Finding, fate: Fate | None) -> NoReturn:
        error, batch = attempt.error, step.batch(finding)
        if attempt.symptom != "exception":
            step.undo(only_damage=False)
            raise AmpGuardError(self.report(step, finding, "stopped", batch))
        errors = errors_by_rank(step.group, error)
        if fate is None and error is not None and len(errors) == step.group.size:
            raise error
        incident = self.report(step, finding, fate or "all ranks stop", batch)
        if fate == "stopped":
            raise AmpGuardError(incident) from error
        raise error or AmpGuardError(incident, f"The step raised {wording.first_error(errors)}.")

    def _note_loss(self, step: Step, attempt: Attempt) -> None:
        if attempt.loss is not None:
            track = self.ledger.track(step.track)
            self.ledger.tracks[step.track] = track._replace(trend=track.trend.after(attempt.loss))

    def adopt(self, step: Step, fault: PrecisionFault, batch: Any, done: str, applied: int = 0) -> None:
        """Follow the repair that `fault` holds from now on. `done` says what happens to the step."""
        repair, before = repair_of(fault), self.plan_for(step)
        assert repair is not None
        self.ledger.promote(Promotion.between(before, repair.plan, for_training=step.training, step=self.now))
        self.attachment.attach(self.plan_for(step))
        self.examiner.forget()
        if step.training:
            self.ledger.half_flop_share = repair.half_flop_share
            scale = self.ledger.track(step.track).scale
            proved = repair.needs_scale or repair.scale < scale.value or scale.value <= min(COLLAPSED, repair.scale / 2)
            self.set_scale(step, scale.reset_to(repair.scale) if proved else scale._replace(helps_down_to=None))
            done = f"lowered the loss scale to {figure(repair.scale)}; " * (repair.scale < scale.value) + done
        incident = self.author.repaired(fault, before, done, applied, step=self.now, stage=step.stage)
        self.announce(incident, batch, step)

    def report(self, step: Step, fault: Finding, fate: Fate, batch: Any, attempt: Attempt | None = None) -> Incident:
        """Announce a fault that is not being repaired."""
        assert isinstance(fault, Fault)
        attempt = attempt or Attempt()
        done = wording.Tally(len(attempt.parts), attempt.applied, len(attempt.left_out or ()))
        return self.announce(
            self.author.unrepaired(fault, self.plan_for(step), fate, done, step=self.now, stage=step.stage), batch, step
        )

    def announce(self, incident: Incident, batch: Any = None, step: Step | None = None) -> Incident:
        """Record an incident and, unless it has been met before, print it and tell the listener."""
        if step is not None and step.holds(incident, batch):
            return incident
        known = self.ledger.met_in_another_stage(incident)
        self.latest, new = self.ledger.record(incident)
        if new:
            # What a rank meets on its own, no other can tell of.
            if incident.action != "raised" and (self._prints or (step is not None and step.group.size == 1)):
                self._print(incident, known=known)
            self.listener.on_incident(incident, batch)
        return self.latest

    def _print(self, incident: Incident, *, known: bool) -> None:
        if known:
            if incident.repaired:
                log.warning("%s", wording.repaired_again(incident))
        elif self.options.on_fault == "warn":
            warnings.warn(str(incident), stacklevel=3)
        else:
            log.warning("%s", incident)

    def set_scale(self, step: Step, scale: LossScale, pending: Sequence[Tensor] = ()) -> None:
        self.ledger.tracks[step.track] = self.ledger.track(step.track)._replace(scale=scale)
        step.rescale(scale.value, pending)

    def grow_scale(self, step: Step, pending: Sequence[Tensor] = ()) -> None:
        """Call after each sound update. Without fp16 in the plan there is nothing for the scale to track."""
        scale = self.ledger.track(step.track).scale
        grown = (
            scale.after_update()
            if uses_fp16(self.ledger.training_plan, self.options.dtype)
            else scale._replace(helps_down_to=None)
        )
        self.set_scale(step, grown, pending)

    def count(self, step: Step, update: Update, *, stalled: bool | None, who: str, may_stop: bool = True) -> None:
        """Record an update of the optimizer `who`, and end a run that has stopped learning. Call it on all ranks."""
        track = self.ledger.track(step.track).after_update(update.optimizer, applied=update.applied, stalled=stalled)
        self.ledger.tracks[step.track] = track
        self.listener.on_update(update)
        count, fault = track.counts[update.optimizer], self._faults.get(step.track)
        if not stalled or fault is None:
            return
        # Bad data often comes in stretches, and a run that has been learning would learn again after one.
        if count.has_stopped(self.options.patience * (2 if fault.cause == "data" and count.applied else 1)):
            reason = f"{who} has stopped learning: its last {count.stalled} updates were all lost to this fault"
            if self.options.on_fault == "warn":
                self.warnings.warn(("stalled", who), f"{reason}\n{fault}")
            elif may_stop:
                raise AmpGuardError(fault, f"{reason[0].upper()}{reason[1:]}.")

    def summarize(self) -> None:
        """Print what happened in the run, if anything did. Call it when training ends."""
        ledger = self.ledger
        counts = [count[:3] for track in ledger.tracks.values() for count in track.counts]
        if (
            ledger.incidents or ledger.dismissed or any(not count[0] and count[1] for count in counts)
        ) and self._prints:
            log.warning("%s", self.author.summary(ledger.incidents, counts, ledger.training_plan, ledger.dismissed))
