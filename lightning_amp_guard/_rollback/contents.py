"""Saving what thousands of dicts, lists and sets hold, without making a copy of each.

A model from a library has that many. Copies of them all, made for every step, would set off the garbage collector's
full passes, which take a quarter of a second once torch is imported.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from lightning_amp_guard._utils.tree import same_items

_GROUP = 128
"""How many containers share one flat list. If any of them changes, all are unpacked."""
_FEW = 32
"""Up to this many are copied one by one, which is quicker."""
_VALUES = operator.methodcaller("values")


class Contents:
    """The items of `containers` at one moment. A dict is given back as a dict, and a list or a set as a list."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self._containers = containers
        self._unpacked: dict[int, list[Any]] = {}
        if len(containers) > _FEW:
            self._flat = [_flatten(containers[start : start + _GROUP]) for start in range(0, len(containers), _GROUP)]
        else:
            self._flat = [[]]  # It equals no flat list, so each of them may have changed.
            self._unpacked[0] = [dict(one) if isinstance(one, dict) else list(one) for one in containers]

    def of(self, container: Any) -> Any:
        """Return what a container held, or None if it is not one of these."""
        if (position := self._positions.get(id(container))) is None:
            return None
        return self._copies(position // _GROUP)[position % _GROUP]

    def maybe_changed(self) -> Iterator[tuple[Any, Any]]:
        """Yield every container that has changed, and some that have not, each with what it held."""
        for number, flat in enumerate(self._flat):
            if not same_items(_flatten(group := self._group(number)), flat):
                yield from zip(group, self._copies(number), strict=True)

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return dict(zip(map(id, self._containers), range(len(self._containers)), strict=True))

    def _group(self, number: int) -> Sequence[Any]:
        return self._containers[number * _GROUP : (number + 1) * _GROUP]

    def _copies(self, number: int) -> list[Any]:
        """Return what each container of one group held."""
        if number not in self._unpacked:
            self._unpacked[number] = _unpack(self._group(number), self._flat[number])
        return self._unpacked[number]


def _flatten(group: Sequence[Any]) -> list[Any]:
    """Return how many containers are not empty, then those, their lengths, their items or keys, and their values."""
    filled = [*filter(None, group)]
    values = chain.from_iterable(map(_VALUES, filter(dict.__instancecheck__, filled)))
    # `chain` runs no Python code, so no other thread can come between a length and what it counts.
    return [len(filled), *filled, *chain(map(len, filled), chain.from_iterable(filled), values)]


def _unpack(group: Sequence[Any], flat: list[Any]) -> list[Any]:
    """Return a copy of each container, made from what `_flatten` gave."""
    rest = iter(flat)
    filled = list(islice(rest, next(rest)))
    lengths = list(islice(rest, len(filled)))
    items = {id(container): list(islice(rest, length)) for container, length in zip(filled, lengths, strict=True)}
    copies = [items.get(id(container), []) for container in group]
    return [
        dict(zip(keys, islice(rest, len(keys)), strict=True)) if isinstance(container, dict) else keys
        for container, keys in zip(group, copies, strict=True)
    ]
