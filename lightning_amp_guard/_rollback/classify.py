"""Telling which `Kind` an object is of, or that it is out of a rollback's reach."""

from __future__ import annotations

import array
import csv
import functools
import inspect
import io
import logging
import queue
import random
import socket
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_amp_guard._plan.regions import is_ours
from lightning_amp_guard._rollback.iterators import Rewindable, is_iterator, is_plain_iterator
from lightning_amp_guard._rollback.kinds import (
    ARRAY,
    BINARY_FILE,
    BYTES,
    CLASS,
    DICT,
    FILE,
    FUNCTION,
    GENERATOR,
    ITERATOR,
    LOCKED,
    MODULE,
    MOST_OBJECTS,
    OBJECT,
    OBJECT_ARRAY,
    POSITION,
    SEQUENCE,
    STREAM,
    TENSOR,
    TUPLE,
    UNSAVED,
    WRAPPER,
    WRITER,
    Kind,
    attributes_of,
    slots_of,
)
from lightning_amp_guard._utils import frameworks
from lightning_amp_guard._utils.functions import is_installed, other_thread_runs_users_code
from lightning_amp_guard._utils.tree import INERT

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_LIVE = (*_LOCKS, threading.Thread, socket.socket, io.IOBase)
_OPAQUE = (*_LIVE, logging.Logger, DataLoader, DistributedDataParallel)
_OPAQUE_TORCH = ("torch.distributed.", "torch._", "torch.fx.", "torch.jit.")
_OPAQUE_PACKAGES = ("lightning_amp_guard.", "multiprocessing.", *_OPAQUE_TORCH)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)
_BY_TYPE_ALONE = {TENSOR, DICT, SEQUENCE, TUPLE, None}


def kind_of(value: Any) -> Kind | None:
    """Return the `Kind` that says how a rollback treats `value`, or None if it ignores the value.

    None is for what cannot change, and for what belongs to a library, such as its queue.
    """
    kind = _kind_of_type(type(value))  # type: ignore[arg-type]
    if kind in _BY_TYPE_ALONE:
        return kind
    if kind is OBJECT:
        if is_iterator(value) and _hides_its_position(value):
            return ITERATOR
        if not _is_any_live(getattr(value, "__dict__", {}).values()):
            return kind
        return None if is_installed(type(value).__module__) else _unless_shared(kind)
    if kind is MODULE:
        return _unless_shared(kind) if type(value) is types.ModuleType and not is_installed(value.__name__) else None
    if kind is FILE:
        is_output = type(value.buffer) in (io.BufferedWriter, io.BufferedRandom) and value not in (
            sys.__stdout__,
            sys.__stderr__,
        )
        return kind if is_output else ITERATOR
    if kind is BINARY_FILE:
        is_open = type(value.raw) is io.FileIO and not value.closed
        return kind if is_open and value.seekable() and value.fileno() > 2 else None
    if kind is ARRAY:
        if not value.flags.writeable:
            return None
        if value.dtype.hasobject:
            return OBJECT_ARRAY if value.dtype == object and value.size <= MOST_OBJECTS else UNSAVED
        return UNSAVED if isinstance(value, np.memmap) else kind
    if kind is CLASS:
        return None if frameworks.is_framework(value.__module__) or is_installed(value.__module__) else kind
    if kind is FUNCTION and is_installed(value.__globals__.get("__name__")):
        return WRAPPER if hasattr(value, "__wrapped__") else None
    if isinstance(value, types.BuiltinMethodType):
        # A method such as `seen.append` is not followed to its list, which is often meant to log replays too.
        return kind if isinstance(value.__self__, _GENERATORS) else None
    return None if kind is WRAPPER and is_ours(value) else kind


def _is_any_live(values: Iterable[Any]) -> bool:
    """Return whether any of these is a lock, a thread, a socket or a file."""
    return any(issubclass(cls, _LIVE) for cls in set(map(type, values)) - INERT)


def _unless_shared(kind: Kind) -> Kind:
    """Return `kind`, or `LOCKED` while another thread runs the user's code."""
    return LOCKED if other_thread_runs_users_code() else kind


def _hides_its_position(iterator: Any) -> bool:
    """Return whether an iterator draws on what no snapshot can hold: compiled code, a file, a thread or a queue."""
    if is_plain_iterator(iterator) or not inspect.isfunction(type(iterator).__next__):
        return True
    members = attributes_of(iterator).values()
    inner = (entry for member in members for entry in getattr(member, "__dict__", {}).values())
    # No recorder can take the place of an iterator in a tuple, or behind a bound method.
    fixed = (member if type(member) is tuple else [getattr(member, "__self__", None)] for member in members)
    is_live = any(isinstance(entry, (*_LIVE, queue.SimpleQueue)) for entry in (*members, *inner))
    return is_live or any(entry is not iterator and is_iterator(entry) for entries in fixed for entry in entries)


@functools.lru_cache(maxsize=4096)
def _kind_of_type(cls: Any) -> Kind | None:
    """Return the kind of a class's instances. For some, `kind_of` then looks at the instance too."""
    out_of_reach = ITERATOR if hasattr(cls, "__next__") else None
    table: list[tuple[Any, Kind | None]] = [
        (Tensor, TENSOR),
        (Rewindable, POSITION),
        (_GENERATORS, GENERATOR),
        ((bytearray, array.array), BYTES),
        (io.TextIOWrapper, FILE),
        (io.BufferedWriter, BINARY_FILE),
        ((io.StringIO, io.BytesIO), STREAM),
        (type(csv.writer(io.StringIO())), WRITER),
        ((*_OPAQUE, *frameworks.OUT_OF_REACH), out_of_reach),
        (np.ndarray, ARRAY),
        (dict, DICT),
        ((list, deque, set), SEQUENCE),
        ((tuple, frozenset), TUPLE),
        (threading.local, OBJECT),
        (type, CLASS),
        (types.ModuleType, MODULE),
        (types.FunctionType, FUNCTION),
        ((types.MethodType, types.BuiltinMethodType, functools.partial), WRAPPER),
    ]
    for classes, kind in table:
        if issubclass(cls, classes):
            return kind
    has_state = any("__dict__" in vars(base) for base in cls.__mro__) or slots_of(cls)
    return OBJECT if has_state and not f"{cls.__module__}.".startswith(_OPAQUE_PACKAGES) else out_of_reach
