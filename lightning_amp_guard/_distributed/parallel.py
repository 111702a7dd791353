"""The DDP and FSDP2 wrappers of a model that no framework manages."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Combined, Replicated, Sharded, Wrapper, is_sharded
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.torch_private.ddp import has_join
from lightning_amp_guard._utils.tree import map_tensors


class Parallel:
    """Finds the wrappers among `modules`. `world_size` is that of the launcher, if one has started the processes."""

    def __init__(self, modules: Sequence[nn.Module], device: torch.device, world_size: int | None = None) -> None:
        whole = nn.ModuleList(modules)
        ddps = [part for part in whole.modules() if isinstance(part, DistributedDataParallel)]
        sharded = Sharded(whole) if is_sharded(whole) else None
        group = ddps[0].process_group if ddps and world_size is None else None
        size = world_size or (torch.distributed.get_world_size(group) if ddps or sharded else 1)
        self._ranks_around = functools.partial(Ranks.of, size, device, process_group=group)
        self._replicas = {ddp: Replicated(ddp, size) for ddp in ddps}
        self.ranks = self._ranks_around(sharded)
        """The processes, for a call that bypasses DDP."""
        self.wrappers: list[Wrapper] = [*filter(None, [sharded]), *self._replicas.values()]

    def reducing(self, weights: Sequence[Tensor]) -> tuple[DistributedDataParallel, ...]:
        """Return the DDP wrappers that hold any of `weights`."""
        return tuple(ddp for ddp, replica in self._replicas.items() if any(map(replica.holds, weights)))

    def may_be_uneven(self) -> bool:
        """Return whether DDP's `join()` has been used. A rank that has joined answers only DDP's own collectives."""
        return any(map(has_join, self._replicas))

    def may_reduce_by_hand(self) -> bool:
        """Return whether there are other ranks, and no wrapper says which gradients they share."""
        has_group = not self.wrappers and torch.distributed.is_available() and torch.distributed.is_initialized()
        return has_group and torch.distributed.get_world_size() > 1

    def ranks_of(self, reducing: Sequence[DistributedDataParallel]) -> Ranks:
        """Return the processes, for a step whose gradients these wrappers reduce."""
        parts = [self._replicas[ddp] for ddp in reducing]
        return self._ranks_around(Combined(parts) if len(parts) > 1 else parts[0] if parts else self.ranks.wrapper)

    @contextlib.contextmanager
    def syncing(self, reducing: Sequence[DistributedDataParallel], *, is_last: bool) -> Iterator[None]:
        """A context in which only these wrappers reduce gradients, and only if the micro-batch `is_last`."""
        with contextlib.ExitStack() as stack:
            for ddp in self._replicas:
                if not is_last or ddp not in reducing:
                    stack.enter_context(ddp.no_sync())
                if ddp not in reducing:
                    stack.enter_context(ddp.register_forward_hook(_go_on_broadcasting))
            yield

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """A context in which calling a DDP wrapper only calls its module, so that a replay leaves its state alone."""
        with contextlib.ExitStack() as stack:
            for ddp in self._replicas:
                stack.enter_context(patched(ddp, forward=functools.partial(_call_inside, ddp)))
            yield


def _call_inside(ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if ddp.device_ids:
        args, kwargs = map_tensors(lambda tensor: tensor.to(ddp.device), (args, kwargs))
    return ddp.module(*args, **kwargs)


def _go_on_broadcasting(ddp: Any, *_: Any) -> None:
    """Under `no_sync` DDP would also stop broadcasting its buffers, which it does not in a stock loop."""
    ddp.require_forward_param_sync = torch.is_grad_enabled()
