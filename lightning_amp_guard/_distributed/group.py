"""The collectives that the guard makes. Code outside this folder reaches them through `Ranks`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.torch_private import timeout_of

T = TypeVar("T")


class Group:
    """The processes of `process_group`, by default all of them. Without a `device` it is this process alone.

    Every method is a collective: all ranks must call it, in the same order. A single process never communicates.
    """

    def __init__(self, device: torch.device | None = None, process_group: Any = None) -> None:
        self.rank = 0 if device is None else dist.get_rank(process_group)
        self.size = 1 if device is None else dist.get_world_size(process_group)
        self.process_group = process_group
        self._device = device

    @property
    def timeout(self) -> float:
        """For how many seconds a rank waits for the others. It sends nothing."""
        with ignoring(AttributeError, RuntimeError):  # Not every backend tells.
            return math.inf if self._device is None else timeout_of(self.process_group, self._device)
        return math.inf

    @contextlib.contextmanager
    def _sending_objects(self) -> Iterator[None]:
        """A context for a collective that pickles Python objects."""
        # NCCL sends objects from the current GPU, which a plain loop may never have set.
        on_gpu = self._device is not None and self._device.type == "cuda"
        # Gloo writes the results from a thread of its own.
        with torch.cuda.device(self._device) if on_gpu else contextlib.nullcontext(), torch.inference_mode(False):
            yield

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            with self._sending_objects():
                dist.all_gather_object(values, value, self.process_group)
        return values

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank. It is cheaper than `gather`."""
        if self.size == 1:
            return flag
        with torch.inference_mode(False):
            count = torch.tensor(int(flag), device=self._device)
            dist.all_reduce(count, group=self.process_group)
        return bool(count)

    def all_reduce(self, tensor: torch.Tensor, operation: Any) -> torch.Tensor:
        """Return the `ReduceOp` of all ranks' tensors, as a new one on the device. The host does not wait."""
        if self.size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor, operation, group=self.process_group)
        return tensor

    def broadcast(self, value: T) -> T:
        """Return the value of rank 0."""
        box = [value]
        if self.size > 1:
            with self._sending_objects():
                dist.broadcast_object_list(box, group=self.process_group, group_src=0)
        return box[0] if self.rank else value

    def errors(self, error: Exception | None) -> dict[int, str]:
        """Return what each rank has raised, if anything, as text: an exception may not pickle."""
        return {rank: text for rank, text in enumerate(self.gather(error and repr(error)[:300])) if text}
