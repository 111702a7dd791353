"""Telling cheaply whether a model still has the same modules and weights."""

from __future__ import annotations

from itertools import chain

from torch import nn

from lightning_amp_guard._rollback.kinds import same_items


class Outline:
    """The modules and the `weights` that a model has at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = list(model.parameters())
        self._tables = [table.values() for part in model.modules() for table in (part._parameters, part._modules)]
        self._entries = list(chain.from_iterable(self._tables))

    def has_changed(self) -> bool:
        """Return whether any has been added, removed or replaced since. It makes no Python call for each."""
        return not same_items(list(chain.from_iterable(self._tables)), self._entries)
