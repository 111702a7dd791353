"""Autograd graphs that were made before a step, and that its backward pass would free."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor


def reached(loss: Tensor, nodes: Collection[Any]) -> Any:
    """One of these autograd nodes that `loss` depends on, or None."""
    pending, seen = [loss.grad_fn] if nodes else [], set()
    while pending:
        node = pending.pop()
        if node in nodes:
            return node
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return None
