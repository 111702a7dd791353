"""Going back to an earlier state of a model."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._rollback.iterators import Rewindable
from lightning_amp_guard._rollback.kinds import ARRAY, DICT, GENERATOR, POSITION, SEQUENCE, SHARED, TENSOR, Keyed, Kind
from lightning_amp_guard._rollback.reach import Care
from lightning_amp_guard._rollback.rng import RngState
from lightning_amp_guard._rollback.state import LARGE_BYTES, ModelState, Slot, is_large
from lightning_amp_guard._utils.modes import unseen
from lightning_amp_guard._utils.tensors import clone_all, is_dense, is_plain, local
from lightning_amp_guard._utils.tree import tensors_in

LONG = 256


class Copies:
    """Shallow copies of some objects, and full ones of some tensors, by `id`."""

    def __init__(self) -> None:
        self.objects: dict[int, tuple[Any, Kind, Any]] = {}
        self.tensors: dict[int, tuple[Tensor, Tensor, int]] = {}
        """Each with its copy, and the address that its values had."""
        self._pending: dict[int, Tensor] = {}

    def add(self, value: Any, kind: Kind, care: Care = Care.ALL) -> None:
        """The tensors are copied together, by `finish`."""
        cheaply = care is Care.IF_CHEAP
        if kind is TENSOR:
            if value.is_leaf and is_plain(value) and not (cheaply and (value.requires_grad or is_large(value))):
                self._pending[id(value)] = value
        elif cheaply and id(value) in self.objects:
            pass
        elif cheaply and kind in (DICT, SEQUENCE) and len(value) > LONG:
            if type(value) is list:
                self.objects[id(value)] = value, kind, len(value)
        elif not (cheaply and kind is ARRAY and value.nbytes > LARGE_BYTES):
            self.objects[id(value)] = value, kind, kind.save(value)

    def finish(self) -> None:
        if not self._pending:
            return
        pending = [tensor for key, tensor in self._pending.items() if key not in self.tensors]
        clones, self._pending = clone_all(pending), {}
        self.tensors.update({id(tensor): (tensor, clones[id(tensor)], address(tensor)) for tensor in pending})

    @property
    def pending(self) -> Iterable[Tensor]:
        return self._pending.values()

    def covers(self, value: Any, care: Care) -> bool:
        """Whether it can undo a change to `value` that takes this much care."""
        if type(value) is Rewindable:  # Its window puts it back.
            return True
        entry = self.objects.get(id(value))
        if entry is not None and entry[1] is SHARED:
            return False
        by_length = entry is not None and entry[1] is SEQUENCE and isinstance(entry[2], int)
        return id(value) in self.tensors or (entry is not None and not (by_length and care is Care.ALL))

    def restore(self, keep: Collection[int] = ()) -> None:
        """Put everything back, except the objects and tensors whose `id` is in `keep`."""
        for key, (value, kind, saved) in self.objects.items():
            if key not in keep and not kind.same(value, saved):
                kind.restore(value, saved)
        for key, entry in self.tensors.items():
            if key not in keep:
                restore_tensor(*entry)


class Snapshot(Copies):
    """What steps are known to change, at one moment. It is cheap enough for every step."""

    def __init__(self, state: ModelState, device: torch.device) -> None:
        self._pending = {}
        self.state = state
        self._logs = {id(holder): (holder, DICT, DICT.save(holder)) for holder in state.around.logs()}
        self._loose = loose = Copies()
        state.visit_changing(loose.add)
        self._packed = state.packed()
        self._holders = list(state.holders.values())
        self._entries = [holder.copy() for holder in self._holders]
        for tensor in [*(slot.tensor for slot in state.loose), *(state.written.values() if state.written else ())]:
            if tensor is not None and is_plain(tensor):
                loose._pending[id(tensor)] = tensor
        loose.finish()
        self._stateful = [(owner, copy.deepcopy(owner.state_dict())) for owner in state.around.stateful]
        self.rng = RngState(device, *state.devices, others=state.uses_other_rngs)

    # Few snapshots are ever read, so these two are put together only then.
    @functools.cached_property
    def objects(self) -> dict[int, tuple[Any, Kind, Any]]:  # type: ignore[override]
        pairs = zip(self._holders, self._entries, strict=True)
        return self._loose.objects | {id(holder): (holder, DICT, saved) for holder, saved in pairs} | self._logs

    @functools.cached_property
    def tensors(self) -> dict[int, tuple[Tensor, Tensor, int]]:  # type: ignore[override]
        with unseen():
            packed = {id(entry[0]): entry for pack, values in self._packed for entry in pack.split(values)}
        return self._loose.tensors | packed

    def restore(self, keep: Collection[int] = ()) -> None:
        super().restore(keep)
        for owner, saved in self._stateful:
            owner.load_state_dict(copy.deepcopy(saved))
        self.rng.restore()

    def before_write(self, tensor: Tensor) -> None:
        """An op is about to write to `tensor`."""

    def untouched(self) -> set[int]:
        """The `id` of each tensor that is known not to have been written to since."""
        return set()

    def progress(self, iterators: Iterable[Any]) -> Copies:
        """Where its generators, and these recorded iterators, have got to by now."""
        now = Copies()
        for value, kind, _ in self.objects.values():
            if kind is GENERATOR:
                now.add(value, kind)
        for iterator in iterators:
            now.add(iterator, POSITION)
        return now

    def restore_slot(self, slot: Slot) -> None:
        tensor = self._earlier(slot)
        if slot.attribute or id(tensor) in self.tensors:
            slot.holder[slot.key] = tensor
        if id(tensor) in self.tensors:
            restore_tensor(*self.tensors[id(tensor)])

    def holds(self, holder: dict[Any, Any]) -> bool:
        return id(holder) in self.objects

    def restore_entries(self, holder: dict[Any, Any]) -> None:
        """Put back the entries of one dict that it `holds`."""
        DICT.restore(holder, self.objects[id(holder)][2])

    def value_of(self, slot: Slot) -> Tensor | None:
        """What a slot held, if that is known."""
        return self._copy_of(self._earlier(slot), None)

    def _earlier(self, slot: Slot) -> Any:
        return self.objects[id(slot.holder)][2].get(slot.key) if self.holds(slot.holder) else None

    def _copy_of(self, tensor: Any, default: Tensor | None) -> Tensor | None:
        return self.tensors[id(tensor)][1] if id(tensor) in self.tensors else default

    def changes(self, slots: list[Slot]) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """The model's state that may have changed since, each with a name and the value that it had."""
        for slot in slots:
            if slot.tensor is not None:
                yield slot.name, slot.tensor, self.value_of(slot)
        yield from (("the model's state", new, old) for new, old in self.produced(self._logs))

    def produced(
        self, but: Collection[int] = (), written: Iterable[Slot] = ()
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The tensors that were stored since, each with the value that it replaced.

        Of those that are changed in place, it gives the states of metrics and the `written` slots.
        """
        for slot in written:
            if (tensor := slot.tensor) is not None and tensor is self._earlier(slot):
                yield tensor, self._copy_of(tensor, tensor)
        for key, (value, kind, saved) in self.objects.items():
            if key in but:
                continue
            if isinstance(value, list):
                yield from (
                    (tensor, None) for tensor in tensors_in(value[saved if isinstance(saved, int) else len(saved) :])
                )
            # A metric's states are written in place, and may be inference tensors, which count no writes.
            elif isinstance(kind, Keyed) and ((is_metric := "_defaults" in saved) or not kind.same(value, saved)):
                for name, new in kind.children(value):
                    old = saved.get(name)
                    if (
                        isinstance(new, Tensor)
                        and (new is not old or is_metric)
                        and not isinstance(new, torch.nn.Parameter)
                    ):
                        yield new, self._copy_of(old, old) if isinstance(old, Tensor) else None


def address(tensor: Tensor) -> int:
    """It changes when `.data` is assigned."""
    return tensor.data_ptr() if is_dense(tensor) else 0


def restore_tensor(tensor: Tensor, saved: Tensor, was_at: int) -> None:
    values, saved = local(tensor.data), local(saved)
    alike = values.shape == saved.shape
    # On the host it costs no wait to spare a tensor that has not changed, which may be read-only.
    if alike and values.device.type == "cpu" and torch.equal(values, saved.to(values)):
        return
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        # Values that have moved may be another tensor's too, and expanded ones refuse writes.
        if alike and 0 not in values.stride() and (address(tensor) == was_at or values.dtype != saved.dtype):
            values.copy_(saved)
        else:
            tensor.data = saved.to(values, copy=True)
