"""Saving a state, telling what has changed since, and going back to it."""

from __future__ import annotations

import functools
import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._rollback.changes import Change, address, restore_tensor
from lightning_amp_guard._rollback.contents import Contents
from lightning_amp_guard._rollback.kinds import ABSENT, DICT, LONG_LIST, SEQUENCE, TENSOR, Kind, changed_keys
from lightning_amp_guard._rollback.targets import Slot, Targets, concatenate
from lightning_amp_guard._utils.tensors import bumped, clone_all, hold, inner_tensors, is_dense, local, versions
from lightning_amp_guard._utils.torch_private import no_dispatch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Copy(NamedTuple):
    tensor: Tensor
    values: Tensor
    address: int
    """Where the tensor had its values when they were copied."""
    was_leaf: bool

    def restore(self) -> None:
        """Give the tensor these values, and take off any graph that a write has given it."""
        restore_tensor(self.tensor, self.values, self.address)
        if self.was_leaf and not self.tensor.is_leaf and self.tensor._base is None:
            self.tensor.detach_()


class Snapshot:
    """The state of some `Targets` at one moment.

    Most snapshots are never read. So making one only fills flat lists, and the indexes are built on first use.
    """

    is_deep = False
    _contents = Contents(())
    _logs: Sequence[dict[Any, Any]] = ()
    _states: Sequence[Any] = ()
    _groups: Sequence[tuple[Tensor, list[torch.Size], list[int]]] = ()
    _alone: Sequence[_Copy] = ()
    _sums: Sequence[Tensor] = ()
    _aliases: Mapping[int, tuple[Tensor, bool]] = {}

    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self._versions = versions(targets.watched)
        if targets.logs:
            self._logs = list(map(dict.copy, targets.logs))
        if targets.objects or targets.opaque:
            self._states = [kind.read(value) for value, kind in (*targets.objects.values(), *targets.opaque)]
        if targets.groups:
            self._groups = list(map(_copy_group, targets.groups))
        if targets.containers:
            self._contents = Contents(targets.containers)
        if targets.tensors:
            tensors = [inner for tensor in targets.tensors.values() for inner in inner_tensors(tensor)]
            clones = clone_all(tensors)
            self._alone = [_Copy(tensor, clones[id(tensor)], address(tensor), tensor.is_leaf) for tensor in tensors]
        if targets.nodes:
            self.is_deep, self._aliases = True, {id(t): (t.data, t.requires_grad) for t in targets.watched}
            self._sums = list(map(_checksum, targets.summed))

    @functools.cached_property
    def _announced(self) -> set[int]:
        """The `id` of each watched tensor for which `before_write` was called."""
        return set()

    @functools.cached_property
    def objects(self) -> dict[int, tuple[Any, Kind, Any]]:
        """Each of the targets' `objects` and `logs`, with its kind and its saved state, by `id`."""
        targets = self.targets
        objects = zip(targets.objects.values(), self._states, strict=False)
        dicts = zip(targets.logs, self._logs, strict=True)
        index = {id(value): (value, kind, saved) for (value, kind), saved in objects}
        return index | {id(holder): (holder, DICT, saved) for holder, saved in dicts}

    def saved(self, value: Any) -> tuple[Kind | None, Any]:
        """Return the kind of an object that is no tensor and the state that it had, or two None if it is not saved."""
        if id(value) in self.objects:
            return self.objects[id(value)][1:]
        state = self._contents.of(value)
        return (None, None) if state is None else (_kind_of_copy(state), state)

    @functools.cached_property
    def copies(self) -> dict[int, _Copy]:
        """Each tensor that has been copied, by `id`."""
        copies = list(self._alone)
        for group, (flat, shapes, addresses) in zip(self.targets.groups, self._groups, strict=True):
            with no_dispatch():
                parts = map(Tensor.view, flat.detach().split(list(map(math.prod, shapes))), shapes)
                copies += map(_Copy, group, parts, addresses, itertools.repeat(flat.is_leaf))
        return {id(copy.tensor): copy for copy in copies}

    @functools.cached_property
    def by_storage(self) -> dict[Any, list[Tensor]]:
        """The watched tensors for which no write has been announced yet."""
        owners: dict[Any, list[Tensor]] = {}
        for tensor in self.targets.watched:
            if is_dense(data := local(self._data_of(tensor))):
                owners.setdefault(data.untyped_storage(), []).append(tensor)
        return owners

    def before_write(self, tensor: Tensor) -> bool:
        """Copy the watched tensors that share memory with one that an op is about to write to.

        Returns whether there were any that had not been written to before.
        """
        owners = self.by_storage.pop(tensor.untyped_storage(), ())
        for owner in owners:
            self._announced.add(id(owner))
            self.copy_now(owner)
        return bool(owners)

    def copy_now(self, tensor: Tensor) -> None:
        """Copy a tensor whose values are still as they were, unless there is a copy of it."""
        if id(tensor) not in self.copies:
            data = self._data_of(tensor).detach()
            self.copies[id(tensor)] = _Copy(tensor, local(data).clone(), address(data), tensor.is_leaf)

    def _data_of(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the memory that `tensor` had, even if its `.data` has been assigned since."""
        return self._aliases[id(tensor)][0] if id(tensor) in self._aliases else tensor

    def bumped(self) -> list[Tensor]:
        """Return the watched tensors whose version counter has moved. This is the part of `diff` that costs least."""
        return bumped(self.targets.watched, self._versions)

    def diff(self, keep: Collection[int] = (), *, by_value: bool = False) -> list[Change]:
        """Return what has changed since: first the objects, then the tensors.

        Args:
            keep: The `id` of each watched tensor that counts only if a write to it was announced.
            by_value: Compare every copied tensor with its copy, which waits for the device. Otherwise only the watched
                tensors are looked at, and one counts if it was written to, whatever the values.
        """
        changes = [change for entry in self._maybe_changed() for change in self._changes_of(*entry)]
        tensors = self._written(keep)
        if by_value:
            for tensor in filter(self._was_reassigned, tensors):
                self.copy_now(tensor)
            tensors = [t for t, old, *_ in self.copies.values() if not torch.equal(local(t), local(old))]
        nodes = self.targets.nodes
        return changes + [Change(t, TENSOR, self.copy_of(t), t, nodes.get(id(t))) for t in tensors]

    def _maybe_changed(self) -> Iterable[tuple[Any, Kind, Any]]:
        """Return the `objects`, and in the same form the containers that may have changed."""
        changed = {id(value): (value, _kind_of_copy(old), old) for value, old in self._contents.maybe_changed()}
        return (changed | self.objects).values()

    def _changes_of(self, value: Any, kind: Kind, saved: Any) -> Iterator[Change]:
        """Yield how one object differs from its `saved` state: key by key if it has keys, and else as a whole."""
        now = kind.read(value)
        if kind.equal(now, saved):
            return
        node = self.targets.nodes.get(id(value))
        if kind is LONG_LIST and now > saved:
            yield Change(value, SEQUENCE, [], value[saved:], node, offset=saved)
        elif kind is LONG_LIST:  # What it has lost is not known.
            yield Change(value, SEQUENCE, list(value), list(value), node)
        elif kind.keyed and (keys := changed_keys(now, saved)):
            yield from (Change(value, kind, saved.get(key, ABSENT), now.get(key, ABSENT), node, key) for key in keys)
        elif not kind.keyed or (isinstance(value, OrderedDict) and _is_reordered(now, saved)):
            yield Change(value, kind, saved, now, node)

    def _written(self, keep: Collection[int]) -> list[Tensor]:
        """Return the watched tensors that were written to or given other memory. A new dtype is no such change."""
        differ = hold([_checksum(tensor) != old for tensor, old in zip(self.targets.summed, self._sums, strict=True)])
        changed = set(map(id, [*self.bumped(), *itertools.compress(self.targets.summed, differ)]))

        def is_written(tensor: Tensor) -> bool:
            if id(tensor) in self._announced:
                return True
            moved = id(tensor) in changed or self._was_reassigned(tensor)
            return moved and id(tensor) not in keep and tensor.dtype == self._data_of(tensor).dtype

        return list(filter(is_written, self.targets.watched))

    def _was_reassigned(self, tensor: Tensor) -> bool:
        """Return whether the tensor's `.data` has been assigned other values of the same dtype."""
        data = self._data_of(tensor)
        return data is not tensor and address(tensor) != address(data) and tensor.dtype == data.dtype

    def restore(self, *, keep: Collection[int] = ()) -> None:
        """Put back everything but the objects whose `id` is in `keep`."""
        if self.is_deep:
            for tensor in self.targets.watched:
                data, requires_grad = self._aliases[id(tensor)]
                if id(tensor) not in keep and self._was_reassigned(tensor):
                    tensor.data = data
                if tensor.is_leaf and tensor.requires_grad != requires_grad:
                    tensor.requires_grad = requires_grad
        for value, kind, saved in self._maybe_changed():
            if id(value) not in keep:
                kind.restore(value, saved)
        for key, copy in self.copies.items():
            if key not in keep:
                copy.restore()
        for (value, kind), saved in zip(self.targets.opaque, self._states[len(self.targets.objects) :], strict=True):
            kind.write(value, saved)

    def restore_dtypes(self) -> None:
        """Give each watched tensor whose `.data` has been cast the memory that it had. A plan casts it too."""
        for tensor in self.targets.watched:
            if tensor.dtype != (data := self._data_of(tensor)).dtype:
                tensor.grad, tensor.data = None, data

    def can_restore(self, tensor: Tensor) -> bool:
        """Return whether there is a copy of a tensor, or it has been given other memory and the old one is kept."""
        return id(tensor) in self.copies or self._was_reassigned(tensor)

    def copy_of(self, tensor: Any, default: Any = None) -> Any:
        """Return the values that a tensor had, or `default` if it has not been copied."""
        return self.copies[id(tensor)].values if id(tensor) in self.copies else default

    def held_by(self, slot: Slot) -> Any:
        """Return the object that a slot held, or None if that is not known."""
        _, entries = self.saved(slot.holder)
        return None if entries is None else entries.get(slot.key)

    def value_of(self, slot: Slot) -> Tensor | None:
        """Return the values that a slot held, or None if those are not known."""
        return self.copy_of(self.held_by(slot))

    def restore_slot(self, slot: Slot) -> None:
        """Give one slot the tensor that it held, with the values that it had."""
        tensor = self.held_by(slot)
        if slot.attribute or id(tensor) in self.copies:
            slot.holder[slot.key] = tensor
        if id(tensor) in self.copies:
            self.copies[id(tensor)].restore()


def _is_reordered(now: dict[Any, Any], saved: dict[Any, Any]) -> bool:
    """Return whether the keys that both have are in another order. Any others are the guard's own."""
    return [key for key in now if key in saved] != [key for key in saved if key in now]


def _kind_of_copy(copy: Any) -> Kind:
    return DICT if type(copy) is dict else SEQUENCE


def _checksum(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor's bits, which wraps around. It takes no copy of the tensor, and does not wait."""
    with no_dispatch():
        bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
        return bits.sum(dtype=bits.dtype)


def _copy_group(group: list[Tensor]) -> tuple[Tensor, list[torch.Size], list[int]]:
    """Return a flat copy of the tensors, their shapes and their addresses."""
    return concatenate(group), list(map(Tensor.size, group)), list(map(Tensor.data_ptr, group))
