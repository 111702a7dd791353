"""`Run`: what the guard and the hooks share, and the one place where findings become incidents."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._diagnosis.finding import Observation, Remedy
from lightning_amp_guard._distributed.ranks import SOLO, Ranks
from lightning_amp_guard._emulation import cuda_numerics
from lightning_amp_guard._incident import AmpGuardError, Cause, Incident
from lightning_amp_guard._monitors.monitoring import Monitoring
from lightning_amp_guard._plan.attachment import Attachment
from lightning_amp_guard._plan.promotions import Limits
from lightning_amp_guard._report import messages
from lightning_amp_guard._report.listener import log
from lightning_amp_guard._report.run_report import RunReport
from lightning_amp_guard._report.wording import Vocabulary, Wording
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._run.decision import APPLY, Apply, Raise, decide_observed
from lightning_amp_guard._run.guard_state import GuardState
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._utils.repeats import Once


@dataclass(eq=False, repr=False)
class Run:
    """One model, from when a front end attaches to it until that closes."""

    model: nn.Module
    around: OuterState
    ranks: Ranks
    device: torch.device
    options: Options
    guard_state: GuardState
    vocabulary: Vocabulary
    listener: Monitoring
    stage: Callable[[], str] = lambda: "train"
    """Returns the stage that is running, for a fault outside the step."""

    def __post_init__(self) -> None:
        options = self.options
        options.check_device(self.device)
        pins, self.forbidden = options.resolve(self.model)
        self.guard_state.pin(pins)
        # An attribute may differ from rank to rank in any way, so several could not agree on its health.
        self.state = ModelState(self.model, self.around, watch_attributes=not self.ranks.may_take_other_paths)
        self.prints = self.ranks.rank == 0
        """Whether this process is the one that talks to the user."""
        self.guard_state.limit(Limits(self.forbidden, options.bf16_allowed(self.device), options.dtype))
        self.attachment = Attachment(self.model)
        self.wording = Wording(self.model, self.vocabulary, options.dtype, limited=bool(self.forbidden))
        self.warnings = Once()
        self.now = 0
        """The number of the step at hand, as it was when the step began. The front end keeps it up to date."""
        self.compiled = False
        """Whether a step has been seen to run compiled code."""
        self.replays = 0
        """How often the guard has set out to replay a step."""
        self.replays_made, self.replay_seconds, self._began = 0, 0.0, time.monotonic()
        self.latest: Incident | None = None
        """The incident that was last met or met again."""
        self._repaired: set[tuple[str | None, Cause]] = set()

    def emulating(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for the whole run, in which a CPU computes as CUDA would if the options say so."""
        if self.device.type != "cpu" or not self.options.emulate_cuda:
            return contextlib.nullcontext()
        if self.prints and self.warnings.is_new("emulating"):
            log.warning(messages.EMULATING)
        return cuda_numerics()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.options.dtype)

    def decide(self, remedy: Remedy) -> Apply | Raise:
        """Return what `resolve` would do about a fault with this kind of remedy."""
        return decide_observed(remedy, self.options.on_fault)

    def resolve(self, finding: Observation, ranks: Ranks = SOLO, step: int | None = None) -> bool:
        """Decide on a fault that needed no replay, and announce it. Return whether its remedy is to be applied.

        Pass `ranks` if the others may not have this finding. Its incident then waits for `share`.
        """
        decision = self.decide(finding.remedy)
        step = self.now if step is None else step
        incident = self.wording.observed(finding, decision.handling, step=step, stage=self.stage())
        if incident.repaired:
            self._repaired.add((incident.op, incident.cause))
        if not (finding.once and any(known.details == incident.details for known in self.guard_state.incidents)):
            self._announce_or_stop([] if ranks.hold(incident) else [incident])
        return decision == APPLY

    def share(self, ranks: Ranks) -> None:
        """Announce what `resolve` has held back on any of `ranks`. A collective."""
        self._announce_or_stop(ranks.share())

    def _announce_or_stop(self, incidents: list[Incident]) -> None:
        """Announce each incident, and raise `AmpGuardError` at the first that ends the run."""
        for incident in incidents:
            self.announce(incident)
            if incident.action == "raised":
                raise AmpGuardError(incident, "The weights are not finite." if incident.cause == "unknown" else "")

    def has_repaired(self, hook_name: str, cause: Cause) -> bool:
        """Return whether such a fault of a hook has been repaired before, in this run or in one that it resumes."""
        earlier = ((known.op, known.cause) for known in self.guard_state.incidents if known.repaired)
        return (hook_name, cause) in self._repaired or (hook_name, cause) in earlier

    def announce(self, incident: Incident, batch: Any = None, *, prints: bool = False) -> Incident:
        """Record an incident and return its entry.

        A new one goes to the listener. Unless it is about to be raised, rank 0 prints it, or this rank if it `prints`.
        """
        known = self.guard_state.met_in_another_stage(incident)
        self.latest, new = self.guard_state.record(incident)
        if new:
            if incident.action != "raised" and (self.prints or prints):
                self._print(incident, known=known)
            self.listener.on_incident(incident, batch)
        return self.latest

    def _print(self, incident: Incident, *, known: bool) -> None:
        """Print an incident. One that is `known` from another stage gets at most a line."""
        if known:
            if incident.repaired:
                log.warning("%s", messages.repaired_again(incident))
        elif isinstance(self.decide("impossible"), Apply):  # Nothing stops this run, so warnings are all it gets.
            warnings.warn(str(incident), stacklevel=3)
        else:
            log.warning("%s", incident)

    def summarize(self) -> None:
        """On rank 0, write the report and print one line, or a summary if anything happened. Call it at the end."""
        guard_state, words = self.guard_state, self.wording.words
        counts = [count for progress in guard_state.progress.values() for count in progress.counts]
        applied, skipped = sum(count.applied for count in counts), sum(count.skipped for count in counts)
        eventful = guard_state.incidents or guard_state.dismissed or any(c.skipped and not c.applied for c in counts)
        if not (self.prints and (eventful or applied)):
            return
        lines = []
        if eventful:
            updates = [(count.applied, count.skipped, count.searching) for count in counts]
            plan = guard_state.training_plan
            lines.append(messages.summary(words, guard_state.incidents, updates, plan, guard_state.dismissed))
        with self.warnings.tolerating("the report", "this run has none"):
            report = RunReport(
                self.listener.view()._replace(step=applied + skipped),
                words.root,
                self.listener.extremes(),
                (applied, skipped),
                plan=guard_state.plan,
                replays=self.replays_made,
                replay_seconds=self.replay_seconds,
                seconds=time.monotonic() - self._began,
            )
            outlook = report.publish(self.listener.folder())
            lines.append(outlook if eventful else f"amp-guard: {report.headline()}; {outlook}")
        lines += messages.beyond_rollback(repeated=self.state.repeated)
        if lines:
            log.warning("%s", "\n  ".join(lines))
