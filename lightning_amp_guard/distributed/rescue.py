"""Seeing a training step through when it raises, since the other ranks are waiting for its collectives."""

from __future__ import annotations

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from lightning_amp_guard.base.memory import is_out_of_memory
from lightning_amp_guard.distributed.collectives import collectives_made, is_lost_connection
from lightning_amp_guard.distributed.progress import Position
from lightning_amp_guard.distributed.ranks import Raised
from lightning_amp_guard.guard.guard import Session, log
from lightning_amp_guard.incident import AmpGuardError
from lightning_amp_guard.plan.regions import Regions
from lightning_amp_guard.replay.replayer import ALL_FP32
from lightning_amp_guard.rollback.window import Window

T = TypeVar("T")


def run_or_rescue(
    session: Session,
    window: Window | None,
    call: int,
    run: Callable[[], T],
    rerun: Callable[[tuple[Any, ...]], T],
    stand_in: Callable[[], T] | None = None,
) -> T:
    """Run the step that is number `call` of `window`.

    If it raises, `rerun` it in fp32 with NaN gradients and keep the exception for the verdict, which the NaN brings
    all ranks to. If fp32 raises too, send the NaN without the step and return `stand_in()`. An exception that comes
    out of here could not be told to the others. In a single process this only calls `run`.
    """
    ranks = session.ranks
    if not ranks.several:
        return run()
    progress = ranks.progress
    progress.begin()
    try:
        return run()
    except Exception as caught:
        if is_final(caught) or window is None or not session.replayable:
            raise
        error, position = caught, progress.position
    traceback.clear_frames(error.__traceback__)  # They hold the activations.
    ranks.raised = ranks.raised or Raised(error, window)
    before, reductions = collectives_made(), progress.reductions
    # Under automatic optimization nothing follows the one backward pass that could carry the NaN.
    if session.model.automatic_optimization and position.stretch > 1 and ranks.wrapper.is_syncing():
        raise error
    try:
        ranks.wrapper.before_rerun(in_backward=position.in_backward)
        arguments = next(itertools.islice(window.rewind(), call % len(window), None))
        with in_fp32(session), progress.resuming(position) as collectives:
            result = rerun(arguments)
    except AmpGuardError:
        raise
    except Exception as again:
        log.debug("The step raises in fp32 too", exc_info=True)
        untouched = collectives_made() == before and not is_lost_connection(again)
        if stand_in is not None and untouched and _can_join(session, position):
            ranks.wrapper.join_with_nan(position.made if position.in_backward else 0)
            return stand_in()
    else:
        # A pass that raised after its last gradient had been sent has left this rank with no way to speak up.
        if not (position.in_backward and progress.reductions > reductions and not collectives.sent_values):
            return result
    raise error


def is_final(error: BaseException) -> bool:
    """Whether running the step again could only make matters worse."""
    return is_out_of_memory(error) or is_lost_connection(error) or isinstance(error, (AmpGuardError, StopIteration))


@contextlib.contextmanager
def in_fp32(session: Session) -> Iterator[None]:
    session.detach()
    try:
        with Regions(session.model, ALL_FP32), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        session.attach()


def _can_join(session: Session, position: Position) -> bool:
    """Whether, going by earlier steps, the gradients' all-reduce is all that the others still wait for.

    To meet any other collective with it would abort them, or hang this rank with its exception untold.
    """
    usual, reductions = session.ranks.progress.usual, session.ranks.wrapper.reductions()
    if usual is None or usual[1] != reductions:
        return False
    if position.in_backward:
        return position.made < reductions or not session.ranks.wrapper.is_syncing()
    return position.stretch == 0 and position.made == usual[0]
