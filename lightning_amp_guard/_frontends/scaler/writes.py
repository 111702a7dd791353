"""Noticing what a loop writes to the model between the micro-batches of a window, as adversarial training does."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from lightning_amp_guard._frontends.scaler.tape import writes
from lightning_amp_guard._rollback.changes import address
from lightning_amp_guard._utils.tensors import is_dense, version
from lightning_amp_guard._utils.tree import tensors_in


class WriteWatch:
    """Goes by storage, since a write through `.data` moves no version counter of the weight's."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._storages: set[int] = set()

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Make a call that no replay will repeat, and note what it writes to."""
        targets = filter(is_dense, tensors_in(args[:1])) if writes(function) else ()
        before = [(tensor, version(tensor), address(tensor)) for tensor in targets]
        output = function(*args, **kwargs)
        self._storages.update(_storage_of(t) for t, count, at in before if (version(t), address(t)) != (count, at))
        return output

    def reach_model(self) -> bool:
        """Return whether a trained weight or a buffer has been written to since `clear`."""
        tensors = [*(weight for weight in self._model.parameters() if weight.requires_grad), *self._model.buffers()]
        return not self._storages.isdisjoint(map(_storage_of, filter(is_dense, tensors)))

    def clear(self) -> None:
        self._storages.clear()


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
