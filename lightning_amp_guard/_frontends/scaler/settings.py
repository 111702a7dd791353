"""What a loop sets on a model around its calls, such as `training` or a forward hook. No torch call shows that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_amp_guard._frontends.scaler.entry import Entry
from lightning_amp_guard._frontends.scaler.tape import USE_AMP_GUARD
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._rollback.changes import Change
from lightning_amp_guard._rollback.contents import Contents
from lightning_amp_guard._rollback.kinds import ABSENT, DICT, changed_keys
from lightning_amp_guard._utils.torch_private import FORWARD_HOOKS
from lightning_amp_guard._utils.tree import tensors_in

_TABLES = ("__dict__", "_parameters", "_buffers", *FORWARD_HOOKS)
_Table = dict[Any, Any]
_Assignment = tuple[_Table, Any, Any]
"""A table, a key, and its value or `ABSENT`."""


class Settings(NamedTuple):
    """What one call of a module found in the tables of its parts."""

    assigned: list[_Assignment]
    """Where the modules keep state: each key that the loop has assigned since the last call, with its value."""
    others: Contents
    """The tables that no snapshot restores: those of hooks, and of torch's own layers."""
    written: set[tuple[int, Any]]
    """The entries of those that calls are known to write themselves, as weight norm does, by `id` and key."""

    def apply(self, undo: contextlib.ExitStack) -> None:
        """Set them again until `undo` closes. Raise if one is a tensor, which may stem from the run that failed."""
        assigned = list(self.assigned)
        for table, before in self.others.maybe_changed():
            for key in changed_keys(table, before):
                if (id(table), key) not in self.written:
                    assigned.append((table, key, before.get(key, ABSENT)))
        for table, key, value in assigned:
            if _assign(table, key, value, undo) and list(tensors_in(value)):
                raise ReplayError(f"the loop has put another tensor in a module's {key!r} for a call. {USE_AMP_GUARD}")


class SettingsWatch:
    """Tells what the loop has set from what the modules have written, which a replay computes anew."""

    def __init__(self) -> None:
        self.found: list[dict[Entry, Settings]] = []
        """For each micro-batch of the window. A tape must not hold them, as they may hold a graph that holds it."""
        self._in_window: dict[tuple[int, Any], _Assignment] = {}
        """The loop's latest assignment to each entry of the holders since the window began, by `id` and key."""
        self._earlier: list[list[_Assignment]] = []
        """For each micro-batch, those of them that still held when it began."""
        self._holders: Mapping[int, _Table] = {}
        self._tables: dict[nn.Module, tuple[list[_Table], list[_Table]]] = {}
        self._left: dict[int, _Table] = {}
        """A copy of each of the holders as the last call has left it, by `id`."""
        self._written: set[tuple[int, Any]] = set()
        self._learns = True

    def begin(self, position: int, holders: Mapping[int, _Table], *, learns: bool) -> None:
        """Begin a micro-batch. The window's snapshot puts the `holders` of state back as the first has found them.

        Only one that `learns` looks for what the calls themselves write to the other tables.
        """
        self._learns = learns
        if holders is not self._holders:  # The model has been scanned, and may have new parts.
            self._holders, self._tables = holders, {}
        if position:
            self._assigned(holders.values())
        else:
            self._in_window = {}
        in_window = self._in_window.values()
        earlier = [(table, key, value) for table, key, value in in_window if table.get(key, ABSENT) is value]
        self.found[position:], self._earlier[position:] = [{}], [earlier]
        self._left = _copies(holders.values())

    def apply_earlier(self, position: int, undo: contextlib.ExitStack) -> None:
        """Set again, until `undo` closes, what the loop had set between the window's start and this micro-batch."""
        for assignment in self._earlier[position]:
            _assign(*assignment, undo)

    def earlier_tensors(self, position: int) -> list[Tensor]:
        """Return the tensors among those values, which may stem from an earlier micro-batch."""
        return list(tensors_in([value for _, _, value in self._earlier[position]]))

    def clear(self) -> None:
        self.found, self._earlier, self._in_window = [], [], {}

    @contextlib.contextmanager
    def noting(self, entry: Entry, module: nn.Module) -> Iterator[None]:
        """A context for the real call of `module` that `entry` stands for."""
        holders, others = self._tables_of(module)
        assigned, before = self._assigned(holders), Contents(others)
        try:
            yield
        finally:
            self._left |= _copies(holders)
            self.found[-1][entry] = Settings(assigned, before, self._written)
            if self._learns:
                for table, old in before.maybe_changed():
                    self._written.update((id(table), key) for key in changed_keys(table, old))

    def _assigned(self, holders: Iterable[_Table]) -> list[_Assignment]:
        """Note and return what has been assigned in these since the last call of a module."""
        assigned = []
        for table in filter(None, holders):
            if not DICT.equal(table, left := self._left.get(id(table), {})):
                assigned += [(table, key, table.get(key, ABSENT)) for key in changed_keys(table, left)]
        self._in_window.update(((id(table), key), (table, key, value)) for table, key, value in assigned)
        return assigned

    def _tables_of(self, module: nn.Module) -> tuple[list[_Table], list[_Table]]:
        """Return the holders among the tables of its parts, and the others. A replay changes DDP's, to bypass it."""
        if module not in self._tables:
            holders, others = self._tables[module] = [], []
            parts = [part for part in module.modules() if not isinstance(part, DistributedDataParallel)]
            for table in (getattr(part, name) for part in parts for name in _TABLES):
                if isinstance(table, dict):  # Those of a ScriptModule are not.
                    (holders if id(table) in self._holders else others).append(table)
        return self._tables[module]


def _assign(table: _Table, key: Any, value: Any, undo: contextlib.ExitStack) -> bool:
    """Give an entry this value until `undo` closes, unless it has that or is the guard's. Return whether it changed."""
    change = Change(table, DICT, table.get(key, ABSENT), value, None, key)
    if change.old is value or _is_ours(change.old) or _is_ours(value):
        return False
    DICT.assign(table, key, value)
    undo.callback(change.undo)
    return True


def _copies(tables: Iterable[_Table]) -> dict[int, _Table]:
    """Return a copy of each table that is not empty, by `id`. Every step does this, so it makes no Python call."""
    filled = list(filter(None, tables))
    return dict(zip(map(id, filled), map(dict.copy, filled), strict=True))


def _is_ours(value: object) -> bool:
    """Return whether the guard has put `value` there, such as a monitor's hook."""
    return type(value).__module__.startswith("lightning_amp_guard.")
