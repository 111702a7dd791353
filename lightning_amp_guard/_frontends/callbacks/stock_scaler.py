"""Following a stock `GradScaler` without asking it, since `get_scale()` waits for the device.

The scaler skips an update by not calling `optimizer.step`, which a step hook notices for free, and its scale follows
from the skips. A fused optimizer is always called and decides on the device, so its verdicts are read in bulk.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_amp_guard._report.listener import Update
from lightning_amp_guard._run.loss_scale import LossScale

UPDATES_PER_READ = 50


@dataclass
class _Attempt:
    step: int
    optimizer: int
    skipped: bool | Tensor
    asked_scale: float | None = None
    """The scale before the attempt, for an optimizer that takes no hooks."""


class StockScaler:
    """Turns Lightning's `on_before_optimizer_step` calls into `Update`s. With no scaler, every update is applied."""

    def __init__(self, scaler: GradScaler | None) -> None:
        self._scaler = scaler
        self._hooks: dict[Optimizer, RemovableHandle | None] = {}
        self._attempts: list[_Attempt] = []
        self._on_device = False
        self._scale = LossScale(1.0, 1.0, 1.0, 1, minimum=0.0)
        self.read_scaler()

    def read_scaler(self) -> None:
        """Catch up with what anyone else did to the scaler. No attempts may be waiting."""
        if self._scaler is not None:
            state = self._scaler.state_dict()
            settings = {name: state[name] for name in ("growth_factor", "backoff_factor", "growth_interval")}
            self._scale = self._scale._replace(**settings).resumed(state)

    def attempt(self, step: int, index: int, optimizer: Optimizer) -> None:
        if self._scaler is None:
            # LBFGS announces one step once for each time that it evaluates the closure.
            if not self._attempts or (self._attempts[-1].step, self._attempts[-1].optimizer) != (step, index):
                self._attempts.append(_Attempt(step, index, skipped=False))
            return
        self._ask_about_last()
        if optimizer not in self._hooks:
            try:
                self._hooks[optimizer] = optimizer.register_step_pre_hook(self._on_step)
            except AttributeError:  # A wrapper that never ran Optimizer.__init__.
                self._hooks[optimizer] = None
        asked_scale = self._scaler.get_scale() if self._hooks[optimizer] is None else None
        self._attempts.append(_Attempt(step, index, skipped=True, asked_scale=asked_scale))

    def withdraw(self, step: int) -> None:
        """The attempt at `step`, if there was one, never reached the scaler."""
        if self._attempts and self._attempts[-1].step == step:
            self._attempts.pop()

    def updates(self, *, wait: bool) -> list[tuple[int, Update]]:
        """The steps and outcomes of the attempts so far. Unless told to `wait`, it may keep them for later."""
        self._ask_about_last()
        if self._on_device:
            if not wait and len(self._attempts) < UPDATES_PER_READ:
                return []
            self._read_verdicts()
        attempts, self._attempts = self._attempts, []
        return [(attempt.step, self._advance(attempt, last=attempt is attempts[-1])) for attempt in attempts]

    def remove(self) -> None:
        for handle in self._hooks.values():
            if handle is not None:
                handle.remove()
        self._hooks.clear()

    def _on_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._attempts and self._attempts[-1].skipped is True:
            found_inf = getattr(optimizer, "found_inf", None)
            self._on_device |= isinstance(found_inf, Tensor)
            self._attempts[-1].skipped = found_inf if isinstance(found_inf, Tensor) else False

    def _ask_about_last(self) -> None:
        if self._attempts and self._scaler is not None and (before := self._attempts[-1].asked_scale) is not None:
            self._attempts[-1].skipped = self._scaler.get_scale() < before
            self._attempts[-1].asked_scale = None

    def _read_verdicts(self) -> None:
        waiting = [(attempt, attempt.skipped) for attempt in self._attempts if isinstance(attempt.skipped, Tensor)]
        if waiting:
            verdicts = torch.stack([verdict.reshape(()) for _, verdict in waiting]).cpu().tolist()
            for (attempt, _), verdict in zip(waiting, verdicts, strict=True):
                attempt.skipped = bool(verdict)
        self._on_device = False

    def _advance(self, attempt: _Attempt, *, last: bool) -> Update:
        before = self._scale
        if self._scaler is not None:
            self._scale = before.after_overflow() if attempt.skipped else before.after_update()
            # A subclass may have its own rules, such as a floor.
            if last and self._scale.value != before.value and type(self._scaler).update is not GradScaler.update:
                self.read_scaler()
        return Update(attempt.optimizer, not attempt.skipped, before.value, self._scale.value)
