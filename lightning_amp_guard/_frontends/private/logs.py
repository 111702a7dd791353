"""What `self.log` has stored."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._utils.tensors import all_finite


def logged_values(trainer: Trainer) -> list[dict[Any, Any]]:
    """The dicts that `self.log` writes to: that of all entries, then each entry's own."""
    results = None if trainer.predicting else trainer._results
    return [] if results is None else [results, *(entry.__dict__ for entry in results.values())]


def logged_in(trainer: Trainer, hook: str) -> dict[str, Tensor]:
    """The values that hooks of this name have logged in the epoch, as this rank has them."""
    entries = [entry for entry in (trainer._results or {}).values() if entry.is_tensor and not entry.has_reset]
    return {entry.meta.name: entry.value for entry in entries if entry.meta.fx == hook}


def first_logged(trainer: Trainer, start: Snapshot) -> list[Tensor]:
    """The values of the keys that have been logged for the first time since `start`."""
    entries = logged_values(trainer)[1:]
    return [entry["value"] for entry in entries if entry["is_tensor"] and id(entry) not in start.objects]


def drop_bad_logs(trainer: Trainer, start: Snapshot, hook: str | None = None) -> None:
    """Take back what was logged since `start` under keys that are no longer finite: all, or a `hook`'s epoch means."""
    results: dict[str, Any] = trainer._results or {}
    for key, entry in list(results.items()):
        chosen = hook is None or (entry.meta.fx == hook and entry.meta.on_epoch)
        if chosen and entry.is_tensor and not all_finite(entry.value):
            if id(vars(entry)) in start.objects:
                start.restore(only=[change for change in start.diff() if change.holder is vars(entry)])
                entry._forward_cache = None
            else:
                del results[key]


def forget_logged_step(trainer: Trainer) -> None:
    """After a rollback, keep the last step's values from being logged again as this one's."""
    for key, entry in (trainer._results or {}).items():
        if key.startswith("training_step."):
            entry._forward_cache = None


def begin_batch(model: LightningModule, batch: Any, step_name: str | None) -> None:
    """Tell `self.log` which batch and which step it is being called from."""
    model._current_fx_name = step_name
    results = None if model.trainer.predicting else model.trainer._results
    if results is not None:
        results.batch, results.batch_size = batch, None
