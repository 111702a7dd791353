"""Knowing what steps change: buffers, metric states, counters, containers, and objects of any library."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_amp_guard._plan.modules import named_modules
from lightning_amp_guard._rollback.iterators import Recorded, Rewindable, is_iterator, is_plain_iterator
from lightning_amp_guard._rollback.kinds import (
    ARRAY,
    CLASS,
    DICT,
    FUNCTION,
    GENERATOR,
    OBJECT,
    SEQUENCE,
    TENSOR,
    WRAPPING,
    Keyed,
    Kind,
    kind_of,
)
from lightning_amp_guard._rollback.packs import Pack, is_packable, packs_of
from lightning_amp_guard._rollback.reach import Care, Place, Way, walk
from lightning_amp_guard._utils.frameworks import BOOKKEEPING
from lightning_amp_guard._utils.tensors import is_dense, is_plain

LARGE_BYTES = 1 << 16
"""Larger tensors, and parameters, are taken for constants until a step is seen to write to them."""
_MOST_BYSTANDERS = 20_000
HOOK_TABLES = [key for key, value in vars(nn.Module()).items() if isinstance(value, dict) and "hook" in key]
_USUAL = (TENSOR, DICT, SEQUENCE, ARRAY, GENERATOR, OBJECT)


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
        if self.attribute and (not isinstance(value, Tensor) or value.requires_grad or is_large(value)):
            return None
        return value


class Surroundings:
    """What a front end knows of the state outside the model."""

    stateful: Sequence[Any] = ()
    """Objects that are rolled back through `state_dict` and `load_state_dict`."""

    def logs(self) -> Iterable[dict[Any, Any]]:
        """The framework's own dicts, whose entries a step rebinds and never edits in place."""
        return ()

    def roots(self) -> Mapping[str, Any]:
        """More objects that steps can reach, such as the step functions, by a label that stays the same."""
        return {}

    def distant_roots(self) -> Mapping[str, Any]:
        """More such objects, which few steps change."""
        return {}

    def bystanders(self) -> Mapping[str, Any]:
        """Objects that may be large and that steps seldom write to, such as the data. Only replays look at them."""
        return {}

    def managed(self) -> Iterable[Any]:
        """Objects that are not to be walked into, wherever they turn up."""
        return ()


class ModelState:
    """Knows where steps keep state, so that each copies only that.

    Small things in the user's own modules are always copied. All else is copied once a step has been seen to change it.
    """

    def __init__(self, model: nn.Module, around: Surroundings | None = None, *, watch_attributes: bool = True) -> None:
        self.model = model
        self.around = around or Surroundings()
        self.uses_other_rngs = False
        """Whether a step has been seen to draw from Python's or NumPy's global generator."""
        self.edits_batches = False
        self.holds_iterators = True
        self.written_in_gaps: set[str] = set()
        """The names of large tensors that hooks write to between the calls of a window. They are not copied."""
        self.unwatched: set[str] = set()
        """The names of slots that are allowed to turn non-finite."""
        self.written: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._written_slots: set[str] = set()
        self._learned = Way()
        self._iterators = Way()
        self._watch_attributes = watch_attributes
        self.scan()

    def scan(self) -> None:
        """Look for new modules and attributes. Walks the whole model."""
        self.slots: list[Slot] = []
        """The buffers and parameters that are copied before every step, and checked after it."""
        self.attributes: list[Slot] = []
        self.devices: set[torch.device] = set()
        """Those that hold any of its weights and buffers."""
        self.holders: dict[int, dict[str, Any]] = {}
        self.hook_tables: dict[str, list[Any]] = {}
        """Each module's `HOOK_TABLES`."""
        self._constants: list[tuple[Slot, int | None]] = []
        self._frozen: list[Tensor] = []
        self._restless: set[tuple[int, str]] = set()
        self._roots: dict[str, Any] = {}
        self._usual: list[tuple[Any, Way]] = []
        self._outside: dict[str, Way] = {}
        for path, module in named_modules(self.model):
            if isinstance(module, (nn.modules.lazy.LazyModuleMixin, nn.parallel.DistributedDataParallel)):
                continue
            if not isinstance(module, torch.jit.ScriptModule):
                self._scan_module(path, module)
        self.slots += self.attributes if self._watch_attributes else []
        self._pack(())

    def _pack(self, moved: Collection[tuple[int, str]]) -> None:
        self._restless.update(moved)
        self.loose: list[Slot] = []
        """The slots that are in no pack."""
        places = []
        for slot in self.slots:
            steady = not slot.attribute and (id(slot.holder), slot.key) not in self._restless
            if steady and is_packable(slot.tensor) and not is_large(slot.tensor):
                places.append((slot.holder, slot.key))
            else:
                self.loose.append(slot)
        self._packs = packs_of(places)

    def packed(self, *, only_floating: bool = False) -> list[tuple[Pack, Tensor]]:
        """Copies of all slots but the `loose` ones, which this may add to."""
        packs = [(pack, pack.values()) for pack in self._packs if pack.is_floating or not only_floating]
        if broken := [pack for pack, values in packs if values is None]:
            self._pack({place for pack in broken for place in pack.moved()})
            return self.packed(only_floating=only_floating)
        return packs  # type: ignore[return-value]

    def _scan_module(self, path: str, module: nn.Module) -> None:
        attributes, builtin = vars(module), type(module).__module__.startswith("torch.nn.")
        self._roots[path] = attributes
        self.hook_tables[path] = list(map(attributes.get, HOOK_TABLES))
        # A frozen parameter of the user's, or a frozen embedding, is often a moving average.
        averages = not builtin or isinstance(module, nn.Embedding)
        for holder in (module._buffers, module._parameters):
            for key in holder:
                self._classify(Slot(f"{path}.{key}".lstrip("."), holder, key, builtin), averages)
        if builtin:
            return
        self._roots |= {f"{cls.__qualname__} ": cls for cls in type(module).__mro__ if kind_of(cls) is CLASS}
        self.holders.update({id(attributes): attributes, id(module._buffers): module._buffers})
        own, metric_states = (
            {k: v for k, v in attributes.items() if k not in BOOKKEEPING},
            attributes.get("_defaults", ()),
        )
        if not metric_states:  # Those feed nothing back.
            names = [key for key, value in own.items() if value is None or isinstance(value, Tensor)]
            self.attributes += [Slot(f"{path}.{key}".lstrip("."), attributes, key, attribute=True) for key in names]
        way = Way(onwards=_usual_ways(own))
        for key in metric_states:  # A metric's state is there to be written to, however large it is.
            way.to(key).care = Care.ALL if isinstance(own.get(key), Tensor) else Care.IF_CHEAP
        if way.onwards:
            self._usual.append((attributes, way))
        if any(map(is_iterator, own.values())):
            self._iterators.to(path).care = Care.ALL

    def _classify(self, slot: Slot, averages: bool) -> None:
        tensor = slot.holder[slot.key]
        if tensor is not None:
            self.devices.add(tensor.device)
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

    def uncopied(self) -> list[Tensor]:
        """The frozen weights and large attributes, which a step may begin to write to at any time, as after warm-up."""
        held = (slot.holder.get(slot.key) for slot in self.attributes)
        return self._frozen + [value for value in held if type(value) is Tensor and is_large(value) and is_dense(value)]

    def visit_changing(self, visit: Callable[[Any, Kind, Care], None]) -> None:
        """Call `visit` with each object beyond the slots and their holders that has to be copied before a step."""
        if changed := [slot.name for slot, old in self._constants if version(slot.holder.get(slot.key)) != old]:
            self._written_slots.update(changed)
            self.scan()
        outside = self.around.roots()
        for label, way in self._learned.onwards.items():
            root = self._roots.get(label, outside.get(label))
            if root is None:
                root = self.around.distant_roots().get(label)
            way.follow(self.around.bystanders().get(label) if root is None else root, visit)
        for attributes, way in self._usual:
            way.follow(attributes, visit, DICT)
        for label, root in outside.items():
            if label not in self._outside:
                self._outside[label] = _usual_way_from(root)
            self._outside[label].follow(root, visit)

    def reachable(self, *, bystanders: bool = False, but: Iterable[int] = ()) -> Iterator[tuple[Any, Kind, Place]]:
        """All that a step can reach, `but` the objects with these `id`s. It costs as much as they are many."""
        around = self.around
        seen = {*but, *map(id, [*self.model.modules(), *around.managed(), *around.stateful])}
        holders: list[Place] = []
        yield from walk({**self._roots, **around.roots(), **around.distant_roots()}, seen, holders)
        for place in holders:
            self._iterators.to(*place.steps).care = Care.ALL
        if bystanders:
            roots = {label: root for label, root in around.bystanders().items() if id(root) not in seen}
            yield from walk(roots, seen, [], _MOST_BYSTANDERS)

    def learn(self, changed: Iterable[tuple[Any, Place, Care]]) -> None:
        """Note that a step has changed these objects, so that every later snapshot holds what is in their places."""
        changed, names = list(changed), set()
        for value, place, _ in changed:
            if isinstance(value, Tensor):
                names.add(str(place))
            elif place.key == "_buffers":
                names.update(f"{place}.{key}".lstrip(".") for key in value)
        if not names <= self._written_slots:
            self._written_slots |= names
            self.scan()
        # The buffers of torch's own layers can be thousands, and their slots cover them.
        covered = {id(slot.tensor) for slot in self.slots if slot.builtin and not isinstance(slot.tensor, nn.Parameter)}
        for value, place, care in changed:
            if id(value) not in covered:
                way = self._learned.to(*place.steps)
                way.care = max(way.care, care)
                if isinstance(value, Tensor):
                    self.written[id(value)] = value

    def record_iterators(self, recorded: Recorded, *, late: bool = False) -> None:
        """Have `recorded` take the place of the plain iterators, or if it is `late`, of all that cannot go back."""

        def visit(holder: Any, kind: Kind, _: Care) -> None:
            for key, value in (
                list(kind.children(holder)) if isinstance(kind, Keyed) or type(holder) in (list, deque) else ()
            ):
                plain = self.holds_iterators and is_plain_iterator(value)
                if plain or type(value) is Rewindable or (late and is_iterator(value) and kind_of(value) is None):
                    name = key if isinstance(key, str) else type(value).__name__
                    recorded.swap_in(holder, kind, key, name if late else None)

        for label, way in self._iterators.onwards.items():
            way.follow(self._roots.get(label) or self.around.roots().get(label), visit)


def _usual_ways(entries: Mapping[str, Any], *, deeper: bool = True) -> dict[Any, Way]:
    """The ways to an object's attributes, and to theirs, which may change on a step that is not looked at."""
    ways = {}
    for key, value in entries.items():
        kind = None if isinstance(value, nn.Module) else kind_of(value)
        if kind in _USUAL:
            ways[key] = Way(
                Care.IF_CHEAP, _usual_ways(kind.save(value), deeper=False) if deeper and kind is OBJECT else {}
            )
    return ways


def _usual_way_from(root: Any) -> Way:
    """The way to a list itself, or for a function to the containers and generators that it names."""
    kind = kind_of(root)
    if kind is SEQUENCE:
        return Way(Care.IF_CHEAP)
    if kind is WRAPPING:
        return Way(onwards={key: _usual_way_from(child) for key, child in kind.children(root) if callable(child)})
    if kind is not FUNCTION:
        return Way()
    named = {key: value for key, value in kind.children(root) if kind_of(value) in (DICT, SEQUENCE, GENERATOR)}
    return Way(onwards=_usual_ways(named))


def is_large(tensor: Tensor | None) -> bool:
    return tensor is not None and (not is_plain(tensor) or tensor.numel() * tensor.element_size() > LARGE_BYTES)


def version(tensor: Tensor | None) -> int | None:
    """Counts in-place writes, except those of BatchNorm and through `.data`. Inference tensors have no counter."""
    return None if tensor is None or tensor.is_inference() else tensor._version
