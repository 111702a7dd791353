"""The fp32 replay that others are measured against, and the model's own noise floor."""

from __future__ import annotations

import torch

from lightning_amp_guard.engine.finding import Terms
from lightning_amp_guard.engine.modules import named_modules
from lightning_amp_guard.engine.outcome import Outcome, distance, lost_gradients, result_error, steady
from lightning_amp_guard.engine.replay import ALL_FP32, Replayer
from lightning_amp_guard.plan import Plan, uses_fp16

# (absolute, times the noise floor). The gap between the two keeps a repaired model from raising the next alarm.
_AGREES = (0.1, 3.0)
_ALARMS = (0.25, 4.0)


class Reference:
    """Deep networks amplify any rounding: the healthy fp16 gradients of ResNet-50 lie 58% from fp32's.

    So distances are held against the floor, which is how far fp32's own results move when every weight is nudged by
    one rounding step. It costs a replay, and is measured only once a distance is too large to pass without it.
    """

    def __init__(self, replayer: Replayer, terms: Terms, *, trace: bool) -> None:
        self._replayer = replayer
        self._terms = terms
        self.plan = ALL_FP32
        self.outcome = replayer.run(self.plan, terms.scale, trace=trace)
        self._floors: list[tuple[float, float]] = []
        self._watched: set[str] = set()

    def trace(self) -> None:
        if not self.outcome.trace.sites:
            self.outcome = self._replayer.run(self.plan, self._terms.scale, trace=True)

    def spare_half_only_modules(self) -> None:
        """Where the fp32 replay raised, try again with that kind of module in fp16. Some kernels know no other."""
        self.trace()
        modules = dict(named_modules(self._replayer.model))
        raised = next((event.site.module for event in self.outcome.trace.blamed if event.kind == "raised"), "")
        if raised:
            kin = [path for path, module in modules.items() if path and type(module) is type(modules[raised])]
            self.plan = Plan({**ALL_FP32, **dict.fromkeys(kin, torch.float16)})
            self.outcome = self._replayer.run(self.plan, self._terms.scale, trace=True)

    def agrees(self, got: Outcome) -> bool:
        if got.symptom is not None or self._watched & self._lost(got):
            return False
        error = distance(got, self.outcome)
        if error > _AGREES[0] and not self._floors:
            self._measure_floor()
        return error <= max(_AGREES[0], _AGREES[1] * max((floor for floor, _ in self._floors), default=0.0))

    def alarms(self, got: Outcome, samples: int) -> bool:
        """Whether a finite replay lies too far from fp32, judged by up to `samples` measurements of the floor."""
        error = result_error(got, self.outcome)
        if not self._floors:
            self._watched = self._lost(got)
        while self._watched or error > max([_ALARMS[0], *(_ALARMS[1] * floor for _, floor in self._floors)]):
            if len(self._floors) >= samples:
                return True
            self._measure_floor()
        return False

    @property
    def lost(self) -> frozenset[str]:
        """The weights whose gradient the replay that raised an alarm had lost."""
        return frozenset(self._watched)

    def _lost(self, got: Outcome) -> set[str]:
        return lost_gradients(got, self.outcome, self._terms.negligible_gradient)

    def _measure_floor(self) -> None:
        rounding = 2.0**-11 if uses_fp16(self._terms.plan) else 2.0**-8
        nudged = self._replayer.run(self.plan, self._terms.scale, perturb=(rounding, len(self._floors)))
        if nudged.symptom is None:
            self._floors.append((distance(nudged, self.outcome), result_error(nudged, self.outcome)))
            self._watched = steady(self._watched, nudged, self.outcome)
        else:
            self._floors.append((0.0, 0.0))
