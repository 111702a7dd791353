"""The charts of each sample of ranges, and of the rounding errors that audits measure.

`HeatMap` has the headroom by module and step, in a table that stays small however long the run, and draws it.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
import re
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_amp_guard._incident import Incident
from lightning_amp_guard._monitors import board
from lightning_amp_guard._monitors.board import Board
from lightning_amp_guard._monitors.recorder import LOWEST_EXPONENT, Range, Sample

# A picture takes some 40 ms to draw and write, whatever a step takes, so it goes by the clock.
SECONDS_PER_PICTURE = 120
_INTERESTING_BITS = 4
_ALARMING_BITS = 2
_LONGEST_TABLE = 500

if TYPE_CHECKING:
    from PIL.ImageDraw import ImageDraw

# Cells other than a number of bits. They sort by risk, so that merging two cells is taking the minimum.
NON_FINITE = -math.inf
WIDE = math.inf

MOST_ROWS = 20
MOST_COLUMNS = 60
MOST_MARKS = 50

_Color = tuple[int, int, int]
_STOPS: dict[int, _Color] = {
    0: (165, 0, 38),
    1: (230, 75, 50),
    2: (250, 160, 85),
    4: (254, 224, 144),
    8: (255, 250, 225),
}
_WIDE_COLOR, _NON_FINITE_COLOR, _UNSEEN_COLOR = (160, 200, 230), (0, 0, 0), (225, 225, 225)
_INK, _REPAIR_COLOR = (30, 30, 30), (0, 70, 200)
_FONT_SIZE, _ROW, _MARGIN, _PLOT_WIDTH, _LONGEST_LABEL = 15, 22, 12, 600, 44
_NARROWEST_CELL, _LEAST_WIDTH = 24, 50


@dataclass
class _Curves:
    """The few modules that have charts of their own. Each keeps its chart, so that its curve is whole."""

    top_k: int
    root: str
    """What to call the module at the path `""`."""
    tags: dict[str, str] = field(default_factory=dict)
    """For each module, its path in the few characters that every logger accepts."""

    def admit(self, path: str, *, urgent: bool) -> None:
        """Give a module a chart, up to `2 * top_k` charts in all, or `4 * top_k` if it is `urgent`."""
        if path in self.tags or len(self.tags) >= self.top_k * (4 if urgent else 2):
            return
        plain = re.sub(r"[^A-Za-z0-9_.-]", "_", path)[-150:] or self.root
        tag, copies = plain, 1
        while tag in self.tags.values():
            copies += 1
            tag = f"{plain}-{copies}"
        self.tags[path] = tag

    def tagged(self, prefix: str, values: Mapping[str, float]) -> dict[str, float]:
        """Return the values of the modules that have a chart, by its tag."""
        return {prefix + tag: values[path] for path, tag in self.tags.items() if path in values}


class RangeCharts:
    """Charts the modules most at risk, and keeps the heat map. `root` labels the path `""`."""

    def __init__(self, top_k: int, root: str) -> None:
        self._curves = _Curves(top_k, root)
        self._map = HeatMap()
        self._histograms: dict[str, list[int]] = {}
        self._picture_due = time.monotonic() + SECONDS_PER_PICTURE
        self._undrawn = False

    def add(self, out: Board, sample: Sample, step: int) -> None:
        """Write the scalars of one sample and add it to the heat map. Histograms and the picture come more rarely."""
        curves = self._curves
        activations = {path: entry.activation for path, entry in sample.modules.items()}
        bits = {path: activation.headroom for path, activation in activations.items()}
        exposed = _exposed(activations)
        gradients = _exposed({path: entry.gradient for path, entry in sample.modules.items() if entry.gradient})
        at_risk = sorted(exposed, key=bits.__getitem__)[: curves.top_k]
        # Gradients are at risk from the other end, since the loss scale keeps their peak near the limit on purpose.
        fading = [path for path in gradients if gradients[path].underflow_share >= 0.5]
        fading = sorted(fading, key=lambda path: -gradients[path].underflow_share)[: min(curves.top_k, 1)]
        for path in [*at_risk, *fading]:
            curves.admit(path, urgent=path in fading or bits[path] < _ALARMING_BITS)
        self._map.add(step, {path: _cell(activation) for path, activation in activations.items()})
        self._undrawn |= bool(exposed)  # In bf16 none is.

        values = _worst(exposed.values(), board.WORST_HEADROOM, board.WORST_UNDERFLOW)
        values |= _worst(gradients.values(), board.WORST_GRADIENT_HEADROOM, board.WORST_GRADIENT_UNDERFLOW)
        out.scalars(values | curves.tagged(board.HEADROOM, bits), step)
        self._histograms = {
            prefix + tag: sample.exponents(path, gradient=gradient)
            for path, tag in curves.tags.items()
            if path in at_risk or path in fading
            for prefix, gradient in ((board.EXPONENTS, False), (board.GRADIENT_EXPONENTS, True))
        }
        if fading or (at_risk and bits[at_risk[0]] < _INTERESTING_BITS):
            self._write_histograms(out)
        if time.monotonic() >= self._picture_due:
            self.draw(out, step)

    def mark_repair(self, incident: Incident) -> None:
        """Mark a repair on the heat map. After a fault in fp16, have the next sample redraw the map."""
        self._map.mark(incident.step, incident.module, incident.plan)
        self._picture_due = -math.inf
        self._undrawn |= incident.dtype == "fp16"

    def draw(self, out: Board, step: int) -> None:
        """Bring the heat map and the histograms up to date."""
        self._picture_due = time.monotonic() + SECONDS_PER_PICTURE
        self._write_histograms(out)
        if self._undrawn and (self._map.rows or self._map.marks):
            self._undrawn = False
            out.image(board.HEAT_MAP, lambda: self._map.draw(self._curves.root), step)

    def _write_histograms(self, out: Board) -> None:
        for tag, counts in self._histograms.items():
            out.histogram(tag, counts, LOWEST_EXPONENT, self._map.steps[-1])
        self._histograms = {}

    def state_dict(self) -> dict[str, Any]:
        return {"tags": dict(self._curves.tags), "map": dataclasses.asdict(self._map)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._curves.tags, self._map = state["tags"], HeatMap(**state["map"])


class ErrorCharts:
    """Charts the modules with the most error, and lists all of them at the end. `root` labels the path `""`."""

    def __init__(self, top_k: int, root: str) -> None:
        self._curves = _Curves(top_k, root)
        self._unlisted: dict[str, float] = {}
        """The errors of the last audit, worst first, until a table has shown them."""

    def add(self, out: Board, errors: Mapping[str, float], step: int) -> None:
        """Write the worst of one audit's `errors`, and those of the modules that have a chart."""
        if not errors:
            return
        self._unlisted = dict(sorted(errors.items(), key=lambda item: -item[1]))
        for place, path in enumerate(list(self._unlisted)[: self._curves.top_k]):
            self._curves.admit(path, urgent=place == 0)
        values = self._curves.tagged(board.ROUNDING_ERROR, errors)
        out.scalars({board.WORST_ROUNDING_ERROR: max(errors.values()), **values}, step)

    def finish(self, out: Board, step: int) -> None:
        """Write the table of all modules' errors, unless no audit has run since the last one."""
        errors, self._unlisted = self._unlisted, {}
        if errors:
            rows = [f"{error:8.3%}  {path or self._curves.root}" for path, error in errors.items()][:_LONGEST_TABLE]
            out.table(board.ROUNDING_ERRORS, "\n".join(["Distance from fp32 at the last audit", *rows]), step)


def _exposed(ranges: dict[str, Range]) -> dict[str, Range]:
    return {path: entry for path, entry in ranges.items() if entry.exposed}


def _worst(exposed: Collection[Range], headroom_tag: str, underflow_tag: str) -> dict[str, float]:
    """Return the least headroom and the most underflow by tag, or nothing if no range is subject to fp16."""
    if not exposed:
        return {}
    return {
        headroom_tag: min(entry.headroom for entry in exposed),
        underflow_tag: max(entry.underflow_share for entry in exposed),
    }


def _cell(activation: Range) -> float:
    """Return the heat map's cell for an output: its bits of headroom, `NON_FINITE`, or `WIDE` if not in fp16."""
    if not activation.finite:
        return NON_FINITE
    return round(activation.headroom, 2) if activation.exposed else WIDE


@dataclass
class HeatMap:
    """Bits of headroom, with a row for each module at risk and a column for each sample or run of samples."""

    steps: list[int] = field(default_factory=list)
    """The first sampled step of each column."""
    rows: dict[str, list[float | None]] = field(default_factory=dict)
    marks: list[tuple[int, str | None]] = field(default_factory=list)
    """The step of each repair, and the module where its fault arose."""
    moved: list[str] = field(default_factory=list)
    """Some of the modules in the latest plan, which get rows though they are out of danger."""

    def add(self, step: int, cells: Mapping[str, float]) -> None:
        """Append a column. `cells` are in the model's order, which the rows keep."""
        repaired = {*self.moved, *(path for _, path in self.marks)}
        risks = {path: bits for path, bits in cells.items() if bits != WIDE or path in repaired}
        for path, row in self.rows.items():
            risks[path] = min([risks.get(path, WIDE), *(bits for bits in row if bits is not None)])
        # A row that is replaced loses its past, so a newcomer has to be clearly worse.
        kept = sorted(risks, key=lambda path: (path not in repaired, risks[path] - (path in self.rows)))[:MOST_ROWS]
        blank: list[float | None] = [None] * len(self.steps)
        order = [path for path in {**cells, **self.rows} if path in kept]
        self.rows = {path: [*self.rows.get(path, blank), cells.get(path)] for path in order}
        self.steps.append(step)
        if len(self.steps) > MOST_COLUMNS:
            self._merge_closest_columns()

    def mark(self, step: int, path: str | None, moved: Iterable[str]) -> None:
        """Note a repair at `step` of a fault in the module `path`, whose plan names the `moved` modules."""
        self.moved = list(moved)[: MOST_ROWS // 4]
        self.marks = [*self.marks, (step, path)][-MOST_MARKS:]

    def _merge_closest_columns(self) -> None:
        """Make one column of the two that span the fewest steps, with the least headroom of both."""
        left = min(range(len(self.steps) - 2), key=lambda column: self.steps[column + 2] - self.steps[column])
        del self.steps[left + 1]
        for row in self.rows.values():
            row[left : left + 2] = [min((bits for bits in row[left : left + 2] if bits is not None), default=None)]

    def draw(self, root: str = "model") -> np.ndarray:
        """Return the picture as height by width by RGB. `root` labels the root module."""
        from PIL import Image, ImageDraw

        rows = dict(self.rows)
        for _, path in self.marks[-MOST_ROWS:]:
            if path is not None:
                rows.setdefault(path, [None] * len(self.steps))
        labels = [_label(path) or f"({root})" for path in rows]
        left = 2 * _MARGIN + math.ceil(max(map(_font().getlength, ["step", *labels])))
        top = _MARGIN + 3 * _ROW
        bottom = top + _ROW * max(len(rows), 1)
        columns = max(len(self.steps), 1)
        width = max(_PLOT_WIDTH / columns, _NARROWEST_CELL)
        least = left + round(columns * width) + _MARGIN
        picture = Image.new("RGB", (least + _LEAST_WIDTH + _MARGIN, bottom + 4 * _ROW + _MARGIN), "white")
        pen = ImageDraw.Draw(picture)
        _write(pen, _MARGIN, _MARGIN, "fp16 headroom: doublings left before a module's largest output overflows")

        _write(pen, least + 8, bottom + 4, "least")
        for index, (label, row) in enumerate(zip(labels, rows.values(), strict=True)):
            y = top + index * _ROW
            _write(pen, left - _MARGIN - _font().getlength(label), y, label)
            for column, bits in enumerate(row):
                _draw_cell(pen, left + column * width, y, width, bits)
            _draw_cell(pen, least, y, _LEAST_WIDTH, min((bits for bits in row if bits is not None), default=None))
        self._draw_steps(pen, left, bottom, width)
        self._draw_repairs(pen, list(rows), left, top, bottom, width)
        _draw_legend(pen, bottom + 2 * _ROW)
        return np.asarray(picture)

    def _draw_steps(self, pen: ImageDraw, left: int, bottom: int, width: float) -> None:
        """Label the columns with their steps, as far as the labels do not overlap."""
        _write(pen, left - _MARGIN - _font().getlength("step"), bottom + 4, "step")
        free = 0.0
        for column, step in enumerate(self.steps):
            x, half = left + (column + 0.5) * width, _font().getlength(str(step)) / 2
            if x - half >= free:
                pen.line((x, bottom - 1, x, bottom + 4), _INK)
                _write(pen, x - half, bottom + 4, str(step))
                free = x + half + _MARGIN

    def _draw_repairs(self, pen: ImageDraw, paths: list[str], left: int, top: int, bottom: int, width: float) -> None:
        """Draw a line at each step that had a repair, and a dot in the row of the module that failed."""
        columns: dict[int, list[tuple[int, str | None]]] = {}
        for mark in self.marks:
            columns.setdefault(bisect.bisect_left(self.steps, mark[0]), []).append(mark)
        free = [0.0, 0.0]
        for column, marks in sorted(columns.items()):
            x = left + column * width
            steps = sorted({step for step, _ in marks})
            note = f"repair at step {steps[0]}" if len(steps) == 1 else f"repairs at steps {steps[0]} to {steps[-1]}"
            length = _font().getlength(note)
            start = min(x - 1, left + max(len(self.steps), 1) * width + 2 * _MARGIN - length)
            line = next((line for line in (0, 1) if start >= free[line]), None)
            if line is not None:
                _write(pen, start, top - (line + 1) * _ROW - 3, note, _REPAIR_COLOR)
                free[line] = start + length + _MARGIN
            pen.line((x, top - 4, x, bottom - 2), _REPAIR_COLOR, width=2)
            for _, path in marks:
                if path in paths:
                    _draw_dot(pen, x, top + (paths.index(path) + 0.5) * _ROW - 1)


def _draw_cell(pen: ImageDraw, x: float, y: float, width: float, bits: float | None) -> None:
    """Fill a cell, and write its number in it: rounded down to whole bits, if a decimal does not fit."""
    pen.rectangle((x, y, x + width, y + _ROW - 2), _color(bits))
    if bits is None or math.isinf(bits):
        return
    text = f"{bits:.1f}" if width >= 1.5 * _NARROWEST_CELL else str(math.floor(bits))
    _write(pen, x + (width - _font().getlength(text)) / 2, y + 1, text, _INK if bits > 1 else (255, 255, 255))


def _draw_legend(pen: ImageDraw, y: int) -> None:
    bits = zip(_STOPS.values(), ("0 bits: overflow", "1", "2", "4", "8 or more"), strict=True)
    others = [(_NON_FINITE_COLOR, "inf or NaN"), (_WIDE_COLOR, "safe: not in fp16"), (_UNSEEN_COLOR, "not recorded")]
    for line, entries in enumerate((bits, others)):
        x: float = _MARGIN
        for color, text in entries:
            pen.rectangle((x, y + line * _ROW + 2, x + 22, y + line * _ROW + 17), color, outline=(150, 150, 150))
            _write(pen, x + 28, y + line * _ROW, text)
            x += 46 + _font().getlength(text)
    _draw_dot(pen, x + 8, y + _ROW + 10)
    _write(pen, x + 22, y + _ROW, "where the repaired fault arose")


def _draw_dot(pen: ImageDraw, x: float, y: float) -> None:
    pen.ellipse((x - 6, y - 6, x + 7, y + 7), _REPAIR_COLOR, outline="white")


def _write(pen: ImageDraw, x: float, y: float, text: str, color: _Color = _INK) -> None:
    pen.text((round(x), round(y)), text, color, _font())


@functools.cache
def _font() -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(_FONT_SIZE)


def _label(path: str) -> str:
    # Pillow's own font has little beyond ASCII.
    label = path.encode("unicode_escape").decode()
    return label if len(label) <= _LONGEST_LABEL else f"{label[:14]}...{label[17 - _LONGEST_LABEL :]}"


def _color(bits: float | None) -> _Color:
    """Return the color for so many bits of headroom. None is a module that was not recorded."""
    if bits is None:
        return _UNSEEN_COLOR
    if math.isinf(bits):
        return _WIDE_COLOR if bits == WIDE else _NON_FINITE_COLOR
    red, green, blue = (round(np.interp(bits, list(_STOPS), levels)) for levels in np.transpose([*_STOPS.values()]))
    return red, green, blue
