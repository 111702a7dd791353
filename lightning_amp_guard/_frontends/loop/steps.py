"""The training step of a hand-written loop, and the checks of what the user's function takes and returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._frontends.loop.parts import LoopParts
from lightning_amp_guard._guard.step import Call
from lightning_amp_guard._ops.sites import boundary
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.regions import caller
from lightning_amp_guard._rollback.graphs import reached
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.functions import captured
from lightning_amp_guard._utils.tensors import weights_of
from lightning_amp_guard._utils.tree import map_tensors, tensors_in

_UNEVEN = (
    "under DDP's join() a rank that has run out of batches takes no part in a diagnosis, so the loop runs as under "
    "GradScaler and nothing is repaired. To have it guarded, give all ranks as many batches."
)
_OUTSIDE = (
    "has an autograd graph from outside this call, so the step could not be redone. Compute it inside the function, or "
    "detach it if no gradient should flow through it."
)


def as_root(plan: Plan | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, with its own code following the plan's entry for `""` if there is one."""
    if plan and "" in plan:
        return functools.partial(caller(plan, plan.strict, "", by_op=bool(plan.strict)), function)
    return function


@boundary
def call_under_plan(plan: Plan | None, autocast: torch.autocast, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return what `function` gives under `autocast`. Its own code follows the plan's entry for `""`."""
    with autocast:
        return as_root(plan, function)(*args, **kwargs)


class Backward:
    """The calls of `AmpGuard.backward` for one optimizer, or for several that step together.

    `reducing` are the DDP wrappers that hold its weights, and `backward` makes a backward pass.
    """

    def __init__(
        self, parts: LoopParts, key: str, reducing: Sequence[Any], backward: Callable[[Tensor], None], *, enabled: bool
    ) -> None:
        self._parts, self._guard, self._backward, self._enabled = parts, parts.guard, backward, enabled
        self._training = parts.add_step(
            self._call,
            reducing,
            optimizers=lambda: self._optimizers,
            optimizer_key=key,
            takes_gradient=backward is Tensor.backward,
        )
        self._optimizers: Sequence[Optimizer] = ()
        self._function: Any = None
        self._autocasts: dict[bool, torch.autocast] = {}
        self._count, self._device_type = 1, parts.run.device.type

    def run(
        self, function: Any, batches: Sequence[Any], optimizers: Sequence[Optimizer], weights: Sequence[Tensor]
    ) -> tuple[bool, list[Any]]:
        """Leave true gradients on the optimizers' weights, or none. The model's other `weights` keep theirs.

        Returns whether there are gradients, and the detached output of each call. Under DDP this is a collective.
        """
        self._function, self._optimizers, self._count = function, optimizers, len(batches) or 1
        training, own, ok = self._training, weights_of(*optimizers), False
        kept: list[tuple[Tensor, Tensor | None]] = []
        if len(own) < len(weights):
            ids = set(map(id, own))
            kept = [(weight, weight.grad) for weight in weights if id(weight) not in ids and weight.requires_grad]
        try:
            for weight in own:
                weight.grad = None
            for weight, _ in kept:
                weight.grad = None
            for optimizer in optimizers:
                if getattr(type(optimizer), "zero_grad", Optimizer.zero_grad) is not Optimizer.zero_grad:
                    optimizer.zero_grad()  # It may clear more than `.grad`, such as the gradients of each sample.
            calls: list[tuple[Any, ...]] = list(zip(batches)) or [()]
            if not self._enabled or self._parts.parallel.may_be_uneven():
                ok, outputs = self._as_stock(calls)
                return ok, outputs
            self._parts.before_window(training, *self._parts.parallel.wrappers)
            outputs = self._guard.train(training.step, *calls, first=True)
            ok = self._guard.commit(*optimizers)
            self._parts.monitors.after_batch()
            return ok, outputs
        except MisuseError:
            if training.window is not None:
                list(training.window.rewind())
            raise
        finally:
            if not ok:
                kept += [(weight, None) for weight in own]
            for weight, gradient in kept:
                weight.grad = gradient
            if training.outputs:
                training.close()
            self._function, self._optimizers = None, ()

    def _call(self, call: Call) -> Any:
        """Run the function on one micro-batch and make its backward pass. Return its output, detached."""
        training = self._training
        outside: dict[Any, str] = {}
        if training.graphs.nodes or training.auditor.audit is not None:
            outside = _graphs_from_outside(self._function, call.arguments)
        output = call_under_plan(self._guard.plan, self._autocast(), self._function, *call.arguments)
        loss = loss_in(output)
        if outside and (node := reached(loss, outside)) is not None:
            raise MisuseError(f"The function reads {outside[node]!r}, which {_OUTSIDE}")
        return self._accumulate(output, loss, self._guard.backward)

    def _autocast(self) -> torch.autocast:
        """Return the context for the function. It is kept, since building one takes as long as a small op."""
        if (cached := torch.is_autocast_cache_enabled()) not in self._autocasts:
            self._autocasts[cached] = self._guard.run.autocast()
        return self._autocasts[cached]

    def _accumulate(self, output: Any, loss: Tensor, backward: Callable[..., Any]) -> Any:
        """Add one micro-batch's share to the gradients by `backward(loss, run)`. Return its output, detached."""
        if self._count == 1:
            backward(loss, self._run_backward)
            return loss.detach() if output is loss else map_tensors(Tensor.detach, output, objects=True)
        # A CUDA graph gives its outputs and its gradients in memory that the next micro-batch writes over.
        empty = [weight for weight in weights_of(*self._optimizers) if weight.grad is None]
        backward(loss / self._count, self._run_backward)
        with self._training.auditor.pause():
            for weight in empty:
                weight.grad = None if weight.grad is None else weight.grad.clone()
            return map_tensors(lambda tensor: tensor.detach().clone(), output, objects=True)

    def _as_stock(self, calls: Sequence[tuple[Any, ...]]) -> tuple[bool, list[Any]]:
        """Run the calls under the plan with no check but `GradScaler`'s, or if the guard is not enabled, in fp32."""
        run, training, outputs = self._guard.run, self._training, []
        function, scale = self._function, lambda loss: loss
        if self._enabled:
            run.warnings.warn("join", _UNEVEN)
            run.attachment.attach(run.guard_state.training_plan)
            function = functools.partial(call_under_plan, run.attachment.plan, self._autocast(), function)
            scale = training.scaler.scale
        for position, arguments in enumerate(calls):
            with training.step.around(Call(arguments, position, position == len(calls) - 1)):
                output = function(*arguments)
                outputs.append(self._accumulate(output, loss_in(output), lambda loss, run: run(scale(loss))))
        if not self._enabled:
            return True, outputs
        overflowed = training.scaler.overflowed(*self._optimizers)
        training.updates.move_scale(overflowed=overflowed)
        return not overflowed, outputs

    def _run_backward(self, loss: Tensor, **options: Any) -> None:
        """Make the backward pass with autocast off."""
        if not torch.is_autocast_enabled(self._device_type):
            return self._backward(loss, **options)
        # Autocast around the whole loop would reach into the backward pass, and undo promotions there.
        with torch.autocast(self._device_type, enabled=False):
            return self._backward(loss, **options)


def _graphs_from_outside(function: Any, arguments: tuple[Any, ...]) -> dict[Any, str]:
    """Return the autograd nodes of the tensors that `function` names, by name. Raise if an argument has one."""
    for tensor in tensors_in(arguments, objects=True):
        if tensor.grad_fn is not None:
            raise MisuseError(f"An argument of shape {tuple(tensor.shape)} {_OUTSIDE}")
    return {value.grad_fn: name for name, value in captured(function) if isinstance(value, Tensor) and value.grad_fn}


def loss_in(output: Any) -> Tensor:
    """Return the loss in what the user's function gave, or raise an error that says what it has to give."""
    loss = output if isinstance(output, Tensor) or not isinstance(output, Mapping) else output.get("loss")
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
