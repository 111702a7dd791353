"""Scaling and unscaling tensors. What the scale should be is `LossScale`'s business."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_amp_guard._run.loss_scale import LossScale
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tensors import found_inf_in, gradients_of, hold, multiply_gradients, weights_of
from lightning_amp_guard._utils.torch_private import (
    SCALE,
    check_and_unscale_,
    foreach_add_,
    start_scaling,
    take_found_inf,
    unscaled_in,
)

_kind_of = operator.attrgetter("__class__", "dtype", "layout", "device", "requires_grad")


class Scaler:
    """Wraps a real `GradScaler`, so that users' code which reaches for one finds what it expects."""

    _inverse: tuple[Any, Tensor] | None = None

    def __init__(self, device: torch.device, scale: LossScale) -> None:
        self.value = scale.value
        """The scale as it was last set or read."""
        self.is_hidden = False
        """Whether users' code now finds true gradients and a scale of 1. See `hide`."""
        self.reaches_loss = False
        """Whether shadows have shown the loss itself to depend on the loss scale, as a gradient penalty may."""
        self.widen: Callable[[], None] = lambda: None
        """Stores in fp32 the weights that have turned to fp16, whose gradients cannot be unscaled."""
        self.grad_scaler = GradScaler(device.type)
        self.grad_scaler.load_state_dict(scale.to_record())
        self._device = device
        self._usual = {(Tensor, torch.float32, torch.strided, device, False)}
        self._fixed = scale.is_fixed
        self._last_flag: Tensor | None = None
        self._clear_flag: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        """The scale on the device. It is the `GradScaler`'s own tensor, which users' code may replace."""
        if (scale := getattr(self.grad_scaler, SCALE)) is None:
            with torch.inference_mode(False):
                scale = start_scaling(self.grad_scaler, self._device)
        return scale

    def scale(self, loss: Tensor) -> Tensor:
        """Return `loss` times the scale, as `GradScaler.scale` does."""
        scale = self.tensor
        return loss * (scale if scale.device == loss.device else scale.to(loss.device, non_blocking=True))

    def set(self, value: float, pending: Iterable[Tensor] = ()) -> None:
        """The gradients of the `pending` weights carry the old scale, and are brought along."""
        before, self.value = self.carried, value
        self._bring_along(pending, before)

    @property
    def carried(self) -> float:
        """The scale that gradients have now, and that the `GradScaler` tells."""
        return 1.0 if self.is_hidden else self.value

    def hide(self, leaves: Collection[Tensor]) -> None:
        """Unscale the gradients of `leaves`, and have the `GradScaler` tell a scale of 1 except inside `shown`."""
        before, self.is_hidden = self.carried, True
        self._bring_along(leaves, before)
        if gradients := gradients_of(leaves):
            foreach_add_(gradients, gradients, alpha=0)  # inf becomes NaN, which no clipping hides.

    @contextlib.contextmanager
    def shown(self, leaves: Collection[Tensor]) -> Iterator[None]:
        """A context in which the gradients of `leaves` carry the scale, for a scaler that `is_hidden`."""
        self.is_hidden = False
        self._bring_along(leaves, 1.0)
        try:
            yield
        finally:
            self.hide(leaves)

    def _bring_along(self, weights: Iterable[Tensor], before: float) -> None:
        """Give the `GradScaler` and the gradients of `weights` the scale that is `carried`, in place of `before`."""
        if self.carried != before:
            self.tensor.data.fill_(self.carried)  # A loss that awaits its backward pass has saved the tensor.
            multiply_gradients(weights, self.carried / before)

    def unscale(self, optimizer: Optimizer) -> list[Tensor]:
        """Unscale the gradients, unless the user has. Returns a flag for each device: 1 if any is not finite."""
        if found_inf := take_found_inf(self.grad_scaler, optimizer):
            return found_inf
        weights, scale = weights_of(optimizer), self.tensor
        if self.is_hidden:
            scale.data.fill_(1.0)  # The user's `update` may have moved it.
        gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        if set(map(_kind_of, gradients)) == self._usual:
            return [self._unscale_usual(gradients, scale)]
        if self._fixed and any(weight.dtype in HALF for weight in weights):
            return found_inf_in(gradients_of(weights))  # Without a scale there is no need for fp32 weights.
        if any(gradient.dtype is torch.float16 for gradient in gradients):
            self.widen()
        if any(map(Tensor.is_complex, weights)):  # GradScaler's kernel takes only real numbers.
            optimizer = SimpleNamespace(param_groups=[{"params": list(map(_as_real, weights))}])  # type: ignore[assignment]
        self.grad_scaler.unscale_(optimizer)
        return take_found_inf(self.grad_scaler, optimizer)

    def note_clear(self, found_inf: list[Tensor]) -> None:
        """Note that these flags from `unscale` have been read as 0, so that the next call need not make one."""
        if found_inf and found_inf[-1] is self._last_flag:
            self._clear_flag = self._last_flag

    def overflowed(self, *optimizers: Optimizer) -> bool:
        """Unscale the gradients, and return whether any is not finite. It waits for the device."""
        return any(hold([flag for optimizer in optimizers for flag in self.unscale(optimizer)]))

    def reading_one(self) -> contextlib.AbstractContextManager[None]:
        """A context in which users' code finds a scale of 1. Unlike `set`, it is safe inside a backward pass."""
        return patched(self.grad_scaler, **{SCALE: torch.ones_like(self.tensor)})

    @property
    def is_driven(self) -> bool:
        """Whether the user has called `unscale_` or `step` for any optimizer, and that has had no update since."""
        return bool(unscaled_in(self.grad_scaler))

    def has_unscaled(self, optimizer: Optimizer) -> bool:
        """Whether the user has called `unscale_` for this optimizer since its last update."""
        return id(optimizer) in unscaled_in(self.grad_scaler)

    def _unscale_usual(self, gradients: list[Tensor], scale: Tensor) -> Tensor:
        """GradScaler's kernel, without the seven others that it launches first."""
        key = id(scale), scale._version, self.value, self.is_hidden
        if self._inverse is None or self._inverse[0] != key:
            self._inverse = key, scale.double().reciprocal().float()
        found_inf = torch.zeros_like(scale) if self._clear_flag is None else self._clear_flag
        self._last_flag, self._clear_flag = found_inf, None
        check_and_unscale_(gradients, found_inf, self._inverse[1])
        return found_inf

    def rescale(self, weights: Iterable[Tensor], found_inf: list[Tensor]) -> None:
        """Undo `unscale`. Gradients that had overflowed become non-finite again, even if they were clipped since."""
        overflowed = torch.stack([flag.to(self._device) for flag in found_inf]).amax()
        multiply_gradients(weights, self.tensor / (1 - overflowed))


def _as_real(weight: Tensor) -> Tensor:
    """A stand-in for a complex weight, whose gradient is a view of the real one."""
    if not weight.is_complex() or weight.grad is None:
        return weight
    weight.grad = weight.grad.resolve_conj()
    real = torch.view_as_real(weight.detach())
    real.grad = torch.view_as_real(weight.grad)
    return real
