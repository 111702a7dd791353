"""Keeping the arguments of a call, so that it can be made again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._rollback.kinds import ARRAY, DICT, INERT, OBJECT, SEQUENCE, TENSOR, TUPLE, kind_of
from lightning_amp_guard._rollback.snapshot import Copies
from lightning_amp_guard._rollback.state import version
from lightning_amp_guard._utils.host import to_host
from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.tree import copy_tree, tensors_in

_DEEPEST = 6
_LONGEST = 4096
_KINDS = (DICT, SEQUENCE, TUPLE, OBJECT, ARRAY)


class Batch:
    """The caller's own objects, and what it takes to put back what a step does to them.

    Tensors are copied only if steps are known to write to them: `edited`.
    """

    def __init__(self, arguments: tuple[Any, ...], *, edited: bool) -> None:
        self.arguments = arguments
        self.tensors: list[Tensor] = []
        self._copies = Copies()
        self._devices: dict[int, torch.device] | None = None
        for value in self.arguments:
            self._add(value, 0)
        self._versions = list(map(version, self.tensors))
        for tensor in self.tensors if edited else ():
            self._copies.add(tensor, TENSOR)
        self._copies.finish()

    def _add(self, value: Any, depth: int) -> None:
        kind = None if type(value) in INERT or isinstance(value, nn.Module) else kind_of(value)
        if kind is TENSOR:
            self.tensors.append(value)
        elif kind in _KINDS and depth < _DEEPEST and id(value) not in self._copies.objects:
            self._copies.add(value, kind)
            for index, (_, child) in enumerate(kind.children(value)):
                if index == _LONGEST:
                    break
                self._add(child, depth + 1)

    def before_write(self, target: Tensor) -> bool:
        """An op is about to write to `target`. Returns whether that is in the batch."""
        storage = target.untyped_storage()
        hit = [tensor for tensor in self.tensors if is_dense(tensor) and tensor.untyped_storage() is storage]
        for tensor in hit:
            self._copies.add(tensor, TENSOR)
        self._copies.finish()
        return bool(hit)

    @property
    def is_spoiled(self) -> bool:
        """Whether a tensor has been written to that there is no copy of."""
        pairs = zip(self.tensors, self._versions, strict=True)
        return any(version(tensor) != old and id(tensor) not in self._copies.tensors for tensor, old in pairs)

    def originals(self) -> list[Tensor]:
        """The values that the tensors had before the call."""
        return [self._copies.tensors[id(t)][1] if id(t) in self._copies.tensors else t for t in self.tensors]

    def park(self) -> None:
        """Swap the caller's objects for copies, off the device, since the loop is about to let go of them.

        Raises MemoryError if the host has no room for them. The batch is then of no more use.
        """
        used = Copies()
        for value, kind, _ in self._copies.objects.values():
            used.add(value, kind)
        self._copies.restore(keep=self._copies.tensors)
        try:
            found = {id(tensor): tensor for tensor in tensors_in(self.arguments, objects=True)}.values()
            saved = {key: values for key, (_, values, _) in self._copies.tensors.items()}
            moved = {id(t): t if t.requires_grad else _parked(saved.get(id(t), t)) for t in found}
            spoiled, self.arguments = self.is_spoiled, copy_tree(self.arguments, moved)
        finally:
            used.restore()
        self._devices = {id(moved[id(tensor)]): tensor.device for tensor in found}
        self.tensors, arrays = (
            list(moved.values()),
            [entry for entry in self._copies.objects.values() if entry[1] is ARRAY],
        )
        self._versions = [-1 if spoiled else version(tensor) for tensor in self.tensors]
        self._copies = Copies()
        self._copies.objects = {id(entry[0]): entry for entry in arrays}

    def fresh(self) -> tuple[Any, ...]:
        """The arguments as they were before the call."""
        self._copies.restore()
        if self._devices is None:
            return self.arguments
        devices = self._devices
        return copy_tree(
            self.arguments,
            {id(t): t if t.requires_grad else t.to(devices[id(t)], non_blocking=True, copy=True) for t in self.tensors},
        )


def _parked(tensor: Tensor) -> Tensor:
    copy = tensor.clone() if tensor.is_cpu else to_host(tensor, background=True)
    if copy is None:
        raise MemoryError("the host has too little free memory to keep the batches behind an update")
    return copy
