"""The modules that were handed to `AmpGuard` or `diagnose`."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_amp_guard._plan.paths import unwrapped
from lightning_amp_guard._utils.checks import MisuseError


class Backend:
    """Checks the `model` argument of `caller`, which is a module or a dict of them."""

    def __init__(self, caller: str, model: nn.Module | Mapping[str, nn.Module]) -> None:
        self._caller = caller
        self.modules = list(model.values()) if isinstance(model, Mapping) else [model]
        """As the user passed them, with their wrappers."""
        if not self.modules or not all(isinstance(module, nn.Module) for module in self.modules):
            raise TypeError(f"{caller} takes an nn.Module, or a dict of them, got {model!r:.200}.")
        self.root = _joined(model) if isinstance(model, Mapping) else unwrapped(model)
        """The module at which paths start."""
        if (kind := self.device.type) in ("mps", "xla", "meta"):
            raise MisuseError(f"{caller} runs on CUDA and on the CPU, and this model is on {kind}. Move it first.")

    def check_device(self, device: torch.device, witness: Tensor) -> None:
        """Raise if the model has left `device`. It is walked only if `witness`, a weight or a loss, is elsewhere."""
        if witness.device != device and self.device != device:
            raise MisuseError(
                f"The model has left {device}. Build {self._caller} after moving the model to its device."
            )

    @property
    def device(self) -> torch.device:
        """The first device other than the CPU that holds any of the model, or else the CPU."""
        tensors = (tensor for module in self.modules for tensor in (*module.parameters(), *module.buffers()))
        devices = [tensor.device for tensor in tensors]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _joined(modules: Mapping[str, nn.Module]) -> nn.Module:
    """Return a module that has these as its children."""
    if bad := [name for name in modules if not isinstance(name, str) or not name or "." in name]:
        raise ValueError(f"The keys of the dict start module paths, so they are names with no dot, got {bad[0]!r}.")
    root = nn.Module()
    root._modules.update({name: unwrapped(module) for name, module in modules.items()})
    return root
