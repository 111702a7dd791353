"""Finding values that reach a loop's later calls other than as the output of an earlier one.

A module can hand out a detached tensor through an attribute or a hook, and any code can read a number. To the tape that
is a constant, so a redo would use what the failed run has computed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.torch_private import no_modes
from lightning_amp_guard._utils.tree import numbers_in, tensors_in

LEAK = "its loss may depend on a number read from a tensor, or on a detached tensor from a hook or an attribute"
TO_PYTHON = ("item", "tolist", "numpy", "__array__", "__float__")
_TYPED_DIGITS = 4


class Leaks(TorchFunctionMode):
    """Watches one call of a tape, in a replay that computes what the real step did.

    Args:
        tensors: The tape's inputs that only later calls take.
        arguments: Those of the later calls.
    """

    def __init__(self, tensors: Sequence[Tensor], arguments: Sequence[Any]) -> None:
        super().__init__()
        self.found = False
        self._tensors = [tensor for tensor in tensors if is_dense(tensor) and not tensor.requires_grad]
        with no_modes():
            numbers = [one for one in numbers_in(arguments) if one.dtype == torch.float64 and not one.is_meta]
            self._floats = {value for one in numbers for value in one.flatten().tolist()}

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        # What is made from no tensor, as a mask of ones is, does not depend on the precision.
        if not self.found and (inputs := list(filter(is_dense, tensors_in((args, kwargs))))):
            with no_modes():
                if getattr(function, "__name__", "") in TO_PYTHON:
                    self.found = inputs[0].is_floating_point() and self._may_come_back(inputs[0])
                else:
                    self.found = any(map(self._comes_back, filter(is_dense, tensors_in(output))))
        return output

    def _may_come_back(self, values: Tensor) -> bool:
        """Return whether a later call takes one of these values, or a float that may have been computed from them."""
        return any(not _looks_typed(value) or bool((values == value).any()) for value in self._floats)

    def _comes_back(self, result: Tensor) -> bool:
        """Return whether a later call takes a tensor with these values, which is not the very one that it has read."""
        alike = (one for one in self._tensors if (one.shape, one.dtype) == (result.shape, result.dtype))
        others = (one.to(result.device) for one in alike if one.data_ptr() != result.data_ptr())
        return any(torch.allclose(result, other, rtol=1e-3, atol=0, equal_nan=True) for other in others)


def _looks_typed(value: float) -> bool:
    """Return whether a float is short, as a weight of the loss is. Arithmetic on inf gives 0."""
    return math.isfinite(value) and value != 0 and float(f"{value:.{_TYPED_DIGITS}g}") == value
