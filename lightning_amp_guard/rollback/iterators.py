"""Iterators that a step draws from, such as a second data loader's."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import torch


class Rewindable:
    """Stands in for an iterator for the length of a window, and hands out the same items again after a rollback."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator
        self.position = 0
        self._items: list[tuple[Any, torch.Tensor | None]] = []

    def __iter__(self) -> Rewindable:
        return self

    def __next__(self) -> Any:
        if self.position == len(self._items):
            before = torch.get_rng_state()
            item, after = next(self.iterator), torch.get_rng_state()
            self._items.append((item, None if torch.equal(before, after) else after))
        elif (state := self._items[self.position][1]) is not None:
            torch.set_rng_state(state)  # As the loader's transforms left it.
        self.position += 1
        return self._items[self.position - 1][0]

    def __len__(self) -> int:
        return len(self.iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "iterator"), name)

    def settle(self) -> Any:
        """Forget the items that are used up. Returns the iterator, or itself while a replay has drawn further."""
        del self._items[: self.position]
        self.position = 0
        return self if self._items else self.iterator


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(value, (io.IOBase, Rewindable))
