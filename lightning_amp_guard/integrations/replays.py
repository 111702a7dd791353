"""A LightningModule's steps as the engine replays them: with no hooks, no logging and no optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_amp_guard.base.patches import patched
from lightning_amp_guard.base.tree import tensors_in
from lightning_amp_guard.integrations.training_loop import around_backward, weights_of
from lightning_amp_guard.plan.regions import has_regions
from lightning_amp_guard.replay.outcome import ReplayError
from lightning_amp_guard.replay.recorder import Recorder
from lightning_amp_guard.rollback.snapshot import Snapshot

Calls = Iterator[tuple[Any, ...]]


@dataclass(frozen=True)
class AutomaticStep:
    """One accumulation window under automatic optimization. Its parts are the micro-batches."""

    model: LightningModule

    def __call__(self, calls: Calls, recorder: Recorder) -> None:
        model, trainer = self.model, self.model.trainer
        weights = weights_of(trainer.optimizers[0])
        for part, arguments in enumerate(calls):
            with _muted(model, []), torch.enable_grad():
                output = _run_step(model, "training_step", arguments)
                loss = output if output is None or isinstance(output, Tensor) else output["loss"]
                if loss is not None:
                    recorder.backward(loss / trainer.accumulate_grad_batches, model.backward)
            if not recorder.check_gradients(weights, part):
                model.zero_grad()  # So that the later micro-batches are judged on their own.
        recorder.keep_gradients(weights)


@dataclass(frozen=True)
class ManualStep:
    """Steps under manual optimization. Its parts are the calls to an optimizer's `step`, which change nothing."""

    model: LightningModule

    def __call__(self, calls: Calls, recorder: Recorder) -> None:
        model, trainer = self.model, self.model.trainer
        parts = 0

        def backward(loss: Tensor, _optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
            with around_backward(loss.device, promoted=has_regions(model)):
                recorder.backward(loss, lambda scaled: model.backward(scaled, *args, **kwargs))
            return loss.detach()

        def optimizer_step(optimizer: Optimizer, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
            nonlocal parts
            result = closure()
            recorder.check_gradients(weights_of(optimizer), parts)
            recorder.keep_gradients(weights_of(optimizer))
            parts += 1
            return result

        for arguments in calls:
            with (
                _muted(model, []),
                patched(trainer.strategy, backward=backward, optimizer_step=optimizer_step),
                patched(trainer.precision_plugin, clip_gradients=_ignore),
            ):
                _run_step(model, "training_step", arguments)
        if not parts:  # The step only accumulates gradients for a later one.
            recorder.check_gradients(model.parameters(), 0)
            recorder.keep_gradients(model.parameters())


@dataclass(frozen=True)
class EvaluationStep:
    """One validation, test or prediction step. Its results are what it returns, logs and stores."""

    model: LightningModule
    name: str
    start: Snapshot

    def __call__(self, calls: Calls, recorder: Recorder) -> None:
        logged: list[Any] = []
        with _muted(self.model, logged):
            outputs = [_run_step(self.model, self.name, arguments) for arguments in calls]
        numbers = [torch.tensor(value) if isinstance(value, float) else value for value in logged]
        stored = [new for new, old in self.start.produced() if old is None or bool(old.isfinite().all())]
        recorder.keep_outputs(tensors_in([outputs, numbers, stored]))


def _run_step(model: LightningModule, name: str, arguments: tuple[Any, ...]) -> Any:
    # The engine's walk through the frames stops at this function, which it knows by name.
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
