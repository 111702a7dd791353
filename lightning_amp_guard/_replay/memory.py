"""Finding memory for replays on a device that the real step nearly fills."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._replay.outcome import Outcome
from lightning_amp_guard._tracing.tracer import Tracer
from lightning_amp_guard._utils.formats import at_least_fp32
from lightning_amp_guard._utils.memory import bytes_of, to_host
from lightning_amp_guard._utils.tensors import ByStorage, is_dense, local, state_of
from lightning_amp_guard._utils.torch_private import no_dispatch


class ReplayMemory:
    """Holds the real step's gradients while replays run, and offloads what it can once a replay runs out of memory."""

    def __init__(self, model: nn.Module) -> None:
        self.is_short = False
        self._model = model
        self._gradients = {weight: weight.grad for weight in model.parameters()}
        self._moved: list[Tensor] = []
        """The weights whose gradients wait on the host."""
        self._outcomes: list[weakref.ref[Outcome]] = []

    def restore_gradients(self) -> None:
        """Set each weight's `.grad` to what it was before the replays, back on its device."""
        for weight, gradient in self._gradients.items():
            weight.grad = None if gradient is None else gradient.to(weight.device)

    def watch(self, outcome: Outcome) -> None:
        """Keep a weak reference to `outcome`, so that `free` can offload its tensors."""
        self._outcomes.append(weakref.ref(outcome))

    def free(self) -> None:
        """Offload earlier outcomes and the real gradients, and set `is_short`. Call it after running out of memory."""
        self.is_short = True
        gc.collect()
        for outcome in filter(None, (reference() for reference in self._outcomes)):
            for group in (*outcome.results, *outcome.buffers, outcome.effects):
                for name, values in group.items():
                    group[name] = _off_device(values)
        for weight, gradient in self._gradients.items():
            # A gradient that is a view belongs to one of DDP's buckets, and moving it would free nothing.
            if type(gradient) is Tensor and gradient._base is None:
                self._gradients[weight] = moved = _off_device(gradient)
                if moved is not gradient:
                    self._moved.append(weight)

    def reserve_gradient_memory(self) -> list[Tensor]:
        """Return dummy tensors as large as the offloaded gradients."""
        return [torch.empty_like(weight) for weight in self._moved]

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a dense copy for an outcome, with floats in at least fp32. For a DTensor it is a collective.

        The copy goes to the host, within the budget, if memory `is_short` or the tensor was sharded.
        """
        tensor = tensor.detach()
        dtype = at_least_fp32(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        sharded = hasattr(tensor, "full_tensor")  # The whole of it was never meant to fit on one device.
        tensor = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).to_dense()
        moved = to_host(tensor, dtype) if (self.is_short or sharded) and not tensor.is_cpu else None
        return tensor.to(dtype, copy=True) if moved is None else moved

    def offloading(self, resident: Iterable[Tensor], tracer: Tracer | None) -> contextlib.AbstractContextManager[None]:
        """Return a context that offloads saved tensors, within the budget, except weights, buffers and `resident`."""
        tensors = map(local, (*self._model.parameters(), *self._model.buffers(), *resident))
        offloader = _Offloader({tensor.untyped_storage() for tensor in tensors if is_dense(tensor)}, tracer)
        return torch.autograd.graph.saved_tensors_hooks(offloader.pack, offloader.unpack)


def reserve_optimizer_memory(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """Return dummy tensors about as large as the state that the optimizers will make in their first update."""
    sizes = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            copies = sum(bool(group.get(option)) for option in ("momentum", "amsgrad", "centered"))
            if "betas" in group or "rho" in group:  # Adam, Adadelta
                copies += 2
            if "alpha" in group or "lr_decay" in group:  # RMSprop, Adagrad
                copies += 1
            for weight in group["params"]:
                if copies and weight.requires_grad and not weight.is_cpu and not state_of(optimizer).get(weight):
                    sizes[weight] = copies * bytes_of([weight])
    return [torch.empty(size, dtype=torch.uint8, device=weight.device) for weight, size in sizes.items()]


def _off_device(tensor: Tensor) -> Tensor:
    """Return `tensor` on the host if the budget allows, and otherwise as it is."""
    moved = None if tensor.is_cpu else to_host(tensor)
    return tensor if moved is None else moved


class _Offloaded(NamedTuple):
    """A saved tensor whose storage is on the host, with the `as_strided` arguments and the tracer's record of it."""

    storage: Tensor
    device: torch.device
    view: tuple[Any, ...]
    history: Any


class _Offloader:
    """Saved-tensor hooks like `save_on_cpu` that keep to a budget, skip `resident` storages, and copy each once."""

    def __init__(self, resident: set[Any], tracer: Tracer | None) -> None:
        self._resident = resident
        self._tracer = tracer
        self._sent = ByStorage[tuple[Any, weakref.ref[Tensor]]]()

    def pack(self, tensor: Tensor) -> Tensor | _Offloaded:
        """Return a tensor that autograd saves, as a copy on the host if that frees device memory and fits there."""
        movable = is_dense(tensor) and not (tensor.is_cpu or tensor.is_conj() or tensor.is_neg())
        with no_dispatch() if is_dense(tensor) else contextlib.nullcontext():
            copy = self._send(tensor) if movable and tensor.untyped_storage() not in self._resident else None
            if copy is None:
                return tensor.detach()
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return _Offloaded(copy, tensor.device, view, self._tracer and self._tracer.stored(tensor))

    def _send(self, tensor: Tensor) -> Tensor | None:
        """Return a host copy of the tensor's whole storage, reusing one that is current. None if it does not fit."""
        storage, state = tensor.untyped_storage(), (tensor._version, tensor.dtype)
        sent_in, sent = self._sent.get(tensor) or (None, None)
        copy = sent() if sent is not None and sent_in == state else None
        if copy is None:
            copy = to_host(tensor.detach().as_strided([storage.nbytes() // tensor.itemsize], [1], 0))
        if copy is not None:
            self._sent[tensor] = state, weakref.ref(copy)
        return copy

    def unpack(self, packed: Tensor | _Offloaded) -> Tensor:
        """Return the saved tensor on its device, with what the tracer knew of it."""
        if not isinstance(packed, _Offloaded):
            return packed
        with no_dispatch():
            tensor = packed.storage.to(packed.device).as_strided(*packed.view)
        if self._tracer:
            self._tracer.inherit(tensor, packed.history)
        return tensor
