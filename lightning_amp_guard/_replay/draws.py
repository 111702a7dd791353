"""Making random draws independent of dtype, so that an fp16 and an fp32 replay can be compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.modes import Mode
from lightning_amp_guard._utils.ops import info_of
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.storages import ByStorage


@contextlib.contextmanager
def common_draws(model: nn.Module) -> Iterator[None]:
    """Draw noise and dropout masks in fp32 whatever the dtype, and switch off the dropout inside attention and RNNs."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                stack.enter_context(patched(module, dropout=0.0))
        with _DrawInFloat32():
            yield


class _DrawInFloat32(Mode):
    """The two dtypes may pick different attention kernels, which draw differently, so attention drops nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._in_attention = False
        self._full_masks = ByStorage[bool]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        info = info_of(op)
        # The unfused kernel is a row of ops, in which dropout follows a softmax that nothing else uses.
        in_attention = self._in_attention
        self._in_attention = info.name == "_safe_softmax" or (in_attention and info.moves_no_values)
        if in_attention and info.name == "bernoulli_":
            return args[0].fill_(args[1])  # It is divided by that next.
        if in_attention and info.name == "native_dropout":
            mask = torch.ones_like(args[0], dtype=torch.bool)
            self._full_masks[mask] = True
            return args[0].clone(), mask
        if info.name == "native_dropout_backward" and self._full_masks.get(args[1]):
            return args[0].clone()
        if "dropout_p" in info.arguments:
            position = info.arguments.index("dropout_p")
            return op(*(0.0 if index == position else value for index, value in enumerate(args)), **kwargs)
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        dtype = kwargs.get("dtype") or (None if first is None else first.dtype)
        if dtype not in HALF or "out" in kwargs or "rnn" in op.__name__ or "rrelu" in op.__name__:
            return op(*args, **kwargs)
        wide = [value.float() if isinstance(value, Tensor) and value.dtype in HALF else value for value in args]
        result = op(*wide, **(kwargs | {"dtype": torch.float32} if "dtype" in kwargs else kwargs))
        if op._schema.is_mutable and first is not None:
            return first.copy_(result)
        if isinstance(result, tuple):
            return tuple(value.to(dtype) if value.is_floating_point() else value for value in result)
        return result.to(dtype) if result.is_floating_point() else result
