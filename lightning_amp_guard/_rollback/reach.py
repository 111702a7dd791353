"""Finding the objects that a step can reach, and remembering the ways to those that it changes."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_amp_guard._rollback.iterators import is_iterator
from lightning_amp_guard._rollback.kinds import DICT, INERT, SEQUENCE, Kind, kind_of

ANY = ...
"""Stands for every key of a container."""
OWN = "__dict__"
_MOST_OBJECTS = 200_000
_FEW_KEYS = 32


class Care(enum.IntEnum):
    """How much of an object is copied before each step."""

    NONE = 0
    IF_CHEAP = 1
    """All of it if it is small, and the length of a long list."""
    ALL = 2


@dataclass
class Way:
    """A tree of keys, from a root to the objects that need care. It holds whatever objects are there at the time."""

    care: Care = Care.NONE
    onwards: dict[Any, Way] = field(default_factory=dict)

    def to(self, *keys: Any) -> Way:
        way = self
        for key in keys:
            way = way.onwards.setdefault(key, Way())
        return way

    def follow(self, value: Any, visit: Callable[[Any, Kind, Care], None], kind: Kind | None = None) -> None:
        kind = kind or (None if type(value) in INERT else kind_of(value))
        if kind is None:
            return
        if self.care:
            visit(value, kind, self.care)
        for key, way in self.onwards.items():
            if key is ANY:
                for _, child in kind.children(value):
                    way.follow(child, visit)
            else:
                way.follow(getattr(value, OWN, None) if key == OWN else kind.child(value, key), visit)


class Place(NamedTuple):
    """Where an object was found. A root has no parent, and its key is its label."""

    parent: Place | None
    key: Any
    step: Any
    """The key by which a `Way` gets there."""
    attribute: bool = False

    @property
    def steps(self) -> tuple[Any, ...]:
        return (*(self.parent.steps if self.parent else ()), self.step)

    def __str__(self) -> str:
        if self.parent is None:
            return str(self.key)
        if self.key in ("_buffers", "_parameters", "_modules", "__self__", "__func__", "__wrapped__", "func", OWN):
            return str(self.parent)
        dotted = self.attribute or self.parent.key in ("_buffers", "_parameters", "_modules", OWN)
        return f"{self.parent}.{self.key}".lstrip(".") if dotted else f"{self.parent}[{self.key!r:.40}]"


def walk(
    roots: Mapping[str, Any], seen: set[int], iterators: list[Place], most: int = _MOST_OBJECTS
) -> Iterator[tuple[Any, Kind, Place]]:
    """Up to `most` mutable objects that the roots lead to, the nearest first, but not through those in `seen`.

    Their `id` is added to `seen`, and the places of the containers that hold iterators to `iterators`.
    """
    limit = len(seen) + most
    seen.update(map(id, roots.values()))
    pending = deque((value, Place(None, label, label)) for label, value in roots.items())
    for _ in range(most):
        if not pending:
            return
        value, place = pending.popleft()
        kind = kind_of(value)
        if kind is None:
            continue
        yield value, kind, place
        if kind in (DICT, SEQUENCE):
            if getattr(value, "__dict__", None) and id(vars(value)) not in seen:  # A subclass, with attributes.
                seen.add(id(vars(value)))
                pending.append((vars(value), Place(place, OWN, OWN, attribute=True)))
            if not len(value):
                continue
        named = kind.named or (kind is DICT and (place.parent is None or len(value) <= _FEW_KEYS))
        for key, child in kind.children(value):
            if type(child) not in INERT and id(child) not in seen and len(seen) < limit:
                seen.add(id(child))
                exact = named and type(key) is str
                pending.append(
                    (child, Place(place, key, key if exact else ANY, exact and (kind is not DICT or not place.parent)))
                )
            if type(child) not in INERT and is_iterator(child):
                iterators.append(place)
