"""What `AmpGuard` takes from Lightning Fabric."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Wrapper
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.loggers import LoggerWriter, folder_of
from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._monitors.board import Writer


class FabricBackend(Backend):
    def __init__(self, modules: Iterable[nn.Module], fabric: Any) -> None:
        if not hasattr(fabric, "no_backward_sync"):
            raise TypeError(f"fabric must be the Fabric that set up the model, got {fabric!r}.")
        precision, strategy = fabric.strategy.precision.precision, type(fabric.strategy)
        if private.manages_precision(fabric.strategy):
            raise ValueError(f"AmpGuard cannot be used with {strategy.__name__}, which manages precision itself.")
        if precision != "32-true":
            raise ValueError(
                f"This Fabric has precision={precision!r}, and AmpGuard does the autocast and the loss scaling itself. "
                "Build Fabric with no precision."
            )
        self._fabric = fabric
        super().__init__(modules)
        self._set_up = [
            part
            for module in self.modules
            for part in module.modules()
            if private.fabric_forward_module(part) is not None
        ]

    def unwrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return private.fabric_optimizer(optimizer)

    def ranks(self, wrapper: Wrapper | None = None) -> Ranks:
        return Ranks.of(self._fabric.world_size, self._fabric.device, wrapper)

    def backward(self, loss: Tensor) -> None:
        self._fabric.backward(loss)

    def no_sync(self, wrapper: nn.Module) -> contextlib.AbstractContextManager[Any]:
        outer = next((module for module in self._set_up if private.fabric_forward_module(module) is wrapper), None)
        return super().no_sync(wrapper) if outer is None else self._fabric.no_backward_sync(outer)

    def writers(self) -> list[Writer]:
        return list(map(LoggerWriter, self._fabric.loggers))

    def folder(self) -> str | None:
        return next(filter(None, map(folder_of, self._fabric.loggers)), None)


def backend_for(modules: Iterable[nn.Module], fabric: Any) -> Backend:
    if fabric is not None:
        return FabricBackend(modules, fabric)
    backend = Backend(modules)
    if any(private.fabric_forward_module(part) is not None for module in backend.modules for part in module.modules()):
        raise ValueError("This model was set up by Fabric. Pass that too, as AmpGuard(model, fabric=fabric).")
    return backend
