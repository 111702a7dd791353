"""Finding the first non-finite tensor that mattered."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard import _migrations
from lightning_amp_guard._diagnosis.finding import PrecisionFault, Undiagnosed
from lightning_amp_guard._frontends.callbacks.base import VOCABULARY, GuardPlugin, Monitors, harmless, stock_only
from lightning_amp_guard._frontends.callbacks.reporting import IncidentReporter
from lightning_amp_guard._frontends.callbacks.stock_watch import StockWatch
from lightning_amp_guard._incident import AmpGuardError, Incident, listing
from lightning_amp_guard._report.wording import Wording
from lightning_amp_guard._utils.pickling import PickledAsState, public
from lightning_amp_guard._utils.tensors import read


@public
class NonFiniteDetector(PickledAsState, IncidentReporter):
    """Reports where a training step first turned non-finite: the module, the op and the line.

    It stays quiet about masks of -inf and about a loss scale that is merely too high. Under `guarded16` the plugin
    does the finding, and this callback keeps the record.

    Args:
        on_fault: Whether to warn or to raise `AmpGuardError`. Under `guarded16`, only a fault that was not repaired
            raises.
        save_batch: Also save the batch that provoked an incident, in the log folder.
    """

    _migrate = _migrations.non_finite_detector

    def __init__(self, *, on_fault: Literal["warn", "raise"] = "warn", save_batch: bool = False) -> None:
        super().__init__(save_batch=save_batch)
        if on_fault not in ("warn", "raise"):
            raise ValueError(
                f"on_fault must be 'warn' or 'raise', got {on_fault!r}. Repairs take precision='guarded16'."
            )
        self.on_fault = on_fault
        self.incidents: list[Incident] = []
        """What this callback found by itself, under a precision other than `guarded16`."""
        self._watch: StockWatch | None = None
        self._named: set[str] = set()
        self._explained = False

    def _options_and_state(self) -> _migrations.Upgraded:
        return {"on_fault": self.on_fault, "save_batch": self.save_batch}, {"incidents": self.incidents}

    def _rebuild(self, options: dict[str, Any], state: dict[str, Any]) -> None:
        NonFiniteDetector.__init__(self, **options)
        self.incidents = list(state["incidents"])

    @harmless
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch = None if isinstance(trainer.precision_plugin, GuardPlugin) else StockWatch(pl_module)

    @stock_only
    @harmless
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._watch is not None:
            self._watch.begin_batch(batch, batch_idx)

    @stock_only
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._watch is not None:
            self._watch.note_loss(loss)

    @stock_only
    @harmless
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        found = self._watch and self._watch.check(optimizer)
        if not found:
            return
        fault, batch = found
        raises = self.on_fault == "raise"
        advice = (
            "precision='guarded16' can repair this"
            if isinstance(fault, PrecisionFault)
            else "no precision can mend this"
        )
        outcome = () if isinstance(fault, Undiagnosed) else (advice,)
        incident = Wording(pl_module, VOCABULARY).incident(
            fault, "raised" if raises else "reported", outcome, step=trainer.global_step, stage="train"
        )
        if any(replace(incident, step=0).headline == replace(other, step=0).headline for other in self.incidents):
            return
        self.incidents.append(incident)
        Monitors(pl_module).on_incident(incident, batch)
        warnings.warn(str(incident), stacklevel=2)

    def on_guard_incident(self, trainer: Trainer, pl_module: LightningModule, incident: Incident, batch: Any) -> None:
        super().on_guard_incident(trainer, pl_module, incident, batch)
        self._explained |= (incident.op or "").endswith("_epoch_end()") and incident.cause == "overflow"
        if not incident.repaired:
            self._explained |= incident.action == "reported"
            if self.on_fault == "raise":
                raise AmpGuardError(incident)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_metrics(trainer)  # A callback's on_train_epoch_end runs before the module's.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is not None:
            self._watch.close()
        self._watch = None
        self._check_metrics(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._check_metrics(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_metrics(trainer)

    @harmless
    def _check_metrics(self, trainer: Trainer) -> None:
        """Name the metrics that are not finite although no step has been blamed."""
        logged = {name: torch.as_tensor(value) for name, value in trainer.callback_metrics.items()}
        metrics = {name: value for name, value in logged.items() if name not in self._named and value.numel() == 1}
        values = read([value.float() for value in metrics.values()], trainer.strategy.root_device)
        names = [name for name, value in zip(metrics, values, strict=True) if not math.isfinite(value)]
        self._named.update(names)
        if names and not self._explained and trainer.is_global_zero:
            warnings.warn(
                f"amp-guard: {listing(map(repr, names))} ended epoch {trainer.current_epoch} as NaN or inf, and no "
                "step was found at fault. If an epoch-end hook computes it from fp16 outputs, call .float() on them "
                "first.",
                stacklevel=2,
            )
