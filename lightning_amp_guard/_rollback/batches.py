"""Keeping the arguments of a call, so that it can be made again."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_amp_guard._rollback.discover import Node, discover
from lightning_amp_guard._rollback.kinds import ARRAY, DICT, OBJECT, SEQUENCE, TENSOR, TUPLE, Kind
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.targets import Targets
from lightning_amp_guard._utils.memory import to_host
from lightning_amp_guard._utils.tensors import bumped, versions
from lightning_amp_guard._utils.tree import INERT, copy_tree, tensors_in

_DEEPEST = 6
_FEW = 64


class Batch:
    """The caller's own objects, and a `snapshot` of them.

    Tensors are copied only if steps are known to write to them, `edited`, or if a write is announced.
    """

    _devices: dict[int, torch.device] | None = None
    """Once it is offloaded, where each tensor came from."""
    _was_spoiled = False

    def __init__(self, arguments: tuple[Any, ...], *, edited: bool) -> None:
        self.arguments = arguments
        self.tensors, containers = _parts_of(arguments)
        self._versions = versions(self.tensors)
        if containers or edited:
            targets = Targets(objects=containers, watched=self.tensors)
            if edited:
                for tensor in self.tensors:
                    targets.add(tensor, TENSOR)
            self.snapshot = Snapshot(targets)

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        """With nothing to save ahead of the call, it is made only when it is needed."""
        return Snapshot(Targets(watched=self.tensors))

    def written(self) -> list[Tensor]:
        """Return the tensors that have been written to."""
        return bumped(self.tensors, self._versions)

    def is_spoiled(self) -> bool:
        """Return whether a tensor has been written to that there is no copy of."""
        written = self.written()
        return self._was_spoiled or (bool(written) and not self.snapshot.copies.keys() >= set(map(id, written)))

    def originals(self) -> list[Tensor]:
        """Return the values that the tensors had before the call, and as tensors those of the arrays of floats."""
        arrays = [
            torch.from_numpy(np.frombuffer(saved, array.dtype).astype(np.float64))
            for array, kind, saved in self.snapshot.objects.values()
            if kind is ARRAY and array.dtype.kind == "f"
        ]
        return [self.snapshot.copy_of(tensor, tensor) for tensor in self.tensors] + arrays

    def offload(self) -> None:
        """Swap the caller's objects for copies on the host, since the loop is about to let go of them.

        Raises MemoryError if the host has no room for them. The batch is then of no more use.
        """
        start, self._was_spoiled = self.snapshot, self.is_spoiled()
        after_call = Snapshot(Targets(objects=start.targets.objects))
        start.restore(keep=start.copies)
        try:
            found = {id(tensor): tensor for tensor in tensors_in(self.arguments, objects=True)}
            moved = {key: t if t.requires_grad else _on_host(start.copy_of(t, t)) for key, t in found.items()}
            self.arguments, self.tensors = copy_tree(self.arguments, moved), list(moved.values())
            arrays = {key: (value, kind) for key, (value, kind) in start.targets.objects.items() if kind is ARRAY}
            self.snapshot = Snapshot(Targets(objects=arrays, watched=self.tensors))
            self._versions = versions(self.tensors)
        finally:
            after_call.restore()
        self._devices = {id(moved[key]): tensor.device for key, tensor in found.items()}

    def fresh(self) -> tuple[Any, ...]:
        """Return the arguments as they were before the call."""
        self.snapshot.restore()
        if (devices := self._devices) is None:
            return self.arguments
        return copy_tree(
            self.arguments,
            {id(t): t if t.requires_grad else t.to(devices[id(t)], non_blocking=True, copy=True) for t in self.tensors},
        )


def _parts_of(arguments: tuple[Any, ...]) -> tuple[list[Tensor], dict[int, tuple[Any, Kind]]]:
    """Return the tensors among the arguments, and by `id` the containers that can change, with their kinds.

    The usual batch, a few tensors in Python's own containers, needs none of what `discover` knows.
    """
    tensors, containers, values = {}, {}, list(arguments)
    for value in values:  # The list grows meanwhile.
        cls = type(value)
        if cls is Tensor:
            tensors[id(value)] = value
        elif cls in (tuple, list, dict) and len(values) + len(value) <= _FEW:
            values += value.values() if cls is dict else value
            if cls is not tuple:
                containers[id(value)] = value, DICT if cls is dict else SEQUENCE
        elif cls not in INERT:
            nodes = discover(dict(enumerate(arguments)), enter=_is_container, limit=math.inf)
            tensors = {id(node.value): node.value for node in nodes if node.kind is TENSOR}
            containers = {id(n.value): (n.value, n.kind) for n in nodes if _is_container(n) and n.kind is not TUPLE}
            break
    return list(tensors.values()), containers


def _is_container(node: Node) -> bool:
    if node.kind is OBJECT:
        return not isinstance(node.value, nn.Module) and node.depth < _DEEPEST
    return node.kind in (DICT, SEQUENCE, TUPLE, ARRAY)


def _on_host(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor on the host, or raise `MemoryError` if that has no room."""
    copy = tensor.clone() if tensor.is_cpu else to_host(tensor, background=True)
    if copy is None:
        raise MemoryError("the host has too little free memory to keep the batches behind an update")
    return copy
