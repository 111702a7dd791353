"""`LossScaleMonitor`, and following a stock `GradScaler` for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_amp_guard import _migrations
from lightning_amp_guard._frontends.callbacks.base import ChartingMonitor, view_of
from lightning_amp_guard._frontends.trainer.plugin import GuardedMixin
from lightning_amp_guard._monitors.monitoring import harmless
from lightning_amp_guard._monitors.scale_log import ScaleLog, Update
from lightning_amp_guard._run.loss_scale import LossScale
from lightning_amp_guard._utils import checks
from lightning_amp_guard._utils.pickling import public

UPDATES_PER_READ = 50


@public
class LossScaleMonitor(ChartingMonitor):
    """Logs every change of the loss scale, counts applied and skipped updates, and warns when the scale collapses.

    Under a precision that has no loss scale it only counts updates. Under `16-mixed` it works the scale out from the
    skipped updates and reads it once an epoch, so one that is set by hand shows from the next. With a fused optimizer
    the logs lag by up to 50 updates. An optimizer wrapper that takes no step hooks costs two reads for each update.

    Args:
        collapse_below: A back-off to less than this scale is a collapse, as is a fall of ten bits from one that
            had held for 20 updates. Lower it if the loss is so large that it needs a scale below 1.
    """

    _log: ScaleLog
    _migrate = _migrations.loss_scale_monitor

    def __init__(self, *, collapse_below: float = 1.0) -> None:
        super().__init__()
        self.collapse_below = checks.non_negative("collapse_below", collapse_below)
        self._start_afresh()
        self._stock: StockScaler | None = None
        """None in a guarded run, where the guard tells of each update."""

    def _start_afresh(self) -> None:
        self._log = ScaleLog(self.collapse_below)

    @property
    def history(self) -> list[tuple[int, float]]:
        """The latest 1,000 scales, each with the first step that used it. The logs have them all."""
        return list(self._log.history.changes)

    @property
    def applied_updates(self) -> dict[int, int]:
        """By index into `trainer.optimizers`."""
        return dict(self._log.history.applied)

    @property
    def skipped_updates(self) -> dict[int, int]:
        """By index into `trainer.optimizers`."""
        return dict(self._log.history.skipped)

    @property
    def collapsed(self) -> bool:
        """Whether the scale has collapsed and not recovered since."""
        return self._log.history.collapsed

    @harmless
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._log.has_scale = isinstance(scaler, GradScaler) and scaler.is_enabled()
        self._log.every_n_steps = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not isinstance(trainer.precision_plugin, GuardedMixin):
            self._stock = StockScaler(scaler if self._log.has_scale else None)

    @harmless
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stock is not None:
            self._stock.read_scaler()

    @harmless
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._stock is not None:
            optimizers = trainer.optimizers
            index = optimizers.index(optimizer) if optimizer in optimizers else 0
            self._stock.attempt(trainer.global_step, index, optimizer)

    @harmless
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._stock is not None and self._log.has_scale and not outputs and pl_module.automatic_optimization:
            # training_step returned None. Lightning announces the update all the same, but leaves the scaler alone.
            self._stock.withdraw(trainer.global_step - 1)
        self._catch_up(trainer, wait=False)

    @harmless
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._catch_up(trainer, wait=True)

    @harmless
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning has taken state_dict() by now, when a fused optimizer's verdicts may have been unread.
        if self._stock is not None and self.state_key in checkpoint.get("callbacks", {}):
            self._catch_up(trainer, wait=True)
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def _options_and_state(self) -> _migrations.Upgraded:
        return {"collapse_below": self.collapse_below}, self._log.state_dict()

    def _rebuild(self, options: dict[str, Any], state: dict[str, Any]) -> None:
        LossScaleMonitor.__init__(self, **options)
        self._log.load_state_dict(state)

    def _finish(self, trainer: Trainer) -> None:
        """Log the updates of a stock run that are still unread, and then the last scalars."""
        if self._stock is not None:
            self._stock.remove()
            self._stock.withdraw(trainer.global_step)  # An exception may have ended the run inside an update.
            self._catch_up(trainer, wait=True)
            self._stock = None
        super()._finish(trainer)

    def _catch_up(self, trainer: Trainer, *, wait: bool) -> None:
        """Log a stock run's updates so far. Unless told to `wait`, leave those whose outcome is still on the device."""
        if self._stock is not None:
            for step, update in self._stock.updates(wait=wait):
                self._log.note(lambda: view_of(trainer), step, update)


@dataclass
class _Attempt:
    step: int
    optimizer: int
    skipped: bool | Tensor
    asked_scale: float | None = None
    """The scale before the attempt, for an optimizer that takes no hooks."""


class StockScaler:
    """Turns Lightning's `on_before_optimizer_step` calls into `Update`s. With no scaler, every update is applied.

    It does not ask the scaler, since `get_scale()` waits for the device. The scaler skips an update by not calling
    `optimizer.step`, which a step hook notices for free, and its scale follows from the skips. A fused optimizer is
    always called and decides on the device, so its verdicts are read in bulk.
    """

    def __init__(self, scaler: GradScaler | None) -> None:
        self._scaler = scaler
        self._hooks: dict[Optimizer, RemovableHandle | None] = {}
        self._attempts: list[_Attempt] = []
        self._scale = LossScale(1.0, 1.0, 1.0, 1, minimum=0.0)
        self.read_scaler()

    def read_scaler(self) -> None:
        """Catch up with what anyone else did to the scaler. No attempts may be waiting."""
        if self._scaler is not None:
            state = self._scaler.state_dict()
            settings = {name: state[name] for name in ("growth_factor", "backoff_factor", "growth_interval")}
            self._scale = self._scale._replace(**settings).resumed(state)

    def attempt(self, step: int, index: int, optimizer: Optimizer) -> None:
        """Note that the optimizer with this `index` is about to be handed to the scaler."""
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
        """Return the steps and outcomes of the attempts so far. Unless told to `wait`, it may keep them for later."""
        self._ask_about_last()
        if on_device := [attempt for attempt in self._attempts if isinstance(attempt.skipped, Tensor)]:
            if not wait and len(self._attempts) < UPDATES_PER_READ:
                return []
            verdicts = torch.stack([torch.as_tensor(attempt.skipped).reshape(()) for attempt in on_device])
            for attempt, verdict in zip(on_device, verdicts.cpu().tolist(), strict=True):
                attempt.skipped = bool(verdict)
        attempts, self._attempts = self._attempts, []
        return [(attempt.step, self._advance(attempt, last=attempt is attempts[-1])) for attempt in attempts]

    def remove(self) -> None:
        for handle in filter(None, self._hooks.values()):
            handle.remove()

    def _on_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._attempts and self._attempts[-1].skipped is True:
            found_inf = getattr(optimizer, "found_inf", None)
            self._attempts[-1].skipped = found_inf if isinstance(found_inf, Tensor) else False

    def _ask_about_last(self) -> None:
        if self._attempts and self._scaler is not None and (before := self._attempts[-1].asked_scale) is not None:
            self._attempts[-1].skipped = self._scaler.get_scale() < before
            self._attempts[-1].asked_scale = None

    def _advance(self, attempt: _Attempt, *, last: bool) -> Update:
        """Work out the stock scaler's scale after an attempt, and return that update. `last` is the newest."""
        before = self._scale
        if self._scaler is not None:
            self._scale = before.after_overflow() if attempt.skipped else before.after_update()
            # A subclass may have its own rules, such as a floor.
            if last and self._scale.value != before.value and type(self._scaler).update is not GradScaler.update:
                self.read_scaler()
        return Update(attempt.optimizer, not attempt.skipped, before.value, self._scale.value)
