"""Getting between Lightning and the hooks that the user has written, in the module and in callbacks."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule

from lightning_amp_guard._distributed.group import Group
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.replays import loggers_muted
from lightning_amp_guard._frontends.trainer.training import TrainerStep
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._hooks.dtypes import MixedDtypes
from lightning_amp_guard._hooks.handed_on import HandedOn
from lightning_amp_guard._hooks.hook import Hook, HookCall
from lightning_amp_guard._hooks.notices import Notices
from lightning_amp_guard._tracing.stalls import Following
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.modes import without
from lightning_amp_guard._utils.patches import patched

_Call = Callable[[], Any]
_Layer = Callable[[HookCall, _Call], Any]

_BEFORE_UPDATE = ("on_before_optimizer_step", "configure_gradient_clipping")
_AFTER_UPDATE = ("on_train_batch_end", "on_before_zero_grad")
_MAY_AVERAGE = (
    *_AFTER_UPDATE,
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_epoch_start",
    "on_train_epoch_end",
    "optimizer_step",
)
_EPOCH_ENDS = (*(f"on_{stage}_epoch_end" for stage in ("train", "validation", "test")), "on_validation_end")
_BATCH_ENDS = tuple(f"on_{stage}_batch_end" for stage in ("train", "validation", "test"))
_HOLD_THE_STEP = ("optimizer_step", "backward")
"""Part of the step runs inside these, and it has its own repairs."""
_AVERAGERS = {"WeightAveraging", "StochasticWeightAveraging"}
_AVERAGING = ("on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end")
_GUARDED = {
    *(name for cls in (LightningModule, Callback) for name in dir(cls) if name.startswith("on_")),
    *_BEFORE_UPDATE,
    *_HOLD_THE_STEP,
} - {"on_gpu", "on_exception", "on_save_checkpoint", "on_load_checkpoint"}


class Hooks:
    """Only hooks that are overridden are wrapped, so that all others cost nothing."""

    def __init__(self, model: LightningModule, guard: Guard, group: Group) -> None:
        self._model = model
        self._trainer = trainer = model.trainer
        self.notices = Notices(guard, group, lambda: trainer.state.stage.value if trainer.state.stage else "train")
        self._several = group.size > 1
        self._dtypes = MixedDtypes(guard, group, self.notices)
        self._handed_on = HandedOn(guard, self.notices)

    def attach(self, stack: contextlib.ExitStack, training: TrainerStep | None) -> None:
        """Wrap the hooks until `stack` closes."""
        if self._several:
            stack.enter_context(private.after_loops_end(self._trainer, self.notices.share))
        hooks = list(self._overridden())
        if any(hook.method in _EPOCH_ENDS for hook in hooks):
            strategy = self._trainer.strategy
            stack.enter_context(patched(strategy, batch_to_device=self._before_step(strategy.batch_to_device)))
        for hook in hooks:
            if hook.method in _EPOCH_ENDS:
                self._handed_on.add(hook)
            wrapper = _Wrapper(hook, self._call, self._layers(hook, training))
            stack.enter_context(patched(hook.owner, **{hook.method: wrapper}))

    def _before_step(self, batch_to_device: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._handed_on.before_step()
            return batch_to_device(*args, **kwargs)

        return wrapper

    def _overridden(self) -> Iterator[Hook]:
        for owner in (self._model, *self._trainer.callbacks):  # type: ignore[attr-defined]
            averages = any(cls.__name__ in _AVERAGERS for cls in type(owner).__mro__)
            for method in sorted(name for name in _GUARDED if owner is self._model or name.startswith("on_")):
                function = getattr(owner, method, None)
                users = not is_framework(getattr(getattr(function, "func", function), "__module__", None))
                if callable(function) and (users or (averages and method in _AVERAGING)):
                    yield Hook(owner, method, functools.partial(loggers_muted, self._trainer))

    def _layers(self, hook: Hook, training: TrainerStep | None) -> list[_Layer]:
        """What goes around a hook, from the inside out."""
        method, layers = hook.method, list[_Layer]()
        if method in _EPOCH_ENDS:
            layers.append(
                functools.partial(self._handed_on.run, logged=lambda: private.logged_in(self._trainer, method))
            )
        if training is None:
            return layers
        if method == "optimizer_step":
            layers += [self._around_update, training.overflows.around_update]
        if method in _MAY_AVERAGE:
            layers.append(training.stalls.run)
        if method == "on_after_backward":
            training.clipping.add(hook)
            layers += [training.overflows.before_verdict, training.clipping.run]
        elif method == "backward":
            training.clipping.add(hook)
            layers.append(training.clipping.run_backward)
        elif method in _BEFORE_UPDATE:
            layers.append(training.overflows.before_update)
        elif method in _AFTER_UPDATE:
            layers.append(training.overflows.after_update)
        elif method == "on_train_batch_start":
            layers.append(training.overflows.before_step)
        return layers

    def _call(self, call: HookCall) -> Any:
        hook = call.hook
        if hook.method in _HOLD_THE_STEP:
            return hook.function(*call.args, **call.kwargs)
        if hook.method in _BATCH_ENDS:
            call.args = self._handed_on.outputs_for(hook, call.args, 0 if hook.owner is self._model else 2)
        return self._dtypes.run(call)

    def _around_update(self, call: HookCall, run: _Call) -> Any:
        """Leave the step inside the hook alone. Under any dispatch mode a few ops get another backward formula."""
        strategy = self._trainer.strategy
        with patched(strategy, optimizer_step=without(Following)(strategy.optimizer_step)):
            return run()


class _Wrapper:
    """Stands among the attributes of the hook's owner. A copy or a pickle of the owner gets the plain hook."""

    def __init__(self, hook: Hook, call: Callable[..., Any], layers: list[_Layer]) -> None:
        self.__wrapped__ = hook.function
        self.__signature__ = inspect.signature(hook.function)
        self._hook = hook
        self._call = call
        self._layers = layers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hook = self._hook
        hook.calls += 1
        call = HookCall(hook, args, kwargs)
        run: _Call = functools.partial(self._call, call)
        for layer in self._layers:
            run = functools.partial(layer, call, run)
        return run()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)
