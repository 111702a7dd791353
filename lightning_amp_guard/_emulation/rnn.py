"""`nn.LSTM`, `nn.GRU` and `nn.RNN` under autocast, as cuDNN runs them: fp16 in and out, fp32 arithmetic between.

The whole sequence is one fp32 call. Stepping through it in half would be slower, and would add up the weight
gradients in half, which cuDNN does not do.
"""

from typing import Any

from torch._ops import OpOverload

from lightning_amp_guard._emulation.casting import is_castable
from lightning_amp_guard._emulation.overrides import Kernel, Overrides, without_autocast


def install(overrides: Overrides) -> None:
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        # `data` is the overload for packed sequences.
        for overload in ("input", "data"):
            overrides.replace(f"{name}.{overload}", "AutocastCPU", _like_cudnn)


def _through_fp16(value: Any) -> Any:
    """Round to fp16 and widen again, which rounds the gradient on its way back too."""
    if isinstance(value, list):
        return [_through_fp16(item) for item in value]
    return value.half().float() if is_castable(value) else value


def _like_cudnn(op: OpOverload, original: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any) -> Any:
        # fp16 under bf16 autocast too: cuDNN's autocast rule names that dtype.
        with without_autocast():
            outputs = op(*map(_through_fp16, args))
            return tuple(output.half() if is_castable(output) else output for output in outputs)

    return kernel
