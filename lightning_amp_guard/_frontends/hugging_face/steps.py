"""A trainer's `training_step` and `prediction_step` as `Step`s, and the state that they reach."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard._distributed.parallel import Parallel
from lightning_amp_guard._frontends.hugging_face.accelerator import bare_optimizer
from lightning_amp_guard._frontends.loop.parts import LoopParts
from lightning_amp_guard._frontends.loop.steps import as_root
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.step import Call, Replay
from lightning_amp_guard._ops.sites import boundary
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tensors import weights_of

_DATA = ("train_dataset", "eval_dataset", "data_collator", "processing_class")
_MACHINERY = ("accelerator", "args", "callback_handler", "control", "lr_scheduler", "model_wrapped", "optimizer")


class AroundTrainer(OuterState):
    """What steps reach besides the model: the trainer's attributes, where a subclass keeps its metrics."""

    def __init__(self, trainer: Any, stateful: Sequence[Any]) -> None:
        self._trainer, self.stateful = trainer, stateful

    def logs(self) -> Sequence[dict[Any, Any]]:
        return [vars(self._trainer), vars(self._trainer.state)]  # The trainer counts in them between micro-batches.

    def optimizers(self) -> Iterable[Any]:
        return [] if self._trainer.optimizer is None else [self._trainer.optimizer]

    def roots(self) -> Mapping[str, Any]:
        return {"trainer": self._trainer}

    def distant_roots(self) -> Mapping[str, Any]:
        optimizer = self._trainer.optimizer
        return {f"trainer.optimizer.{name}": getattr(optimizer, name, None) for name in ("param_groups", "state")}

    def replay_roots(self) -> Mapping[str, Any]:
        return {"trainer.callback_handler.callbacks": self._trainer.callback_handler.callbacks}

    def managed(self) -> Iterable[Any]:
        return [getattr(self._trainer, name) for name in (*_DATA, *_MACHINERY)]


def fields_of_step(guard: Guard, trainer: Any, method: Callable[..., Any], parallel: Parallel) -> dict[str, Any]:
    """Return `call` and `muted` for the step that calls `method`. Its last argument is the keywords."""

    @boundary
    def call(call: Call) -> Any:
        *args, kwargs = call.arguments
        with patched(trainer, compute_loss=as_root(guard.plan, trainer.compute_loss)):
            return method(*args, **kwargs)

    @contextlib.contextmanager
    def muted(replay: Replay) -> Iterator[None]:
        with parallel.bypassed(), patched(trainer, log=lambda logs, *_, **__: replay.logged.extend(logs.values())):
            yield

    return {"call": call, "muted": muted}


class TrainingSteps:
    """The calls of `training_step` in one `train()`. Build it once the trainer has wrapped the model."""

    def __init__(self, parts: LoopParts, trainer: Any, training_step: Callable[..., Tensor]) -> None:
        self._parts, self._guard, self._trainer = parts, parts.guard, trainer
        self._accelerator, self._optimizer = trainer.accelerator, bare_optimizer(trainer.optimizer)
        parts.optimizers.admit(self._optimizer)
        parts.parallel = Parallel([trainer.model_wrapped], parts.run.device, trainer.accelerator.num_processes)
        method = functools.partial(training_step, trainer.model_wrapped)
        self.training = parts.add_step(
            **fields_of_step(parts.guard, trainer, method, parts.parallel),
            reducing=parts.parallel.reducing(weights_of(self._optimizer)),
            optimizers=lambda: [self._optimizer],
        )
        self._reported: list[tuple[Tensor, Tensor]] = []
        """For each earlier micro-batch of the window, its loss and what the trainer got in its place."""

    def __call__(self, *arguments: Any) -> Tensor:
        """Run a micro-batch, and commit the window if it is the last. Returns what to add to the logged loss."""
        guard, training, accelerator = self._guard, self.training, self._accelerator
        guard.run.now = self._trainer.state.global_step
        self._parts.before_window(training, *self._parts.parallel.wrappers)
        with patched(accelerator, backward=self._backward):
            losses = guard.train(training.step, arguments)
            if not training.losses and guard.run.options.dtype == torch.float16:
                self._check_for_gradients()
            if not accelerator.sync_gradients:
                training.pause()
                # The trainer would log its running mean for a NaN, which a repair could not take back.
                self._reported.append((losses[-1], losses[-1].nan_to_num(0.0, 0.0, 0.0)))
                return self._reported[-1][1]
            accelerator.scaler.applies = guard.commit(self._optimizer)
        self._parts.updates = guard.run.now + 1
        reported, self._reported = self._reported, []
        kept = [loss for loss in losses if loss is not None]
        *earlier, last = (torch.stack(kept).mean(0) if loss is None else loss for loss in losses)  # It was left out.
        for loss, (first, counted_as) in zip(earlier, reported, strict=True):
            if loss is not first or not accelerator.scaler.applies:  # It was redone, or may not be finite.
                last = last + (loss - counted_as)
        return last

    def _backward(self, loss: Tensor, **options: Any) -> None:
        count = self._accelerator.gradient_accumulation_steps
        self._guard.backward(loss / count if count > 1 else loss, lambda scaled: scaled.backward(**options))

    def _check_for_gradients(self) -> None:
        if any(weight.grad is not None for weight in weights_of(self._optimizer)):
            raise MisuseError("training_step made gradients with no loss scale. Call self.accelerator.backward(loss).")
