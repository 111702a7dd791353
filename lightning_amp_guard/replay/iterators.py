"""Iterators that a step draws from, such as a second data loader's. What a replay takes from one is gone."""

from __future__ import annotations

import copy
import io
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_amp_guard.replay.outcome import ReplayError


class Iterators:
    """Stands in for the iterators that modules hold as attributes.

    A run that may well be healthy must not lose an item, so drawing is refused until `may_draw` is set. From then on,
    all replays see the same items.
    """

    def __init__(self, model: nn.Module) -> None:
        self.may_draw = False
        self._found = [
            (vars(module), key, itertools.tee(value, 1)[0])
            for module in model.modules()
            for key, value in vars(module).items()
            if hasattr(type(value), "__next__") and isinstance(value, Iterator) and not isinstance(value, io.IOBase)
        ]

    def stand_in(self) -> None:
        """Replace the attributes. Restoring a snapshot puts the real ones back."""
        for holder, key, items in self._found:
            holder[key] = copy.copy(items) if self.may_draw else _refusing(key)


def _refusing(name: str) -> Iterator[Any]:
    def refuse() -> None:
        raise ReplayError(f"it draws from the iterator self.{name}")

    return iter(refuse, object())
