"""Keeping a record of each incident under a Trainer."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_amp_guard._frontends.callbacks.base import Monitor, harmless
from lightning_amp_guard._frontends.loggers import board_of, folder_of
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._report.incident_log import IncidentLog, save_batch
from lightning_amp_guard._utils import checks


class IncidentReporter(Monitor):
    """Writes each incident as it happens, to the loggers and to `amp_guard/incidents.jsonl` in the log folder.

    Args:
        save_batch: Also save the batch that provoked the incident, beside that file. Each rank saves its own.
    """

    def __init__(self, *, save_batch: bool = False) -> None:
        super().__init__()
        self.save_batch = checks.flag("save_batch", save_batch)
        self._shared_folder: str | None = None
        self._log = IncidentLog()

    @harmless
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._shared_folder = None
        if stage == "fit":
            self._log = IncidentLog()
        if self.save_batch and trainer.world_size > 1:
            # Only rank 0 knows which version_N the logger took, and an incident is no time for a collective.
            self._shared_folder = trainer.strategy.broadcast(self._folder(trainer) if trainer.is_global_zero else None)

    @harmless
    def on_guard_incident(self, trainer: Trainer, pl_module: LightningModule, incident: Incident, batch: Any) -> None:
        board, batch_file = board_of(trainer), None
        if self.save_batch and batch is not None:
            with board.tolerating("the file for the failing batch"):
                stem = f"batch-step{incident.step}-rank{trainer.global_rank}"
                batch_file = save_batch(self._folder(trainer), stem, batch)
        if trainer.is_global_zero:
            self._log.write(board, self._folder(trainer), incident, batch_file)

    def _folder(self, trainer: Trainer) -> str:
        return self._shared_folder or folder_of(trainer.logger) or trainer.default_root_dir
