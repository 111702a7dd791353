"""A plan on a model whose weights are stored in 16 bits, now or after a later `.half()`.

Such a model runs without autocast, and would raise at the fp32 values of a promoted module. Autocast around all of it
would narrow what its author keeps in fp32. So only the ops that get both kinds of tensor change.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_amp_guard._plan.calls import autocast_device, call_in
from lightning_amp_guard._plan.weights import own_tensors, set_dtype, widen_own
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.tensors import holds_numbers, is_dense
from lightning_amp_guard._utils.torch_private import in_func_transform
from lightning_amp_guard._utils.tree import map_tensors, tensors_in

Stored = Mapping[str, Tensor | None]
"""By name, tensors of the dtypes in which the user stores one module's weights."""
_NORMS = (F.layer_norm, F.group_norm, F.batch_norm, F.instance_norm, F.rms_norm)
"""Their kernels refuse fp32 inputs with 16-bit weights, and not every device's autocast sees to that."""
_thread = threading.local()


def call_served(weights: Sequence[Stored], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a module that has a plan's entry in it. If any of its `weights` are in 16 bits, ops may mix dtypes."""
    under_autocast, compiling = autocast_device() is not None, torch.compiler.is_compiling()
    if under_autocast and (compiling or getattr(_thread, "mixes", False)):
        return method(*args, **kwargs)
    floats = [t for stored in weights for t in stored.values() if t is not None and t.dtype.is_floating_point]
    halves = [tensor for tensor in floats if tensor.dtype in HALF]
    if not halves:
        return method(*args, **kwargs)
    # Inside an fp32 region autocast is still off, but the plan's entries in 16 bits take effect.
    device = halves[0].device.type
    region = contextlib.nullcontext() if under_autocast else torch.autocast(device, torch.float32, enabled=False)
    try:
        if not compiling:
            _thread.mixes = True
        with region, _Mixing():
            output = method(*args, **kwargs)
    finally:
        if not compiling:
            _thread.mixes = False
    return output if under_autocast or len(halves) < len(floats) else _narrowed(output, halves[0].dtype)


def call_half_model(weight: Tensor, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `call_served`, for a guarded run. Its steps are under autocast, and stay as the replays have checked them."""
    return method(*args, **kwargs) if autocast_device() else call_served([{"": weight}], method, *args, **kwargs)


def _narrowed(output: Any, dtype: torch.dtype) -> Any:
    """Return a half model's output in the `dtype` that its caller expects, apart from scalars and what overflows."""

    def narrow(tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32 or not tensor.ndim:
            return tensor
        half = tensor.to(dtype)
        has_values = not (torch.compiler.is_compiling() or torch.jit.is_tracing() or in_func_transform())
        return tensor if has_values and is_dense(tensor) and (half.isinf() & tensor.isfinite()).any() else half

    return map_tensors(narrow, output)


def call_recurrent(module: nn.RNNBase, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an RNN on inputs in the dtype of its half weights, which it checks before any op runs."""
    dtype = next(module.parameters()).dtype
    if dtype in HALF:
        args, kwargs = map_tensors(lambda t: t.to(dtype) if t.dtype == torch.float32 else t, (args, kwargs))
    return method(*args, **kwargs)


def convert_promoted(
    module: nn.Module, stored: dict[str, Tensor], method: Callable[..., Any], convert: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Convert a promoted module as `.half()` or `.to()` asks, but keep it in fp32. The dtypes go into `stored`."""
    before = [tensor.data for tensor in own_tensors(module)]
    result = method(convert, *args, **kwargs)
    stored.update({name: convert(tensor) for name, tensor in stored.items()})
    halves = [(new, old) for new, old in zip(own_tensors(module), before, strict=True) if new.dtype in HALF]
    widen_own(module, own_tensors(module))
    for tensor, values in halves:
        if tensor.dtype == torch.float32 and not values.is_meta:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(values)
    return result


def stored_dtypes(module: nn.Module) -> dict[str, Tensor]:
    """Return by name an empty tensor like each of the module's own floating point weights and buffers."""
    named = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    floats = [(name, tensor) for name, tensor in named if tensor.is_floating_point() and holds_numbers(tensor)]
    return {name: torch.empty(0, dtype=tensor.dtype, device=tensor.device) for name, tensor in floats}


def restore_dtypes(module: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Give the module's tensors the dtypes that they would have without a plan."""
    for name, like in stored.items():
        if isinstance(tensor := getattr(module, name, None), Tensor) and tensor.dtype != like.dtype:
            set_dtype(tensor, like.dtype)


class _Mixing(TorchFunctionMode):
    """Runs a function that gets both fp32 and 16-bit tensors under autocast, or in fp32 if it refuses them there."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_in((args, kwargs)))
        halves = [tensor for tensor in tensors if tensor.dtype in HALF]
        if not halves or all(tensor.dtype != torch.float32 for tensor in tensors):
            return function(*args, **kwargs)
        if function in _NORMS and tensors[0].dtype == torch.float32:
            return call_in(torch.float32, function, *args, **kwargs)
        device = halves[0].device.type
        try:
            if torch.is_autocast_enabled(device):
                return function(*args, **kwargs)
            with torch.autocast(device, halves[0].dtype):
                return function(*args, **kwargs)
        except RuntimeError as error:
            raise_if_interrupt(error)
            if is_out_of_memory(error):
                raise
        return call_in(torch.float32, function, *args, **kwargs)
