"""Calling the user's function, and checking what goes in and comes out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.regions import caller
from lightning_amp_guard._rollback.graphs import reached
from lightning_amp_guard._tracing.sites import boundary
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.functions import captured
from lightning_amp_guard._utils.tree import tensors_in

_OUTSIDE = (
    "has an autograd graph from outside this call, so the step could not be redone. Compute it inside the function, or "
    "detach it if no gradient should flow through it."
)


@boundary
def call(function: Callable[..., Any], arguments: tuple[Any, ...], plan: Plan | None, guard: Guard) -> Any:
    """Run `function` under autocast. Its own code follows the plan's entry for `""`."""
    with torch.autocast(guard.device.type, guard.options.dtype):
        return (
            caller(plan, plan.strict, "", by_op=bool(plan.strict))(function, *arguments)
            if plan and "" in plan
            else function(*arguments)
        )


def loss_in(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        got = f"a mapping with the keys {list(output)}" if isinstance(output, Mapping) else type(output).__name__
        problem = f"returned no loss (got {'None' if output is None else got})"
    elif loss.numel() != 1:
        problem = f"returned a loss of shape {tuple(loss.shape)}; take its .mean()"
    elif not loss.requires_grad:
        problem = "returned a loss that has no gradient; look for .detach(), torch.no_grad() and frozen weights"
    else:
        return loss
    raise MisuseError(
        f"The function {problem}. guard.backward needs one number as a tensor, or a dict with it under 'loss'. For a "
        "step with no backward pass, use guard.run."
    )


def refuse_graphs(arguments: Any) -> None:
    for tensor in tensors_in(arguments, objects=True):
        if tensor.grad_fn is not None:
            raise MisuseError(f"An argument of shape {tuple(tensor.shape)} {_OUTSIDE}")


def captured_graphs(function: Callable[..., Any]) -> dict[Any, str]:
    """The autograd nodes of the tensors that `function` may read from its surroundings, with their names."""
    return {
        value.grad_fn: name
        for name, value in captured(function)
        if isinstance(value, Tensor) and value.grad_fn is not None
    }


def refuse_captured(loss: Tensor, nodes: Mapping[Any, str]) -> None:
    """Raise if `loss` really depends on one of `captured_graphs`."""
    if (node := reached(loss, nodes)) is not None:
        raise MisuseError(f"The function reads {nodes[node]!r}, which {_OUTSIDE}")
