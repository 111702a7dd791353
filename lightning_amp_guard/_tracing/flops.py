"""How much arithmetic an op does, counting only what tensor cores speed up."""

from __future__ import annotations

from typing import Any

from torch.utils.flop_counter import flop_registry

from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.tree import tensors_in

_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps")


def count_flops(op: Any, args: Any, kwargs: Any, output: Any) -> int:
    """torch's own count, with estimates for the recurrent kernels that it leaves out and for attention.

    Its attention formulas raise on grouped queries in some versions.
    """
    packet = op.overloadpacket
    name = packet.__name__.removesuffix("_backward")
    passes = 1 if name == packet.__name__ else 2
    if name in _RECURRENT:
        steps = args[0].numel() // args[0].shape[-1]
        return 2 * passes * steps * sum(weight.numel() for weight in tensors_in(args[1:3]) if weight.ndim == 2)
    if name.startswith("_scaled_dot_product") and not args[0].is_nested:
        query, key = args[passes - 1], args[passes]
        return 4 * passes * query.numel() * key.shape[-2]
    with ignoring(Exception):  # A count is not worth a diagnosis.
        return int(flop_registry[packet](*args, **kwargs, out_val=output)) if packet in flop_registry else 0
    return 0
