"""Watching and diagnosing training steps under a precision plugin that is not ours."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._diagnosis.failure import diagnose, undiagnosed
from lightning_amp_guard._diagnosis.finding import (
    SEARCH_FLOOR,
    Fault,
    Finding,
    PrecisionFault,
    ScaleTooHigh,
    Settings,
    Undiagnosed,
)
from lightning_amp_guard._distributed.ranks import SOLO
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.callbacks.base import Monitors, ranks_of
from lightning_amp_guard._frontends.outer_state import AroundModule
from lightning_amp_guard._frontends.steps import training_step_of
from lightning_amp_guard._guard.manual import LONGEST_WINDOW
from lightning_amp_guard._guard.step import Replay
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls, Replayer
from lightning_amp_guard._rollback.health import HealthCheck, Symptom
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._run.trend import LossTrend
from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.repeats import is_due
from lightning_amp_guard._utils.tensors import as_scalar, found_inf_in, gradients_of, weights_of


class StockWatch:
    """Does what the guard does up to the diagnosis, from a callback's hooks, and changes nothing."""

    def __init__(self, model: LightningModule) -> None:
        self._model = model
        self._trainer = trainer = model.trainer
        self._device, self._ranks = trainer.strategy.root_device, ranks_of(trainer)
        self._state = ModelState(model, AroundModule(model, with_logs=False))
        self._state.edits_batches = True
        self._state.holds_iterators = False
        self._watch = HealthCheck(self._state, self._device)
        self._trend = LossTrend()
        self._takes_index = private.takes_batch_index(model.training_step)
        self._window: Window | None = None
        self._losses: list[Tensor] = []
        self._stepped = True
        self._failures = 0
        self._searching = False

    def begin_batch(self, batch: Any, batch_idx: int) -> None:
        """Record a batch, in a new window if an optimizer has stepped since the last one."""
        if self._stepped or self._window is None or len(self._window) >= LONGEST_WINDOW:
            self.close()
            if is_due(batch_idx):
                self._state.scan()
            self._window = Window(self._state, self._device)
        self._stepped = False
        self._window.add((batch, batch_idx) if self._takes_index else (batch,))

    def close(self) -> None:
        window, self._window, self._losses = self._window, None, []
        if window is not None:
            window.close()

    def note_loss(self, loss: Tensor) -> None:
        self._losses.append(as_scalar(loss))
        if self._window is not None:
            self._window.learn_from_call()

    def check(self, optimizer: Optimizer) -> tuple[Fault, Any] | None:
        """Return the fault in the update that is about to be made, if there is one, and its batch."""
        self._stepped = True
        if self._window is None:
            return None
        found_inf = found_inf_in(gradients_of(weights_of(optimizer)))
        scale = torch.ones((), device=self._device)
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        losses, self._losses = self._losses, []
        # This is the one transfer to the host.
        health = self._watch.read(self._window.start, losses, found_inf, scaler.scale(scale) if scaler else scale)
        self._window.learn()
        if health.symptom in (None, "gradient") and health.loss is not None:
            self._trend.note(health.loss / health.scale)
        self._searching &= health.symptom is not None
        if health.symptom is None or (health.symptom == "gradient" and self._searching and health.scale > SEARCH_FLOOR):
            return None
        self._failures += 1
        # A run that fails on every step is diagnosed ever more rarely.
        if self._failures > 8 and not is_due(self._failures):
            return None
        finding = self._diagnose(self._window, health.symptom, health.scale)
        if not isinstance(finding, Fault):
            self._searching, self._failures = isinstance(finding, ScaleTooHigh), self._failures - 1
            return None
        if self._ranks.knows_all(not isinstance(finding, Undiagnosed)):
            self._sample(self._window, health.scale)
        return finding, self._window.arguments(-1)[0]

    def _sample(self, window: Window, scale: float) -> None:
        """Take the first sample of ranges from one more replay, since the run may end with this step."""
        monitors, step = Monitors(self._model), training_step_of(self._model)

        def sampled(calls: Calls, recorder: Recorder) -> None:
            for ranges in logs:
                ranges.due = 0
                ranges.begin(monitors.view())
            try:
                Replay(step, window.start)(calls, recorder)
            finally:
                monitors.stop_recording()

        if logs := monitors.unsampled:
            with ignoring(ReplayError), Replayer(window, sampled) as replayer:
                replayer.run(Plan(), scale, compare=False)

    def explain(self, error: Exception) -> tuple[Fault, Any] | None:
        """Return the fault and its batch, if the step at hand has raised `error` and does not in fp32."""
        if self._window is None or self._stepped or not self._trainer.training or self._ranks.is_final(error):
            return None
        finding = self._diagnose(self._window, "exception", 1.0, error)
        return (finding, self._window.arguments(-1)[0]) if isinstance(finding, PrecisionFault) else None

    def _diagnose(self, window: Window, symptom: Symptom, scale: float, raised: Exception | None = None) -> Finding:
        """Return what replays on this rank alone find in a window that has failed."""
        model, ranks = self._model, self._ranks
        is_routine = symptom == "gradient" and scale > SEARCH_FLOOR
        step = training_step_of(model)
        if is_routine and not ranks.knows_all(is_routine):
            return ScaleTooHigh()  # A replay fires DDP's hooks, which a healthy run must be spared.
        try:
            if step.unreplayable:
                raise ReplayError(step.unreplayable)
            Monitors(model).stop_recording()
            settings = Settings(plan=Plan(), scale=scale, min_scale=2.0**-24)
            procedure = functools.partial(
                diagnose, settings=settings, symptom=symptom, runaway=self._trend.runaway(), repair=False
            )
            finding, replays = ranks.replay(window, Replay(step, window.start), procedure, SOLO, raised)
            return replace(finding, replays=replays) if isinstance(finding, Fault) else finding
        except ReplayError as error:
            return ScaleTooHigh() if is_routine else undiagnosed(symptom, error)
