"""What an audit knows of each storage, and which of their shadows it holds on to."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._tracing.results import Result
from lightning_amp_guard._utils.tensors import fills

BUDGET = 1 << 30
"""The bytes that the held shadows may take, and again those of one op."""
_MOST_USED = 8
_MOST_UNUSED = 32
_PART = 16
"""A write to a slice is followed if that is at least this part of its tensor, all of which is then copied."""
_MOST_PATCHES = 4
"""A shadow outlasts this many smaller writes, as to a diagonal."""


@dataclass(eq=False)
class StorageRecord:
    """What is known of the values in one storage."""

    result: Result | None = None
    scaled: bool = False
    """They descend from the loss scale."""
    unchecked: bool = False
    """An op that has no shadow wrote them in fp16."""
    shadow: Tensor | None = None
    """Laid out as the storage is, from the shadow's own offset on."""
    depth: int = 0
    """How many matmuls the shadow has been through since it started from real values."""
    patches: int = 0
    """How many small writes it has been through."""

    def shadow_of(self, view: Tensor) -> Tensor:
        """Return the shadow of any view of the storage, or else the view itself."""
        shadow = self.shadow
        # FSDP frees the storage of a weight, which may be serving as the shadow of its own cast.
        if shadow is None or not shadow.untyped_storage().nbytes():
            return view
        if view.untyped_storage().nbytes() != shadow.numel() * view.itemsize:
            return view
        if view.shape == shadow.shape and view.stride() == shadow.stride() and not view.storage_offset():
            return shadow
        return shadow.as_strided(view.shape, view.stride(), shadow.storage_offset() + view.storage_offset())


class ShadowCache:
    """The newest few shadows, so that memory does not grow with depth. Each also goes when its storage does.

    Forward results that no op has read yet have a longer queue of their own, since their rounding is still to show.
    """

    def __init__(self) -> None:
        self._used: dict[weakref.ref[StorageRecord], int] = {}
        self._unused: dict[weakref.ref[StorageRecord], int] = {}
        """Both give the size of each shadow, the oldest first."""

    def add(self, record: StorageRecord, got: Tensor, want: Tensor, before: StorageRecord | None) -> None:
        """Hold `want` as the shadow of `got`. For an op in place, `before` is what was known of the storage."""
        if fills(got) and not got.storage_offset():
            record.shadow = _laid_out_like(got, want)
        elif before is not None and _PART * got.nbytes >= got.untyped_storage().nbytes():
            record.shadow = _storage_around(got, want, before)
        elif before is not None and before.shadow is not None and before.patches < _MOST_PATCHES:
            record.shadow = _storage_around(got, want, before)
            record.result, record.patches = before.result, before.patches + 1
        else:
            return
        (self._used if record.scaled else self._unused)[weakref.ref(record)] = record.shadow.nbytes
        for queue, most in (self._used, _MOST_USED), (self._unused, _MOST_UNUSED):
            for reference in [reference for reference in queue if reference() is None]:
                del queue[reference]
            while len(queue) > most or (queue and sum(self._used.values()) + sum(self._unused.values()) > BUDGET):
                _drop(queue, next(iter(queue)))

    def note_use(self, record: StorageRecord) -> None:
        """Move a shadow that an op has read to the shorter queue."""
        if size := self._unused.pop(weakref.ref(record), 0):
            self._used[weakref.ref(record)] = size

    def forget(self, storage: Any, owner: StorageRecord | None) -> None:
        """Drop the shadows that a write to `storage` makes stale: its `owner`'s, and any that it serves as."""
        for queue in self._used, self._unused:
            for reference in list(queue):
                record = reference()
                if record and (record is owner or record.shadow is None or record.shadow.untyped_storage() is storage):
                    _drop(queue, reference)

    def clear(self) -> None:
        for queue in self._used, self._unused:
            for reference in list(queue):
                _drop(queue, reference)


def _drop(queue: dict[weakref.ref[StorageRecord], int], reference: weakref.ref[StorageRecord]) -> None:
    del queue[reference]
    if (record := reference()) is not None:
        record.shadow = None


def _laid_out_like(got: Tensor, want: Tensor) -> Tensor:
    """Return `want` with the strides of `got`."""
    if want.stride() == got.stride():
        return want
    return torch.empty_strided(got.shape, got.stride(), dtype=torch.float32, device=got.device).copy_(want)


def _storage_around(got: Tensor, want: Tensor, before: StorageRecord) -> Tensor:
    """Return the storage of `got` in fp32, or the shadow that it had `before`, with `want` in its place."""
    whole = got.as_strided([got.untyped_storage().nbytes() // got.itemsize], [1], 0)
    whole = before.shadow_of(whole).to(torch.float32, copy=True)
    whole.as_strided(got.shape, got.stride(), got.storage_offset()).copy_(want)
    return whole
