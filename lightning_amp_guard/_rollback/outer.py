"""What a front end tells the rollback."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer


class OuterState:
    """What a front end knows of the state outside the model. Roots are given by a label that stays the same."""

    stateful: Sequence[Any] = ()
    """Objects that are rolled back through `state_dict` and `load_state_dict`."""

    def logs(self) -> Sequence[dict[Any, Any]]:
        """Return the framework's own dicts, whose entries a step rebinds and never edits in place."""
        return ()

    def optimizers(self) -> Iterable[Optimizer]:
        """Return the optimizers to which any step may add a group of weights."""
        return ()

    def roots(self) -> Mapping[str, Any]:
        """Return more objects that steps can reach, such as the step functions."""
        return {}

    def distant_roots(self) -> Mapping[str, Any]:
        """Return more such objects, which few steps change."""
        return {}

    def replay_roots(self) -> Mapping[str, Any]:
        """Return objects that may be large and that steps seldom write to, such as the data. Only replays walk them."""
        return {}

    def managed(self) -> Iterable[Any]:
        """Return objects that are not to be walked into, wherever they turn up."""
        return ()
