"""Iterators that a step draws from, such as a second data loader's."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import torch


class Rewindable:
    """Stands in for an iterator for the length of a window, and hands out the same items again after a rollback.

    Its own names are private, so that the public ones are the iterator's.
    """

    _source: Iterator[Any]
    _drawn: int
    _items: list[tuple[Any, torch.Tensor | None]]

    def __init__(self, iterator: Iterator[Any]) -> None:
        vars(self).update(_source=iterator, _drawn=0, _items=[])

    def __iter__(self) -> Rewindable:
        return self

    def __next__(self) -> Any:
        if self._drawn == len(self._items):
            before = torch.get_rng_state()
            item, after = next(self._source), torch.get_rng_state()
            self._items.append((item, None if torch.equal(before, after) else after))
        elif (state := self._items[self._drawn][1]) is not None:
            torch.set_rng_state(state)  # As the loader's transforms left it.
        self._seek(self._drawn + 1)
        return self._items[self._drawn - 1][0]

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._source)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._source.__reduce_ex__(protocol)

    def _seek(self, position: int) -> None:
        vars(self)["_drawn"] = position

    def settle(self) -> Any:
        """Forget the items that are used up. Returns the iterator, or itself while a replay has drawn further."""
        del self._items[: self._drawn]
        self._seek(0)
        return self if self._items else self._source


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(value, (io.IOBase, Rewindable))
