"""Searching for the cheapest set of modules to move to fp32, and turning it into the shortest plan that says so.

The search knows nothing of tensors: it is handed a probe.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from lightning_amp_guard._plan import STRICT, Plan
from lightning_amp_guard._plan.paths import ancestors_of, dtype_at, is_within, named_modules, parent_of

Modules = frozenset[str]

_MOST_FALSE_LEADS = 12
"""A lead does not count if it cures its culprit, whatever fails next."""
_PROBES_TO_TRIM = 4
_PROBES_TO_BISECT = 48
_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class ModuleTree:
    """A model as the search sees it."""

    paths: tuple[str, ...]
    """Every module, parents first."""
    flops: Mapping[str, int]
    """The FLOPs of each module's own code, for the modules that ran."""
    heavy: frozenset[str]
    """Modules that are worth keeping in 16 bits. The rest just follow their parents."""
    base: Plan
    forbidden: tuple[str, ...] = ()
    half_only: frozenset[str] = frozenset()
    """Modules whose own code refuses fp32."""
    blocks: Mapping[str, torch.dtype] = field(default_factory=dict)
    """Modules that the user runs in an autocast block of their own, with its dtype."""
    half: torch.dtype = torch.float16
    """The dtype of modules that no plan covers."""

    @classmethod
    def of(
        cls, model: nn.Module, flops: Mapping[str, int], base: Plan, forbidden: tuple[str, ...], half: torch.dtype
    ) -> ModuleTree:
        """Return the tree of `model`, where `flops` come from the reference and `base` is the plan that it has now."""
        modules = dict(named_modules(model))
        heavy: set[str] = set()
        for path, module in modules.items():
            # A layer that this step did not call may be called by the next.
            idle = path not in flops and not isinstance(modules.get(parent_of(path)), nn.MultiheadAttention)
            matrices = not isinstance(module, nn.Embedding) and any(p.ndim > 1 for p in module.parameters(False))
            if flops.get(path) or (idle and matrices):
                heavy.update([path, *ancestors_of(path)])
        return cls(tuple(modules), flops, frozenset(heavy), base, forbidden, half=half)

    def promotable(self, paths: Iterable[str]) -> frozenset[str]:
        """Return those of `paths` that are not in fp32 yet and may be."""
        return frozenset(
            path for path in paths if dtype_at(self.base, path) != torch.float32 and not self._is_forbidden(path)
        )

    def _is_forbidden(self, path: str) -> bool:
        return path in self.half_only or any(is_within(path, ancestor) for ancestor in self.forbidden)

    def below(self, path: str) -> frozenset[str]:
        """Return the modules at and below `path` that ran and may be promoted."""
        return self.promotable(other for other in self.flops if is_within(other, path))

    def cost(self, wide: Iterable[str]) -> float:
        """Return the share of all FLOPs that these modules' own code holds."""
        return sum(self.flops.get(path, 0) for path in wide) / max(sum(self.flops.values()), 1)

    def fp32_share(self, plan: Plan) -> float:
        """Return the share of all FLOPs that `plan` puts in fp32."""
        return self.cost(path for path in self.flops if dtype_at(plan, path) == torch.float32)

    def plan(self, wide: Collection[str], strict: Collection[str] = ()) -> Plan:
        """Return the base plan, with the own code of `wide` moved to fp32 and no heavy module moved along with them.

        Those that are also in `strict` have their own casts undone.
        """
        known = set(self.paths)
        entries = {path: dtype for path, dtype in self.base.items() if path not in known}
        for path in self.paths:
            before = dtype_at(self.base, path)
            wanted = torch.float32 if path in wide else before or self.half
            inherited = (dtype_at(entries, parent_of(path)) if path else None) or self.half
            if inherited == torch.float32 and path not in wide and before != torch.float32:
                wanted = self._in_users_block(path) or wanted  # An entry in fp16 would take it out of that block.
            matters = wanted == torch.float32 or path in self.heavy or self._is_forbidden(path)
            if (wanted != inherited and matters) or (path in self.base and path not in wide) or path in strict:
                entries[path] = wanted
        return Plan(entries | dict.fromkeys([*strict, *(self.base.strict & entries.keys())], STRICT))

    def _in_users_block(self, path: str) -> torch.dtype | None:
        """Return the dtype that a module's matmuls all have by the user's own choice."""
        if not self.blocks or self._is_forbidden(path):
            return None
        dtypes = {self.blocks.get(inner) for inner in self.flops if self.flops[inner] and is_within(inner, path)}
        return dtypes.pop() if len(dtypes) == 1 else None


@dataclass(frozen=True)
class Trial:
    """What came of one replay."""

    agrees: bool
    culprit: str | None = None
    """If it failed, the module where the fault arose."""
    leads: Sequence[Modules] = ()
    """Modules that might help, the likeliest group first."""
    raised: bool = False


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
    while len(trials) - len(needed - required) <= _MOST_FALSE_LEADS:
        # A lead that goes along in any case costs nothing, so it is tried first.
        leads = sorted(failure.leads, key=lambda lead: not (lead and lead <= wide))
        options = (wide | tree.promotable(lead) for lead in [*leads, frozenset()])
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
    # A module that seems idle may run as a copy, whose ops are put down to its caller.
    widest = (tree.below(""), tree.below("") | tree.promotable(tree.heavy))
    if (everything := next((option for option in widest if option and agrees(option)), None)) is None:
        return None
    wide = _shrink(tree, everything, everything - needed, agrees, _PROBES_TO_BISECT, 0.0)
    # The culprits go last, or each would cost a bisection to be found again.
    return _shrink(tree, wide, wide.intersection(needed) - required, agrees, _PROBES_TO_BISECT, 0.0)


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
