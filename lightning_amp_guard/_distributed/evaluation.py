"""Running an evaluation batch again on several ranks, although its collectives may already have been made."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import TypeVar

from lightning_amp_guard._distributed.collectives import LocalCollectives, collectives_made
from lightning_amp_guard._distributed.group import Group
from lightning_amp_guard._distributed.rescue import is_final
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._plan.attachment import Attachment
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.threads import uncompiled

T = TypeVar("T")


class Unshared(BaseException):
    """Carries an exception past the diagnosis, which not all ranks could take part in."""

    def __init__(self, error: Exception | None, elsewhere: dict[int, str] | None = None) -> None:
        self.error = error
        self.elsewhere = elsewhere or {}
        """What other ranks have raised, if this one has not."""


class BatchRuns:
    """The runs of one evaluation batch, in a single process."""

    made = 0
    """The collectives that have really been made."""
    finished = False

    def run(self, step: Callable[[], T]) -> T:
        """Run the batch, for the first time or again. For a sharded model this is a collective."""
        return step()


class DistributedRuns(BatchRuns):
    """The runs of one evaluation batch on one of several ranks. No collective reaches the others twice."""

    def __init__(self, group: Group, wrapper: Wrapper, attachment: Attachment) -> None:
        self._group, self._wrapper, self._attachment = group, wrapper, attachment

    def run(self, step: Callable[[], T]) -> T:
        output = self._run_together(step) if self._wrapper.sharded else self._run_alone(step)
        self.finished = True
        return output

    def _run_alone(self, step: Callable[[], T]) -> T:
        """Return `step()`, answering locally the collectives that an earlier run has made."""
        before = collectives_made()
        try:
            with contextlib.ExitStack() as stack:
                if self.made:
                    stack.enter_context(uncompiled())
                    stack.enter_context(_answering_first(math.inf if self.finished else self.made))
                return step()
        finally:
            self.made += collectives_made() - before

    def _run_together(self, step: Callable[[], T]) -> T:
        """Return `step()` on a sharded model. If it raises on any rank, raise on all. A collective."""
        group, wrapper, error = self._group, self._wrapper, None
        wrapper.start_over()
        before = collectives_made()
        try:
            output = step()
        except Exception as caught:
            raise_if_interrupt(caught)
            error = caught
        if error is not None:
            if is_final(error):
                raise Unshared(error)
            wrapper.start_over()
            try:  # The other ranks are waiting for the rest of this one's shards.
                with self._attachment.in_fp32(), _answering_first(collectives_made() - before):
                    step()
            except Exception as again:
                raise_if_interrupt(again)
                raise Unshared(error) from None
        if not group.any(error is not None):
            return output
        errors = group.errors(error)
        raise error if error is not None and len(errors) == group.size else Unshared(error, errors)


def _answering_first(count: float) -> OpMode:
    seen = itertools.count()
    return OpMode(LocalCollectives(lambda: next(seen) < count))
