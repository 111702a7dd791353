"""What has changed since a snapshot, which of it has turned non-finite, and taking single changes back."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_amp_guard._rollback.census import Census
from lightning_amp_guard._rollback.kinds import ABSENT, ARRAY, SEQUENCE, TENSOR, Keyed, Kind
from lightning_amp_guard._rollback.reach import Place
from lightning_amp_guard._rollback.snapshot import Snapshot, address, restore_tensor
from lightning_amp_guard._utils.masks import unmasked_max
from lightning_amp_guard._utils.tensors import as_real, is_measurable, local, read_all
from lightning_amp_guard._utils.tree import numbers_in


class Change(NamedTuple):
    """An entry that was assigned, a sequence that was edited, or a tensor or array that was written in place."""

    holder: Any
    kind: Kind
    key: Any
    old: Any
    new: Any
    path: str = ""

    @property
    def in_place(self) -> bool:
        return self.holder is self.new

    @property
    def is_assignment(self) -> bool:
        return isinstance(self.kind, Keyed)

    @property
    def added(self) -> Any:
        """The values that the change has brought in."""
        if self.kind is not SEQUENCE:
            return self.new
        old = set(map(id, self.old))
        return [item for item in self.new if id(item) not in old]

    @property
    def current(self) -> Any:
        """What the entry of an assignment holds now."""
        return self.kind.save(self.holder).get(self.key, ABSENT)

    def undo(self) -> None:
        """Take the change back, and keep what has happened to the same place since, if that is finite."""
        if self.kind is TENSOR:
            restore_tensor(self.holder, self.old, address(self.holder))
        elif self.kind is ARRAY:
            self.holder[...] = self.old
        elif isinstance(self.kind, Keyed):
            if self.current is self.new or non_finite([self.current])[0]:
                self.kind.assign(self.holder, self.key, self.old)
        elif SEQUENCE.same(self.holder, self.new):
            SEQUENCE.restore(self.holder, self.old)
        else:
            bad = {id(item) for item, flag in zip(self.added, non_finite(self.added), strict=True) if flag}
            SEQUENCE.restore(self.holder, [item for item in self.holder if id(item) not in bad])


def changes_since(start: Snapshot, keep: Collection[int] = ()) -> list[Change]:
    """Return the changes to the user's state. `keep` has the `id` of each weight that an optimizer has updated."""
    changes = list(_changes(start, keep))
    places = {id(value): place for value, _, place in start.state.reachable()} if changes else {}
    named = []
    for change in changes:
        if (place := places.get(id(change.holder))) is not None:
            if change.is_assignment:
                place = Place(place, change.key, None, not isinstance(change.holder, dict) or place.parent is None)
            named.append(change._replace(path=str(place).replace(" .", ".")))
    return named


def poisoned(changes: Sequence[Change]) -> list[Change]:
    """Return those that have brought in NaN or inf. A new array with some -inf is a mask, and does not count."""
    new = non_finite([change.added for change in changes], masks=[change.old is ABSENT for change in changes])
    bad = [change for change, flag in zip(changes, new, strict=True) if flag]
    # A tensor may hold inf on purpose beside the values that are written.
    already = non_finite([change.old if change.in_place else None for change in bad])
    return [change for change, flag in zip(bad, already, strict=True) if not flag]


def non_finite(values: Sequence[Any], masks: Sequence[bool] = ()) -> list[bool]:
    """Return whether each number, array or container holds NaN or inf. Where `masks` says so, arrays may hold -inf."""
    owners, tops = [], []
    for index, value in enumerate(values):
        for tensor in filter(is_measurable, (as_real(local(number.detach())) for number in numbers_in(value))):
            owners.append(index)
            is_mask = tensor.ndim > 0 and masks and masks[index]
            tops.append((unmasked_max(tensor) if is_mask else torch.linalg.vector_norm(tensor, math.inf)).float())
    bad = {index for index, (top,) in zip(owners, read_all(tops), strict=True) if not math.isfinite(top)}
    return [index in bad for index in range(len(values))]


def _changes(start: Snapshot, keep: Collection[int]) -> Iterator[Change]:
    if isinstance(start, Census):
        for value, _, _ in list(start.changed(keep)):
            if isinstance(value, Tensor):
                start.preserve(value)  # It may have been given other values by an assignment to `.data`.
    for tensor, saved, _ in start.tensors.values():
        if not torch.equal(local(tensor), local(saved)):
            yield Change(tensor, TENSOR, None, saved, tensor)
    for value, kind, saved in start.objects.values():
        if kind.same(value, saved):
            continue
        if isinstance(kind, Keyed):
            now = kind.save(value)
            for key in kind.changed_keys(now, saved):
                yield Change(value, kind, key, saved.get(key, ABSENT), now.get(key, ABSENT))
        elif kind is SEQUENCE:
            yield Change(value, kind, None, value[:saved] if isinstance(saved, int) else saved, kind.save(value))
        elif kind is ARRAY:
            yield Change(value, kind, None, np.frombuffer(saved, value.dtype).reshape(value.shape), value)
