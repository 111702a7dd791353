"""Making FSDP2 gather the weights of promoted modules in the dtype that they compute in.

FSDP2 has no public way to change a `MixedPrecisionPolicy`, so this file holds the private parts that doing so takes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._plan.paths import dtype_at
from lightning_amp_guard._utils.formats import HALF

_BUFFERS = ("all_gather_outputs", "_unsharded_param", "_unsharded_inner_tensors")
"""What FSDP2 makes when it first gathers a weight, and fills again each time after."""


def fsdp_state(module: nn.Module) -> Any:
    """Return the state of the unit that `fully_shard` has made of `module`, or None."""
    return module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None  # type: ignore[operator]


def groups_of(state: Any) -> list[Any]:
    """Return the parameter groups of a unit, of which older versions of torch have only one."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


def casts_down(module: nn.Module) -> bool:
    """Return whether `module` is a unit that gathers, reduces or returns in 16 bits."""
    policy = getattr(fsdp_state(module), "_mp_policy", None)
    return policy is not None and not {policy.param_dtype, policy.reduce_dtype, policy.output_dtype}.isdisjoint(HALF)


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
        for state in dict.fromkeys(fsdp_state(module) for module in modules.values() if casts_down(module)):
            _reshard(state)  # Gathered weights must not be mistaken for ones that are stored in 16 bits.
            owners = [weight._module_info.module for group in groups_of(state) for weight in group.fsdp_params]
            wanted = {dtype_at(plan, paths[id(m)]) for m in (*state._modules, *owners) if id(m) in paths}
            # A strict module undoes every cast that runs inside it, also those of a unit that is only prefetched there.
            if strict or not wanted <= {None, torch.float16, state._mp_policy.param_dtype}:
                in_bf16 = wanted == {torch.bfloat16} and state._mp_policy.param_dtype in HALF and not strict
                self._units.append(_Unit(state, torch.bfloat16 if in_bf16 else None))

    def switch(self, *, wide: bool) -> None:
        """Give the units the policies that the plan needs, or without `wide`, their own back."""
        if wide != self._wide:
            for unit in self._units:
                unit.swap()
        self._wide = wide


class _Unit:
    """Holds the policy that a unit does not follow now, and the buffers that go with it. Those hold no memory."""

    def __init__(self, state: Any, dtype: torch.dtype | None) -> None:
        self._state = state
        policy = state._mp_policy
        self._policy = dataclasses.replace(
            policy,
            param_dtype=dtype,
            reduce_dtype=dtype if policy.reduce_dtype in HALF else policy.reduce_dtype,
            output_dtype=dtype if policy.output_dtype in HALF else policy.output_dtype,
        )
        self._buffers: dict[Any, dict[str, Any]] = {}

    def swap(self) -> None:
        """Reshard the unit, and exchange its policy and buffers for the ones that are held here."""
        state, policy = self._state, self._policy
        _reshard(state)
        self._policy, state._mp_policy = state._mp_policy, policy
        for group in groups_of(state):
            group.mp_policy = policy
            for weight in group.fsdp_params:
                weight.mp_policy = policy
                weight.init_dtype_attrs(policy)
                group._reduce_dtype = weight.reduce_dtype
                spare = self._buffers.get(weight)
                self._buffers[weight] = {name: vars(weight).pop(name) for name in _BUFFERS if name in vars(weight)}
                # Training could not write to buffers that an evaluation step has made.
                if spare is None or any(buffer.is_inference() for buffer in spare["all_gather_outputs"]):
                    spare = {"all_gather_outputs": [], "_unsharded_inner_tensors": []}
                vars(weight).update(spare)


def _reshard(state: Any) -> None:
    for group in groups_of(state):
        group._to_sharded()
