"""Replays that all ranks run together, with real collectives. Rank 0 leads the search and the others follow."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from lightning_amp_guard._distributed.group import Group
from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._replay.outcome import Outcome, ReplayError
from lightning_amp_guard._replay.replayer import Replay, Replayer
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._tracing.trace import Kind
from lightning_amp_guard._utils.errors import raise_if_interrupt

T = TypeVar("T")
Sightings = dict[tuple[Kind, Site], set[int]]
"""The ranks on which each kind of event was traced at each site."""


class _Request(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def replay_together(
    group: Group, window: Window, step: Replay, procedure: Callable[[Replayer], T]
) -> tuple[T, int, Sightings]:
    """Return the result of `procedure`, the number of replays, and where events were seen. A collective.

    Only rank 0 runs `procedure`, and sees each replay as failing if it fails on any rank.
    """
    replayer = _Together(group, window, step)
    with replayer:
        result = replayer.lead(procedure) if group.rank == 0 else replayer.follow()
    if isinstance(result, ReplayError):
        raise result
    return result, replayer.count, group.broadcast(replayer.sightings)


class _Together(Replayer):
    is_collective = True

    def __init__(self, group: Group, window: Window, step: Replay) -> None:
        super().__init__(window, step)
        self.sightings: Sightings = {}
        self._group = group
        self._bad_values = sum(group.gather(window.bad_values()))

    def bad_values(self) -> int:
        return self._bad_values

    def on_all_ranks(self, holds: bool) -> bool:
        return all(self._group.gather(holds))

    def lead(self, procedure: Callable[[Replayer], T]) -> T | ReplayError:
        """On rank 0, run `procedure` and send the others its result or its error. A collective."""
        try:
            return self._group.broadcast(procedure(self))
        except Exception as error:
            raise_if_interrupt(error)
            return self._group.broadcast(ReplayError.of(error))

    def follow(self) -> Any:
        """On the other ranks, run the replays that rank 0 asks for, and return its result. A collective."""
        while isinstance(message := self._group.broadcast(None), _Request):
            self._run_own(message)
        return message

    def run(self, *args: Any, **kwargs: Any) -> Outcome:
        outcome, reports = self._run_own(self._group.broadcast(_Request(args, kwargs)))
        for rank, report in enumerate(reports):
            if isinstance(report.error, ReplayError):
                raise report.error
            for event in (*report.trace.events, *report.trace.blamed, *(s.event for s in report.suspects)):
                self.sightings.setdefault((event.kind, event.site), set()).add(rank)
        for report in reports[1:]:
            _absorb(outcome, report)
        return outcome

    def _run_own(self, request: _Request) -> tuple[Outcome, list[Outcome]]:
        """Replay on this rank. Return its outcome, and every rank's without the tensors. A collective."""
        try:
            outcome = super().run(*request.args, **request.kwargs)
            error: Exception | None = outcome.error and RuntimeError(repr(outcome.error))  # It may not pickle.
        except Exception as failure:
            raise_if_interrupt(failure)
            outcome, error = Outcome(1.0), ReplayError.of(failure)
        return outcome, self._group.gather(
            replace(outcome, results=[], buffers=[], effects={}, error=error, failure=None)
        )


def _absorb(outcome: Outcome, other: Outcome) -> None:
    """Add what went wrong on another rank."""
    outcome.losses += [loss for loss in other.losses if not math.isfinite(loss)]
    outcome.suspects = sorted([*outcome.suspects, *other.suspects], key=lambda suspect: suspect.event.order)
    outcome.casts |= other.casts
    outcome.bad_parts |= other.bad_parts
    outcome.bad_outputs |= other.bad_outputs
    outcome.hides_overflow |= other.hides_overflow
    outcome.any_gradient |= other.any_gradient
    outcome.poisoned = list(dict.fromkeys([*outcome.poisoned, *other.poisoned]))
    outcome.error = outcome.error or other.error
    trace, their_trace = outcome.trace, other.trace
    # Ranks run the same ops, so the earliest event is the origin even where its values have reached other ranks.
    trace.events = sorted([*trace.events, *their_trace.events], key=lambda event: event.order)
    trace.blamed += their_trace.blamed
    for site, theirs in their_trace.sites.items():
        ours = trace.sites.setdefault(site, theirs)
        ours.peak, ours.input_peak = max(ours.peak, theirs.peak), max(ours.input_peak, theirs.input_peak)
        ours.forced_peak = max(ours.forced_peak, theirs.forced_peak)
        ours.gradient_peak = max(ours.gradient_peak, theirs.gradient_peak)
