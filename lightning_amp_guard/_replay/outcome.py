"""What one replay produced, and how far two replays lie apart."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_amp_guard._replay.norms import relative, typical
from lightning_amp_guard._rollback.health import Symptom
from lightning_amp_guard._tracing.suspects import Suspect
from lightning_amp_guard._tracing.trace import Trace
from lightning_amp_guard._utils.errors import Failure

_BUFFER_WEIGHT = 0.4
_NOISE = 1e-5
_PLAIN = 0.25


class ReplayError(Exception):
    """A replay could not be run. The message completes the sentence "it cannot be replayed, because ..."."""

    @staticmethod
    def of(error: Exception) -> ReplayError:
        """Return `error` as a ReplayError."""
        return error if isinstance(error, ReplayError) else ReplayError(f"replaying it failed with {error!r}")


@dataclass
class Outcome:
    """The result of a replay. Its tensors are on the device, unless that is short of memory."""

    scale: float
    losses: list[float] = field(default_factory=list)
    results: list[dict[str, Tensor]] = field(default_factory=list)
    """The unscaled gradients of each optimizer step, or the outputs of an evaluation step."""
    buffers: list[dict[str, Tensor]] = field(default_factory=list)
    """The buffers of each module that has any."""
    effects: dict[str, Tensor] = field(default_factory=dict)
    """What else the step gave, by a phrase for each: integer outputs, logged values, and its changes to the state."""
    casts: dict[str, str] = field(default_factory=dict)
    """In the fp32 reference, the user's line that asks each module for 16 bits."""
    blocks: dict[str, torch.dtype] = field(default_factory=dict)
    """There too, the modules that run in an autocast block of the user's, with its dtype."""
    suspects: list[Suspect] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    """With shadows, the largest relative error among each module's forward results."""
    bad_parts: set[int] = field(default_factory=set)
    """The parts whose gradients are not finite: the micro-batches, and then each optimizer step inside the last."""
    bad_outputs: frozenset[int] = frozenset()
    """The positions of the outputs of an evaluation step that are not finite."""
    hides_overflow: bool = False
    """Whether non-finite values went into a choice, such as an argmax, in an evaluation step."""
    any_gradient: bool = False
    poisoned: list[str] = field(default_factory=list)
    error: Exception | None = None
    failure: Failure | None = None
    trace: Trace = field(default_factory=Trace)

    @property
    def symptom(self) -> Symptom | None:
        """How the replay failed, or None if it did not."""
        if self.error is not None:
            return "exception"
        if not all(map(math.isfinite, self.losses)):
            return "loss"
        if self.bad_outputs or self.hides_overflow:
            return "output"
        if self.poisoned:
            return "buffer"
        return "gradient" if self.bad_parts else None


def result_error(got: Outcome, wanted: Outcome) -> float:
    """Return the relative distance between the gradients, or the outputs, of two replays."""
    return _errors(got, wanted)[0]


def _errors(got: Outcome, wanted: Outcome) -> tuple[float, float]:
    """Return the largest relative distance among the results of two replays, and that among their buffers."""
    if len(got.results) != len(wanted.results):
        return math.inf, 0.0
    results = list(zip(got.results, wanted.results, strict=True))
    errors = relative([*results, *zip(got.buffers, wanted.buffers, strict=False)])
    return max(errors[: len(results)], default=0.0), max(errors[len(results) :], default=0.0)


def loss_error(got: Outcome, wanted: Outcome) -> float:
    """Return the relative distance between the losses of two replays, or 0 if those of `wanted` are all zero."""
    size = sum(map(abs, wanted.losses))
    return sum(abs(a - b) for a, b in zip(got.losses, wanted.losses, strict=False)) / size if size else 0.0


def is_noise(wanted: Outcome) -> bool:
    """Return whether the loss is so small beside the gradients that it is only the rounding of terms that cancel."""
    return sum(map(abs, wanted.losses)) < _NOISE * largest(wanted)


def distance(got: Outcome, wanted: Outcome, *, loss: bool = True) -> float:
    """Return the largest relative distance between two replays in results, buffers and, if `loss`, losses."""
    results, buffers = _errors(got, wanted)
    # One near-tie that flips moves a whole row of a codebook, so buffers get more slack.
    return max(results, loss_error(got, wanted) if loss else 0.0, _BUFFER_WEIGHT * buffers)


def worst_part(got: Outcome, wanted: Outcome) -> tuple[str, float]:
    """Return a phrase for the part in which two replays differ most, such as "its loss", and the distance there.

    Single gradients and `effects` are compared only if the results as a whole and the loss are within 25%.
    """
    results = "its gradients" if wanted.losses else "its outputs"
    if got.symptom is not None:
        return results, math.inf
    errors = {results: result_error(got, wanted), "its loss": 0.0 if is_noise(wanted) else loss_error(got, wanted)}
    if max(errors.values()) <= _PLAIN:
        parts = {name: (got.effects, {name: value}) for name, value in wanted.effects.items()}
        if wanted.losses:
            least = _NOISE * largest(wanted)
            for ours, theirs in zip(got.results, wanted.results, strict=False):
                # The gradient of a bias before a norm is zero by construction.
                names = [name for name, size in zip(theirs, typical([*theirs.values()]), strict=True) if size > least]
                parts |= {f"the gradient of {name}": (ours, {name: theirs[name]}) for name in names}
        errors |= zip(parts, relative([*parts.values()]), strict=True)
    phrase, error = max(errors.items(), key=lambda item: item[1])
    return phrase.strip(), error


def largest(outcome: Outcome) -> float:
    """Return the largest root mean square among the results, or 0 if there are none."""
    return max(typical([values for group in outcome.results for values in group.values()]), default=0.0)
