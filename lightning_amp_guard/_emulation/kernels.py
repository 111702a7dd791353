"""Half-precision CPU kernels that upcast their inputs, compute in fp32 and round once, as CUDA's do.

They sit at the `CPU` dispatch key, below autograd and below dispatch modes, so both see only the half tensors.

The norms also follow CUDA in which dtypes they accept, and where they keep fp32. Autocast sends layer and group norm to
fp32, so they only get here with autocast off. Batch and instance norm always do.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload

from lightning_amp_guard._emulation.overrides import Kernel, Overrides, find_op, without_autocast
from lightning_amp_guard._utils.formats import HALF

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "addmv", "addr", "_addmm_activation", "dot", "vdot")

# Every forward convolution ends up in `_convolution`.
_CONVOLUTIONS = ("_convolution", "convolution_backward")

_MISSING_IN_HALF = (
    "avg_pool3d",
    "avg_pool3d_backward",
    "_upsample_bicubic2d_aa",
    "_upsample_bicubic2d_aa_backward",
    "_upsample_bilinear2d_aa",
    "_upsample_bilinear2d_aa_backward",
)

# These keep sums or coordinates in half on a CPU, and so fail where a GPU would not. Left alone, `cross_entropy`
# over more than 65504 classes would be infinite.
_ACCUMULATING_IN_HALF = (
    "_log_softmax",
    "_adaptive_avg_pool3d",
    "_embedding_bag_dense_backward",
    "embedding_dense_backward",
    "grid_sampler_2d",
    "grid_sampler_2d_backward",
    "grid_sampler_3d",
    "grid_sampler_3d_backward",
    "nll_loss_forward",
    "nll_loss2d_forward",
)

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def install(overrides: Overrides) -> None:
    """Replace the CPU's kernels that round 16 bits otherwise than CUDA's, or lack them."""
    for name in (*_MATMULS, *_CONVOLUTIONS, *_MISSING_IN_HALF, *_ACCUMULATING_IN_HALF, _ATTENTION):
        overrides.replace(name, "CPU", _widened)
    for name in _MATMULS:
        # `mv` and `conv_tbc` call the in-place forms, and Inductor calls the `out=` forms.
        for form in (f"{name}_", f"{name}.out"):
            overrides.replace(form, "CPU", functools.partial(_widened_into, find_op(name)))
    # The logsumexp is always fp32. It is the backward's sixth argument.
    overrides.replace(f"{_ATTENTION}_backward", "CPU", functools.partial(_widened, half_arguments=5))
    overrides.replace("_amp_foreach_non_finite_check_and_unscale_", "CPU", _unscale)
    overrides.replace("native_batch_norm", "CPU", _batch_norm)
    overrides.replace("native_batch_norm_backward", "CPU", functools.partial(_norm_backward, 2))
    overrides.replace("native_layer_norm", "CPU", _layer_norm)
    overrides.replace("native_layer_norm_backward", "CPU", functools.partial(_norm_backward, 5))
    overrides.replace("native_group_norm", "CPU", _group_norm)


def widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALF else value


def call_in_fp32(original: Kernel, keys: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    # A backward pass may run under autocast, which would narrow the ops that the fp32 kernel calls in turn.
    with without_autocast():
        return original(keys, *map(widen, args), **{name: widen(value) for name, value in kwargs.items()})


def round_to(dtype: torch.dtype, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(round_to(dtype, item) for item in result)
    return None if result is None else result.to(dtype)


def round_first_to(dtype: torch.dtype, results: tuple[Any, ...]) -> tuple[Any, ...]:
    """Round the first result, and leave the statistics that follow it in fp32."""
    return results[0].to(dtype), *results[1:]


def _shared_half_dtype(args: Iterable[Any]) -> torch.dtype | None:
    """Return the half dtype of all float tensors in `args`, or None for a mix, which the original kernel rejects."""
    dtypes = {arg.dtype for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 and dtypes.issubset(HALF) else None


def _widened(
    op: OpOverload, original: Kernel, keys: Any, *args: Any, half_arguments: int | None = None, **kwargs: Any
) -> Any:
    """Compute in fp32 if all arguments, or the first `half_arguments`, are in 16 bits."""
    dtype = _shared_half_dtype(args[:half_arguments])
    if dtype is None:
        return original(keys, *args, **kwargs)
    # Attention's second result, the logsumexp, is always fp32.
    rounding = round_first_to if op.overloadpacket.__name__ == _ATTENTION else round_to
    return rounding(dtype, call_in_fp32(original, keys, args, kwargs))


def _widened_into(functional: Any, op: OpOverload, original: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute an in-place or `out=` op with `functional` in fp32, and copy the result into its 16-bit target."""
    target = kwargs.get("out", args[0])
    if _shared_half_dtype(args) != target.dtype:
        return original(keys, *args, **kwargs)
    with without_autocast():
        result = functional(*map(widen, args), **{name: kwargs[name] for name in kwargs.keys() - {"out"}})
    if result.shape != target.shape:
        if target.numel() or "out" not in kwargs:
            # A misshapen target is the original kernel's to reject, or to resize with its warning.
            original(keys, *args, **kwargs)
        target.resize_(result.shape)
    return target.copy_(result)


def _unscale(op: OpOverload, kernel: Kernel, keys: Any, gradients: list[torch.Tensor], *args: Any) -> Any:
    """Unscale as `GradScaler`'s op does, but raise on bf16 gradients, as on CUDA."""
    if any(gradient.dtype == torch.bfloat16 for gradient in gradients):
        raise NotImplementedError("\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'")
    return kernel(keys, gradients, *args)


def _batch_norm(op: OpOverload, original: Kernel, keys: Any, x: torch.Tensor, *args: Any) -> Any:
    """Run batch norm with its saved statistics in fp32, as CUDA does. The CPU's are half unless a parameter is fp32."""
    weight, bias, running_mean, running_var, training, *options = args
    if x.dtype not in HALF or any(tensor is not None and tensor.dtype != x.dtype for tensor in args[:4]):
        return original(keys, x, *args)
    wide_running = widen(running_mean), widen(running_var)
    output, *statistics = call_in_fp32(original, keys, (x, weight, bias, *wide_running, training, *options), {})
    for buffer, updated in zip((running_mean, running_var), wide_running, strict=True):
        if training and buffer is not None:
            buffer.copy_(updated)
    return output.to(x.dtype), *statistics


def _layer_norm(op: OpOverload, original: Kernel, keys: Any, x: torch.Tensor, shape: Any, *args: Any) -> Any:
    """Compute in fp32 and round the output, but not the statistics, as CUDA does."""
    if x.dtype not in HALF:
        return original(keys, x, shape, *args)
    _require_same_dtype("layer_norm", x, *args[:2])  # The weight and the bias.
    return round_first_to(x.dtype, call_in_fp32(original, keys, (x, shape, *args), {}))


def _group_norm(op: OpOverload, original: Kernel, keys: Any, x: torch.Tensor, *args: Any) -> Any:
    if x.dtype in HALF:
        _require_same_dtype("group_norm", x, *args[:2])  # The weight and the bias.
    return original(keys, x, *args)


def _norm_backward(weight_position: int, op: OpOverload, original: Kernel, keys: Any, *args: Any) -> Any:
    """Accepts fp32 statistics, and avoids the sums that the channels-last CPU kernel keeps in half."""
    x, weight = args[1], args[weight_position]
    if x.dtype not in HALF:
        return original(keys, *args)
    grad_x, *grad_parameters = call_in_fp32(original, keys, args, {})
    return round_to(x.dtype, grad_x), *round_to((x if weight is None else weight).dtype, tuple(grad_parameters))


def _require_same_dtype(name: str, x: torch.Tensor, *parameters: torch.Tensor | None) -> None:
    """Raise CUDA's error if a norm's parameters have another dtype than its input."""
    for parameter in parameters:
        if parameter is not None and parameter.dtype != x.dtype:
            expected, found = (tensor.type().removeprefix("torch.").removesuffix("Tensor") for tensor in (x, parameter))
            # The first clause is CUDA's, since that is what people search for and what callers match on.
            raise RuntimeError(
                f"expected scalar type {expected} but found {found}: on CUDA, and so under cuda_numerics(), "
                f"{name} needs its input and parameters in one dtype. Cast the input, or run it under autocast."
            )
