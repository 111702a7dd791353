"""Every use of Lightning's private API, and of the loops, connectors and launchers that it does not document."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._utils import frameworks
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tensors import all_finite
from lightning_amp_guard._utils.torch_private import schedulers_in

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
FABRIC_NAMESPACES = ("lightning.fabric", "lightning_fabric")
STEP_NAMES = ("training_step", "validation_step", "test_step", "predict_step")
_OWN_PRECISION = ("FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy", "SingleDeviceXLAStrategy")
_BOOKKEEPING = (
    "_compiler_ctx",
    "_current_fx_name",
    "_device_mesh",
    "_example_input_array",
    "_fabric",
    "_fabric_optimizers",
    "_hparams_initial",
    "_metric_attributes",
    "_param_requires_grad_state",
    "_strict_loading",
    "_trainer",
)

# The methods that `wrap_method` is used on.
TAKE_ARGUMENTS = "trainer.connectors.accelerator_connector:_AcceleratorConnector.__init__"
SET_UP_STRATEGY = "trainer.connectors.accelerator_connector:_AcceleratorConnector._lazy_init_strategy"
ATTACH_CALLBACKS = "trainer.connectors.callback_connector:_CallbackConnector._attach_model_callbacks"
ADD_CALLBACKS = "trainer.connectors.callback_connector:_CallbackConnector.on_trainer_init"
DUMP_CHECKPOINT = "trainer.connectors.checkpoint_connector:_CheckpointConnector.dump_checkpoint"
RESTORE_TRAINING = "trainer.connectors.checkpoint_connector:_CheckpointConnector.restore_training_state"
LOAD_MODEL = "core:saving._load_state"
RUN = "trainer:Trainer._run"
SEND_RESULTS = "strategies.launchers.multiprocessing:_MultiProcessingLauncher.get_extra_results"
RECEIVE_RESULTS = "strategies.launchers.multiprocessing:_MultiProcessingLauncher._recover_results_in_main_process"
TAKE_FABRIC_ARGUMENTS = "connector:_Connector.__init__"

NEEDED = (
    SET_UP_STRATEGY,
    ATTACH_CALLBACKS,
    RECEIVE_RESULTS,
    "loops.evaluation_loop:_EvaluationLoop.on_run_end",
    "loops.optimization.automatic:_AutomaticOptimization._make_closure",
    "loops.optimization.automatic:_AutomaticOptimization._make_zero_grad_fn",
    "loops.optimization.automatic:Closure.consume_result",
    "loops.fit_loop:_FitLoop._should_accumulate",
    "loops.training_epoch_loop:_TrainingEpochLoop.update_lr_schedulers",
    "plugins.precision:Precision._after_closure",
    "trainer.trainer:Trainer._results",
)
"""What the plugin cannot work without."""


def find(package: str, location: str) -> Any:
    """Return the object at `location` within a package, or None."""
    try:
        return pkgutil.resolve_name(f"{package}.{location}")
    except (ImportError, AttributeError):
        return None


def check_available() -> None:
    """Raise an error that names what the installed Lightning lacks, if anything."""
    if missing := [f"{NAMESPACES[0]}.{name.replace(':', '.')}" for name in NEEDED if find(NAMESPACES[0], name) is None]:
        raise RuntimeError(
            f"guarded16 relies on {', '.join(missing)}, which Lightning {lightning.__version__} does not have. "
            "Upgrade lightning_amp_guard, install a version that "
            "docs/support.md lists, or use precision='16-mixed'."
        )


def register_framework() -> None:
    """Tell the lower layers which code, attributes and objects are Lightning's and not the user's."""
    frameworks.PACKAGES.update({"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"})
    frameworks.WRAPPED.update({"_forward_module", "_original_module"})
    frameworks.ENTRY_POINTS.update(STEP_NAMES)
    frameworks.BOOKKEEPING.update(_BOOKKEEPING)
    in_both = ("loggers:Logger", "strategies:Strategy")
    in_trainer = ("trainer:Trainer", "plugins:Precision", "core.optimizer:LightningOptimizer", *in_both)
    found = [find(namespace, name) for namespace in NAMESPACES for name in in_trainer]
    found += [find(namespace, name) for namespace in FABRIC_NAMESPACES for name in ("fabric:Fabric", *in_both)]
    frameworks.OUT_OF_REACH.update(filter(None, found))


def wrap_method(package: str, location: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method for good by `wrapper(original, self, ...)`. If Lightning lacks the method, do nothing."""
    if (original := find(package, location)) is None:
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    owner, _, name = location.rpartition(".")
    setattr(find(package, owner), name, method)


def is_a(value: object, *names: str) -> bool:
    """`isinstance` by the name of the class, since each of Lightning's comes in several namespaces."""
    return any(cls.__name__ in names for cls in type(value).__mro__)


def manages_precision(strategy: Any) -> bool:
    """Return whether a strategy of the Trainer or of Fabric does its own casting and scaling."""
    return is_a(strategy, *_OWN_PRECISION)


def loaded_checkpoint(connector: Any) -> dict[str, Any]:
    """Return the checkpoint that a Trainer's checkpoint connector is restoring from."""
    return connector._loaded_checkpoint


def is_fabric_wrapper(module: nn.Module) -> bool:
    return "_forward_module" in module._modules


def unwrap_fabric_optimizer(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "__dict__", {}).get("_optimizer", optimizer)


# Where the loops are


def takes_iterator(step: Callable[..., Any]) -> bool:
    """Return whether Lightning gives this step the loader's iterator in place of a batch."""
    return callable(step) and is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


def takes_batch_index(step: Callable[..., Any]) -> bool:
    return is_param_in_hook_signature(step, "batch_idx", min_args=2)


def has_one_loader(trainer: Trainer) -> bool:
    """Return whether the evaluation loop that is running has a single data loader."""
    loop = trainer.predict_loop if trainer.predicting else trainer._evaluation_loop
    return loop.num_dataloaders == 1


def is_accumulating(trainer: Trainer) -> bool:
    """Return whether the batch at hand makes no update."""
    return trainer.accumulate_grad_batches > 1 and trainer.fit_loop._should_accumulate()


def is_tuning(trainer: Trainer) -> bool:
    """Return whether `lr_find` is at work, which drives a run to divergence on purpose."""
    return any(is_a(callback, "_LRCallback") for callback in trainer.callbacks)  # type: ignore[attr-defined]


def loop_state(trainer: Trainer) -> list[dict[Any, Any]]:
    """Return the dicts that a step may change outside the model: the step count and the learning rates."""
    strategy, progress = trainer.strategy, trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    holders = [progress.total.__dict__, progress.current.__dict__]
    if not trainer.lightning_module.automatic_optimization:  # Such a step asks `is_last_batch` whether to update.
        holders.append(vars(trainer.fit_loop.epoch_loop.batch_progress))
    for optimizer in strategy.optimizers:
        holders += optimizer.param_groups
    for config in strategy.lr_scheduler_configs:
        holders += map(vars, schedulers_in(config.scheduler))
    return holders


# Getting into the loops


def wrap_loop_ends(stack: contextlib.ExitStack, trainer: Trainer, wrapper: Callable[[Any, bool], Any]) -> None:
    """When a loop has run out of batches, call `wrapper(end, is_fit)`, where `end` runs the loop's last hooks.

    This lasts until `stack` closes.
    """
    fit = trainer.fit_loop
    for loop in (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        stack.enter_context(patched(loop, on_run_end=functools.partial(wrapper, loop.on_run_end, loop is fit)))


def hold_schedulers(trainer: Trainer, held: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Keep the schedulers that follow optimizer steps from stepping whenever `held()`."""
    loop = trainer.fit_loop.epoch_loop
    original = loop.update_lr_schedulers

    def update_lr_schedulers(interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not held():
            original(interval, update_plateau_schedulers)

    return patched(loop, update_lr_schedulers=update_lr_schedulers)


def restart_static_graph(trainer: Trainer) -> None:
    """Under manual optimization, Lightning itself ends the first step of a static graph. Have it do so again."""
    if hasattr(trainer.strategy, "_pl_static_graph_delay_done"):
        trainer.strategy._pl_static_graph_delay_done = False


def before_update(plugin: Any, model: LightningModule, optimizer: Optimizer) -> None:
    """Run the `on_before_optimizer_step` hooks and clip the gradients."""
    plugin._after_closure(model, optimizer)


@contextlib.contextmanager
def bare_steps(trainer: Trainer) -> Iterator[None]:
    """A context in which the strategy calls the module itself, unprofiled, and a closure zeroes no gradient."""
    with (
        patched(trainer, profiler=PassThroughProfiler()),
        patched(trainer.strategy, _model=trainer.lightning_module),
        patched(trainer.fit_loop.epoch_loop.automatic_optimization, _make_zero_grad_fn=lambda *_: None),
    ):
        yield


def make_closure(trainer: Trainer, arguments: tuple[Any, ...]) -> Any:
    """Return Lightning's closure for a replay of one batch under automatic optimization."""
    kwargs = OrderedDict((str(position), value) for position, value in enumerate(arguments))
    return trainer.fit_loop.epoch_loop.automatic_optimization._make_closure(kwargs, trainer.optimizers[0], 0)


class BatchClosure:
    """Takes the place of Lightning's closure of one batch, so that a redone step's result replaces the failed one's."""

    def __init__(self, owner: Any, make: Any, kwargs: OrderedDict[str, Any], optimizer: Optimizer, index: int) -> None:
        self.arguments, self.index = tuple(kwargs.values()), index
        self.closure: Any = None
        """Lightning's own, of the last real call."""
        self.outputs: list[Any] = []
        """Those of the window, of which this batch's is the last."""
        self._owner, self._make, self._names, self._optimizer = owner, make, list(kwargs), optimizer

    def make(self, arguments: tuple[Any, ...]) -> Any:
        """Return Lightning's own closure for this batch, which runs the step, the hooks and backward."""
        return self._make(OrderedDict(zip(self._names, arguments, strict=True)), self._optimizer, self.index)

    def __call__(self, *_: Any, **__: Any) -> Tensor | None:
        self._owner.run_batch(self)
        return self.outputs[-1]

    def give_nan_result(self, trainer: Trainer) -> Tensor:
        """Have a call that raised hand Lightning a NaN loss, and return that."""
        loss = torch.full((), torch.nan, device=trainer.strategy.root_device)
        self.closure._result = trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls(loss)
        return loss

    def consume_result(self) -> Any:
        """Return to Lightning's loop the result of the last real call, and let go of the batch."""
        # A hook may have kept the optimizer from calling the closure, which Lightning's own then explains.
        result = (self.closure or self.make(self.arguments)).consume_result()
        if self.outputs:
            self.outputs[-1] = None
        self.closure, self.outputs, self.arguments = None, [], ()
        self._owner.monitors.after_batch()
        return result


def intercept_closures(trainer: Trainer, owner: Any) -> contextlib.AbstractContextManager[None]:
    """Under automatic optimization, have each batch go to `owner.run_batch` and end in `owner.monitors.after_batch`."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    return patched(loop, _make_closure=functools.partial(BatchClosure, owner, loop._make_closure))


# What `self.log` has stored


def _results_of(trainer: Trainer) -> Any:
    """Return the collection that `self.log` writes to now, or None."""
    stage = trainer.state.stage
    if stage is not None and stage.value == "train":  # `trainer._results` takes 30 calls to come to this.
        return trainer.fit_loop.epoch_loop._results
    return None if trainer.predicting else trainer._results


def logged_values(trainer: Trainer) -> list[dict[Any, Any]]:
    """Return the dicts that `self.log` writes to: that of all entries, then each entry's own."""
    results = _results_of(trainer)
    return [] if results is None else [results, *[entry.__dict__ for entry in results.values()]]


def logged_in(trainer: Trainer, hook: str) -> dict[str, Tensor]:
    """Return the values that hooks of this name have logged in the epoch, as this rank has them."""
    entries = [entry for entry in (trainer._results or {}).values() if entry.is_tensor and not entry.has_reset]
    return {entry.meta.name: entry.value for entry in entries if entry.meta.fx == hook}


def first_logged(trainer: Trainer, start: Snapshot) -> list[Tensor]:
    """Return the values of the keys that have been logged for the first time since `start`."""
    entries = logged_values(trainer)[1:]
    return [entry["value"] for entry in entries if entry["is_tensor"] and id(entry) not in start.objects]


def drop_bad_logs(trainer: Trainer, start: Snapshot, hook: str | None = None) -> None:
    """Take back what was logged since `start` under keys that are no longer finite: all, or a `hook`'s epoch means."""
    results: dict[str, Any] = trainer._results or {}
    for key, entry in list(results.items()):
        chosen = hook is None or (entry.meta.fx == hook and entry.meta.on_epoch)
        if chosen and entry.is_tensor and not all_finite(entry.value):
            if id(vars(entry)) in start.objects:
                for change in reversed(start.diff()):
                    if change.holder is vars(entry):
                        change.undo()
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
    if (results := _results_of(model.trainer)) is not None:
        results.batch, results.batch_size = batch, None
