"""`diagnose()`, which judges one step by replays alone.

`function.py` and `lightning.py` describe the user's code as a `Step`, which `search.py` runs through `Replay` as the
guard does. It needs no `Guard`, since no call is a real one.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from lightning_amp_guard._distributed.parallel import Parallel
from lightning_amp_guard._distributed.wrappers import is_sharded
from lightning_amp_guard._emulation import cuda_numerics
from lightning_amp_guard._frontends.diagnose.function import StepError, UserFunction, expression_for, refuse_update
from lightning_amp_guard._frontends.diagnose.lightning import connect, default_step, start_hooks, trainer_package
from lightning_amp_guard._frontends.diagnose.search import FaultSearch
from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._report.diagnosis import Diagnosis
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.patches import patched

_NOTHING: Any = object()
_OPTIONS = ("plan", "never_promote", "allow_bf16", "max_fp32_share", "init_scale", "emulate_cuda", "state")


def diagnose(
    model: nn.Module | Mapping[str, nn.Module],
    function: Any = None,
    batch: Any = _NOTHING,
    dtype: torch.dtype = torch.float16,
    **options: Any,
) -> Diagnosis:
    """Find out whether one step is sound under autocast, which layer is at fault if not, and how to fix it.

    The step runs several times and trains nothing: the model, its gradients, the batch and the generators are left as
    they were. Print the result to read it.

    Args:
        model: A module, or a dict of all the modules that the step uses.
        function: Computes the step from the batch, and steps no optimizer. If it returns a loss, alone, under `"loss"`
            or first in a tuple, the backward pass is checked too. A LightningModule needs none: `diagnose(module,
            batch)` takes its `training_step`, with its transfer hooks, `self.log` and `self.optimizers()`, but with no
            datamodule or callback. Hooks such as `setup` run only if the step raises without them.
        batch: The argument of `function`, which without it is called with none.
        dtype: `torch.float16` or `torch.bfloat16`.
        options: `plan`, `never_promote`, `allow_bf16`, `max_fp32_share`, `init_scale`, `emulate_cuda` and `state`, as
            for `GuardedPrecision`.

    Raises:
        RuntimeError: The step raises in fp32 too. It shows the step's traceback.
    """
    for name in options.keys() - _OPTIONS:
        raise TypeError(f"diagnose() got an unexpected keyword argument {name!r}. It takes {', '.join(_OPTIONS)}.")
    settings = Options(dtype=dtype, **options)
    backend = Backend("diagnose", model)
    root = backend.root
    if any(map(is_sharded, backend.modules)):
        raise MisuseError("diagnose takes a whole model, and this one is sharded. Call it before fully_shard.")
    if any(map(nn.parameter.is_lazy, (*root.parameters(), *root.buffers()))):
        raise MisuseError("This model has lazy modules with no weights yet. Run one batch through it first.")
    settings.check_device(backend.device)
    parallel = Parallel(backend.modules, backend.device)

    is_lightning = trainer_package(root) is not None
    if is_lightning and function is not None and not _is_function(function):
        if isinstance(batch, torch.dtype):
            raise TypeError(f"With no function, give the dtype by name: diagnose(module, batch, dtype={batch}).")
        if batch is _NOTHING:
            function, batch = None, function
    if isinstance(batch, DataLoader):
        raise TypeError("diagnose takes one batch, and got a DataLoader. Pass next(iter(loader)).")
    arguments = () if batch is _NOTHING else (batch,)
    emulated = backend.device.type == "cpu" and settings.emulate_cuda

    def search(given: UserFunction, hooks: list[str]) -> Diagnosis:
        with contextlib.ExitStack() as stack:
            if emulated:
                stack.enter_context(cuda_numerics())
            stack.enter_context(parallel.bypassed())
            stack.enter_context(register_optimizer_step_pre_hook(refuse_update))
            if is_lightning:
                connect(stack, given, hooks)
            # The function is one more root. A Trainer's data and callbacks are left out.
            roots = {**given.around.roots(), f"{given.name}()": function}
            stack.enter_context(patched(given.around, roots=roots.copy, replay_roots=dict))
            return FaultSearch(given, parallel.ranks).run(handle=expression_for(model), emulated=emulated)

    if is_lightning and function is None:
        function = default_step(root)
    given = UserFunction(function, arguments, backend, settings)
    try:
        return search(given, [])
    except StepError:
        # Hooks may load a whole data set, so they run only for a step that cannot do without them.
        hooks = start_hooks(given) if is_lightning else []
        if not hooks:
            raise
    return search(UserFunction(function, arguments, backend, settings), hooks)


def _is_function(value: Any) -> bool:
    """Return whether `value` is a step. Some batches can be called too, such as the graphs of PyTorch Geometric."""
    return inspect.isroutine(value) or isinstance(value, (functools.partial, nn.Module))
