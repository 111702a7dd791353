"""Comparing tensors with their fp32 shadows on the device, by a few hundred values and the shadow's extremes."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._utils.formats import CERTAIN, LIKELY, is_mask
from lightning_amp_guard._utils.tensors import in_memory_order, sample, sample_stride

SAMPLE = 256
_FIRST_BLOCK = 16
_LARGEST_BLOCK = 128
_LARGEST_ON_HOST = 24
"""Torch hands a larger one to OpenMP, which hangs in a forked process whose parent has used it."""
_WIDTH = 2 * SAMPLE + 4
_PICKED_ROWS = 64
_FEW_ANSWERS = 16


class Comparison(NamedTuple):
    """How a tensor differs from its shadow. The norms are those of the sampled values that are finite in both."""

    difference: float
    common_difference: float
    """Without the largest few, which a step in a function, or a pole, can explain."""
    wanted: float
    got: float
    broken: float
    """How many sampled values are not finite where the shadow's are. Masks do not count."""
    unequal: float
    zeroed: float
    """How many are 0 where the shadow's are not."""
    high: float
    """The shadow's largest value, of all of them. NaN if it has any."""
    low: float
    peak: float
    """The real tensor's largest magnitude, if that was asked for."""
    tied: float = 0.0
    """How many sampled values equal the one before them where the shadow's do not."""


class Samples:
    """Collects pairs of tensors. Its memory does not grow with their number or size, and only `read` waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._block: Tensor | None = None
        self._used = 0
        self._count = 0
        self._summaries: list[Tensor] = []
        self._regrets: list[Tensor] = []

    def add(self, got: Tensor, wanted: Tensor, *, with_peak: bool = False) -> int:
        """Sample a tensor and its shadow. Return the index of their `Comparison` in the first list from `read`."""
        if self._block is None or self._used == len(self._block):
            self._summarize()
            most = _LARGEST_ON_HOST if self._device.type == "cpu" else _LARGEST_BLOCK
            rows = min(max(3 * self._count, _FIRST_BLOCK), most)  # A small model gets small blocks.
            with torch.inference_mode(False):
                self._block = torch.zeros(rows, _WIDTH, dtype=torch.float32, device=self._device)
        place, start = self._block.as_strided, self._used * _WIDTH
        got, wanted = _contiguous_alike(got, wanted)
        for tensor in (got, wanted):
            values = sample(tensor, SAMPLE)
            place(values.shape, (1,), start).copy_(values)
            start += SAMPLE
        if wanted.dtype == torch.float32 and wanted.device == self._device:
            torch.aminmax(wanted, out=(place((), (), start + 1), place((), (), start)))
        elif wanted.dtype == torch.float32 and not wanted.is_cpu:
            place((2,), (1,), start).copy_(torch.stack(torch.aminmax(wanted)[::-1]))
        if with_peak:
            place((), (), start + 2).copy_(torch.linalg.vector_norm(got, math.inf))
        self._used, self._count = self._used + 1, self._count + 1
        return self._count - 1

    def add_choice(self, scores: Tensor, got: Tensor, wanted: Tensor, dim: int | None, *, ordered: bool) -> int:
        """Record the regret of the indices `got`: how much worse they score than `wanted`, by the shadow's `scores`.

        It is in mean absolute deviations of the scores, so a near-tie that flips counts for almost nothing. If the
        indices are `ordered`, each is compared with the shadow's at the same place. Return the regret's index in the
        second list from `read`.
        """
        if dim is None:
            scores, got, wanted, dim = scores.reshape(-1), got.reshape(1), wanted.reshape(1), 0
        got, wanted = (picks if picks.ndim == scores.ndim else picks.unsqueeze(dim) for picks in (got, wanted))
        rows = (values.movedim(dim, -1).reshape(-1, values.shape[dim]) for values in (scores, got, wanted))
        scores, got, wanted = (values[:: sample_stride(len(values), _PICKED_ROWS)] for values in rows)
        got, wanted = (scores.gather(1, picks) for picks in (got, wanted))
        if not ordered:
            got, wanted = got.sort().values, wanted.sort().values
        # The search for a minimum has positive masks.
        unmasked = scores.masked_fill(is_mask(-scores.abs(), CERTAIN), math.nan)
        deviation = (unmasked - unmasked.nanmean(1, keepdim=True)).abs().nanmean()
        regret = (got - wanted).abs().nan_to_num(0.0, 0.0).mean() / deviation
        self._regrets.append(regret.nan_to_num(0.0, 0.0).reshape(1).to(self._device))
        return len(self._regrets) - 1

    def add_test(self, got: Tensor, wanted: Tensor) -> int:
        """Record how many booleans differ, over the count of the rarer value. Return that regret's index."""
        trues, wrong = torch.stack([wanted.sum(), (got != wanted).sum()]).to(self._device)
        self._regrets.append((wrong / torch.minimum(trues, got.numel() - trues).clamp(min=_FEW_ANSWERS)).reshape(1))
        return len(self._regrets) - 1

    def read(self) -> tuple[list[Comparison], list[float]]:
        """Return all comparisons and all regrets so far, in one transfer."""
        self._summarize()
        parts = [*(summary.reshape(-1) for summary in self._summaries), *self._regrets]
        values = torch.cat(parts).tolist() if parts else []
        width, end = len(Comparison._fields), len(values) - len(self._regrets)
        return [Comparison(*values[start : start + width]) for start in range(0, end, width)], values[end:]

    def move_to_host(self) -> None:
        """Offload the samples, after the device has run out of memory. From then on each `add` waits for it."""
        self._device = torch.device("cpu")
        with torch.inference_mode(False):
            self._block = None if self._block is None else self._block.cpu()
        self._summaries, self._regrets = ([part.cpu() for part in parts] for parts in (self._summaries, self._regrets))

    def _summarize(self) -> None:
        """As `_summarize_block`, on the host if the device has no memory for it."""
        try:
            self._summarize_block()
        except torch.OutOfMemoryError:
            self.move_to_host()
            self._summarize_block()

    def _summarize_block(self) -> None:
        """Reduce each row of the current block to the fields of a `Comparison`, and free the block."""
        if self._block is None:
            return
        got, wanted, extremes = self._block[: self._used].split([SAMPLE, SAMPLE, 4], 1)
        finite = wanted.isfinite() & ~(is_mask(wanted, LIKELY) & is_mask(got, LIKELY))
        both = finite & got.isfinite()
        # Squares leave fp32's range long before the values do.
        values = torch.stack([got - wanted, wanted, got]).where(both, 0.0).abs()
        unit = values.amax((0, 2), keepdim=True).clamp(min=1e-37)
        values = values / unit
        largest = values[0].topk(SAMPLE // 32).values
        unequal, zero = got != wanted, got == 0
        counts = torch.stack([finite & ~both, unequal, unequal & zero, unequal | ~zero]).sum(2)
        few = torch.arange(1, largest.shape[1] + 1, device=self._device) * 32 <= counts[3].unsqueeze(1)
        squares = values.square().sum(2)
        common = (squares[:1] - (largest * few).square().sum(1)).clamp(min=0)
        norms = torch.cat([squares[:1], common, squares[1:]]).sqrt() * unit.view(1, -1)
        tied = ((got[:, 1:] == got[:, :-1]) & (wanted[:, 1:] != wanted[:, :-1])).sum(1, keepdim=True)
        self._summaries.append(torch.cat([norms.T, counts[:3].T.float(), extremes[:, :3], tied], 1))
        self._block, self._used = None, 0


def _contiguous_alike(got: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return both tensors contiguous, with their elements in the same order, and without a copy where possible."""
    if not got.is_contiguous() and got.stride() == wanted.stride():
        got, wanted = in_memory_order(got), in_memory_order(wanted)
    return got.contiguous(), wanted.contiguous()
