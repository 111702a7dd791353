"""Finding, in the fp32 replay, where the user's own code chooses a dtype."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections import defaultdict
from types import FrameType

import torch
from torch import nn

from lightning_amp_guard._plan.widening import Widening
from lightning_amp_guard._tracing.sites import Locator, short_path, users_frames
from lightning_amp_guard._utils.ops import OpInfo

_OURS = 3
"""The front end's autocast, the root's region, and the increment that reads the depth."""


class Casts(Widening):
    """Fills `casts` with the line that asks each module for 16 bits, and `blocks` with the modules that run in the
    user's own autocast block, each with its dtype there."""

    def __init__(self, model: nn.Module, casts: dict[str, str], blocks: dict[str, torch.dtype]) -> None:
        super().__init__()
        self._locator = Locator(model)
        self._casts = casts
        self._blocks = blocks
        self._asked: dict[str, torch.dtype] = {}
        """The dtype that each module has asked for since its last matmul."""
        self._chosen: dict[str, set[torch.dtype | None]] = defaultdict(set)
        """The dtypes of each module's matmuls, with None for one outside the user's blocks."""

    def note(self, info: OpInfo, asked: torch.dtype | None) -> None:
        if torch._C._current_autograd_node() is not None:
            return
        if not (asked or info.matmul):
            return
        depth = torch.autocast_increment_nesting()
        torch.autocast_decrement_nesting()
        frame = sys._getframe(1)
        module, source = self._locator.running(frame)
        if source is None:
            return
        path, in_block = module or "", depth > _OURS
        if asked:
            self._asked[path] = asked
            self._casts.setdefault(path, (in_block and _autocast_block(frame)) or source)
        if info.matmul:
            dtype, chosen = self._asked.pop(path, torch.float32), self._chosen[path]
            chosen.add(dtype if in_block else None)
            if chosen != {None}:  # A module that runs in two dtypes must not lose the wider one.
                self._blocks[path] = dtype if len(chosen) == 1 else torch.float32


def _autocast_block(frame: FrameType) -> str | None:
    """The line of the innermost `with` statement around `frame` that enters an autocast."""
    for outer in users_frames(frame):
        file = outer.f_code.co_filename
        starts = [first for first, last in _blocks_in(file) if first <= outer.f_lineno <= last]
        if starts:
            return f"{short_path(file)}:{max(starts)}"
    return None


@functools.lru_cache(maxsize=64)
def _blocks_in(file: str) -> list[tuple[int, int]]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return []
    blocks = [node for node in nodes if isinstance(node, ast.With)]
    return [(n.lineno, n.end_lineno or 0) for n in blocks if any("autocast" in ast.unparse(item) for item in n.items)]
