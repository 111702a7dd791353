"""What one replay produced, and how far two replays lie apart."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_amp_guard.rollback.health import Symptom
from lightning_amp_guard.tracing.trace import Trace

_MASKED = -1e8
_BUFFER_WEIGHT = 0.4
_LOST = 0.1


class ReplayError(Exception):
    """A replay could not be run. The message completes the sentence "it cannot be replayed, because ..."."""


@dataclass
class Outcome:
    """The result of a replay. Its tensors are on the host."""

    scale: float
    losses: list[float] = field(default_factory=list)
    results: list[dict[str, Tensor]] = field(default_factory=list)
    """The unscaled gradients of each optimizer step, or the outputs of an evaluation step."""
    buffers: list[dict[str, Tensor]] = field(default_factory=list)
    """The buffers of each module that has any."""
    bad_parts: set[int] = field(default_factory=set)
    """The micro-batches, or under manual optimization the optimizer steps, whose gradients are not finite."""
    bad_output: bool = False
    any_gradient: bool = False
    poisoned: list[str] = field(default_factory=list)
    error: Exception | None = None
    trace: Trace = field(default_factory=Trace)

    @property
    def symptom(self) -> Symptom | None:
        if self.error is not None:
            return "exception"
        if not all(map(math.isfinite, self.losses)):
            return "loss"
        if self.bad_output:
            return "output"
        if self.poisoned:
            return "buffer"
        return "gradient" if self.bad_parts else None


def result_error(got: Outcome, wanted: Outcome) -> float:
    """The relative distance between the gradients, or outputs, of two replays."""
    if len(got.results) != len(wanted.results):
        return math.inf
    return max(map(_relative, got.results, wanted.results), default=0.0)


def loss_error(got: Outcome, wanted: Outcome) -> float:
    size = sum(map(abs, wanted.losses))
    return sum(abs(a - b) for a, b in zip(got.losses, wanted.losses, strict=False)) / size if size else 0.0


def distance(got: Outcome, wanted: Outcome) -> float:
    """The largest relative distance in gradients, loss or buffers."""
    buffers = max(map(_relative, got.buffers, wanted.buffers), default=0.0)
    # One near-tie that falls the other way moves a whole row of a codebook, so buffers get more slack.
    return max(result_error(got, wanted), loss_error(got, wanted), _BUFFER_WEIGHT * buffers)


def lost_gradients(got: Outcome, wanted: Outcome, negligible: float) -> set[str]:
    """Weights whose gradient has all but vanished in `got`, although its typical value is not `negligible`."""
    return {
        name
        for ours, theirs in zip(got.results, wanted.results, strict=False)
        for name, gradient in theirs.items()
        if gradient.ndim > 1 and name in ours and negligible < math.inf
        if _norm(gradient) > max(negligible * math.sqrt(gradient.numel()), _norm(ours[name]) / _LOST)
    }


def steady(names: Iterable[str], got: Outcome, wanted: Outcome) -> set[str]:
    """Those of the named gradients on which two replays agree, so that they are more than rounding noise."""
    pairs = list(zip(got.results, wanted.results, strict=False))
    return {name for name in names if all(_relative(a, {name: b[name]}) < _LOST for a, b in pairs if name in b)}


def _relative(got: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> float:
    difference = size = 0.0
    for name, reference in wanted.items():
        value = got.get(name)
        if value is None or value.shape != reference.shape:
            value = torch.zeros_like(reference)
        norm = _norm(reference)
        if not norm < -_MASKED:
            kept = reference.isfinite() & ((reference > _MASKED) | value.isfinite())
            value, reference = value[kept], reference[kept]
            norm = _norm(reference)
        difference += _norm(value - reference) ** 2
        size += norm**2
    if math.isnan(difference):
        return math.inf
    return math.sqrt(difference / size) if size else 0.0


def _norm(tensor: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(tensor))
    # Squares leave fp32's range long before the values do.
    return norm if 1e-12 < norm < 1e18 or tensor.is_complex() else float(torch.linalg.vector_norm(tensor.double()))
