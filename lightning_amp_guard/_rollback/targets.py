"""What a snapshot is to save, as flat lists."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._rollback.classify import kind_of
from lightning_amp_guard._rollback.discover import Node
from lightning_amp_guard._rollback.kinds import (
    ARRAY,
    DICT,
    FILE,
    ITERATOR,
    LONG_LIST,
    SEQUENCE,
    TENSOR,
    TUPLE,
    UNSAVED,
    WRAPPER,
    WRITER,
    Kind,
)
from lightning_amp_guard._utils.memory import host_budget
from lightning_amp_guard._utils.tensors import is_dense, is_plain, local

LARGE_BYTES = 1 << 16
"""Larger tensors and arrays are taken for constants until a step is seen to write to them."""
_LONG = 256
_PLAIN = {dict, list, set}
_MOST_ARRAY_BYTES = 1 << 30


class Slot(NamedTuple):
    """A place in a module that holds a tensor. The tensor in it may be swapped for another."""

    name: str
    holder: dict[str, Any]
    key: str
    builtin: bool = False
    """It belongs to one of torch's own layers."""
    attribute: bool = False
    """It is a plain attribute, which may hold anything. Only a small tensor outside the autograd graph counts."""

    @property
    def tensor(self) -> Tensor | None:
        """The tensor that it holds now, or None if it holds none that counts."""
        value = self.holder.get(self.key)
        if self.attribute and (not isinstance(value, Tensor) or value.requires_grad or is_large(value)):
            return None
        return value


@dataclass(slots=True)
class Targets:
    """The objects of one snapshot.

    Attributes:
        containers: Dicts, lists and sets that seldom change, such as the modules' tables of buffers. They may be many.
        logs: The framework's own dicts, which are no state of the model.
        objects: Other objects with their kinds, by `id`.
        opaque: Objects whose state is saved and restored but never compared, such as torch's generators.
        groups: Lists of small tensors, of which each is copied by one `concatenate`.
        tensors: Other tensors that are copied at once, by `id`.
        watched: Tensors of which only the version is noted. They are copied if `before_write` is called for them.
        summed: Watched tensors of which a checksum is taken too, since a kernel's writes move no version.
        nodes: For a deep snapshot, where each object was found, by `id`. Such a snapshot also undoes assignments to
            the `.data` and `.requires_grad` of the watched tensors.
        rediscover: Returns the objects that the roots lead to now.
    """

    containers: list[Any] = field(default_factory=list)
    logs: Sequence[dict[Any, Any]] = ()
    objects: dict[int, tuple[Any, Kind]] = field(default_factory=dict)
    opaque: Sequence[tuple[Any, Kind]] = ()
    groups: Sequence[list[Tensor]] = ()
    tensors: dict[int, Tensor] = field(default_factory=dict)
    watched: list[Tensor] = field(default_factory=list)
    summed: Sequence[Tensor] = ()
    nodes: dict[int, Node] = field(default_factory=dict)
    rediscover: Callable[[], Iterable[Node]] = tuple

    @property
    def files(self) -> list[Any]:
        """The text files among the `nodes` that are open for writing."""
        return [node.value for node in self.nodes.values() if node.kind is FILE]

    def add(self, value: Any, kind: Kind | None) -> None:
        """Have an object copied, however large it is."""
        if kind is TENSOR:
            if value.is_leaf and is_plain(value):
                self.tensors[id(value)] = value
        elif kind is not None and kind not in (TUPLE, WRAPPER, WRITER, ITERATOR, FILE, UNSAVED):
            self.objects[id(value)] = value, kind

    def add_cheap(self, values: Iterable[Any]) -> None:
        """Have each object copied if it is small and no weight, or else the length of a list noted."""
        for value in values:
            if type(value) in _PLAIN and len(value) <= _LONG:
                self.containers.append(value)
            elif id(value) not in self.objects:
                self._add_if_cheap(value, kind_of(value))

    def _add_if_cheap(self, value: Any, kind: Kind | None) -> None:
        """As `add_cheap`, for one object that is not among the `containers` or the `objects`."""
        if kind in (DICT, SEQUENCE) and len(value) > _LONG:
            if type(value) is list:
                self.objects[id(value)] = value, LONG_LIST
        elif kind is TENSOR and (value.requires_grad or is_large(value)):
            pass
        elif kind is not ARRAY or value.nbytes <= LARGE_BYTES:
            self.add(value, kind)

    def deepen(self, nodes: Iterable[Node]) -> None:
        """Have all these objects copied, arrays as far as the host has room, and all these tensors watched."""
        for holder in self.containers:  # Changes are listed in this order, the modules' own before those further off.
            self.add(holder, kind_of(holder))
        self.containers = []
        self.nodes = {id(node.value): node for node in nodes}
        has_arrays = any(node.kind is ARRAY for node in self.nodes.values())
        budget = min(host_budget() / 2, _MOST_ARRAY_BYTES) if has_arrays else 0
        for node in self.nodes.values():
            # Most nodes are empty dicts, as each module has a dozen tables of hooks.
            if type(node.value) in (dict, OrderedDict) and not node.value:
                self.containers.append(node.value)
            elif node.kind is TENSOR:
                if is_dense(local(node.value)):
                    self.watched.append(node.value)
            elif node.kind is not ARRAY:
                self.add(node.value, node.kind)
            elif node.value.nbytes <= budget:
                budget -= node.value.nbytes
                self.add(node.value, ARRAY)
            else:
                node.kind = UNSAVED


def is_large(tensor: Tensor | None) -> bool:
    """Return whether a tensor is too large, or too unusual, to be copied before every step."""
    return tensor is not None and (not is_plain(tensor) or tensor.numel() * tensor.element_size() > LARGE_BYTES)


def group_of(tensor: Tensor | None) -> tuple[torch.device, torch.dtype, int] | None:
    """Return what tensors must share to be concatenated with this one, or None if it has to be copied alone."""
    if tensor is None or not is_dense(tensor) or tensor.requires_grad or tensor.is_complex() or is_large(tensor):
        return None
    if not tensor.numel() or (tensor.is_floating_point() and tensor.element_size() == 1):
        return None
    return tensor.device, tensor.dtype, min(tensor.ndim, 2)


def concatenate(group: list[Tensor]) -> Tensor:
    """Return a flat copy of the tensors of one group, made by one kernel."""
    if group[0].ndim == 0:
        return torch.stack(group)
    return torch.cat(group if group[0].ndim == 1 else list(map(Tensor.flatten, group)))
