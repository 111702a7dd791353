"""Making random draws independent of dtype, so that an fp16 and an fp32 replay can be compared."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._ops.mode import Proceed, Rewrite
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tensors import ByStorage
from lightning_amp_guard._utils.tree import map_tensors


class NoFusedDropout(Rewrite):
    """Switches off the dropout inside attention and RNNs, for which two dtypes may pick kernels that draw otherwise."""

    def __init__(self, model: nn.Module) -> None:
        self._rnns = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        self._in_attention = False
        self._full_masks = ByStorage[bool]()

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        for module in self._rnns:
            stack.enter_context(patched(module, dropout=0.0))

    def handle(self, op: Op, proceed: Proceed) -> Any:
        info, args = op.info, op.args
        # The unfused kernel is a row of ops, in which dropout follows a softmax that nothing else uses.
        in_attention = self._in_attention
        self._in_attention = info.name == "_safe_softmax" or (in_attention and info.moves_no_values)
        if in_attention and info.name == "bernoulli_":
            return args[0].fill_(args[1])  # The next op divides it by this probability, which gives ones.
        if in_attention and info.name == "native_dropout":
            output, mask = proceed(op.having(train=False))
            self._full_masks[mask] = True
            return output, mask
        if info.name == "native_dropout_backward" and self._full_masks.get(args[1]):
            return proceed(op.having(scale=1.0))
        return proceed(op.having(dropout_p=0.0) if "dropout_p" in info.arguments else op)


class DrawInFp32(Rewrite):
    """Draws noise and dropout masks in fp32 whatever the dtype."""

    def handle(self, op: Op, proceed: Proceed) -> Any:
        info, args = op.info, op.args
        if torch.Tag.nondeterministic_seeded not in op.func.tags or "dropout_p" in info.arguments:
            return proceed(op)
        dtype = op.kwargs.get("dtype")
        if dtype is None and args and isinstance(args[0], Tensor):
            dtype = args[0].dtype
        if dtype not in HALF or "out" in op.kwargs or "rnn" in info.name or "rrelu" in info.name:
            return proceed(op)
        drawn = proceed(op.in_fp32(on_copies=True))
        if info.written:
            return args[0].copy_(drawn)
        return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, drawn)
