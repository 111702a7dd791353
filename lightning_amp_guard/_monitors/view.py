"""What the monitors know of a run, whichever front end it is under."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from lightning_amp_guard._incident import Incident
from lightning_amp_guard._monitors.board import Board
from lightning_amp_guard._monitors.recorder import AllReduce


class Advisor(NamedTuple):
    """What a monitor can ask the guard to do. Every rank must make the same calls."""

    audit_soon: Callable[[], None]
    request_promotion: Callable[[Mapping[str, float]], None]
    """Takes the modules that are short of headroom, each with the peak of its output."""


class RunView(NamedTuple):
    """A run as it stands. A front end makes one only when there is something to sample or to write."""

    board: Board
    model: nn.Module
    device: torch.device
    step: int
    all_reduce: AllReduce
    optimizers: int = 1
    """How many share a loss scale."""
    exposed: tuple[torch.dtype, ...] = (torch.float16,)
    """The dtypes of the tensors that are in fp16, or would be if the run were under fp16 autocast."""
    dtype: str = "fp16"
    """What the run computes in: `"fp16"`, `"bf16"`, `"fp32"` or `"fp64"`."""
    detects: bool = True
    """Whether a guard or a `NonFiniteDetector` checks each update. Its findings are the `incidents`."""
    incidents: Sequence[Incident] = ()
    handle: str | None = None
    """The expression that gives the user the guard. This and the rest keep their defaults if there is no guard."""
    advisor: Advisor | None = None
    half_flop_share: float | None = None

    @property
    def guarded_precision(self) -> str:
        """The argument that would put a stock run under the guard, in the 16-bit dtype that it has."""
        return 'precision="guarded-bf16"' if self.dtype == "bf16" else 'precision="guarded16"'
