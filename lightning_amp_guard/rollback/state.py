"""Finding the state that a step can change: buffers, metric states, counters, lists and private generators."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from lightning_amp_guard.base.frameworks import BOOKKEEPING
from lightning_amp_guard.base.functions import captured
from lightning_amp_guard.base.tensors import is_plain
from lightning_amp_guard.plan.modules import named_modules
from lightning_amp_guard.rollback.rng import GENERATORS

LARGE_BYTES = 1 << 16
"""Larger tensors, and parameters, are taken for constants until a step is seen to write to them."""
LONG = 256
"""A longer list is remembered by its length, and a longer dict or set only by a full snapshot."""

_INERT = frozenset({int, float, bool, str, bytes, type(None)})
_STATE = (Tensor, np.ndarray, list, tuple, dict, deque, set, SimpleNamespace, LRScheduler, *GENERATORS)
_DEEPEST = 3
_LARGEST_ARRAY = 1 << 30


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
        value = self.holder.get(self.key)
        if self.attribute and (not isinstance(value, Tensor) or value.requires_grad or _is_large(value)):
            return None
        return value


@dataclass
class Found:
    """The mutable objects of one moment."""

    containers: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)


class ModelState:
    """Knows where a model keeps state, so that a step need not walk all its modules.

    `extra` gives more dicts whose entries are rebound but never edited in place. `steps` are the user's step
    functions, whose globals and closures may hold lists too.
    """

    def __init__(
        self,
        model: nn.Module,
        steps: Iterable[Callable[..., Any]] = (),
        extra: Callable[[], Iterable[dict[Any, Any]]] = tuple,
        *,
        watch_attributes: bool = True,
    ) -> None:
        self.model = model
        self._steps = tuple(steps)
        self._free: list[Any] = []
        self.extra = extra
        self._package = type(model).__module__.partition(".")[0]
        self._written: set[tuple[int, str]] = set()
        self._written_tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._watch_attributes = watch_attributes
        self.uses_other_rngs = False
        """Whether a step has been seen to draw from Python's or NumPy's global generator."""
        self.unwatched: set[str] = set()
        """The names of slots that are allowed to turn non-finite."""
        self.scan()

    def scan(self) -> None:
        """Look for new state. Walks the whole model."""
        self.slots: list[Slot] = []
        """The buffers and parameters that are copied before every step, and checked after it."""
        self._constants: list[tuple[Slot, int | None]] = []
        self._holders: dict[int, dict[str, Any]] = {}
        self._attributes: list[tuple[dict[str, Any], str]] = []
        for path, module in named_modules(self.model):
            if isinstance(module, nn.modules.lazy.LazyModuleMixin) or "ScriptModule" in type(module).__name__:
                continue
            builtin = type(module).__module__.startswith("torch.nn.")
            # A frozen parameter of the user's, or a frozen embedding, is often a moving average.
            averages = not builtin or isinstance(module, nn.Embedding)
            for holder in (module._buffers, module._parameters):
                for key in holder:
                    self._classify(Slot(f"{path}.{key}".lstrip("."), holder, key, builtin), averages)
            if not builtin:
                attributes = vars(module)
                if self._watch_attributes and "_defaults" not in attributes:  # A metric's states feed nothing back.
                    self.slots += [
                        Slot(f"{path}.{key}".lstrip("."), attributes, key, attribute=True)
                        for key, value in attributes.items()
                        if (value is None or isinstance(value, Tensor)) and key not in BOOKKEEPING
                    ]
                self._holders.update({id(attributes): attributes, id(module._buffers): module._buffers})
                self._attributes += [
                    (attributes, key)
                    for key, value in attributes.items()
                    if key not in BOOKKEEPING and self._is_state(value)
                ]
        if self._steps:
            self._free = [container for step in self._steps for container in _free_containers(step)]

    def follow(self, step: Callable[..., Any]) -> None:
        """Make `step` the one function whose globals and closure count as state."""
        self._free = _free_containers(step)

    def _classify(self, slot: Slot, averages: bool) -> None:
        tensor = slot.holder[slot.key]
        is_parameter = isinstance(tensor, nn.Parameter)
        may_change = not _is_large(tensor) and (not is_parameter or (averages and not tensor.requires_grad))
        if may_change or (id(slot.holder), slot.key) in self._written:
            if tensor is not None:
                self.slots.append(slot)
                self._holders[id(slot.holder)] = slot.holder
        elif not is_parameter:
            self._constants.append((slot, version(tensor)))

    def all_slots(self) -> list[Slot]:
        return [
            Slot(f"{path}.{key}".lstrip("."), holder, key)
            for path, module in named_modules(self.model)
            for holder in (module._buffers, module._parameters)
            if isinstance(holder, dict)
            for key in holder
        ]

    def counters(self) -> list[tuple[dict[str, Any], dict[str, int]]]:
        """The integer attributes of the user's modules. A batch that is skipped has still been counted."""
        return [
            (holder, {key: value for key, value in holder.items() if type(value) is int and key != "_update_count"})
            for holder in self._holders.values()
        ]

    def learn(self, slots: Iterable[Slot], tensors: Iterable[Tensor] = ()) -> None:
        """Note that a step writes to these, so that every later snapshot holds them."""
        self._written_tensors.update({id(tensor): tensor for tensor in tensors})
        new = {(id(slot.holder), slot.key) for slot in slots} - self._written
        if new:
            self._written |= new
            self.scan()

    def find(self, full: bool) -> Found:
        """What to copy before a step. With `full`, what is believed constant too."""
        if full:
            self.scan()
        elif self._constants:
            self.learn([slot for slot, old in self._constants if version(slot.holder.get(slot.key)) != old])
        found = Found([*self._holders.values(), *self.extra()])
        slots = self.slots
        if full:
            slots = slots + self.all_slots()
            for module in self.model.modules():
                holders = (vars(module), module._buffers, module._parameters, module._modules)
                found.containers += [h for h in holders if isinstance(h, dict) and id(h) not in self._holders]
        tensors = [slot.tensor for slot in slots]
        for tensor in [*tensors, *self._written_tensors.values()] if self._written_tensors else tensors:
            if tensor is not None and is_plain(tensor) and id(tensor) not in found.seen:
                found.seen.add(id(tensor))
                found.tensors.append(tensor)
        for holder, key in self._attributes:
            value = holder.get(key)
            # A metric's state is there to be written to, however large it is.
            self._visit(value, found, full or (isinstance(value, Tensor) and "_defaults" in holder), 0)
        for container in self._free:
            self._visit(container, found, full, 0)
        return found

    def _visit(self, value: Any, found: Found, full: bool, depth: int) -> None:
        if id(value) in found.seen:
            return
        found.seen.add(id(value))
        if isinstance(value, Tensor):
            wanted = full or not (_is_large(value) or value.requires_grad)
            if wanted and value.is_leaf and is_plain(value):
                found.tensors.append(value)
        elif isinstance(value, GENERATORS):
            found.generators.append(value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= (_LARGEST_ARRAY if full else LARGE_BYTES) and value.flags.writeable:
                with contextlib.suppress(TypeError, ValueError):  # A dtype or strides that torch lacks.
                    found.tensors.append(torch.from_numpy(value))
        elif isinstance(value, (list, deque, set, tuple)):
            if not isinstance(value, tuple) and (full or len(value) <= LONG or isinstance(value, list)):
                found.containers.append(value)
            # Most lists only grow. Tensors in one that a step edits in place are found here, and then learned.
            for child in value if full and depth < _DEEPEST and len(value) <= LONG else ():
                if type(child) not in _INERT:
                    self._visit(child, found, full, depth + 1)
        elif self._is_state(value):
            entries = value if isinstance(value, dict) else vars(value)
            if full or len(entries) <= LONG:
                found.containers.append(entries)
            if depth < _DEEPEST and len(entries) <= LONG:
                for child in entries.values():
                    if type(child) not in _INERT:
                        self._visit(child, found, full, depth + 1)

    def _is_state(self, value: Any) -> bool:
        if isinstance(value, _STATE):
            return True
        cls: type = type(value)
        return _is_users_class(cls, self._package) and hasattr(value, "__dict__")


@functools.lru_cache(maxsize=1024)
def _is_users_class(cls: type, package: str) -> bool:
    """Objects of libraries may own threads, files or sockets, so only the user's own are rolled back."""
    if issubclass(cls, (nn.Module, Dataset, type)):
        return False
    top = cls.__module__.partition(".")[0]
    if top in sys.stdlib_module_names and top != "__main__":
        return False
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return top == package or not ("-packages" in file or top == "lightning_amp_guard")


def _free_containers(step: Callable[..., Any]) -> list[Any]:
    return [value for _, value in captured(step) if isinstance(value, (list, dict, deque, set, *GENERATORS))]


def _is_large(tensor: Tensor | None) -> bool:
    return tensor is not None and (not is_plain(tensor) or tensor.numel() * tensor.element_size() > LARGE_BYTES)


def version(tensor: Tensor | None) -> int | None:
    """Counts in-place writes, except those of BatchNorm and through `.data`. Inference tensors have no counter."""
    return None if tensor is None or tensor.is_inference() else tensor._version
