"""Keeping the processes of a distributed run in step, and making one finding out of those of all ranks.

The rule that this folder serves: whatever leads to a collective, or to an exception of ours, is decided from what every
rank knows. On a healthy step that is only whether the reduced gradients are finite.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_amp_guard._diagnosis.failure import undiagnosed
from lightning_amp_guard._diagnosis.finding import (
    Fault,
    Finding,
    OtherFault,
    PrecisionFault,
    ScaleTooHigh,
    Undiagnosed,
    repair_of,
)
from lightning_amp_guard._distributed import lockstep
from lightning_amp_guard._distributed.collectives import LocalCollectives, collectives_made
from lightning_amp_guard._distributed.group import Group
from lightning_amp_guard._distributed.rescue import (
    BatchRuns,
    DistributedRuns,
    FailureSignal,
    Progress,
    Raised,
    Rerun,
    is_final,
)
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._incident import Incident, on_ranks
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._plan import merge
from lightning_amp_guard._plan.attachment import Attachment
from lightning_amp_guard._plan.paths import dtype_at
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls, Replay, Replayer
from lightning_amp_guard._rollback.health import Health, HealthCheck, Symptom
from lightning_amp_guard._rollback.window import Window

T = TypeVar("T")
C = TypeVar("C")
F = TypeVar("F", bound=Fault)
Diagnose = Callable[[Symptom, "Ranks | None"], Finding]
"""Diagnoses a symptom by replays in which the given ranks take part, or else as few as can run the model."""
_SHARE_OF_TIMEOUT = 0.4
"""How long a rank may replay alone. One step can take two diagnoses, and the last replay of each has to end."""
_WORST_FIRST: tuple[Symptom, ...] = ("exception", "loss", "buffer", "gradient", "output")


class Ranks(Group):
    """The processes that train one model. This class is a single one, for which agreeing is the identity."""

    raised: Raised | None = None
    """The exception that waits for the verdict of all ranks."""
    repeating = False
    """Whether a step is running again through a part that the other ranks have left behind."""
    may_take_other_paths = False
    """Whether the user's code may do on this rank what it does not on another, such as set an attribute or call the
    model. The guard then judges only what all ranks have, and makes collectives only where all are sure to come."""

    def __init__(
        self, wrapper: Wrapper | None = None, device: torch.device | None = None, process_group: Any = None
    ) -> None:
        super().__init__(device, process_group)
        self.wrapper = wrapper or Wrapper()
        self.sharded = self.wrapper.sharded
        self.shards: Ranks = self
        """The ranks that can only run the model together: all of them if it is sharded, and else this one alone."""
        self._sightings: lockstep.Sightings = {}
        self._local = LocalCollectives()

    @staticmethod
    def of(world_size: int, device: torch.device, wrapper: Wrapper | None = None, process_group: Any = None) -> Ranks:
        """Return the ranks of `process_group`, which has `world_size` of them, around a model in `wrapper`."""
        return SeveralRanks(wrapper, device, process_group) if world_size > 1 else Ranks(wrapper)

    def knows_all(self, flag: bool) -> bool:
        """Return whether `flag` is known to be true on all ranks with no collective. One of several never knows.

        This is the test before whatever all ranks must do together, and is not worth a collective in each step.
        """
        return flag

    def is_final(self, error: Exception) -> bool:
        """Return whether an exception that has come out of a step must go up with no diagnosis.

        Among several ranks each must, since `run_training` lets out only those that the others could not be told of.
        """
        return is_final(error)

    def agree(self, found: Fault | None) -> Finding | None:
        """Return one finding from what an audit has found on each rank. A collective."""
        return found

    def diagnose(self, diagnose: Diagnose, symptoms: Sequence[Symptom], *, recorded: bool) -> Finding:
        """Return one finding on a window that has failed with one of `symptoms` on each rank. A collective."""
        return diagnose(symptoms[0], None)

    def hold(self, incident: Incident) -> bool:
        """Keep an incident for `share`, if other ranks have yet to hear of it. Return whether it was kept."""
        return False

    def share(self) -> list[Incident]:
        """Return the incidents that any rank has held since the last call, each with its ranks. A collective."""
        return []

    def collectives_made(self) -> int:
        """Return how many collectives this process has started. It sends nothing."""
        return 0

    def failure_signal(self, check: HealthCheck) -> FailureSignal | None:
        """Return what tells the other ranks of a bad loss or buffer, if there are any to tell."""
        return None

    def align(self, health: Health, weights: Sequence[Tensor], *, signalling: bool) -> Health:
        """Return `health` such that either every rank's has a symptom, or none has. Call it on all ranks.

        It is a collective only if the wrapper does not reduce the gradients of all `weights`.
        """
        return health

    def run_training(self, run: Callable[[C], T], call: C, rerun: Callable[[C], Rerun | None]) -> T:
        """Return `run(call)`, and see that an exception reaches the other ranks. Call it on all ranks."""
        return run(call)

    def backward(self, run: Callable[[Tensor], T], loss: Tensor) -> T:
        """Return `run(loss)`, the real backward pass, and note how far the step has come with its collectives."""
        return run(loss)

    def after_optimizer_step(self) -> None:
        """Call after each step of an optimizer inside the user's code."""

    def take_raised(self) -> Raised | None:
        """Return the exception that waits for the verdict, if any, and forget it."""
        raised, self.raised = self.raised, None
        return raised

    def evaluation_runs(self, attachment: Attachment) -> BatchRuns:
        """Return what runs one evaluation batch, for the first time and again."""
        return BatchRuns()

    def replay(
        self,
        window: Window,
        step: Replay,
        procedure: Callable[[Replayer], T],
        peers: Ranks,
        raised: Exception | None = None,
    ) -> tuple[T, int]:
        """Return the result of `procedure` on replays of `window`, and how many it took. A collective of `peers`.

        Unless they are all ranks, this one answers the step's collectives itself.
        """
        if peers.size < self.shards.size:
            raise ReplayError("the model is sharded, and one rank alone cannot run it")

        def replay(calls: Calls, recorder: Recorder) -> None:
            # Entered here, inside the tracer, which then follows bad values through the answers.
            try:
                with OpMode(self._local) if peers.size < self.size else contextlib.nullcontext():
                    step(calls, recorder)
            finally:
                self.wrapper.after_replay()

        self.wrapper.after_replay()
        if peers.size > 1:
            result, count, self._sightings = lockstep.replay_together(peers, window, replay, procedure)
            return result, count
        with Replayer(window, replay, raised) as replayer:
            replayer.deadline = time.monotonic() + _SHARE_OF_TIMEOUT * self.timeout
            return replayer.carry_out(procedure), replayer.count


SOLO = Ranks()


class SeveralRanks(Ranks):
    """Two processes or more. `Ranks` says what each method does."""

    may_take_other_paths = True

    def __init__(self, wrapper: Wrapper | None, device: torch.device, process_group: Any) -> None:
        super().__init__(wrapper, device, process_group)
        self.shards = self if self.sharded else SOLO
        self._progress = Progress(self.wrapper)
        self._held: list[Incident] = []

    @property
    def repeating(self) -> bool:  # type: ignore[override]
        return self._progress.repeating

    def knows_all(self, flag: bool) -> bool:
        return False

    def is_final(self, error: Exception) -> bool:
        return True

    def agree(self, found: Fault | None) -> Finding | None:
        by_rank = {rank: finding for rank, finding in enumerate(self.gather(found)) if finding is not None}
        if not by_rank:
            return None
        return self._locate(by_rank[0]) if self.sharded else combine(by_rank)

    def diagnose(self, diagnose: Diagnose, symptoms: Sequence[Symptom], *, recorded: bool) -> Finding:
        worst = min(symptoms, key=_WORST_FIRST.index)
        if worst == "exception":
            self.wrapper.start_over()
        if unrecorded := [rank for rank, has_record in enumerate(self.gather(recorded)) if not has_record]:
            # That rank could not redo the step with the others.
            return undiagnosed(worst, ReplayError(f"it could not be recorded {on_ranks(unrecorded)}"))
        if not self.sharded:
            answered = self._local.answered
            own = diagnose(symptoms[self.rank], None)
            found, guessed = zip(*self.gather((own, self._local.answered > answered)), strict=True)
            finding = combine(dict(enumerate(found)))
            # Made-up answers to the step's collectives can hide a fault, or cause one. A repair has proved itself.
            in_doubt = isinstance(finding, Fault) and finding.cause != "data" and not repair_of(finding)
            if not (in_doubt and any(guessed)) or worst == "exception":
                return finding
        elif worst == "exception" and set(symptoms) != {"exception"}:
            reason = "the model is sharded, and a replay that raises on some ranks would hang"
            return undiagnosed(worst, ReplayError(reason))
        failed = [rank for rank, symptom in enumerate(symptoms) if symptom != "gradient"]
        return self._locate(diagnose(worst, self), failed)

    def _locate(self, finding: Finding, failed: Collection[int] = ()) -> Finding:
        """Add to what replays on all ranks have found where it arose: by their traces, or else the `failed` ranks."""
        if not isinstance(finding, Fault):
            return finding
        origin = finding.origin
        where = self._sightings.get((origin.kind, origin.site), failed) if origin else failed
        return replace(finding, arose_on=tuple(where))

    def run_training(self, run: Callable[[C], T], call: C, rerun: Callable[[C], Rerun | None]) -> T:
        self._progress.begin()
        try:
            return run(call)
        except Exception as caught:
            if is_final(caught) or (again := rerun(call)) is None:
                raise
            error = caught
        self.raised = self.raised or Raised(error, again.window)
        return self._progress.rescue(error, again)

    def align(self, health: Health, weights: Sequence[Tensor], *, signalling: bool) -> Health:
        if not self.wrapper.reduces(weights):
            failed = health.symptom is not None or self.raised is not None
            return health._replace(gradients_finite=not self.any(failed if signalling else not health.gradients_finite))
        if signalling and health.gradients_finite and health.symptom is not None:
            # It came too late for the all-reduce, or a hook of the user's took the NaN out. The others have moved on.
            return health._replace(loss=None, poisoned=())
        return health

    def backward(self, run: Callable[[Tensor], T], loss: Tensor) -> T:
        return self._progress.backward(run, loss)

    def after_optimizer_step(self) -> None:
        self._progress.next_stretch()

    def hold(self, incident: Incident) -> bool:
        self._held.append(incident)
        return True

    def share(self) -> list[Incident]:
        held, self._held = self._held, []
        return located(
            (rank, (incident.op, incident.cause, incident.repaired or incident.step), incident)
            for rank, own in enumerate(self.gather(held))
            for incident in own
        )

    def collectives_made(self) -> int:
        return collectives_made()

    def failure_signal(self, check: HealthCheck) -> FailureSignal:
        return FailureSignal(check)

    def evaluation_runs(self, attachment: Attachment) -> BatchRuns:
        return DistributedRuns(self, self.wrapper, attachment)


def combine(findings: Mapping[int, Finding]) -> Finding:
    """Return one finding from those by rank. A rank that failed only through another's values has found nothing."""
    faults = {rank: found for rank, found in findings.items() if isinstance(found, (PrecisionFault, OtherFault))}
    if not faults:
        unknown = next((found for found in findings.values() if isinstance(found, Undiagnosed)), None)
        routine = [found for found in findings.values() if isinstance(found, ScaleTooHigh)]
        return unknown or min(routine, key=lambda found: found.helps_down_to or 0.0, default=findings[min(findings)])
    # What cannot be repaired shows again when the step is redone, and gets an incident of its own.
    mendable = {rank: fault for rank, fault in faults.items() if isinstance(fault, PrecisionFault) and fault.repair}
    if repairs := [fault.repair for fault in mendable.values() if fault.repair]:
        plan, errors = merge(*(repair.plan for repair in repairs)), [repair.error for repair in repairs]
        shares = [
            sum(v for path, v in r.half_flops.items() if dtype_at(plan, path) != torch.float32)
            if r.half_flops
            else r.half_flop_share
            for r in repairs
        ]
        repair = replace(
            repairs[0],
            plan=plan,
            scale=min(repair.scale for repair in repairs),
            error=None if None in errors else max(error or 0.0 for error in errors),
            half_flop_share=min(shares),
            without_tf32=frozenset().union(*(repair.without_tf32 for repair in repairs)),
        )
        return replace(_first_of(mendable), repair=repair)
    first = _first_of(faults)
    if not isinstance(first, OtherFault):
        return first
    others = [fault for fault in faults.values() if isinstance(fault, OtherFault)]
    parts = [fault.bad_parts for fault in others if fault.bad_parts is not None]
    return replace(
        first,
        bad_parts=frozenset().union(*parts) if len(parts) == len(faults) else None,
        any_gradient=len(others) < len(findings) or any(fault.any_gradient for fault in others),
    )


def _first_of(faults: Mapping[int, F]) -> F:
    """Return the lowest rank's finding, with the other places that failed."""
    places: dict[str | None, tuple[int, ...]] = {}
    for rank, fault in faults.items():
        module = fault.origin.site.module if fault.origin else None
        places[module] = (*places.get(module, ()), rank)
    (_, ranks), *others = places.items()
    return replace(faults[ranks[0]], arose_on=ranks, elsewhere=tuple(others))


def located(held: Iterable[tuple[int, Hashable, Incident]]) -> list[Incident]:
    """From each rank's incidents with a key for their fault, return one for each fault that says where it arose."""
    faults: dict[Hashable, tuple[Incident, set[int]]] = {}
    for rank, key, incident in held:
        faults.setdefault(key, (incident, set()))[1].add(rank)
    return [replace(first, details=(*first.details, f"it arose {on_ranks(ranks)}")) for first, ranks in faults.values()]
