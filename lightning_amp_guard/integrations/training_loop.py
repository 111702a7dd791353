"""What the detector and the plugin both need to know of Lightning's training loop."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

LONGEST_WINDOW = 128
"""The most batches that are kept while no optimizer steps."""


def is_due(occurrence: int) -> bool:
    """True for the 1st, 2nd, 4th, 8th and so on."""
    return not occurrence & (occurrence - 1)


def around_backward(device: torch.device, *, promoted: bool) -> contextlib.AbstractContextManager[Any]:
    """Under manual optimization Lightning runs backward inside autocast, which would undo a promotion.

    Until there is one, that is left as it is, so that a healthy run equals 16-mixed.
    """
    return torch.autocast(device.type, enabled=False) if promoted else contextlib.nullcontext()


def takes(step: Callable[..., Any], name: str, *, positional: int | None = None) -> bool:
    """Whether Lightning passes this argument to a step: by its name, or as it has room for `positional` arguments."""
    parameters = inspect.signature(step).parameters
    variadic = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters.values())
    return name in parameters or (positional is not None and (variadic or len(parameters) >= positional))


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def loop_state(trainer: Trainer) -> list[dict[Any, Any]]:
    """What a step may change outside the model: the step count and the learning rates."""
    strategy, progress = trainer.strategy, trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    holders = [vars(progress.total), vars(progress.current)]
    for optimizer in strategy.optimizers:
        holders += optimizer.param_groups
    for config in strategy.lr_scheduler_configs:
        holders += map(vars, [config.scheduler, *getattr(config.scheduler, "_schedulers", ())])
    return holders
