"""Keeping one plan at a time on a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._ops.upcast import CastIfRefused
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.gathering import Gathering, casts_down
from lightning_amp_guard._plan.regions import Regions
from lightning_amp_guard._utils.patches import uncompiled

ALL_FP32 = Plan({"": torch.float32})
_KEPT = 2  # One plan for training and one for evaluation.


class Attachment:
    """Keeps the regions of recent plans, since new ones would make `torch.compile` compile again."""

    def __init__(self, model: nn.Module) -> None:
        self.plan: Plan | None = None
        """The plan that the model follows now."""
        self._model = model
        self._regions: dict[Plan, Regions] = {}
        self._current: Regions | None = None

    def attach(self, plan: Plan | None) -> None:
        """Make the model follow `plan`, also if it has changed since the last call. None takes the plan off."""
        if plan is self.plan and (self._current is None or self._current.still_fit()):
            return
        if self._current is not None:
            self._current.detach()
        self.plan = self._current = None
        if plan is not None:
            regions = self._regions.pop(plan, None)
            if regions is None or not regions.still_fit():
                regions = Regions(self._model, plan, plan.strict, private=True)
            self._regions = dict([*self._regions.items(), (plan, regions)][-_KEPT:])
            regions.attach()
            self.plan, self._current = plan, regions

    @contextlib.contextmanager
    def detached(self) -> Iterator[None]:
        """Take the plan off for the length of a `with` block."""
        plan = self.plan
        self.attach(None)
        try:
            yield
        finally:
            self.attach(plan)

    @contextlib.contextmanager
    def in_fp32(self) -> Iterator[None]:
        """Run the whole model in fp32 and uncompiled for a while, on this rank alone."""
        # The other ranks go on gathering as before, so weights that come in 16 bits are widened where they are used.
        gathering = self._current.gathering if self._current else Gathering({}, {})
        gathers_half = any(map(casts_down, self._model.modules()))
        mixing = OpMode(CastIfRefused()) if gathers_half else contextlib.nullcontext()
        with self.detached(), Regions(self._model, ALL_FP32, gathering=gathering), mixing, uncompiled():
            self.plan = ALL_FP32
            try:
                yield
            finally:
                self.plan = None
