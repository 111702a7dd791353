"""A LightningModule's steps as they are replayed: with no callbacks, no logging and no optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_amp_guard.base.patches import patched
from lightning_amp_guard.base.tensors import weights_of
from lightning_amp_guard.replay.outcome import ReplayError
from lightning_amp_guard.replay.recorder import Recorder
from lightning_amp_guard.replay.replayer import Calls
from lightning_amp_guard.rollback.snapshot import Snapshot
from lightning_amp_guard.tracing.sites import boundary


def why_unreplayable(step: Callable[..., Any]) -> str | None:
    takes_iterator = is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
    return "it takes dataloader_iter, so its batches are not known" if takes_iterator else None


def around_backward(device: torch.device, *, promoted: bool) -> contextlib.AbstractContextManager[Any]:
    """Under manual optimization Lightning runs backward inside autocast, which would undo a promotion.

    Until there is one, that is left as it is, so that a healthy run equals 16-mixed.
    """
    return torch.autocast(device.type, enabled=False) if promoted else contextlib.nullcontext()


def replay_automatic(model: LightningModule, calls: Calls, recorder: Recorder) -> None:
    """One accumulation window under automatic optimization. Its parts are the micro-batches."""

    def run(arguments: tuple[Any, ...]) -> None:
        logged: list[Any] = []
        with _muted(model, logged):
            output = _run_step(model, "training_step", arguments)
            loss = output if output is None or isinstance(output, Tensor) else output["loss"]
            recorder.keep_extras(logged, "a logged value")
            if loss is not None:
                recorder.backward(loss / model.trainer.accumulate_grad_batches, model.backward)

    recorder.accumulate(calls, run, weights_of(*model.trainer.optimizers))


def replay_manual(model: LightningModule, calls: Calls, recorder: Recorder) -> None:
    """Steps under manual optimization. Its parts are the calls to an optimizer's `step`, which change nothing."""
    trainer, parts = model.trainer, 0

    def backward(loss: Tensor, _optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        with around_backward(loss.device, promoted=bool(recorder.plan)):
            recorder.backward(loss, lambda scaled: model.backward(scaled, *args, **kwargs))
        return loss.detach()

    def optimizer_step(optimizer: Optimizer, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        nonlocal parts
        result = closure()
        recorder.check_gradients(weights_of(optimizer), parts)
        recorder.keep_gradients(weights_of(optimizer))
        parts += 1
        return result

    logged: list[Any] = []
    for arguments in calls:
        with (
            _muted(model, logged),
            patched(trainer.strategy, backward=backward, optimizer_step=optimizer_step),
            patched(model, clip_gradients=_ignore),
        ):
            _run_step(model, "training_step", arguments)
    recorder.keep_extras(logged, "a logged value")
    if not parts:  # The step only accumulates gradients for a later one.
        recorder.check_gradients(model.parameters(), 0)
        recorder.keep_gradients(model.parameters())


def replay_evaluation(model: LightningModule, name: str, start: Snapshot, calls: Calls, recorder: Recorder) -> None:
    """One validation, test or prediction step. Its results are what it returns, logs and stores."""
    logged: list[Any] = []
    with _muted(model, logged):
        outputs = [_run_step(model, name, arguments) for arguments in calls]
    recorder.keep_outputs([outputs, logged], start)


@boundary
def _run_step(model: LightningModule, name: str, arguments: tuple[Any, ...]) -> Any:
    with model.trainer.precision_plugin.forward_context():
        return getattr(model, name)(*arguments)


@contextlib.contextmanager
def _muted(model: LightningModule, logged: list[Any]) -> Iterator[None]:
    """Collect what the step logs instead of logging it, and let no optimizer move the model's weights."""

    def log(name: str, value: Any, *_: Any, **__: Any) -> None:
        logged.append(value)

    def refuse(optimizer: Optimizer, *_: Any) -> None:
        if not set(map(id, model.parameters())).isdisjoint(map(id, weights_of(optimizer))):
            raise ReplayError("it steps an optimizer that does not come from self.optimizers()")

    trainer = model.trainer
    loggers = trainer.loggers
    trainer.loggers = [_Silenced(logger) for logger in loggers]  # type: ignore[misc]
    try:
        with patched(model, log=log, print=_ignore), register_optimizer_step_pre_hook(refuse):
            yield
    finally:
        trainer.loggers = loggers


class _Silenced:
    """A logger or its experiment, with the methods that write switched off."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._wrapped, name)
        if name == "experiment":
            return _Silenced(value)
        return _ignore if callable(value) and name.startswith(("log", "add_", "save")) else value


def _ignore(*_: Any, **__: Any) -> None:
    pass
