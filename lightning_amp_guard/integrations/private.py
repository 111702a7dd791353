"""Every use of Lightning's private API, and of GradScaler's."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_amp_guard.base.patches import patched
from lightning_amp_guard.base.tensors import all_finite
from lightning_amp_guard.rollback.snapshot import Snapshot

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")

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


def find(namespace: str, location: str) -> Any:
    """The object at `module:attribute.attribute` within a package, or None."""
    module, _, attributes = location.partition(":")
    try:
        found: Any = importlib.import_module(f"{namespace}.{module}")
    except ImportError:
        return None
    for name in attributes.split("."):
        found = getattr(found, name, None)
    return found


def check_available() -> None:
    wanted = [*((NAMESPACES[0], name) for name in _NEEDED), *(("torch", name) for name in _NEEDED_OF_TORCH)]
    missing = [f"{package}.{name.replace(':', '.')}" for package, name in wanted if find(package, name) is None]
    if missing:
        lightning: ModuleType = importlib.import_module("lightning")
        raise RuntimeError(
            f"guarded16 relies on {', '.join(missing)}, which Lightning {lightning.__version__} with torch "
            f"{torch.__version__} does not have. Upgrade lightning_amp_guard, install versions that "
            "docs/support.md lists, or use precision='16-mixed'."
        )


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


def check_attributes(needed: dict[Any, tuple[str, ...]]) -> None:
    """For what only some strategies need of torch, and so is checked when they are used."""
    missing = [f"{type(o).__name__}.{name}" for o, names in needed.items() for name in names if not hasattr(o, name)]
    if missing:
        raise RuntimeError(
            f"guarded16 relies on {', '.join(missing)} under this strategy, which torch {torch.__version__} does not "
            "have. Upgrade lightning_amp_guard, or use precision='16-mixed'."
        )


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
def before_evaluation_ends(trainer: Trainer, hook: Callable[[], None]) -> Iterator[None]:
    """Call `hook` after the last batch of every validation, test and prediction loop, ahead of the epoch's hooks."""

    def on_run_end(original: Callable[[], Any]) -> Any:
        hook()
        return original()

    loops = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop
    with contextlib.ExitStack() as stack:
        for loop in loops:
            stack.enter_context(patched(loop, on_run_end=functools.partial(on_run_end, loop.on_run_end)))
        yield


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


def logged_values(trainer: Trainer) -> list[dict[Any, Any]]:
    """The dicts that `self.log` writes to: that of all entries, then each entry's own."""
    results = None if trainer.predicting else trainer._results
    return [] if results is None else [results, *(entry.__dict__ for entry in results.values())]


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


def scale_tensor(scaler: GradScaler, device: torch.device) -> Tensor:
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(device)
    assert scaler._scale is not None
    return scaler._scale


def unscale(scaler: GradScaler, optimizer: Optimizer) -> list[Tensor]:
    """Unscale the gradients, unless the user has. Returns a flag for each device: 1 if any is not finite."""
    if not scaler._found_inf_per_device(optimizer):
        scaler._per_optimizer_states.pop(id(optimizer))
        scaler.unscale_(optimizer)
    return list(scaler._per_optimizer_states.pop(id(optimizer))["found_inf_per_device"].values())
