"""Getting between Lightning and the hooks that the user has written, in the module and in callbacks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.loggers import loggers_muted
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.training import Training
from lightning_amp_guard._hooks.dtypes import MixedDtypes
from lightning_amp_guard._hooks.handed_on import HandedOn
from lightning_amp_guard._hooks.hook import Hook, HookCall, Layer, Wrapper
from lightning_amp_guard._ops.mode import suspended
from lightning_amp_guard._tracing.stalls import StallObserver
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.patches import patched

_AROUND_STEP = ("backward", "optimizer_step")
"""Part of the step runs inside these hooks, and that has its own repairs."""
_AVERAGING = ("on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end")
"""The hooks in which Lightning's own `_AVERAGERS` work."""
_AVERAGERS = {"WeightAveraging", "StochasticWeightAveraging"}
_MAY_AVERAGE = {
    *_AVERAGING,
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "optimizer_step",
    "on_before_zero_grad",
}
_EPOCH_ENDS = (*(f"on_{stage}_epoch_end" for stage in ("train", "validation", "test")), "on_validation_end")
_BATCH_ENDS = tuple(f"on_{stage}_batch_end" for stage in ("train", "validation", "test"))
_NEVER = {"on_gpu", "on_exception", "on_save_checkpoint", "on_load_checkpoint"}
_EVENTS = {name for name in dir(LightningModule) + dir(Callback) if name.startswith("on_")} - _NEVER
_GUARDED = {*_EVENTS, *_AROUND_STEP, "configure_gradient_clipping"}


def attach_hooks(stack: contextlib.ExitStack, model: LightningModule, guard: Guard, ranks: Ranks) -> None:
    """Wrap the hooks until `stack` closes. Only those that are overridden are, so that all others cost nothing."""
    trainer, strategy, run = model.trainer, model.trainer.strategy, guard.run
    handed_on, dtypes = HandedOn(run, ranks), MixedDtypes(run, ranks)
    overridden, to_device = list(_overridden(model)), strategy.batch_to_device

    def batch_to_device(*args: Any, **kwargs: Any) -> Any:
        handed_on.before_step()
        return to_device(*args, **kwargs)

    def at_epochs_end(call: HookCall, inner: Callable[[], Any]) -> Any:
        return handed_on.run(call, inner, functools.partial(private.logged_in, trainer, call.hook.method))

    def with_outputs(call: HookCall, inner: Callable[[], Any]) -> Any:
        call.args = handed_on.outputs_for(call.hook, call.args, 0 if call.hook.owner is model else 2)
        return inner()

    def around_update(_: HookCall, inner: Callable[[], Any]) -> Any:
        """Leave the step inside the hook alone. Under any dispatch mode a few ops get another backward formula."""
        with patched(strategy, optimizer_step=suspended(StallObserver)(strategy.optimizer_step)):
            return inner()

    if any(hook.method in _EPOCH_ENDS for hook in overridden):
        stack.enter_context(patched(strategy, batch_to_device=batch_to_device))
    for hook in overridden:
        method, layers = hook.method, list[Layer]()
        if method in _EPOCH_ENDS:
            handed_on.add(hook)
            layers.append(at_epochs_end)
        elif method in _BATCH_ENDS:
            layers.append(with_outputs)
        elif method == "optimizer_step":
            layers.append(around_update)
        if trainer.state.fn == "fit":
            layers += _training_layers(hook, guard.training)
        wrapper = Wrapper(run, hook, HookCall.without_casts if method in _AROUND_STEP else dtypes.run, layers)
        stack.enter_context(patched(hook.owner, **{method: wrapper}))


def _training_layers(hook: Hook, training: Training) -> list[Layer]:
    """Return what watches a hook for stalls, overflows and clipping, innermost first."""
    overflows, clipping = training.overflows, training.clipping
    layers: list[Layer] = [training.half_weights.stalls.run] if hook.method in _MAY_AVERAGE else []
    match hook.method:
        case "backward":
            clipping.add(hook)
            return [functools.partial(clipping.run, makes_backward=True)]
        case "on_after_backward":
            clipping.add(hook)
            return [*layers, overflows.before_verdict, clipping.run]
        case "on_before_optimizer_step" | "configure_gradient_clipping":
            return [*layers, overflows.before_update]
        case "optimizer_step":
            return [*layers, overflows.around_update]
        case "on_before_zero_grad" | "on_train_batch_end":
            return [*layers, overflows.after_update]
    return [*layers, functools.partial(overflows.leftovers.run, has_gradients=False)]


def _overridden(model: LightningModule) -> Iterator[Hook]:
    """Yield the hooks that the user has written, and those in which Lightning averages weights."""
    for owner in (model, *model.trainer.callbacks):  # type: ignore[attr-defined]
        averages = private.is_a(owner, *_AVERAGERS)
        for method in sorted(_GUARDED if owner is model else _EVENTS):
            function = getattr(owner, method, None)
            users = not is_framework(getattr(getattr(function, "func", function), "__module__", None))
            if callable(function) and (users or (averages and method in _AVERAGING)):
                yield Hook(owner, method, functools.partial(loggers_muted, model.trainer))
