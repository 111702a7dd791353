"""Every use of Lightning's private API."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard.base import frameworks
from lightning_amp_guard.base.patches import patched
from lightning_amp_guard.base.tensors import all_finite
from lightning_amp_guard.distributed.progress import Progress
from lightning_amp_guard.rollback.snapshot import Snapshot

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
FABRIC_NAMESPACES = ("lightning.fabric", "lightning_fabric")
STEP_NAMES = ("training_step", "validation_step", "test_step", "predict_step")
_OWN_PRECISION = ("FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy", "SingleDeviceXLAStrategy")

_ACCELERATOR_CONNECTOR = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
_CALLBACK_CONNECTOR = "trainer.connectors.callback_connector:_CallbackConnector"
_LAUNCHER = "strategies.launchers.multiprocessing:_MultiProcessingLauncher"
_NEEDED = (
    f"{_LAUNCHER}._recover_results_in_main_process",
    "loops.evaluation_loop:_EvaluationLoop.on_run_end",
    f"{_ACCELERATOR_CONNECTOR}._lazy_init_strategy",
    f"{_CALLBACK_CONNECTOR}._attach_model_callbacks",
    "loops.optimization.automatic:_AutomaticOptimization._make_closure",
    "loops.optimization.automatic:Closure.consume_result",
    "loops.fit_loop:_FitLoop._should_accumulate",
    "loops.training_epoch_loop:_TrainingEpochLoop.update_lr_schedulers",
    "plugins.precision:Precision._after_closure",
    "trainer.trainer:Trainer._results",
)
_NEEDED_OF_TORCH = (
    "amp:GradScaler._found_inf_per_device",
    "amp:GradScaler._lazy_init_scale_growth_tracker",
    "autograd:_get_sequence_nr",
    "_C:_current_autograd_node",
    "compiler:set_stance",
)


frameworks.PACKAGES.update({"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"})
frameworks.WRAPPED.update({"_forward_module", "_original_module"})
frameworks.ENTRY_POINTS.update(STEP_NAMES)
frameworks.BOOKKEEPING.update({"_trainer", "_hparams_initial", "_example_input_array", "_current_fx_name"})
frameworks.BOOKKEEPING.update({"_fabric", "_fabric_optimizers", "_metric_attributes", "_compiler_ctx", "_device_mesh"})


def register_own_classes() -> None:
    names = (
        "trainer:Trainer",
        "loggers:Logger",
        "strategies:Strategy",
        "plugins:Precision",
        "core.optimizer:LightningOptimizer",
    )
    found = [find(namespace, name) for namespace in NAMESPACES for name in names]
    found += [
        find(namespace, name)
        for namespace in FABRIC_NAMESPACES
        for name in ("fabric:Fabric", "loggers:Logger", "strategies:Strategy")
    ]
    frameworks.OUT_OF_REACH.update(filter(None, found))


def find(package: str, location: str) -> Any:
    """The object at `location` within a package, or None."""
    try:
        return pkgutil.resolve_name(f"{package}.{location}")
    except (ImportError, AttributeError):
        return None


def check_available() -> None:
    wanted = [*((NAMESPACES[0], name) for name in _NEEDED), *(("torch", name) for name in _NEEDED_OF_TORCH)]
    missing = [f"{package}.{name.replace(':', '.')}" for package, name in wanted if find(package, name) is None]
    if missing:
        raise RuntimeError(
            f"guarded16 relies on {', '.join(missing)}, which Lightning {lightning.__version__} with torch "
            f"{torch.__version__} does not have. Upgrade lightning_amp_guard, install versions that "
            "docs/support.md lists, or use precision='16-mixed'."
        )


def manages_precision(strategy: Any) -> bool:
    """Whether a strategy of the Trainer or of Fabric does its own casting and scaling."""
    return any(cls.__name__ in _OWN_PRECISION for cls in type(strategy).__mro__)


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
    accelerator, callbacks = find(namespace, _ACCELERATOR_CONNECTOR), find(namespace, _CALLBACK_CONNECTOR)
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


def before_fit_ends(trainer: Trainer, hook: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `hook` when a fit has run to its end, after the hooks for that."""
    original = trainer.fit_loop.on_run_end

    def on_run_end() -> None:
        original()
        hook()

    return patched(trainer.fit_loop, on_run_end=on_run_end)


def wrap_launcher(namespace: str, pack: Callable[[Trainer], Any], unpack: Callable[[Trainer, Any], None]) -> None:
    """Have what `pack` returns in a spawned rank 0, unless None, go to `unpack` in the parent ahead of the weights."""
    launcher = find(namespace, _LAUNCHER)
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


@contextlib.contextmanager
def before_evaluation_ends(trainer: Trainer, hook: Callable[[str], None]) -> Iterator[None]:
    """Call `hook(stage)` after the last batch of every evaluation or prediction loop, ahead of the epoch's hooks."""

    def on_run_end(original: Callable[[], Any]) -> Any:
        assert trainer.state.stage is not None
        hook(trainer.state.stage.value)
        return original()

    with contextlib.ExitStack() as stack:
        for loop in _evaluation_loops(trainer):
            stack.enter_context(patched(loop, on_run_end=functools.partial(on_run_end, loop.on_run_end)))
        yield


@contextlib.contextmanager
def after_loops_end(trainer: Trainer, hook: Callable[[], None]) -> Iterator[None]:
    """Call `hook` when a fit, an evaluation or a prediction has run to its end, after the hooks for that."""

    def on_run_end(original: Callable[[], Any]) -> Any:
        result = original()
        hook()
        return result

    with contextlib.ExitStack() as stack:
        for loop in (trainer.fit_loop, *_evaluation_loops(trainer)):
            stack.enter_context(patched(loop, on_run_end=functools.partial(on_run_end, loop.on_run_end)))
        yield


def _evaluation_loops(trainer: Trainer) -> tuple[Any, ...]:
    return trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop


def follow_progress(strategy: Any, progress: Progress) -> contextlib.AbstractContextManager[None]:
    """Tell `progress` of every backward pass and optimizer step."""
    before, after, step = strategy.pre_backward, strategy.post_backward, strategy.optimizer_step

    def pre_backward(*args: Any) -> None:
        # Under manual optimization this arms DDP's reducer, which must sit out a pass that it has already reduced.
        if progress.backward_is_pending:
            before(*args)
        progress.before_backward()

    def post_backward(*args: Any) -> None:
        if not progress.repeating:
            after(*args)
        progress.after_backward()

    def optimizer_step(*args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        progress.after_optimizer_step()
        return result

    return patched(strategy, pre_backward=pre_backward, post_backward=post_backward, optimizer_step=optimizer_step)


def has_one_loader(trainer: Trainer) -> bool:
    """Whether the evaluation loop that is running has a single data loader."""
    loop = trainer.predict_loop if trainer.predicting else trainer._evaluation_loop
    return loop.num_dataloaders == 1


def give_nan_result(trainer: Trainer, closure: Any) -> Tensor:
    """Let a closure that raised hand Lightning a NaN loss."""
    loss = torch.full((), torch.nan, device=trainer.strategy.root_device)
    closure._result = trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls(loss)
    return loss


def restart_static_graph(trainer: Trainer) -> None:
    """Under manual optimization, Lightning itself ends the first step of a static graph. Have it do so again."""
    if hasattr(trainer.strategy, "_pl_static_graph_delay_done"):
        trainer.strategy._pl_static_graph_delay_done = False


@contextlib.contextmanager
def intercept_closures(trainer: Trainer, wrap: Callable[[Callable[..., Any], tuple[Any, ...]], Any]) -> Iterator[None]:
    """Under automatic optimization, run `wrap(make, arguments)` in place of each batch's closure.

    `make(arguments)` builds Lightning's own closure for that batch, which runs the step, the hooks and backward.
    """
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    original = loop._make_closure

    def _make_closure(kwargs: OrderedDict[str, Any], optimizer: Optimizer, batch_idx: int) -> Any:
        names = list(kwargs)

        def make(arguments: tuple[Any, ...]) -> Any:
            return original(OrderedDict(zip(names, arguments, strict=True)), optimizer, batch_idx)

        return wrap(make, tuple(kwargs.values()))

    with patched(loop, _make_closure=_make_closure):
        yield


def hold_schedulers(trainer: Trainer, held: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Keep the schedulers that follow optimizer steps from stepping whenever `held()`."""
    loop = trainer.fit_loop.epoch_loop
    original = loop.update_lr_schedulers

    def update_lr_schedulers(interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not held():
            original(interval, update_plateau_schedulers)

    return patched(loop, update_lr_schedulers=update_lr_schedulers)


def skip_idle_hooks(callback: Callback, idle: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """Lightning passes over a hook that is not callable, and enters its profiler for every other, even an empty one."""
    return patched(callback, **dict.fromkeys(idle))


def batch_index(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.accumulate_grad_batches > 1 and trainer.fit_loop._should_accumulate()


def is_tuning(trainer: Trainer) -> bool:
    """Whether `lr_find` is at work, which drives a run to divergence on purpose."""
    return any(type(callback).__name__ == "_LRCallback" for callback in trainer.callbacks)  # type: ignore[attr-defined]


def loop_state(trainer: Trainer) -> list[dict[Any, Any]]:
    """What a step may change outside the model: the step count and the learning rates."""
    strategy, progress = trainer.strategy, trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    holders = [vars(progress.total), vars(progress.current)]
    for optimizer in strategy.optimizers:
        holders += optimizer.param_groups
    for config in strategy.lr_scheduler_configs:
        holders += map(vars, [config.scheduler, *getattr(config.scheduler, "_schedulers", ())])
    return holders


def logged_values(trainer: Trainer) -> list[dict[Any, Any]]:
    """The dicts that `self.log` writes to: that of all entries, then each entry's own."""
    results = None if trainer.predicting else trainer._results
    return [] if results is None else [results, *(entry.__dict__ for entry in results.values())]


def logged_in(trainer: Trainer, hook: str) -> dict[str, Tensor]:
    """The values that hooks of this name have logged in the epoch, as this rank has them."""
    entries = [entry for entry in (trainer._results or {}).values() if entry.is_tensor and not entry.has_reset]
    return {entry.meta.name: entry.value for entry in entries if entry.meta.fx == hook}


def first_logged(trainer: Trainer, start: Snapshot) -> list[Tensor]:
    """The values of the keys that have been logged for the first time since `start`."""
    entries = logged_values(trainer)[1:]
    return [entry["value"] for entry in entries if entry["is_tensor"] and not start.holds(entry)]


def drop_bad_logs(trainer: Trainer, start: Snapshot) -> None:
    """Take back what was logged since `start` under the keys that are no longer finite."""
    results: dict[str, Any] = trainer._results or {}
    for key, entry in list(results.items()):
        if entry.is_tensor and not all_finite(entry.value):
            if start.holds(vars(entry)):
                start.restore_entries(vars(entry))
                entry._forward_cache = None
            else:
                del results[key]


def forget_logged_step(trainer: Trainer) -> None:
    """After a rollback, keep the last step's values from being logged again as this one's."""
    for key, entry in (trainer._results or {}).items():
        if key.startswith("training_step."):
            entry._forward_cache = None


def begin_batch(model: LightningModule, batch: Any, step_name: str | None) -> None:
    """Tell `self.log` which batch and which step it is being called from."""
    model._current_fx_name = step_name
    results = None if model.trainer.predicting else model.trainer._results
    if results is not None:
        results.batch, results.batch_size = batch, None


def before_update(plugin: Any, model: LightningModule, optimizer: Optimizer) -> None:
    """Run the `on_before_optimizer_step` hooks and clip the gradients."""
    plugin._after_closure(model, optimizer)


def note_skipped(optimizer: Optimizer) -> None:
    """Spare the user torch's warning that the scheduler stepped before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
