"""The private parts of FSDP2. A unit is the state that `fully_shard` makes for a module. Nothing here sends."""

from __future__ import annotations

from typing import Any

from torch import nn

_BUFFERS = ("all_gather_outputs", "_unsharded_param", "_unsharded_inner_tensors")
"""What FSDP2 makes when it first gathers a weight, and fills again each time after."""


def unit_of(module: nn.Module) -> Any:
    """Return the unit that `fully_shard` has made of `module`, or None."""
    return module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None  # type: ignore[operator]


def policy_of(unit: Any) -> Any:
    """Return the `MixedPrecisionPolicy` that a unit follows."""
    return unit._mp_policy


def modules_of(unit: Any) -> list[nn.Module]:
    """Return the modules that a unit was made of, and those whose weights it shards."""
    return [*unit._modules, *(weight._module_info.module for group in _groups_of(unit) for weight in group.fsdp_params)]


def reshard(unit: Any) -> None:
    """Free the weights that a unit has gathered."""
    for group in _groups_of(unit):
        group._to_sharded()


def swap_policy(unit: Any, policy: Any, buffers: dict[Any, dict[str, Any]]) -> Any:
    """Reshard a unit, have it follow `policy`, and return the policy that it had.

    `buffers` holds by weight those that go with `policy`, and is left with those of the other. They hold no memory.
    """
    reshard(unit)
    before, unit._mp_policy = unit._mp_policy, policy
    for group in _groups_of(unit):
        group.mp_policy = policy
        for weight in group.fsdp_params:
            weight.mp_policy = policy
            weight.init_dtype_attrs(policy)
            group._reduce_dtype = weight.reduce_dtype
            spare = buffers.get(weight)
            buffers[weight] = {name: vars(weight).pop(name) for name in _BUFFERS if name in vars(weight)}
            # Training could not write to buffers that an evaluation step has made.
            if spare is None or any(buffer.is_inference() for buffer in spare["all_gather_outputs"]):
                spare = {"all_gather_outputs": [], "_unsharded_inner_tensors": []}
            vars(weight).update(spare)
    return before


def reset(module: Any) -> None:
    """Have a module's unit forget a forward or backward pass that has not come to its end."""
    unit = unit_of(module)
    if unit._is_root and hasattr(module, "reset_iter_state"):
        module.reset_iter_state()
    elif unit._is_root is not None and not hasattr(module, "reset_iter_state"):
        _reset_older(unit)
    for group in _groups_of(unit):
        for weight in group.fsdp_params:  # A backward pass that raised has left these behind.
            weight.unsharded_accumulated_grad = None
            if hasattr(weight, "_unsharded_param"):
                weight._unsharded_param.grad = None


def _reset_older(unit: Any) -> None:
    """Do what `reset_iter_state` does in the versions of torch that have it."""
    idle = type(unit._training_state).IDLE
    unit._training_state = idle
    unit._modules_to_run_forward.clear()
    unit._state_ctx.iter_forward_root = None
    unit._state_ctx.post_backward_final_callback_queued = False
    unit._comm_ctx.post_forward_order.clear()
    for group in _groups_of(unit):
        group._training_state = idle
        group.finalize_backward()
        group.reshard()


def _groups_of(unit: Any) -> list[Any]:
    """Return the parameter groups of a unit, of which older versions of torch have only one."""
    groups = unit._fsdp_param_groups if hasattr(unit, "_fsdp_param_groups") else [unit._fsdp_param_group]
    return list(filter(None, groups))
