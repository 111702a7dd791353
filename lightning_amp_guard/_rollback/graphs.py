"""Looking into the autograd graph of a loss."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from lightning_amp_guard._rollback.batches import Batch
from lightning_amp_guard._rollback.state import ModelState


def reached(loss: Tensor, nodes: Collection[Any]) -> Any:
    """One of these autograd nodes that `loss` depends on, or None."""
    return next((node for node in _nodes(loss) if node in nodes), None) if nodes else None


def nearest_weight(loss: Tensor) -> Any:
    """The node that accumulates the gradient of a weight near the loss, or None."""
    return next((node for node in _nodes(loss) if type(getattr(node, "variable", None)) is nn.Parameter), None)


def leaves(loss: Tensor) -> list[Tensor]:
    """The tensors to which a backward pass of `loss` gives gradients."""
    return [node.variable for node in _nodes(loss) if hasattr(node, "variable")]


def _nodes(loss: Tensor) -> Iterator[Any]:
    """Yield each node of the graph of `loss` once, the nearest first."""
    pending, seen = deque([loss.grad_fn]), set()
    while pending:
        node = pending.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


class EarlierGraphs:
    """Tells whether a loss depends on a graph from before its window, which a backward pass must then not free."""

    def __init__(self, state: ModelState) -> None:
        self.nodes: dict[Any, str] = {}
        """The last nodes of those graphs, each with the name of the attribute that holds it."""
        self._state = state
        self._unused: set[str] = set()

    def in_modules(self) -> Iterator[tuple[Any, str]]:
        """Yield the autograd nodes of the tensors in the modules' attributes, with their names."""
        for slot in self._state.inventory.attributes:
            if isinstance(value := slot.holder.get(slot.key), Tensor) and value.grad_fn is not None:
                yield value.grad_fn, slot.name

    def find(self, batch: Batch, *, in_modules: bool) -> None:
        """Add the graphs that `batch` holds to `nodes`, and those `in_modules`."""
        for tensor in batch.tensors:
            if tensor.grad_fn is not None:
                self.nodes[tensor.grad_fn] = ""
        if in_modules and self._state.inventory.attributes:
            self.nodes |= {node: name for node, name in self.in_modules() if name not in self._unused}

    def reach(self, loss: Tensor) -> bool:
        """Return whether `loss` depends on any of the `nodes`. If not, their attributes are left out until `rescan`."""
        if reached(loss, self.nodes):
            return True
        self._unused.update(self.nodes.values())  # Such as the last loss, which would cost this walk on every step.
        return False

    def rescan(self) -> None:
        self._unused.clear()
