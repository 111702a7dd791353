"""Small operations on tensors, in as few kernels and transfers as possible.

`sample` picks a few values from all over a tensor, with no random numbers and, where the layout allows, no kernel.
`ByStorage` attaches facts to the memory of tensors, so that they hold for every view.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import unmasked_max
from lightning_amp_guard._utils.torch_private import (
    SHARD,
    foreach_mul,
    foreach_mul_,
    foreach_norm,
    has_own_dispatch,
    has_storage,
    is_zero_tensor,
    no_autocast,
)
from lightning_amp_guard._utils.tree import numbers_in, tensors_in

_DENSE = (Tensor, nn.Parameter)
_FOREACH = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.int32, torch.bool}
_FEW = 3
_VERSION = operator.attrgetter("_version")


T = TypeVar("T")
GradientVersion = tuple[int, int, int | None]
"""The `id` of a weight, that of its gradient, and the gradient's version."""


def local(tensor: Tensor) -> Tensor:
    """Return the values that this process holds: a DTensor's shard, or what a sparse tensor stores."""
    if type(tensor) not in _DENSE:
        tensor = getattr(tensor, SHARD, tensor)
    return tensor._values() if tensor.is_sparse else tensor


def is_plain(tensor: Tensor) -> bool:
    """Return whether `tensor` is a strided one with values, as opposed to a lazy, meta, nested or quantized one.

    The zero tangents of forward-mode autograd have no memory either.
    """
    return (
        tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and (type(tensor) in _DENSE or not isinstance(tensor, (nn.UninitializedParameter, nn.UninitializedBuffer)))
        and not is_zero_tensor(tensor)
    )


def is_dense(tensor: Tensor) -> bool:
    """Return whether `tensor` is a plain `Tensor` or `Parameter`, not a subclass, and has a storage."""
    return type(tensor) in _DENSE and is_plain(tensor) and has_storage(tensor)


def version(tensor: Tensor | None) -> int | None:
    """Return the count of in-place writes, or None for an inference tensor. BatchNorm's and `.data`'s do not count."""
    return None if tensor is None or tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int | None]:
    """Return the `version` of each, as a rule with no Python call for each."""
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError as error:  # An inference tensor has none.
        raise_if_interrupt(error)
        return list(map(version, tensors))


def bumped(tensors: Sequence[Tensor], before: list[int | None]) -> list[Tensor]:
    """Return the tensors that have been written to since `versions` gave `before`."""
    if (current := versions(tensors)) == before:
        return []
    return [tensor for tensor, now, old in zip(tensors, current, before, strict=True) if now != old]


def fills(tensor: Tensor) -> bool:
    """Return whether `tensor` has as many values as its storage."""
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def as_real(tensor: Tensor) -> Tensor:
    """Return a detached `view_as_real` of a complex tensor, for reading, and any other tensor as it is."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() and is_plain(tensor) else tensor


def is_measurable(tensor: Tensor) -> bool:
    """Return whether `tensor` has floating point values of which a norm can be taken."""
    if type(tensor) not in _DENSE and not holds_numbers(tensor):
        return False
    return tensor.is_floating_point() and is_plain(tensor) and tensor.numel() > 0 and tensor.element_size() > 1


def holds_numbers(tensor: Tensor) -> bool:
    """Return whether the dtype of `tensor` says what it holds, so that it may be measured and converted.

    A subclass with its own dispatch may know few ops, and a frozen weight of a subclass may hold packed bytes.
    """
    tensor = getattr(tensor, SHARD, tensor)
    if type(tensor) in _DENSE:
        return True
    return not has_own_dispatch(tensor) and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Return the tensors in which a wrapper subclass keeps its values, or else `tensor` itself."""
    if type(tensor) in _DENSE or not has_own_dispatch(local(tensor)):
        return [tensor]
    return [inner for held in tensors_in(list(vars(tensor).values())) for inner in inner_tensors(held)] or [tensor]


def all_finite(tensor: Tensor) -> bool:
    """Return whether `tensor` holds no NaN or inf. It waits for the device."""
    return not non_finite([tensor])[0]


def non_finite(values: Sequence[Any], masks: Sequence[bool] = ()) -> list[bool]:
    """Return whether each number, array or container holds NaN or inf. Where `masks` says so, arrays may hold -inf.

    It takes one transfer from each device.
    """
    owners, tops = [], []
    for index, value in enumerate(values):
        for tensor in filter(is_measurable, (as_real(local(number.detach())) for number in numbers_in(value))):
            owners.append(index)
            may_hold_mask = tensor.ndim > 0 and masks and masks[index]
            tops.append(unmasked_max(tensor) if may_hold_mask else torch.linalg.vector_norm(tensor, math.inf))
    bad = {index for index, (top,) in zip(owners, read_all(tops), strict=True) if not math.isfinite(top)}
    return [index in bad for index in range(len(values))]


def clone_all(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """Return a detached copy of each tensor by its `id`, made with one foreach op for each device and dtype."""
    if len(tensors) <= _FEW:
        return {id(tensor): (tensor.detach() if tensor.requires_grad else tensor).clone() for tensor in tensors}
    copies: dict[int, Tensor] = {}
    groups = defaultdict(list)
    for tensor in tensors:
        if type(tensor) is Tensor and not tensor.requires_grad and is_plain(tensor) and tensor.dtype in _FOREACH:
            groups[tensor.device, tensor.dtype].append(tensor)
        else:
            copies[id(tensor)] = tensor.detach().clone()
    for group in groups.values():
        # Multiplying by True is exact and keeps every dtype, and unlike _foreach_clone it exists in every torch.
        copies.update(zip(map(id, group), foreach_mul(group, True), strict=True))
    return copies


def weights_of(*optimizers: Optimizer) -> list[Tensor]:
    """Return the parameters in all param groups of the optimizers."""
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """Return `optimizer` and those that it wraps."""
    return [optimizer, *(value for value in vars(optimizer).values() if isinstance(value, Optimizer))]


def state_of(optimizer: Optimizer) -> Mapping[Tensor, Any]:
    """Return the optimizer's state. A wrapper with only `param_groups` and `step` shows none."""
    return getattr(optimizer, "state", {})


def gradients_of(weights: Iterable[Tensor]) -> list[Tensor]:
    """Return this rank's gradients of `weights` as real numbers, leaving out those that cannot be measured."""
    gradients = (as_real(local(weight.grad.detach())) for weight in weights if weight.grad is not None)
    return list(filter(is_measurable, gradients))


def multiply_gradients(weights: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiply the gradients of `weights` in place."""
    if gradients := [local(weight.grad.detach()) for weight in weights if weight.grad is not None]:
        foreach_mul_(gradients, factor)


def zero_gradients(weights: Iterable[Tensor]) -> None:
    """Zero the gradients of `weights`, dense or sparse."""
    for weight in weights:
        if weight.grad is not None:
            weight.grad = weight.grad.detach().zero_()


def clear_gradients(weights: Iterable[Tensor]) -> None:
    """Set the gradients of `weights` to None. One that is part of a flat buffer is zeroed, as its owner reads that."""
    for weight in weights:
        if weight.grad is not None and is_dense(weight.grad) and not fills(weight.grad):
            weight.grad.zero_()
        else:
            weight.grad = None


def gradient_versions(weights: Iterable[Tensor]) -> set[GradientVersion]:
    """Return what tells the gradients of `weights` from any that are written to or replaced later. It does not wait."""
    return {(id(weight), id(grad), version(grad)) for weight in weights if (grad := weight.grad) is not None}


def found_inf_in(gradients: Iterable[Tensor]) -> list[Tensor]:
    """Return a flag for each device, as `GradScaler` does: 1 if any gradient there is not finite.

    It takes what `gradients_of` gives, and does not wait.
    """
    by_device = defaultdict(list)
    for gradient in gradients:
        by_device[gradient.device].append(gradient)
    peaks = (torch.stack(foreach_norm(alike, math.inf)) for alike in by_device.values())
    return [(~values.isfinite().all()).float() for values in peaks]


def as_scalar(loss: Tensor) -> Tensor:
    """Return the detached loss, summed in fp32 if it has several elements, as `backward(gradient=...)` allows."""
    return loss.detach() if loss.numel() == 1 else loss.detach().sum(dtype=torch.float32)


def current_stream(device: torch.device) -> torch.Stream | None:
    """Return the stream that ops on a GPU go to now. Memory of ours that is reused must be written on only one."""
    return torch.cuda.current_stream(device) if device.type == "cuda" and torch.cuda.is_initialized() else None


def read(scalars: Sequence[Tensor], device: torch.device) -> list[float]:
    """Return the values of one-element tensors, fetched in a single transfer."""
    return stack_on(scalars, device).tolist() if scalars else []


def read_all(tensors: Sequence[Tensor]) -> list[list[float]]:
    """Return the values of small tensors of floats or bools, fetched in one transfer from each device."""
    places = defaultdict(list)
    for index, tensor in enumerate(tensors):
        places[tensor.device].append(index)
    results: list[list[float]] = [[] for _ in tensors]
    for indices in places.values():
        with no_autocast():  # It would refuse fp16 beside bf16, of which cat makes fp32.
            values = iter(torch.cat([tensors[index].reshape(-1) for index in indices]).tolist())
        for index in indices:
            results[index] = list(itertools.islice(values, tensors[index].numel()))
    return results


def hold(conditions: Sequence[Tensor]) -> list[bool]:
    """Return each of these one-element tensors as a bool, fetched in one transfer from each device."""
    return [bool(value) for (value,) in read_all(conditions)]


def stack_on(scalars: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return one-element tensors as one vector on `device`. It does not wait."""
    return torch.stack(
        [one if one.ndim == 0 and one.device == device else one.reshape(()).to(device) for one in scalars]
    )


def sample(tensor: Tensor, count: int) -> Tensor:
    """Return at most `count` evenly spaced values of `tensor`, in one dimension.

    Tensors of the same shape are sampled at the same indices. The result is a view, of a copy if `tensor` cannot be
    flattened without one. Pass it through `in_memory_order` first to avoid that copy.
    """
    size, step = tensor.numel(), 1
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1)
        step = tensor.stride(0)
    stride = sample_stride(size, count)
    return tensor.as_strided((math.ceil(size / stride),), (stride * step,))


def sample_stride(size: int, count: int) -> int:
    """Return the stride at which a sample takes at most `count` out of `size` items."""
    stride = math.ceil(size / count)
    # A stride that shares a factor with some dimension would visit only a few of its channels.
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a view with the dimensions sorted by stride, which makes a transposed or channels-last one contiguous."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


class ByStorage(Generic[T]):
    """A mapping from a tensor's storage to a value. An entry goes when its storage is freed.

    `WeakKeyDictionary` removes entries in a Python callback, where the exception of a signal handler would be lost.
    """

    def __init__(self) -> None:
        self._values: dict[weakref.ref[Any], T] = {}

    def get(self, tensor: Tensor) -> T | None:
        return self._values.get(weakref.ref(tensor.untyped_storage()))

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        self._values[weakref.ref(tensor.untyped_storage(), self._values.pop)] = value

    def setdefault(self, tensor: Tensor, value: T) -> T:
        return self._values.setdefault(weakref.ref(tensor.untyped_storage(), self._values.pop), value)

    def pop(self, tensor: Tensor) -> T | None:
        return self._values.pop(weakref.ref(tensor.untyped_storage()), None)

    def clear(self) -> None:
        self._values.clear()
