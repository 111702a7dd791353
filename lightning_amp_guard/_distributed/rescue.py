"""Seeing a step through when it fails on one rank, since the others are waiting for its collectives.

`FailureSignal` tells them of a bad loss or buffer through the gradients, which they are about to receive anyway.
`Progress` counts how far a training step has come with its collectives, so that it can run the step again and take
up where it stopped. `DistributedRuns` does the same for an evaluation batch.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_amp_guard._distributed.collectives import LocalCollectives, collectives_made, is_lost_connection
from lightning_amp_guard._distributed.group import Group
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._incident import AmpGuardError
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._plan.attachment import Attachment
from lightning_amp_guard._rollback.graphs import nearest_weight
from lightning_amp_guard._rollback.health import HealthCheck
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.errors import is_interrupt, raise_if_interrupt
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.patches import uncompiled
from lightning_amp_guard._utils.tensors import stack_on

T = TypeVar("T")


class FailureSignal:
    """Judges buffers as `HealthCheck` does, but on the device: nothing may be read back before the backward pass."""

    def __init__(self, check: HealthCheck) -> None:
        self._check = check
        self._hook: RemovableHandle | None = None
        self._before: dict[tuple[str, torch.Size], Tensor] = {}

    def start(self) -> None:
        """Note the norms of the buffers. Call it when a window begins."""
        self._before = self._norms()

    def spread(self, loss: Tensor, *, raised: bool) -> Tensor:
        """Return `loss` times 1, or times NaN if it or a buffer is not finite, or the step has `raised`."""
        with torch.no_grad():
            bad = ~loss.isfinite().all()
            if norms := self._norms():
                # A new buffer may well be a mask of -inf, so it counts as having been infinite before.
                unknown = None if norms.keys() <= self._before.keys() else torch.full((), math.inf, device=loss.device)
                now = stack_on(list(norms.values()), loss.device)
                before = stack_on([self._before.get(key, unknown) for key in norms], loss.device)  # type: ignore[misc]
                bad |= ((before.isfinite() & ~now.isfinite()) | (now.isnan() & ~before.isnan())).any()
            factor = loss.new_full((), math.nan if raised else 1.0).masked_fill(bad, math.nan)
        # A hinge or a mask on the way back would turn the NaN into zeros, so one weight's gradient gets it directly.
        self.stop()
        if (node := nearest_weight(loss)) is not None:
            self._hook = node.register_prehook(
                lambda gradients: tuple(g if g is None else g * factor.to(g.device) for g in gradients)
            )
        return loss * factor

    def stop(self) -> None:
        """Remove the hook of `spread`. Call it after the backward pass."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _norms(self) -> dict[tuple[str, torch.Size], Tensor]:
        slots, norms = self._check.buffer_norms()
        return {(slot.name, slot.holder[slot.key].shape): norm for slot, norm in zip(slots, norms, strict=True)}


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


class Position(NamedTuple):
    """A point in a step. A new stretch begins with each backward pass, after it, and after each optimizer step."""

    stretch: int
    made: int
    """The collectives made within that stretch."""
    in_backward: bool


class Progress:
    """Follows the real training steps of one rank among several. Apart from `rescue`, it sends nothing."""

    def __init__(self, wrapper: Wrapper) -> None:
        self.usual: tuple[int, int] | None = None
        """The collectives that the last step to reduce its gradients made before its backward pass, and in it."""
        self.reductions = 0
        """How many backward passes have reduced their gradients with the other ranks."""
        self._wrapper = wrapper
        self._stopped_at: Position | None = None
        self._to_repeat = 0
        self.begin()

    def begin(self) -> None:
        """Start counting for a new step."""
        self._stretch, self._start, self._in_backward = 0, collectives_made(), False

    @property
    def repeating(self) -> bool:
        """Whether a second run is in a stretch that the first one, and so every other rank, has left behind."""
        return self._stopped_at is not None and self._stretch < self._stopped_at.stretch

    @contextlib.contextmanager
    def resuming(self, position: Position) -> Iterator[LocalCollectives]:
        """In this context a step runs from its start, and reaches the other ranks only from `position` on."""
        self._stopped_at, self._to_repeat = position, position.made
        self.begin()
        collectives = LocalCollectives(self._is_local)
        try:
            with OpMode(collectives):
                yield collectives
        finally:
            self._stopped_at = None

    def _is_local(self) -> bool:
        """Count a collective of a step that runs again, and return whether the first run has already made it."""
        assert self._stopped_at is not None
        if self._stretch == self._stopped_at.stretch:
            self._to_repeat -= 1
            return self._to_repeat >= 0
        return self.repeating

    def next_stretch(self, *, in_backward: bool = False) -> int:
        """Begin a stretch, and return how many collectives the last one made."""
        now = collectives_made()
        made, self._start = now - self._start, now
        self._stretch, self._in_backward = self._stretch + 1, in_backward
        return made

    def backward(self, run: Callable[[Tensor], T], loss: Tensor) -> T:
        """Return `run(loss)`, a backward pass, and count the collectives before it and in it."""
        before = self.next_stretch(in_backward=True)
        result = run(loss)
        reduced = not self.repeating and self._wrapper.is_syncing()
        made = self.next_stretch()
        if reduced:
            self.reductions += 1
            self._wrapper.after_reduction()
            if self._stopped_at is None:
                self.usual = before, made
        return result

    def rescue(self, error: Exception, rerun: Rerun) -> Any:
        """Return the output of a step that has just raised `error`, by running it again in fp32 with NaN gradients.

        The NaN brings all ranks to the verdict. If fp32 raises too, send the NaN without the step. An exception that
        comes out of here could not be told to the others.
        """
        wrapper, before, reductions = self._wrapper, collectives_made(), self.reductions
        position = Position(self._stretch, before - self._start, self._in_backward)
        traceback.clear_frames(error.__traceback__)  # They hold the activations.
        # In a micro-batch nothing follows the one backward pass that could carry the NaN.
        if rerun.stand_in is not None and position.stretch > 1 and wrapper.is_syncing():
            raise error
        try:
            wrapper.before_rerun(in_backward=position.in_backward)
            arguments = next(itertools.islice(rerun.window.rewind(), rerun.position, None))
            with rerun.attachment.in_fp32(), self.resuming(position) as collectives:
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
            if not (position.in_backward and self.reductions > reductions and not collectives.sent_values):
                return result
        raise error

    def _can_join(self, position: Position) -> bool:
        """Return whether, going by earlier steps, the gradients' all-reduce is all that the others still wait for.

        To meet any other collective with it would abort them, or hang this rank with its exception untold.
        """
        usual, reductions = self.usual, self._wrapper.reductions()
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

    def may_postpone(self, error: Exception) -> bool:
        """Return whether `error`, which the batch has ended in, should wait until the other ranks can be told."""
        return False


class DistributedRuns(BatchRuns):
    """The runs of one evaluation batch on one of several ranks. No collective reaches the others twice."""

    def __init__(self, group: Group, wrapper: Wrapper, attachment: Attachment) -> None:
        self._group, self._wrapper, self._attachment = group, wrapper, attachment

    def run(self, step: Callable[[], T]) -> T:
        output = self._run_together(step) if self._wrapper.sharded else self._run_alone(step)
        self.finished = True
        return output

    def may_postpone(self, error: Exception) -> bool:
        if self._wrapper.sharded and not self.finished:  # The others know of it, or are stuck in this very batch.
            return False
        return isinstance(error, AmpGuardError) or not is_final(error)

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
