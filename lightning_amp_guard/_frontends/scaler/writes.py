"""Noticing what a loop writes to within a window by calls that no replay repeats, as adversarial training does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from lightning_amp_guard._rollback.changes import address
from lightning_amp_guard._utils.tensors import ByStorage, is_dense, version


class WriteWatch:
    """Goes by storage, since a write through `.data` moves no version counter of the weight's."""

    def __init__(self) -> None:
        self._written = ByStorage[bool]()

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, given: Iterable[Tensor]) -> Any:
        """Make a call, and note which of the `given` tensors it writes to."""
        before = [(tensor, version(tensor), address(tensor)) for tensor in filter(is_dense, given)]
        output = function(*args, **kwargs)
        for tensor, count, at in before:
            if (version(tensor), address(tensor)) != (count, at):
                self._written[tensor] = True
        return output

    def __contains__(self, tensor: Tensor) -> bool:
        return is_dense(tensor) and bool(self._written.get(tensor))

    def clear(self) -> None:
        self._written.clear()
