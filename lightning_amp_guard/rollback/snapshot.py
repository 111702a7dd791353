"""Going back to an earlier state of a model."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard.base.memory import bytes_of, host_budget
from lightning_amp_guard.base.tensors import clone_all, local
from lightning_amp_guard.base.tree import tensors_in
from lightning_amp_guard.plan.regions import is_region
from lightning_amp_guard.rollback.rng import RngState
from lightning_amp_guard.rollback.state import LONG, ModelState, Slot, version

_ABSENT = object()


class Snapshot:
    """The state of a model at one moment.

    A plain snapshot is cheap enough for every step and holds what steps are known to change. A `full` one also holds
    parameters and large constants, in host memory.
    """

    def __init__(self, state: ModelState, device: torch.device, *, full: bool = False) -> None:
        found = state.find(full)
        self._state = state
        self._containers = _copy_containers(found.containers, full)
        self._tensors = _within_budget(found.tensors, state) if full else found.tensors
        if full:
            self._copies = {id(tensor): local(tensor.detach()).to("cpu", copy=True) for tensor in self._tensors}
        else:
            self._copies = clone_all(found.tensors)
        self.rng = RngState(device, found.generators, others=full or state.uses_other_rngs)

    def restore(self, keep: Collection[int] = ()) -> None:
        """Put everything back, except the values of the tensors whose `id` is in `keep`."""
        for container, saved in self._containers:
            _restore_container(container, saved)
        for tensor in self._tensors:
            if id(tensor) not in keep:
                _restore_tensor(tensor, self._copies[id(tensor)])
        self.rng.restore()

    def restore_slot(self, slot: Slot) -> None:
        tensor = self._earlier(slot.holder, slot.key)
        if slot.attribute or id(tensor) in self._copies:
            slot.holder[slot.key] = tensor
        if id(tensor) in self._copies:
            _restore_tensor(tensor, self._copies[id(tensor)])

    def has_copy_of(self, tensor: Tensor) -> bool:
        return id(tensor) in self._copies

    def holds(self, holder: dict[Any, Any]) -> bool:
        return any(container is holder for container, _ in self._containers)

    def restore_entries(self, holder: dict[Any, Any]) -> None:
        """Put back the entries of one dict."""
        for container, saved in self._containers:
            if container is holder:
                _restore_container(container, saved)

    def value_of(self, slot: Slot) -> Tensor | None:
        """What a slot held, if that is known."""
        return self._copies.get(id(self._earlier(slot.holder, slot.key)))

    def _earlier(self, holder: dict[str, Any], key: str) -> Any:
        return next((saved.get(key) for container, saved in self._containers if container is holder), None)

    def learn(self, keep: Collection[int] = ()) -> None:
        """Tell the model's state which of its supposed constants have been written to since this full snapshot."""
        written = {
            id(tensor): tensor
            for tensor in self._tensors
            if id(tensor) not in keep and not _equal(tensor, self._copies[id(tensor)])
        }
        earlier = {id(container): saved for container, saved in self._containers}
        slots = [
            slot
            for slot in self._state.all_slots()
            if id(slot.holder[slot.key]) in written
            or earlier.get(id(slot.holder), slot.holder).get(slot.key) is not slot.holder[slot.key]
        ]
        self._state.uses_other_rngs |= self.rng.others_have_moved()
        self._state.learn(slots, written.values())

    def changes(self, slots: list[Slot]) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """The model's state that may have changed since, each with a name and the value that it had."""
        for slot in slots:
            if slot.tensor is not None:
                yield slot.name, slot.tensor, self.value_of(slot)
        logs = set(map(id, self._state.extra()))
        yield from (("the model's state", new, old) for new, old in self.produced(logs))

    def produced(self, but: Collection[int] = ()) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The tensors that were stored or written to since, each with the value that it replaced."""
        for container, saved in self._containers:
            if id(container) in but:
                continue
            if isinstance(container, list):
                yield from ((tensor, None) for tensor in tensors_in(container[_length(saved) :]))
            elif isinstance(container, dict):
                # A metric's states are written in place, and may be inference tensors, which count no writes.
                is_metric = "_defaults" in container
                for key, value in container.items() if is_metric or not _same(container, saved) else ():
                    old = saved.get(key)
                    if isinstance(value, Tensor) and (value is not old or is_metric):
                        yield value, self._copies.get(id(old), old) if isinstance(old, Tensor) else None


class BetweenCalls:
    """What other code does to a model's state between two steps, kept so that it can be done again after a rollback.

    Create it when the first step ends, and call `end()` when the second begins.
    """

    def __init__(self, state: ModelState) -> None:
        found = state.find(full=False)
        self._before = _copy_containers(found.containers, full=False)
        self._versions = [(tensor, version(tensor)) for tensor in found.tensors]
        self._edits: list[tuple[Any, Any, Any]] = []
        self._writes: list[tuple[Tensor, Tensor]] = []

    def end(self) -> None:
        self._edits = [(now, old, now.copy()) for now, old in self._before if not _same(now, old)]
        self._writes = [(tensor, tensor.detach().clone()) for tensor, old in self._versions if version(tensor) != old]
        self._before, self._versions = [], []

    @contextlib.contextmanager
    def after(self) -> Iterator[None]:
        """Run the first step again in this block, and the gap is repeated at its end.

        A tensor or float that both of them update keeps the step's value: the other may stem from the failed run.
        """
        versions = [version(tensor) for tensor, _ in self._writes]
        entries = [container.copy() for container, _, _ in self._edits]
        yield
        for (tensor, value), before in zip(self._writes, versions, strict=True):
            if version(tensor) == before:
                _restore_tensor(tensor, value)
        for (container, old, new), earlier in zip(self._edits, entries, strict=True):
            if isinstance(container, dict):
                for key in old.keys() | new.keys():
                    shared = isinstance(new.get(key), (Tensor, float)) and container.get(key) is not earlier.get(key)
                    if old.get(key, _ABSENT) is not new.get(key, _ABSENT) and not shared:
                        _assign(container, key, new.get(key, _ABSENT))
            elif isinstance(container, list) and _same(new[: _length(old)], old):
                container.extend(new[_length(old) :])
            else:
                _restore_container(container, new)


def _within_budget(tensors: list[Tensor], state: ModelState) -> list[Tensor]:
    """If the host has no room for a copy of everything, frozen weights are trusted to stay as they are."""
    budget = host_budget()
    if bytes_of(tensors) > budget / 2:
        watched = {id(slot.tensor) for slot in state.slots}
        tensors = [t for t in tensors if t.requires_grad or not isinstance(t, nn.Parameter) or id(t) in watched]
    if bytes_of(tensors) > budget:
        raise MemoryError("the host has no room for a copy of the model")
    return tensors


def _copy_containers(containers: list[Any], full: bool) -> list[tuple[Any, Any]]:
    return [(c, c.copy() if full or type(c) is not list or len(c) <= LONG else len(c)) for c in containers]


def _length(saved: Any) -> int:
    return saved if isinstance(saved, int) else len(saved)


def _same(container: Any, saved: Any) -> bool:
    if len(container) != _length(saved):
        return False
    if isinstance(container, dict):
        return all(map(operator.is_, container.values(), saved.values())) and container.keys() == saved.keys()
    return isinstance(saved, int) or all(map(operator.is_, container, saved))


def _restore_container(container: Any, saved: Any) -> None:
    if _same(container, saved):
        return
    if isinstance(container, dict):
        for key in [*saved, *(container.keys() - saved.keys())]:
            _assign(container, key, saved.get(key, _ABSENT))
    elif isinstance(saved, int):
        del container[saved:]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _assign(container: dict[Any, Any], key: Any, value: Any) -> None:
    current = container.get(key, _ABSENT)
    if current is value or is_region(current) or is_region(value):  # The plan is no part of the state.
        return
    if value is _ABSENT:
        del container[key]
    else:
        container[key] = value


def _equal(tensor: Tensor, saved: Tensor) -> bool:
    values, saved = local(tensor.detach()), local(saved)
    return values.shape == saved.shape and torch.equal(values, saved.to(values))


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    # Writing only what differs spares expanded tensors, which refuse writes.
    if _equal(tensor, saved):
        return
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        values, saved = local(tensor.data), local(saved)
        if values.shape == saved.shape and 0 not in values.stride():
            values.copy_(saved)
        else:
            tensor.data = saved.to(values, copy=True)
