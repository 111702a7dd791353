"""The gradients that a window begins with, and that a replay or a redo has to find again."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._rollback.graphs import leaves
from lightning_amp_guard._rollback.targets import is_large
from lightning_amp_guard._utils.tensors import ByStorage, clone_all, is_dense, local, weights_of


class PendingGradients:
    """The gradients that an optimizer has gathered before a window, and will apply in it or later.

    Most steps drop those that they find, so only those that a step is seen to add to are copied.
    """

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
        """Copy the gradients that share memory with `tensor`, now and at the start of each later window."""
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


class OtherGradients:
    """The gradients of the leaves that a loss reaches and no optimizer of the step has, such as a perturbation's.

    A leaf is taken to have begun a window with none, unless it was known by then and its gradient is small.
    """

    def __init__(self, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self.are_known = False
        self._optimizers = optimizers
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._at_start: dict[Tensor, Tensor] = {}
        self._real: dict[Tensor, Tensor] | None = None
        """During a replay, the gradients that the real run has left."""

    def find(self, loss: Tensor) -> None:
        """Note the leaves of `loss`. Call it before the backward pass, in a replay and now and then in a real step."""
        for leaf in self._others(leaves(loss)):
            if self._real is not None and id(leaf) not in self._leaves and leaf.grad is not None:
                self._real[leaf], leaf.grad = leaf.grad, None
            self._leaves[id(leaf)], self.are_known = leaf, True

    def save(self) -> None:
        """Call when a window opens, if any `are_known`."""
        self.are_known = bool(self._leaves)
        small = {leaf: gradient for leaf, gradient in self._gradients().items() if not is_large(gradient)}
        copies = clone_all(list(small.values()))
        self._at_start = {leaf: copies[id(gradient)] for leaf, gradient in small.items()}

    def restore(self) -> None:
        """Give each leaf the gradient that it began the window with."""
        self._assign({leaf: gradient.to(leaf.dtype, copy=True) for leaf, gradient in self._at_start.items()})

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """A context that begins as `restore` does, and after which the leaves have their real gradients again."""
        self._real = real = self._gradients()
        try:
            self.restore()
            yield
        finally:
            self._real = None
            self._assign(real)

    def _gradients(self) -> dict[Tensor, Tensor]:
        return {leaf: leaf.grad for leaf in self._leaves.values() if leaf.grad is not None}

    def _assign(self, gradients: dict[Tensor, Tensor]) -> None:
        for leaf in self._others(self._leaves.values()):  # An optimizer may have taken one since it was found.
            gradient = gradients.get(leaf)
            leaf.grad = gradient if gradient is not None and gradient.shape == leaf.shape else None

    def _others(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        own = set(map(id, weights_of(*self._optimizers())))
        return [tensor for tensor in tensors if id(tensor) not in own]
