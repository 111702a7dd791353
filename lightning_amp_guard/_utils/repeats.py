"""Doing something once, or ever more rarely."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Hashable, Iterator

from lightning_amp_guard._utils.errors import raise_if_interrupt


def is_due(number: int, longest_gap: int = 0) -> bool:
    """Return True for 0, 1, 2, 4, 8 and so on, and for every multiple of `longest_gap`.

    All that the guard does on some steps only follows this schedule, so that its share of a run keeps falling.
    """
    return not number & (number - 1) or (longest_gap > 0 and not number % longest_gap)


def next_due(number: int, longest_gap: int) -> int:
    """Return the first number after `number` that `is_due`, for a gap that is a power of two."""
    return min(1 << number.bit_length(), (number // longest_gap + 1) * longest_gap)


class Once(set[Hashable]):
    """The topics that the user has been told of."""

    def is_new(self, topic: Hashable) -> bool:
        """Remember `topic`, and return whether this is the first time."""
        new = topic not in self
        self.add(topic)
        return new

    def warn(self, topic: Hashable, message: str) -> None:
        """Issue a warning, unless there has been one on `topic`."""
        if self.is_new(topic):
            warnings.warn(f"amp-guard: {message}", stacklevel=3)

    @contextlib.contextmanager
    def tolerating(
        self, action: str, consequence: str, let_through: tuple[type[Exception], ...] = ()
    ) -> Iterator[None]:
        """Turn a fault in our own monitoring into one warning for each `action`, so that it never ends a run."""
        try:
            yield
        except let_through:
            raise
        except Exception as error:
            self.tolerate(error, action, consequence)

    def tolerate(self, error: Exception, action: str, consequence: str) -> None:
        """As `tolerating`, for an exception that has been caught. An interrupt goes up."""
        raise_if_interrupt(error)
        self.warn(action, f"{action} failed with {error!r}. Training goes on, but {consequence}.")
