"""Finding the objects that some roots lead to, and coming back to their places later."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.nn import Parameter

from lightning_amp_guard._rollback.classify import kind_of
from lightning_amp_guard._rollback.kinds import DICT, FUNCTION, ITERATOR, MOST_OBJECTS, POSITION, SEQUENCE, TENSOR, Kind
from lightning_amp_guard._utils.tree import INERT

Pattern = tuple[Any, ...]
"""The keys that lead to a place. `ANY` among them stands for every key of a container."""
ANY = ...
_FEW_KEYS = 32
_TABLES = ("_buffers", "_parameters", "_modules", "__dict__")
"""The dicts whose entries the user's code reads as attributes of their owner."""
_UNSPOKEN = (*_TABLES, "__self__", "__func__", "__wrapped__", "func")


@dataclass(slots=True, eq=False)
class Node:
    """An object, and where it was found. A root has no parent, and its key is its label."""

    value: Any
    kind: Kind
    key: Any
    parent: Node | None = None
    depth: int = 0
    exact: bool = True
    """Whether the key will mean the same on later steps, as a name does and an index does not."""

    @property
    def pattern(self) -> Pattern:
        """The label of its root, and then the keys by which `follow` finds whatever is in its place."""
        return (*(self.parent.pattern if self.parent else ()), self.key if self.exact else ANY)

    @property
    def path(self) -> str:
        """Its place as the user would write it, such as `head.stats['mean']`."""
        return self.parent.path_to(self.key) if self.parent else str(self.key).rstrip()

    def path_to(self, key: Any) -> str:
        """Return the `path` of its entry `key`."""
        if key in _UNSPOKEN:
            return self.path
        if type(key) is str and (self.kind.named or self.parent is None or self.key in _TABLES):
            return f"{self.path}.{key}".lstrip(".")
        return f"{self.path}[{key!r:.40}]"


def discover(
    roots: Mapping[Any, Any],
    *,
    skip: Iterable[int] = (),
    enter: Callable[[Node], bool] | None = None,
    limit: float = MOST_OBJECTS,
    on_limit: Callable[[Node], None] = lambda _: None,
) -> list[Node]:
    """Return the roots and the objects that they lead to, the nearest first, if they have a `Kind`.

    Each is listed once, except that an iterator which needs recording is listed in every place that holds it.

    Args:
        roots: Objects by label.
        skip: The `id` of each object to leave out, unless it is a root.
        enter: Says whether to look inside an object. The default is to look inside all.
        limit: The most objects to look at.
        on_limit: Is told in which object the walk has met that limit, if it has.
    """
    seen = {*skip, *map(id, roots.values())}
    limit += len(seen)
    nodes = [Node(value, kind, label) for label, value in roots.items() if (kind := kind_of(value))]
    for node in nodes:  # The list grows meanwhile.
        value = node.value
        # Most objects of a model are its empty tables of hooks.
        is_bare = node.kind is TENSOR and type(value) is not Parameter and not vars(value)
        if is_bare or (type(value) is OrderedDict and not value) or (enter and not enter(node)):
            continue
        children = node.kind.children(value)
        if node.kind is TENSOR or (node.kind in (DICT, SEQUENCE, FUNCTION) and getattr(value, "__dict__", None)):
            children = itertools.chain([("__dict__", vars(value))], children)  # It has attributes too.
        named = node.kind is not DICT or node.parent is None or len(value) <= _FEW_KEYS
        for key, child in children:
            if type(child) in INERT or id(child) in seen:
                continue
            if len(seen) >= limit:
                on_limit(node)
                return nodes
            kind = kind_of(child)
            if kind is not ITERATOR and kind is not POSITION:
                seen.add(id(child))
            if kind is not None:
                exact = type(key) is str and (named or key == "__dict__")
                nodes.append(Node(child, kind, key, node, node.depth + 1, exact))
    return nodes


def follow(root: Any, keys: Pattern) -> list[Any]:
    """Return the objects that are now at the end of `keys`. There may be none, or with `ANY` several."""
    value = root
    for index, key in enumerate(keys):
        if type(value) is dict and key is not ANY:
            value = value.get(key)
        elif (kind := kind_of(value)) is None:
            return []
        elif key is ANY:
            return [found for _, child in kind.children(value) for found in follow(child, keys[index + 1 :])]
        elif key == "__dict__":
            value = getattr(value, key, None)
        else:
            value = kind.read(value).get(key) if kind.keyed else None
    return [] if type(value) in INERT else [value]
