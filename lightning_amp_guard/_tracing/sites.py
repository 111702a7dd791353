"""Which module and which line of the user's code is running."""

from __future__ import annotations

import functools
import itertools
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from lightning_amp_guard._incident import Phase
from lightning_amp_guard._plan.modules import compiles_children, is_call_compiled, named_modules
from lightning_amp_guard._utils.frameworks import enters_compiled_code, is_users_frame

F = TypeVar("F", bound=Callable[..., Any])
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_boundaries = {id(_BACKWARD)}
"""By `id`, since the hash of a code object is worked out anew each time."""


def boundary(function: F) -> F:
    """Mark the function that calls the user's step. Frames outside it are no part of the step."""
    _boundaries.add(id(function.__code__))
    return function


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
        self._nodes: dict[int, tuple[Site, str | None]] = {}
        self.last: Site | None = None

    def locate(self, frame: FrameType, op: str, feeder: Callable[[], str | None], *, scaled: bool) -> Site:
        """The site of the op that is being dispatched. Call it for every op, views too, so that backward can be placed.

        `feeder` gives the module that computed the op's input in 16 bits.
        """
        module, source = self.running(frame)
        site = Site(module or "", source, op, "forward")
        node = torch._C._current_autograd_node()
        # A module's frame inside backward is a checkpoint's recomputation, which counts as forward.
        if node is not None and module is None:
            fallback = Site(self.last.module if self.last else "", None, None, "forward")
            forward, fed_by = self._nodes.get(node._sequence_nr(), (fallback, None))
            # A gradient that is cast down belongs to the module whose output was in 16 bits.
            owner = fed_by if op == "_to_copy" and fed_by is not None else forward.module
            site = Site(owner, source or forward.source, op, "backward", scaled)
        # Autograd numbers an op's node just before the op reaches a mode.
        newest = torch.autograd._get_sequence_nr() - 1
        if newest not in self._nodes:
            self._nodes[newest] = site, feeder()
        self.last = site
        return site

    def has_new_node(self) -> bool:
        """Whether autograd has made a node since the last `locate`. If not, a view needs no site."""
        return torch.autograd._get_sequence_nr() - 1 not in self._nodes

    def running(self, frame: FrameType) -> tuple[str | None, str | None]:
        """The innermost module and user's line, looking no further out than the step or the backward pass."""
        return self._innermost(zip(_outwards(frame), itertools.repeat(None)))

    def raising(self, error: BaseException) -> tuple[str | None, str | None]:
        return self._innermost(reversed(list(traceback.walk_tb(error.__traceback__))))

    def _innermost(self, frames: Iterable[tuple[FrameType, int | None]]) -> tuple[str | None, str | None]:
        """A frame that is running comes with no line, since that is slow to work out."""
        module = source = None
        for frame, line in frames:
            code = frame.f_code
            if id(code) in _boundaries:
                break
            users = is_users_frame(frame)
            if module is None and code.co_argcount and (users or code.co_varnames[0] == "self"):
                module = self._paths.get(id(frame.f_locals.get(code.co_varnames[0])))
            if source is None and users:
                source = f"{short_path(code.co_filename)}:{line or frame.f_lineno}"
            if module is not None and source is not None:
                break
        return module, source


def users_frames(frame: FrameType) -> Iterator[FrameType]:
    """The frames of the step that are the user's, from the innermost out."""
    for outer in _outwards(frame):
        if id(outer.f_code) in _boundaries:
            return
        if is_users_frame(outer):
            yield outer


def in_compiled_code(frame: FrameType | None) -> bool:
    """It looks no further out than a backward pass, which on a GPU runs in a thread of its own anyway."""
    while frame is not None and frame.f_code is not _BACKWARD:
        if enters_compiled_code(frame):
            return True
        frame = frame.f_back
    return False


def has_compiled_parts(model: nn.Module) -> bool:
    """Whether any module is seen to be compiled. A compiled function shows only when it runs."""
    return any(compiles_children(module) or is_call_compiled(module) for module in model.modules())


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def short_path(filename: str) -> str:
    """The path from the working directory or from the package's root, where there is one."""
    for marker in (f"-packages{os.sep}", os.getcwd().rstrip(os.sep) + os.sep):
        if marker in filename and marker != os.sep:
            return filename.rpartition(marker)[2]
    return filename
