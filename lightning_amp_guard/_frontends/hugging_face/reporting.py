"""The integrations of a trainer's `report_to` and the trackers of an Accelerator, as a `Board` writes to them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from lightning_amp_guard._monitors.board import Writer


def writers_of(trainer: Any) -> list[Writer]:
    """Return a writer for each of the trainer's callbacks that is an integration, or derives from one."""
    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

    kinds = tuple(INTEGRATION_TO_CALLBACK.values())
    callbacks = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, kinds)]
    return [(_TensorBoard if hasattr(one, "tb_writer") else _Numbers)(trainer, one) for one in callbacks]


class _Integration(Writer):
    def __init__(self, trainer: Any, callback: Any) -> None:
        self.name = type(callback).__name__
        self._trainer, self._callback = trainer, callback

    def _log(self, values: Mapping[str, float], step: int) -> None:
        # This goes past `trainer.log`, which would add to the history and call off the log entry that is due.
        trainer, state = self._trainer, copy.copy(self._trainer.state)
        state.global_step = step
        self._callback.on_log(trainer.args, state, trainer.control, logs=dict(values), model=trainer.model)


class _TensorBoard(_Integration):
    def tensorboard(self) -> Any:
        if self._callback.tb_writer is None:  # Outside training it has none until it logs.
            self._log({}, 0)
        return self._callback.tb_writer


class _Numbers(_Integration):
    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self._log(values, step)

    def texts(self, tag: str, texts: Mapping[int, str]) -> None:
        """Mark the step, since only numbers reach every tracker."""
        self._log({tag: 1}, list(texts)[-1])


class TrackerWriter(Writer):
    """Writes to one of `accelerator.trackers`."""

    def __init__(self, tracker: Any) -> None:
        self.name, self._tracker = type(tracker).__name__, tracker

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self._tracker.log(dict(values), step=step)

    def texts(self, tag: str, texts: Mapping[int, str]) -> None:
        self.scalars({tag: 1}, list(texts)[-1])

    def tensorboard(self) -> Any:
        return self._tracker.tracker if self._tracker.name == "tensorboard" else None
