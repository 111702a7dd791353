"""The gradients that a direct step leaves: true ones, as code that reads them expects, until the guard needs them."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from lightning_amp_guard._guard.auditor import Auditor
from lightning_amp_guard._utils.tensors import multiply_gradients, version, zero_gradients


class _Left(NamedTuple):
    gradient: weakref.ref[Tensor]
    scale: float
    """The factor that it lacks."""
    overflowed: bool


class LeftGradients:
    """Knows which gradients have lost the loss scale. One that the user drops or replaces is forgotten."""

    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self._left: dict[Tensor, _Left] = {}
        self._at_start: dict[Tensor, _Left] = {}

    def add(self, weights: Iterable[Tensor], scale: float, *, overflowed: bool) -> None:
        """Note that the gradients of `weights` have been divided by `scale`."""
        if overflowed or scale != 1:
            self._left |= {w: _Left(weakref.ref(w.grad), scale, overflowed) for w in weights if w.grad is not None}

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._left

    def follow(self, scale: float) -> None:
        """Note that the loss scale has changed, and these gradients have not been brought along."""
        self._left = {weight: left._replace(scale=scale) for weight, left in self._left.items()}

    def rescale(self, weights: Iterable[Tensor]) -> None:
        """Give any such gradients of `weights` the scale back, since they are about to be unscaled."""
        if self._standing():
            self._multiply({weight: self._left.pop(weight) for weight in weights if weight in self._left})

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """A context for a backward pass. Those that it adds to get the scale back. Any that overflowed are zeroed."""
        if not self._standing():
            yield
            return
        with self._auditor.pause():
            zero_gradients(weight for weight, left in self._left.items() if left.overflowed)
        self._left = {weight: left for weight, left in self._left.items() if not left.overflowed}
        self._multiply(self._left)
        before = {weight: version(weight.grad) for weight in self._left}
        try:
            yield
        finally:
            self._left = {w: left for w, left in self._standing().items() if version(w.grad) == before[w]}
            self._multiply(self._left, power=-1)

    def save(self) -> None:
        """Call when a window opens."""
        self._at_start = dict(self._standing())

    def restore(self) -> None:
        """Call when the weights have been given copies of the gradients that the window began with."""
        self._left = {}
        for weight, left in self._at_start.items():
            self.add([weight], left.scale, overflowed=left.overflowed)

    def _standing(self) -> dict[Tensor, _Left]:
        """Forget those that their weights no longer have, and return the others."""
        self._left = {w: left for w, left in self._left.items() if w.grad is not None and w.grad is left.gradient()}
        return self._left

    def _multiply(self, some: dict[Tensor, _Left], power: int = 1) -> None:
        by_scale = defaultdict(list)
        for weight, left in some.items():
            by_scale[left.scale].append(weight)
        with self._auditor.pause():
            for scale, weights in by_scale.items():
                multiply_gradients(weights, scale**power)
