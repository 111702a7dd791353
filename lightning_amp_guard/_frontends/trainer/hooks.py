"""Getting between Lightning and the hooks that the user has written, in the module and in callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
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

    def around_update(call: HookCall) -> Any:
        """Leave the step inside the hook alone. Under any dispatch mode a few ops get another backward formula."""
        with patched(strategy, optimizer_step=suspended(StallObserver)(strategy.optimizer_step)):
            return call.proceed()

    with_epoch_ends = {id(hook.owner) for hook in overridden if hook.method in _EPOCH_ENDS}
    if with_epoch_ends:
        stack.enter_context(patched(strategy, batch_to_device=batch_to_device))
    for hook in overridden:
        method = hook.method
        layers: list[Layer] = [HookCall.without_casts if method in _AROUND_STEP else dtypes.run]
        if method in _EPOCH_ENDS:
            handed_on.add(hook)
            layers.append(partial(handed_on.run, logged=partial(private.logged_in, trainer, method)))
        elif method in _BATCH_ENDS and id(hook.owner) in with_epoch_ends:
            layers.append(partial(handed_on.upcast_outputs, index=0 if hook.owner is model else 2))
        elif method == "optimizer_step":
            layers.append(around_update)
        if trainer.state.fn == "fit":
            layers += _training_layers(hook, guard.training)
        stack.enter_context(patched(hook.owner, **{method: Wrapper(run, hook, layers)}))


def _training_layers(hook: Hook, training: Training) -> list[Layer]:
    """Return what watches a hook for stalls, overflows and clipping, innermost first."""
    overflows, clipping = training.overflows, training.clipping
    layers: list[Layer] = [training.half_weights.stalls.run] if hook.method in _MAY_AVERAGE else []
    match hook.method:
        case "backward":
            clipping.add(hook)
            return [partial(clipping.run, makes_backward=True)]
        case "on_after_backward":
            clipping.add(hook)
            return [*layers, overflows.before_verdict, clipping.run]
        case "on_before_optimizer_step" | "configure_gradient_clipping":
            return [*layers, overflows.before_update]
        case "optimizer_step":
            return [*layers, overflows.around_update]
        case "on_before_zero_grad" | "on_train_batch_end":
            return [*layers, overflows.after_update]
    return [*layers, partial(overflows.leftovers.run, has_gradients=False)]


def _overridden(model: LightningModule) -> Iterator[Hook]:
    """Yield the hooks that the user has written, and those in which Lightning averages weights."""
    for owner in (model, *model.trainer.callbacks):  # type: ignore[attr-defined]
        averages = private.is_a(owner, *_AVERAGERS)
        for method in sorted(_GUARDED if owner is model else _EVENTS):
            function = getattr(owner, method, None)
            users = not is_framework(getattr(getattr(function, "func", function), "__module__", None))
            if callable(function) and (users or (averages and method in _AVERAGING)):
                yield Hook(owner, method, partial(loggers_muted, model.trainer))
