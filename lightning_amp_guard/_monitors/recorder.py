"""How much of fp16's range the tensors of one step use: from the device, across ranks, to a `ModuleRange` each.

A tensor is read once in full, for its extremes. All else comes from a few hundred of its values, and is worked out
for all tensors together when the step is over. Only `read_sample` reads from the device.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_amp_guard._utils.formats import CERTAIN, FP16, is_mask
from lightning_amp_guard._utils.tensors import as_real, current_stream, in_memory_order, local, sample

SMALLEST_NORMAL_EXPONENT = -14
LOWEST_EXPONENT = -56  # Under a loss scale of 2^16, this is still 26 bits below fp16's normal numbers.
EXPONENTS = 88
VALUES_PER_TENSOR = 256

# The columns of `highs`. A peak is -1 where there was no such tensor.
EXPOSED_PEAK, OTHER_PEAK, NON_FINITE, MASKED = range(4)
# `counts` has a column for each exponent, and then one for the zeros of fp16 tensors.
ZEROS = EXPONENTS

_ROW = 2 + VALUES_PER_TENSOR
_ROWS_PER_BLOCK = 128
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_FIRST_SCALE_BITS = 16  # GradScaler starts at 2^16.
_FEW_MODULES = 40
_TURNS = 11  # A prime, so that the turns do not fall in with the pattern of a model's blocks.
_LITTLE_HEADROOM = 4

AllReduce = Callable[[Tensor, Any], Tensor]
"""Takes a tensor and a `ReduceOp`, and returns the result over all ranks. A collective."""


@dataclass
class _Block:
    """Memory for the sketches of some tensors of one dtype. A row is a minimum, a maximum, and a sample.

    Small tensors kept among a step's large ones would fragment the heap, which can cost more than the measuring.
    """

    rows: Tensor
    facts: list[tuple[int, bool, int]]
    """For each row in use: its channel, whether it is exposed, and the size of its sample."""


class RangeRecorder:
    """Collects tensors into numbered channels.

    Args:
        channels: How many there are.
        exposed: The dtypes whose tensors are, or would be, subject to fp16's limits.
    """

    def __init__(self, channels: int, exposed: Collection[torch.dtype]) -> None:
        self._channels = channels
        self._exposed = exposed
        self._blocks: dict[tuple[torch.device, torch.dtype, Any], list[_Block]] = {}

    def record(self, channel: int, tensor: Tensor, *, only_extremes: bool = False) -> None:
        """Store the extremes of `tensor` and, unless `only_extremes`, a sample of it. It does not wait."""
        flat = _flat_reals(tensor.detach())
        if flat is None:
            return
        block, sampled = self._block_for(flat), 0
        start = len(block.facts) * _ROW
        torch.aminmax(flat, out=(block.rows.as_strided((), (), start), block.rows.as_strided((), (), start + 1)))
        if not only_extremes:
            values = sample(flat, VALUES_PER_TENSOR)
            sampled = block.rows.as_strided(values.shape, (1,), start + 2).copy_(values).numel()
        # Autocast leaves reductions in fp32, so a lone number such as a summed loss would not be in fp16.
        exposed = flat.dtype in self._exposed and (tensor.dim() > 0 or flat.dtype.itemsize == 2)
        block.facts.append((channel, exposed, sampled))

    def summarize(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return `highs` and `counts`, with a row for each channel. Ranks combine them by maximum and by sum."""
        highs, counts = blank(self._channels, device)
        blocks = [block for alike in self._blocks.values() for block in alike]
        self._blocks = {}
        if blocks:
            rows = [block.rows.narrow(0, 0, len(block.facts)).to(device, torch.float32) for block in blocks]
            facts = [(*fact, block.rows.dtype is torch.float16) for block in blocks for fact in block.facts]
            _add(torch.cat(rows), torch.tensor(facts, dtype=torch.int64, device=device).view(-1, 4), highs, counts)
        return highs, counts

    def channels_in(self, dtype: torch.dtype) -> set[int]:
        """Return the channels that have got a tensor of `dtype` since the last summary."""
        blocks = (block for alike in self._blocks.values() for block in alike if block.rows.dtype is dtype)
        return {channel for block in blocks for channel, _, _ in block.facts}

    def _block_for(self, flat: Tensor) -> _Block:
        """Return a block with a free row, for this tensor's device and dtype and for the current stream."""
        blocks = self._blocks.setdefault((flat.device, flat.dtype, current_stream(flat.device)), [])
        if not blocks or len(blocks[-1].facts) == _ROWS_PER_BLOCK:
            with torch.inference_mode(False):
                blocks.append(_Block(torch.zeros(_ROWS_PER_BLOCK, _ROW, dtype=flat.dtype, device=flat.device), []))
        return blocks[-1]


def blank(channels: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the summary of no tensors."""
    return (
        torch.full((channels, 4), -1.0, dtype=torch.float32, device=device),
        torch.zeros((channels, EXPONENTS + 1), dtype=torch.int32, device=device),
    )


def headroom(peak: float) -> float:
    """Return how many times `peak` can double before fp16 overflows. The most is 40, which spans all of fp16."""
    return math.log2(FP16.largest / max(peak, FP16.largest * 2.0**-40))


def _flat_reals(tensor: Tensor) -> Tensor | None:
    """Return this rank's stored floating-point numbers in one dimension, without a copy where the layout allows."""
    tensor = local(tensor)  # Reducing a DTensor would communicate.
    if tensor.is_nested or tensor.layout is not torch.strided:
        tensor = tensor.values()
    tensor = as_real(tensor)
    if tensor.dtype not in _DTYPES or tensor.is_meta or tensor.numel() == 0:
        return None
    if not tensor.is_contiguous():
        # An expanded dimension only repeats its first entry.
        tensor = in_memory_order(tensor[tuple(0 if stride == 0 else slice(None) for stride in tensor.stride())])
    return tensor.reshape(-1)


def _add(rows: Tensor, facts: Tensor, highs: Tensor, counts: Tensor) -> None:
    """Add the sketches in `rows` to `highs` and `counts`, in place."""
    channel, exposed, length, half = facts.unbind(1)
    sizes = rows.abs().nan_to_num(0.0, 0.0)
    masks = _masks_in(rows, sizes)
    sizes = sizes.masked_fill(masks, 0.0)
    peaks = sizes.amax(1)
    # Masks are made of -inf, so only NaN and +inf tell of a failure. Either shows in the maximum.
    non_finite = (_maximum(rows) < math.inf).logical_not().squeeze(1)
    found = torch.stack([peaks.where(exposed == 1, -1.0), peaks.where(exposed == 0, -1.0), non_finite, masks.any(1)], 1)
    highs.scatter_reduce_(0, channel.unsqueeze(1).expand(-1, 4), found, "amax")

    sizes = _sampled_columns(sizes)
    exponents = (sizes.log2().floor() - LOWEST_EXPONENT).clamp(0, EXPONENTS - 1).long()
    cells = channel.unsqueeze(1) * counts.shape[1] + exponents
    counts.view(-1).scatter_add_(0, cells.view(-1), (sizes > 0).view(-1).int())
    zeros = (length - (_sampled_columns(rows) != 0).sum(1)) * half
    counts.view(-1).scatter_add_(0, channel * counts.shape[1] + ZEROS, zeros.int())


def _masks_in(values: Tensor, sizes: Tensor) -> Tensor:
    """Return which finite values were put there to be ignored. Each row is the sketch of one tensor.

    A mask is one huge number, far from everything else. Scores are often added to it, so it need not be exact. Each
    row gets a limit of its own, since `LIKELY` would hide the activations that are about to overflow.
    """
    top = sizes.amax(1, keepdim=True)
    at_top = sizes >= 0.98 * top
    apart = ((sizes <= top / 4) | at_top).all(1, keepdim=True) & (top >= 9900)
    # What people write: finfo.min or half of it, -1e4, -5e4, -1e9. Such a mask may cover too few places to be sampled.
    decade = 10 ** top.log10().floor()
    usual, slack = (FP16.largest, FP16.largest / 2, (top / decade).round() * decade), 0.01 * top
    written = functools.reduce(operator.or_, ((top - value).abs() <= slack for value in usual))
    plateau = _sampled_columns(at_top & (values < 0)).sum(1, keepdim=True) >= 8
    by_gap = torch.where((written | plateau) & apart, -0.98 * top, -math.inf)
    # Below `CERTAIN` it takes no gap. A tensor that has really grown that far has large positive values too.
    limit = torch.where(_maximum(values) < 1e6, by_gap.clamp(min=CERTAIN), by_gap)
    negative = is_mask(values, limit) | (values == -FP16.largest)
    # The search for a minimum is masked with finfo.max.
    largest = (top == FP16.largest) | (top >= torch.finfo(torch.bfloat16).max)
    return negative | (largest & apart & (values == top))


# These two use narrow() because a CPU build of torch cannot index the fake CUDA tensors that test this file.
def _maximum(rows: Tensor) -> Tensor:
    return rows.narrow(1, 1, 1)


def _sampled_columns(rows: Tensor) -> Tensor:
    return rows.narrow(1, 2, rows.shape[1] - 2)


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
        bits = headroom(self.peak)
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
    scale_bits: int = 0
    """For a run that has no loss scale, the exponent of the one that it would have in fp16."""

    def exponents(self, path: str, *, gradient: bool) -> list[int]:
        """Return how many of the sampled values have each exponent, from `LOWEST_EXPONENT` up."""
        return self.counts[self.channels[path] + gradient, :EXPONENTS].tolist()


class RangeMetric(Metric):
    """Accumulates what `RangeRecorder.summarize` returns. `compute()`, a collective, gives one table."""

    full_state_update = False
    highs: Tensor
    counts: Tensor

    def __init__(self, channels: int, device: torch.device, all_reduce: AllReduce) -> None:
        def sync(state: Tensor, **_: Any) -> list[Tensor]:
            # The default would gather every rank's state, and first read their shapes back to the host.
            operations = torch.distributed.ReduceOp
            return [all_reduce(state, operations.MAX if state.is_floating_point() else operations.SUM)]

        super().__init__(dist_sync_fn=sync, compute_with_cache=False)
        highs, counts = blank(channels, device)
        self.add_state("highs", highs, dist_reduce_fx="max")
        self.add_state("counts", counts, dist_reduce_fx="sum")

    def update(self, highs: Tensor, counts: Tensor) -> None:
        self.highs = torch.maximum(self.highs, highs)
        self.counts = self.counts + counts

    def compute(self) -> Tensor:
        return torch.cat([self.highs, self.counts.float()], 1)


def detailed_after(earlier: Sample | None, paths: Sequence[str]) -> list[bool]:
    """Return for each path whether the next sample records it in full. Gradients change slowly, so most take turns."""
    if earlier is None or earlier.paths != paths or len(earlier.modules) <= _FEW_MODULES:
        return [True] * len(paths)
    resting = {
        path
        for index, (path, entry) in enumerate(earlier.modules.items())
        if (index - earlier.turn) % _TURNS
        and not earlier.highs[earlier.channels[path], MASKED] > 0  # It takes a sample to tell a mask.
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
    exposed = highs[:, EXPOSED_PEAK] >= 0
    peaks = np.where(exposed, highs[:, EXPOSED_PEAK], highs[:, OTHER_PEAK])
    finite = highs[:, NON_FINITE] <= 0

    # Whether gradients would underflow in fp16 depends on the scale that a GradScaler would find for them.
    in_bf16 = not exposed.any()
    largest_gradient = float(peaks[1::2][exposed[1::2] | in_bf16].max(initial=0))
    scale_bits = 0 if scaled and not in_bf16 else min(_FIRST_SCALE_BITS, max(0, int(headroom(largest_gradient))))
    shares = np.empty(len(host))
    shares[0::2] = _underflow_shares(counts[0::2], 0)
    shares[1::2] = _underflow_shares(counts[1::2], scale_bits)
    # An output of all zeros is common enough. An fp16 gradient of all zeros has most likely underflowed whole.
    shares[1::2][(peaks[1::2] == 0) & (counts[1::2, ZEROS] > 0)] = 1.0

    rows = list(zip(peaks.tolist(), exposed.tolist(), finite.tolist(), shares.tolist(), strict=True))
    modules, channels = {}, {}
    for channel, path in zip(range(0, len(rows), 2), paths, strict=True):
        activation, gradient = rows[channel], rows[channel + 1]
        if activation[0] >= 0:
            modules[path] = ModuleRange(Range(*activation), Range(*gradient) if gradient[0] >= 0 else None)
            channels[path] = channel
    return Sample(modules, channels, highs, counts, paths, earlier.turn + 1 if earlier else 0, scale_bits)


def _underflow_shares(counts: np.ndarray, scale_bits: int) -> np.ndarray:
    """Return for each row the share of values too small for fp16, once they are scaled by `2**scale_bits`."""
    small = counts[:, : SMALLEST_NORMAL_EXPONENT - scale_bits - LOWEST_EXPONENT].sum(1)
    nonzero = counts[:, :EXPONENTS].sum(1)
    # In fp16, a value that underflowed looks like one of ReLU's zeros. Count zeros only if most others are tiny.
    flushed = np.where(2 * small > nonzero, counts[:, ZEROS], 0)
    return (small + flushed) / np.maximum(nonzero + flushed, 1)
