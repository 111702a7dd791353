"""Gradients that an optimizer has gathered before a window, and will apply in it or later."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from lightning_amp_guard._utils.tensors import ByStorage, is_dense, local


class PendingGradients:
    """Most steps drop the gradients that they find, so only those that a step is seen to add to are copied."""

    def __init__(self) -> None:
        self._added_to: set[int] = set()
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._untouched: list[tuple[Tensor, weakref.ref[Tensor], int]] = []
        self._owners = ByStorage[list[Tensor]]()
        self._scale = 1.0

    def save(self, weights: Sequence[Tensor], scale: float, *, learning: bool) -> None:
        """Call when a window opens. If it is `learning`, call `before_write` for each write in it."""
        found = [(weight, weight.grad) for weight in weights if weight.grad is not None]
        self._scale = scale
        self._saved = [
            (weight, gradient.detach().clone()) for weight, gradient in found if id(weight) in self._added_to
        ]
        self._untouched = [(w, weakref.ref(g), g._version) for w, g in found if id(w) not in self._added_to]
        self._owners.clear()
        for weight, gradient in found if learning else ():
            if id(weight) not in self._added_to and is_dense(local(gradient)):
                self._owners.setdefault(local(gradient), []).append(weight)

    def before_write(self, tensor: Tensor) -> None:
        for weight in self._owners.pop(tensor) or ():
            if weight.grad is not None:
                self._added_to.add(id(weight))
                self._saved.append((weight, weight.grad.detach().clone()))

    def restore(self, model: nn.Module, scale: float) -> None:
        """Leave the model with the gradients that the window found, at the loss scale `scale`."""
        kept = [
            (weight, gradient)
            for weight, old, count in self._untouched
            if (gradient := old()) is not None and gradient is weight.grad and gradient._version == count
        ]
        model.zero_grad()
        for weight, gradient in [*self._saved, *kept]:
            weight.grad = gradient * (scale / self._scale)
        self._saved += kept
