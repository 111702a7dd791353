"""The check that every step gets: one transfer that tells whether loss, gradients and buffers are finite."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_amp_guard._plan.paths import clean_path
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._rollback.targets import Slot, concatenate
from lightning_amp_guard._utils.formats import unmasked_max
from lightning_amp_guard._utils.tensors import all_finite, as_real, hold, is_measurable, local, read, read_all
from lightning_amp_guard._utils.torch_private import foreach_norm
from lightning_amp_guard._utils.tree import numbers_in

Symptom = Literal["exception", "loss", "buffer", "gradient", "output"]


class Health(NamedTuple):
    """What one transfer told about a step."""

    scale: float
    loss: float | None
    gradients_finite: bool
    poisoned: tuple[Slot, ...]

    @property
    def symptom(self) -> Symptom | None:
        """The worst of what is not finite: the loss, a buffer or a gradient. None if all are finite."""
        if self.loss is not None and not math.isfinite(self.loss):
            return "loss"
        if self.poisoned:
            return "buffer"
        return None if self.gradients_finite else "gradient"


class HealthCheck:
    """Reads the health of a step. A buffer counts only if it was finite before, as some start at infinity."""

    def __init__(self, state: ModelState, device: torch.device) -> None:
        self._state = state
        self._device = device
        self._known: dict[str, str] = {}

    def read(
        self, start: Snapshot | None, losses: Sequence[Tensor], found_inf: Sequence[Tensor], scale: Tensor
    ) -> Health:
        """Return the health of the step that began at `start`. If all is finite, that takes one transfer."""
        # While all buffers are finite, which nearly always holds, they need not be told apart.
        together = not (self._known or self._state.unwatched)
        slots, norms = ([], self._group_norms()) if together else self.buffer_norms()
        values = read([scale, *found_inf, *losses, *norms], self._device)
        first_loss, count = 1 + len(found_inf), len(losses)
        first_norm = first_loss + count
        sizes = values[first_norm:]
        poisoned: list[Slot] = []
        if self._known or not math.isfinite(sum(sizes)):
            if together:
                slots, norms = self.buffer_norms()
                sizes = read(norms, self._device)
            pairs = [(slot, norm) for slot, norm in zip(slots, sizes, strict=True) if not norm < math.inf]
            # Only a change, from finite to inf or from inf to NaN, is worth a second look.
            changed = [slot for slot, norm in pairs if self._known.get(slot.name) != str(norm)]
            poisoned = poisoned_slots(start, changed) if start else []
            names = {slot.name for slot in poisoned}
            self._known = {slot.name: str(norm) for slot, norm in pairs if slot.name not in names}
        loss = sum(values[first_loss:first_norm]) / count if losses else None
        return Health(values[0], loss, not any(values[1:first_loss]), tuple(poisoned))

    def _group_norms(self) -> list[Tensor]:
        """Return numbers on the device that are all finite only if all buffers are, with one for a whole group."""
        inventory = self._state.inventory
        if not inventory.slots:
            return []
        flat = [concatenate(group) for group in inventory.groups() if group[0].dtype.is_floating_point]
        norms = list(foreach_norm(flat, math.inf)) if flat else []
        return [*norms, *self.buffer_norms(inventory.ungrouped)[1]] if inventory.ungrouped else norms

    def buffer_norms(self, among: Sequence[Slot] | None = None) -> tuple[list[Slot], Sequence[Tensor]]:
        """Return the watched buffers, and for each a number on the device that is finite only if the buffer is."""
        slots, tensors = [], []
        for slot in self._state.inventory.slots if among is None else among:
            if slot.name in self._state.unwatched or (tensor := slot.tensor) is None:
                continue
            if is_measurable(tensor := as_real(local(tensor))):
                slots.append(slot)
                tensors.append(tensor)
        if not tensors:
            return [], []
        with torch.no_grad():
            return slots, foreach_norm(tensors, math.inf)


def bad_outputs(output: Any, stored: Iterable[tuple[Tensor, Tensor | None]]) -> dict[int, Tensor]:
    """Return by their position the non-finite tensors among what an evaluation step returned, logged and stored."""
    pairs = [*((tensor, None) for tensor in numbers_in(output)), *stored]
    pairs = [(local(new), old) for new, old in pairs if is_measurable(local(new))]
    tops = read_all([unmasked_max(new) for new, _ in pairs])
    bad = {position: pairs[position] for position, (value,) in enumerate(tops) if not math.isfinite(value)}
    # A running mean stays NaN once it is, which says nothing about this batch.
    return {position: new for position, (new, old) in bad.items() if old is None or all_finite(old)}


def poisoned_slots(start: Snapshot, slots: Iterable[Slot]) -> list[Slot]:
    """Return those of `slots` that have gained a non-finite value since `start`."""
    tests = [(slot, test) for slot in slots if (test := _turned_bad(slot, start.value_of(slot))) is not None]
    return [slot for (slot, _), bad in zip(tests, hold([test for _, test in tests]), strict=True) if bad]


def _turned_bad(slot: Slot, before: Tensor | None) -> Tensor | None:
    """Return as a tensor whether a slot has NaN or inf that it had not `before`, or None if it has no numbers."""
    if slot.tensor is None or not is_measurable(tensor := as_real(local(slot.tensor))):
        return None
    before = None if before is None else as_real(local(before))
    if before is None or before.shape != tensor.shape:
        # A new tensor may well be a mask of -inf, or a minimum that starts at inf.
        return tensor.isnan().any()
    before = before.to(tensor.device)
    # Attributes often keep the latest scores for a plot, masks and all.
    infinite = tensor.isposinf() if slot.attribute else tensor.isinf()
    return ((before.isfinite() & infinite) | (tensor.isnan() & ~before.isnan())).any()


def non_finite_weights(model: nn.Module) -> dict[str, str]:
    """Return "nan" or "inf" for each weight that holds one. Any may hold -inf on purpose, and a frozen one inf."""
    weights = {clean_path(name): as_real(local(weight)) for name, weight in model.named_parameters()}
    tops = {name: weight.detach().amax().float() for name, weight in weights.items() if is_measurable(weight)}
    frozen = {clean_path(name) for name, weight in model.named_parameters() if not weight.requires_grad}
    bad = {name: str(top) for name, (top,) in zip(tops, read_all([*tops.values()]), strict=True) if not top < math.inf}
    return {name: top for name, top in bad.items() if top == "nan" or name not in frozen}
