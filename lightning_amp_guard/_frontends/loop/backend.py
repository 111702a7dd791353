"""The modules that were handed to `AmpGuard` or `diagnose`, and the DDP, FSDP2 or Fabric that they run under."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Wrapper, is_sharded
from lightning_amp_guard._plan.paths import unwrapped
from lightning_amp_guard._rollback.kinds import same_items
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tree import map_tensors


class Backend:
    """Checks the `model` argument of `caller`, which is a module or a dict of them.

    `fabric` is the Fabric that has set them up, if one has.
    """

    def __init__(self, caller: str, model: nn.Module | Mapping[str, nn.Module], fabric: Any = None) -> None:
        self.fabric = fabric
        self.modules = list(model.values()) if isinstance(model, Mapping) else [model]
        """As the user passed them, with their wrappers."""
        if not self.modules or not all(isinstance(module, nn.Module) for module in self.modules):
            raise TypeError(f"{caller} takes an nn.Module, or a dict of them, got {model!r:.200}.")
        self.root = _joined(model) if isinstance(model, Mapping) else unwrapped(model)
        """The module at which paths start."""
        if (kind := self.device.type) in ("mps", "xla", "meta"):
            raise MisuseError(f"{caller} runs on CUDA and on the CPU, and this model is on {kind}. Move it first.")
        parts = dict.fromkeys(part for module in self.modules for part in module.modules())
        self.replicas = [part for part in parts if isinstance(part, DistributedDataParallel)]
        self.sharded = any(map(is_sharded, self.modules))
        self._tables: list[Any] = []
        self._entries: list[Any] = []
        self._weights: list[Tensor] = []

    def weights(self) -> list[Tensor]:
        """Return the root's parameters. It is walked again only if a parameter or a module has come or gone."""
        if not self._tables or not same_items(list(chain.from_iterable(self._tables)), self._entries):
            parts = self.root.modules()
            self._tables = [table.values() for part in parts for table in (part._parameters, part._modules)]
            self._entries = list(chain.from_iterable(self._tables))
            self._weights = list(self.root.parameters())
        return self._weights

    @property
    def device(self) -> torch.device:
        """The first device other than the CPU that holds any of the model, or else the CPU."""
        tensors = (tensor for module in self.modules for tensor in (*module.parameters(), *module.buffers()))
        devices = [tensor.device for tensor in tensors]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def ranks(self, wrapper: Wrapper | None = None) -> Ranks:
        """Return the processes that train these modules."""
        if self.fabric is not None:
            return Ranks.of(self.fabric.world_size, self.fabric.device, wrapper)
        group = self.replicas[0].process_group if self.replicas else None
        size = torch.distributed.get_world_size(group) if self.replicas or self.sharded else 1
        return Ranks.of(size, self.device, wrapper, group)

    @contextlib.contextmanager
    def unreplicated(self) -> Iterator[None]:
        """A context in which calling a DDP wrapper only calls its module, so that a replay leaves its state alone."""
        with contextlib.ExitStack() as stack:
            for replica in self.replicas:
                stack.enter_context(patched(replica, forward=functools.partial(_call_inside, replica)))
            yield


def _call_inside(replica: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if replica.device_ids:
        args, kwargs = map_tensors(lambda tensor: tensor.to(replica.device), (args, kwargs))
    return replica.module(*args, **kwargs)


def _joined(modules: Mapping[str, nn.Module]) -> nn.Module:
    """Return a module that has these as its children."""
    if bad := [name for name in modules if not isinstance(name, str) or not name or "." in name]:
        raise ValueError(f"The keys of the dict start module paths, so they are names with no dot, got {bad[0]!r}.")
    root = nn.Module()
    root._modules.update({name: unwrapped(module) for name, module in modules.items()})
    return root
