"""Attaching facts to the memory of tensors, so that they hold for every view."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class ByStorage(Generic[T]):
    """A mapping from a tensor's storage to a value. An entry goes when its storage is freed.

    `WeakKeyDictionary` removes entries in a Python callback, where the exception of a signal handler would be lost.
    """

    def __init__(self) -> None:
        self._values: dict[weakref.ref[Any], T] = {}

    def get(self, tensor: Tensor) -> T | None:
        return self._values.get(weakref.ref(tensor.untyped_storage()))

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        self._values[weakref.ref(tensor.untyped_storage(), self._values.pop)] = value

    def setdefault(self, tensor: Tensor, value: T) -> T:
        return self._values.setdefault(weakref.ref(tensor.untyped_storage(), self._values.pop), value)

    def pop(self, tensor: Tensor) -> T | None:
        return self._values.pop(weakref.ref(tensor.untyped_storage()), None)

    def clear(self) -> None:
        self._values.clear()
