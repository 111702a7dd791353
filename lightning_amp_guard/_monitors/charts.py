"""The charts of each sample of ranges, and of the rounding errors that audits measure."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_amp_guard._incident import Incident
from lightning_amp_guard._monitors import board
from lightning_amp_guard._monitors.board import Board
from lightning_amp_guard._monitors.heat_map import NON_FINITE, WIDE, HeatMap
from lightning_amp_guard._monitors.metric import Range, Sample
from lightning_amp_guard._monitors.recorder import LOWEST_EXPONENT

# A picture takes some 40 ms to draw and write, whatever a step takes, so it goes by the clock.
SECONDS_PER_PICTURE = 120
_INTERESTING_BITS = 4
_ALARMING_BITS = 2
_LONGEST_TABLE = 500


class RangeCharts:
    """Chooses the few modules that get charts of their own, and keeps the heat map. `root` labels the path `""`."""

    def __init__(self, top_k: int, root: str) -> None:
        self._root = root
        self._top_k = top_k
        self._tags: dict[str, str] = {}
        self._map = HeatMap()
        self._histograms: dict[str, list[int]] = {}
        self._picture_due = time.monotonic() + SECONDS_PER_PICTURE
        self._undrawn = False

    def add(self, out: Board, sample: Sample, step: int) -> None:
        """Write the scalars of one sample and add it to the heat map. Histograms and the picture come more rarely."""
        activations = {path: entry.activation for path, entry in sample.modules.items()}
        gradients = {path: entry.gradient for path, entry in sample.modules.items() if entry.gradient is not None}
        at_risk = sorted(_exposed(activations), key=lambda path: activations[path].headroom)[: self._top_k]
        # Gradients are at risk from the other end, since the loss scale keeps their peak near the limit on purpose.
        fading = [path for path in _exposed(gradients) if gradients[path].underflow_share >= 0.5]
        fading = sorted(fading, key=lambda path: -gradients[path].underflow_share)[: min(self._top_k, 1)]
        for path in [*at_risk, *fading]:
            # A module keeps its chart, so that its curve is whole. Some room is held back for real trouble.
            alarming = path in fading or activations[path].headroom < _ALARMING_BITS
            if path not in self._tags and len(self._tags) < self._top_k * (4 if alarming else 2):
                self._tags[path] = board.tag_for(path, list(self._tags.values()), self._root)
        self._map.add(step, {path: _cell(activation) for path, activation in activations.items()})
        self._undrawn |= any(activation.exposed for activation in activations.values())  # In bf16 none is.

        values = _worst(activations.values(), board.WORST_HEADROOM, board.WORST_UNDERFLOW)
        values |= _worst(gradients.values(), board.WORST_GRADIENT_HEADROOM, board.WORST_GRADIENT_UNDERFLOW)
        charted = {path: tag for path, tag in self._tags.items() if path in activations}
        out.scalars(values | {board.HEADROOM + tag: activations[path].headroom for path, tag in charted.items()}, step)
        self._histograms = {
            prefix + tag: sample.exponents(path, gradient=gradient)
            for path, tag in charted.items()
            if path in at_risk or path in fading
            for prefix, gradient in ((board.EXPONENTS, False), (board.GRADIENT_EXPONENTS, True))
        }
        if fading or (at_risk and activations[at_risk[0]].headroom < _INTERESTING_BITS):
            self._write_histograms(out)
        if time.monotonic() >= self._picture_due:
            self.draw(out, step)

    def mark_repair(self, incident: Incident) -> None:
        """Mark a repair on the heat map, which is drawn with the next sample to show what the repair did."""
        self._map.mark(incident.step, incident.module, incident.plan)
        self._picture_due = -math.inf
        self._undrawn |= incident.dtype == "fp16"

    def draw(self, out: Board, step: int) -> None:
        """Bring the heat map and the histograms up to date."""
        self._picture_due = time.monotonic() + SECONDS_PER_PICTURE
        self._write_histograms(out)
        if self._undrawn and (self._map.rows or self._map.marks):
            self._undrawn = False
            out.image(board.HEAT_MAP, lambda: self._map.draw(self._root), step)

    def _write_histograms(self, out: Board) -> None:
        for tag, counts in self._histograms.items():
            out.histogram(tag, counts, LOWEST_EXPONENT, self._map.steps[-1])
        self._histograms = {}

    def state_dict(self) -> dict[str, Any]:
        return {"tags": dict(self._tags), "map": dataclasses.asdict(self._map)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tags, self._map = state["tags"], HeatMap(**state["map"])


class ErrorCharts:
    """Charts the modules with the most error, and lists all of them at the end. `root` labels the path `""`."""

    def __init__(self, top_k: int, root: str) -> None:
        self.latest: dict[str, float] = {}
        self._top_k = top_k
        self._root = root
        self._tags: dict[str, str] = {}
        self._unlisted = False

    def add(self, out: Board, errors: Mapping[str, float], step: int) -> None:
        """Write the worst of one audit's `errors`, and those of the modules that have a chart."""
        if not errors:
            return
        self.latest, self._unlisted = dict(sorted(errors.items(), key=lambda item: -item[1])), True
        for path in list(self.latest)[: self._top_k]:
            # A module keeps its chart, so that its curve is whole. The worst of all always finds room.
            most = self._top_k * (4 if path == next(iter(self.latest)) else 2)
            if path not in self._tags and len(self._tags) < most:
                self._tags[path] = board.tag_for(path, list(self._tags.values()), self._root)
        values = {board.ROUNDING_ERROR + tag: errors[path] for path, tag in self._tags.items() if path in errors}
        out.scalars({board.WORST_ROUNDING_ERROR: max(errors.values()), **values}, step)

    def finish(self, out: Board, step: int) -> None:
        """Write the table of all modules' errors, unless no audit has run since the last one."""
        if self._unlisted:
            self._unlisted = False
            rows = [f"{error:8.3%}  {path or self._root}" for path, error in self.latest.items()][:_LONGEST_TABLE]
            out.table(board.ROUNDING_ERRORS, "\n".join(["Distance from fp32 at the last audit", *rows]), step)


def _exposed(ranges: dict[str, Range]) -> list[str]:
    return [path for path, entry in ranges.items() if entry.exposed]


def _worst(ranges: Iterable[Range], headroom_tag: str, underflow_tag: str) -> dict[str, float]:
    """Return the least headroom and the most underflow by tag, or nothing if no range is subject to fp16."""
    exposed = [entry for entry in ranges if entry.exposed]
    if not exposed:
        return {}
    return {
        headroom_tag: min(entry.headroom for entry in exposed),
        underflow_tag: max(entry.underflow_share for entry in exposed),
    }


def _cell(activation: Range) -> float:
    if not activation.finite:
        return NON_FINITE
    return round(activation.headroom, 2) if activation.exposed else WIDE
