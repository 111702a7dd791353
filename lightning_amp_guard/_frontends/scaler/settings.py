"""What a loop sets on a model around its calls, such as `training` or a forward hook. No torch call shows that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_amp_guard._frontends.scaler.tape import USE_AMP_GUARD, Entry
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._rollback.changes import Change
from lightning_amp_guard._rollback.kinds import ABSENT, DICT, changed_keys
from lightning_amp_guard._utils.tree import tensors_in

_TABLES = ("__dict__", "_parameters", "_buffers", "_forward_pre_hooks", "_forward_hooks")
_Table = dict[Any, Any]


class Settings(NamedTuple):
    """What one call of a module found in the tables of its parts."""

    whole: list[tuple[_Table, _Table, _Table]]
    """Each table that nothing else restores, with copies from before the call and after it."""
    assigned: list[tuple[_Table, Any, Any]]
    """For the other tables, each key that the loop has assigned since the last call, with its value."""

    def apply(self, undo: contextlib.ExitStack) -> None:
        """Set them again until `undo` closes. Raise if one is a tensor, which may stem from the run that failed."""
        assigned = list(self.assigned)
        for table, before, after in self.whole:
            for key in changed_keys(table, before):
                if after.get(key, ABSENT) is (value := before.get(key, ABSENT)):  # Otherwise the call writes it.
                    assigned.append((table, key, value))
        for table, key, value in assigned:
            change = Change(table, DICT, table.get(key, ABSENT), value, None, key)
            if change.old is value or _is_ours(change.old) or _is_ours(value):
                continue
            if list(tensors_in(value)):
                raise ReplayError(f"the loop has put another tensor in a module's {key!r} for a call. {USE_AMP_GUARD}")
            DICT.assign(table, key, value)
            undo.callback(change.undo)


class SettingsWatch:
    """Tells what the loop has set from what the modules have written, which a replay computes anew."""

    def __init__(self) -> None:
        self.found: list[dict[Entry, Settings]] = []
        """For each micro-batch of the window. A tape must not hold them, as they may hold a graph that holds it."""
        self.tables: dict[nn.Module, list[_Table]] = {}
        """Those of each module that has been called. Clear it to have new parts found."""
        self._left: dict[int, _Table] = {}
        """A copy of each table as the last call has left it, by `id`."""

    def begin(self, position: int, restored: Mapping[int, _Table]) -> None:
        """Begin a micro-batch. The window's snapshot puts the `restored` tables back as they are now."""
        self.found[position:] = [{}]
        self._left = dict(zip(restored, map(dict.copy, restored.values()), strict=True))

    @contextlib.contextmanager
    def noting(self, entry: Entry, module: nn.Module) -> Iterator[None]:
        """A context for the real call of `module` that `entry` stands for."""
        if module not in self.tables:
            self.tables[module] = _tables_of(module)
        tables, unseen, assigned = self.tables[module], [], []
        for table in tables:
            if (left := self._left.get(id(table))) is None:
                unseen.append((table, dict.copy(table)))
            elif (table or left) and not DICT.equal(table, left):
                assigned += [(table, key, table.get(key, ABSENT)) for key in changed_keys(table, left)]
        try:
            yield
        finally:
            self._left.update(zip(map(id, tables), map(dict.copy, tables), strict=True))
            whole = [(table, before, self._left[id(table)]) for table, before in unseen]
            self.found[-1][entry] = Settings(whole, assigned)


def _tables_of(module: nn.Module) -> list[_Table]:
    """Return the dicts that hold the settings of its parts. A replay changes those of DDP, so as to bypass it."""
    parts = [part for part in module.modules() if not isinstance(part, DistributedDataParallel)]
    return [table for part in parts for name in _TABLES if isinstance(table := getattr(part, name), dict)]


def _is_ours(value: object) -> bool:
    """Return whether the guard has put `value` there, such as a monitor's hook."""
    return type(value).__module__.startswith("lightning_amp_guard.")
