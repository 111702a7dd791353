"""Getting into the building of a Trainer or a Fabric, and the start and end of its runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_amp_guard._frontends.private.names import ACCELERATOR_CONNECTOR, CALLBACK_CONNECTOR, LAUNCHER, find


def fabric_forward_module(module: nn.Module) -> nn.Module | None:
    """What a module from `fabric.setup` calls, such as a DDP wrapper, compiled or not."""
    inner = module._modules.get("_forward_module")
    return inner if inner is None else inner._modules.get("_orig_mod", inner)


def fabric_optimizer(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "__dict__", {}).get("_optimizer", optimizer)


def check_fabric_arguments(namespace: str, check: Callable[[Any, Any], None]) -> None:
    """Have every Fabric pass its `precision` and `plugins` through `check`."""
    connector = find(namespace, "connector:_Connector")
    if connector is not None:
        init = connector.__init__

        @functools.wraps(init)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            check(kwargs.get("precision"), kwargs.get("plugins"))
            init(self, *args, **kwargs)

        connector.__init__ = __init__


def wrap_connectors(
    namespace: str,
    choose_plugins: Callable[[Any, Any], tuple[Any, Any]],
    bind: Callable[[Any], None],
    add_callbacks: Callable[[Trainer], None],
) -> None:
    """Have every Trainer pass its `precision` and `plugins`, its strategy and itself through these functions.

    Lightning has no registry of precisions, and loads its callback entry points after it has refused the string.
    """
    accelerator, callbacks = find(namespace, ACCELERATOR_CONNECTOR), find(namespace, CALLBACK_CONNECTOR)
    if accelerator is not None:
        init = accelerator.__init__

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            if "precision" in kwargs:
                kwargs["precision"], kwargs["plugins"] = choose_plugins(kwargs["precision"], kwargs.get("plugins"))
            init(self, *args, **kwargs)

        accelerator.__init__ = __init__
    if hasattr(accelerator, "_lazy_init_strategy"):
        init_strategy = accelerator._lazy_init_strategy

        def _lazy_init_strategy(self: Any) -> None:
            bind(self)
            init_strategy(self)

        accelerator._lazy_init_strategy = _lazy_init_strategy
    if hasattr(callbacks, "_attach_model_callbacks"):
        attach = callbacks._attach_model_callbacks

        def _attach_model_callbacks(self: Any) -> None:
            attach(self)
            add_callbacks(self.trainer)

        callbacks._attach_model_callbacks = _attach_model_callbacks


def after_every_run(namespace: str, hook: Callable[[Trainer], None]) -> None:
    """Call `hook` however a run ends. Lightning leaves out its teardown if a logger or a hook raises on the way."""
    trainer = find(namespace, "trainer:Trainer")
    if hasattr(trainer, "_run"):
        run = trainer._run

        @functools.wraps(run)
        def _run(self: Trainer, *args: Any, **kwargs: Any) -> Any:
            try:
                return run(self, *args, **kwargs)
            finally:
                hook(self)

        trainer._run = _run


def wrap_launcher(namespace: str, pack: Callable[[Trainer], Any], unpack: Callable[[Trainer, Any], None]) -> None:
    """Have what `pack` returns in a spawned rank 0, unless None, go to `unpack` in the parent ahead of the weights."""
    launcher = find(namespace, LAUNCHER)
    if not hasattr(launcher, "_recover_results_in_main_process"):
        return
    collect, recover = launcher.get_extra_results, launcher._recover_results_in_main_process

    def get_extra_results(self: Any, trainer: Trainer) -> dict[str, Any]:
        packed = pack(trainer)
        return collect(self, trainer) | ({} if packed is None else {"amp_guard": packed})

    def _recover_results_in_main_process(self: Any, worker_output: Any, trainer: Trainer) -> None:
        if "amp_guard" in worker_output.extra:
            unpack(trainer, worker_output.extra["amp_guard"])
        recover(self, worker_output, trainer)

    launcher.get_extra_results = get_extra_results
    launcher._recover_results_in_main_process = _recover_results_in_main_process
