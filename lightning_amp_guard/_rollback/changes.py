"""One change to one object: undoing it, making it again, and telling whether it brought in NaN or inf."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_amp_guard._rollback.discover import Node
from lightning_amp_guard._rollback.kinds import ABSENT, ARRAY, SEQUENCE, TENSOR, Kind, same_items
from lightning_amp_guard._utils.tensors import is_dense, local, non_finite, version

_DATA_PTR = Tensor.data_ptr
"""During an audit or a trace the method is replaced by one that walks the stack, to see if a kernel is calling."""


class Change(NamedTuple):
    """An entry of `holder` that was assigned, or else the whole of it that went from one state to another.

    For a tensor, `old` is its copy or None, and `new` is the tensor itself.
    """

    holder: Any
    kind: Kind
    old: Any
    new: Any
    node: Node | None
    """Where the holder was found. Only a deep snapshot knows."""
    key: Any = ABSENT
    offset: int = 0
    """How many items at the start of a list `old` and `new` leave out."""

    @property
    def path(self) -> str:
        """What the user would call the changed thing, or "" if there is no `node`."""
        if self.node is None:
            return ""
        return self.node.path_to(self.key) if self.is_assignment else self.node.path

    @property
    def in_place(self) -> bool:
        """Whether the values of a tensor or array were written to."""
        return self.kind in (TENSOR, ARRAY)

    @property
    def is_assignment(self) -> bool:
        return self.key is not ABSENT

    @property
    def is_append(self) -> bool:
        """Whether a list has only grown."""
        if self.kind is not SEQUENCE or not isinstance(self.holder, list):
            return False
        return len(self.new) > len(self.old) and same_items(self.new[: len(self.old)], self.old)

    @property
    def added(self) -> Any:
        """The values that the change has brought in."""
        if self.kind is not SEQUENCE:
            return self.holder if self.in_place else self.new
        old = set(map(id, self.old))
        return [item for item in self.new if id(item) not in old]

    @property
    def current(self) -> Any:
        """What the entry of an assignment holds now."""
        return self.kind.read(self.holder).get(self.key, ABSENT)

    def revert(self) -> None:
        """Give the entry or the object its `old` state, whatever has happened to it since."""
        if self.is_assignment and self.current is not self.old:
            self.kind.assign(self.holder, self.key, self.old)
        elif self.kind is TENSOR:
            self.undo()
        elif not self.is_assignment:
            self.kind.restore(self.holder, self.old)

    def undo(self) -> None:
        """Take the change back, and keep what has happened to the same entry or list since, if that is finite."""
        if self.kind is TENSOR:
            if self.old is not None:
                restore_tensor(self.holder, self.old, address(self.holder))
        elif self.is_assignment:
            if self.current is self.new or non_finite([self.current])[0]:
                self.kind.assign(self.holder, self.key, self.old)
        elif self.kind is not SEQUENCE:
            self.kind.restore(self.holder, self.old)
        elif same_items((items := list(self.holder))[self.offset :], self.new):
            SEQUENCE.write(self.holder, items[: self.offset] + self.old)
        else:
            bad = {id(item) for item, flag in zip(self.added, non_finite(self.added), strict=True) if flag}
            SEQUENCE.write(self.holder, [item for item in items if id(item) not in bad])


@contextlib.contextmanager
def repeating(changes: Sequence[Change]) -> Iterator[None]:
    """Make changes again at the end of the block. Those to tensors must hold a copy of the values as `new`.

    A tensor or float that the block updates too keeps the block's value: the other may stem from a failed run.
    """
    versions = [version(change.holder) if change.kind is TENSOR else None for change in changes]
    entries = [change.current if change.is_assignment else None for change in changes]
    yield
    for change, counted, entry in zip(changes, versions, entries, strict=True):
        holder, kind, new = change.holder, change.kind, change.new
        if kind is TENSOR:
            if version(holder) == counted:
                restore_tensor(holder, new, address(holder))
        elif change.is_assignment:
            updated = isinstance(new, (Tensor, float)) and change.current is not entry
            if not updated and change.current is not new:
                kind.assign(holder, change.key, new)
        elif change.is_append:
            holder.extend(new[len(change.old) :])
        elif not kind.keyed:
            kind.write(holder, new)


def poisoned(changes: Sequence[Change]) -> list[Change]:
    """Return those that have brought in NaN or inf. A new array with some -inf is a mask, and does not count."""
    new = non_finite([change.added for change in changes], masks=[change.old is ABSENT for change in changes])
    bad = [change for change, flag in zip(changes, new, strict=True) if flag]
    # A tensor may hold inf on purpose beside the values that are written.
    already = non_finite(list(map(overwritten, bad)))
    return [change for change, flag in zip(bad, already, strict=True) if not flag]


def overwritten(change: Change) -> Any:
    """Return the values that a tensor or array had before it was written to, and None for any other change."""
    if change.kind is ARRAY:
        return np.frombuffer(change.old, change.holder.dtype)
    return change.old if change.in_place else None


def address(tensor: Tensor) -> int:
    """Return where a tensor has its values, which changes when `.data` is assigned."""
    return _DATA_PTR(tensor) if is_dense(tensor) else 0


def restore_tensor(tensor: Tensor, saved: Tensor, was_at: int) -> None:
    """Give a tensor the values `saved`, which it had at the address `was_at`. Its version does not move."""
    values, saved = local(tensor.data), local(saved)
    alike = values.shape == saved.shape
    # On the host it costs no wait to spare a tensor that has not changed, which may be read-only.
    if alike and values.device.type == "cpu" and torch.equal(values, saved.to(values)):
        return
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        # Values that have moved may be another tensor's too, and expanded ones refuse writes.
        if alike and 0 not in values.stride() and (address(tensor) == was_at or values.dtype != saved.dtype):
            values.copy_(saved)
        else:
            tensor.data = saved.to(values, copy=True)


def assign_all(changes: Sequence[Change]) -> None:
    """Make these assignments again."""
    for change in changes:
        change.kind.assign(change.holder, change.key, change.new)
