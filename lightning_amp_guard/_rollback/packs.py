"""Copying and checking thousands of small buffers with one kernel for each dtype, and no Python for each buffer."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._utils.tensors import is_dense


class Pack:
    """Tensors of one device, dtype and rank, and the places that hold them."""

    def __init__(self, places: Sequence[tuple[dict[str, Any], str]]) -> None:
        self._holders, self._keys = zip(*places, strict=True)
        self.tensors: list[Tensor] = list(map(dict.get, self._holders, self._keys))  # type: ignore[arg-type]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._shapes = list(map(Tensor.size, self.tensors))
        self._join = {0: torch.stack, 1: torch.cat}.get(self.tensors[0].ndim, _flatten)
        self.is_floating = self.tensors[0].is_floating_point()

    def values(self) -> Tensor | None:
        """A flat copy of all of them. None if any has been replaced or resized, which ends the pack."""
        same = all(map(operator.is_, map(dict.get, self._holders, self._keys), self.tensors))
        if not same or list(map(Tensor.data_ptr, self.tensors)) != self._addresses:
            return None
        return self._join(self.tensors).detach() if list(map(Tensor.size, self.tensors)) == self._shapes else None

    def moved(self) -> Iterator[tuple[int, str]]:
        """The places, by the holder's `id` and the key, that no longer hold what they did."""
        entries = zip(self._holders, self._keys, self.tensors, self._addresses, self._shapes, strict=True)
        for holder, key, tensor, address, shape in entries:
            if holder.get(key) is not tensor or tensor.data_ptr() != address or tensor.shape != shape:
                yield id(holder), key

    def split(self, values: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Each tensor, with its part of `values` and the address that it had."""
        parts = values.split(list(map(math.prod, self._shapes)))
        return zip(self.tensors, map(Tensor.view, parts, self._shapes), self._addresses, strict=True)


def packs_of(places: Sequence[tuple[dict[str, Any], str]]) -> list[Pack]:
    """Packs for places that all hold a tensor which `is_packable`."""
    alike = defaultdict(list)
    for holder, key in places:
        alike[holder[key].device, holder[key].dtype, min(holder[key].ndim, 2)].append((holder, key))
    return list(map(Pack, alike.values()))


def is_packable(tensor: Tensor | None) -> bool:
    if tensor is None or not is_dense(tensor) or tensor.requires_grad or tensor.is_complex():
        return False
    return tensor.numel() > 0 and not (tensor.is_floating_point() and tensor.element_size() == 1)


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat(list(map(Tensor.flatten, tensors)))
