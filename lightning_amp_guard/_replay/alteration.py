"""Replaying with other weights, which are never written into the model: a checkpoint may be saved at any moment."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.modes import Mode, is_composite, unseen
from lightning_amp_guard._utils.ops import info_of, tensors_of
from lightning_amp_guard._utils.tensors import is_dense, is_measurable, local

_PARTS = 4


class Alteration(NamedTuple):
    """Multiplies every weight by `factor`, plus noise of size `noise` that is the same each time a weight is read."""

    factor: float = 1.0
    noise: float = 0.0

    def applied(self, model: nn.Module) -> Mode:
        return _Altered(self, model)

    def of(self, weight: Tensor) -> Tensor:
        if weight.dtype not in HALF or weight.ndim < 2:
            return self._altered(weight)
        # The work takes six times the memory of a half matrix.
        return torch.cat([self._altered(rows) for rows in weight.chunk(_PARTS)])

    def _altered(self, weight: Tensor) -> Tensor:
        # A function of the value itself gives every view of a weight the same noise, with no generator.
        noise = (weight.float().frexp().mantissa * 12345.678).sin_().mul_(self.noise * 2**0.5)
        return noise.add_(self.factor).mul_(weight).to(weight.dtype)


class _Altered(Mode):
    def __init__(self, alteration: Alteration, model: nn.Module) -> None:
        super().__init__()
        self._alteration = alteration
        weights = filter(is_dense, map(local, model.parameters()))
        self._storages = {weight.untyped_storage() for weight in weights if is_measurable(weight)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(cls, "to_local") for cls in types):
            return NotImplemented
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if is_composite(op, args):
            return self.decomposed(op, args, kwargs)
        info = info_of(op)
        # That is how a checkpoint fetches weights from a GPU.
        saves = info.name in ("copy_", "_to_copy") and _devices_differ(args, kwargs)
        if info.moves_no_values or saves or op.namespace not in ("aten", "fsdp"):
            return op(*args, **kwargs)
        written = set(map(id, info.written_in(args, kwargs)))

        def alter(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return type(value)(map(alter, value))
            if isinstance(value, Tensor) and id(value) not in written and is_dense(value) and value.is_floating_point():
                return self._alteration.of(value) if value.untyped_storage() in self._storages else value
            return value

        with unseen():
            args = alter(args)
        return op(*args, **kwargs)


def _devices_differ(args: Any, kwargs: Any) -> bool:
    return len({tensor.device for tensor in tensors_of(args, {})} | {kwargs.get("device") or args[0].device}) > 1
