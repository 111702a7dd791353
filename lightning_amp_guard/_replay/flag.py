"""`is_replaying()`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

_threads: set[int] = set()


def is_replaying() -> bool:
    """Return whether the guard is running your code for a diagnosis, whose results it will throw away.

    Test it around side effects that the guard cannot undo, such as a call to a server.
    """
    return bool(_threads) and threading.get_ident() in _threads


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """Make `is_replaying()` true in the calling thread. It may nest."""
    added = {threading.get_ident()} - _threads
    _threads.update(added)
    try:
        yield
    finally:
        _threads.difference_update(added)
