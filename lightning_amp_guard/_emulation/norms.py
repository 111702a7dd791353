"""Normalization of half-precision inputs: which dtypes CUDA accepts, and where it keeps fp32.

Autocast sends layer and group norm to fp32, so they only get here with autocast off. Batch and instance norm always do.
"""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from lightning_amp_guard._emulation.kernels import call_in_fp32, round_first_to, round_to, widen
from lightning_amp_guard._emulation.overrides import Kernel, Overrides
from lightning_amp_guard._utils.formats import HALF


def install(overrides: Overrides) -> None:
    overrides.replace("native_batch_norm", "CPU", _batch_norm)
    overrides.replace("native_batch_norm_backward", "CPU", functools.partial(_backward, 2))
    overrides.replace("native_layer_norm", "CPU", _layer_norm)
    overrides.replace("native_layer_norm_backward", "CPU", functools.partial(_backward, 5))
    overrides.replace("native_group_norm", "CPU", _group_norm)


def _batch_norm(op: OpOverload, original: Kernel) -> Kernel:
    """The CPU kernel saves its statistics in half unless a parameter is fp32. CUDA always saves them in fp32."""

    def kernel(keys: Any, x: torch.Tensor, *args: Any) -> Any:
        weight, bias, running_mean, running_var, training, *options = args
        if x.dtype not in HALF or any(tensor is not None and tensor.dtype != x.dtype for tensor in args[:4]):
            return original(keys, x, *args)
        wide_running = widen(running_mean), widen(running_var)
        output, *statistics = call_in_fp32(original, keys, (x, weight, bias, *wide_running, training, *options), {})
        for buffer, updated in zip((running_mean, running_var), wide_running, strict=True):
            if training and buffer is not None:
                buffer.copy_(updated)
        return output.to(x.dtype), *statistics

    return kernel


def _layer_norm(op: OpOverload, original: Kernel) -> Kernel:
    def kernel(keys: Any, x: torch.Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
        if x.dtype not in HALF:
            return original(keys, x, shape, weight, bias, eps)
        _require_same_dtype("layer_norm", x, weight, bias)
        return round_first_to(x.dtype, call_in_fp32(original, keys, (x, shape, weight, bias, eps), {}))

    return kernel


def _group_norm(op: OpOverload, original: Kernel) -> Kernel:
    def kernel(keys: Any, x: torch.Tensor, weight: Any, bias: Any, *args: Any) -> Any:
        if x.dtype in HALF:
            _require_same_dtype("group_norm", x, weight, bias)
        return original(keys, x, weight, bias, *args)

    return kernel


def _backward(weight_position: int, op: OpOverload, original: Kernel) -> Kernel:
    """Accepts fp32 statistics, and avoids the sums that the channels-last CPU kernel keeps in half."""

    def kernel(keys: Any, *args: Any) -> Any:
        x, weight = args[1], args[weight_position]
        if x.dtype not in HALF:
            return original(keys, *args)
        grad_x, *grad_parameters = call_in_fp32(original, keys, args, {})
        return round_to(x.dtype, grad_x), *round_to((x if weight is None else weight).dtype, tuple(grad_parameters))

    return kernel


def _require_same_dtype(name: str, x: torch.Tensor, *parameters: torch.Tensor | None) -> None:
    for parameter in parameters:
        if parameter is not None and parameter.dtype != x.dtype:
            expected, found = (tensor.type().removeprefix("torch.").removesuffix("Tensor") for tensor in (x, parameter))
            # The first clause is CUDA's, since that is what people search for and what callers match on.
            raise RuntimeError(
                f"expected scalar type {expected} but found {found}: on CUDA, and so under cuda_numerics(), "
                f"{name} needs its input and parameters in one dtype. Cast the input, or run it under autocast."
            )
