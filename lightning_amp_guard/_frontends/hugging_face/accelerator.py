"""What takes the place of an Accelerator's autocast and GradScaler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_amp_guard._frontends.loop.parts import LoopParts
from lightning_amp_guard._frontends.loop.steps import call_under_plan
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._plan import CHECKPOINT_KEY, part_of
from lightning_amp_guard._run.guard_state import SHARED
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.torch_private import takes_found_inf

_REFUSED = {
    "DEEPSPEED": "DeepSpeed, which scales the loss and casts the weights itself",
    "MEGATRON_LM": "Megatron-LM, which scales the loss and casts the weights itself",
    "FSDP": "FSDP1, which flattens the weights of many modules into one dtype",
    "XLA": "XLA, which runs no op until the step is over",
}


def check_backend(caller: str, accelerator: Any) -> None:
    """Raise if `accelerator` trains in a way that the guard cannot follow."""
    if (reason := _REFUSED.get(accelerator.distributed_type.value)) and not accelerator.is_fsdp2:
        raise MisuseError(f"{caller} cannot be used with {reason}. Use DDP.")


def check_for_loop(accelerator: Any) -> None:
    """Raise if `accelerator` does what `AmpGuard` has to do itself."""
    if not hasattr(accelerator, "distributed_type"):
        raise TypeError(f"accelerator must be the Accelerator that prepared the model, got {accelerator!r:.80}.")
    check_backend("AmpGuard", accelerator)
    if accelerator.mixed_precision != "no" or accelerator.gradient_accumulation_steps != 1:
        raise MisuseError(
            "AmpGuard does the autocast, the loss scaling and the accumulation itself. Build the Accelerator with "
            "mixed_precision='no' and no gradient_accumulation_steps, and pass all micro-batches to guard.backward."
        )


def bare_optimizer(optimizer: Any) -> Any:
    """Return `optimizer` without Accelerate's wrappers."""
    from accelerate.optimizer import AcceleratedOptimizer

    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def forward_under_plan(guard: Guard, path: str, module: nn.Module) -> Callable[..., Any]:
    """Return a `forward` for the module at `path` that is under autocast and gives fp32, as Accelerate's does.

    Accelerate's own would switch autocast back on inside the module's region, and so undo its promotion.
    """
    from accelerate.utils import convert_to_fp32

    method, device, dtype = module.forward, guard.run.device, guard.run.options.dtype
    function = getattr(method, "__func__", method)

    @functools.wraps(function)
    def forward(*args: Any, **kwargs: Any) -> Any:
        plan = guard.plan
        own = part_of(plan, path) if plan and path else plan
        return convert_to_fp32(call_under_plan(own, torch.autocast(device.type, dtype), function, *args, **kwargs))

    return forward if function is method else MethodType(forward, module)  # A deep copy binds a method anew.


class CommittedScaler:
    """The `accelerator.scaler` of a guarded trainer. When that is called, the guard has unscaled and decided.

    The trainer keeps its state in checkpoints. It is a `GradScaler`'s, with the guard's under one more key.
    """

    def __init__(self, parts: LoopParts) -> None:
        self.applies = True
        """What `Guard.commit` last answered."""
        self._parts = parts

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss  # Only a backward pass outside the guarded step comes here.

    def unscale_(self, optimizer: Optimizer) -> None:
        pass

    def step(self, optimizer: Optimizer, *args: Any) -> Any:
        """Step if the guard has said so. The trainer steps its scheduler whenever the optimizer has been called."""
        run = self._parts.run
        if self.applies:
            return self._parts.guard.step(optimizer, *args)
        if takes_found_inf(optimizer) and not run.options.hold_scheduler_on_skip:
            # GradScaler calls a fused optimizer all the same, and tells it to change nothing.
            with patched(optimizer, grad_scale=None, found_inf=torch.ones((), device=run.device)):
                return optimizer.step(*args)
        return None

    def update(self) -> None:
        pass

    def get_scale(self) -> float:
        return self._parts.run.guard_state.progress[SHARED].scale.value

    def state_dict(self) -> dict[str, Any]:
        own = self._parts.state_dict()
        return {**own["scaler"], CHECKPOINT_KEY: own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up a guarded run, or the loss scale of a stock one."""
        self._parts.load_state_dict(state.get(CHECKPOINT_KEY, self._parts.state_dict() | {"scaler": state}))
