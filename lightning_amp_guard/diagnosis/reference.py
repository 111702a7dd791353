"""The fp32 replay that others are measured against, and the model's own noise floor."""

from __future__ import annotations

from typing import NamedTuple

import torch

from lightning_amp_guard.base.formats import BF16, FP16
from lightning_amp_guard.diagnosis.finding import Settings
from lightning_amp_guard.incident import listing
from lightning_amp_guard.plan import Plan, uses_fp16
from lightning_amp_guard.plan.attachment import ALL_FP32
from lightning_amp_guard.plan.modules import named_modules
from lightning_amp_guard.replay.outcome import Outcome, distance, loss_error, lost_gradients, result_error, steady
from lightning_amp_guard.replay.replayer import Alteration, Replayer

# (absolute, times the noise floor). The gap between the two keeps a repaired model from raising the next alarm.
_AGREES = (0.1, 3.0)
_ALARMS = (0.25, 4.0)
_LOSS_ALARM = 100.0  # A single number, whose floor can be small by chance.


class _Floor(NamedTuple):
    overall: float
    results: float
    loss: float


class Reference:
    """Deep networks amplify any rounding: the healthy fp16 gradients of ResNet-50 lie 58% from fp32's.

    So distances are held against the floor, which is how far fp32's own results move when every weight is nudged by
    one rounding step. It costs a replay, and is measured only once a distance is too large to pass without it.
    """

    def __init__(self, replayer: Replayer, settings: Settings, *, trace: bool) -> None:
        self._replayer = replayer
        self._settings = settings
        self.plan = ALL_FP32
        self.outcome = replayer.run(self.plan, settings.scale, trace=trace)
        self._floors: list[_Floor] = []
        self.lost: set[str] = set()
        """The weights whose gradient the replay that raised an alarm had lost."""
        self._loss_is_off = False

    def trace(self) -> None:
        if not self.outcome.trace.sites:
            self.outcome = self._replayer.run(self.plan, self._settings.scale, trace=True)

    def spare_half_only_modules(self) -> None:
        """Where the fp32 replay raised, try again with that kind of module in fp16. Some kernels know no other."""
        self.trace()
        modules = dict(named_modules(self._replayer.model))
        raised = next((event.site.module for event in self.outcome.trace.blamed if event.kind == "raised"), "")
        if raised:
            kin = [path for path, module in modules.items() if path and type(module) is type(modules[raised])]
            self.plan = Plan({**ALL_FP32, **dict.fromkeys(kin, torch.float16)})
            self.outcome = self._replayer.run(self.plan, self._settings.scale, trace=True)

    def agrees(self, got: Outcome) -> bool:
        if got.symptom is not None or steady(self.lost, got, self.outcome) != self.lost:
            return False
        if self._loss_is_off and loss_error(got, self.outcome) > _AGREES[0]:
            return False
        error = distance(got, self.outcome)
        if error > _AGREES[0] and not self._floors:
            self._measure_floor()
        noise = max((floor.overall for floor in self._floors), default=0.0)
        # A distance of 1 is that of no gradient at all, so beyond it only the floor itself excuses anything.
        return error <= max(_AGREES[0], min(_AGREES[1] * noise, 1.0), noise)

    def alarms(self, got: Outcome, samples: int) -> bool:
        """Whether a finite replay lies too far from fp32, judged by up to `samples` measurements of the floor."""
        error, loss = result_error(got, self.outcome), loss_error(got, self.outcome)
        if not self._floors:
            self.lost = lost_gradients(got, self.outcome, self._settings.negligible_gradient)
        while True:
            # One ill-conditioned gradient raises the floor for all of them, and then the loss is the better witness.
            self._loss_is_off = loss > max([_ALARMS[0], *(_LOSS_ALARM * floor.loss for floor in self._floors)])
            results_are_off = error > max([_ALARMS[0], *(_ALARMS[1] * floor.results for floor in self._floors)])
            if not (self.lost or self._loss_is_off or results_are_off):
                return False
            if len(self._floors) >= samples:
                return True
            self._measure_floor()

    def complaint(self, got: Outcome) -> str:
        """What the alarm about `got` was for."""
        if self.lost:
            return f"the gradients of {listing(sorted(self.lost))} had vanished"
        if self._loss_is_off:
            return f"its loss lay {loss_error(got, self.outcome):.0%} from fp32's"
        results = "gradients" if self.outcome.losses else "outputs"
        error = result_error(got, self.outcome)
        return f"its {results} lay {f'{error:.0%}' if error < 10 else 'far'} from fp32's"

    def _measure_floor(self) -> None:
        rounding = (FP16 if uses_fp16(self._settings.plan) else BF16).rounding
        nudge = Alteration(noise=rounding, seed=len(self._floors))
        nudged = self._replayer.run(self.plan, self._settings.scale, alter=nudge)
        if nudged.symptom is None:
            self._floors.append(
                _Floor(*(error(nudged, self.outcome) for error in (distance, result_error, loss_error)))
            )
            self.lost = steady(self.lost, nudged, self.outcome)
        else:
            self._floors.append(_Floor(0.0, 0.0, 0.0))
