"""Weights that are stored in 16 bits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from lightning_amp_guard.base.formats import HALF
from lightning_amp_guard.plan.modules import named_modules


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters(recurse=False)
    yield from module.buffers(recurse=False)


def set_dtype(tensor: Tensor, dtype: torch.dtype) -> None:
    """Change a tensor's dtype in place, so that optimizers and tied modules keep hold of the same object."""
    with torch.inference_mode(tensor.is_inference()):
        gradient, tensor.grad = tensor.grad, None
        tensor.data = tensor.data.to(dtype)
        tensor.grad = None if gradient is None else gradient.to(dtype)


def store_as(module: nn.Module, changes: Iterable[tuple[Tensor, torch.dtype]]) -> None:
    """Give some of a module's own tensors another dtype."""
    for tensor, dtype in changes:
        set_dtype(tensor, dtype)
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()  # cuDNN wants them in one block of memory.


def half_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.dtype in HALF]


def widen_trainable(model: nn.Module) -> list[str]:
    """Store every module that has trainable half weights in fp32, and return their paths."""
    found = {
        path: module
        for path, module in named_modules(model)
        if any(weight.requires_grad and weight.dtype in HALF for weight in module.parameters(recurse=False))
    }
    for module in found.values():
        # Norm kernels want weight, bias and statistics in one dtype; a frozen matrix beside them can stay half.
        frozen = {id(weight) for weight in module.parameters(False) if not weight.requires_grad and weight.ndim > 1}
        halves = [tensor for tensor in own_tensors(module) if tensor.dtype in HALF and id(tensor) not in frozen]
        store_as(module, [(tensor, torch.float32) for tensor in halves])
    return list(found)
