"""Handing the results of a redo to a loop that holds those of the failed run."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_amp_guard._utils.tree import map_tensors


class Redone:
    """The loop's tensors take the new values at once. Their graphs cannot change, so later calls get the new tensors.

    A new tensor is kept no longer than the one that it replaces.
    """

    def __init__(self) -> None:
        self._new: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """For each of the loop's tensors, the new one, and whether it had a graph then."""

    def replace(self, old: Tensor, new: Tensor) -> None:
        if new is not old:
            old.data, self._new[old] = new.detach(), (new, old.grad_fn is not None)

    def current(self, tree: Any) -> Any:
        """Return `tree` with the new tensors in the places of those that they replace."""
        return map_tensors(self._current, tree, objects=True) if self._new else tree

    def _current(self, tensor: Tensor) -> Tensor:
        new, had_graph = self._new.get(tensor, (tensor, False))
        return tensor if had_graph and tensor.grad_fn is None else new  # The loop has detached it in place.

    def after_window(self) -> None:
        """Keep only the graphs. One may serve another update, as a generator's samples do after the critic's."""
        if self._new:
            self._new = WeakIdKeyDictionary({old: entry for old, entry in self._new.items() if entry[1]})
