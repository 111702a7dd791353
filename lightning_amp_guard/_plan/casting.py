"""Letting code that runs outside autocast mix 16-bit tensors with others."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tree import map_tensors, tensors_in

_HALF_NAMES = re.compile(r"\b(Half|b?float16)\b|HalfTensor|BFloat16|either float or double", re.IGNORECASE)
_ASSIGNMENTS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def is_dtype_error(error: BaseException) -> bool:
    """Whether an exception is a complaint about a 16-bit dtype."""
    return type(error) in (RuntimeError, NotImplementedError, TypeError, ValueError) and bool(
        _HALF_NAMES.search(str(error))
    )


class Casting(TorchFunctionMode):
    """A torch function that refuses its 16-bit arguments gets them in fp32. All others run as they would have.

    It works above autograd, so gradients pass through the casts. `allows` is asked before each one.
    """

    def __init__(self, allows: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self._allows = allows
        self.moved_weights = False
        """Whether there has been a backward pass, or an assignment to the `.data` of a weight that is trained."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        self.moved_weights |= function in _BACKWARD or (function == _SET_DATA and args[0].requires_grad)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise_if_interrupt(error)
            if not is_dtype_error(error) or function in _BACKWARD or "out" in kwargs:
                raise
            writes = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
            # What is written to has to stay the same tensor, so there the others take its dtype.
            targets = {tensor.dtype for tensor in tensors_in(args[:1])} if writes else {torch.float32}
            if len(targets) != 1 or not self._allows():
                raise
        (target,) = targets
        sources = (*HALF, torch.float32)
        args, kwargs = map_tensors(lambda t: t.to(target) if t.dtype in sources else t, (args, kwargs))
        return function(*args, **kwargs)
