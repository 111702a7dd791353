"""How far a training step has come with its collectives, so that a second run can take up where it stopped."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from lightning_amp_guard._distributed.collectives import LocalCollectives, collectives_made
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._ops.mode import OpMode

T = TypeVar("T")


@dataclass(frozen=True)
class Position:
    """A point in a step. A new stretch begins with each backward pass, after it, and after each optimizer step."""

    stretch: int
    made: int
    """The collectives made within that stretch."""
    in_backward: bool


class Progress:
    """Follows the real steps. It reads counters on the host and sends nothing."""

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
    def position(self) -> Position:
        return Position(self._stretch, collectives_made() - self._start, self._in_backward)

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
        assert self._stopped_at is not None
        if self._stretch == self._stopped_at.stretch:
            self._to_repeat -= 1
            return self._to_repeat >= 0
        return self.repeating

    def _next_stretch(self, *, in_backward: bool = False) -> int:
        """Begin a stretch, and return how many collectives the last one made."""
        now = collectives_made()
        made, self._start = now - self._start, now
        self._stretch, self._in_backward = self._stretch + 1, in_backward
        return made

    def backward(self, run: Callable[[Tensor], T], loss: Tensor) -> T:
        """Return `run(loss)`, a backward pass, and count the collectives before it and in it."""
        before = self._next_stretch(in_backward=True)
        result = run(loss)
        reduced = not self.repeating and self._wrapper.is_syncing()
        made = self._next_stretch()
        if reduced:
            self.reductions += 1
            self._wrapper.after_reduction()
            if self._stopped_at is None:
                self.usual = before, made
        return result

    def after_optimizer_step(self) -> None:
        self._next_stretch()
