"""Searching for the cheapest set of modules to move to fp32. Knows nothing of tensors: it is handed a probe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightning_amp_guard._diagnosis.module_tree import ModuleTree

Modules = frozenset[str]

_MOST_LEADS = 12
_PROBES_TO_TRIM = 4
_PROBES_TO_BISECT = 48
_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class Trial:
    """What came of one replay."""

    agrees: bool
    culprit: str | None = None
    """If it failed, the module where the fault arose."""
    leads: Sequence[Modules] = ()
    """Modules that might help, the likeliest group first."""


def search(tree: ModuleTree, failure: Trial, required: Modules, probe: Callable[[Modules], Trial]) -> Modules | None:
    """Follow the leads of each failed replay, and where they run out, bisect down from all-fp32.

    `required` goes along in any case. Returns None if nothing that may be promoted helps.
    """
    trials: dict[Modules, Trial] = {frozenset(): failure}

    def agrees(wide: Modules) -> bool:
        if wide not in trials:
            trials[wide] = probe(wide)
        return trials[wide].agrees

    wide, needed = required, set(required)
    for _ in range(_MOST_LEADS):
        options = (wide | tree.promotable(lead) for lead in [*failure.leads, frozenset()])
        attempt = next((option for option in options if option not in trials), None)
        if attempt is None:
            break
        solved = agrees(attempt)
        moved_on = solved or trials[attempt].culprit != failure.culprit
        if moved_on and failure.culprit in attempt - wide:
            needed.add(failure.culprit)
        if solved:
            if len(trials) == 2:
                return attempt
            return _shrink(tree, attempt, attempt - needed, agrees, _PROBES_TO_TRIM, _NEGLIGIBLE)
        if moved_on or failure.culprit in attempt:
            wide, failure = attempt, trials[attempt]
    everything = tree.below("")
    if not everything or not agrees(everything):
        return None
    return _shrink(tree, everything, everything - required, agrees, _PROBES_TO_BISECT, 0.0)


def trim(tree: ModuleTree, wide: Modules, required: Modules, probe: Callable[[Modules], Trial]) -> Modules:
    """Return those of `wide` that cannot be done without, however little they cost, and the `required`."""
    return _shrink(
        tree, wide, wide - required, lambda fewer: bool(fewer) and probe(fewer).agrees, _PROBES_TO_BISECT, 0.0
    )


def _shrink(
    tree: ModuleTree, wide: Modules, optional: Modules, agrees: Callable[[Modules], bool], probes: int, least: float
) -> Modules:
    """Drop as much of `optional` as `probes` allow, the costliest first. k needed modules take about 2k log n.

    A group that costs less than `least` is not worth a probe.
    """
    pending = [sorted(optional, key=lambda path: (-tree.flops.get(path, 0), path))]
    while pending and probes:
        group = pending.pop()
        if not group or tree.cost(group) < least:
            continue
        probes -= 1
        if agrees(wide.difference(group)):
            wide = wide.difference(group)
        elif len(group) > 1:
            middle = len(group) // 2
            pending += [group[middle:], group[:middle]]
    return wide
