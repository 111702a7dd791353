"""Teaching Trainer the precision strings. For any other precision, what is installed here changes nothing."""

from __future__ import annotations

import difflib
import inspect
import os
import pickle
import tempfile
from collections.abc import Callable
from typing import Any, Literal, Union

import torch
from lightning.pytorch import Trainer

from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.callbacks.activation_range import ActivationRangeMonitor
from lightning_amp_guard._frontends.callbacks.base import monitors_of
from lightning_amp_guard._frontends.callbacks.loss_scale import LossScaleMonitor
from lightning_amp_guard._frontends.callbacks.non_finite import NonFiniteDetector
from lightning_amp_guard._frontends.trainer import resuming
from lightning_amp_guard._frontends.trainer.plugin import GuardedMixin, GuardedPrecision
from lightning_amp_guard._plan import CHECKPOINT_KEY
from lightning_amp_guard._plan.weights import set_dtype
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.pickling import attach_public

PRECISIONS = {"guarded16": torch.float16, "guarded-bf16": torch.bfloat16}
_MONITORS = (LossScaleMonitor, ActivationRangeMonitor, NonFiniteDetector)
_CALLBACKS_INSTEAD = (
    "Use precision='16-mixed' or 'bf16-mixed' with callbacks=[LossScaleMonitor(), ActivationRangeMonitor(), "
    "NonFiniteDetector()] to watch the run without repairs."
)
_Method = Callable[..., Any]

_legacy_base = private.find(private.NAMESPACES[1], "plugins:MixedPrecision")


class LegacyGuardedPrecision(GuardedMixin, _legacy_base or object):  # type: ignore[misc]
    """What a `GuardedPrecision` becomes when it is handed to a `pytorch_lightning.Trainer`."""


attach_public(GuardedPrecision, "Legacy", LegacyGuardedPrecision)


def register() -> None:
    """Wrap Lightning's methods in each namespace that is installed, unless that has been done.

    Lightning has no registry of precisions, and loads its callback entry points after it has refused the string.
    """
    private.register_framework()
    for namespace in private.NAMESPACES:
        trainer = private.find(namespace, "trainer:Trainer")
        if trainer is not None and not hasattr(trainer, "_knows_guarded16"):
            trainer._knows_guarded16 = True
            private.wrap_method(namespace, private.TAKE_ARGUMENTS, _take_arguments)
            private.wrap_method(namespace, private.SET_UP_STRATEGY, _set_up_strategy)
            private.wrap_method(namespace, private.ATTACH_CALLBACKS, _attach_callbacks)
            private.wrap_method(namespace, private.ADD_CALLBACKS, _refuse_as_callback)
            private.wrap_method(namespace, private.DUMP_CHECKPOINT, _dump_checkpoint)
            private.wrap_method(namespace, private.RESTORE_TRAINING, _restore_training)
            private.wrap_method(namespace, private.LOAD_MODEL, _load_model)
            private.wrap_method(namespace, private.RUN, _run)
            private.wrap_method(namespace, private.SEND_RESULTS, _send_results)
            private.wrap_method(namespace, private.RECEIVE_RESULTS, _receive_results)
            # LightningCLI checks its arguments against this annotation.
            annotations = inspect.unwrap(trainer.__init__).__annotations__
            annotations["precision"] = Union[annotations.get("precision"), Literal["guarded16", "guarded-bf16"]]  # noqa: UP007
    for namespace in private.FABRIC_NAMESPACES:
        private.wrap_method(namespace, private.TAKE_FABRIC_ARGUMENTS, _refuse_under_fabric)


def _refuse_under_fabric(original: _Method, connector: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("precision") in PRECISIONS or any(
        isinstance(p, GuardedMixin) for p in _listed(kwargs.get("plugins"))
    ):
        raise ValueError(
            "GuardedPrecision and its precisions are for a Trainer, which owns the step that they redo. Under "
            "Fabric, leave the precision unset and use lightning_amp_guard.AmpGuard(model, fabric=fabric)."
        )
    original(connector, *args, **kwargs)


def _listed(plugins: Any) -> list[Any]:
    return [] if plugins is None else list(plugins) if isinstance(plugins, (list, tuple)) else [plugins]


def _take_arguments(original: _Method, connector: Any, *args: Any, **kwargs: Any) -> None:
    """Turn one of our precision strings into the plugin, and give the plugin the class for this namespace."""
    precision: Any = kwargs.get("precision")
    listed = _listed(kwargs.get("plugins"))
    guards = [plugin for plugin in listed if isinstance(plugin, GuardedMixin)]
    if not guards and precision not in PRECISIONS:
        try:
            return original(connector, *args, **kwargs)
        except ValueError as error:
            raise_if_interrupt(error)
            if difflib.get_close_matches(spelt := str(precision).lower(), PRECISIONS):
                ours, meant = " and ".join(map(repr, PRECISIONS)), "guarded-bf16" if "bf" in spelt else "guarded16"
                raise ValueError(f"{error}, and {ours}. Did you mean {meant!r}?") from None
            raise
    if not guards:
        other = next((plugin for plugin in listed if hasattr(plugin, "forward_context")), None)
        if other is not None:
            raise ValueError(
                f"precision={precision!r} and the plugin {type(other).__name__} both set the precision. Choose one."
            )
        guards.append(GuardedPrecision(dtype=PRECISIONS[precision]))
        listed += guards
    elif precision in PRECISIONS and (precision == "guarded-bf16") != (guards[0].precision == "bf16-mixed"):
        raise ValueError(
            f"precision={precision!r} and the plugin's dtype disagree. Leave precision out, and choose with "
            "GuardedPrecision(dtype=...)."
        )
    if type(connector).__module__.startswith(private.NAMESPACES[1]) and type(guards[0]) is GuardedPrecision:
        guards[0].__class__ = LegacyGuardedPrecision
    kwargs.update(precision=None if precision in PRECISIONS else precision, plugins=listed)
    return original(connector, *args, **kwargs)


def _refuse_as_callback(original: _Method, connector: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    if any(isinstance(callback, GuardedMixin) for callback in _listed(callbacks)):
        raise TypeError("GuardedPrecision is a plugin, not a callback. Pass Trainer(plugins=[GuardedPrecision(...)]).")
    original(connector, callbacks, *args, **kwargs)


def _dump_checkpoint(original: _Method, connector: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Add the guard's state to a checkpoint of weights only, for which Lightning does not ask the plugin."""
    checkpoint, plugin = original(connector, *args, **kwargs), connector.trainer.precision_plugin
    if isinstance(plugin, GuardedMixin) and "optimizer_states" not in checkpoint:
        checkpoint.setdefault(CHECKPOINT_KEY, plugin.state_dict())
    return checkpoint


def _load_model(original: _Method, cls: type, checkpoint: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Have a model from `load_from_checkpoint` bring its repairs to the next Trainer."""
    model = original(cls, checkpoint, *args, **kwargs)
    if isinstance(model, torch.nn.Module) and (guard_state := resuming.state_in(checkpoint)):
        resuming.remember(model, guard_state)
    return model


def _restore_training(original: _Method, connector: Any) -> None:
    """Say so if a stock Trainer is about to run a model without its plan. In fp32 or fp64 it needs none."""
    original(connector)
    trainer, precision = connector.trainer, str(connector.trainer.precision)
    if trainer.is_global_zero and not isinstance(trainer.precision_plugin, GuardedMixin) and "16" in precision:
        resuming.warn_if_not_followed(trainer.lightning_module, precision, private.loaded_checkpoint(connector))


def _set_up_strategy(original: _Method, connector: Any) -> None:
    """Refuse the strategies and the accelerators that the guard cannot serve."""
    if not isinstance(connector.precision_plugin, GuardedMixin):
        return original(connector)
    if private.manages_precision(connector.strategy):
        name = type(connector.strategy).__name__
        raise ValueError(f"The guard cannot be used with {name}, which manages precision itself. {_CALLBACKS_INSTEAD}")
    if not private.is_a(connector.accelerator, "CPUAccelerator", "CUDAAccelerator"):
        raise ValueError(
            f"The guard runs on CUDA and on the CPU, not on {type(connector.accelerator).__name__}. Pass "
            f"accelerator='cpu' to rehearse a CUDA run. {_CALLBACKS_INSTEAD}"
        )
    return original(connector)


def _run(original: _Method, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    """Tear down however a run ends. Lightning leaves that out if a logger or a hook raises on the way."""
    try:
        return original(trainer, *args, **kwargs)
    finally:
        if isinstance(trainer.precision_plugin, GuardedMixin):
            trainer.precision_plugin.teardown()


def _attach_callbacks(original: _Method, connector: Any) -> None:
    """Add the monitors to a guarded run that is about to begin."""
    original(connector)
    trainer = connector.trainer
    if isinstance(trainer.precision_plugin, GuardedMixin):
        # The monitors that the user left out go ahead of the checkpoint callbacks, which must stay last.
        present = trainer.callbacks
        present[:0] = [monitor() for monitor in _MONITORS if not any(isinstance(other, monitor) for other in present)]


def _send_results(original: _Method, launcher: Any, trainer: Trainer) -> dict[str, Any]:
    """In a spawned or forked rank 0: write what the guard has learned to a file, and add its path to the results.

    Lightning reads a worker's result only once the worker has ended, so one that outgrows the pipe would hang both.
    """
    if not isinstance(trainer.precision_plugin, GuardedMixin):
        return original(launcher, trainer)
    state = {
        "plugin": trainer.precision_plugin.state_dict(),
        "monitors": {monitor.state_key: monitor.state_dict() for monitor in monitors_of(trainer)},
        "wide": [name for name, tensor in _tensors(trainer).items() if tensor.dtype == torch.float32],
    }
    with tempfile.NamedTemporaryFile(prefix="amp_guard", suffix=".pickle", delete=False) as file:
        pickle.dump(state, file)
    return original(launcher, trainer) | {"amp_guard": file.name}


def _receive_results(original: _Method, launcher: Any, worker_output: Any, trainer: Trainer) -> None:
    """In the parent: load that file, before Lightning loads the weights, which would round those that were widened."""
    if (path := worker_output.extra.get("amp_guard")) is None:
        return original(launcher, worker_output, trainer)
    try:
        with open(path, "rb") as file:
            state = pickle.load(file)
    finally:
        os.remove(path)
    trainer.precision_plugin.load_state_dict(state["plugin"])
    tensors = _tensors(trainer)
    for name in state["wide"]:
        if name in tensors and tensors[name].dtype in HALF:
            set_dtype(tensors[name], torch.float32)
    for monitor in monitors_of(trainer):
        if saved := state["monitors"].get(monitor.state_key):
            monitor.load_state_dict(saved)
    return original(launcher, worker_output, trainer)


def _tensors(trainer: Trainer) -> dict[str, torch.Tensor]:
    model = trainer.lightning_module
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
