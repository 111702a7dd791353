"""Deciding which bf16 weights lose their updates to rounding, and what is done about it.

The optimizer's writes are repeated in fp32 on samples of each weight: on audited steps, after a warm-up, and whenever
the learning rate has halved. An optimizer that makes up for its own rounding is left alone. What is carried from one
update to the next starts at random, alike on all ranks, and is always less than the weight can show, so it never undoes
a write of the user's.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._guard.weight_writes import ExactWrites, Rounding, RoundingMeter, new_carry
from lightning_amp_guard._plan.paths import clean_path, parent_of
from lightning_amp_guard._report import observations
from lightning_amp_guard._run.decision import APPLY
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.memory import free_memory
from lightning_amp_guard._utils.tensors import ByStorage, is_dense, weights_of

_LOST_OF_ONE = 0.5
_LOST_OF_ALL = 0.1
_UNMOVED = 0.9
"""Where the optimizer's arithmetic cannot be seen, the share of a weight's values that must stay as they were."""
_FEWEST_VALUES = 32
"""A share is judged once it rests on this many values, which for a small weight takes several updates."""
_DECAY_LOST = 0.05
"""The share of a weight that lost decay must add up to, over as many steps as the run has made."""
_WIDENING = 4
"""Widening adds a weight's size this many times, with its gradient and Adam's moments."""
_MARGIN = 2
"""How many times what a remedy takes must be free."""
_SEED = 1 << 30
"""Far from those that users take, whose first draws have made the weights."""


@dataclass
class _Watch:
    """The latest measurement of one optimizer, and its learning rate then."""

    rate: float
    meter: RoundingMeter | None = None
    warming_up: bool = False


class LostUpdates:
    """Measures audited updates, the one after a warm-up, and one whenever the learning rate has halved."""

    def __init__(self, run: Run) -> None:
        self.weights: dict[str, Tensor] = {}
        """The weights that are trained in bf16."""
        self._run = run
        self._watches: weakref.WeakKeyDictionary[Optimizer, _Watch] = weakref.WeakKeyDictionary()
        self._readings: dict[str, Rounding] = {}
        self._carries: dict[str, Tensor | None] = {}
        """The weights that get `ExactWrites`."""
        self._sources: ByStorage[bool] = ByStorage()
        self._reported: set[str] = set()
        self._remedies: set[observations.WeightRemedy] = set()
        self.scan()

    def scan(self) -> None:
        """Find the weights again, of which some may have been unfrozen or widened. A GAN freezes some in turn."""
        known = set(map(id, self.weights.values()))
        self.weights = {
            clean_path(name): weight
            for name, weight in self._run.model.named_parameters()
            if (weight.requires_grad or id(weight) in known) and weight.dtype == torch.bfloat16 and is_dense(weight)
        }
        self._carries = {name: carry for name, carry in self._carries.items() if name in self.weights}

    @property
    def rewrites(self) -> bool:
        return bool(self._carries)

    def rewrite(self) -> ExactWrites | None:
        """Return what the next update has to run under, if anything."""
        weights = [(self.weights[name], carry) for name, carry in self._carries.items()]
        return ExactWrites(weights, self._sources, self._run.now) if weights else None

    def is_due(self, optimizer: Optimizer, *, audited: bool) -> bool:
        """Return whether the optimizer's next update is to be measured."""
        if not (self.weights and self._run.options.audit):
            return False
        watch, rate = self._watches.get(optimizer), _rate_of(optimizer)
        if audited or watch is None:
            return True
        if watch.warming_up and rate > watch.rate:
            watch.rate = rate
            return False
        return watch.warming_up or 0 < rate < watch.rate / 2

    def start_measuring(self, optimizer: Optimizer) -> RoundingMeter:
        """Return a new meter for the optimizer's next update, and keep it and the learning rate for `found`."""
        own, settled = set(map(id, weights_of(optimizer))), self._reported.union(self._carries)
        meter = RoundingMeter(
            {
                name: weight
                for name, weight in self.weights.items()
                if id(weight) in own and name not in settled and weight.dtype == torch.bfloat16
                if weight.numel() and (weight.grad is None or not weight.grad.is_sparse)
            }
        )
        self._watches[optimizer] = _Watch(_rate_of(optimizer), meter)
        return meter

    def found(self) -> dict[str, Rounding]:
        """Return the weights that need a remedy, by this rank's updates since the last call."""
        found: dict[str, Rounding] = {}
        for optimizer, watch in self._watches.items():
            meter, watch.meter = watch.meter, None
            if meter is not None:
                with self._run.warnings.tolerating("measuring an update", "one that rounds away may go unnoticed"):
                    found |= self._judge(optimizer, watch, meter)
        return found

    def _judge(self, optimizer: Optimizer, watch: _Watch, meter: RoundingMeter) -> dict[str, Rounding]:
        """Return the readings of the weights whose update or decay has rounded away, by name."""
        if meter.error is not None:
            raise meter.error
        rate, peak = _rate_of(optimizer), _rate_of(optimizer, "initial_lr", "max_lr")
        watch.warming_up = rate > watch.rate
        if watch.warming_up and not (watch.rate and peak > rate):
            return {}
        # An update of a warm-up is judged as it would be at the rate that the scheduler is heading for.
        readings = meter.read(peak / watch.rate if watch.warming_up else 1.0)
        readings = {name: self._pooled(name, reading) for name, reading in readings.items()}
        seen = {name: one for name, one in readings.items() if one.reachable and one.values >= _FEWEST_VALUES}
        all_lose = share_lost(seen, self.weights) > _LOST_OF_ALL
        stalled = {name for name, one in readings.items() if one.lost > (_LOST_OF_ONE if one.reachable else _UNMOVED)}
        if all(readings[name].values < _FEWEST_VALUES for name in stalled):
            stalled = set()
        return {
            name: one
            for name, one in readings.items()
            if name in stalled
            or (all_lose and one.reachable and not one.corrected)
            or one.decay_lost * self._run.now > _DECAY_LOST
        }

    def _pooled(self, name: str, new: Rounding) -> Rounding:
        """Return the reading together with the weight's earlier ones, if those were too few to be judged."""
        old = self._readings.get(name)
        if old is not None and 0 < old.values < _FEWEST_VALUES:
            values = old.values + new.values
            new = new._replace(lost=(old.lost * old.values + new.lost * new.values) / values, values=values)
        self._readings[name] = new
        return new

    def repair(self, own: Mapping[str, Rounding], ranks: Ranks) -> set[str]:
        """Choose and announce a remedy for what any rank has `found`. Return the modules to widen. A collective."""
        run = self._run
        by_rank = ranks.gather((own, free_memory(run.device) / _MARGIN))
        found = {name: one for theirs, _ in by_rank for name, one in theirs.items() if name in self.weights}
        if not found:
            return set()
        room = min(room for _, room in by_rank)
        trainable = [name for name, weight in self.weights.items() if weight.requires_grad]
        size, trained = (sum(self.weights[name].nbytes for name in names) for names in (found, trainable))
        remedy: observations.WeightRemedy
        # Widening comes last, since the user's code outside the step may rely on the weights' dtype.
        if not all(one.reachable for one in found.values()):
            remedy = "widened" if _WIDENING * trained < room else "none"
        elif 2 * size < room and not any(one.corrected for one in found.values()):
            remedy = "compensated"
        else:
            remedy = "stochastic"
        decay = max(one.decay_lost for one in found.values()) * run.now > _DECAY_LOST
        finding = observations.lost_updates(
            list(found), share_lost(found, self.weights), remedy, _WIDENING * trained, decay=decay
        )
        kind = (finding.cause, finding.module, finding.hook, finding.action)
        told = any((one.cause, one.module, one.op, one.action) == kind for one in run.guard_state.incidents)
        told &= remedy in self._remedies or not self._remedies  # A resumed run has been told before.
        self._remedies.add(remedy)
        applies = run.decide("optional") == APPLY if told else run.resolve(finding)
        if not applies or remedy == "none":
            self._reported.update(found)
        elif remedy == "widened":
            return set(map(parent_of, trainable))
        else:
            for seed, name in enumerate(found, len(self._carries)):
                self._carries[name] = new_carry(self.weights[name], _SEED + seed) if remedy == "compensated" else None
        return set()


def share_lost(readings: Mapping[str, Rounding], weights: Mapping[str, Tensor]) -> float:
    """Return the mean share of their updates that these weights have lost, by size."""
    sizes = {name: weights[name].numel() for name in readings if name in weights}
    return sum(readings[name].lost * size for name, size in sizes.items()) / max(sum(sizes.values()), 1)


def _rate_of(optimizer: Optimizer, *keys: str) -> float:
    """Return the largest learning rate of the optimizer's groups, or the largest value under other `keys`."""
    return max(float(group.get(key) or 0.0) for group in optimizer.param_groups for key in keys or ("lr",))
