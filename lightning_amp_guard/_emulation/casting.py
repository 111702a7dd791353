"""Applies CUDA's cast policy at CPU autocast's dispatch key."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from lightning_amp_guard._emulation.overrides import (
    Kernel,
    Overrides,
    find_op,
    is_plain_eager,
    ops_with_kernel,
    without_autocast,
)
from lightning_amp_guard._emulation.policy import OVERLOAD_WITH_DTYPE, POLICY, Cast
from lightning_amp_guard._utils.tree import tensors_in

_CASTABLE = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype != torch.float64
)

# Python has no call for autocast's weight cache. So `_cast_through_cache` sends the weight through this obsolete op,
# whose own autocast kernel does the cached cast, and `groups=0` tells the kernel below that to hand the result back.
_CACHE_CARRIER = "_convolution.deprecated"
_GROUPS_POSITION = 8


def install(overrides: Overrides) -> None:
    """Make CPU autocast follow CUDA's table, and leave alone the ops that are not in it."""
    native = ops_with_kernel("AutocastCPU")
    # The lists grow with torch: an op that this version's CUDA autocast leaves alone is left alone here too.
    policy = {name: cast for name, cast in POLICY.items() if name in ops_with_kernel("AutocastCUDA")}
    for name in native - policy.keys():
        overrides.skip(name, "AutocastCPU")
    for name, cast in policy.items():
        # Where both devices list an op under these two rules they agree, and the C++ kernel is the faster.
        if not (name in native and cast in (Cast.LOWER_PRECISION, Cast.FP32)):
            overrides.replace(name, "AutocastCPU", _BUILDERS[cast])
    overrides.replace(_CACHE_CARRIER, "AutogradCPU", _cache_carrier)


def is_castable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CASTABLE and value.is_cpu


def cast_to(dtype: torch.dtype, value: Any) -> Any:
    """Cast one argument of an op as autocast does: a tensor, a list of them, or anything else, which is kept."""
    if isinstance(value, list):
        return [cast_to(dtype, item) for item in value]
    if not is_castable(value) or value.dtype == dtype:
        return value
    return _cast_through_cache(value) if _is_cacheable(dtype, value) else value.to(dtype)


def _is_cacheable(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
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
    """All uses of a weight share one cast, so that their gradients add up in half precision, as on CUDA."""
    return torch.ops.aten._convolution.deprecated(weight, weight, None, [], [], [], False, [], 0, False, False, False)


def _cache_carrier(op: OpOverload, original: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any) -> Any:
        return args[0] if args[_GROUPS_POSITION] == 0 else original(keys, *args)

    return kernel


def _casting_inputs(choose: Callable[[Sequence[Any]], torch.dtype]) -> Callable[[OpOverload, Kernel], Kernel]:
    def build(op: OpOverload, original: Kernel) -> Kernel:
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            dtype = choose(args)
            cast = [cast_to(dtype, arg) for arg in args]
            with without_autocast():
                return op(*cast, **kwargs)

        return kernel

    return build


def _widest(args: Sequence[Any]) -> torch.dtype:
    lower = torch.get_autocast_dtype("cpu")
    for tensor in filter(is_castable, tensors_in(args)):
        if tensor.dtype == torch.float32:
            return torch.float32
        if tensor.dtype != lower:
            raise RuntimeError(
                f"Unexpected floating ScalarType in at::autocast::prioritize: got {tensor.dtype} under {lower} autocast"
            )
    return lower


def _setting_dtype(op: OpOverload, original: Kernel) -> Kernel:
    position = [argument.name for argument in op._schema.arguments].index("dtype")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= position and kwargs.get("dtype") is None and is_castable(args[0]):
            kwargs["dtype"] = torch.float32
        with without_autocast():
            return op(*args, **kwargs)

    return kernel


def _appending_dtype(op: OpOverload, original: Kernel) -> Kernel:
    target = find_op(OVERLOAD_WITH_DTYPE[op.name().removeprefix("aten::")])
    assert target is not None
    # The overloads that take a dtype have no defaults, so the ones that the dispatcher left off are put back.
    defaults = [argument.default_value for argument in op._schema.arguments]

    def kernel(keys: Any, *args: Any) -> Any:
        dtype = torch.float32 if is_castable(args[0]) else args[0].dtype
        with without_autocast():
            return target(*args, *defaults[len(args) :], dtype=dtype)

    return kernel


def _banned(op: OpOverload, original: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # The first sentence is CUDA's, since that is what people search for and what callers match on.
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
            "CUDA autocast refuses them, and so does cuda_numerics(). Drop the sigmoid and use "
            "binary_cross_entropy_with_logits or BCEWithLogitsLoss, or compute the loss with autocast off."
        )

    return kernel


_BUILDERS: dict[Cast, Callable[[OpOverload, Kernel], Kernel]] = {
    Cast.LOWER_PRECISION: _casting_inputs(lambda args: torch.get_autocast_dtype("cpu")),
    Cast.FP32: _casting_inputs(lambda args: torch.float32),
    Cast.FP32_SET_OPT_DTYPE: _setting_dtype,
    Cast.FP32_APPEND_DTYPE: _appending_dtype,
    Cast.PROMOTE: _casting_inputs(_widest),
    Cast.BANNED: _banned,
}
