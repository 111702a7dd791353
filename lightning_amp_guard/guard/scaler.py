"""Loss scaling: a real GradScaler for the tensors, and a `LossScale` on the host for the decisions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_amp_guard.base.tensors import local
from lightning_amp_guard.guard.loss_scale import LossScale
from lightning_amp_guard.guard.options import Options
from lightning_amp_guard.integrations import private


class Scaling:
    """Keeps the two in step. Users' code that reaches for `trainer.scaler` finds what it expects."""

    def __init__(self, options: Options) -> None:
        self.policy = LossScale(
            value=float(options.init_scale),
            growth_factor=float(options.growth_factor),
            backoff_factor=float(options.backoff_factor),
            growth_interval=options.growth_interval,
            minimum=float(options.min_scale),
        )
        self.place(torch.device("cpu"))

    def place(self, device: torch.device) -> None:
        self.device = device
        self.scaler = GradScaler(device.type)
        self.scaler.load_state_dict(self.state_dict())

    @property
    def value(self) -> float:
        return self.policy.value

    @property
    def tensor(self) -> Tensor:
        return private.scale_tensor(self.scaler, self.device)

    def observe(self, value: float) -> None:
        """Adopt the scale that was read from the device, where the user may have set it."""
        if value != self.policy.value:
            self.policy = self.policy._replace(value=value)

    def adopt(self, policy: LossScale, pending: Iterable[Tensor] = ()) -> None:
        """Move to `policy`. The gradients of the `pending` weights carry the old scale, and are brought along."""
        if policy.value != self.policy.value:
            self.tensor.fill_(policy.value)
            _multiply(pending, policy.value / self.policy.value)
        self.policy = policy

    def unscale(self, optimizer: Optimizer) -> list[Tensor]:
        _ = self.tensor
        return private.unscale(self.scaler, optimizer)

    def rescale(self, weights: Iterable[Tensor], found_inf: list[Tensor]) -> None:
        """Undo `unscale`. Gradients that had overflowed become non-finite again, even if they were clipped since."""
        overflowed = torch.stack([flag.to(self.device) for flag in found_inf]).amax()
        _multiply(weights, self.tensor / (1 - overflowed))

    def state_dict(self) -> dict[str, Any]:
        """In GradScaler's own format."""
        policy = self.policy
        return {
            "scale": policy.value,
            "growth_factor": policy.growth_factor,
            "backoff_factor": policy.backoff_factor,
            "growth_interval": policy.growth_interval,
            "_growth_tracker": policy.clean_steps,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the scale and its progress towards growth. The settings stay those that the user gave this run."""
        self.adopt(self.policy.reset_to(float(state["scale"]))._replace(clean_steps=int(state["_growth_tracker"])))


def _multiply(weights: Iterable[Tensor], factor: float | Tensor) -> None:
    gradients = [local(weight.grad.detach()) for weight in weights if weight.grad is not None]
    if gradients:
        torch._foreach_mul_(gradients, factor)
