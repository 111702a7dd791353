"""A LightningModule's `training_step` as a `Step`, and muting Lightning for the length of a replay."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.loggers import loggers_muted
from lightning_amp_guard._guard.step import Call, Replay, Step
from lightning_amp_guard._ops.sites import boundary
from lightning_amp_guard._utils.patches import patched


def why_unreplayable(step: Callable[..., Any]) -> str | None:
    """Return why a step method can never be run again, or None if it can."""
    return "it takes dataloader_iter, so its batches are not known" if private.takes_iterator(step) else None


def around_backward(device: torch.device, *, promoted: bool) -> contextlib.AbstractContextManager[Any]:
    """Under manual optimization Lightning runs backward inside autocast, which would undo a promotion.

    Until there is one, that is left as it is, so that a healthy run equals 16-mixed.
    """
    return torch.autocast(device.type, enabled=False) if promoted else contextlib.nullcontext()


def retaining(model: LightningModule, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of a backward pass that frees no graph, if the model's `backward` takes any."""
    return options | {"retain_graph": True} if inspect.getfullargspec(model.backward).varkw else options


def training_step_of(model: LightningModule, closure_for: Callable[[Call], Any] | None = None, **more: Any) -> Step:
    """Return the step that the model's Trainer would run, with `more` of the fields of a `Step`.

    Under automatic optimization it calls Lightning's closure, which `closure_for` gives if the run is a real one.
    """
    trainer, manual = model.trainer, not model.automatic_optimization
    training_step = trainer.strategy.training_step

    @boundary
    def call(call: Call) -> Any:
        if manual:
            return training_step(*call.arguments)
        return (closure_for(call) if closure_for else private.make_closure(trainer, call.arguments))()

    return Step(
        call,
        functools.partial(muted, model),
        unreplayable=why_unreplayable(model.training_step),
        optimizers=lambda: trainer.strategy.optimizers,
        manual=manual,
        **more,
    )


@contextlib.contextmanager
def muted(model: LightningModule, replay: Replay) -> Iterator[None]:
    """A context in which a step reaches no callback, optimizer or DDP wrapper, and reports to `replay`."""

    def backward(loss: Tensor, _optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        options = retaining(model, kwargs) if replay.recorder.retains_graph else kwargs
        with around_backward(loss.device, promoted=bool(replay.recorder.plan)):
            return replay.backward(loss, lambda scaled: model.backward(scaled, *args, **options))

    def optimizer_step(optimizer: Optimizer, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        result = closure()
        replay.commit(optimizer)
        return result

    with (
        logs_muted(model, replay.logged),
        private.bare_steps(model.trainer),
        patched(model.trainer.strategy, backward=backward, optimizer_step=optimizer_step),
        patched(model, clip_gradients=ignore),
    ):
        yield


@contextlib.contextmanager
def logs_muted(model: LightningModule, logged: list[Any]) -> Iterator[None]:
    """A context in which what the module logs goes into `logged`, and nowhere else."""

    def log(name: str, value: Any, *_: Any, **__: Any) -> None:
        logged.append(value)

    with loggers_muted(model.trainer), patched(model, log=log, print=ignore):
        yield


def ignore(*_: Any, **__: Any) -> None:
    """Take the place of a method that must do nothing."""
