"""A LightningModule's steps as they are replayed: with no callbacks, no logging and no optimizer."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._tracing.sites import boundary
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tensors import weights_of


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


def _backward(model: LightningModule, recorder: Recorder, loss: Tensor, *args: Any, **kwargs: Any) -> None:
    options = retaining(model, kwargs) if recorder.retains_graph else kwargs
    recorder.backward(loss, lambda scaled: model.backward(scaled, *args, **options))


def replay_automatic(model: LightningModule, calls: Calls, recorder: Recorder) -> None:
    """One accumulation window under automatic optimization. Its parts are the micro-batches."""

    def run(arguments: tuple[Any, ...]) -> None:
        logged: list[Any] = []
        with muted(model, logged):
            output = _run_step(model, "training_step", arguments)
            loss = output if output is None or isinstance(output, Tensor) else output["loss"]
            recorder.keep_extras(logged, "a logged value")
            if loss is not None:
                _backward(model, recorder, loss / model.trainer.accumulate_grad_batches)

    recorder.accumulate(calls, run, weights_of(*model.trainer.optimizers))


def replay_manual(
    model: LightningModule,
    calls: Calls,
    recorder: Recorder,
    hand_over: Callable[[Sequence[Optimizer]], None] = lambda _: None,
) -> None:
    """Steps under manual optimization. Its parts are the calls to an optimizer's `step`, which change nothing.

    `hand_over` is told whenever it changes which optimizers' fresh gradients the step's own code has.
    """
    trainer, parts, unstepped = model.trainer, 0, list[Optimizer]()

    def backward(loss: Tensor, _optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        hand_over([])
        with around_backward(loss.device, promoted=bool(recorder.plan)):
            _backward(model, recorder, loss, *args, **kwargs)
        unstepped[:] = trainer.optimizers
        hand_over(unstepped)
        return loss.detach()

    def optimizer_step(optimizer: Optimizer, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        nonlocal parts
        result = closure()
        hand_over([])
        recorder.check_gradients(weights_of(optimizer), parts)
        recorder.keep_gradients(weights_of(optimizer))
        parts += 1
        unstepped[:] = [other for other in unstepped if other is not optimizer]
        hand_over(unstepped)
        return result

    logged: list[Any] = []
    for arguments in calls:
        with (
            muted(model, logged),
            patched(trainer.strategy, backward=backward, optimizer_step=optimizer_step),
            patched(model, clip_gradients=_ignore),
        ):
            _run_step(model, "training_step", arguments)
        hand_over([])
    recorder.keep_extras(logged, "a logged value")
    if not parts:  # The step only accumulates gradients for a later one.
        recorder.check_gradients(model.parameters(), 0)
        recorder.keep_gradients(model.parameters())


def replay_evaluation(model: LightningModule, name: str, start: Snapshot, calls: Calls, recorder: Recorder) -> None:
    """One validation, test or prediction step. Its results are what it returns, logs and stores."""
    logged: list[Any] = []
    with muted(model, logged):
        outputs = [_run_step(model, name, arguments) for arguments in calls]
    recorder.keep_outputs([outputs, logged], start)


@boundary
def _run_step(model: LightningModule, name: str, arguments: tuple[Any, ...]) -> Any:
    with model.trainer.precision_plugin.forward_context():
        return getattr(model, name)(*arguments)


@contextlib.contextmanager
def muted(model: LightningModule, logged: list[Any]) -> Iterator[None]:
    """Collect what the step logs instead of logging it."""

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
