"""`LossScaleMonitor`."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_amp_guard import _migrations
from lightning_amp_guard._frontends.callbacks.base import VOCABULARY, GuardPlugin, Monitor, harmless, stock_only
from lightning_amp_guard._frontends.callbacks.stock_scaler import StockScaler
from lightning_amp_guard._frontends.loggers import board_of
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._monitors.scale_log import ScaleLog, ScaleView, collapse_advice
from lightning_amp_guard._report.listener import Update
from lightning_amp_guard._utils import checks
from lightning_amp_guard._utils.pickling import PickledAsState, public


@public
class LossScaleMonitor(PickledAsState, Monitor):
    """Logs every change of the loss scale, counts applied and skipped updates, and warns when the scale collapses.

    Under a precision that has no loss scale it only counts updates.

    Args:
        collapse_below: A back-off to less than this scale is a collapse, as is a fall of ten bits from a steady
            scale. Lower it if the loss is so large that it needs a scale below 1.
    """

    _migrate = _migrations.loss_scale_monitor

    def __init__(self, *, collapse_below: float = 1.0) -> None:
        super().__init__()
        self._seen: ScaleView | None = None
        self.collapse_below = checks.non_negative("collapse_below", collapse_below)
        self._log = ScaleLog(self.collapse_below)
        self._stock: StockScaler | None = None
        self._from_guard: list[Update] = []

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
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            if trainer.global_step == 0:  # A checkpoint is loaded after this.
                self._log = ScaleLog(self.collapse_below)
            board_of(trainer).layout()

    @harmless
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._log.has_scale = isinstance(scaler, GradScaler) and scaler.is_enabled()
        if not isinstance(trainer.precision_plugin, GuardPlugin):
            self._stock = StockScaler(scaler if self._log.has_scale else None)

    @harmless
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen = None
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
        self._seen = None
        if incident.repaired and incident.stage == "train":
            self._log.history.search_again()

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

    @harmless
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer)

    @harmless
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._stock is not None:
            self._stock.withdraw(trainer.global_step)
        self._finish(trainer)

    def state_dict(self) -> dict[str, Any]:
        return self._log.state_dict()

    @harmless
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._log.load_state_dict(state_dict)

    def _options_and_state(self) -> _migrations.Upgraded:
        return {"collapse_below": self.collapse_below}, self._log.state_dict()

    def _rebuild(self, options: dict[str, Any], state: dict[str, Any]) -> None:
        LossScaleMonitor.__init__(self, **options)
        self._log.load_state_dict(state)

    def _finish(self, trainer: Trainer) -> None:
        try:
            self._catch_up(trainer, wait=True)
        finally:
            if self._stock is not None:
                self._stock.remove()
                self._stock = None
        self._seen = None
        self._log.finish(_view(trainer))

    def _catch_up(self, trainer: Trainer, *, wait: bool) -> None:
        if self._stock is not None:
            for step, update in self._stock.updates(wait=wait):
                self._log.note(self._view(trainer), step, update)
        elif self._from_guard:
            updates, self._from_guard = self._from_guard, []
            # A batch that raised has updates that global_step does not count.
            for step, update in enumerate(updates, max(trainer.global_step - len(updates), self._log.step)):
                self._log.note(self._view(trainer), step, update)

    def _view(self, trainer: Trainer) -> ScaleView:
        """It is made anew for each epoch, and after an incident."""
        self._seen = self._seen or _view(trainer)
        return self._seen


def _view(trainer: Trainer) -> ScaleView:
    plugin, every = trainer.precision_plugin, trainer.log_every_n_steps  # type: ignore[attr-defined]
    share, advice = None, collapse_advice(None)
    if isinstance(plugin, GuardPlugin):
        share, advice = plugin.half_flop_share, collapse_advice(VOCABULARY.handle, plugin.incidents)
    return ScaleView(board_of(trainer), every, len(trainer.optimizers), share, advice)
