"""Replaying a batch a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._ops.mode import Observer
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.torch_private import no_dispatch
from lightning_amp_guard._utils.tree import copy_tree, tensors_in


def rows_in(arguments: tuple[Any, ...]) -> int:
    """Return the size of dimension 0 that all tensors of a batch share, or 1 if they differ and it cannot be cut."""
    lengths = {len(t) if is_dense(t) else 1 for t in tensors_in(arguments, objects=True) if t.ndim}
    return max(lengths.pop(), 1) if len(lengths) == 1 else 1


def cut(arguments: tuple[Any, ...], pieces: int) -> Iterator[tuple[tuple[Any, ...], float]]:
    """Split the batch along dimension 0 into at most `pieces`. Yield each one's arguments and share of the rows."""
    rows, tensors = rows_in(arguments), list(tensors_in(arguments, objects=True))
    pieces = min(pieces, rows)
    if pieces == 1:
        yield arguments, 1.0
        return
    for index in range(pieces):
        start, end = rows * index // pieces, rows * (index + 1) // pieces
        with no_dispatch():
            parts = {id(tensor): tensor[start:end] if tensor.ndim else tensor for tensor in tensors}
        yield copy_tree(arguments, parts), (end - start) / rows


class CheckedIndices(Observer):
    """Raises for an index that is out of range, which a GPU would not survive.

    An index that is right for the whole batch may point past the rows of a piece.
    """

    takes_subclasses = False

    def before(self, op: Op) -> None:
        if op.func.namespace != "aten":
            return
        for index, size in _indices(op.info.name, op.named):
            lowest = -size if op.info.name in _FROM_THE_END else 0
            if ((index < lowest) | (index >= size)).any():
                raise IndexError(f"an index of {op.info.name} is out of range")


_FROM_THE_END = ("index", "index_put", "index_put_", "_index_put_impl_", "index_fill", "index_fill_", "take", "put_")


def _indices(name: str, named: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Yield the index tensors among an op's arguments, each with the size of the dimension that it indexes."""
    values = named.get("self")
    if name == "embedding":
        yield named["indices"], len(named["weight"])
    elif not isinstance(values, Tensor) or not values.ndim:
        return
    elif name.startswith("nll_loss") and "ignore_index" in named:
        yield named["target"].where(named["target"] != named["ignore_index"], 0), values.shape[min(values.ndim - 1, 1)]
    elif isinstance(named.get("index"), Tensor):
        yield named["index"], values.shape[named["dim"]] if "dim" in named else values.numel()
    elif isinstance(named.get("indices"), (list, tuple)) and "index" in name:
        dim = 0
        for index in named["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < values.ndim:
                yield index, values.shape[dim]
            dim += index.ndim if is_mask else 1
