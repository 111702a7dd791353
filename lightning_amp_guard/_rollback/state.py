"""Choosing what to copy before a step, and learning that from what steps are seen to change."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._rollback import kinds
from lightning_amp_guard._rollback.classify import kind_of
from lightning_amp_guard._rollback.discover import Node, Pattern, discover, follow
from lightning_amp_guard._rollback.generators import global_generators
from lightning_amp_guard._rollback.inventory import Inventory, is_state
from lightning_amp_guard._rollback.kinds import ARRAY, DICT, GENERATOR, OBJECT, SEQUENCE, TENSOR, Kind
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.targets import Targets, is_large
from lightning_amp_guard._utils.functions import is_installed
from lightning_amp_guard._utils.tensors import is_dense, is_plain, weights_of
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
        self._just_replaced: set[str] = set()
        self._replaced_shapes: dict[str, torch.Size] = {}
        """For each large buffer that a step has replaced, the shape of the latest replacement."""
        self._learned: dict[Pattern, bool] = {}
        """The places that steps have been seen to change, each with whether to copy it even if it is large."""
        self.watch_attributes = watch_attributes
        """Whether this process may choose what to watch. Otherwise all ranks watch the same: the buffers."""
        self.scan()

    def scan(self) -> None:
        """Look for new modules and attributes. Walks the whole model."""
        self.inventory = Inventory(self.model, self._written_slots, watch_attributes=self.watch_attributes)
        self.iterator_holders |= dict.fromkeys(self.inventory.iterator_holders)
        self._ambient: dict[torch.device, list[tuple[Any, Kind]]] = {}
        self._outer_labels: set[str] = set()
        self._places = dict(self._learned)
        """Those that are learned, the states of metrics, and the containers that a step function names."""
        for pattern, whole in self.inventory.metric_places.items():
            self._note(pattern, whole=whole)

    def _note(self, pattern: Pattern, *, whole: bool) -> None:
        """Have what is at a place copied before each step: `whole`, or else as far as that is cheap."""
        self._places[pattern] = whole or self._places.get(pattern, False)

    def targets(self) -> Targets:
        """Return what steps are known to change, apart from what is `ambient`. It takes in any new step function."""
        inventory, around = self.inventory, self.around
        outer = around.roots()
        for label in outer:
            if label not in self._outer_labels:
                self._outer_labels.add(label)
                for pattern in _near_function(label, outer[label]):
                    self._note(pattern, whole=False)
        targets = Targets([*inventory.holders.values()], around.logs())
        targets.groups, targets.rediscover = inventory.groups(), self.reachable
        for optimizer in around.optimizers():
            targets.objects[id(optimizer.param_groups)] = optimizer.param_groups, SEQUENCE
        if inventory.keys:
            self._add_attributes(targets)
        if self._places:
            self._add_places(targets, outer)
        for slot in inventory.ungrouped:
            if (tensor := slot.tensor) is not None and is_plain(tensor):
                targets.tensors[id(tensor)] = tensor
        if self.written:
            targets.tensors.update({key: tensor for key, tensor in self.written.items() if is_plain(tensor)})
        return targets

    def _add_attributes(self, targets: Targets) -> None:
        """Add what is cheap among the attributes of the user's modules, and among those objects' own attributes."""
        targets.add_cheap(map(dict.get, self.inventory.owners, self.inventory.keys))
        for value, kind in list(targets.objects.values()):
            if kind is OBJECT:  # Such as a configuration, which all layers may share.
                held = kinds.attributes_of(value).values()
                targets.add_cheap([entry for entry in held if type(entry) not in INERT and is_state(entry)])

    def _add_places(self, targets: Targets, outer: Mapping[str, Any]) -> None:
        """Add the objects that are now in the places that have been noted. `outer` are the front end's roots."""
        roots = self.inventory.roots
        for pattern, whole in self._places.items():
            label = pattern[0]
            if label not in roots and label not in outer:  # The rarer roots cost more to list.
                rarer = {**self._python_modules, **self.around.replay_roots(), **self.around.distant_roots()}
                outer = {label: None, **rarer, **outer}
            values = follow(roots[label] if label in roots else outer[label], pattern[1:])
            if whole:
                for value in values:
                    targets.add(value, kind_of(value))
            else:
                targets.add_cheap(values)

    def ambient(self, device: torch.device) -> list[tuple[Any, Kind]]:
        """Return what any code may change at any time: the global generators, and which weights are trained."""
        if (ambient := self._ambient.get(device)) is None:
            weights = list(dict.fromkeys([*self.inventory.outline.weights, *weights_of(*self.around.optimizers())]))
            generators = global_generators({device, *self.inventory.devices})
            ambient = self._ambient[device] = [*generators, (weights, kinds.TRAINABLE)]
        return ambient

    def snapshot(self, device: torch.device) -> Snapshot:
        """Return a snapshot of what steps are known to change, which is cheap enough for every step."""
        targets = self._all_targets(device)
        targets.watched = self.inventory.large_tensors()
        return Snapshot(targets)

    def deep_snapshot(self, device: torch.device, *, for_replay: bool = False, gradients: bool = False) -> Snapshot:
        """Return a snapshot that also holds every Python object that a step can reach, and watches every tensor.

        A `BeforeWrite` has to announce the writes to those tensors.

        Args:
            for_replay: Start from the `replay_roots` too.
            gradients: Hold the model's gradients too.
        """
        targets, inventory = self._all_targets(device), self.inventory
        nodes = _gradients_of(self.model) if gradients else []
        targets.deepen([*self.reachable(for_replay=for_replay), *nodes, self._hooks])
        self.too_large.update(node.path for node in targets.nodes.values() if node.kind is kinds.UNSAVED)
        large = inventory.large_tensors()
        if for_replay:
            # A slot may have been learned since the window began, and a replay has to show that its write has escaped.
            large += [tensor for slot in inventory.slots if (tensor := slot.tensor) is not None and is_large(tensor)]
            large += [weight for weight in self.model.parameters() if weight.requires_grad]
        dense = filter(is_dense, large)
        targets.summed = [tensor for tensor in dense if not (tensor.is_complex() or _may_be_on_disk(tensor))]
        return Snapshot(targets)

    def _all_targets(self, device: torch.device) -> Targets:
        """Return the `targets`, with what is `ambient` and the objects that the user has passed as `state`."""
        targets = self.targets()
        targets.opaque = self.ambient(device)
        if self.around.stateful:
            targets.opaque = [*targets.opaque, *((owner, kinds.STATE_DICT) for owner in self.around.stateful)]
        return targets

    def reachable(self, *, for_replay: bool = False) -> list[Node]:
        """Return all objects that a step can reach, and note those that hold iterators. Walks them all.

        With `for_replay`, add those that the `replay_roots` and the user's Python modules lead to.
        """
        around = self.around
        skip = set(map(id, [*self.model.modules(), *around.managed(), *around.stateful]))
        roots = {**self.inventory.roots, **around.roots(), **around.distant_roots()}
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
            yield from follow(self.inventory.roots.get(label) or outer.get(label), tuple(keys))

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
        self._copy_slots(names)
        # The buffers of torch's own layers can be thousands, and their slots cover them.
        builtin = (slot.tensor for slot in self.inventory.slots if slot.builtin)
        covered = {id(tensor) for tensor in builtin if not isinstance(tensor, nn.Parameter)}
        for node, whole in changed.items():
            if id(node.value) not in covered:
                self._learned[node.pattern] = whole or self._learned.get(node.pattern, False)
                self._note(node.pattern, whole=whole)
                if node.kind is TENSOR:
                    self.written[id(node.value)] = node.value

    def learn_writes(self, start: Snapshot, tensors: list[Tensor]) -> None:
        """Have later snapshots hold these large or frozen tensors, to which a step has written since `start`."""
        self.written.update({id(tensor): tensor for tensor in tensors if not tensor.requires_grad})
        self._copy_slots({slot.name for slot in self.inventory.constants if id(start.held_by(slot)) in self.written})

    def learn_replacements(self, start: Snapshot) -> None:
        """Have later snapshots hold the large buffers that have been replaced since `start`, and not as a cache is.

        A cache is replaced now and then, as it grows. A queue or an average keeps its shape, or grows in every step.
        """
        replaced = (slot for slot in self.inventory.constants if start.held_by(slot) is not slot.tensor)
        shapes = {slot.name: tensor.shape for slot in replaced if (tensor := slot.tensor) is not None}
        refilled = {name for name, shape in shapes.items() if self._replaced_shapes.get(name) == shape}
        self._copy_slots(refilled | (self._just_replaced & shapes.keys()))
        self._just_replaced = set(shapes)
        self._replaced_shapes |= shapes

    def _copy_slots(self, names: set[str]) -> None:
        """Have these slots copied before each step and checked after it, however large they are."""
        if not names <= self._written_slots:
            self._written_slots |= names
            self.scan()


def _may_be_on_disk(tensor: Tensor) -> bool:
    """Return whether a tensor is huge and in memory that torch has not allocated, as a corpus in a mapped file is."""
    return tensor.is_cpu and tensor.nbytes > _HUGE_BYTES and not tensor.untyped_storage().resizable()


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


def _near_function(label: str, root: Any) -> list[Pattern]:
    """Return the places of the containers and generators that a function names."""

    def enter(node: Node) -> bool:
        return node.kind in (kinds.FUNCTION, kinds.WRAPPER) and (not node.parent or node.parent.kind is kinds.WRAPPER)

    found = [node for node in discover({label: root}, enter=enter) if node.kind in (DICT, SEQUENCE, GENERATOR)]
    return [node.pattern for node in found if node.parent and node.parent.kind is kinds.FUNCTION]
