"""`TrainerGuard`, which stands between a Hugging Face Trainer and its own methods."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._frontends.hugging_face.accelerator import CommittedScaler, bare_optimizer, forward_under_plan
from lightning_amp_guard._frontends.hugging_face.reporting import writers_of
from lightning_amp_guard._frontends.hugging_face.steps import AroundTrainer, TrainingSteps, fields_of_step
from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._frontends.loop.parts import Closing, LoopParts
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._plan import PLAN_FILE, part_of
from lightning_amp_guard._plan.attachment import Attachment
from lightning_amp_guard._plan.paths import unwrapped
from lightning_amp_guard._plan.weights import modules_training_in
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._utils.patches import patched

VOCABULARY = Vocabulary("the step", False, "guard_trainer(trainer, ", "guard", "fp16=True")


class TrainerGuard(Closing):
    """What `guard_trainer` returns. Until `close()` it shadows methods on the instances, so overrides still run."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._modules, accelerator = trainer, _modules_of(trainer, options), trainer.accelerator
        backend = Backend("guard_trainer", self._modules.get("", self._modules))
        around, size = AroundTrainer(trainer, options.state), accelerator.num_processes
        self._parts = parts = LoopParts(backend, options, VOCABULARY, size, around=around, device=trainer.args.device)
        self._run, self._guard, self._monitors, self._stack = parts.run, parts.guard, parts.monitors, parts.stack
        self._guard_state, self._scaler = parts.run.guard_state, CommittedScaler(parts)
        self._steps: TrainingSteps | None = None
        self._evaluations: dict[str, Step] = {}
        self._stage, self._evaluated = "validate", trainer.model
        self._forwards: dict[str, Any] = {}
        self._own_training_step = trainer.training_step
        self._monitors.open(self._run, [], None, trainer.args.output_dir)

        # On a CPU Accelerate ignores fp16=True, and leaves `native_amp` off.
        self._stack.enter_context(patched(accelerator, scaler=self._scaler, native_amp=True))
        self._patch(accelerator, self._prepare_model)
        self._patch(trainer, self._train, self._training_step, self._save_model)
        self._patch(trainer, self._evaluation_loop, self._prediction_step)
        self._patch(trainer.callback_handler, self._on_train_begin, self._on_train_end)
        for path, module in self._modules.items():
            if module in accelerator._models and "_original_forward" not in vars(module):  # Prepared, with no autocast.
                self._put_under_autocast(path)
        trainer.optimizer = bare_optimizer(trainer.optimizer)  # A wrapper keeps the scaler that it was made with.

    def guards(self, trainer: Any) -> bool:
        """Return whether this is the open guard of `trainer`."""
        return trainer.accelerator.scaler is self._scaler

    def state_dict(self) -> dict[str, Any]:
        """Return plain data: the plan, the incidents and the loss scale. Each checkpoint holds it."""
        return self._parts.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up what `state_dict` gave. `resume_from_checkpoint` does this by itself."""
        self._parts.load_state_dict(state)

    def close(self) -> None:
        """Give the trainer its methods back, and take the plan and autocast off the model. Results stay readable."""
        if self.guards(self._trainer):
            self._run.attachment.attach(None)
            self._stack.close()
            self._trainer.optimizer = bare_optimizer(self._trainer.optimizer)

    def _patch(self, owner: Any, *methods: Callable[..., Any]) -> None:
        """Put each method in the place of the owner's of that name, which it gets as its first argument."""
        for method in methods:
            original = getattr(owner, name := method.__name__.lstrip("_"))
            shadow = functools.wraps(original)(functools.partial(method, original))
            self._stack.enter_context(patched(owner, **{name: shadow}))

    def _put_under_autocast(self, path: str) -> None:
        """Have the `forward` of the module at `path` run under autocast and the plan, unless it does."""
        module = self._modules[path]
        self._run.attachment.attach(None)
        if module.forward is not self._forwards.get(path):
            self._forwards[path] = forward_under_plan(self._guard, path, module)
            self._stack.enter_context(patched(module, forward=self._forwards[path]))

    def _prepare_model(self, prepare: Any, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """Wrap `prepare_model`, so that a guarded module gets the guard's autocast and not Accelerate's."""
        paths = [path for path, module in self._modules.items() if module is unwrapped(model)]
        for path in paths:  # The trainer may have replaced `forward` since.
            self._put_under_autocast(path)
        with patched(self._trainer.accelerator, native_amp=not paths):
            return prepare(model, *args, **kwargs)

    def _train(self, train: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap `train`: load the guard's part of any checkpoint first, and end the logs however training ends."""
        from transformers.trainer import SCALER_NAME
        from transformers.trainer_utils import get_last_checkpoint

        folder = args[0] if args else kwargs.get("resume_from_checkpoint")
        folder = get_last_checkpoint(self._trainer.args.output_dir) if folder is True else folder
        # The trainer loads this too, but after the weights, some of which the saved run may have stored in fp32.
        if folder and os.path.isfile(file := os.path.join(folder, SCALER_NAME)):
            self._scaler.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        with self._run.emulating():
            try:
                return train(*args, **kwargs)
            finally:
                self._end_training()

    def _on_train_begin(self, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the callbacks, and then set up the guard's step, as the model is wrapped by now."""
        control = callbacks(*args, **kwargs)
        self._steps = TrainingSteps(self._parts, self._trainer, self._own_training_step)
        self._open_logs()
        return control

    def _on_train_end(self, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
        """Check the weights and end the logs, and then run the callbacks. A collective."""
        self._run.now = self._trainer.state.global_step
        self._guard.check_weights(self._run.ranks)
        self._end_training()
        return callbacks(*args, **kwargs)

    def _open_logs(self) -> None:
        self._monitors.open(self._run, writers_of(self._trainer), None, self._trainer.args.output_dir)

    def _end_training(self) -> None:
        """Close any open window, print the summary and close the logs. A second call does nothing."""
        steps, self._steps = self._steps, None
        if steps is not None:
            if steps.training.outputs:  # Training has stopped within a window.
                steps.training.close()
            self._monitors.on_replay()
            self._run.summarize()
            self._monitors.close()

    def _training_step(self, step: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Wrap `training_step`, which is guarded only during `train`. Call it on all ranks."""
        if self._steps is None:
            return step(model, *args, **kwargs)
        loss = self._steps(*args, kwargs)
        self._monitors.after_batch()
        return loss

    def _evaluation_loop(self, loop: Any, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        """Wrap `evaluation_loop`: note the stage, and outside training open the logs and the emulation."""
        self._stage = "predict" if description == "Prediction" else "validate"
        if self._steps is not None:
            return loop(dataloader, description, *args, **kwargs)
        self._open_logs()
        if self._trainer.args.fp16_full_eval or self._trainer.args.bf16_full_eval:
            # The trainer is about to cast the weights, and regions know which were in 16 bits when they were made.
            self._run.attachment.attach(None)
            self._run.attachment = Attachment(self._run.model)
        with self._run.emulating():
            return loop(dataloader, description, *args, **kwargs)

    def _prediction_step(self, step: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Wrap `prediction_step` as an evaluation step of the guard's, and return its output."""
        stage, parallel = self._stage, self._parts.parallel
        if stage not in self._evaluations:
            method = lambda *args, **kwargs: step(self._evaluated, *args, **kwargs)  # noqa: E731
            fields = fields_of_step(self._guard, self._trainer, method, parallel)
            self._evaluations[stage] = Step(**fields, stage=stage, ranks=self._run.ranks)
        self._evaluated = model
        self._run.now = self._trainer.state.global_step
        return self._guard.evaluate(self._evaluations[stage], (*args, kwargs))

    def _save_model(self, save: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Wrap `save_model`, so that the plan is saved beside the model."""
        if self._trainer.args.should_save:  # Before the model, since saving that may upload the folder.
            folder = self._trainer.args.output_dir if output_dir is None else output_dir
            os.makedirs(folder, exist_ok=True)
            plan = self.plan if "" in self._modules else part_of(self.plan, "model")
            plan.save(os.path.join(folder, PLAN_FILE))
        save(output_dir, *args, **kwargs)


def _modules_of(trainer: Any, options: Options) -> dict[str, nn.Module]:
    """Return the trainer's models by path: its own at `""`, or if it has a teacher or the like, each by attribute."""
    found = {unwrapped(trainer.model): "model"}
    for name, value in vars(trainer).items():
        is_other = isinstance(value, nn.Module) and not set(value.parameters()) <= set(trainer.model.parameters())
        # The guard would store half weights in fp32 if they are not frozen, though nothing trains them.
        if is_other and not modules_training_in(value, options.untrainable):
            found.setdefault(unwrapped(value), name)
    return {name if len(found) > 1 else "": module for module, name in found.items()}
