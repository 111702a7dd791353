"""Seeing a training step through when it raises, since the other ranks are waiting for its collectives."""

from __future__ import annotations

import itertools
import logging
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from lightning_amp_guard._distributed.collectives import collectives_made, is_lost_connection
from lightning_amp_guard._distributed.progress import Position
from lightning_amp_guard._distributed.ranks import Raised, Ranks
from lightning_amp_guard._incident import AmpGuardError
from lightning_amp_guard._plan.attachment import Attachment
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.errors import is_interrupt, raise_if_interrupt
from lightning_amp_guard._utils.memory import is_out_of_memory

T = TypeVar("T")


def run_or_rescue(
    ranks: Ranks,
    attachment: Attachment,
    window: Window | None,
    call: int,
    run: Callable[[], T],
    rerun: Callable[[tuple[Any, ...]], T],
    stand_in: Callable[[], T] | None = None,
) -> T:
    """Run the step that is number `call` of `window`.

    If it raises, `rerun` it in fp32 with NaN gradients and keep the exception for the verdict, which the NaN brings
    all ranks to. If fp32 raises too, send the NaN without the step and return `stand_in()`. An exception that comes
    out of here could not be told to the others. A step that makes its own
    optimizer steps has no `stand_in`. Call it on all ranks.
    """
    progress = ranks.progress
    progress.begin()
    try:
        return run()
    except Exception as caught:
        if is_final(caught) or window is None:
            raise
        error, position = caught, progress.position
    traceback.clear_frames(error.__traceback__)  # They hold the activations.
    ranks.raised = ranks.raised or Raised(error, window)
    before, reductions = collectives_made(), progress.reductions
    # In a micro-batch nothing follows the one backward pass that could carry the NaN.
    if stand_in is not None and position.stretch > 1 and ranks.wrapper.is_syncing():
        raise error
    try:
        ranks.wrapper.before_rerun(in_backward=position.in_backward)
        arguments = next(itertools.islice(window.rewind(), call % len(window), None))
        with attachment.in_fp32(), progress.resuming(position) as collectives:
            result = rerun(arguments)
    except AmpGuardError:
        raise
    except Exception as again:
        raise_if_interrupt(again)
        logging.getLogger(__name__).debug("The step raises in fp32 too", exc_info=True)
        untouched = collectives_made() == before and not is_lost_connection(again)
        if stand_in is not None and untouched and _can_join(ranks, position):
            ranks.wrapper.join_with_nan(position.made if position.in_backward else 0)
            return stand_in()
    else:
        # A pass that raised after its last gradient had been sent has left this rank with no way to speak up.
        if not (position.in_backward and progress.reductions > reductions and not collectives.sent_values):
            return result
    raise error


def is_final(error: BaseException) -> bool:
    """Whether running the step again could only make matters worse."""
    return (
        is_interrupt(error)
        or is_out_of_memory(error)
        or is_lost_connection(error)
        or isinstance(error, (AmpGuardError, MisuseError, StopIteration))
    )


def _can_join(ranks: Ranks, position: Position) -> bool:
    """Whether, going by earlier steps, the gradients' all-reduce is all that the others still wait for.

    To meet any other collective with it would abort them, or hang this rank with its exception untold.
    """
    usual, reductions = ranks.progress.usual, ranks.wrapper.reductions()
    if usual is None or usual[1] != reductions:
        return False
    if position.in_backward:
        return position.made < reductions or not ranks.wrapper.is_syncing()
    return position.stretch == 0 and position.made == usual[0]
