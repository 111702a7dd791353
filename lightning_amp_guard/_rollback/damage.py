"""Finding the state that has turned non-finite since a snapshot, wherever it is kept."""

from __future__ import annotations

import dis
import inspect
import itertools
import math
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_amp_guard._rollback.census import Census
from lightning_amp_guard._rollback.kinds import ARRAY, SEQUENCE, Keyed
from lightning_amp_guard._rollback.reach import Place
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._utils.tensors import as_real, is_measurable, local, read
from lightning_amp_guard._utils.tree import numbers_in


class _Change(NamedTuple):
    holder: Any
    """The container, or else the tensor or array that was written in place."""
    key: Any
    new: Any
    old: Any

    @property
    def in_place(self) -> bool:
        return self.holder is self.new


def poisoned_since(
    start: Snapshot, device: torch.device, owner: Any = None, keep: Collection[int] = (), watched: Collection[str] = ()
) -> list[str]:
    """The names of the weights and statistics that were finite at `start`, or absent, and are so no longer.

    `owner` is the object whose hook has run, and `keep` has the `id` of each weight that an optimizer has updated.
    A value that is stored only for the `watched` methods to read is no statistic.
    """
    changes, masks = list(_changes(start, keep)), owner is None  # A step may cache a mask of -inf.
    bad = [change for change, flag in zip(changes, _not_finite(changes, "new", device, masks), strict=True) if flag]
    fresh = [change for change, flag in zip(bad, _not_finite(bad, "old", device, masks), strict=True) if not flag]
    return _statistics(fresh, start, owner, watched)


def statistics_kept(start: Snapshot, owner: Any = None) -> list[str]:
    """The names of the floating point state that has changed since `start`, and that later calls build on."""
    changes = [change for change in _changes(start) if any(map(Tensor.is_floating_point, numbers_in(change.new)))]
    return _statistics([c for c in changes if not (c.in_place and _equal(c.new, c.old))], start, owner)


def _changes(start: Snapshot, keep: Collection[int] = ()) -> Iterator[_Change]:
    if isinstance(start, Census):
        for value, _, _ in list(start.changed(keep)):
            if isinstance(value, Tensor):
                start.preserve(value)  # It may have been given other values by an assignment to `.data`.
    for tensor, saved, _ in start.tensors.values():
        yield _Change(tensor, None, tensor, saved)
    for value, kind, saved in start.objects.values():
        if kind.same(value, saved):
            continue
        if isinstance(kind, Keyed):
            now = kind.save(value)
            yield from (_Change(value, key, now.get(key), saved.get(key)) for key in kind.changed_keys(now, saved))
        elif kind is SEQUENCE:
            old = set(map(id, value[:saved] if isinstance(saved, int) else saved))
            yield _Change(value, None, [item for item in value if id(item) not in old], None)
        elif kind is ARRAY:
            yield _Change(value, None, value, np.frombuffer(saved, value.dtype).reshape(value.shape))


def _not_finite(changes: Sequence[_Change], side: str, device: torch.device, masks: bool) -> list[bool]:
    """For each change, whether its `side` holds NaN or inf. With `masks`, a new array may hold -inf."""
    owners, tops = [], []
    for index, change in enumerate(changes):
        for tensor in filter(is_measurable, (as_real(local(t.detach())) for t in numbers_in(getattr(change, side)))):
            owners.append(index)
            is_mask = masks and tensor.ndim > 0 and change.old is None
            tops.append((tensor.amax() if is_mask else torch.linalg.vector_norm(tensor, math.inf)).float())
    bad = {index for index, top in zip(owners, read(tops, device), strict=True) if not math.isfinite(top)}
    return [index in bad for index in range(len(changes))]


def _equal(new: Any, old: Any) -> bool:
    return isinstance(new, Tensor) and torch.equal(local(new), local(old))


def _statistics(changes: Sequence[_Change], start: Snapshot, owner: Any, watched: Collection[str] = ()) -> list[str]:
    """Leave out mere records, such as a list of norms for a plot: what the code stores and never reads back."""
    if not changes:
        return []
    reached = list(start.state.reachable())
    places = {id(value): place for value, _, place in reached}
    objects = [owner, *start.state.model.modules(), *(value for value, _, _ in reached)]
    codes = _code_of(objects)
    names = []
    for change in changes:
        if (place := places.get(id(change.holder))) is not None:
            if change.key is not None:
                named = not isinstance(change.holder, dict) or place.parent is None
                place = Place(place, change.key, None, named)
            name = _attribute_of(place)
            is_replaced = change.key is not None and change.key == name
            readers = (code for code in codes if not (is_replaced and code.co_name in watched))
            if change.in_place or name is None or any(_reads_back(code, name) for code in readers):
                names.append(str(place).replace(" .", "."))
    return list(dict.fromkeys(names))


def _attribute_of(place: Place) -> Any:
    """The attribute or variable by which code gets to a place. None for the likes of an optimizer's learning rate."""
    while place.parent is not None and not (place.attribute or place.parent.key in ("_buffers", "_parameters")):
        place = place.parent
    return place.parent and place.key


def _code_of(objects: Sequence[Any]) -> set[types.CodeType]:
    """The code of the functions among `objects`, and of the methods of the others."""
    classes = {cls for kind in set(map(type, objects)) for cls in kind.__mro__}
    members = (getattr(member, "fget", member) for cls in classes for member in vars(cls).values())
    functions = filter(inspect.isfunction, itertools.chain(objects, members))
    return set(_with_inner(inspect.unwrap(function).__code__ for function in functions if _has_code(function)))


def _has_code(function: Any) -> bool:
    return hasattr(inspect.unwrap(function), "__code__")


def _with_inner(codes: Iterable[Any]) -> Iterator[types.CodeType]:
    for code in codes:
        if isinstance(code, types.CodeType):
            yield code
            yield from _with_inner(code.co_consts)


def _reads_back(code: types.CodeType, name: Any) -> bool:
    """Whether a function uses what an earlier call left under `name`, other than to append to it."""
    if "getattr" in code.co_names and name in code.co_consts:
        return True
    if name not in code.co_names and name not in code.co_freevars:
        return False
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        if instruction.argval == name and instruction.opname.startswith("STORE"):
            return False
        loads = instruction.opname.startswith("LOAD") and instruction.opname != "LOAD_CONST"
        if instruction.argval == name and loads and following.argval not in ("append", "extend", "clear"):
            return True
    return False
