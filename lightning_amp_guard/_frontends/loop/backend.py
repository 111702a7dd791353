"""What a hand-written loop runs on: plain PyTorch, with or without DDP."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Wrapper, is_sharded
from lightning_amp_guard._monitors.board import Writer
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tree import map_tensors


class Backend:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = list(modules)
        """As the user passed them, with their wrappers."""
        parts = dict.fromkeys(part for module in self.modules for part in module.modules())
        self.replicas = [part for part in parts if isinstance(part, DistributedDataParallel)]
        self.sharded = any(map(is_sharded, self.modules))

    def unwrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return optimizer

    @property
    def device(self) -> torch.device:
        tensors = (tensor for module in self.modules for tensor in (*module.parameters(), *module.buffers()))
        devices = [tensor.device for tensor in tensors]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def ranks(self, wrapper: Wrapper | None = None) -> Ranks:
        """Return the processes that train these modules."""
        group = self.replicas[0].process_group if self.replicas else None
        size = torch.distributed.get_world_size(group) if self.replicas or self.sharded else 1
        return Ranks.of(size, self.device, wrapper, group)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def no_sync(self, wrapper: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """A context in which a DDP wrapper does not reduce its gradients."""
        assert isinstance(wrapper, DistributedDataParallel)
        return wrapper.no_sync()

    @contextlib.contextmanager
    def unreplicated(self) -> Iterator[None]:
        """A context in which calling a DDP wrapper only calls its module, so that a replay leaves its state alone."""
        with contextlib.ExitStack() as stack:
            for replica in self.replicas:
                stack.enter_context(patched(replica, forward=functools.partial(_call_inside, replica)))
            yield

    def writers(self) -> list[Writer]:
        """Where the framework's own logs go."""
        return []

    def folder(self) -> str | None:
        return None


def _call_inside(replica: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if replica.device_ids:
        args, kwargs = map_tensors(lambda tensor: tensor.to(replica.device), (args, kwargs))
    return replica.module(*args, **kwargs)


def root_of(modules: dict[str, nn.Module], several: bool) -> nn.Module:
    """The module at which paths start."""
    if not several:
        return modules[""]
    if bad := [name for name in modules if not isinstance(name, str) or not name or "." in name]:
        raise ValueError(f"The keys of the dict start module paths, so they are names with no dot, got {bad[0]!r}.")
    root = nn.Module()
    root._modules.update(modules)
    return root
