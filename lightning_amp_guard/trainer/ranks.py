"""Keeping the processes of a distributed run in step."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_amp_guard.engine.finding import Finding
from lightning_amp_guard.plan import merge

T = TypeVar("T")


class Ranks:
    """The other processes, if there are any."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.several = trainer.world_size > 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        if not self.several:
            return [value]
        values: list[T] = [value] * self._trainer.world_size
        dist.all_gather_object(values, value)
        return values

    def spread(self, loss: Tensor, others: Sequence[Tensor]) -> Tensor:
        """Make the gradients non-finite if the loss or any of `others` is, so the all-reduce tells every rank."""
        return loss * (1 + 0 * sum(others, loss.detach()))

    def syncing(self, sync: bool) -> contextlib.AbstractContextManager[None]:
        """A context in which a backward pass does, or does not, reduce its gradients across ranks."""
        block = getattr(self._trainer.strategy, "block_backward_sync", None)
        return contextlib.nullcontext() if sync or block is None else block()

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        """The context in which replays run."""
        return contextlib.nullcontext()


def combine(findings: Sequence[Finding]) -> Finding:
    """One verdict from those of all ranks. Ranks that failed only through another's values have found nothing."""
    faults = [finding for finding in findings if finding.cause not in (None, "unknown")]
    if not faults:
        unknown = next((finding for finding in findings if finding.cause), None)
        return unknown or min(findings, key=lambda finding: finding.helps_down_to or 0.0)
    repairable = [finding for finding in faults if finding.repair is not None]
    repairs = [finding.repair for finding in faults if finding.repair is not None]
    if len(repairs) == 1:
        return repairable[0]
    if repairs:
        plan, scale = merge(*(repair.plan for repair in repairs)), min(repair.scale for repair in repairs)
        error = max(repair.error for repair in repairs)
        share = min(repair.half_flop_share for repair in repairs)
        return replace(
            repairable[0], repair=replace(repairs[0], plan=plan, scale=scale, error=error, half_flop_share=share)
        )
    parts = [finding.bad_parts for finding in faults if finding.bad_parts is not None]
    return replace(faults[0], bad_parts=frozenset().union(*parts) if len(parts) == len(faults) else None)
