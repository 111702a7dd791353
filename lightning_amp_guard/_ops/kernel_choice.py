"""Steering the fp32 replay's attention and RNNs, whose kernels torch has chosen before a mode sees any op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._ops.mode import Rewrite, handlers_of
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.torch_private import ahead_of_modes, mode_stack
from lightning_amp_guard._utils.tree import map_tensors

_HEADS = -3
_RNNS = [f"{layer}.{overload}" for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu") for overload in ("input", "data")]


class ChooseFp32Kernels(Rewrite):
    """Makes two calls on fp32 tensors fit for CUDA's fp32 kernels.

    Keys and values are repeated for each query head. Otherwise `enable_gqa` would need memory in the square of the
    sequence. An RNN runs outside autocast, which would describe its weights to cuDNN as fp16 whatever they are.
    """

    def __init__(self, model: nn.Module) -> None:
        self._rnns = _RNNS if any(isinstance(module, nn.RNNBase) for module in model.modules()) else []

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(ahead_of_modes(["scaled_dot_product_attention.default", *self._rnns], _call))


def for_each_head(query: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Return keys or values with as many heads as `query` has, each repeated for its group."""
    heads = query.size(_HEADS)
    return [t if t.size(_HEADS) == heads else t.repeat_interleave(heads // t.size(_HEADS), _HEADS) for t in tensors]


def _call(func: Any, go_on: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run attention or an RNN, as `ChooseFp32Kernels` has it if this thread is under one."""
    asked = any(isinstance(handler, ChooseFp32Kernels) for mode in mode_stack() for handler in handlers_of(mode))
    first = args[0]
    if not asked or first.dtype != torch.float32 or first.is_nested:
        return go_on(*args, **kwargs)
    if kwargs.get("enable_gqa"):
        return go_on(first, *for_each_head(*args[:3]), *args[3:], **kwargs | {"enable_gqa": False})
    is_rnn = func is not torch.ops.aten.scaled_dot_product_attention.default
    if is_rnn and torch.is_autocast_enabled(first.device.type):
        with torch.autocast(first.device.type, enabled=False):
            return func(*map_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF else tensor, args), **kwargs)
    return go_on(*args, **kwargs)
