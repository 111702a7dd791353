"""Keeping the processes of a distributed run in step.

The rule that all of `distributed/` serves: whatever leads to a collective, or to an exception of ours, is decided from
what every rank knows. On a healthy step that is only whether the reduced gradients are finite.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_amp_guard.diagnosis.finding import Finding
from lightning_amp_guard.distributed import findings, lockstep
from lightning_amp_guard.distributed.collectives import LocalCollectives
from lightning_amp_guard.distributed.progress import Progress
from lightning_amp_guard.distributed.wrappers import Wrapper, wrapper_of
from lightning_amp_guard.replay.recorder import Recorder
from lightning_amp_guard.replay.replayer import Replayer, Step
from lightning_amp_guard.rollback.health import Health, Symptom
from lightning_amp_guard.rollback.window import Window

T = TypeVar("T")


@dataclass(frozen=True)
class Raised:
    """An exception that waits for the verdict of all ranks, and the window in which it arose."""

    error: Exception
    window: Window


class Ranks:
    """The other processes, if there are any. In a single process no method here communicates."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.several = trainer.world_size > 1
        self.wrapper = wrapper_of(trainer) if self.several else Wrapper()
        self.progress = Progress(self.wrapper)
        self.together = self.wrapper.sharded
        """Whether replays run on all ranks at once with real collectives, or on each rank alone."""
        self.answered = 0
        """How many collectives replays have answered on this rank alone."""
        self.raised: Raised | None = None
        self._sightings: lockstep.Sightings = {}

    def attach(self, stack: contextlib.ExitStack) -> None:
        if self.several:
            self.progress.attach(stack, self._trainer.strategy)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        return lockstep.gather(value) if self.several else [value]

    def any(self, value: bool) -> bool:
        """Whether `value` is true on any rank, in one small collective."""
        if not self.several:
            return value
        count = torch.tensor(int(value), device=self._trainer.strategy.root_device)
        dist.all_reduce(count)
        return bool(count)

    def symptoms(self, symptom: Symptom) -> list[Symptom]:
        """What each rank saw of a step that has failed on all."""
        return self.gather("exception" if self.raised else symptom)

    def align(self, reading: Health, weights: Sequence[Tensor], *, spreading: bool) -> Health:
        """Make sure that either every rank's reading of an optimizer's `weights` has a symptom, or none has."""
        if not self.several:
            return reading
        if not self.wrapper.reduces(weights):
            failed = reading.symptom is not None or self.raised is not None
            return reading._replace(
                gradients_finite=not self.any(failed if spreading else not reading.gradients_finite)
            )
        if spreading and reading.gradients_finite and reading.symptom is not None:
            # It came too late for the all-reduce, or a hook of the user's took the NaN out. The others have moved on.
            return reading._replace(loss=None, poisoned=())
        return reading

    def combine(self, found: Sequence[Finding | None]) -> Finding | None:
        """One finding from what an audit found on each rank."""
        by_rank = {rank: finding for rank, finding in enumerate(found) if finding is not None}
        if not by_rank or not self.several:
            return found[0]
        return self.locate(by_rank[0]) if self.together else findings.combine(by_rank)

    def locate(self, finding: Finding, failed: Collection[int] = ()) -> Finding:
        """Add to what replays on all ranks have found where it arose: by their traces, or else the `failed` ranks."""
        origin = finding.origin
        where = self._sightings.get((origin.kind, origin.site), failed) if origin else failed
        return findings.seen_on(finding, where) if where and finding.cause else finding

    def syncing(self, sync: bool) -> contextlib.AbstractContextManager[None]:
        """A context in which a backward pass does, or does not, reduce its gradients across ranks."""
        block = getattr(self._trainer.strategy, "block_backward_sync", None)
        return contextlib.nullcontext() if sync or block is None else block()

    def lacks(self, window: Window | None) -> bool:
        """Whether any rank that a replay needs has failed to record it."""
        return self.any(window is None) if self.together else window is None

    def replay(self, window: Window, step: Step, procedure: Callable[[Replayer], T]) -> tuple[T, int]:
        """The result of `procedure` on replays of `window`, and how many it took."""

        def across_ranks(calls: Iterator[tuple[Any, ...]], recorder: Recorder) -> None:
            # Entered here, inside the tracer, which then follows bad values through the answers.
            collectives = LocalCollectives()
            try:
                with contextlib.nullcontext() if self.together else collectives.active():
                    step(calls, recorder)
            finally:
                self.answered += collectives.answered
                self.wrapper.after_replay()

        try:
            if self.together:
                self.wrapper.after_replay()
                result, count, self._sightings = lockstep.replay_together(window, across_ranks, procedure)
                return result, count
            with Replayer(window, across_ranks if self.several else step) as replayer:
                return procedure(replayer), replayer.count
        finally:
            if self._trainer.training:
                self.wrapper.forget_replays()
