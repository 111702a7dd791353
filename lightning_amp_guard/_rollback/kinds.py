"""How each kind of mutable Python object is read, compared and put back."""

from __future__ import annotations

import copy
import functools
import gc
import inspect
import operator
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_amp_guard._plan.regions import is_ours
from lightning_amp_guard._rollback.iterators import Rewindable
from lightning_amp_guard._utils.functions import variables_of
from lightning_amp_guard._utils.patches import Temporary
from lightning_amp_guard._utils.torch_private import hooks_of_tensor
from lightning_amp_guard._utils.tree import same_items

ABSENT = object()
"""Stands for the value of a key that is not there."""
MOST_OBJECTS = 200_000
"""How many a walk looks at."""
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_WRAPPED = ("__self__", "__func__", "__wrapped__", "func", "args", "keywords")


def _nothing(*_: Any) -> None:
    """Do nothing."""


@dataclass(frozen=True, eq=False)
class Kind:
    """The functions that handle the state of one kind of object.

    Attributes:
        read: Returns a shallow copy of an object's state.
        equal: Returns whether two such copies are the same.
        write: Gives an object a state, unless it is `keyed`.
        assign: Sets one entry of an object, or deletes it if given `ABSENT`.
        keyed: The state is a dict, whose entries change one by one.
        named: Its keys are names of attributes or variables, which are few and stay the same.
    """

    read: Callable[[Any], Any] = _nothing
    equal: Callable[[Any, Any], bool] = operator.eq
    write: Callable[[Any, Any], object] = _nothing
    assign: Callable[[Any, Any, Any], None] = _nothing
    keyed: bool = False
    named: bool = False

    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        """Return the objects that `value` holds, each after its key or index."""
        if self.keyed:
            return self.read(value).items()
        return enumerate(value) if self is SEQUENCE or self is TUPLE else ()

    def restore(self, value: Any, saved: Any) -> None:
        """Give `value` the state `saved`, and write only what differs."""
        now = self.read(value)
        if self.equal(now, saved):
            return
        if not self.keyed:
            self.write(value, saved)
            return
        for key in changed_keys(now, saved):
            self.assign(value, key, saved.get(key, ABSENT))
        if self is DICT and "_modules" not in value and value.keys() == saved.keys() and list(value) != list(saved):
            for key in saved:
                value[key] = value.pop(key)


def changed_keys(now: dict[Any, Any], saved: dict[Any, Any]) -> list[Any]:
    """Return the keys under which two dicts hold different objects. What the guard has put there does not count."""
    pairs = ((key, now.get(key, ABSENT), saved.get(key, ABSENT)) for key in {**saved, **now})
    return [key for key, new, old in pairs if new is not old and not (_is_the_guards(new) or _is_the_guards(old))]


def _is_the_guards(value: Any) -> bool:
    return is_ours(value) or isinstance(value, Temporary)


def _same_entries(now: dict[Any, Any], saved: dict[Any, Any]) -> bool:
    return now.keys() == saved.keys() and all(map(operator.is_, now.values(), saved.values()))


def _write_sequence(value: Any, items: list[Any]) -> None:
    value.clear()
    (value.update if isinstance(value, set) else value.extend)(items)


def _read_dict(value: dict[Any, Any]) -> dict[Any, Any]:
    return value.copy() if type(value) is dict else dict(value.items())


def _assign_item(value: Any, key: Any, entry: Any) -> None:
    if entry is ABSENT:
        del value[key]
    else:
        value[key] = entry


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object has in its `__dict__` and its slots."""
    entries = dict(getattr(value, "__dict__", ()))
    for name, slot in slots_of(type(value)).items():  # type: ignore[arg-type]
        try:  # noqa: SIM105
            entries[name] = slot.__get__(value)
        except AttributeError:
            pass
    return entries


def _assign_attribute(value: Any, key: str, entry: Any) -> None:
    slot = slots_of(type(value)).get(key)  # type: ignore[arg-type]
    if slot is None:
        _assign_item(vars(value), key, entry)
    elif entry is ABSENT:
        slot.__delete__(value)
    else:
        slot.__set__(value, entry)


def _read_namespace(owner: Any) -> dict[str, Any]:
    """Return the entries of a class or a Python module, but for Python's own and for what was imported."""
    entries = vars(owner).copy().items()
    return {k: v for k, v in entries if not (k.startswith(("__", "_abc_")) or isinstance(v, types.ModuleType))}


def _assign_in_namespace(owner: Any, key: str, entry: Any) -> None:
    if entry is ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, entry)


def _assign_variable(function: Any, key: str, entry: Any) -> None:
    if key not in function.__code__.co_freevars:
        _assign_item(function.__globals__, key, entry)
    elif entry is not ABSENT:
        function.__closure__[function.__code__.co_freevars.index(key)].cell_contents = entry


def _write_array(value: Any, saved: bytes) -> None:
    value[...] = np.frombuffer(saved, value.dtype).reshape(value.shape)


def _write_bytes(value: Any, saved: Any) -> None:
    value[:] = saved


def _write_stream(stream: Any, saved: tuple[Any, int] | None) -> None:
    if saved is not None and not stream.closed:
        stream.seek(0)
        stream.truncate()
        stream.write(saved[0])
        stream.seek(saved[1])


def _truncate(value: list[Any], length: int) -> None:
    del value[length:]


def _read_locked(value: Any) -> tuple[list[Any], list[int]]:
    entries = list(vars(value).values())
    return entries, [len(entry) for entry in entries if isinstance(entry, (list, dict, set, deque))]


def _read_generator(source: Any) -> Any:
    if isinstance(source, random.Random):
        return None if isinstance(source, random.SystemRandom) else source.getstate()
    return source.get_state() if hasattr(source, "get_state") else getattr(source, "bit_generator", source).state


def _same_generator_state(now: Any, saved: Any) -> bool:
    return torch.equal(now, saved) if isinstance(saved, Tensor) else pickle.dumps(now) == pickle.dumps(saved)


def _write_generator(source: Any, state: Any) -> None:
    if isinstance(source, random.Random):
        source.setstate(state)
    elif hasattr(source, "set_state"):
        source.set_state(state)
    else:
        getattr(source, "bit_generator", source).state = state


def _write_gradients(weights: list[Tensor], gradients: list[Tensor | None]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient


def _write_trainable(weights: list[Tensor], flags: list[bool]) -> None:
    for weight, flag in zip(weights, flags, strict=True):
        if weight.requires_grad != flag:
            weight.requires_grad = flag


def _read_hooks(weights: Callable[[], Iterable[Tensor]]) -> list[tuple[Any, dict[int, Any]]]:
    return [(table, dict(table)) for weight in weights() for table in hooks_of_tensor(weight) if table]


def _write_hooks(weights: Callable[[], Iterable[Tensor]], saved: list[tuple[Any, dict[int, Any]]]) -> None:
    for table, _ in _read_hooks(weights):
        table.clear()
    for table, hooks in saved:
        table.update(hooks)


def _keyed(read: Callable[[Any], Any], assign: Callable[..., None] = _nothing, *, named: bool = True) -> Kind:
    return Kind(read, _same_entries, assign=assign, keyed=True, named=named)


TENSOR = Kind()
"""A snapshot copies these itself, many at a time."""
TUPLE = Kind()
"""It cannot change, but what it holds can."""
ITERATOR = Kind()
"""One that cannot go back, so that a window has to record its items."""
FILE = Kind()
"""A text file that is open for writing."""
UNSAVED = Kind()
"""An array that is too large to copy, or is in a file that other processes may write to."""

SEQUENCE = Kind(list, same_items, _write_sequence, _assign_item)
LONG_LIST = Kind(len, write=_truncate)
"""A list that is taken only to grow, so that its length is all there is to save."""
DICT = _keyed(_read_dict, _assign_item, named=False)
OBJECT = _keyed(attributes_of, _assign_attribute)
CLASS = _keyed(_read_namespace, _assign_in_namespace)
MODULE = _keyed(_read_namespace, _assign_in_namespace)
FUNCTION = _keyed(variables_of, _assign_variable)
WRAPPER = _keyed(lambda value: {name: getattr(value, name, None) for name in _WRAPPED})
"""A bound method, a partial or a decorated function, which only leads to others."""
WRITER = _keyed(lambda value: dict(enumerate(getattr(held, "__self__", None) for held in gc.get_referents(value))))
"""A `csv.writer`, which only leads to its file."""
STREAM = Kind(lambda stream: None if stream.closed else (stream.getvalue(), stream.tell()), write=_write_stream)
"""A file in memory."""
OBJECT_ARRAY = _keyed(
    lambda array: dict(enumerate(array.flat)), lambda array, *item: _assign_item(array.flat, *item), named=False
)
ARRAY = Kind(operator.methodcaller("tobytes"), write=_write_array)
BYTES = Kind(copy.copy, lambda now, saved: bytes(now) == bytes(saved), _write_bytes)
LOCKED = Kind(_read_locked, lambda now, saved: same_items(now[0], saved[0]) and now[1] == saved[1])
"""An object or a Python module of the user's that other threads may be writing to. A change is only noticed."""
BINARY_FILE = Kind(lambda file: None if file.closed else file.tell())
"""One that is open for writing. Leaving out some writes could corrupt it, so they too are only noticed."""
GENERATOR = Kind(_read_generator, _same_generator_state, _write_generator)
POSITION = Kind(operator.attrgetter("_position"), write=Rewindable._seek)
GRADIENTS = Kind(lambda weights: [weight.grad for weight in weights], same_items, _write_gradients)
"""Which tensor each of a list of weights has as its gradient."""
TRAINABLE = Kind(lambda weights: list(map(_REQUIRES_GRAD, weights)), write=_write_trainable)
"""Which of a list of weights require gradients."""
HOOKS = Kind(_read_hooks, write=_write_hooks)
"""The hooks on the weights that a function returns."""

STATE_DICT = Kind(
    read=lambda owner: copy.deepcopy(owner.state_dict()),
    write=lambda owner, saved: owner.load_state_dict(copy.deepcopy(saved)),
)


@functools.lru_cache(maxsize=4096)
def slots_of(cls: type) -> dict[str, Any]:
    """Return the descriptors of the `__slots__` of a class and its bases, by name."""
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if inspect.ismemberdescriptor(member)}
