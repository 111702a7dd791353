"""Half-precision CPU kernels that widen their inputs, compute in fp32 and round once, as tensor cores do.

They sit at the `CPU` dispatch key, below autograd and below dispatch modes, so both see only the half tensors.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload

from .overrides import HALF_DTYPES, Kernel, Overrides, find_op, without_autocast

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "addmv", "addr", "_addmm_activation", "dot", "vdot")
# Every forward convolution ends up in `_convolution`.
_CONVOLUTIONS = ("_convolution", "convolution_backward")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_HALF_ON_CUDA_ONLY = ("avg_pool3d", "avg_pool3d_backward")


def install(overrides: Overrides) -> None:
    for name in (*_MATMULS, *_CONVOLUTIONS, *_HALF_ON_CUDA_ONLY):
        overrides.replace(name, "CPU", _widened)
    for name in _MATMULS:
        # Inductor calls the `out=` forms.
        overrides.replace(f"{name}.out", "CPU", functools.partial(_widened_into, find_op(name)))
        overrides.replace(f"{name}_", "CPU", functools.partial(_widened_into, find_op(name)))
    overrides.replace(_ATTENTION, "CPU", _attention)
    overrides.replace(f"{_ATTENTION}_backward", "CPU", _attention_backward)


def _shared_half_dtype(args: Iterable[Any]) -> torch.dtype | None:
    """The half dtype of all the tensors in `args`. A mix gives `None`, so that the original kernel rejects it."""
    shared = None
    for arg in args:
        if isinstance(arg, torch.Tensor):
            if arg.dtype not in HALF_DTYPES or shared not in (None, arg.dtype):
                return None
            shared = arg.dtype
    return shared


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALF_DTYPES else value


def _round(result: Any, dtype: torch.dtype) -> Any:
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in result)


def _in_fp32(original: Kernel, keys: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    # A backward pass may run under autocast, which would narrow the ops that the fp32 kernel calls in turn.
    with without_autocast():
        return original(keys, *map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})


def _widened(op: OpOverload, original: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = _shared_half_dtype(args)
        if dtype is None:
            return original(keys, *args, **kwargs)
        return _round(_in_fp32(original, keys, args, kwargs), dtype)

    return kernel


def _widened_into(functional: Any, op: OpOverload, original: Kernel) -> Kernel:
    """For the in-place and `out=` forms of `functional`."""

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        target = kwargs.get("out", args[0])
        if _shared_half_dtype((*args, target)) is None:
            return original(keys, *args, **kwargs)
        with without_autocast():
            result = functional(*map(_widen, args), **{name: kwargs[name] for name in kwargs.keys() - {"out"}})
        if result.shape != target.shape:
            # The original kernel resizes an `out=` tensor, and refuses to resize an in-place one.
            if target.numel() or "out" not in kwargs:
                original(keys, *args, **kwargs)
            target.resize_(result.shape)
        return target.copy_(result)

    return kernel


def _attention(op: OpOverload, original: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = _shared_half_dtype(args)
        if dtype is None:
            return original(keys, *args, **kwargs)
        output, logsumexp = _in_fp32(original, keys, args, kwargs)
        return output.to(dtype), logsumexp

    return kernel


def _attention_backward(op: OpOverload, original: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # The sixth argument is the forward's logsumexp, which is always fp32.
        dtype = _shared_half_dtype(args[:5])
        if dtype is None:
            return original(keys, *args, **kwargs)
        return _round(_in_fp32(original, keys, args, kwargs), dtype)

    return kernel
