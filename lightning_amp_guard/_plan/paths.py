"""Module paths, such as `encoder.layers.0`. The root module's is `""`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping

import torch


def entry_for(plan: Mapping[str, object], path: str) -> str | None:
    """Return the innermost entry that covers `path`, if any does."""
    while path and path not in plan:
        path = parent_of(path)
    return path if path in plan else None


def dtype_at(plan: Mapping[str, torch.dtype], path: str) -> torch.dtype | None:
    """Return the dtype that `plan` gives the module at `path`, or None if no entry covers it."""
    entry = entry_for(plan, path)
    return None if entry is None else plan[entry]


def in_order(path: str) -> list[str]:
    """Return a sort key that puts `layers.2` before `layers.10`."""
    return [part.zfill(12) if part.isdigit() else part for part in path.split(".")]


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def is_within(path: str, ancestor: str) -> bool:
    """Return whether `path` is `ancestor` or lies below it."""
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def near_names(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests what a misspelt `name` may have meant."""
    known = [path for path in known if path]
    same_ending = [path for path in known if path.endswith("." + name)]
    if near := same_ending[:3] or difflib.get_close_matches(name, known, cutoff=0.5):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Paths are those of model.named_modules(), such as {', '.join(map(repr, known[:3] or ['']))}."
