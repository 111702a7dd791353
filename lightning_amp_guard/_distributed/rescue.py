"""Seeing a training step through when it raises, since the other ranks are waiting for its collectives."""

from __future__ import annotations

import itertools
import logging
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from lightning_amp_guard._distributed.collectives import collectives_made, is_lost_connection
from lightning_amp_guard._distributed.progress import Position, Progress
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._incident import AmpGuardError
from lightning_amp_guard._plan.attachment import Attachment
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.errors import is_interrupt, raise_if_interrupt
from lightning_amp_guard._utils.memory import is_out_of_memory

T = TypeVar("T")


class Raised(NamedTuple):
    """An exception that waits for the verdict of all ranks, and the window in which it arose."""

    error: Exception
    window: Window


class Rerun(NamedTuple):
    """How to make one call of a window again."""

    window: Window
    position: int
    attachment: Attachment
    call: Callable[[tuple[Any, ...]], Any]
    stand_in: Callable[[], Any] | None
    """Returns an output for the call without making it. A step that makes its own updates has none."""


class Rescue:
    """Runs the real training steps of one rank among several."""

    def __init__(self, wrapper: Wrapper) -> None:
        self.progress = Progress(wrapper)
        self.raised: Raised | None = None
        self._wrapper = wrapper

    def run(self, run: Callable[[], T], make_rerun: Callable[[], Rerun | None]) -> T:
        """Return `run()`. Call it on all ranks.

        If it raises, run it again in fp32 with NaN gradients and keep the exception for the verdict, which the NaN
        brings all ranks to. If fp32 raises too, send the NaN without the step. An exception that comes out of here
        could not be told to the others.
        """
        progress, wrapper = self.progress, self._wrapper
        progress.begin()
        try:
            return run()
        except Exception as caught:
            if is_final(caught) or (rerun := make_rerun()) is None:
                raise
            error, position = caught, progress.position
        traceback.clear_frames(error.__traceback__)  # They hold the activations.
        self.raised = self.raised or Raised(error, rerun.window)
        before, reductions = collectives_made(), progress.reductions
        # In a micro-batch nothing follows the one backward pass that could carry the NaN.
        if rerun.stand_in is not None and position.stretch > 1 and wrapper.is_syncing():
            raise error
        try:
            wrapper.before_rerun(in_backward=position.in_backward)
            arguments = next(itertools.islice(rerun.window.rewind(), rerun.position, None))
            with rerun.attachment.in_fp32(), progress.resuming(position) as collectives:
                result = rerun.call(arguments)
        except AmpGuardError:
            raise
        except Exception as again:
            raise_if_interrupt(again)
            logging.getLogger(__name__).debug("The step raises in fp32 too", exc_info=True)
            untouched = collectives_made() == before and not is_lost_connection(again)
            if rerun.stand_in is not None and untouched and self._can_join(position):
                wrapper.join_with_nan(position.made if position.in_backward else 0)
                return rerun.stand_in()
        else:
            # A pass that raised after its last gradient had been sent has left this rank with no way to speak up.
            if not (position.in_backward and progress.reductions > reductions and not collectives.sent_values):
                return result
        raise error

    def _can_join(self, position: Position) -> bool:
        """Return whether, going by earlier steps, the gradients' all-reduce is all that the others still wait for.

        To meet any other collective with it would abort them, or hang this rank with its exception untold.
        """
        usual, reductions = self.progress.usual, self._wrapper.reductions()
        if usual is None or usual[1] != reductions:
            return False
        if position.in_backward:
            return position.made < reductions or not self._wrapper.is_syncing()
        return position.stretch == 0 and position.made == usual[0]


def is_final(error: BaseException) -> bool:
    """Return whether running the step again could only make matters worse."""
    return (
        is_interrupt(error)
        or is_out_of_memory(error)
        or is_lost_connection(error)
        or isinstance(error, (AmpGuardError, MisuseError, StopIteration))
    )
