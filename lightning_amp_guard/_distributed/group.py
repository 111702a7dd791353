"""The processes that train one model together."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Group(Protocol):
    """Every method is a collective: all ranks must call it, in the same order."""

    rank: int
    size: int
    backend: Any
    """The process group of `torch.distributed`. None is the default one."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank. It is cheaper than `gather`."""

    def broadcast(self, value: T) -> T:
        """The value of rank 0."""


class Solo:
    """A single process, which never communicates."""

    rank, size, backend = 0, 1, None

    def gather(self, value: T) -> list[T]:
        return [value]

    def any(self, flag: bool) -> bool:
        return flag

    def broadcast(self, value: T) -> T:
        return value


class TorchGroup:
    """A process group of `torch.distributed`, by default that of all ranks."""

    def __init__(self, device: torch.device, group: Any = None) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._device = device
        self.backend = group

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        with torch.inference_mode(False):  # Gloo writes the results from a thread of its own.
            dist.all_gather_object(values, value, self.backend)
        return values

    def any(self, flag: bool) -> bool:
        with torch.inference_mode(False):
            count = torch.tensor(int(flag), device=self._device)
            dist.all_reduce(count, group=self.backend)
        return bool(count)

    def broadcast(self, value: T) -> T:
        box = [value]
        with torch.inference_mode(False):
            dist.broadcast_object_list(box, group=self.backend, group_src=0)
        return box[0] if self.rank else value


def errors_by_rank(group: Group, error: Exception | None) -> dict[int, str]:
    """What each rank has raised, if anything, as text: an exception may not pickle. A collective."""
    return {rank: text for rank, text in enumerate(group.gather(error and repr(error)[:300])) if text}
