"""Announcing writes to snapshots, so that they copy a tensor only if it is about to change."""

from __future__ import annotations

from typing import Any

import torch

from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._utils.modes import Mode, unseen
from lightning_amp_guard._utils.ops import info_of


class Journal(Mode):
    """Tells snapshots of each write, just before it happens."""

    def __init__(self, *snapshots: Snapshot) -> None:
        super().__init__()
        self._snapshots = snapshots

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.OpOverload):
            with unseen():
                for tensor in info_of(op).written_in(args, kwargs):
                    for snapshot in self._snapshots:
                        snapshot.before_write(tensor)
        return op(*args, **kwargs)
