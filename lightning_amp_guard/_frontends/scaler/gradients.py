"""Noticing gradients that a redo of the recorded micro-batches would not give."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from torch import Tensor

from lightning_amp_guard._utils.tensors import GradientVersion, gradient_versions


class GradientWatch:
    """Follows the gradients of `weights` by identity and version, and so never waits for the device."""

    def __init__(self) -> None:
        self.weights: Sequence[Tensor] = []
        self.waiting: set[GradientVersion] = set()
        """The gradients that an earlier window has left to another optimizer, which a redo would lose."""
        self._found: set[GradientVersion] = set()
        self._left: set[GradientVersion] = set()

    def are_cleared(self) -> bool:
        return all(weight.grad is None for weight in self.weights)

    def have_changed(self) -> bool:
        """Return whether any has been written to or replaced since `after_backward`."""
        return gradient_versions(self.weights) != self._left

    def before_first_backward(self) -> None:
        self._found = gradient_versions(self.weights)
        self.waiting &= self._found

    def after_backward(self) -> None:
        self._left = gradient_versions(self.weights)

    def take(self, taken: Collection[int]) -> None:
        """Note that an optimizer takes the gradients of the weights with these ids."""
        self.waiting = {gradient for gradient in self.waiting if gradient[0] not in taken}

    def leave(self, others: Iterable[Tensor]) -> None:
        """Note that a window is over, and that what it has given these weights is for another optimizer."""
        self.waiting |= gradient_versions(others) - self._found
