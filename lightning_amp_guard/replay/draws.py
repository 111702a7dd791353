"""Making random draws independent of dtype, so that an fp16 and an fp32 replay can be compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_amp_guard.base.formats import HALF
from lightning_amp_guard.base.patches import patched


@contextlib.contextmanager
def common_draws(model: nn.Module) -> Iterator[None]:
    """Draw noise and dropout masks in fp32 whatever the dtype, and switch off the dropout inside fused kernels."""
    attention: Any = F.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    with contextlib.ExitStack() as stack:
        # Done above the dispatcher, because the two dtypes may pick different attention kernels.
        stack.enter_context(patched(F, scaled_dot_product_attention=without_dropout))
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                stack.enter_context(patched(module, dropout=0.0))
        with _DrawInFloat32():
            yield


class _DrawInFloat32(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        names = [argument.name for argument in op._schema.arguments]
        if "dropout_p" in names:
            position = names.index("dropout_p")
            args = [0.0 if index == position else value for index, value in enumerate(args)]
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
