"""What a step has added to torchmetrics that collect their inputs, such as AUROC, and what they make of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tree import tensors_in


def collected_tensors(model: nn.Module, start: Snapshot) -> list[Tensor]:
    """Return the tensors that the model's metrics have appended to their states since `start`."""
    return list(tensors_in([added for _, added in _collected(model, start)]))


def computed_metrics(model: nn.Module, start: Snapshot) -> list[tuple[str, Any]]:
    """Return the name of each such metric, and what it computes from those tensors alone. Call it only in a replay."""
    results = []
    for metric, added in _collected(model, start):
        # The class's own `compute` neither caches nor talks to other ranks. One batch may be too little for it.
        with ignoring(Exception), patched(metric, **added):
            results.append((type(metric).__name__, type(metric).compute(metric)))
    return results


def _collected(model: nn.Module, start: Snapshot) -> Iterator[tuple[Any, dict[str, list[Any]]]]:
    """Yield each metric whose lists have grown since `start`, with the new items of each list."""
    metrics = [module for module in model.modules() if "_defaults" in vars(module) and not any(module.children())]
    if not metrics:
        return
    added = {id(change.holder): change.added for change in start.diff() if change.is_append}
    for metric in metrics:
        if lists := {name: added[id(state)] for name, state in vars(metric).items() if id(state) in added}:
            yield metric, lists
