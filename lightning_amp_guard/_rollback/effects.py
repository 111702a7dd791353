"""What a step has left behind, picked out of a snapshot's `diff`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._rollback.changes import Change, overwritten
from lightning_amp_guard._rollback.kinds import (
    ABSENT,
    BINARY_FILE,
    DICT,
    GENERATOR,
    LOCKED,
    LONG_LIST,
    POSITION,
    SEQUENCE,
    TENSOR,
)
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.targets import Slot
from lightning_amp_guard._utils.frameworks import BOOKKEEPING
from lightning_amp_guard._utils.tensors import local, non_finite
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


def out_of_reach(rewound: Snapshot, start: Snapshot, failed: Snapshot, keep: Collection[int]) -> list[Change]:
    """Return the changes since the deep snapshot `rewound` that `start` cannot put back.

    `failed` is the state before going back to `start`.
    """

    def was_put_back(change: Change) -> bool:
        """A global is reached through a function and through its module, and `start` needs to have only one."""
        kind, saved = failed.saved(change.holder)
        return change.is_assignment and kind is change.kind and saved.get(change.key, ABSENT) is not change.old

    def has_escaped(change: Change) -> bool:
        if id(change.holder) in keep:  # To clamp an updated weight a second time changes nothing.
            return change.old is not None and not torch.equal(local(change.old), local(change.holder))
        return not (_can_undo(start, change) or was_put_back(change))

    changes = [change for change in rewound.diff(keep) if change.node and has_escaped(change)]
    return [c._replace(old=failed.copy_of(c.holder)) if c.kind is TENSOR else c for c in changes]


def of_whole_dict(change: Change, deep: Snapshot) -> Change:
    """Return a change to a dict as one of all its entries, since another run of the step may use other keys."""
    return change._replace(old=deep.saved(change.holder)[1], key=ABSENT) if change.kind is DICT else change


def were_spoiled(changes: Sequence[Change]) -> list[bool]:
    """Return for each change whether its `old` values are not finite."""
    return non_finite([overwritten(change) if change.in_place else change.old for change in changes])


def describe(changes: Sequence[Change]) -> list[str]:
    """Return a phrase for each object that `changes` are about, which says if their `old` values are not finite."""
    phrases: dict[int, str] = {}
    for change, is_spoiled in zip(changes, were_spoiled(changes), strict=True):
        assert change.node is not None
        # The keys of a dict are data, and the next step will have others.
        path = change.path if change.kind.named or not change.node.parent else change.node.path
        phrases.setdefault(id(change.holder), f"{path} (given NaN or inf by the failed run)" if is_spoiled else path)
    return list(phrases.values())


def only_counts(start: Snapshot, keep: Collection[int], slots: Iterable[Slot]) -> bool:
    """Return whether whole numbers are all that has changed since `start`, apart from logs and torch's own buffers."""
    ignored = {*keep, *map(id, start.targets.logs), *(id(slot.tensor) for slot in slots if slot.builtin)}
    changes = (change for change in start.diff(keep, by_value=True) if id(change.holder) not in ignored)
    return all(change.kind is GENERATOR or type(change.new) is int or change.key in BOOKKEEPING for change in changes)


def _can_undo(start: Snapshot, change: Change) -> bool:
    """Return whether restoring `start` would undo a change."""
    if change.kind is TENSOR:
        return start.can_restore(change.holder)
    if change.kind is POSITION:  # A window rewinds its iterators itself.
        return True
    kind, _ = start.saved(change.holder)
    return change.is_append if kind is LONG_LIST else kind not in (None, LOCKED, BINARY_FILE)
