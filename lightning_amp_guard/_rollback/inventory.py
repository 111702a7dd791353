"""Taking stock of a model: its buffers, its frozen weights, and the attributes of the user's own modules."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._rollback.classify import kind_of
from lightning_amp_guard._rollback.discover import Pattern
from lightning_amp_guard._rollback.iterators import is_iterator
from lightning_amp_guard._rollback.kinds import ARRAY, CLASS, DICT, GENERATOR, OBJECT, SEQUENCE, TENSOR
from lightning_amp_guard._rollback.targets import Slot, group_of, is_large
from lightning_amp_guard._utils.frameworks import BOOKKEEPING, is_torch_layer
from lightning_amp_guard._utils.outline import Outline
from lightning_amp_guard._utils.tensors import is_dense, is_plain

_UNSCANNED = (nn.modules.lazy.LazyModuleMixin, nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)


class Inventory:
    """Where a model keeps state at one moment. Making it walks the whole model.

    Args:
        written: The names of slots that steps are known to write to, which are copied however large they are.
        watch_attributes: Whether the `attributes` are among the `slots`.
    """

    def __init__(self, model: nn.Module, written: Collection[str], *, watch_attributes: bool) -> None:
        self.outline = Outline(model)
        self.slots: list[Slot] = []
        """The buffers and parameters that are copied before every step, and checked after it."""
        self.attributes: list[Slot] = []
        """The plain attributes of the user's modules that hold a tensor or None."""
        self.constants: list[Slot] = []
        """The large buffers that no step has been seen to write to."""
        self.frozen: list[Tensor] = []
        """The frozen weights that are not among the `slots`."""
        self.holders: dict[int, dict[str, Any]] = {}
        """The dicts that hold slots or attributes of the user's modules, by `id`."""
        self.owners: list[dict[str, Any]] = []
        self.keys: list[str] = []
        """With `owners`, the attributes of the user's modules that hold data. A library's model has thousands."""
        self.roots: dict[str, Any] = {}
        """The attributes of each module by its path, and the user's classes of modules."""
        self.metric_places: dict[Pattern, bool] = {}
        """The metrics and their states, each with whether to copy it even if it is large."""
        self.iterator_holders: list[Pattern] = []
        self.devices: set[torch.device] = set()
        self._written = written
        for path, module in named_modules(model):
            if not isinstance(module, _UNSCANNED):
                self._add_module(path, module)
        if watch_attributes:
            self.slots += self.attributes
        self.ungrouped = [slot for slot in self.slots if slot.attribute]
        """The slots whose tensors are in none of the `groups`."""
        self._group([slot for slot in self.slots if not slot.attribute])

    def large_tensors(self) -> list[Tensor]:
        """Return what is too large to copy, and a step may begin to write to all the same, as after warm-up."""
        large = list(self.frozen)
        for slot in self.constants:
            if (tensor := slot.holder.get(slot.key)) is not None and is_plain(tensor):
                large.append(tensor)
        for slot in self.attributes:
            if type(value := slot.holder.get(slot.key)) is Tensor and is_large(value) and is_dense(value):
                large.append(value)
        return large

    def groups(self) -> list[list[Tensor]]:
        """Return the tensors of the slots in lists that can be concatenated, with no Python call for each.

        A slot whose tensor was replaced or given other memory is likely to be so again, and becomes `ungrouped`.
        """
        if not self._tensors:
            return []
        same = all(map(operator.is_, map(dict.get, *self._lookup), self._tensors))
        if not same or _layout(self._tensors) != self._layout:
            steady: list[Slot] = []
            for slot, tensor, address, rank in zip(self._grouped, self._tensors, *self._layout, strict=True):
                is_steady = (tensor.data_ptr(), tensor.ndim) == (address, rank) and slot.tensor is tensor
                (steady if is_steady else self.ungrouped).append(slot)
            self._group(steady)
        return self._groups

    def _group(self, slots: list[Slot]) -> None:
        """Sort slots into the `groups` that one kernel can copy. The others become `ungrouped`."""
        groups = defaultdict(list)
        self._grouped = []
        for slot in slots:
            if (group := group_of(slot.tensor)) is None:
                self.ungrouped.append(slot)
            else:
                groups[group].append(slot.tensor)
                self._grouped.append(slot)
        self._groups: list[Any] = list(groups.values())
        self._lookup = [slot.holder for slot in self._grouped], [slot.key for slot in self._grouped]
        self._tensors: list[Any] = [slot.tensor for slot in self._grouped]
        self._layout = _layout(self._tensors)

    def _add_module(self, path: str, module: nn.Module) -> None:
        """Note one module's buffers and parameters, and unless it is torch's own, its attributes and classes."""
        attributes, builtin = vars(module), is_torch_layer(module)
        self.roots[path] = attributes
        # A frozen parameter of the user's, or a frozen embedding, is often a moving average.
        averages = not builtin or isinstance(module, nn.Embedding)
        for holder in (module._buffers, module._parameters):
            for key in holder:
                self._add_slot(Slot(f"{path}.{key}".lstrip("."), holder, key, builtin), averages)
        if builtin:
            return
        # The space keeps the label of a class apart from the path of a module.
        self.roots |= {f"{cls.__qualname__} ": cls for cls in type(module).__mro__ if kind_of(cls) is CLASS}
        self.holders.update({id(attributes): attributes, id(module._buffers): module._buffers})
        own = {key: value for key, value in attributes.items() if key not in BOOKKEEPING}
        if metric_states := attributes.get("_defaults", ()):
            self.metric_places[(path,)] = True  # So that `stored_tensors` finds the metric among a snapshot's objects.
        else:  # A metric's attributes feed nothing back.
            names = [key for key, value in own.items() if value is None or isinstance(value, Tensor)]
            self.attributes += [Slot(f"{path}.{key}".lstrip("."), attributes, key, attribute=True) for key in names]
        keys = [key for key, value in own.items() if is_state(value)]
        self.owners += [attributes] * len(keys)
        self.keys += keys
        for key in metric_states:  # A metric's state is there to be written to, however large it is.
            self.metric_places[path, key] = isinstance(own.get(key), Tensor)
        if any(map(is_iterator, own.values())):
            self.iterator_holders.append((path,))

    def _add_slot(self, slot: Slot, averages: bool) -> None:
        """File a slot as one to copy before each step, or to watch. Frozen parameters may be moving `averages`."""
        tensor = slot.holder[slot.key]
        if tensor is None:
            return
        self.devices.add(tensor.device)
        if vars(tensor):  # Such as the scales of a quantized weight.
            self.holders[id(vars(tensor))] = vars(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        may_change = not is_large(tensor) and (not is_parameter or (averages and not tensor.requires_grad))
        is_copied = may_change or slot.name in self._written
        if is_copied or not is_parameter:
            (self.slots if is_copied else self.constants).append(slot)
            self.holders[id(slot.holder)] = slot.holder
        elif not tensor.requires_grad and is_dense(tensor):
            self.frozen.append(tensor)


def is_state(value: Any) -> bool:
    """Return whether an attribute holds data that a step may change, as opposed to code, a module or a number."""
    return kind_of(value) in (TENSOR, DICT, SEQUENCE, ARRAY, GENERATOR, OBJECT) and not isinstance(value, nn.Module)


def _layout(tensors: list[Tensor]) -> tuple[list[int], list[int]]:
    return list(map(Tensor.data_ptr, tensors)), list(map(Tensor.dim, tensors))
