"""Looking into the autograd graph of a loss."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn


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
    pending, seen = deque([loss.grad_fn]), set()
    while pending:
        node = pending.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]
