"""Lightning's loggers, as a `Board` writes to them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_amp_guard.base.repeats import Once
from lightning_amp_guard.report.board import Board

# The monitors share a Trainer's loggers, and between them should complain about each once.
_warnings: weakref.WeakKeyDictionary[Trainer, Once] = weakref.WeakKeyDictionary()


class LoggerWriter:
    def __init__(self, logger: Any) -> None:
        self.name = type(logger).__name__
        self._logger = logger

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        # This goes past `self.log`, which would put them among the metrics that the user's callbacks act on.
        self._logger.log_metrics(dict(values), step=step)
        if self.tensorboard() is None:  # That one saves in the background.
            self._logger.save()

    def tensorboard(self) -> Any:
        # By name, since Lightning has several TensorBoardLoggers, each with a choice of two SummaryWriters.
        writer = getattr(self._logger, "experiment", None)
        return writer if any(kind.__name__ == "SummaryWriter" for kind in type(writer).__mro__) else None


def board_of(trainer: Trainer) -> Board:
    writers = map(LoggerWriter, trainer.loggers)
    return Board(list(writers), _warnings.setdefault(trainer, Once()), speaks=trainer.is_global_zero)


def folder_of(logger: Any) -> str | None:
    """Where a logger keeps its files. Unlike `trainer.log_dir`, this is no collective."""
    folder = logger and (logger.log_dir or getattr(logger, "save_dir", None))
    return os.fspath(folder) if folder else None
