"""The three monitors, for a loop that has no callbacks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._distributed.ranks import SOLO
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._monitors.board import Board, FolderWriter, Writer
from lightning_amp_guard._monitors.monitoring import Monitoring, harmless
from lightning_amp_guard._monitors.range_log import RangeLog
from lightning_amp_guard._monitors.scale_log import ScaleLog
from lightning_amp_guard._monitors.view import RunView
from lightning_amp_guard._plan.paths import compiled_in
from lightning_amp_guard._report.incident_log import IncidentLog
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.formats import FORMATS


class Monitors(Monitoring):
    """Listens to the guard. Writes to `log_dir`, which also gets the incident log, and to `writers`."""

    def __init__(self, given: Iterable[nn.Module]) -> None:
        """`given` are the user's modules, with their wrappers."""
        self._range_log = RangeLog(root="model")
        self._range_log.compiled = [inner for module in given for inner in compiled_in(module)]
        self._scale_logs: dict[str, ScaleLog] = {}
        """By the key of the optimizer, since each has a loss scale of its own."""
        super().__init__([self._range_log], self._scale_logs.values())
        self._incidents = IncidentLog()
        self._latest: tuple[Guard, Step] | None = None

    def open(self, run: Run, writers: list[Writer], log_dir: str | None, folder: str | None) -> None:
        """Start to write. Without a `log_dir`, the incident log goes into `folder`."""
        self._run = run
        self._folder = log_dir or folder
        self._own = [FolderWriter(log_dir)] if log_dir else []
        self._board = Board([*self._own, *writers], self._warnings, speaks=run.prints)
        self._board.layout()

    def view(self) -> RunView:
        run, ranks, advisor = self._run, SOLO, None
        if self._latest is not None:
            guard, step = self._latest
            ranks, advisor = step.ranks, guard.advisor(step)
        return RunView(
            self._board,
            run.model,
            run.device,
            run.now,
            ranks.all_reduce,
            dtype=FORMATS[run.options.dtype].name,
            handle=run.vocabulary.handle,
            advisor=advisor,
            half_flop_share=run.guard_state.half_flop_share,
            incidents=run.guard_state.incidents,
        )

    def folder(self) -> str | None:
        return self._folder

    def before_step(self, guard: Guard, step: Step) -> None:
        """Call before each training step, on all ranks, and `after_batch` after it."""
        if self._latest is None or self._latest[1] is not step:
            self._latest, self._counting = (guard, step), [self._scale_log(step.optimizer_key)]
        self.before_batch(self._run.now)

    @harmless
    def on_incident(self, incident: Incident, batch: Any) -> None:
        super().on_incident(incident, batch)
        self._incidents.write(self._board, self._folder, incident)

    @harmless
    def close(self) -> None:
        """Write what is pending, and close the files in `log_dir`."""
        for scales in self._scales:
            scales.finish(self.view())
        self._range_log.finish(self.view())
        for writer in self._own:
            writer.close()

    def state_dict(self) -> dict[str, Any]:
        scales = {key: log.state_dict() for key, log in self._scale_logs.items()}
        return {"ranges": self._range_log.state_dict(), "scales": scales}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._range_log.load_state_dict(state["ranges"])
        self._scale_logs.clear()
        self._latest = None
        for key, saved in state["scales"].items():
            self._scale_log(key).load_state_dict(saved)

    def _scale_log(self, key: str) -> ScaleLog:
        """Return the log of one optimizer's loss scale, which is made on first use."""
        logs = self._scale_logs
        if key not in logs:
            logs[key] = ScaleLog(suffix=f"/optimizer_{len(logs)}" if logs else "")
            logs[key].has_scale = self._run.options.dtype == torch.float16
        return logs[key]
