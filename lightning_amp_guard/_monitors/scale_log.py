"""The history of a loss scale: its charts, and whether it has collapsed."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from lightning_amp_guard._incident import counted
from lightning_amp_guard._monitors import board
from lightning_amp_guard._monitors.view import RunView
from lightning_amp_guard._utils.checks import check_version

STATE_VERSION = 1
KEPT_CHANGES = 1000
SETTLED_AFTER = 20  # Applied updates in a row, after which the search for a scale is over.
COLLAPSE_BITS = 10  # Eight back-offs in a row happen in healthy runs.


class Update(NamedTuple):
    """The final outcome of one optimizer step."""

    optimizer: int
    """Its index among the optimizers that share a loss scale."""
    applied: bool
    scale_before: float
    scale_after: float


@dataclass
class ScaleHistory:
    """The changes of one loss scale, and the applied and skipped updates of each optimizer that uses it."""

    changes: list[tuple[int, float]] = field(default_factory=list)
    """The first step that used each scale, and the scale."""
    applied: dict[int, int] = field(default_factory=dict)
    skipped: dict[int, int] = field(default_factory=dict)
    settled: tuple[int, float] | None = None
    """The last step at which the scale was steady, and the scale. None during the search."""
    collapsed: bool = False
    streak: int = 0

    def note_scale(self, step: int, scale: float) -> None:
        """Record the scale that is in force from `step` on. Call it only if that has changed."""
        self.changes.append((step, scale))
        del self.changes[:-KEPT_CHANGES]

    def note_update(self, step: int, update: Update, floor: float) -> bool:
        """Count an update. Return whether a collapse of the scale begins with it."""
        index, scale = update.optimizer, update.scale_after
        if index not in self.applied:
            self.applied[index] = self.skipped[index] = 0
        counts = self.applied if update.applied else self.skipped
        counts[index] += 1
        self.streak = self.streak + 1 if update.applied else 0
        if self.streak >= SETTLED_AFTER:
            self.settled = (step, scale)
            self.collapsed = self.collapsed and scale < floor
        if update.applied or self.collapsed or scale >= update.scale_before:
            return False
        self.collapsed = scale < floor or (self.settled is not None and scale <= self.settled[1] / 2**COLLAPSE_BITS)
        return self.collapsed

    def search_again(self) -> None:
        """Forget where the scale had settled, so that a new search is not taken for a collapse."""
        self.settled, self.collapsed, self.streak = None, False, 0


class ScaleLog:
    """Logs every change of one loss scale, under tags that end in `suffix`, and warns when it collapses."""

    def __init__(self, collapse_below: float = 1.0, suffix: str = "") -> None:
        self.history = ScaleHistory()
        self.has_scale = True
        self.every_n_steps = 50
        self.step = 0
        """The step after the last update."""
        self._collapse_below = collapse_below
        self._suffix = suffix
        self._written = 0

    def note(self, view: Callable[[], RunView], step: int, update: Update) -> None:
        """Record an update, write the scalars if the scale has changed or they are due, and warn of a collapse.

        Most updates are only counted, and then `view` is not called.
        """
        history, every = self.history, self.every_n_steps
        if self.has_scale and not (history.changes and history.changes[-1][1] == update.scale_before):
            history.note_scale(step, update.scale_before)
            self._write(view(), step)
        collapses = history.note_update(step, update, self._collapse_below)
        since = min(self.step, step)
        self.step = step + 1
        changed = self.has_scale and update.scale_after != update.scale_before
        if changed:
            history.note_scale(self.step, update.scale_after)
        if changed or (every and self.step // every > since // every):
            self._write(view(), self.step)
        if collapses and view().board.speaks:
            warnings.warn(f"{self._describe_collapse(step, update.scale_after)} {_advice(view())}", stacklevel=2)

    def finish(self, view: RunView) -> None:
        """Write the scalars for the last step, unless that has been done."""
        if self._written < self.step:
            self._write(view, self.step)

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "step": self.step, "written": self._written, "history": asdict(self.history)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state.get("version"), STATE_VERSION, "LossScaleMonitor's state")
        self.history = ScaleHistory(**copy.deepcopy(state["history"]))
        self.step, self._written = state["step"], state["written"]

    def _write(self, view: RunView, step: int) -> None:
        """Log how things stand as `step` begins."""
        self._written, history = step, self.history
        values = {board.SKIPPED + self._suffix: float(sum(history.skipped.values()))}
        if view.optimizers > 1:
            for index in range(view.optimizers):
                values[f"{board.SKIPPED}/optimizer_{index}"] = float(history.skipped.get(index, 0))
        if self.has_scale and history.changes:
            values[board.LOSS_SCALE + self._suffix] = log2(history.changes[-1][1])
        if view.half_flop_share is not None and not self._suffix:
            values[board.HALF_FLOP_SHARE] = view.half_flop_share
        view.board.scalars(values, step)

    def _describe_collapse(self, step: int, scale: float) -> str:
        history = self.history
        since, start = history.settled or history.changes[0]
        skipped = sum(history.skipped.values())
        return (
            f"amp-guard, step {step}: the loss scale has collapsed, from 2^{log2(start):.3g} at step {since} to "
            f"2^{log2(scale):.3g}, with {skipped} of {counted(skipped + sum(history.applied.values()), 'update')} "
            "skipped. The ordinary search for a scale does not go this far."
        )


def _advice(view: RunView) -> str:
    """Return what to do about a collapsed scale."""
    if view.handle is None and view.incidents:
        return f"NonFiniteDetector has found a fault, at {view.incidents[-1].headline}."
    if not view.detects:
        return (
            "The usual causes are NaN in the data, or an op whose result or derivative does not fit fp16 at any scale. "
            'Add NonFiniteDetector() to find where, or train with precision="guarded16" to have it repaired.'
        )
    if any(not incident.repaired for incident in view.incidents):
        return f"{view.handle}.incidents has what the guard found."
    finder = "NonFiniteDetector" if view.handle is None else "The guard"
    return f"{finder} found no fault: the gradients are that large. Normalise the targets, or scale the loss down."


def log2(scale: float) -> float:
    """Return the exponent of `scale`. Zero, which a stock scaler can reach, is shown just below float32's range."""
    return math.log2(scale) if scale > 0 else -150.0
