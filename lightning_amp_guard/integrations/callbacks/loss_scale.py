"""`LossScaleMonitor`."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_amp_guard.base import checks as options
from lightning_amp_guard.incident import Incident, counted
from lightning_amp_guard.integrations.callbacks.base import Guard, Monitor, Update, harmless, stock_only
from lightning_amp_guard.integrations.callbacks.stock_scaler import StockScaler
from lightning_amp_guard.plan import check_version
from lightning_amp_guard.report import board
from lightning_amp_guard.report.scale_history import ScaleHistory, log2

STATE_VERSION = 1


class LossScaleMonitor(Monitor):
    """Logs every change of the loss scale, counts applied and skipped updates, and warns when the scale collapses.

    Under a precision that has no loss scale it only counts updates.

    Args:
        collapse_below: A back-off to less than this scale is a collapse, as is a fall of ten bits from a steady
            scale. Lower it if the loss is so large that it needs a scale below 1.
    """

    def __init__(self, *, collapse_below: float = 1.0) -> None:
        self.collapse_below = options.non_negative("collapse_below", collapse_below)
        self._history = ScaleHistory()
        self._stock: StockScaler | None = None
        self._from_guard: list[Update] = []
        self._has_scale = True
        self._step = 0
        self._written = 0

    @property
    def history(self) -> list[tuple[int, float]]:
        """The latest 1,000 scales, each with the first step that used it. The logs have them all."""
        return list(self._history.changes)

    @property
    def applied_updates(self) -> dict[int, int]:
        """By index into `trainer.optimizers`."""
        return dict(self._history.applied)

    @property
    def skipped_updates(self) -> dict[int, int]:
        """By index into `trainer.optimizers`."""
        return dict(self._history.skipped)

    @property
    def collapsed(self) -> bool:
        """Whether the scale has collapsed and not recovered since."""
        return self._history.collapsed

    @harmless
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            if trainer.global_step == 0:  # A checkpoint is loaded after this.
                self._history, self._step, self._written = ScaleHistory(), 0, 0
            board.layout(trainer)

    @harmless
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_scale = True
        if not isinstance(trainer.precision_plugin, Guard):
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._has_scale = isinstance(scaler, GradScaler) and scaler.is_enabled()
            self._stock = StockScaler(scaler if self._has_scale else None)

    @harmless
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stock is not None:
            self._stock.read_scaler()

    @stock_only
    @harmless
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._stock is not None:
            optimizers = trainer.optimizers
            index = optimizers.index(optimizer) if optimizer in optimizers else 0
            self._stock.attempt(trainer.global_step, index, optimizer)

    def on_guard_update(self, trainer: Trainer, update: Update) -> None:
        self._from_guard.append(update)

    @harmless
    def on_guard_incident(self, trainer: Trainer, pl_module: LightningModule, incident: Incident, batch: Any) -> None:
        if incident.repaired and incident.stage == "train":
            self._history.search_again()

    @harmless
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._stock is not None and self._has_scale and not outputs and pl_module.automatic_optimization:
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

    @harmless
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer)

    @harmless
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._stock is not None:
            self._stock.withdraw(trainer.global_step)
        self._finish(trainer)

    def state_dict(self) -> dict[str, Any]:
        history = dataclasses.asdict(self._history)
        return {"version": STATE_VERSION, "step": self._step, "written": self._written, "history": history}

    @harmless
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict.get("version"), STATE_VERSION, "LossScaleMonitor's state")
        self._history = ScaleHistory(**state_dict["history"])
        self._step, self._written = state_dict["step"], state_dict["written"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stock": None}

    def _finish(self, trainer: Trainer) -> None:
        try:
            self._catch_up(trainer, wait=True)
        finally:
            if self._stock is not None:
                self._stock.remove()
                self._stock = None
        if self._written < self._step:
            self._write(trainer, self._step)

    def _catch_up(self, trainer: Trainer, *, wait: bool) -> None:
        if self._stock is not None:
            for step, update in self._stock.updates(wait=wait):
                self._note(trainer, step, update)
        elif self._from_guard:
            updates, self._from_guard = self._from_guard, []
            # A batch that raised has updates that global_step does not count.
            for step, update in enumerate(updates, max(trainer.global_step - len(updates), self._step)):
                self._note(trainer, step, update)

    def _note(self, trainer: Trainer, step: int, update: Update) -> None:
        history = self._history
        if self._has_scale and history.note_scale(step, update.scale_before):
            self._write(trainer, step)
        collapses = history.note_update(step, update, self.collapse_below)
        self._step = step + 1
        changed = self._has_scale and history.note_scale(self._step, update.scale_after)
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if changed or (every and self._step % every == 0):
            self._write(trainer, self._step)
        if collapses and trainer.is_global_zero:
            warnings.warn(self._describe_collapse(trainer, step, update.scale_after), stacklevel=2)

    def _write(self, trainer: Trainer, step: int) -> None:
        """Log how things stand as `step` begins."""
        self._written = step
        history, plugin = self._history, trainer.precision_plugin
        values = {board.SKIPPED: float(sum(history.skipped.values()))}
        if len(trainer.optimizers) > 1:
            for index in range(len(trainer.optimizers)):
                values[f"{board.SKIPPED}/optimizer_{index}"] = float(history.skipped.get(index, 0))
        if self._has_scale and history.changes:
            values[board.LOSS_SCALE] = log2(history.changes[-1][1])
        if isinstance(plugin, Guard):
            values[board.HALF_FLOP_SHARE] = plugin.half_flop_share
        board.scalars(trainer, values, step)

    def _describe_collapse(self, trainer: Trainer, step: int, scale: float) -> str:
        history = self._history
        since, start = history.settled or history.changes[0]
        skipped = sum(history.skipped.values())
        advice = (
            "trainer.precision_plugin.incidents has what the guard found."
            if isinstance(trainer.precision_plugin, Guard)
            else 'Add NonFiniteDetector() to find where, or train with precision="guarded16" to have it repaired.'
        )
        return (
            f"amp-guard, step {step}: the loss scale has collapsed, from 2^{log2(start):.3g} at step {since} to "
            f"2^{log2(scale):.3g}, with {skipped} of {counted(skipped + sum(history.applied.values()), 'update')} "
            "skipped. The ordinary search for a scale does not go this far. The usual causes are NaN in the data, or "
            f"an op whose result or derivative does not fit fp16 at any scale. {advice}"
        )
