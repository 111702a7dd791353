"""Keeping attention in the fp32 replay from needing memory in the square of the sequence."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._ops.mode import Rewrite, handlers_of
from lightning_amp_guard._utils.torch_private import ahead_of_modes, mode_stack

_HEADS = -3


class UngroupQueries(Rewrite):
    """Repeats keys and values for each query head, since CUDA's fused fp32 attention does not support `enable_gqa`."""

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        # Torch has chosen the kernel before a mode sees any op.
        stack.enter_context(ahead_of_modes(["scaled_dot_product_attention.default"], _attend))


def for_each_head(query: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Return keys or values with as many heads as `query` has, each repeated for its group."""
    heads = query.size(_HEADS)
    return [t if t.size(_HEADS) == heads else t.repeat_interleave(heads // t.size(_HEADS), _HEADS) for t in tensors]


def _attend(
    _: Any, go_on: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run attention, with keys and values repeated for each query head if it is in fp32 under `UngroupQueries`."""
    asked = any(isinstance(handler, UngroupQueries) for mode in mode_stack() for handler in handlers_of(mode))
    if asked and kwargs.get("enable_gqa") and query.dtype == torch.float32 and not query.is_nested:
        key, value = for_each_head(query, key, value)
        kwargs["enable_gqa"] = False
    return go_on(query, key, value, *args, **kwargs)
