"""Which module and which line of the user's code is running."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from torch import nn

from lightning_amp_guard.incident import Phase
from lightning_amp_guard.plan.modules import named_modules

_LIBRARIES = {"torch", "torchmetrics", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
_LIBRARIES |= {"lightning_amp_guard", "contextlib", "functools"}
_BOUNDARIES = ("_engine_run_backward", "_run_step")


class Site(NamedTuple):
    """One op at one place. Replays of the same step in different dtypes share most of their sites."""

    module: str
    source: str | None
    op: str | None
    phase: Phase
    scaled: bool = False
    """It ran in a backward pass of the scaled loss, and not in a `torch.autograd.grad` within the step."""


class Locator:
    """Finds modules by walking frames for a known `self`. Module hooks would switch off the transformer fast path."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in named_modules(model)}

    def running(self, frame: FrameType | None) -> tuple[str | None, str | None]:
        """The innermost module and user's line, looking no further out than the step or the backward pass."""
        return self._innermost(_outwards(frame))

    def raising(self, error: BaseException) -> tuple[str | None, str | None]:
        frames = list(traceback.walk_tb(error.__traceback__))
        return self._innermost(reversed(frames))

    def _innermost(self, frames: Iterable[tuple[FrameType, int]]) -> tuple[str | None, str | None]:
        module = source = None
        for frame, line in frames:
            code = frame.f_code
            if code.co_name in _BOUNDARIES:
                break
            users = _is_users(frame.f_globals.get("__name__") or "")
            if module is None and code.co_argcount and (users or code.co_varnames[0] == "self"):
                module = self._paths.get(id(frame.f_locals.get(code.co_varnames[0])))
            if source is None and users:
                source = f"{_short(code.co_filename)}:{line}"
            if module is not None and source is not None:
                break
        return module, source


def _outwards(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _is_users(module_name: str) -> bool:
    return module_name.partition(".")[0] not in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _short(filename: str) -> str:
    """The path from the working directory or from the package's root, where there is one."""
    for marker in (f"-packages{os.sep}", os.getcwd().rstrip(os.sep) + os.sep):
        if marker in filename and marker != os.sep:
            return filename.rpartition(marker)[2]
    return filename
