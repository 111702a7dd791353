"""One call of a loop's, as a tape keeps it and makes it again."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._ops.sites import users_frames

TO_PYTHON = ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__")
"""The torch functions by which values leave a tensor."""
_CALL = compile("def call(function, args, kwargs): return function(*args, **kwargs)", "", "exec").co_consts[0]


@dataclasses.dataclass(eq=False)
class Entry:
    """One call. In its arguments each tensor but the model's own is a placeholder."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    line: tuple[str, int]
    """The user's file and line."""
    autocast: torch.dtype | None
    """The dtype of the autocast around it, which is float32 inside a method of a promoted module."""
    grad_enabled: bool
    inputs_seen: int
    """How many of the tape's inputs this call and the earlier ones take."""
    outputs: list[Tensor]
    """The placeholders of the tensors that it gave."""

    @property
    def name(self) -> str:
        """That of its torch function, or "" for a module."""
        return name_of(self.function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call again, from the user's line."""
        kwargs = {name: _rewound(value) for name, value in kwargs.items()}
        return _at(self.line)(self.function, tuple(map(_rewound, args)), kwargs)


class GeneratorState:
    """Stands for a generator among a call's arguments. The loop's own stays as far as the loop has taken it."""

    __slots__ = ("device", "state")

    def __init__(self, generator: torch.Generator) -> None:
        self.device, self.state = generator.device, generator.get_state()


def _rewound(value: Any) -> Any:
    """Return a new generator for a `GeneratorState`, and any other argument as it is."""
    return torch.Generator(value.device).set_state(value.state) if type(value) is GeneratorState else value


def name_of(function: Any) -> str:
    """Return the name of a torch function, or "" for a module."""
    return "" if isinstance(function, nn.Module) else getattr(function, "__name__", "")


@functools.cache
def draws(name: str) -> bool:
    """Return whether torch's op of this name takes random numbers."""
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags for overload in overloads)


def users_line() -> tuple[str, int]:
    """Return the file and the line of the user's code that is running."""
    frame = next(users_frames(sys._getframe(1)), sys._getframe(1))
    return frame.f_code.co_filename, frame.f_lineno


@functools.lru_cache(maxsize=1024)
def _at(line: tuple[str, int]) -> Callable[..., Any]:
    """Return a function that makes a call from a frame with this file and line, where the tracer will find them."""
    code = _CALL.replace(co_filename=line[0], co_firstlineno=line[1])
    return types.FunctionType(code, {"__name__": "the loop", "__builtins__": builtins})
