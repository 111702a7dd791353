"""Replacing attributes of objects that we do not own, for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: object, **replacements: Any) -> Iterator[None]:
    """Shadow attributes on one instance. Afterwards its `__dict__` is as before, so it still pickles."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in replacements if name in attributes}
    attributes.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            attributes.pop(name, None)
        attributes.update(before)
