"""Finding, in the fp32 replay, where the user's own code chooses a dtype."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_amp_guard._ops.mode import Proceed
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._ops.sites import Locator, short_path
from lightning_amp_guard._ops.upcast import Upcast
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.patches import in_this_thread
from lightning_amp_guard._utils.torch_private import current_node


class _Block(NamedTuple):
    """An autocast context that has been entered."""

    is_users: bool
    source: str | None
    """The line of the user's `with` statement. None for a decorator."""


class UpcastAndFindCasts(Upcast):
    """An `Upcast` that notes the casts that it undoes.

    It fills `casts` with the line that asks each module for 16 bits, and `blocks` with the modules that run in the
    user's own autocast block, each with its dtype there.
    """

    def __init__(
        self,
        modules: Iterable[tuple[str, nn.Module]],
        casts: dict[str, str],
        blocks: dict[str, torch.dtype],
        half: torch.dtype,
    ) -> None:
        super().__init__(half)
        self._locator = Locator(modules)
        self._casts = casts
        self._blocks = blocks
        self._entered = [_Block(False, None)]
        self._asked: dict[str, torch.dtype] = {}
        """The dtype that each module has asked for since its last matmul."""
        self._chosen: dict[str, set[torch.dtype | None]] = defaultdict(set)
        """The dtypes of each module's matmuls, with None for one outside the user's blocks."""

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        """Note who enters each `torch.autocast`."""

        def enter_autocast() -> int:
            self._entered.append(_block_entered_from(sys._getframe(2)))
            return increment()

        def exit_autocast() -> int:
            if len(self._entered) > 1:
                self._entered.pop()
            return decrement()

        increment = stack.enter_context(in_this_thread(torch, "autocast_increment_nesting", enter_autocast))
        decrement = stack.enter_context(in_this_thread(torch, "autocast_decrement_nesting", exit_autocast))

    def handle(self, op: Op, proceed: Proceed) -> Any:
        if current_node() is None and not op.info.aliases and (op.half_dtype_asked or op.info.matmul):
            self._note(op)
        return super().handle(op, proceed)

    def _note(self, op: Op) -> None:
        """Record a cast to 16 bits in `casts`, and a matmul in the user's autocast block in `blocks`."""
        module, source = self._locator.running(op.frame)
        if source is None:
            return
        path, block = module or "", self._entered[-1]
        if asked := op.half_dtype_asked:
            self._asked[path] = asked
            self._casts.setdefault(path, block.source or source)
        if op.info.matmul:
            dtype, chosen = self._asked.pop(path, torch.float32), self._chosen[path]
            chosen.add(dtype if block.is_users else None)
            if chosen != {None}:  # A module that runs in two dtypes must not lose the wider one.
                self._blocks[path] = dtype if len(chosen) == 1 else torch.float32


def _block_entered_from(frame: FrameType) -> _Block:
    """Return the block that is being entered, given the frame of `autocast.__enter__`."""
    while frame.f_back is not None and frame.f_code.co_name == "__enter__":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    source = None if is_framework(module) else f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}"
    return _Block(not module.startswith("lightning_amp_guard."), source)
