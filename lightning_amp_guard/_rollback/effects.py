"""What a step has left behind, picked out of a snapshot's `diff`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from lightning_amp_guard._rollback.changes import Change
from lightning_amp_guard._rollback.kinds import LOCKED, LONG_LIST, POSITION, SEQUENCE, TENSOR
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.targets import Slot
from lightning_amp_guard._utils.tree import tensors_in


def changes_since(start: Snapshot, keep: Collection[int] = ()) -> list[Change]:
    """Return the changes to the values that the user's code can still reach, each with its path, tensors first.

    `keep` has the `id` of each weight that an optimizer has updated. This waits for the device.
    """
    changes = [c for c in start.diff(keep, by_value=True) if c.is_assignment or c.in_place or c.kind is SEQUENCE]
    changes.sort(key=lambda change: change.kind is not TENSOR)
    nodes = {id(node.value): node for node in start.targets.rediscover()} if changes else {}
    return [change._replace(node=nodes[id(change.holder)]) for change in changes if id(change.holder) in nodes]


def stored_tensors(
    start: Snapshot, written: Iterable[Slot] = (), *, logs: bool = True
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield the tensors that were assigned or appended since `start`, each with the values that it replaced.

    Of those that are changed in place, it yields the states of metrics and the `written` slots.
    """
    entries: list[tuple[Any, Any]] = []
    for slot in written:
        if (tensor := slot.tensor) is not None and tensor is start.held_by(slot):
            yield tensor, start.copy_of(tensor, tensor)
    left_out = set() if logs else set(map(id, start.targets.logs))
    for change in start.diff():
        if change.is_assignment and id(change.holder) not in left_out:
            entries.append((change.new, change.old))
        elif change.kind is SEQUENCE and isinstance(change.holder, list):
            yield from ((tensor, None) for tensor in tensors_in(change.new[len(change.old) :]))
    # A metric's states are written in place, and may be inference tensors, which count no writes.
    for key, (value, kind, saved) in start.objects.items():
        if kind.keyed and "_defaults" in saved and key not in left_out:
            entries += [(state, state) for name, state in kind.children(value) if state is saved.get(name)]
    for new, old in entries:
        if isinstance(new, Tensor) and not isinstance(new, nn.Parameter):
            yield new, start.copy_of(old, old) if isinstance(old, Tensor) else None


def state_tensors(start: Snapshot, slots: Iterable[Slot]) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Yield the tensors in `slots` and those stored in the model since `start`, with names and earlier values."""
    for slot in slots:
        if slot.tensor is not None:
            yield slot.name, slot.tensor, start.value_of(slot)
    yield from (("the model's state", new, old) for new, old in stored_tensors(start, logs=False))


def out_of_reach(deep: Snapshot, start: Snapshot, keep: Collection[int]) -> list[str]:
    """Return a path for each object that has changed since the `deep` snapshot, and that `start` cannot put back."""
    paths: dict[int, str] = {}
    for change in deep.diff(keep):
        node = change.node
        if node is not None and id(change.holder) not in keep and not _can_undo(start, change):
            # The keys of a dict are data, and the next step will have others.
            paths.setdefault(id(change.holder), change.path if node.kind.named or not node.parent else node.path)
    return list(paths.values())


def _can_undo(start: Snapshot, change: Change) -> bool:
    if change.kind is POSITION or id(change.holder) in start.copies:  # A window rewinds its iterators itself.
        return True
    _, kind, _ = start.objects.get(id(change.holder), (None, None, None))
    return change.is_append if kind is LONG_LIST else kind not in (None, LOCKED)
