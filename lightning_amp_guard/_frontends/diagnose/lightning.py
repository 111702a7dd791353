"""Running a step of a LightningModule with no call of `fit`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.diagnose.function import FunctionStep, StepError, keeping_modes
from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._frontends.outer_state import AroundModule
from lightning_amp_guard._frontends.steps import logs_muted, training_step_of, why_unreplayable
from lightning_amp_guard._guard.step import Replay
from lightning_amp_guard._incident import listing
from lightning_amp_guard._ops.mode import BeforeWrite, OpMode
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls
from lightning_amp_guard._rollback.batches import Batch
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.patches import patched, silenced

_FLAGS = dict(zip(private.STEP_NAMES, ("training", "validating", "testing", "predicting"), strict=True))
_HOOKS = {
    "training_step": ("fit", "on_fit_start", "on_train_start", "on_train_epoch_start"),
    "validation_step": ("validate", "on_validation_start", "on_validation_epoch_start"),
    "test_step": ("test", "on_test_start", "on_test_epoch_start"),
    "predict_step": ("predict", "on_predict_start", "on_predict_epoch_start"),
}
"""The stage that `setup` is told of, and the hooks that follow it before the first batch."""
_STEPS = 1000
"""The length of the run that a scheduler or a step is told of."""
_REMEDY = "Pass a function that returns the loss, as diagnose(module, function, batch), or call it after a short fit."


def trainer_package(model: nn.Module) -> str | None:
    """Return the namespace whose Trainer takes `model`, if it is a LightningModule."""
    classes = {package: private.find(package, "core:LightningModule") for package in private.NAMESPACES}
    return next((package for package, cls in classes.items() if cls and isinstance(model, cls)), None)


class ModuleStep(FunctionStep, AroundModule):
    """A step method, or any function of the module. If it has no Trainer, it is lent one that never runs."""

    model: Any

    def __init__(self, function: Any, arguments: tuple[Any, ...], backend: Backend, options: Options) -> None:
        model: Any = backend.root
        if function is None:
            own = _overridden(model, _FLAGS)
            function = getattr(model, own[0] if own else "predict_step")
        super().__init__(function, arguments, backend, options)
        self._step_name = next((name for name in _FLAGS if function == getattr(model, name)), None)
        if self._step_name is not None:
            self.method = self._step_name
            self.vocabulary = self.vocabulary._replace(root="the LightningModule", root_is_module=True)
            if not arguments:
                raise TypeError(f"diagnose needs a batch for {self._step_name}, such as next(iter(loader)).")
            if why_unreplayable(function):
                raise MisuseError(
                    f"{self._step_name} takes dataloader_iter. Pass a function of one batch in its place."
                )
        self._manual = self._step_name == "training_step" and not model.automatic_optimization
        self.backward_methods = ["manual_backward"] if self._manual else []
        self._given = arguments
        self._hooks: list[str] = []

    def add_hooks(self) -> bool:
        """Have the next diagnosis begin with the hooks that precede a first batch. Returns whether there are any."""
        _, *starts = _HOOKS[self._step_name or "training_step"]
        hooks = _overridden(self.model, ["setup", "configure_model", *starts])
        if not hooks or _has_trainer(self.model):
            return False
        self._hooks, self.caveats = hooks, []
        self.notes.append(f"the step needs {listing(hooks)}, which ran first; what that did to the module is undone")
        return True

    def roots(self) -> Any:
        return {**AroundModule.roots(self), **super().roots()}

    replay_roots = FunctionStep.replay_roots  # The data and the callbacks are left out.

    def prepare(self, stack: contextlib.ExitStack) -> None:
        model, lends = self.model, not _has_trainer(self.model)
        super().prepare(stack)
        # The module's hooks run outside the replays, and may draw, or change the module or the batch.
        before = ModelState(model).snapshot(self.device, deep=True)
        stack.callback(before.restore)
        stack.callback(Batch(self._given, edited=True).fresh)
        stack.enter_context(keeping_modes(model))
        if lends:
            stack.callback(setattr, model, "trainer", None)
            self._lend_trainer()
        trainer = model.trainer
        autocast = functools.partial(torch.autocast, self.device.type, self.dtype)
        precision = "16-mixed" if self.dtype == torch.float16 else "bf16-mixed"
        stack.enter_context(patched(trainer.precision_plugin, forward_context=autocast, precision=precision))
        stack.enter_context(patched(trainer.state, stage=trainer.state.stage))
        setattr(trainer, _FLAGS[self._step_name or "training_step"], True)
        with silenced(), logs_muted(model, []), OpMode(BeforeWrite(before.before_write)):
            if lends:
                self._start()
            if self._step_name is not None:
                self.arguments = self._arguments_for(*self._given)
        AroundModule.__init__(self, model, self.stateful, with_logs=False)

    def _lend_trainer(self) -> None:
        """Connect the module to a Trainer that never runs, for steps that log or ask about the run."""
        package = trainer_package(self.model) or ""
        with silenced(), contextlib.ExitStack() as stack:
            # A new Trainer would announce the hardware that it has found.
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(max(logging.root.manager.disable, logging.WARNING))
            trainer = private.find(package, "trainer:Trainer")(
                accelerator="cpu",
                devices=1,
                max_epochs=-1,
                max_steps=_STEPS,
                logger=private.find(package, "loggers.logger:DummyLogger")(),
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
        trainer.strategy.connect(self.model)
        self.model.trainer = trainer

    def _start(self) -> None:
        """Do what comes before a run's first batch."""
        model, (stage, *starts) = self.model, _HOOKS[self._step_name or "training_step"]
        if "setup" in self._hooks:
            self._run_hook("setup", stage)
        if "configure_model" in self._hooks:
            self._run_hook("configure_model")
        try:
            if stage == "fit":
                model.trainer.strategy.setup_optimizers(model.trainer)
        except Exception as error:  # Most steps never ask for them.
            raise_if_interrupt(error)
            if self._manual:
                raise StepError(f"Outside fit, configure_optimizers raised {error!r}. {_REMEDY}") from error
            self.caveats.append(f"It has no optimizers, as configure_optimizers raised {error!r:.200}.")
        for name in self._hooks:
            if name in starts:
                self._run_hook(name)

    def _run_hook(self, name: str, *arguments: Any) -> Any:
        try:
            return getattr(self.model, name)(*arguments)
        except Exception as error:
            raise_if_interrupt(error)
            raise StepError(f"Outside a run, {name} raised {error!r}. {_REMEDY}") from error

    def run(self, calls: Calls, recorder: Recorder, start: Snapshot, logged: Sequence[Any] = ()) -> None:
        if self._manual:
            Replay(training_step_of(self.model), start)(calls, recorder)
            return
        if self._step_name not in (None, "training_step"):
            self.model.eval()
        values: list[Any] = []
        gradients = torch.is_grad_enabled() if self._step_name is None else self._step_name == "training_step"
        with logs_muted(self.model, values), torch.set_grad_enabled(gradients):
            super().run(calls, recorder, start, values)

    def _arguments_for(self, batch: Any) -> tuple[Any, ...]:
        """Return the batch as the module's own hooks hand it on, and 0 for each index that the step asks for."""
        batch = self._run_hook("on_before_batch_transfer", batch, 0)
        batch = self._run_hook("transfer_batch_to_device", batch, self.device, 0)
        batch = self._run_hook("on_after_batch_transfer", batch, 0)
        _, *others = inspect.signature(self.function).parameters.values()
        asked = [p for p in others if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD, p.VAR_POSITIONAL)]
        return batch, *(0 for index, p in enumerate(asked) if not index or p.default is p.empty)


def _overridden(model: nn.Module, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(model, name) and not is_framework(getattr(type(model), name).__module__)]


def _has_trainer(model: Any) -> bool:
    if model.fabric is not None:
        raise MisuseError("This module has been set up by Fabric. Call diagnose before fabric.setup.")
    try:
        return model.trainer.lightning_module is model
    except RuntimeError as error:
        raise_if_interrupt(error)
        return False
