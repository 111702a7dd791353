"""Finding the updates of a manual step that cannot be redone, since an earlier one has moved the weights.

The old values of those weights are gone. So two replays are compared, in one of which ops read other values for them
until their update. That shows a dependence by any path, also one through Python or NumPy.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch
from torch.optim import Optimizer

from lightning_amp_guard._ops.weights import Alteration
from lightning_amp_guard._replay.norms import relative
from lightning_amp_guard._replay.outcome import Outcome
from lightning_amp_guard._utils.tensors import weights_of

AS_THEY_ARE, MOVED = Alteration(), Alteration(factor=1.05, noise=0.05)
_SAME = 0.01


class EarlierWeights:
    """The `rewrites` for one replay, which alter each optimizer's weights until its last update that went through.

    `applied` has the optimizers of those updates, by their number in the step.
    """

    def __init__(self, applied: Mapping[int, Optimizer], alteration: Alteration) -> None:
        last = {optimizer: number for number, optimizer in sorted(applied.items())}
        self.rewrites = {number: alteration.rewrite(weights_of(optimizer)) for optimizer, number in last.items()}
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
