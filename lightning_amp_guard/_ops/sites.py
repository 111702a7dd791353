"""Which module and which line of the user's code is running."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn

from lightning_amp_guard._utils.frameworks import is_users_frame
from lightning_amp_guard._utils.functions import globals_in
from lightning_amp_guard._utils.torch_private import (
    COMPILE_WRAPPER,
    RUN_BACKWARD,
    current_node,
    enters_compiled_code,
    next_node_number,
    node_called_in,
    number_of,
)

F = TypeVar("F", bound=Callable[..., Any])
Phase = Literal["forward", "backward"]
_USE_LOCALS = {"locals", "vars", "exec", "eval"}
_boundaries = {id(RUN_BACKWARD)}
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


class _Code(NamedTuple):
    """What is known of a function's code."""

    code: CodeType
    """It is held, so that no other gets its `id`."""
    is_users: bool
    owner: str | None
    """The argument that may hold a module."""
    reads_locals: bool


class Locator:
    """Finds modules by walking frames for a known `self`. Module hooks would switch off the transformer fast path."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self._paths = {id(module): path for path, module in modules}
        self._nodes: dict[int, tuple[Site, str | None]] = {}
        self._codes: dict[int, _Code] = {}
        self.last: Site | None = None

    def locate(self, frame: FrameType | None, name: str, feeder: Callable[[], str | None], *, scaled: bool) -> Site:
        """Return the site of the op or kernel `name` that `frame` calls.

        Call it for every op, views too: it records which forward op made each autograd node, and places backward ops
        by that. `feeder` returns the path of the module that computed the op's input in 16 bits.
        """
        module, source = self.running(frame)
        site = Site(module or "", source, name, "forward")
        node = current_node()
        # A checkpoint's recomputation counts as forward. A hook does not, though it may be a module's method too.
        if node is not None and (module is None or _is_hook(frame)):
            fallback = Site(self.last.module if self.last else "", None, None, "forward")
            forward, fed_by = self._nodes.get(number_of(node), (fallback, None))
            # A gradient that is cast down belongs to the module whose output was in 16 bits.
            owner = fed_by if name == "_to_copy" and fed_by is not None else forward.module
            site = Site(owner, source or forward.source, name, "backward", scaled)
        # Autograd numbers an op's node just before the op reaches a mode.
        newest = next_node_number() - 1
        if newest not in self._nodes:
            self._nodes[newest] = site, feeder()
            # Autocast's cached cast of a weight makes a node even inside an autograd.Function, straight after its own.
            self._nodes.setdefault(newest - 1, self._nodes[newest])
        self.last = site
        return site

    def has_new_node(self) -> bool:
        """Return whether autograd has made a node since the last `locate`. If not, a view needs no site."""
        return next_node_number() - 1 not in self._nodes

    def running(self, frame: FrameType | None) -> tuple[str | None, str | None]:
        """Return the path of the innermost module around `frame`, and the user's `file:line`. Either may be None.

        The search stops at the step's `boundary`, or at the start of a backward pass.
        """
        return self._innermost(zip(_outwards(frame), itertools.repeat(None)))

    def raising(self, error: BaseException) -> tuple[str | None, str | None]:
        """Return the innermost module and user's line of an exception's traceback."""
        return self._innermost(reversed(list(traceback.walk_tb(error.__traceback__))))

    def function_raising(self, error: BaseException) -> Site | None:
        """Return the forward site of the custom `autograd.Function` whose backward pass has raised, if one has."""
        nodes = [node_called_in(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
        numbers = [number_of(node) for node in nodes if node is not None]
        if not numbers or numbers[-1] not in self._nodes:
            return None
        site, _ = self._nodes[numbers[-1]]
        return site

    def _innermost(self, frames: Iterable[tuple[FrameType, int | None]]) -> tuple[str | None, str | None]:
        """Return the first module path and the first user's `file:line` in `frames`, which begin with the innermost.

        Each frame comes with its line number, or with None if it is running: `f_lineno` is slow, so it is read lazily.
        """
        module = source = None
        for frame, line in frames:
            code = frame.f_code
            if id(code) in _boundaries:
                break
            _, users, owner, reads_locals = self._codes.get(id(code)) or self._describe(frame)
            if module is None and owner is not None:
                module = self._paths.get(id(_argument(frame, owner, reads_locals)))
            if source is None and users:
                source = f"{short_path(code.co_filename)}:{line or frame.f_lineno}"
            if module is not None and source is not None:
                break
        return module, source

    def _describe(self, frame: FrameType) -> _Code:
        """Cache and return what is known of a frame's code."""
        code, users = frame.f_code, is_users_frame(frame)
        may_have_module = code.co_argcount and (users or code.co_varnames[0] == "self")
        owner = code.co_varnames[0] if may_have_module else None
        # `co_names` has attributes too, such as that of `model.eval()`.
        uses_builtin = not (_USE_LOCALS.isdisjoint(code.co_names) or _USE_LOCALS.isdisjoint(globals_in(code)))
        self._codes[id(code)] = _Code(code, users, owner, uses_builtin or "f_locals" in code.co_names)
        return self._codes[id(code)]


def _argument(frame: FrameType, name: str, reads_locals: bool) -> Any:
    """Return an argument of a running function.

    Before Python 3.13 `f_locals` is a copy, which the frame keeps. In a training loop it would hold one step's tensors
    for good, so it is emptied unless the function itself `reads_locals`, through `locals()` or `exec`.
    """
    values = frame.f_locals
    value = values.get(name)
    if type(values) is dict and not reads_locals and sys.gettrace() is None:
        values.clear()
    return value


def raised_in_backward(error: BaseException) -> bool:
    """Return whether an exception comes from a backward pass, and not from a forward pass that is repeated there."""
    return _runs_in_backward(reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)]))


def _is_hook(frame: FrameType | None) -> bool:
    """Return whether `frame` runs in a backward hook, as opposed to a checkpoint's recomputation in grad mode."""
    return not torch.is_grad_enabled() and _runs_in_backward(_outwards(frame))


def _runs_in_backward(frames: Iterable[FrameType]) -> bool:
    """Return whether `frames`, from the innermost, reach a backward pass before any sign of a forward pass."""
    for frame in frames:
        if frame.f_code is RUN_BACKWARD:
            return True
        if frame.f_code.co_name == "forward" or frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            break
    return False


def in_compiled_code(frame: FrameType | None) -> bool:
    """Return whether `frame` runs inside a compiled function.

    The search stops at the step's `boundary`, or at the start of a backward pass.
    """
    while frame is not None and id(code := frame.f_code) not in _boundaries:
        if code.co_name == COMPILE_WRAPPER and enters_compiled_code(frame):  # The first test only saves a call.
            return True
        frame = frame.f_back
    return False


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the user's frames among `frames_of_step(frame)`."""
    return filter(is_users_frame, frames_of_step(frame))


def frames_of_step(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, no further out than the step or the backward pass."""
    return itertools.takewhile(lambda outer: id(outer.f_code) not in _boundaries, _outwards(frame))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def short_path(filename: str) -> str:
    """Return the path from the working directory or from the package's root, where there is one."""
    for marker in (f"-packages{os.sep}", os.getcwd().rstrip(os.sep) + os.sep):
        if marker in filename and marker != os.sep:
            return filename.rpartition(marker)[2]
    return filename
