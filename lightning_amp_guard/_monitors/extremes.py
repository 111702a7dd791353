"""The worst that samples and audits have seen over a whole run, for its report."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_amp_guard._monitors.recorder import SMALLEST_NORMAL_EXPONENT, Sample


class Seen(NamedTuple):
    """A measurement, with where and when it was made."""

    value: float
    path: str
    step: int


class Underflow(NamedTuple):
    """How a module's gradients fare in fp16, on average over the samples."""

    share: float
    path: str
    whole: bool
    """Whether even the largest of them was too small in most samples."""


@dataclass
class Extremes:
    """The worst values of a run. It holds a few numbers for each module, and is not saved in checkpoints."""

    samples: int = 0
    audits: int = 0
    audit_seconds: float = 0.0
    peaks: dict[str, Seen] = field(default_factory=dict)
    """For each module, the largest finite value that fp16 had to hold, or would have had to."""
    non_finite: Seen | None = None
    """The first sampled output that held NaN or inf."""
    worst_error: Seen | None = None
    last_error: Seen | None = None
    """The worst error of the last audit, which follows the repairs before it."""
    _gradients: dict[str, tuple[int, float, int]] = field(default_factory=dict)
    """For each module: its samples, the sum of their underflow shares, and how many underflowed whole."""

    def add_sample(self, sample: Sample, step: int, in_bf16: Collection[str]) -> None:
        """Take in one sample. The modules `in_bf16` count as if they were in fp16."""
        self.samples += 1
        for path, entry in sample.modules.items():
            output, gradient = entry.activation, entry.gradient
            if not (output.exposed or path in in_bf16):
                continue
            if output.finite:
                self.add_peak(Seen(output.peak, path, step))
            elif self.non_finite is None:
                self.non_finite = Seen(math.nan, path, step)
            if gradient is not None and gradient.finite:
                whole = gradient.peak < 2.0 ** (SMALLEST_NORMAL_EXPONENT - sample.scale_bits)
                samples, shares, wholes = self._gradients.get(path, (0, 0.0, 0))
                self._gradients[path] = samples + 1, shares + gradient.underflow_share, wholes + whole

    def add_audit(self, errors: Mapping[str, float], peaks: Mapping[str, float], step: int, seconds: float) -> None:
        """Take in what one audit has measured, by module."""
        self.audits += 1
        self.audit_seconds += seconds
        for path, peak in peaks.items():
            self.add_peak(Seen(peak, path, step))
        if errors:
            self.last_error = max(Seen(error, path, step) for path, error in errors.items())
            self.worst_error = max(self.worst_error or self.last_error, self.last_error)

    def largest(self) -> list[Seen]:
        """Return the peak of each module, the largest first."""
        return sorted(self.peaks.values(), key=lambda seen: -seen.value)

    @property
    def has_gradients(self) -> bool:
        """Whether any sample has held a finite gradient."""
        return bool(self._gradients)

    def underflows(self) -> list[Underflow]:
        """Return the modules of whose gradients at least half underflow, the worst first."""
        found = [
            Underflow(shares / samples, path, 2 * wholes > samples)
            for path, (samples, shares, wholes) in self._gradients.items()
        ]
        return sorted((one for one in found if one.share >= 0.5), key=lambda one: (not one.whole, -one.share))

    def add_peak(self, seen: Seen) -> None:
        """Keep `seen` if it is the largest value of its module so far."""
        if seen.path not in self.peaks or seen.value > self.peaks[seen.path].value:
            self.peaks[seen.path] = seen
