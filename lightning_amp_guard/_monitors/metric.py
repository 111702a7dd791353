"""From the device's summary of a step, across ranks, to one `ModuleRange` for each module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_amp_guard._monitors import recorder as ranges

_FIRST_SCALE_BITS = 16  # GradScaler starts at 2^16.
_FEW_MODULES = 40
_TURNS = 11  # A prime, so that the turns do not fall in with the pattern of a model's blocks.
_LITTLE_HEADROOM = 4


@dataclass(frozen=True)
class Range:
    """The values that one module put out in one step, or their gradients."""

    peak: float
    """The largest finite magnitude, masks aside."""
    exposed: bool
    """Whether fp16's limits apply: the values are in fp16, or would be in a run under fp16 autocast."""
    finite: bool
    """False if there was NaN or +inf."""
    underflow_share: float
    """The share of the values, true zeros aside, that are too small for fp16 to hold in full."""

    @property
    def headroom(self) -> float:
        """Bits between the peak and 65504. Negative past that limit, and at most zero if not `finite`."""
        bits = ranges.headroom(self.peak)
        return bits if self.finite else min(bits, 0.0)


@dataclass(frozen=True)
class ModuleRange:
    activation: Range
    gradient: Range | None
    """As backward computed it, so multiplied by the loss scale. None if no gradient arrived."""


@dataclass(frozen=True)
class Sample:
    """The ranges of one step. `highs` and `counts` are as `RangeRecorder.summarize` gives them."""

    modules: dict[str, ModuleRange]
    channels: dict[str, int]
    highs: np.ndarray
    counts: np.ndarray
    paths: Sequence[str]
    turn: int
    """How many samples in a row have built on one another."""

    def exponents(self, path: str, *, gradient: bool) -> list[int]:
        """Return how many of the sampled values have each exponent, from `ranges.LOWEST_EXPONENT` up."""
        return self.counts[self.channels[path] + gradient, : ranges.EXPONENTS].tolist()


class RangeMetric(Metric):
    """Accumulates what `RangeRecorder.summarize` returns. `compute()` gives one table, the same on all ranks."""

    full_state_update = False
    highs: Tensor
    counts: Tensor

    def __init__(self, channels: int, device: torch.device, *, distributed: bool, group: Any = None) -> None:
        super().__init__(
            dist_sync_fn=_reduce, sync_on_compute=distributed, compute_with_cache=False, process_group=group
        )
        highs, counts = ranges.blank(channels, device)
        self.add_state("highs", highs, dist_reduce_fx="max")
        self.add_state("counts", counts, dist_reduce_fx="sum")

    def update(self, highs: Tensor, counts: Tensor) -> None:
        self.highs = torch.maximum(self.highs, highs)
        self.counts = self.counts + counts

    def compute(self) -> Tensor:
        return torch.cat([self.highs, self.counts.float()], 1)


def _reduce(state: Tensor, group: Any = None) -> list[Tensor]:
    """All-reduce one state. The default would gather every rank's, and first read their shapes back to the host."""
    operation = torch.distributed.ReduceOp.MAX if state.is_floating_point() else torch.distributed.ReduceOp.SUM
    reduced = state.clone()
    torch.distributed.all_reduce(reduced, operation, group=group)
    return [reduced]


def detailed_after(earlier: Sample | None, paths: Sequence[str]) -> list[bool]:
    """Return for each path whether the next sample records it in full. Gradients change slowly, so most take turns."""
    if earlier is None or earlier.paths != paths or len(earlier.modules) <= _FEW_MODULES:
        return [True] * len(paths)
    resting = {
        path
        for index, (path, entry) in enumerate(earlier.modules.items())
        if (index - earlier.turn) % _TURNS
        and not earlier.highs[earlier.channels[path], ranges.MASKED] > 0  # It takes a sample to tell a mask.
        and not (entry.activation.exposed and entry.activation.headroom < _LITTLE_HEADROOM)
        and not (entry.gradient and entry.gradient.exposed and entry.gradient.underflow_share >= 0.5)
    }
    return [path not in resting for path in paths]


def read_sample(
    table: Tensor, paths: Sequence[str], *, scaled: bool, earlier: Sample | None = None, detailed: Sequence[bool] = ()
) -> Sample:
    """Bring `RangeMetric.compute()` to the host. `scaled` says whether the run has a loss scale.

    For a module that was not `detailed`, all but its output's extremes stay as they were in the `earlier` sample.
    """
    host = table.cpu().numpy()
    highs, counts = host[:, :4].copy(), host[:, 4:].astype(np.int64)
    if earlier is not None and not all(detailed):
        resting = ~np.array(detailed)
        highs[1::2][resting] = earlier.highs[1::2][resting]
        counts[resting.repeat(2)] = earlier.counts[resting.repeat(2)]
    exposed = highs[:, ranges.EXPOSED_PEAK] >= 0
    peaks = np.where(exposed, highs[:, ranges.EXPOSED_PEAK], highs[:, ranges.OTHER_PEAK])
    finite = highs[:, ranges.NON_FINITE] <= 0

    # Whether gradients would underflow in fp16 depends on the scale that a GradScaler would find for them.
    largest_gradient = float(peaks[1::2][exposed[1::2]].max(initial=0))
    scale_bits = 0 if scaled else min(_FIRST_SCALE_BITS, max(0, int(ranges.headroom(largest_gradient))))
    shares = np.empty(len(host))
    shares[0::2] = _underflow_shares(counts[0::2], 0)
    shares[1::2] = _underflow_shares(counts[1::2], scale_bits)
    # An output of all zeros is common enough. An fp16 gradient of all zeros has most likely underflowed whole.
    shares[1::2][(peaks[1::2] == 0) & (counts[1::2, ranges.ZEROS] > 0)] = 1.0

    rows = list(zip(peaks.tolist(), exposed.tolist(), finite.tolist(), shares.tolist(), strict=True))
    modules, channels = {}, {}
    for channel, path in zip(range(0, len(rows), 2), paths, strict=True):
        activation, gradient = rows[channel], rows[channel + 1]
        if activation[0] >= 0:
            modules[path] = ModuleRange(Range(*activation), Range(*gradient) if gradient[0] >= 0 else None)
            channels[path] = channel
    return Sample(modules, channels, highs, counts, paths, earlier.turn + 1 if earlier else 0)


def _underflow_shares(counts: np.ndarray, scale_bits: int) -> np.ndarray:
    """Return for each row the share of values too small for fp16, once they are scaled by `2**scale_bits`."""
    small = counts[:, : ranges.SMALLEST_NORMAL_EXPONENT - scale_bits - ranges.LOWEST_EXPONENT].sum(1)
    nonzero = counts[:, : ranges.EXPONENTS].sum(1)
    # In fp16, a value that underflowed looks like one of ReLU's zeros. The company it keeps tells them apart.
    flushed = np.where(2 * small > nonzero, counts[:, ranges.ZEROS], 0)
    return (small + flushed) / np.maximum(nonzero + flushed, 1)
