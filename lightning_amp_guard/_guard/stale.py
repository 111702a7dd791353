"""Finding the updates of a manual step that cannot be redone, since an earlier one has moved the weights.

The old values of those weights are gone. So two replays are compared, in one of which ops read other values for them
until their update. That shows a dependence by any path, also one through Python or NumPy.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_amp_guard._ops.weights import Alteration
from lightning_amp_guard._replay.norms import relative
from lightning_amp_guard._replay.outcome import Outcome

AS_THEY_ARE, MOVED = Alteration(), Alteration(factor=1.05, noise=0.05)
_SAME = 0.025
"""Gradients that move half as far as the weights, or less, as through a norm's statistics, count as independent."""


class EarlierWeights:
    """The `rewrites` for one replay, which alter each weight until its last update that went through.

    `applied` has the weights of those updates, by their number in the step.
    """

    def __init__(self, applied: Mapping[int, Sequence[Tensor]], alteration: Alteration) -> None:
        last = {id(weight): number for number in sorted(applied) for weight in applied[number]}
        self.rewrites = {
            number: alteration.rewrite(weight for weight in weights if last[id(weight)] == number)
            for number, weights in applied.items()
        }
        self._numbers = itertools.count()

    def on_update(self) -> None:
        """Call where the step updates weights."""
        torch.clear_autocast_cache()  # Its copies of the old weights are nothing that the step has asked for.
        if (rewrite := self.rewrites.get(next(self._numbers))) is not None:
            rewrite.paused = True


def differing_updates(moved: Outcome, wanted: Outcome) -> set[int]:
    """Return the numbers of the updates of `wanted` that have other gradients in `moved`, or that it did not reach."""
    errors = relative(list(zip(moved.results, wanted.results, strict=False)))
    return set(range(len(wanted.results))) - {number for number, error in enumerate(errors) if error <= _SAME}
