"""A LightningModule's `training_step` as a `Step`, and muting Lightning for the length of a replay."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._frontends import private
from lightning_amp_guard._guard.step import Call, Replay, Step
from lightning_amp_guard._tracing.sites import boundary
from lightning_amp_guard._utils.patches import patched


def why_unreplayable(step: Callable[..., Any]) -> str | None:
    takes_iterator = callable(step) and is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
    return "it takes dataloader_iter, so its batches are not known" if takes_iterator else None


def around_backward(device: torch.device, *, promoted: bool) -> contextlib.AbstractContextManager[Any]:
    """Under manual optimization Lightning runs backward inside autocast, which would undo a promotion.

    Until there is one, that is left as it is, so that a healthy run equals 16-mixed.
    """
    return torch.autocast(device.type, enabled=False) if promoted else contextlib.nullcontext()


def retaining(model: LightningModule, options: dict[str, Any]) -> dict[str, Any]:
    """The options of a backward pass that frees no graph, if the model's `backward` takes any."""
    return options | {"retain_graph": True} if inspect.getfullargspec(model.backward).varkw else options


def training_step_of(model: LightningModule, closure_for: Callable[[Call], Any] | None = None) -> Step:
    """Return the step that the model's Trainer would run.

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
        patched(model, clip_gradients=_ignore),
    ):
        yield


@contextlib.contextmanager
def logs_muted(model: LightningModule, logged: list[Any]) -> Iterator[None]:
    """A context in which what the module logs goes into `logged`, and nowhere else."""

    def log(name: str, value: Any, *_: Any, **__: Any) -> None:
        logged.append(value)

    with loggers_muted(model.trainer), patched(model, log=log, print=_ignore):
        yield


@contextlib.contextmanager
def loggers_muted(trainer: Trainer) -> Iterator[None]:
    loggers = trainer.loggers
    trainer.loggers = [_Silenced(logger) for logger in loggers]  # type: ignore[misc]
    try:
        yield
    finally:
        trainer.loggers = loggers


class _Silenced:
    """A logger that tells its names and folders, and of which all else is a sink."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._wrapped, name)
        return value if isinstance(value, (str, int, float, os.PathLike, type(None))) else _Sink(value)


class _Sink(_Silenced):
    """Takes any call, index, assignment or `with`, and does nothing."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if hasattr(self._wrapped, name) and self._wrapped is not None else _Sink(None)

    def _more(self, *_: Any, **__: Any) -> _Sink:
        return _Sink(None)

    def _nothing(self, *_: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    __call__ = __getitem__ = __enter__ = __iadd__ = _more
    __setitem__ = __delitem__ = __exit__ = _nothing


def _ignore(*_: Any, **__: Any) -> None:
    pass
