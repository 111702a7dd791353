"""From a set of modules whose own code should run in fp32 to the shortest plan that says so."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._plan import STRICT, Plan
from lightning_amp_guard._plan.modules import named_modules
from lightning_amp_guard._plan.paths import dtype_at, is_within, parent_of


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
        cls, model: nn.Module, flops: Mapping[str, int], base: Plan, forbidden: Iterable[str] = (), **known: Any
    ) -> ModuleTree:
        """Return the tree of `model`, where `flops` come from the reference and `base` is the plan that it has now."""
        modules = dict(named_modules(model))
        heavy: set[str] = set()
        for path, module in modules.items():
            # A layer that this step did not call may be called by the next.
            idle = path not in flops and not isinstance(modules.get(parent_of(path)), nn.MultiheadAttention)
            matrices = not isinstance(module, nn.Embedding) and any(p.ndim > 1 for p in module.parameters(False))
            if flops.get(path) or (idle and matrices):
                heavy.update(_with_ancestors(path))
        return cls(tuple(modules), flops, frozenset(heavy), base, tuple(forbidden), **known)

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


def _with_ancestors(path: str) -> Iterable[str]:
    while path:
        yield path
        path = parent_of(path)
    yield ""
