"""The three monitors, for a loop that has no callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._monitors.board import Board, FolderWriter, Writer
from lightning_amp_guard._monitors.range_log import RangeLog
from lightning_amp_guard._monitors.scale_log import ScaleLog, ScaleView, collapse_advice
from lightning_amp_guard._plan.paths import compiled_in
from lightning_amp_guard._report.incident_log import IncidentLog
from lightning_amp_guard._report.listener import Update
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.repeats import Once

_EVERY_N_STEPS = 50


class Monitors:
    """Listens to the guard. Writes to `log_dir`, which also gets the incident log, and to `writers`."""

    def __init__(self, given: Iterable[nn.Module]) -> None:
        """`given` are the user's modules, with their wrappers."""
        self._ranges = RangeLog(root="model")
        self._ranges.compiled = [inner for module in given for inner in compiled_in(module)]
        self._scales: dict[str, ScaleLog] = {}
        self._incidents = IncidentLog()
        self._warnings = Once()
        self._key = ""
        self._own: list[FolderWriter] = []

    def open(self, run: Run, writers: list[Writer], log_dir: str | None, folder: str | None) -> None:
        """Start to write. Without a `log_dir`, the incident log goes into `folder`."""
        self._run = run
        self._folder = log_dir or folder
        self._own = [FolderWriter(log_dir)] if log_dir else []
        self._board = Board([*self._own, *writers], self._warnings, speaks=run.prints)
        self._board.layout()
        self._seen = self._view()

    def before_step(self, guard: Guard, step: Step) -> None:
        """Call before each training step, on all ranks."""
        self._key = step.optimizer_key
        if self._ranges.is_due(self._run.now):
            with self._harmless():
                self._ranges.begin(self._run.model, self._run.now, (torch.float16,), guard.advisor(step))

    def after_step(self, guard: Guard, step: Step) -> None:
        """Call after each training step, on all ranks. If its ranges were sampled, this is a collective."""
        if self._ranges.is_sampling:
            with self._harmless():
                ranks = step.ranks
                self._ranges.end(self._board, self._run.device, guard.advisor(step), ranks.size, ranks.process_group)

    def on_update(self, update: Update) -> None:
        try:
            self._scale_log(self._key).note(self._seen, self._run.now, update)
        except Warning:  # This is `_harmless`, without its cost on every step.
            raise
        except Exception as error:
            self._warnings.tolerate(error, "monitoring", "the charts may have gaps")

    def on_replay(self) -> None:
        self._ranges.unhook()

    def on_audit(self, errors: Mapping[str, float], step: int) -> None:
        with self._harmless():
            self._ranges.errors.add(self._board, errors, step)

    def on_incident(self, incident: Incident, batch: Any) -> None:
        self._seen = self._view()
        with self._harmless():
            if incident.repaired and incident.stage == "train":
                self._ranges.mark_repair(incident)
                for scales in self._scales.values():
                    scales.history.search_again()
            self._incidents.write(self._board, self._folder, incident)

    def close(self) -> None:
        """Write what is pending, and close the files in `log_dir`."""
        with self._harmless():
            for scales in self._scales.values():
                scales.finish(self._view())
            self._ranges.finish(self._board, self._run.now)
            for writer in self._own:
                writer.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "ranges": self._ranges.state_dict(),
            "scales": {key: log.state_dict() for key, log in self._scales.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ranges.load_state_dict(state["ranges"])
        self._scales, self._seen = {}, self._view()
        for key, saved in state["scales"].items():
            self._scale_log(key).load_state_dict(saved)

    def _scale_log(self, key: str) -> ScaleLog:
        if key not in self._scales:
            self._scales[key] = ScaleLog(suffix=f"/optimizer_{len(self._scales)}" if self._scales else "")
            self._scales[key].has_scale = self._run.options.dtype == torch.float16
        return self._scales[key]

    def _view(self) -> ScaleView:
        guard_state = self._run.guard_state
        return ScaleView(
            self._board, _EVERY_N_STEPS, 1, guard_state.half_flop_share, collapse_advice("guard", guard_state.incidents)
        )

    def _harmless(self) -> contextlib.AbstractContextManager[None]:
        return self._warnings.tolerating("monitoring", "the charts may have gaps", let_through=(Warning,))
