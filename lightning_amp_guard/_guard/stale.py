"""Finding the updates of a manual step that cannot be redone, since an earlier one has moved the weights.

The old values of those weights are gone. So two replays are compared, in one of which ops read other values for them
until their update. That shows a dependence by any path, also one through Python or NumPy.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_amp_guard._diagnosis.finding import Repair
from lightning_amp_guard._guard.step import Replay
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._ops.weights import Alteration
from lightning_amp_guard._replay.norms import relative
from lightning_amp_guard._replay.replayer import Replayer
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._rollback.targets import Targets
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.torch_private import no_modes

_AS_THEY_ARE, _MOVED = Alteration(), Alteration(factor=1.05, noise=0.05)
_SAME = 0.025
"""Gradients that move half as far as the weights, or less, count as independent."""


class StaleUpdates:
    """Runs the two replays. Updates are known by their number in the step."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._alteration: Alteration | None = None
        self._applied: Mapping[int, Sequence[Tensor]] = {}
        self._statistics: dict[int, Snapshot] = {}
        """The norms' running statistics at each update of the first replay. The second goes on from the same, since
        one update moves such an average by next to nothing."""

    def find(self, replayer: Replayer, repair: Repair, applied: Mapping[int, Sequence[Tensor]]) -> set[int]:
        """Return the updates whose gradients depend on weights as they were before the `applied` ones moved them."""
        outcomes = []
        with patched(self, _applied=applied, _statistics={}):
            for alteration in (_AS_THEY_ARE, _MOVED):
                with patched(self, _alteration=alteration):
                    outcomes.append(replayer.run(repair.plan, repair.scale, casts=repair.casts).results)
        wanted, moved = outcomes
        errors = relative(list(zip(moved, wanted, strict=False)))
        same = {number for number, error in enumerate(errors) if error <= _SAME}
        return set(range(len(wanted))) - same - applied.keys()

    @contextlib.contextmanager
    def altering(self, replay: Replay) -> Iterator[None]:
        """A context for any replay. In those of `find`, it alters each weight until its last applied update."""
        if self._alteration is None:
            yield
            return
        last = {id(weight): number for number in sorted(self._applied) for weight in self._applied[number]}
        rewrites = {
            number: self._alteration.rewrite(weight for weight in weights if last[id(weight)] == number)
            for number, weights in self._applied.items()
        }
        numbers = itertools.count()

        def on_update() -> None:
            torch.clear_autocast_cache()  # Its copies of the old weights are nothing that the step has asked for.
            if (number := next(numbers)) in rewrites:
                rewrites[number].paused = True
                with no_modes():
                    if number in self._statistics:
                        self._statistics[number].restore()
                    else:
                        self._statistics[number] = self._save_statistics()

        replay.on_update = on_update
        with OpMode(*rewrites.values()):
            yield

    def _save_statistics(self) -> Snapshot:
        tensors = [
            slot.tensor for slot in self._state.inventory.slots if slot.builtin and slot.key.startswith("running_")
        ]
        return Snapshot(Targets(tensors={id(tensor): tensor for tensor in tensors if tensor is not None}))
