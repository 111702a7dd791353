"""Keeping a record of each incident: in TensorBoard, in a JSON Lines file, and with its batch."""

from __future__ import annotations

import io
import itertools
import json
import math
import os
from typing import Any

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import LightningModule, Trainer

from lightning_amp_guard.base import checks as options
from lightning_amp_guard.base.tree import map_tensors
from lightning_amp_guard.incident import Incident, to_record
from lightning_amp_guard.integrations.callbacks.base import Monitor, harmless
from lightning_amp_guard.report import board

FORMAT_VERSION = 1
FOLDER = "amp_guard"
FILE = "incidents.jsonl"


class IncidentReporter(Monitor):
    """Writes each incident as it happens, to TensorBoard and to `amp_guard/incidents.jsonl` in the log folder.

    Args:
        save_batch: Also save the batch that provoked the incident, beside that file. Each rank saves its own.
    """

    def __init__(self, *, save_batch: bool = False) -> None:
        self.save_batch = options.flag("save_batch", save_batch)
        self._shared_folder: str | None = None
        self._latest: list[Incident] = []

    @harmless
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._shared_folder = None
        if stage == "fit":
            self._latest = []
        if self.save_batch and trainer.world_size > 1:
            # Only rank 0 knows which version_N the logger took, and an incident is no time for a collective.
            self._shared_folder = trainer.strategy.broadcast(_folder(trainer) if trainer.is_global_zero else None)

    @harmless
    def on_guard_incident(self, trainer: Trainer, pl_module: LightningModule, incident: Incident, batch: Any) -> None:
        batch_file = None
        if self.save_batch and batch is not None:
            with board.tolerated(trainer, "the file for the failing batch"):
                folder = self._shared_folder or _folder(trainer)
                batch_file = _save_batch(folder, f"batch-step{incident.step}-rank{trainer.global_rank}", batch)
        if not trainer.is_global_zero:
            return
        with board.tolerated(trainer, FILE):
            record = {"version": FORMAT_VERSION, **to_record(incident), "message": str(incident), "batch": batch_file}
            _append(
                _folder(trainer), json.dumps({key: _strict(value) for key, value in record.items()}, allow_nan=False)
            )
        # TensorBoard keeps one text for a tag and a step, so a later one has to repeat those before it.
        self._latest = [*(earlier for earlier in self._latest if earlier.step == incident.step), incident]
        board.text(trainer, board.INCIDENTS, "\n\n".join(map(str, self._latest)), incident.step)


def _folder(trainer: Trainer) -> str:
    # trainer.log_dir broadcasts, so one rank alone cannot ask for it.
    logger = trainer.logger
    root = logger and (logger.log_dir or logger.save_dir)
    return f"{os.fspath(root or trainer.default_root_dir)}/{FOLDER}"


def _strict(value: Any) -> Any:
    """JSON has no numbers for these, and Python's `float` and JavaScript's `Number` both read the words."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _append(folder: str, line: str) -> None:
    filesystem, path = url_to_fs(folder)
    filesystem.makedirs(path, exist_ok=True)
    path = f"{path}/{FILE}"
    # A write that was cut short, as by a full disk, must not take the next record with it.
    size = filesystem.size(path) if filesystem.exists(path) else 0
    unfinished = size > 0 and filesystem.cat_file(path, start=size - 1) != b"\n"
    with filesystem.open(path, "ab") as file:
        file.write(b"\n" * unfinished + line.encode("ascii") + b"\n")


def _save_batch(folder: str, stem: str, batch: Any) -> str:
    # A batch may be a view of the whole data set, all of which torch.save would write.
    own = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), batch, objects=True)
    content = io.BytesIO()
    torch.save(own, content)
    filesystem, path = url_to_fs(folder)
    filesystem.makedirs(path, exist_ok=True)
    names = itertools.chain([f"{stem}.pt"], (f"{stem}-{copy}.pt" for copy in itertools.count(2)))
    name = next(name for name in names if not filesystem.exists(f"{path}/{name}"))
    filesystem.pipe_file(f"{path}/{name}", content.getvalue())
    return name
