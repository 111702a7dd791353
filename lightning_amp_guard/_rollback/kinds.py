"""How each kind of mutable Python object is read, compared and put back."""

from __future__ import annotations

import array
import functools
import inspect
import io
import logging
import operator
import queue
import socket
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_amp_guard._plan.regions import is_ours
from lightning_amp_guard._rollback import rng
from lightning_amp_guard._rollback.iterators import Rewindable, is_iterator, is_plain_iterator
from lightning_amp_guard._utils import frameworks
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.functions import is_installed, names_in

ABSENT = object()
INERT = frozenset({int, float, bool, str, bytes, complex, type(None)})
_DICTS = (dict, OrderedDict)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_LIVE = (*_LOCKS, threading.Thread, socket.socket, io.IOBase)
_OPAQUE = (*_LIVE, types.ModuleType, logging.Logger, DataLoader, DistributedDataParallel)
_OPAQUE_PACKAGES = (
    "lightning_amp_guard.",
    "multiprocessing.",
    "torch.distributed.",
    "torch._",
    "torch.fx.",
    "torch.jit.",
)


class Kind:
    """That of a tuple: it cannot change, but what it holds can."""

    named = False
    """Whether its children are attributes, which are few and keep their keys."""

    def save(self, value: Any) -> Any:
        return None

    def same(self, value: Any, saved: Any) -> bool:
        return True

    def restore(self, value: Any, saved: Any) -> None:
        pass

    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return enumerate(value)

    def child(self, value: Any, key: Any) -> Any:
        return None


class _Sequence(Kind):
    """A list may be saved as its length, if it only grows."""

    def save(self, value: Any) -> Any:
        return list(value)

    def same(self, value: Any, saved: Any) -> bool:
        if isinstance(saved, int):
            return len(value) == saved
        return len(value) == len(saved) and all(map(operator.is_, value, saved))

    def restore(self, value: Any, saved: Any) -> None:
        if isinstance(saved, int):
            del value[saved:]
        else:
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(saved)

    def child(self, value: Any, key: Any) -> Any:
        return value[key] if key < len(value) else None

    def assign(self, value: Any, key: Any, entry: Any) -> None:
        value[key] = entry


class Keyed(Kind):
    """A dict, and the base of all that can be read as one. The plan's entries are no part of it."""

    def save(self, value: Any) -> dict[Any, Any]:
        return value.copy() if type(value) is dict else dict(value.items())

    def same(self, value: Any, saved: Any) -> bool:
        if not saved and type(value) in _DICTS:  # Most are a module's hooks.
            return not value or not self.changed_keys(value, saved)
        now = value if type(value) is dict else self.save(value)
        if (
            len(now) == len(saved)
            and all(map(operator.is_, now.values(), saved.values()))
            and now.keys() == saved.keys()
        ):
            return True
        return not self.changed_keys(now, saved) and (not isinstance(value, OrderedDict) or list(now) == list(saved))

    def restore(self, value: Any, saved: Any) -> None:
        for key in self.changed_keys(self.save(value), saved):
            self.assign(value, key, saved.get(key, ABSENT))
        if (
            isinstance(value, dict)
            and "_modules" not in value
            and value.keys() == saved.keys()
            and list(value) != list(saved)
        ):
            for key in saved:
                value[key] = value.pop(key)

    def changed_keys(self, now: dict[Any, Any], saved: dict[Any, Any]) -> list[Any]:
        pairs = ((key, now.get(key, ABSENT), saved.get(key, ABSENT)) for key in {**saved, **now})
        return [key for key, new, old in pairs if new is not old and not (is_ours(new) or is_ours(old))]

    def assign(self, value: Any, key: Any, entry: Any) -> None:
        if entry is ABSENT:
            del value[key]
        else:
            value[key] = entry

    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return self.save(value).items()

    def child(self, value: Any, key: Any) -> Any:
        return (value if type(value) is dict else self.save(value)).get(key)


class _Object(Keyed):
    named = True

    def save(self, value: Any) -> dict[Any, Any]:
        entries = dict(getattr(value, "__dict__", ()))
        for name, slot in _slots(type(value)).items():  # type: ignore[arg-type]
            try:  # noqa: SIM105
                entries[name] = slot.__get__(value)
            except AttributeError:
                pass
        return entries

    def assign(self, value: Any, key: Any, entry: Any) -> None:
        slot = _slots(type(value)).get(key)  # type: ignore[arg-type]
        if slot is None:
            super().assign(vars(value), key, entry)
        elif entry is ABSENT:
            slot.__delete__(value)
        else:
            slot.__set__(value, entry)


class _Class(Keyed):
    named = True

    def save(self, value: Any) -> dict[Any, Any]:
        return {key: entry for key, entry in vars(value).items() if not key.startswith(("__", "_abc_"))}

    def assign(self, value: Any, key: Any, entry: Any) -> None:
        if entry is ABSENT:
            delattr(value, key)
        else:
            setattr(value, key, entry)


class _Function(Keyed):
    """The globals that it names, and its closure."""

    named = True

    def save(self, value: Any) -> dict[Any, Any]:
        scope = value.__globals__
        entries = {name: scope[name] for name in names_in(value.__code__) if name in scope}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if _is_filled(cell):
                entries[name] = cell.cell_contents
        return entries

    def assign(self, value: Any, key: Any, entry: Any) -> None:
        if key not in value.__code__.co_freevars:
            super().assign(value.__globals__, key, entry)
        elif entry is not ABSENT:
            value.__closure__[value.__code__.co_freevars.index(key)].cell_contents = entry


class _Wrapping(Kind):
    """A bound method, a partial or a decorated function, which only leads to others."""

    named = True
    _NAMES = ("__self__", "__func__", "__wrapped__", "func", "args", "keywords")

    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return [(name, getattr(value, name, None)) for name in self._NAMES]

    def child(self, value: Any, key: Any) -> Any:
        return getattr(value, key, None)


class _Leaf(Kind):
    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return ()


class _Array(_Leaf):
    def save(self, value: Any) -> Any:
        return value.tobytes()

    def same(self, value: Any, saved: Any) -> bool:
        return value.tobytes() == saved

    def restore(self, value: Any, saved: Any) -> None:
        value[...] = np.frombuffer(saved, value.dtype).reshape(value.shape)


class _Bytes(_Leaf):
    """A `bytearray` or an `array.array`."""

    def save(self, value: Any) -> Any:
        return value[:]

    def same(self, value: Any, saved: Any) -> bool:
        return bytes(value) == bytes(saved)

    def restore(self, value: Any, saved: Any) -> None:
        value[:] = saved


class _Shared(_Leaf):
    """An object of the user's that has a lock. Other threads may be writing to it, so a change is only noticed."""

    def save(self, value: Any) -> Any:
        entries = list(vars(value).values())
        return entries, [len(entry) for entry in entries if isinstance(entry, (list, dict, set, deque))]

    def same(self, value: Any, saved: Any) -> bool:
        entries, lengths = self.save(value)
        return SEQUENCE.same(entries, saved[0]) and lengths == saved[1]


class _Generator(_Leaf):
    def save(self, value: Any) -> Any:
        return rng.state_of(value)

    def same(self, value: Any, saved: Any) -> bool:
        return not rng.has_moved(value, saved)

    def restore(self, value: Any, saved: Any) -> None:
        rng.set_state(value, saved)


class _Position(_Leaf):
    def save(self, value: Any) -> Any:
        return value._position

    def same(self, value: Any, saved: Any) -> bool:
        return value._position == saved

    def restore(self, value: Any, saved: Any) -> None:
        value._seek(saved)


TUPLE, SEQUENCE, DICT, OBJECT, CLASS = Kind(), _Sequence(), Keyed(), _Object(), _Class()
BYTES, SHARED = _Bytes(), _Shared()
FUNCTION, WRAPPING, TENSOR, ARRAY, GENERATOR, POSITION = (
    _Function(),
    _Wrapping(),
    _Leaf(),
    _Array(),
    _Generator(),
    _Position(),
)


_SETTLED = frozenset({None, TUPLE, SEQUENCE, DICT, TENSOR})
"""The kinds that follow from the type alone."""


def kind_of(value: Any) -> Kind | None:
    """None for what cannot change or is out of reach. An object that owns a thread or a file is."""
    kind = _kind_of_type(type(value))  # type: ignore[arg-type]
    if kind in _SETTLED:
        return kind
    if kind is OBJECT and is_iterator(value) and _hides_its_position(value):
        return None
    if kind is OBJECT:
        live = [entry for entry in getattr(value, "__dict__", {}).values() if isinstance(entry, _LIVE)]
        if live and all(isinstance(entry, _LOCKS) for entry in live) and not is_installed(type(value).__module__):
            return SHARED
        return None if live else kind
    if kind is ARRAY:
        return kind if value.flags.writeable and not value.dtype.hasobject else None
    if kind is CLASS:
        return None if frameworks.is_framework(value.__module__) or is_installed(value.__module__) else kind
    if kind is FUNCTION and is_installed(value.__globals__.get("__name__")):
        return WRAPPING if hasattr(value, "__wrapped__") else None
    return None if kind is WRAPPING and is_ours(value) else kind


def _hides_its_position(iterator: Any) -> bool:
    """Return whether an iterator draws on what no snapshot can hold: compiled code, a file, a thread or a queue."""
    if is_plain_iterator(iterator) or not inspect.isfunction(type(iterator).__next__):
        return True
    members = OBJECT.save(iterator).values()
    inner = (entry for member in members for entry in getattr(member, "__dict__", {}).values())
    # No recorder can take the place of an iterator in a tuple, or behind a bound method.
    fixed = (
        entry
        for member in members
        for entry in (member if type(member) is tuple else [getattr(member, "__self__", None)])
    )
    is_live = any(isinstance(entry, (*_LIVE, queue.SimpleQueue)) for entry in (*members, *inner))
    return is_live or any(entry is not iterator and is_iterator(entry) for entry in fixed)


@functools.lru_cache(maxsize=4096)
def _kind_of_type(cls: Any) -> Kind | None:
    table: list[tuple[Any, Kind | None]] = [
        (Tensor, TENSOR),
        (Rewindable, POSITION),
        (rng.GENERATORS, GENERATOR),
        ((bytearray, array.array), BYTES),
        (np.memmap, None),
        (np.ndarray, ARRAY),
        ((*_OPAQUE, *frameworks.OUT_OF_REACH), None),
        (dict, DICT),
        ((list, deque, set), SEQUENCE),
        ((tuple, frozenset), TUPLE),
        (type, CLASS),
        (types.FunctionType, FUNCTION),
        ((types.MethodType, functools.partial), WRAPPING),
    ]
    for classes, kind in table:
        if issubclass(cls, classes):
            return kind
    has_state = any("__dict__" in vars(base) for base in cls.__mro__) or _slots(cls)
    return OBJECT if has_state and not f"{cls.__module__}.".startswith(_OPAQUE_PACKAGES) else None


@functools.lru_cache(maxsize=4096)
def _slots(cls: type) -> dict[str, Any]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if inspect.ismemberdescriptor(member)}


def _is_filled(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError as error:
        raise_if_interrupt(error)
        return False
    return True
