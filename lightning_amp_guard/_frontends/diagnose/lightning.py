"""Running a step of a LightningModule with no call of `fit`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.diagnose.function import StepError, UserFunction, keeping_modes
from lightning_amp_guard._frontends.outer_state import AroundModule
from lightning_amp_guard._frontends.steps import logs_muted, training_step_of, why_unreplayable
from lightning_amp_guard._guard.step import Replay
from lightning_amp_guard._incident import listing
from lightning_amp_guard._ops.mode import BeforeWrite, OpMode
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._rollback.batches import Batch
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.patches import patched, silenced

_STEPS = {
    "training_step": ("training", "fit", "on_fit_start", "on_train_start", "on_train_epoch_start"),
    "validation_step": ("validating", "validate", "on_validation_start", "on_validation_epoch_start"),
    "test_step": ("testing", "test", "on_test_start", "on_test_epoch_start"),
    "predict_step": ("predicting", "predict", "on_predict_start", "on_predict_epoch_start"),
}
"""The Trainer's flag, the stage that `setup` is told of, and the hooks that follow it before the first batch."""
_RUN_LENGTH = 1000
"""The length of the run that a scheduler or a step is told of."""
_REMEDY = "Pass a function that returns the loss, as diagnose(module, function, batch), or call it after a short fit."


def trainer_package(model: nn.Module) -> str | None:
    """Return the namespace whose Trainer takes `model`, if it is a LightningModule."""
    classes = {package: private.find(package, "core:LightningModule") for package in private.NAMESPACES}
    return next((package for package, cls in classes.items() if cls and isinstance(model, cls)), None)


def default_step(model: Any) -> Any:
    """Return the first step method that the module overrides, or else `predict_step`."""
    return getattr(model, next(iter(_overridden(model, _STEPS)), "predict_step"))


def start_hooks(given: UserFunction) -> list[str]:
    """Return the hooks before a first batch that the module overrides. None are left if a Trainer has run them."""
    _, _, *starts = _STEPS[_step_name(given) or "training_step"]
    return [] if _has_trainer(given.model) else _overridden(given.model, ["setup", "configure_model", *starts])


def connect(stack: contextlib.ExitStack, given: UserFunction, hooks: list[str]) -> None:
    """Set the LightningModule up as a Trainer would for this step, until `stack` closes.

    A module with no Trainer gets one that never runs, and its `hooks` are called. This updates `given` in place: its
    `step`, `around`, `arguments`, and the words for the report.
    """
    model, device, dtype, name = given.model, given.device, given.options.dtype, _step_name(given)
    if name is not None:
        given.method, given.vocabulary = name, Vocabulary("the LightningModule", True)
        if not given.arguments:
            raise TypeError(f"diagnose needs a batch for {name}, such as next(iter(loader)).")
        if why_unreplayable(given.function):
            raise MisuseError(f"{name} takes dataloader_iter. Pass a function of one batch in its place.")
    if hooks:
        given.caveats.clear()
        given.notes.append(f"the step needs {listing(hooks)}, which ran first; what that did to the module is undone")
    flag, stage, *_ = _STEPS[name or "training_step"]
    manual, has_trainer = name == "training_step" and not model.automatic_optimization, _has_trainer(model)

    # The module's hooks run outside the replays, and may draw, or change the module or the batch.
    before = ModelState(model).deep_snapshot(device)
    stack.callback(before.restore)
    stack.callback(Batch(given.arguments, edited=True).fresh)
    stack.enter_context(keeping_modes(model))
    if not has_trainer:
        stack.callback(setattr, model, "trainer", None)
        _give_trainer(model)
    trainer = model.trainer
    autocast = functools.partial(torch.autocast, device.type, dtype)
    precision = "16-mixed" if dtype == torch.float16 else "bf16-mixed"
    stack.enter_context(patched(trainer.precision_plugin, forward_context=autocast, precision=precision))
    stack.enter_context(patched(trainer.state, stage=trainer.state.stage))
    setattr(trainer, flag, True)
    with silenced(), logs_muted(model, []), OpMode(BeforeWrite(before.before_write)):
        if not has_trainer:
            _start(given, stage, hooks, manual=manual)
        if name is not None:
            given.arguments = _arguments_for(given, *given.arguments)

    @contextlib.contextmanager
    def muted(replay: Replay) -> Iterator[None]:
        """As `Step.muted`, in the mode and with the gradients that Lightning would give this step."""
        if name not in (None, "training_step"):
            model.eval()
        gradients = torch.is_grad_enabled() if name is None else name == "training_step"
        with given.reporting_to(replay), logs_muted(model, replay.logged), torch.set_grad_enabled(gradients):
            yield

    given.step = training_step_of(model) if manual else replace(given.step, muted=muted)
    given.around = AroundModule(model, given.options.state, with_logs=False)


def _step_name(given: UserFunction) -> str | None:
    """Return which of the module's step methods the function is, if any."""
    return next((name for name in _STEPS if given.function == getattr(given.model, name)), None)


def _give_trainer(model: Any) -> None:
    """Connect the module to a Trainer that never runs, for steps that log or ask about the run."""
    package = trainer_package(model) or ""
    with silenced(), contextlib.ExitStack() as stack:
        # A new Trainer would announce the hardware that it has found.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.root.manager.disable, logging.WARNING))
        model.trainer = private.find(package, "trainer:Trainer")(
            accelerator="cpu",
            devices=1,
            max_epochs=-1,
            max_steps=_RUN_LENGTH,
            logger=private.find(package, "loggers.logger:DummyLogger")(),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    model.trainer.strategy.connect(model)


def _start(given: UserFunction, stage: str, hooks: list[str], *, manual: bool) -> None:
    """Do what comes before a run's first batch: call those of the module's `hooks`, and set up its optimizers."""
    model = given.model
    if "setup" in hooks:
        _run_hook(model, "setup", stage)
    if "configure_model" in hooks:
        _run_hook(model, "configure_model")
    try:
        if stage == "fit":
            model.trainer.strategy.setup_optimizers(model.trainer)
    except Exception as error:  # Most steps never ask for them.
        raise_if_interrupt(error)
        if manual:
            raise StepError(f"Outside fit, configure_optimizers raised {error!r}. {_REMEDY}") from error
        given.caveats.append(f"It has no optimizers, as configure_optimizers raised {error!r:.200}.")
    for name in hooks:
        if name.startswith("on_"):
            _run_hook(model, name)


def _run_hook(model: Any, name: str, *arguments: Any) -> Any:
    """Return what one of the module's hooks gives, or raise `StepError` if it needs a real run."""
    try:
        return getattr(model, name)(*arguments)
    except Exception as error:
        raise_if_interrupt(error)
        raise StepError(f"Outside a run, {name} raised {error!r}. {_REMEDY}") from error


def _arguments_for(given: UserFunction, batch: Any) -> tuple[Any, ...]:
    """Return the batch as the module's own hooks hand it on, and 0 for each index that the step asks for."""
    batch = _run_hook(given.model, "on_before_batch_transfer", batch, 0)
    batch = _run_hook(given.model, "transfer_batch_to_device", batch, given.device, 0)
    batch = _run_hook(given.model, "on_after_batch_transfer", batch, 0)
    _, *others = inspect.signature(given.function).parameters.values()
    asked = [p for p in others if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD, p.VAR_POSITIONAL)]
    return batch, *(0 for index, p in enumerate(asked) if not index or p.default is p.empty)


def _overridden(model: nn.Module, names: Iterable[str]) -> list[str]:
    """Return those of the methods `names` that the user's class defines."""
    return [name for name in names if getattr(model, name) and not is_framework(getattr(type(model), name).__module__)]


def _has_trainer(model: Any) -> bool:
    """Return whether the module is attached to a Trainer. Raise if Fabric has set it up."""
    if model.fabric is not None:
        raise MisuseError("This module has been set up by Fabric. Call diagnose before fabric.setup.")
    try:
        return model.trainer.lightning_module is model
    except RuntimeError as error:
        raise_if_interrupt(error)
        return False
