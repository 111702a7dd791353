"""Finding and replacing the tensors inside arguments, outputs and batches.

`torch.utils._pytree` does not serve: it misses dataclasses, and gives one tensor passed twice two replacements,
which breaks tests such as attention's `query is key`.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

INERT: frozenset[type] = frozenset({int, float, bool, str, bytes, complex, type(None)})
"""The types whose values cannot change and hold no other object."""
_SEQUENCES = (list, tuple)
_FEW = 16
_DEEPEST = 8  # Also what ends a walk through a cycle.


def tensors_in(tree: Any, *, objects: bool = False, _depth: int = 0) -> Iterator[Tensor]:
    """Yield the tensors in sequences, mappings and dataclasses, and with `objects` in other objects' attributes."""
    if isinstance(tree, Tensor):
        yield tree
    elif type(tree) not in INERT and _depth < _DEEPEST:
        children = tree if type(tree) in _SEQUENCES else _values(tree, objects)
        for child in children:
            if isinstance(child, Tensor):
                yield child
            elif type(child) not in INERT:
                yield from tensors_in(child, objects=objects, _depth=_depth + 1)


def numbers_in(tree: Any, _depth: int = 0) -> Iterator[Tensor]:
    """Yield the tensors in `tree`, and its floats, NumPy arrays and lists of numbers converted to tensors."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, (float, np.floating)) or (isinstance(tree, np.ndarray) and tree.dtype.kind in "fi"):
        yield torch.tensor(np.array(tree))
    elif type(tree) not in INERT and _depth < _DEEPEST:
        children = tree if type(tree) in _SEQUENCES else list(_values(tree, False))
        if len(children) > _FEW and all(type(child) is float for child in children):
            yield torch.tensor(children, dtype=torch.float64)
        elif children and all(type(child) is int and abs(child) < 1 << 63 for child in children):
            yield torch.tensor(children)
        else:
            for child in children:
                yield from numbers_in(child, _depth + 1)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any, *, objects: bool = False) -> Any:
    """Return `tree` with each tensor replaced by `function(tensor)`, which is called once for each distinct one.

    A container is rebuilt only if a tensor in it changed, so that a callee's edits still reach its caller.
    """
    seen: list[Any] = []
    return _map(lambda tensor: once(function, tensor, seen), tree, objects, False, 0)


def copy_tree(tree: Any, replacements: Mapping[int, Tensor]) -> Any:
    """Return a copy of every container in `tree`, with each tensor replaced by the one listed under its `id`."""
    return _map(lambda tensor: replacements[id(tensor)], tree, True, True, 0)


def _map(function: Callable[[Tensor], Tensor], tree: Any, objects: bool, always_copy: bool, depth: int) -> Any:
    """Return `tree` with `function` applied to its tensors. A container is rebuilt if it changed, or `always_copy`."""
    if isinstance(tree, Tensor):
        return function(tree)
    children = None if type(tree) in INERT or depth >= _DEEPEST else _children(tree, objects)
    if children is None:
        return tree
    # An object that holds no tensor, such as a tokenizer or an enum member, is not ours to copy.
    if always_copy and not isinstance(tree, (list, tuple, Mapping)) and not list(tensors_in(tree, objects=True)):
        return tree
    mapped, is_new = {}, always_copy
    for key, child in children.items():
        mapped[key] = child if type(child) in INERT else _map(function, child, objects, always_copy, depth + 1)
        is_new = is_new or mapped[key] is not child
    return _rebuild(tree, mapped) if is_new else tree


def once(function: Callable[[Tensor], Tensor], tensor: Tensor, seen: list[Any]) -> Tensor:
    """Return `function(tensor)`, or what it returned before. `seen` collects the pairs of argument and result."""
    # A search by `is`, since torch.compile cannot trace id() of a tensor made inside the graph.
    for old, new in seen:
        if old is tensor:
            return new
    new = function(tensor)
    seen.append((tensor, new))
    return new


def same_items(now: list[Any], saved: list[Any]) -> bool:
    """Return whether two lists hold the very same objects."""
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _children(tree: Any, objects: bool) -> Mapping[Any, Any] | None:
    """Return the items or attributes of a container by key, or None for a leaf."""
    if isinstance(tree, (list, tuple)):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, (type, nn.Module)):
        return None
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    return getattr(tree, "__dict__", None) if objects and not callable(tree) else None


def _values(tree: Any, objects: bool) -> Iterable[Any]:
    children = _children(tree, objects)
    return () if children is None else children.values()  # A mapping of tensors may have no truth value.


def _rebuild(tree: Any, children: dict[Any, Any]) -> Any:
    """Return a new container of the type of `tree` that holds `children`."""
    if type(tree) is dict:
        return children
    if isinstance(tree, (list, tuple)):
        values = list(children.values())
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return type(tree)(children)  # type: ignore[call-arg]
    rebuilt = copy.copy(tree)
    if isinstance(tree, MutableMapping) and not isinstance(tree, dict):
        # Such a class keeps its items in a dict of its own, which a shallow copy may still share.
        for name, store in getattr(rebuilt, "__dict__", {}).items():
            if type(store) is dict:
                vars(rebuilt)[name] = dict(store)
    for key, child in children.items():
        if isinstance(tree, MutableMapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt
