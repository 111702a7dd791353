"""Lightning's loggers, as a `Board` writes to them and as a replay must not."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_amp_guard._frontends.private import is_a
from lightning_amp_guard._monitors.board import Board, Writer
from lightning_amp_guard._utils.repeats import Once

# The monitors share a Trainer's loggers, and between them should complain about each once.
_warnings: weakref.WeakKeyDictionary[Trainer, Once] = weakref.WeakKeyDictionary()


class LoggerWriter(Writer):
    """Writes to one logger of a Trainer or a Fabric."""

    def __init__(self, logger: Any) -> None:
        self.name = type(logger).__name__
        self._logger = logger

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        # This goes past `self.log`, which would put them among the metrics that the user's callbacks act on.
        self._logger.log_metrics(dict(values), step=step)
        if self.tensorboard() is None:  # That one saves in the background.
            self._logger.save()

    def texts(self, tag: str, texts: Mapping[int, str]) -> None:
        logger, step = self._logger, list(texts)[-1]
        if is_a(logger, "WandbLogger"):
            # A run's page shows only the newest table under a key.
            logger.log_text(tag, columns=["step", "text"], data=list(map(list, texts.items())), step=step)
        elif is_a(logger, "MLFlowLogger"):
            logger.experiment.log_text(logger.run_id, texts[step], f"{tag}/step_{step:08d}.txt")

    def tensorboard(self) -> Any:
        writer = getattr(self._logger, "experiment", None)
        return writer if is_a(writer, "SummaryWriter") else None  # It may be torch's or tensorboardX's.


def board_of(trainer: Trainer) -> Board:
    """Return a board on which rank 0 writes to all of the Trainer's loggers."""
    writers = map(LoggerWriter, trainer.loggers)
    return Board(list(writers), _warnings.setdefault(trainer, Once()), speaks=trainer.is_global_zero)


def folder_of(logger: Any) -> str | None:
    """Return where a logger keeps its files. Unlike `trainer.log_dir`, this is no collective."""
    if is_a(logger, "MLFlowLogger"):
        return None  # MLflow would take a folder of ours in its store for a damaged experiment.
    folder = logger and (logger.log_dir or getattr(logger, "save_dir", None))
    return os.fspath(folder) if folder else None


@contextlib.contextmanager
def loggers_muted(trainer: Trainer) -> Iterator[None]:
    """A context in which nothing reaches the Trainer's loggers."""
    loggers = trainer.loggers
    trainer.loggers = [_Silenced(logger) for logger in loggers]  # type: ignore[misc]
    try:
        yield
    finally:
        trainer.loggers = loggers


class _Silenced:
    """A logger that tells its names and folders, and of which all else is a sink."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._wrapped, name)
        return value if isinstance(value, (str, int, float, os.PathLike, type(None))) else _Sink(value)


class _Sink(_Silenced):
    """Takes any call, index, assignment or `with`, and does nothing."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if hasattr(self._wrapped, name) and self._wrapped is not None else _Sink(None)

    def _more(self, *_: Any, **__: Any) -> _Sink:
        return _Sink(None)

    def _nothing(self, *_: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    __call__ = __getitem__ = __enter__ = __iadd__ = _more
    __setitem__ = __delitem__ = __exit__ = _nothing
