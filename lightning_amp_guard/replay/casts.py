"""Finding, in the fp32 replay, where the user's own code chooses a dtype."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from types import FrameType

import torch
from torch import nn

from lightning_amp_guard.base.ops import OpInfo
from lightning_amp_guard.plan.widening import Widening
from lightning_amp_guard.tracing.sites import Locator, short_path, users_frames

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
        if depth > _OURS:
            dtype = asked or torch.float32
            # A module that runs in blocks of two dtypes must not lose the wider one.
            self._blocks[module or ""] = dtype if self._blocks.get(module or "", dtype) == dtype else torch.float32
        if asked:
            self._casts.setdefault(module or "", (depth > _OURS and _autocast_block(frame)) or source)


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
