"""One call of an op, and `Op.in_fp32`, the only code that upcasts an op's arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._ops.info import OpInfo
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import is_dense, local


@dataclass(eq=False, slots=True)
class Op:
    """An op with its arguments, as a mode has intercepted it."""

    func: Any
    args: Any
    kwargs: Any
    info: OpInfo
    mode: Any
    """The `OpMode`."""
    frame: FrameType | None
    """The Python frame that called it, from which a `Locator` finds its site."""
    has_subclass: bool
    """Whether any of its tensors is of a subclass that has its own dispatch."""

    def run(self) -> Any:
        """Run the op and return its output. Nothing in `mode` sees that."""
        return self.func(*self.args, **self.kwargs)

    @property
    def named(self) -> dict[str, Any]:
        """All arguments by name. Those left at their defaults are missing."""
        return dict(zip(self.info.arguments, self.args, strict=False)) | self.kwargs

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_of((*self.args, *self.kwargs.values()))

    @property
    def written(self) -> list[Tensor]:
        """The dense tensors whose values this call changes."""
        if not self.info.written:
            return []
        named = self.named
        frozen = named.get("training") is False or named.get("use_input_stats") is False
        targets = [named.get(name) for name in self.info.written if not (frozen and name.startswith("running_"))]
        return list(filter(is_dense, map(local, tensors_of(targets))))

    @property
    def half_dtype_asked(self) -> torch.dtype | None:
        """The 16-bit dtype among its arguments, if there is one, as in a cast."""
        values = (*self.args, *self.kwargs.values())
        return next((value for value in values if isinstance(value, torch.dtype) and value in HALF), None)

    @property
    def can_run_twice(self) -> bool:
        """Whether a second run, on copies of what it writes to, leaves the step as it is."""
        draws = "dropout_p" in self.info.arguments and self.named.get("dropout_p")
        return self.info.repeatable and not (draws or self.has_subclass)

    def with_arguments(self, args: Any, kwargs: Any) -> Op:
        return Op(self.func, args, kwargs, self.info, self.mode, self.frame, self.has_subclass)

    def having(self, **values: Any) -> Op:
        """Return this op with other values for those of these arguments that it was given by position."""
        args = [values.get(name, value) for name, value in zip(self.info.arguments, self.args, strict=False)]
        return self.with_arguments(args, self.kwargs)

    def map_arguments(self, convert: Callable[[Any], Any], kinds: type | tuple[type, ...] = Tensor) -> Op:
        """Return this op with `convert` applied to each argument of these `kinds`, also inside lists."""
        kwargs = self.kwargs and dict(zip(self.kwargs, _converted(self.kwargs.values(), convert, kinds), strict=True))
        return self.with_arguments(_converted(self.args, convert, kinds), kwargs)

    def in_fp32(self, *, on_copies: bool = False, read: Callable[[Tensor], Tensor] | None = None) -> Op:
        """Return this op with its 16-bit tensors upcast, and asking for fp32 wherever it asks for a 16-bit dtype.

        Args:
            on_copies: The result is to run beside the real op, so it gets copies of the tensors that it writes to.
                Otherwise it takes the real op's place, and keeps those tensors and all that are not dense.
            read: Gives the values to use for a tensor, if not its own.
        """
        written = set(map(id, self.written))

        def upcast(value: Tensor | torch.dtype) -> Tensor | torch.dtype:
            if isinstance(value, torch.dtype):
                return torch.float32 if value in HALF else value
            is_written = id(value) in written
            if not on_copies and (is_written or not is_dense(value)):
                return value
            if read is not None:
                value = read(value)
            if value.dtype in HALF:
                return value.float()
            return value.clone() if is_written else value

        op = self.map_arguments(upcast, (Tensor, torch.dtype))
        # CUDA's softmax refuses to upcast an input that is in fp32.
        return op.having(half_to_float=False) if "half_to_float" in self.info.arguments else op


def tensors_of(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among the arguments or the outputs of an op, which nest no deeper than one list."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) in (list, tuple):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


def _converted(values: Iterable[Any], convert: Callable[[Any], Any], kinds: type | tuple[type, ...]) -> list[Any]:
    """Return `values` as a list, with `convert` applied to those of these `kinds`, also inside lists."""
    results = []
    for value in values:
        if isinstance(value, kinds):
            value = convert(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:  # A shape needs no walk.
            value = _converted(value, convert, kinds)
        results.append(value)
    return results
