"""What is written of the rounding errors that audits measure."""

from __future__ import annotations

from collections.abc import Mapping

from lightning_amp_guard._report import board
from lightning_amp_guard._report.board import Board

_LONGEST_TABLE = 500


class ErrorCharts:
    """Charts the modules with the most error, and lists all of them at the end. `root` labels the path `""`."""

    def __init__(self, top_k: int, root: str) -> None:
        self.latest: dict[str, float] = {}
        self._top_k = top_k
        self._root = root
        self._tags: dict[str, str] = {}
        self._unlisted = False

    def add(self, out: Board, errors: Mapping[str, float], step: int) -> None:
        if not errors:
            return
        self.latest, self._unlisted = dict(sorted(errors.items(), key=lambda item: -item[1])), True
        for path in list(self.latest)[: self._top_k]:
            # A module keeps its chart, so that its curve is whole. The worst of all always finds room.
            room = self._top_k * (4 if path == next(iter(self.latest)) else 2)
            if path not in self._tags and len(self._tags) < room:
                self._tags[path] = board.tag_for(path, list(self._tags.values()), self._root)
        values = {board.ROUNDING_ERROR + tag: errors[path] for path, tag in self._tags.items() if path in errors}
        out.scalars({board.WORST_ROUNDING_ERROR: max(errors.values()), **values}, step)

    def finish(self, out: Board, step: int) -> None:
        if self._unlisted:
            self._unlisted = False
            rows = [f"{error:8.3%}  {path or self._root}" for path, error in self.latest.items()][:_LONGEST_TABLE]
            out.table(board.ROUNDING_ERRORS, "\n".join(["Distance from fp32 at the last audit", *rows]), step)
