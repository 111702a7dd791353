"""What other code does to a model's state between two calls of a window."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from lightning_amp_guard._rollback.kinds import ABSENT, DICT, SEQUENCE, Keyed
from lightning_amp_guard._rollback.snapshot import Copies, Snapshot, address, restore_tensor
from lightning_amp_guard._rollback.state import version


class Gap:
    """Hooks' changes to what `start` holds, kept so that they can be made again after a rollback.

    Create it when one call ends, and call `end()` when the next begins.
    """

    def __init__(self, start: Snapshot) -> None:
        self._before, state = Copies(), start.state
        state.visit_changing(self._before.add)
        for holder in (*state.holders.values(), *state.around.logs()):
            self._before.add(holder, DICT)
        tensors = {id(tensor): tensor for tensor in (*self._before.pending, *(slot.tensor for slot in state.slots))}
        self._versions = [(tensor, version(tensor)) for tensor in tensors.values() if tensor is not None]
        self._edits: list[tuple[Any, Any, Any, Any]] = []
        self._writes: list[tuple[Tensor, Tensor]] = []

    def end(self) -> None:
        objects = self._before.objects.values()
        self._edits = [
            (value, kind, old, kind.save(value)) for value, kind, old in objects if not kind.same(value, old)
        ]
        self._writes = [(tensor, tensor.detach().clone()) for tensor, old in self._versions if version(tensor) != old]
        self._before, self._versions = Copies(), []

    @contextlib.contextmanager
    def after(self) -> Iterator[None]:
        """Make the earlier call again in this block, and the gap's changes are repeated at its end.

        A tensor or float that both of them update keeps the step's value: the other may stem from the failed run.
        """
        versions = [version(tensor) for tensor, _ in self._writes]
        entries = [kind.save(value) for value, kind, _, _ in self._edits]
        yield
        for (tensor, values), before in zip(self._writes, versions, strict=True):
            if version(tensor) == before:
                restore_tensor(tensor, values, address(tensor))
        for (value, kind, old, new), earlier in zip(self._edits, entries, strict=True):
            length = old if isinstance(old, int) or kind is not SEQUENCE else len(old)
            if isinstance(kind, Keyed):
                now = kind.save(value)
                for key in kind.changed_keys(new, old):
                    shared = isinstance(new.get(key), (Tensor, float)) and now.get(key) is not earlier.get(key)
                    if not shared and (key in new or key in now):
                        kind.assign(value, key, new.get(key, ABSENT))
            elif isinstance(value, list) and kind.same(new[:length], old):
                value.extend(new[length:])
            else:
                kind.restore(value, new)
