"""Weights that are stored in 16 bits."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor, nn

from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import holds_numbers, is_dense


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Yield the parameters and buffers of `module`, without those of its children."""
    yield from module.parameters(recurse=False)
    yield from module.buffers(recurse=False)


def set_dtype(tensor: Tensor, dtype: torch.dtype, values: Tensor | None = None) -> None:
    """Change a tensor's dtype in place, so that optimizers and tied modules keep hold of the same object."""
    with torch.inference_mode(tensor.is_inference()):
        gradient, tensor.grad = tensor.grad, None
        tensor.data = tensor.data.to(dtype) if values is None else values
        tensor.grad = None if gradient is None else gradient.to(dtype)


def widen_own(module: nn.Module, tensors: Iterable[Tensor]) -> None:
    """Store in fp32 those of `tensors`, a module's own, that are in 16 bits."""
    for tensor in tensors:
        if _can_widen(tensor):
            set_dtype(tensor, torch.float32)
    _flatten_if_rnn(module)


def _can_widen(tensor: Tensor) -> bool:
    return tensor.dtype in HALF and holds_numbers(tensor)


def _narrow_into(original: Tensor, wide: Tensor) -> Tensor:
    """Return `original` with the values of `wide`. If those are unchanged it keeps its bits, as a NaN would not."""
    comparable = is_dense(wide) and wide.dtype == torch.float32
    if comparable and torch.equal(original.float().view(torch.int32), wide.view(torch.int32)):
        return original
    return original.copy_(wide)


def _flatten_if_rnn(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()  # cuDNN wants them in one block of memory.


class WidenedWeights:
    """The half weights and buffers of modules in fp32, which are stored in fp32 for as long as a plan is attached."""

    def __init__(self) -> None:
        self._modules: list[tuple[nn.Module, list[Tensor]]] = []
        self._originals: dict[int, Tensor] = {}

    def add(self, module: nn.Module, tensors: Iterable[Tensor]) -> None:
        if halves := list(filter(_can_widen, tensors)):
            self._modules.append((module, halves))

    def widen(self) -> None:
        """Store the tensors in fp32. If that fails, all are left as they were."""
        try:
            for module, tensors in self._modules:
                self._originals.update({id(tensor): tensor.data for tensor in tensors if tensor.dtype in HALF})
                widen_own(module, tensors)
        except BaseException:  # Widening a large half model can run out of memory part of the way.
            self.narrow(exactly=False)
            raise

    def narrow(self, *, exactly: bool) -> None:
        """Store the tensors in 16 bits again.

        With `exactly`, a module stays in fp32 if it is being trained, or holds values that 16 bits do not.
        """
        for module, tensors in self._modules:
            pairs = [
                (t, self._originals.pop(id(t))) for t in tensors if id(t) in self._originals and t.dtype not in HALF
            ]
            if exactly and any(t.requires_grad or not torch.equal(t, t.to(old.dtype).to(t.dtype)) for t, old in pairs):
                continue
            for tensor, original in pairs:
                with torch.inference_mode(tensor.is_inference()):
                    alike = tensor.shape == original.shape and tensor.device == original.device
                    reusable = alike and 0 not in original.stride()
                    set_dtype(tensor, original.dtype, _narrow_into(original, tensor.data) if reusable else None)
            _flatten_if_rnn(module)


def modules_training_in(model: nn.Module, dtypes: Collection[torch.dtype]) -> dict[str, nn.Module]:
    """Return by path the modules whose own trainable weights include some in `dtypes`."""
    return {
        path: module
        for path, module in named_modules(model)
        if any(weight.requires_grad and weight.dtype in dtypes for weight in module.parameters(recurse=False))
    }


def widen_modules(model: nn.Module, paths: Collection[str]) -> None:
    """Store in fp32 the own tensors of the modules at `paths`, apart from a frozen matrix beside trained weights."""
    for module in (module for path, module in named_modules(model) if path in paths):
        # Norm kernels want weight, bias and statistics in one dtype.
        weights = list(module.parameters(recurse=False))
        trains = any(weight.requires_grad for weight in weights)
        frozen = {id(weight) for weight in weights if trains and not weight.requires_grad and weight.ndim > 1}
        widen_own(module, [tensor for tensor in own_tensors(module) if id(tensor) not in frozen])
