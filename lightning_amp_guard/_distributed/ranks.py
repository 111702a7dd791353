"""Keeping the processes of a distributed run in step.

The rule that all of `distributed/` serves: whatever leads to a collective, or to an exception of ours, is decided from
what every rank knows. On a healthy step that is only whether the reduced gradients are finite.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from torch import Tensor

from lightning_amp_guard._diagnosis.finding import Fault, Finding
from lightning_amp_guard._distributed import findings, lockstep
from lightning_amp_guard._distributed.collectives import LocalCollectives
from lightning_amp_guard._distributed.group import Group, Solo
from lightning_amp_guard._distributed.progress import Progress
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls, Replay, Replayer
from lightning_amp_guard._rollback.health import Health
from lightning_amp_guard._rollback.window import Window

T = TypeVar("T")


class Raised(NamedTuple):
    """An exception that waits for the verdict of all ranks, and the window in which it arose."""

    error: Exception
    window: Window


class Ranks:
    """A group of processes and the wrapper that joins their models. In a single process nothing here communicates."""

    def __init__(self, group: Group | None = None, wrapper: Wrapper | None = None) -> None:
        self.group: Group = group or Solo()
        self.wrapper = wrapper or Wrapper()
        self.several = self.group.size > 1
        self.sharded = self.wrapper.sharded
        self.progress = Progress(self.wrapper)
        self.answered = 0
        """How many collectives replays have answered on this rank alone."""
        self.raised: Raised | None = None
        self._sightings: lockstep.Sightings = {}

    def align(self, health: Health, weights: Sequence[Tensor], *, signalling: bool) -> Health:
        """Make sure that either every rank's reading of an optimizer's `weights` has a symptom, or none has.

        Call it on all ranks before each update. It is a collective only if the wrapper does not reduce all `weights`.
        """
        if not self.wrapper.reduces(weights):
            failed = health.symptom is not None or self.raised is not None
            anywhere = self.group.any(failed if signalling else not health.gradients_finite)
            return health._replace(gradients_finite=not anywhere)
        if signalling and health.gradients_finite and health.symptom is not None:
            # It came too late for the all-reduce, or a hook of the user's took the NaN out. The others have moved on.
            return health._replace(loss=None, poisoned=())
        return health

    def combine(self, found: Sequence[Fault | None]) -> Finding | None:
        """One finding from what an audit found on each rank. Not a collective."""
        by_rank = {rank: finding for rank, finding in enumerate(found) if finding is not None}
        if not by_rank or not self.several:
            return found[0]
        return self.locate(by_rank[0]) if self.sharded else findings.combine(by_rank)

    def locate(self, finding: Finding, failed: Collection[int] = ()) -> Finding:
        """Add to what replays on all ranks have found where it arose: by their traces, or else the `failed` ranks."""
        if not isinstance(finding, Fault):
            return finding
        origin = finding.origin
        where = self._sightings.get((origin.kind, origin.site), failed) if origin else failed
        return replace(finding, arose_on=tuple(where))

    def replay(
        self,
        window: Window,
        step: Replay,
        procedure: Callable[[Replayer], T],
        *,
        together: bool,
        raised: Exception | None = None,
    ) -> tuple[T, int]:
        """The result of `procedure` on replays of `window`, and how many it took.

        With `together` this is a collective, and the step's own are real. Otherwise this rank answers them itself.
        """

        def across_ranks(calls: Calls, recorder: Recorder) -> None:
            # Entered here, inside the tracer, which then follows bad values through the answers.
            collectives = LocalCollectives()
            try:
                with contextlib.nullcontext() if together else collectives.active():
                    step(calls, recorder)
            finally:
                self.answered += collectives.answered
                self.wrapper.after_replay()

        if together:
            self.wrapper.after_replay()
            result, count, self._sightings = lockstep.replay_together(self.group, window, across_ranks, procedure)
            return result, count
        with Replayer(window, across_ranks if self.several else step, raised) as replayer:
            return replayer.carry_out(procedure), replayer.count
