"""Iterators that a step draws from, such as a second data loader's.

An iterator that is written in Python is state like any other object. The rest cannot go back, so their items are
recorded: for the whole window if nothing but `next` can be done with them, and otherwise only once a step has failed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lightning_amp_guard._utils.torch_private import DataLoaderIterator


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(value, torch.nn.Module)


def is_plain_iterator(value: Any) -> bool:
    """Return whether `value` is a generator, one of Python's own iterators, or that of a DataLoader."""
    kind = type(value)
    return is_iterator(value) and (kind.__module__ in ("builtins", "itertools") or issubclass(kind, DataLoaderIterator))


class _Draw(NamedTuple):
    item: Any
    stop: tuple[Any, ...] | None
    """The arguments of `StopIteration`, if that was raised in the place of an item."""
    rng: torch.Tensor | None
    """The state in which the draw left torch's generator, if it used that."""


class Rewindable:
    """Takes the place of an iterator, and hands out the same items again after a rollback.

    Its own names are private, so that the public ones are the iterator's.
    """

    def __init__(self, iterator: Any) -> None:
        vars(self).update(_source=iterator, _position=0, _draws=[], _recording=True)

    def __iter__(self) -> Any:
        started = self._source if self._position < len(self._draws) else iter(self._source)
        return self if started is self._source else started

    def __next__(self) -> Any:
        return self._draw(self._source.__next__)

    def _draw(self, method: Any, *args: Any) -> Any:
        """Return the next recorded item, or else record and return what `method` gives."""
        if self._position < len(self._draws):
            draw = self._draws[self._position]
            if draw.rng is not None:
                torch.set_rng_state(draw.rng)
        elif not self._recording:
            return method(*args)
        else:
            before, item, stop = torch.get_rng_state(), None, None
            try:
                item = method(*args)
            except StopIteration as end:
                stop = end.args
            after = torch.get_rng_state()
            self._draws.append(draw := _Draw(item, stop, None if torch.equal(before, after) else after))
            self._on_item(item)
        self._seek(self._position + 1)
        if draw.stop is not None:
            raise StopIteration(*draw.stop)
        return draw.item

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_source"), name)
        return (lambda sent: self._draw(value, sent)) if name == "send" else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return bool(self._source)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._source)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._source.__reduce_ex__(protocol)

    def _seek(self, position: int) -> None:
        vars(self)["_position"] = position

    def _release(self) -> Any:
        """Forget the items that are used up. Return the iterator, or itself while a replay has drawn further."""
        del self._draws[: self._position]
        vars(self).update(_position=0, _recording=False)
        return self if self._draws else self._source


class Recorded:
    """The `Rewindable`s of one window. Every place that holds the same iterator gets the same one.

    `on_item` is given each new item before the step gets it.
    """

    def __init__(self, on_item: Callable[[Any], None]) -> None:
        self._on_item = on_item
        self.iterators: dict[int, Rewindable] = {}
        self.late: dict[str, Rewindable] = {}
        """Those that were not recorded while the real step ran, by name."""
        self._places: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}

    def of(self, iterator: Any, late_name: str | None = None) -> Rewindable:
        """Return the recorder of `iterator`. A new one is listed in `late` if it is given a name."""
        known = iterator if type(iterator) is Rewindable else Rewindable(iterator)
        rewindable = self.iterators.setdefault(id(known._source), known)
        vars(rewindable).update(_recording=True, _on_item=self._on_item)
        if late_name is not None and rewindable is known and known is not iterator:
            self.late[late_name] = rewindable
        return rewindable

    def swap_in(self, holder: Any, kind: Any, key: Any, iterator: Any, late_name: str | None) -> None:
        """Put a recorder in the place of `iterator`, which is the entry `key` of a holder of this `Kind`."""
        kind.assign(holder, key, self.of(iterator, late_name))
        self._places[id(holder), key] = holder, kind, key

    def rewind(self) -> None:
        """Go back to the first item. Call it after a snapshot has been restored, which may have unwrapped some."""
        for holder, kind, key in self._places.values():
            if (rewindable := self.iterators.get(id(dict(kind.children(holder)).get(key)))) is not None:
                kind.assign(holder, key, rewindable)
        for rewindable in self.iterators.values():
            rewindable._seek(0)

    def drawn_late(self) -> list[str]:
        """Return the names of those whose items the real step has used up, going by the replay that has just run."""
        return [name for name, rewindable in self.late.items() if rewindable._position]

    def swap_out(self) -> None:
        """Put the iterators back in their places, except those of which a replay has drawn further items."""
        released = {id(rewindable): rewindable._release() for rewindable in self.iterators.values()}
        for holder, kind, key in self._places.values():
            if id(held := dict(kind.children(holder)).get(key)) in released:
                kind.assign(holder, key, released[id(held)])
