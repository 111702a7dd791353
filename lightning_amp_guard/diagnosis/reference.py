"""The fp32 replay that others are measured against, and the model's own noise floor."""

from __future__ import annotations

import torch

from lightning_amp_guard.base.formats import BF16, FP16
from lightning_amp_guard.diagnosis.finding import Settings
from lightning_amp_guard.plan import Plan, uses_fp16
from lightning_amp_guard.plan.attachment import ALL_FP32
from lightning_amp_guard.plan.modules import named_modules
from lightning_amp_guard.replay.alteration import Alteration
from lightning_amp_guard.replay.outcome import Outcome, distance, is_noise, loss_error
from lightning_amp_guard.replay.replayer import Replayer

_CLOSE = 0.1
_TIMES_THE_FLOOR = 3.0


class Reference:
    """Deep networks amplify any rounding: the healthy fp16 gradients of ResNet-50 lie 58% from fp32's.

    So distances are held against the floor, which is how far fp32's own results move when every weight is nudged by
    one rounding step. It costs a replay, and is measured only once a distance is too large to pass without it.
    """

    def __init__(self, replayer: Replayer, settings: Settings) -> None:
        self._replayer = replayer
        self._settings = settings
        self.plan = ALL_FP32
        self.outcome = replayer.run(self.plan, settings.scale, trace=True)
        self._floor: float | None = None
        self._loss_counts = True

    def spare_half_only_modules(self) -> None:
        """Where the fp32 replay raised, try again with that kind of module in fp16. Some kernels know no other."""
        modules = dict(named_modules(self._replayer.model))
        raised = next((event.site.module for event in self.outcome.trace.blamed if event.kind == "raised"), "")
        if raised:
            kin = [path for path, module in modules.items() if path and type(module) is type(modules[raised])]
            self.plan = Plan({**ALL_FP32, **dict.fromkeys(kin, torch.float16)})
            self.outcome = self._replayer.run(self.plan, self._settings.scale, trace=True)

    def agrees(self, got: Outcome) -> bool:
        if got.symptom is not None:
            return False
        if self._floor is None and distance(got, self.outcome) > _CLOSE:
            self._measure_floor()
        noise = self._floor or 0.0
        # A distance of 1 is that of no gradient at all, so beyond it only the floor itself excuses anything.
        allowed = max(_CLOSE, min(_TIMES_THE_FLOOR * noise, 1.0), noise)
        return distance(got, self.outcome, loss=self._loss_counts) <= allowed

    def _measure_floor(self) -> None:
        rounding = (FP16 if uses_fp16(self._settings.plan) else BF16).rounding
        nudged = self._replayer.run(self.plan, self._settings.scale, alter=Alteration(noise=rounding))
        self._floor = 0.0
        if nudged.symptom is None:
            # A loss that is zero by construction is rounding noise in any dtype, and at times exactly 0.
            self._loss_counts = loss_error(nudged, self.outcome) < _CLOSE and not is_noise(self.outcome)
            self._floor = distance(nudged, self.outcome, loss=self._loss_counts)
