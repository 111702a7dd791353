"""Doing something once, or ever more rarely."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Hashable, Iterator

from lightning_amp_guard._utils.errors import raise_if_interrupt


def is_due(occurrence: int) -> bool:
    """True for the 1st, 2nd, 4th, 8th and so on."""
    return not occurrence & (occurrence - 1)


class Once(set[Hashable]):
    """The topics that the user has been told of."""

    def is_new(self, topic: Hashable) -> bool:
        """True the first time that it is asked of `topic`."""
        new = topic not in self
        self.add(topic)
        return new

    def warn(self, topic: Hashable, message: str) -> None:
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
            raise_if_interrupt(error)
            self.warn(action, f"{action} failed with {error!r}. Training goes on, but {consequence}.")
