"""Telling cheaply whether a model still has the same modules and weights."""

from __future__ import annotations

from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_amp_guard._utils.frameworks import is_torch_layer
from lightning_amp_guard._utils.tree import same_items


class Outline:
    """The modules and the `weights` that a model has at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = list(model.parameters())
        self._tables = [table.values() for part in model.modules() for table in (part._parameters, part._modules)]
        self._entries = list(chain.from_iterable(self._tables))

    def has_changed(self) -> bool:
        """Return whether any that may hold state has been added, removed or replaced since.

        While all are the same it makes no Python call for each.
        """
        entries = list(chain.from_iterable(self._tables))
        if same_items(entries, self._entries):
            return False
        pairs = zip(entries, self._entries, strict=False)
        # A plain tensor has the place of a weight only for the length of a call, as under `functional_call`.
        replaced = (entry for new, old in pairs if new is not old and type(new) is not Tensor for entry in (new, old))
        return len(entries) != len(self._entries) or not all(map(_is_stateless, replaced))


def _is_stateless(entry: Any) -> bool:
    """Return whether it is one of torch's layers with no tensors, such as a loss that a step builds anew each time."""
    if not is_torch_layer(entry) or entry._modules:
        return False
    return all(one is None for one in (*entry._parameters.values(), *entry._buffers.values()))
