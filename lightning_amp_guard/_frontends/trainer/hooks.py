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
from lightning_amp_guard._hooks.hook import Hook, HookCall
from lightning_amp_guard._hooks.wrapper import Hooks, Layer, Role
from lightning_amp_guard._ops.mode import suspended
from lightning_amp_guard._tracing.stalls import StallObserver
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.patches import patched

_ROLES: dict[str, Role] = {
    "backward": "backward",
    "on_after_backward": "scaled",
    "on_before_optimizer_step": "unscaled",
    "configure_gradient_clipping": "unscaled",
    "optimizer_step": "update",
    "on_before_zero_grad": "after update",
    "on_train_batch_end": "after update",
}
_AVERAGING = ("on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end")
"""The hooks in which Lightning's own `_AVERAGERS` work."""
_AVERAGERS = {"WeightAveraging", "StochasticWeightAveraging"}
_MAY_AVERAGE = {*_ROLES, *_AVERAGING, "on_train_batch_start", "on_before_backward"} - {
    "backward",
    "configure_gradient_clipping",
}
_EPOCH_ENDS = (*(f"on_{stage}_epoch_end" for stage in ("train", "validation", "test")), "on_validation_end")
_BATCH_ENDS = tuple(f"on_{stage}_batch_end" for stage in ("train", "validation", "test"))
_NEVER = {"on_gpu", "on_exception", "on_save_checkpoint", "on_load_checkpoint"}
_GUARDED = {*_ROLES, *(name for name in dir(LightningModule) + dir(Callback) if name.startswith("on_"))} - _NEVER


def attach_hooks(stack: contextlib.ExitStack, model: LightningModule, guard: Guard, ranks: Ranks) -> None:
    """Wrap the hooks until `stack` closes. Only those that are overridden are, so that all others cost nothing."""
    hooks = Hooks(guard.run, ranks)
    if model.trainer.state.fn == "fit":
        hooks.watch_training(guard.training.overflows, guard.training.clipping, guard.training.half_weights.stalls)
    trainer, strategy, handed_on = model.trainer, model.trainer.strategy, hooks.handed_on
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
    layers: dict[str, Layer] = dict.fromkeys(_EPOCH_ENDS, at_epochs_end) | dict.fromkeys(_BATCH_ENDS, with_outputs)
    layers["optimizer_step"] = around_update
    for hook in overridden:
        method = hook.method
        if method in _EPOCH_ENDS:
            handed_on.add(hook)
        inner = [layers[method]] if method in layers else []
        wrapper = hooks.wrap(hook, _ROLES.get(method, "other"), may_average=method in _MAY_AVERAGE, inner=inner)
        stack.enter_context(patched(hook.owner, **{method: wrapper}))


def _overridden(model: LightningModule) -> Iterator[Hook]:
    """Yield the hooks that the user has written, and those in which Lightning averages weights."""
    for owner in (model, *model.trainer.callbacks):  # type: ignore[attr-defined]
        averages = private.is_a(owner, *_AVERAGERS)
        for method in sorted(name for name in _GUARDED if owner is model or name.startswith("on_")):
            function = getattr(owner, method, None)
            users = not is_framework(getattr(getattr(function, "func", function), "__module__", None))
            if callable(function) and (users or (averages and method in _AVERAGING)):
                yield Hook(owner, method, functools.partial(loggers_muted, model.trainer))
