"""Watching and diagnosing training steps under a precision plugin that is not ours."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_amp_guard.base.tensors import as_scalar, is_measurable, local
from lightning_amp_guard.diagnosis.failure import diagnose, undiagnosed
from lightning_amp_guard.diagnosis.finding import Finding, Settings
from lightning_amp_guard.distributed.collectives import LocalCollectives
from lightning_amp_guard.guard.loss_scale import SEARCH_FLOOR
from lightning_amp_guard.guard.trend import LossTrend
from lightning_amp_guard.integrations.callbacks.base import Monitor
from lightning_amp_guard.integrations.replays import AutomaticStep, Calls, ManualStep
from lightning_amp_guard.integrations.training_loop import LONGEST_WINDOW, is_due, loop_state, takes, weights_of
from lightning_amp_guard.plan import Plan
from lightning_amp_guard.replay.outcome import ReplayError
from lightning_amp_guard.replay.recorder import Recorder
from lightning_amp_guard.replay.replayer import Replayer, Step
from lightning_amp_guard.rollback.health import Health, HealthCheck
from lightning_amp_guard.rollback.state import ModelState
from lightning_amp_guard.rollback.window import Window


class StockWatch:
    """Does what the guard does up to the diagnosis, from a callback's hooks, and changes nothing."""

    def __init__(self, model: LightningModule) -> None:
        self._model = model
        self._trainer = trainer = model.trainer
        self._device = trainer.strategy.root_device
        self._state = ModelState(model, [model.training_step], lambda: loop_state(trainer))
        self._state.uses_other_rngs = True  # There are no audits here to find out.
        self._watch = HealthCheck(self._state, self._device)
        self._trend = LossTrend()
        self._takes_index = takes(model.training_step, "batch_idx", positional=2)
        self._window: Window | None = None
        self._losses: list[Tensor] = []
        self._stepped = True
        self._failures = 0
        self._searching = False

    def begin_batch(self, batch: Any, batch_idx: int) -> None:
        if self._stepped or self._window is None or len(self._window) >= LONGEST_WINDOW:
            manual = not self._model.automatic_optimization
            weights = [weight for optimizer in self._trainer.optimizers for weight in weights_of(optimizer)]
            self._window, self._losses = None, []
            if is_due(batch_idx):
                self._state.scan()
            self._window = Window(self._state, self._device, moving=weights if manual else ())
        self._stepped = False
        self._window.add((batch, batch_idx) if self._takes_index else (batch,))

    def note_loss(self, loss: Tensor) -> None:
        self._losses.append(as_scalar(loss))

    def check(self, optimizer: Optimizer) -> tuple[Finding, Any] | None:
        """The fault in the update that is about to be made, if there is one, and its batch."""
        self._stepped = True
        if self._window is None:
            return None
        reading = self._read(optimizer)
        if reading.symptom in (None, "gradient") and reading.loss is not None:
            self._trend.add(reading.loss / reading.scale)
        self._searching &= reading.symptom is not None
        if reading.symptom is None or (
            reading.symptom == "gradient" and self._searching and reading.scale > SEARCH_FLOOR
        ):
            return None
        self._failures += 1
        # A run that fails on every step is looked at ever more rarely.
        if self._failures > 8 and not is_due(self._failures):
            return None
        finding = self._diagnose(self._window, reading)
        if finding.cause is None:
            self._searching, self._failures = not finding.dismissed, self._failures - 1
            return None
        return finding, self._window.arguments(-1)[0]

    def _read(self, optimizer: Optimizer) -> Health:
        gradients = [local(weight.grad) for weight in weights_of(optimizer) if weight.grad is not None]
        gradients = list(filter(is_measurable, gradients))
        norms = [norm.to(self._device) for norm in torch._foreach_norm(gradients, math.inf)] if gradients else []
        found_inf = [torch.stack(norms).isfinite().logical_not().any().float()] if norms else []
        scale = torch.ones((), device=self._device)
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        losses, self._losses = self._losses, []
        start = self._window.start if self._window else None
        return self._watch.read(start, losses, found_inf, scale if scaler is None else scaler.scale(scale))

    def _diagnose(self, window: Window, reading: Health) -> Finding:
        model, trainer, symptom = self._model, self._trainer, reading.symptom
        assert symptom is not None
        try:
            if takes(model.training_step, "dataloader_iter"):
                raise ReplayError("it takes dataloader_iter, so its batches are not known")
            several = trainer.world_size > 1
            if several and not isinstance(trainer.model, DistributedDataParallel):
                raise ReplayError("the model is sharded, and one rank alone cannot run it")
            if several and symptom == "gradient" and reading.scale > SEARCH_FLOOR:
                return Finding(cause=None)  # A replay fires DDP's hooks, which a healthy run must be spared.
            for monitor in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(monitor, Monitor):
                    monitor.on_guard_replay(trainer)
            step = AutomaticStep(model) if model.automatic_optimization else ManualStep(model)
            settings = Settings(plan=Plan(), scale=reading.scale, min_scale=2.0**-24)
            with Replayer(window, functools.partial(_alone, step) if several else step) as replayer:
                finding = diagnose(replayer, settings, symptom, runaway=self._trend.runaway(), repair=False)
            return replace(finding, replays=replayer.count)
        except ReplayError as error:
            routine = symptom == "gradient" and reading.scale > SEARCH_FLOOR
            return Finding(cause=None) if routine else undiagnosed(symptom, error)


def _alone(step: Step, calls: Calls, recorder: Recorder) -> None:
    with LocalCollectives().active():
        step(calls, recorder)
