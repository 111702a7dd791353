"""Handing kernels, in the fp32 replay, the dtypes that they get in the real step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._ops.info import info_of
from lightning_amp_guard._ops.mode import Proceed, Rewrite
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._ops.sites import Locator, Site
from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.torch_private import CAST, no_dispatch

_TAME = 16.0


@dataclass(frozen=True)
class Narrowing:
    """What stays in 16 bits in the reference."""

    half: torch.dtype = torch.float16
    """The dtype for the `spared` modules, and for ops that refuse fp32."""
    spared: frozenset[str] = frozenset()
    """The modules whose own code runs under autocast, on its weights as they are stored."""
    makers: Mapping[Site, torch.dtype] = field(default_factory=dict)
    """The forward ops whose results go to kernels, with the dtype that those are to have."""
    tamed: bool = False
    """Those results are scaled down and rounded too, so that kernels get the same small values in any dtype."""

    def in_dtype(self, half: torch.dtype) -> Narrowing:
        """Return a copy in which every 16-bit dtype is `half`."""
        return replace(self, half=half, makers=dict.fromkeys(self.makers, half))


class Narrow(Rewrite):
    """Casts the outputs of the ops in `Narrowing.makers` back to 16 bits. List it after the `Upcast`."""

    takes_subclasses = False
    needs_decomposition = True

    def __init__(self, modules: Iterable[tuple[str, nn.Module]], narrowing: Narrowing) -> None:
        self._locator = Locator(modules)
        self._narrowing = narrowing

    def handle(self, op: Op, proceed: Proceed) -> Any:
        site = self._locator.locate(op.frame, op.info.name, lambda: None, scaled=False)
        dtype = self._narrowing.makers.get(site)
        if dtype is None or op.info.aliases or op.info.written:
            return proceed(op)
        if op.info.allocates:
            return proceed(op.with_arguments(op.args, op.kwargs | {"dtype": dtype}))
        output = proceed(op)
        if isinstance(output, (list, tuple)):  # The rest are statistics, which are in fp32 in the real step too.
            return type(output)([self._cast(output[0], dtype, op, proceed), *output[1:]])
        return self._cast(output, dtype, op, proceed)

    def _cast(self, result: Any, dtype: torch.dtype, op: Op, proceed: Proceed) -> Any:
        """Return a result cast to `dtype` by an op that the later handlers see, and scaled down first if `tamed`."""
        if not (isinstance(result, Tensor) and is_dense(result) and result.is_floating_point()):
            return result
        if self._narrowing.tamed and result.numel():
            with no_dispatch():  # A clamp would magnify any rounding of the values near zero.
                peak = result.nan_to_num(0.0, 0.0, 0.0).abs().amax()
                result = (result / (peak / _TAME).clamp(min=1.0)).half()
        return proceed(Op(CAST, (result,), {"dtype": dtype}, info_of(CAST), op.mode, op.frame, has_subclass=False))
