"""Pickles that hold only public names and plain data, so that they outlive any change to the package's inside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from lightning_amp_guard import _migrations
from lightning_amp_guard._utils.checks import check_version

T = TypeVar("T")
PICKLE_VERSION = 3
_KEY = "amp_guard_state"


def public(value: T) -> T:
    """Mark a class that the package exports, so that pickle refers to it as `lightning_amp_guard.<name>`."""
    value.__module__ = "lightning_amp_guard"
    return value


def attach_public(owner: type, name: str, value: Any) -> None:
    """Give a function or a class that pickles refer to the lasting name `lightning_amp_guard.<owner>.<name>`."""
    public(value).__qualname__ = f"{owner.__name__}.{name}"
    setattr(owner, name, staticmethod(value))


class PickledAsState:
    """Pickles and copies an object as its constructor's arguments, its state, and what a subclass has added to it."""

    _migrate: ClassVar[Callable[[dict[str, Any]], _migrations.Upgraded]]
    """Takes the package's own attributes out of an earlier pickle, and leaves those of a subclass."""

    def _options_and_state(self) -> _migrations.Upgraded:
        """Return the constructor's arguments, and the state for `_rebuild` to load."""
        raise NotImplementedError

    def _rebuild(self, options: dict[str, Any], state: dict[str, Any]) -> None:
        """Run the package's own constructor, not that of a subclass, and load `state`."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        options, state = self._options_and_state()
        twin = object.__new__(type(self))
        twin._rebuild(options, state)
        return {_KEY: (PICKLE_VERSION, options, state), **twin._added(vars(self))}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        added = dict(saved)
        version, options, state = added.pop(_KEY, None) or (PICKLE_VERSION, *type(self)._migrate(added))
        check_version(version, PICKLE_VERSION, f"This pickled {type(self).__name__}")
        self._rebuild(options, state)
        vars(self).update(self._added(added))

    def _added(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the `attributes` that this object lacks, except for the methods that a run has set to None."""
        return {
            name: value
            for name, value in attributes.items()
            if name not in vars(self) and not (value is None and callable(getattr(self, name, None)))
        }
