"""Letting code that runs outside autocast mix 16-bit tensors with others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_amp_guard._ops.info import BACKWARD, works_in_place
from lightning_amp_guard._utils.errors import ignoring, raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.tree import map_tensors, tensors_in

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_BACKWARD = (*BACKWARD, torch.autograd.grad)


class Casting(TorchFunctionMode):
    """A torch function that raises on 16-bit arguments, and not on fp32 ones, gets those. All others run as they are.

    It works above autograd, so gradients pass through the casts. Once the first cast is known to help, `allows` is
    asked whether to make it.
    """

    def __init__(self, allows: Callable[[], bool] | None = None) -> None:
        super().__init__()
        self._allows = allows
        self.refused: torch.dtype | None = None
        """The dtype that a function has refused, if `allows` has been asked."""
        self.moved_weights = False
        """Whether there has been a backward pass, or an assignment to the `.data` of a weight that is trained."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        self.moved_weights |= function in _BACKWARD or (function == _SET_DATA and args[0].requires_grad)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise_if_interrupt(error)
            half = next((tensor.dtype for tensor in tensors_in((args, kwargs)) if tensor.dtype in HALF), None)
            # What is written to has to stay the same tensor, so there the others take its dtype.
            targets = {tensor.dtype for tensor in tensors_in(args[:1])} if works_in_place(name) else {torch.float32}
            if half is None or len(targets) != 1 or function in _BACKWARD or "out" in kwargs or is_out_of_memory(error):
                raise
            (target,) = targets
            sources = (*HALF, torch.float32)
            args, kwargs = map_tensors(lambda t: t.to(target) if t.dtype in sources else t, (args, kwargs))
            with ignoring(Exception):
                if self._allows is not None and self.refused is None:
                    function(*map_tensors(Tensor.clone, args), **kwargs)
                    self.refused = half
                if self._allows is None or self._allows():
                    return function(*args, **kwargs)
            raise
