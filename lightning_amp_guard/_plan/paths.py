"""Module paths, such as `encoder.layers.0`. The root module's is `""`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping

import torch


def entry_for(plan: Mapping[str, object], path: str) -> str | None:
    """The innermost entry that covers `path`, if any does."""
    while path and path not in plan:
        path = parent_of(path)
    return path if path in plan else None


def dtype_at(plan: Mapping[str, torch.dtype], path: str) -> torch.dtype | None:
    entry = entry_for(plan, path)
    return None if entry is None else plan[entry]


def in_order(path: str) -> list[str]:
    """A sort key that puts `layers.2` before `layers.10`."""
    return [part.zfill(12) if part.isdigit() else part for part in path.split(".")]


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def near_names(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests what a misspelt `name` may have meant."""
    known = [path for path in known if path]
    near = [path for path in known if path.endswith("." + name)][:3] or difflib.get_close_matches(
        name, known, cutoff=0.5
    )
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Paths are those of model.named_modules(), such as {', '.join(map(repr, known[:3] or ['']))}."
