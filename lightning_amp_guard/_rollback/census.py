"""A snapshot of all that a step can reach, from which the guard learns what steps change."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._rollback.kinds import ARRAY, DICT, SEQUENCE, TENSOR, Keyed
from lightning_amp_guard._rollback.reach import Care, Place
from lightning_amp_guard._rollback.rng import RngState
from lightning_amp_guard._rollback.snapshot import Snapshot, address
from lightning_amp_guard._rollback.state import HOOK_TABLES, ModelState, is_large, version
from lightning_amp_guard._utils.host import host_budget
from lightning_amp_guard._utils.modes import Mode, unseen
from lightning_amp_guard._utils.ops import info_of
from lightning_amp_guard._utils.tensors import is_dense, local

_MOST_ARRAY_BYTES = 1 << 30


class _Mark(NamedTuple):
    """A tensor as it was found, with no copy of its values."""

    tensor: Tensor
    data: Tensor
    version: int | None
    requires_grad: bool


class Census(Snapshot):
    """Holds every Python object, and copies a tensor only when `before_write` says that an op is about to change it."""

    def __init__(self, state: ModelState, device: torch.device, *, bystanders: bool = False) -> None:
        super().__init__(state, device)
        self.rng = RngState(device, *state.devices, others=True)
        self._places: dict[int, Place] = {}
        self._marks: dict[int, _Mark] = {}
        self._unwritten: dict[Any, list[Tensor]] = {}
        self._written: set[int] = set()
        self._hook_tables = state.hook_tables
        self._idle = {id(table): table for tables in state.hook_tables.values() for table in tables if not table}
        """Most objects of a model are empty tables of hooks. They are entered only once they have been filled."""
        room = min(host_budget() / 2, _MOST_ARRAY_BYTES)
        for value, kind, place in state.reachable(bystanders=bystanders, but=self._idle):
            self._places[id(value)] = place
            if kind is TENSOR:
                self._mark(value)
            elif kind is not ARRAY or value.nbytes <= room:
                room -= value.nbytes if kind is ARRAY else 0
                self.add(value, kind)

    def _mark(self, tensor: Tensor) -> None:
        if is_dense(local(tensor)):
            self._marks[id(tensor)] = _Mark(tensor, tensor.data, version(tensor), tensor.requires_grad)
            self._unwritten.setdefault(local(tensor).untyped_storage(), []).append(tensor)

    def _enter_filled_tables(self) -> None:
        if not any(self._idle.values()):
            return
        for path, tables in self._hook_tables.items():
            for key, table in zip(HOOK_TABLES, tables, strict=True):
                if table and id(table) in self._idle:
                    del self._idle[id(table)]
                    self._places[id(table)] = Place(Place(None, path, path), key, key, attribute=True)
                    self.objects[id(table)] = table, DICT, {}

    def covers(self, value: Any, care: Care) -> bool:
        return id(value) in self._idle or super().covers(value, care)

    def holds_any(self, dtypes: Collection[torch.dtype]) -> bool:
        return any(mark.tensor.dtype in dtypes for mark in self._marks.values())

    def before_write(self, tensor: Tensor) -> None:
        for owner in self._unwritten.pop(tensor.untyped_storage(), ()):
            self._written.add(id(owner))
            self.preserve(owner)

    def was_written(self, tensor: Tensor | None) -> bool:
        return id(tensor) in self._written

    def preserve(self, tensor: Tensor) -> None:
        """Copy a tensor that is still as it was."""
        if id(tensor) not in self.tensors:
            data = self._marks[id(tensor)].data if id(tensor) in self._marks else tensor.data
            self.tensors[id(tensor)] = tensor, local(data).clone(), address(data)

    def restore(self, keep: Collection[int] = ()) -> None:
        self._enter_filled_tables()
        for key, (tensor, data, _, requires_grad) in self._marks.items():
            if key not in keep and address(tensor) != address(data) and tensor.dtype == data.dtype:
                tensor.data = data
            if tensor.is_leaf and tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
        super().restore(keep)

    def changed(self, keep: Collection[int] = ()) -> Iterator[tuple[Any, Place, Care]]:
        """The objects that are no longer as they were, each with the care that it takes to undo that.

        The tensors whose `id` is in `keep` count only if an op was seen to write to them.
        """
        self._enter_filled_tables()
        for key, (value, kind, saved) in self.objects.items():
            if key in self._places and not kind.same(value, saved):
                grew = kind is SEQUENCE and type(value) is list and kind.same(value[: len(saved)], saved)
                yield value, self._places[key], Care.IF_CHEAP if grew else Care.ALL
        for key, (tensor, data, counted, _) in self._marks.items():
            moved = key not in keep and (version(tensor) != counted or address(tensor) != address(data))
            if key in self._written or (moved and tensor.dtype == data.dtype):
                yield tensor, self._places[key], Care.ALL

    def learn(self, keep: Collection[int] = (), *, with_gaps: bool = False) -> None:
        """Tell the model's state what has changed since. `with_gaps` says that hooks have run in that time too."""
        self.state.uses_other_rngs |= bool(self.rng.moved_others())
        changed = list(self.changed(keep))
        # To redo a window exactly, such a tensor would have to be copied after each of its calls.
        by_hooks = {id(value) for value, _, _ in changed if with_gaps and isinstance(value, Tensor) and is_large(value)}
        by_hooks -= self.tensors.keys()
        self.state.written_in_gaps.update(str(place) for value, place, _ in changed if id(value) in by_hooks)
        self.state.learn(entry for entry in changed if id(entry[0]) not in by_hooks)

    def untouched(self) -> set[int]:
        return {key for key, mark in self._marks.items() if version(mark.tensor) == mark.version}

    def beyond(self, start: Snapshot, keep: Collection[int]) -> list[str]:
        """The names of what has changed since, and `start` cannot put back."""
        changed = [
            entry for entry in self.changed(keep) if id(entry[0]) not in keep and not start.covers(entry[0], entry[2])
        ]
        drawn = [] if start.rng.holds_others else [f"{name}'s global generator" for name in self.rng.moved_others()]
        return [*(self._name(value, place) for value, place, _ in changed), *drawn]

    def _name(self, value: Any, place: Place) -> str:
        _, kind, saved = self.objects.get(id(value), (None, None, {}))
        if isinstance(kind, Keyed) and (kind.named or place.parent is None):
            keys = kind.changed_keys(kind.save(value), saved)
            return str(Place(place, keys[0], None, True) if keys else place).replace(" .", ".")
        return str(place).replace(" .", ".")


class Journal(Mode):
    """Tells snapshots of each write, just before it happens."""

    def __init__(self, *snapshots: Snapshot) -> None:
        super().__init__()
        self._snapshots = snapshots

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.OpOverload):
            with unseen():
                for tensor in info_of(op).written_in(args, kwargs):
                    for snapshot in self._snapshots:
                        snapshot.before_write(tensor)
        return op(*args, **kwargs)
