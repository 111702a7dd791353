"""`nn.LSTM`, `nn.GRU` and `nn.RNN` under autocast, as cuDNN runs them."""

from typing import Any

import torch
from torch._ops import OpOverload

from .casting import is_castable
from .overrides import Kernel, Overrides, without_autocast


def install(overrides: Overrides) -> None:
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for overload in ("input", "data"):
            overrides.replace(f"{name}.{overload}", "AutocastCPU", _like_cudnn)


def _as_stored_in_half(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_stored_in_half(item) for item in value]
    return value.half().float() if is_castable(value) else value


def _like_cudnn(op: OpOverload, original: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any) -> Any:
        with without_autocast():
            outputs = op(*map(_as_stored_in_half, args))
            return tuple(output.half() if is_castable(output) else output for output in outputs)

    return kernel
