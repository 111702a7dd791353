"""Choosing what to copy before a step: buffers, metric states, counters, containers, and objects of any library."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._rollback import kinds
from lightning_amp_guard._rollback.classify import kind_of
from lightning_amp_guard._rollback.discover import Node, Pattern, discover, follow
from lightning_amp_guard._rollback.generators import global_generators
from lightning_amp_guard._rollback.iterators import is_iterator
from lightning_amp_guard._rollback.kinds import ARRAY, DICT, GENERATOR, OBJECT, SEQUENCE, TENSOR, Kind
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._rollback.outline import Outline
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.targets import Slot, Targets, group_of, is_large
from lightning_amp_guard._utils.frameworks import BOOKKEEPING, is_torch_layer
from lightning_amp_guard._utils.functions import is_installed
from lightning_amp_guard._utils.tensors import is_dense, is_plain, version, weights_of
from lightning_amp_guard._utils.tree import INERT

_MOST_REPLAY_OBJECTS = 20_000
_MOST_MODULE_BYTES = 1 << 24
_OBJECTS_PER_MODULE = len(vars(nn.Module()))
GRADIENTS = "the gradients"
"""The path of every change to the gradients that a deep snapshot holds."""
_HUGE_BYTES = 1 << 28


class ModelState:
    """Knows where steps keep state, so that each copies only that.

    Small things in the user's own modules are always copied. All else is copied once a step has been seen to change it.
    """

    def __init__(self, model: nn.Module, around: OuterState | None = None, *, watch_attributes: bool = True) -> None:
        self.model = model
        self.around = around or OuterState()
        self.edits_batches = False
        """Whether a step has been seen to write to a tensor of its batch."""
        self.holds_iterators = True
        """Whether recorders may take the places of the model's iterators while a real step runs."""
        self.written_by_hooks: set[str] = set()
        """The names of large tensors that hooks write to between the calls of a window. They are not copied."""
        self.unwatched: set[str] = set()
        """The names of slots that are allowed to turn non-finite."""
        self.written: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """The tensors that steps have been seen to write to, by `id`."""
        self.iterator_holders: dict[Pattern, None] = {}
        """The places of the containers that have been seen to hold an iterator."""
        self.too_large: set[str] = set()
        """The names of the arrays that no snapshot saves, and of roots with more objects than a walk takes in."""
        self.repeated: set[str] = set()
        """The calls whose effects have happened again, and for good, when the user's code was run again."""
        self._hooks = Node(model.parameters, kinds.HOOKS, "the hooks on the weights")
        self._python_modules: dict[str, Any] = {}
        self._written_slots: set[str] = set()
        self._constants: list[tuple[Slot, int | None]] = []
        """The large buffers that no step has been seen to write to, each with its version at the last scan."""
        self._learned: dict[Pattern, bool] = {}
        """The places that steps have been seen to change, each with whether to copy it even if it is large."""
        self.watch_attributes = watch_attributes
        """Whether this process may choose what to watch. Otherwise all ranks watch the same: the buffers."""
        self.scan()

    def scan(self) -> None:
        """Look for new modules and attributes. Walks the whole model."""
        self._written_slots.update(self._written_constants())
        self.outline = Outline(self.model)
        self.slots: list[Slot] = []
        """The buffers and parameters that are copied before every step, and checked after it."""
        self.attributes: list[Slot] = []
        self.holders: dict[int, dict[str, Any]] = {}
        """The dicts that hold slots or attributes of the user's modules, by `id`."""
        self._ambient: dict[torch.device, list[tuple[Any, Kind]]] = {}
        self._devices: set[torch.device] = set()
        self._constants = []
        self._frozen: list[Tensor] = []
        self._roots: dict[str, Any] = {}
        self._outer_labels: set[str] = set()
        self._places = dict(self._learned)
        """Those that are learned, the states of metrics, and the containers that a step function names."""
        self._owners: list[dict[str, Any]] = []
        self._keys: list[str] = []
        """With `_owners`, the attributes of the user's modules that hold data. A library's model has thousands."""
        unscanned = (nn.modules.lazy.LazyModuleMixin, nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)
        for path, module in named_modules(self.model):
            if not isinstance(module, unscanned):
                self._scan_module(path, module)
        if self.watch_attributes:
            self.slots += self.attributes
        self.ungrouped = [slot for slot in self.slots if slot.attribute]
        """The slots whose tensors are in none of the `groups`."""
        self._group([slot for slot in self.slots if not slot.attribute])

    def _written_constants(self) -> list[str]:
        """Return the names of the large buffers that have been written to since the last scan."""
        return [slot.name for slot, old in self._constants if version(slot.tensor) != old]

    def _scan_module(self, path: str, module: nn.Module) -> None:
        """Note one module's buffers and parameters, and unless it is torch's own, its attributes and classes."""
        attributes, builtin = vars(module), is_torch_layer(module)
        self._roots[path] = attributes
        # A frozen parameter of the user's, or a frozen embedding, is often a moving average.
        averages = not builtin or isinstance(module, nn.Embedding)
        for holder in (module._buffers, module._parameters):
            for key in holder:
                self._classify(Slot(f"{path}.{key}".lstrip("."), holder, key, builtin), averages)
        if builtin:
            return
        # The space keeps the label of a class apart from the path of a module.
        self._roots |= {f"{cls.__qualname__} ": cls for cls in type(module).__mro__ if kind_of(cls) is kinds.CLASS}
        self.holders.update({id(attributes): attributes, id(module._buffers): module._buffers})
        own = {key: value for key, value in attributes.items() if key not in BOOKKEEPING}
        if metric_states := attributes.get("_defaults", ()):
            self._note((path,), whole=True)  # So that `stored_tensors` finds the metric among a snapshot's objects.
        else:  # A metric's attributes feed nothing back.
            names = [key for key, value in own.items() if value is None or isinstance(value, Tensor)]
            self.attributes += [Slot(f"{path}.{key}".lstrip("."), attributes, key, attribute=True) for key in names]
        keys = [key for key, value in own.items() if _is_state(value)]
        self._owners += [attributes] * len(keys)
        self._keys += keys
        for key in metric_states:  # A metric's state is there to be written to, however large it is.
            self._note((path, key), whole=isinstance(own.get(key), Tensor))
        if any(map(is_iterator, own.values())):
            self.iterator_holders[(path,)] = None

    def _classify(self, slot: Slot, averages: bool) -> None:
        """File a slot as one to copy before each step, or to watch. Frozen parameters may be moving `averages`."""
        tensor = slot.holder[slot.key]
        if tensor is not None:
            self._devices.add(tensor.device)
            if vars(tensor):  # Such as the scales of a quantized weight.
                self.holders[id(vars(tensor))] = vars(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        may_change = not is_large(tensor) and (not is_parameter or (averages and not tensor.requires_grad))
        if may_change or slot.name in self._written_slots:
            if tensor is not None:
                self.slots.append(slot)
                self.holders[id(slot.holder)] = slot.holder
        elif not is_parameter:
            self._constants.append((slot, version(tensor)))
        elif not tensor.requires_grad and is_dense(tensor):
            self._frozen.append(tensor)

    def _note(self, pattern: Pattern, *, whole: bool) -> None:
        """Have what is at a place copied before each step: `whole`, or else as far as that is cheap."""
        self._places[pattern] = whole or self._places.get(pattern, False)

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

    def targets(self) -> Targets:
        """Return what steps are known to change, apart from what is `ambient`.

        It first takes in any large buffer that has been written to, and any step function that is new.
        """
        if self._constants and self._written_constants():
            self.scan()
        outer = self.around.roots()
        for label in outer.keys() - self._outer_labels:
            self._outer_labels.add(label)
            for pattern in _near_function(label, outer[label]):
                self._note(pattern, whole=False)
        targets = Targets(
            [*self.holders.values()], [*self.around.logs()], groups=self.groups(), rediscover=self.reachable
        )
        for optimizer in self.around.optimizers():
            targets.objects[id(optimizer.param_groups)] = optimizer.param_groups, SEQUENCE
        targets.add_cheap(map(dict.get, self._owners, self._keys))
        for value, kind in list(targets.objects.values()):
            if kind is OBJECT:  # Such as a configuration, which all layers may share.
                held = kinds.attributes_of(value).values()
                targets.add_cheap([entry for entry in held if type(entry) not in INERT and _is_state(entry)])
        for pattern, whole in self._places.items():
            label = pattern[0]
            if label not in self._roots and label not in outer:  # The rarer roots cost more to list.
                rarer = {**self._python_modules, **self.around.replay_roots(), **self.around.distant_roots()}
                outer = {label: None, **rarer, **outer}
            values = follow(self._roots[label] if label in self._roots else outer[label], pattern[1:])
            if whole:
                for value in values:
                    targets.add(value, kind_of(value))
            else:
                targets.add_cheap(values)
        for slot in self.ungrouped:
            if (tensor := slot.tensor) is not None and is_plain(tensor):
                targets.tensors[id(tensor)] = tensor
        if self.written:
            targets.tensors.update({key: tensor for key, tensor in self.written.items() if is_plain(tensor)})
        return targets

    def ambient(self, device: torch.device) -> list[tuple[Any, Kind]]:
        """Return what any code may change at any time: the global generators, and which weights are trained."""
        if device not in self._ambient:
            weights = list(dict.fromkeys([*self.outline.weights, *weights_of(*self.around.optimizers())]))
            self._ambient[device] = [*global_generators({device, *self._devices}), (weights, kinds.TRAINABLE)]
        return self._ambient[device]

    def snapshot(
        self, device: torch.device, *, deep: bool = False, for_replay: bool = False, gradients: bool = False
    ) -> Snapshot:
        """Return a snapshot of what steps are known to change, which is cheap enough for every step.

        Args:
            deep: Also hold every Python object that a step can reach, and watch every tensor. A `BeforeWrite` has to
                announce the writes to those.
            for_replay: Have a deep snapshot start from the `replay_roots` too.
            gradients: Have a deep snapshot hold the model's gradients too.
        """
        targets = self.targets()
        targets.opaque = [*self.ambient(device), *zip(self.around.stateful, itertools.repeat(kinds.STATE_DICT))]
        # A step may begin to write to these at any time, as after warm-up.
        large = list(self._frozen)
        for slot in self.attributes:
            if type(value := slot.holder.get(slot.key)) is Tensor and is_large(value) and is_dense(value):
                large.append(value)
        if not deep:
            targets.watched = large
            return Snapshot(targets)
        nodes = _gradients_of(self.model) if gradients else []
        targets.deepen([*self.reachable(for_replay=for_replay), *nodes, self._hooks])
        self.too_large.update(node.path for node in targets.nodes.values() if node.kind is kinds.UNSAVED)
        # A slot may have been learned since the window began, and a replay has to show that its write has escaped.
        slots = [slot for slot, _ in self._constants] + [s for s in self.slots if for_replay and is_large(s.tensor)]
        large += [slot.tensor for slot in slots if slot.tensor is not None]
        large += [weight for weight in self.model.parameters() if for_replay and weight.requires_grad]
        large = [tensor for tensor in large if is_dense(tensor)]
        targets.summed = [tensor for tensor in large if not (tensor.is_complex() or _may_be_on_disk(tensor))]
        return Snapshot(targets)

    def reachable(self, *, for_replay: bool = False) -> list[Node]:
        """Return all objects that a step can reach, and note those that hold iterators. Walks them all.

        With `for_replay`, add those that the `replay_roots` and the user's Python modules lead to.
        """
        around = self.around
        skip = set(map(id, [*self.model.modules(), *around.managed(), *around.stateful]))
        roots = {**self._roots, **around.roots(), **around.distant_roots()}
        limit = kinds.MOST_OBJECTS + _OBJECTS_PER_MODULE * len(roots)
        walk = functools.partial(discover, skip=skip, on_limit=lambda node: self.too_large.add(node.pattern[0].strip()))
        nodes = walk(roots, enter=lambda node: node.kind is not kinds.MODULE, limit=limit)
        for node in nodes:
            if node.parent is not None and node.kind in (kinds.ITERATOR, kinds.POSITION):
                self.iterator_holders[node.parent.pattern] = None
        if for_replay:
            skip.update(id(node.value) for node in nodes)
            roots = {label: root for label, root in around.replay_roots().items() if id(root) not in skip}
            nodes += walk(roots, limit=_MOST_REPLAY_OBJECTS)
            skip.update(id(node.value) for node in nodes)
            # The spaces keep their labels apart from those of classes, and from the paths of the model's modules.
            modules = sys.modules.copy()
            self._python_modules = {f"{name}  ": modules[name] for name in itertools.filterfalse(is_installed, modules)}
            for node in filter(_is_data, walk(self._python_modules, enter=_is_data, limit=_MOST_REPLAY_OBJECTS)):
                if node.kind is ARRAY and node.value.nbytes >= _MOST_MODULE_BYTES:  # Most likely it is the data set.
                    node.kind = kinds.UNSAVED
                nodes.append(node)
        return nodes

    def holders_of_iterators(self) -> Iterator[Any]:
        """Yield the containers that are now in the places where iterators have been seen."""
        outer = self.around.roots()
        for label, *keys in self.iterator_holders:
            yield from follow(self._roots.get(label) or outer.get(label), tuple(keys))

    def learn(self, deep: Snapshot, keep: Collection[int] = (), *, with_hooks: bool = False) -> None:
        """Have later snapshots hold the places that have changed since the `deep` one.

        `with_hooks` says that hooks have run in that time too.
        """
        changed: dict[Node, bool] = {}
        for change in deep.diff(keep):
            unannounced = change.kind is TENSOR and change.old is None and id(change.holder) not in self.written
            if with_hooks and unannounced and is_large(change.holder):
                # To redo a window exactly, such a tensor would have to be copied after each of its calls.
                self.written_by_hooks.add(change.path)
            elif change.node is not None and change.node is not self._hooks:
                changed[change.node] = not (change.is_append and type(change.holder) is list)
        names = {node.path for node in changed if node.kind is TENSOR}
        names |= {node.path_to(key) for node in changed if node.key == "_buffers" for key in node.value}
        if not names <= self._written_slots:
            self._written_slots |= names
            self.scan()
        # The buffers of torch's own layers can be thousands, and their slots cover them.
        covered = {id(slot.tensor) for slot in self.slots if slot.builtin and not isinstance(slot.tensor, nn.Parameter)}
        for node, whole in changed.items():
            if id(node.value) not in covered:
                self._learned[node.pattern] = whole or self._learned.get(node.pattern, False)
                self._note(node.pattern, whole=whole)
                if node.kind is TENSOR:
                    self.written[id(node.value)] = node.value


def _may_be_on_disk(tensor: Tensor) -> bool:
    """Return whether a tensor is huge and in memory that torch has not allocated, as a corpus in a mapped file is."""
    return tensor.is_cpu and tensor.nbytes > _HUGE_BYTES and not tensor.untyped_storage().resizable()


def _layout(tensors: list[Tensor]) -> tuple[list[int], list[int]]:
    return list(map(Tensor.data_ptr, tensors)), list(map(Tensor.dim, tensors))


def _is_data(node: Node) -> bool:
    """Return whether an object in a Python module may hold state."""
    if node.kind is kinds.FUNCTION:  # Its globals are the module's, and every method that calls `super` has a closure.
        has_container = any(kind_of(value) in (DICT, SEQUENCE) for value in node.value.__defaults__ or ())
        return bool(has_container or vars(node.value) or set(node.value.__code__.co_freevars) - {"__class__"})
    return True


def _gradients_of(model: nn.Module) -> list[Node]:
    """Return nodes for the gradients of a model, and one for which weight has which."""
    weights = list(model.parameters())
    nodes = [Node(weight.grad, TENSOR, GRADIENTS) for weight in weights if weight.grad is not None]
    return [Node(weights, kinds.GRADIENTS, GRADIENTS), *nodes]


def _is_state(value: Any) -> bool:
    """Return whether an attribute holds data that a step may change, as opposed to code, a module or a number."""
    return kind_of(value) in (TENSOR, DICT, SEQUENCE, ARRAY, GENERATOR, OBJECT) and not isinstance(value, nn.Module)


def _near_function(label: str, root: Any) -> list[Pattern]:
    """Return the places of the containers and generators that a function names."""

    def enter(node: Node) -> bool:
        return node.kind in (kinds.FUNCTION, kinds.WRAPPER) and (not node.parent or node.parent.kind is kinds.WRAPPER)

    found = [node for node in discover({label: root}, enter=enter) if node.kind in (DICT, SEQUENCE, GENERATOR)]
    return [node.pattern for node in found if node.parent and node.parent.kind is kinds.FUNCTION]
