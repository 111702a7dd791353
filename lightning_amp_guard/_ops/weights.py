"""Showing ops other values for the weights. The model is never written to: a checkpoint may be saved at any time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._ops.mode import Proceed, Rewrite
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import is_dense, is_measurable, local
from lightning_amp_guard._utils.torch_private import no_dispatch

_PARTS = 4


class ReplaceWeights(Rewrite):
    """Gives each op `replace(view)` for every view of `weights` that it reads, unless `skip(op)` is true."""

    needs_decomposition = True

    def __init__(
        self, weights: Iterable[Tensor], replace: Callable[[Tensor], Tensor], skip: Callable[[Op], bool]
    ) -> None:
        self._storages = {w.untyped_storage() for w in map(local, weights) if is_dense(w) and is_measurable(w)}
        self._replace = replace
        self._skip = skip

    def handle(self, op: Op, proceed: Proceed) -> Any:
        if op.info.moves_no_values or self._skip(op):
            return proceed(op)
        written = set(map(id, op.written))

        def replace(tensor: Tensor) -> Tensor:
            is_read = id(tensor) not in written and is_dense(tensor) and tensor.is_floating_point()
            return self._replace(tensor) if is_read and tensor.untyped_storage() in self._storages else tensor

        with no_dispatch():
            replaced = op.map_arguments(replace)
        return proceed(replaced)


def upcast_on_read(weights: Iterable[Tensor]) -> Rewrite:
    """Return a rewrite that upcasts 16-bit `weights` as they are read, so that only one op's copies exist at a time."""
    return ReplaceWeights(weights, Tensor.float, skip=lambda op: op.has_subclass or bool(op.info.written))


class Alteration(NamedTuple):
    """Multiplies every weight by `factor`, plus noise of size `noise` that is the same each time a weight is read."""

    factor: float = 1.0
    noise: float = 0.0

    def rewrite(self, weights: Iterable[Tensor]) -> Rewrite:
        """Return a rewrite under which ops read these weights so altered."""
        return ReplaceWeights(weights, self._alter, skip=_needs_true_weights)

    def _alter(self, weight: Tensor) -> Tensor:
        """Return an altered copy of a weight. A half matrix is done a few rows at a time."""
        if weight.dtype not in HALF or weight.ndim < 2:
            return self._alter_part(weight)
        # The work takes six times the memory of a half matrix.
        return torch.cat([self._alter_part(rows) for rows in weight.chunk(_PARTS)])

    def _alter_part(self, weight: Tensor) -> Tensor:
        # A function of the value itself gives every view of a weight the same noise, with no generator.
        noise = (weight.float().frexp().mantissa * 12345.678).sin_().mul_(self.noise * 2**0.5)
        return noise.add_(self.factor).mul_(weight).to(weight.dtype)


def _needs_true_weights(op: Op) -> bool:
    """Return whether the op is a custom one, or copies between devices, as a checkpoint does to fetch the weights."""
    if op.info.name in ("copy_", "_to_copy"):
        return len({tensor.device for tensor in op.tensors} | {op.kwargs.get("device") or op.args[0].device}) > 1
    return op.func.namespace not in ("aten", "fsdp")
