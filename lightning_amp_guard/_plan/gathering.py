"""Making FSDP2 gather the weights of promoted modules in the dtype that they compute in."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._plan.paths import dtype_at
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.torch_private import fsdp


def casts_down(module: nn.Module) -> bool:
    """Return whether `module` is a unit that gathers, reduces or returns in 16 bits."""
    if (unit := fsdp.unit_of(module)) is None:
        return False
    policy = fsdp.policy_of(unit)
    return not {policy.param_dtype, policy.reduce_dtype, policy.output_dtype}.isdisjoint(HALF)


class Gathering:
    """The units whose policy would undo a plan. Every rank must `switch` them between the same steps.

    A unit reduces all its gradients in one dtype, so it is widened as a whole. Autocast keeps its other modules in 16
    bits.
    """

    def __init__(
        self, modules: Mapping[str, nn.Module], plan: Mapping[str, torch.dtype], strict: Collection[str] = ()
    ) -> None:
        self._units: list[_Unit] = []
        self._wide = False
        # A module with several paths gets the one that the plan names, or else its first.
        paths = {id(module): path for path, module in reversed(list(modules.items()))}
        paths |= {id(modules[path]): path for path in plan}
        for unit in dict.fromkeys(fsdp.unit_of(module) for module in modules.values() if casts_down(module)):
            fsdp.reshard(unit)  # Gathered weights must not be mistaken for ones that are stored in 16 bits.
            wanted = {dtype_at(plan, paths[id(module)]) for module in fsdp.modules_of(unit) if id(module) in paths}
            gathered = fsdp.policy_of(unit).param_dtype
            # A strict module undoes every cast that runs inside it, also those of a unit that is only prefetched there.
            if strict or not wanted <= {None, torch.float16, gathered}:
                in_bf16 = wanted == {torch.bfloat16} and gathered in HALF and not strict
                self._units.append(_Unit(unit, torch.bfloat16 if in_bf16 else None))

    def switch(self, *, wide: bool) -> None:
        """Give the units the policies that the plan needs, or without `wide`, their own back."""
        if wide != self._wide:
            for unit in self._units:
                unit.swap()
        self._wide = wide


class _Unit:
    """Holds the policy that a unit does not follow now, and the buffers that go with it."""

    def __init__(self, unit: Any, dtype: torch.dtype | None) -> None:
        self._unit, policy = unit, fsdp.policy_of(unit)
        self._policy = dataclasses.replace(
            policy,
            param_dtype=dtype,
            reduce_dtype=dtype if policy.reduce_dtype in HALF else policy.reduce_dtype,
            output_dtype=dtype if policy.output_dtype in HALF else policy.output_dtype,
        )
        self._buffers: dict[Any, dict[str, Any]] = {}

    def swap(self) -> None:
        """Reshard the unit, and exchange its policy and buffers for the ones that are held here."""
        self._policy = fsdp.swap_policy(self._unit, self._policy, self._buffers)
