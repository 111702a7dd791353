"""Searching for the cheapest set of modules to move to fp32. Knows nothing of tensors: it is handed a probe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightning_amp_guard.engine.layout import Layout

Modules = frozenset[str]

_MOST_LEADS = 10
_MOST_PROBES = 48
_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class Trial:
    """What came of one replay."""

    agrees: bool
    leads: Sequence[Modules] = ()
    """If it failed, modules that might help, the likeliest group first."""


def search(
    layout: Layout, leads: Sequence[Modules], required: Modules, probe: Callable[[Modules], Trial]
) -> Modules | None:
    """Follow the leads of each failed replay, and where they run out, bisect down from all-fp32.

    `required` goes along in any case. Returns None if nothing that may be promoted helps.
    """
    trials: dict[Modules, Trial] = {}

    def agrees(wide: Modules) -> bool:
        if wide not in trials:
            trials[wide] = probe(wide) if len(trials) < _MOST_PROBES else Trial(agrees=False)
        return trials[wide].agrees

    wide: Modules = frozenset()
    for _ in range(_MOST_LEADS):
        lead = next((group for group in map(layout.promotable, leads) if not group <= wide), None)
        if lead is None and required <= wide:
            break
        wide |= required | (lead or frozenset())
        if agrees(wide):
            followed_one = len(trials) == 1
            return wide if followed_one else _shrink(layout, wide, wide - required, agrees, thorough=False)
        leads = trials[wide].leads
    everything = layout.below("")
    if not everything or not agrees(everything):
        return None
    return _shrink(layout, everything, everything - required, agrees, thorough=True)


def _shrink(
    layout: Layout, wide: Modules, optional: Modules, agrees: Callable[[Modules], bool], thorough: bool
) -> Modules:
    """Drop as much of `optional` as possible, the costliest first, in about 2k log n probes for k needed modules."""
    # Each entry is a group, and whether dropping all of it is already known to fail.
    pending = [(sorted(optional, key=lambda path: (-layout.flops.get(path, 0), path)), True)]
    while pending:
        group, needed = pending.pop()
        if not group or (not thorough and layout.cost(group) < _NEGLIGIBLE):
            continue
        if not needed and wide != frozenset(group) and agrees(wide.difference(group)):
            wide = wide.difference(group)
        elif len(group) > 1:
            middle = len(group) // 2
            pending += [(group[middle:], False), (group[:middle], False)]
    return wide
