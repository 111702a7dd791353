"""CUDA autocast's cast policy, applied at CPU autocast's dispatch key.

The table follows the op lists in torch's `ATen/autocast_mode.h`.

`nn.LSTM`, `nn.GRU` and `nn.RNN` run as under cuDNN: fp16 in and out, fp32 arithmetic between. The whole sequence is one
fp32 call. Stepping through it in half would be slower, and would add up the weight gradients in half, which cuDNN does
not do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from lightning_amp_guard._emulation.overrides import (
    Kernel,
    Overrides,
    is_plain_eager,
    ops_with_kernel,
    without_autocast,
)
from lightning_amp_guard._utils.tree import tensors_in

# Python has no call for autocast's weight cache. So `_cast_through_cache` sends the weight through this obsolete op,
# whose own autocast kernel does the cached cast, and `groups=0` tells the kernel below that to hand the result back.
_CACHE_CARRIER = "_convolution.deprecated"
_GROUPS_POSITION = 8


OVERLOAD_WITH_DTYPE = {"norm.Scalar": "ScalarOpt_dtype", "norm.ScalarOpt_dim": "ScalarOpt_dim_dtype"}
"""The overload to which `_appending_dtype` sends each op."""


def install(overrides: Overrides) -> None:
    """Make CPU autocast follow CUDA's table, and leave alone the ops that are not in it."""
    native = ops_with_kernel("AutocastCPU")
    # The lists grow with torch: an op that this version's CUDA autocast leaves alone is left alone here too.
    policy = {name: rule for name, rule in POLICY.items() if name in ops_with_kernel("AutocastCUDA")}
    for name in native - policy.keys():
        overrides.skip(name, "AutocastCPU")
    for name, rule in policy.items():
        # Where both devices list an op under these two rules they agree, and the C++ kernel is the faster.
        if not (name in native and rule in (_lower_precision, _fp32)):
            overrides.replace(name, "AutocastCPU", rule)
    overrides.replace(_CACHE_CARRIER, "AutogradCPU", _cache_carrier)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        # `data` is the overload for packed sequences.
        for overload in ("input", "data"):
            overrides.replace(f"{name}.{overload}", "AutocastCPU", _rnn_like_cudnn)


def is_castable(value: object) -> bool:
    """Return whether autocast may cast `value`. No rule touches fp64 or integer tensors."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.dtype.is_floating_point and value.dtype != torch.float64 and value.is_cpu


def cast_to(dtype: torch.dtype, value: Any) -> Any:
    """Cast one argument of an op as autocast does: a tensor, a list of them, or anything else, which is kept."""
    if isinstance(value, list):
        return [cast_to(dtype, item) for item in value]
    if not is_castable(value) or value.dtype == dtype:
        return value
    return _cast_through_cache(value) if _is_cacheable(dtype, value) else value.to(dtype)


def _is_cacheable(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    """Return whether autocast would keep this cast until its block ends, as it does for a weight."""
    return (
        tensor.dtype == torch.float32
        and tensor.requires_grad
        and tensor.is_leaf
        and dtype == torch.get_autocast_dtype("cpu")
        and torch.is_autocast_cache_enabled()
        and torch.is_autocast_enabled("cpu")
        and not torch.is_inference_mode_enabled()
        and tensor.layout == torch.strided
        and is_plain_eager(tensor)
    )


def _cast_through_cache(weight: torch.Tensor) -> torch.Tensor:
    """Return the cast of `weight` from autocast's cache, so that its gradients add up in 16 bits, as on CUDA."""
    return torch.ops.aten._convolution.deprecated(weight, weight, None, [], [], [], False, [], 0, False, False, False)


def _cache_carrier(op: OpOverload, original: Kernel, keys: Any, *args: Any) -> Any:
    return args[0] if args[_GROUPS_POSITION] == 0 else original(keys, *args)


def _call_in(dtype: torch.dtype, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    cast = [cast_to(dtype, arg) for arg in args]
    with without_autocast():
        return op(*cast, **kwargs)


def _lower_precision(op: OpOverload, original: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Cast the inputs to the autocast dtype."""
    return _call_in(torch.get_autocast_dtype("cpu"), op, args, kwargs)


def _fp32(op: OpOverload, original: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Cast the inputs to fp32."""
    return _call_in(torch.float32, op, args, kwargs)


def _promoting(op: OpOverload, original: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Cast the inputs to the widest dtype among them."""
    lower = torch.get_autocast_dtype("cpu")
    for tensor in filter(is_castable, tensors_in(args)):
        if tensor.dtype == torch.float32:
            return _call_in(torch.float32, op, args, kwargs)
        if tensor.dtype != lower:
            raise RuntimeError(
                f"Unexpected floating ScalarType in at::autocast::prioritize: got {tensor.dtype} under {lower} autocast"
            )
    return _call_in(lower, op, args, kwargs)


def _setting_dtype(op: OpOverload, original: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Pass dtype=float32, unless the caller chose a dtype."""
    position = [argument.name for argument in op._schema.arguments].index("dtype")
    if len(args) <= position and kwargs.get("dtype") is None and is_castable(args[0]):
        kwargs["dtype"] = torch.float32
    with without_autocast():
        return op(*args, **kwargs)


def _appending_dtype(op: OpOverload, original: Kernel, keys: Any, *args: Any) -> Any:
    """Call the overload that takes a dtype, with float32."""
    target = getattr(op.overloadpacket, OVERLOAD_WITH_DTYPE[op.name().removeprefix("aten::")])
    # The overloads that take a dtype have no defaults, so the ones that the dispatcher left off are put back.
    defaults = [argument.default_value for argument in op._schema.arguments]
    dtype = torch.float32 if is_castable(args[0]) else args[0].dtype
    with without_autocast():
        return target(*args, *defaults[len(args) :], dtype=dtype)


def _banned(op: OpOverload, original: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Raise, as CUDA's autocast does for `binary_cross_entropy`."""
    # The first sentence is CUDA's, since that is what people search for and what callers match on.
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
        "CUDA autocast refuses them, and so does cuda_numerics(). Drop the sigmoid and use "
        "binary_cross_entropy_with_logits or BCEWithLogitsLoss, or compute the loss with autocast off."
    )


def _through_fp16(value: Any) -> Any:
    """Round to fp16 and upcast again, which rounds the gradient in backward too."""
    if isinstance(value, list):
        return [_through_fp16(item) for item in value]
    return value.half().float() if is_castable(value) else value


def _rnn_like_cudnn(op: OpOverload, original: Kernel, keys: Any, *args: Any) -> Any:
    # fp16 under bf16 autocast too: cuDNN's autocast rule names that dtype.
    with without_autocast():
        outputs = op(*map(_through_fp16, args))
        return tuple(output.half() if is_castable(output) else output for output in outputs)


_OPS: dict[Callable[..., Any], str] = {
    _lower_precision: """
        addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul mm mv

        _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
        conv_transpose3d.input convolution cudnn_convolution cudnn_convolution_transpose

        _thnn_fused_gru_cell _thnn_fused_lstm_cell gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell

        _scaled_dot_product_flash_attention scaled_dot_product_attention prelu
    """,
    _fp32: """
        acos asin cosh erfinv exp expm1 log log10 log1p log2 logsumexp pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
        reciprocal rsqrt sinh softplus tan

        group_norm layer_norm native_layer_norm rms_norm

        cdist cosine_similarity dist frobenius_norm.dim linalg_matrix_sqrth nuclear_norm nuclear_norm.dim pdist renorm

        binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div l1_loss
        margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d poisson_nll_loss
        smooth_l1_loss soft_margin_loss triplet_margin_loss

        _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """,
    _setting_dtype: """
        cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int prod
        prod.dim_int softmax.int sum sum.dim_IntList
    """,
    _appending_dtype: "norm.Scalar norm.ScalarOpt_dim",
    _promoting: "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot",
    _banned: "binary_cross_entropy",
}

POLICY = {op: rule for rule, ops in _OPS.items() for op in ops.split()}
"""ATen op, as `name` or `name.overload`, to its rule. Any other op runs in the dtypes that it is given."""
