"""Sending the events of a Trainer's `training_step` to the guard."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.callbacks.base import Monitors
from lightning_amp_guard._frontends.steps import around_backward, ignore, training_step_of
from lightning_amp_guard._guard.closures import Closures
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.manual import ManualTraining
from lightning_amp_guard._guard.step import Call
from lightning_amp_guard._report.observations import spoiled_weights
from lightning_amp_guard._rollback.health import non_finite_weights
from lightning_amp_guard._run.scaler import Scaler
from lightning_amp_guard._utils.patches import AS_IT_IS, patched
from lightning_amp_guard._utils.torch_private import count_as_stepped


class TrainerTraining:
    """Gets between Lightning and the step, under automatic or manual optimization, until `stack` closes."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        model: LightningModule,
        guard: Guard,
        ranks: Ranks,
        scaler: Scaler,
        monitors: Monitors,
    ) -> None:
        self._model, self._trainer, self._guard, self._run = model, model.trainer, guard, guard.run
        self._batches: list[private.BatchClosure] = []
        """Those of the window, under automatic optimization."""
        self._epoch = -1
        self._bad_at_start: dict[str, str] = {}
        self._skipped = self._updating = False
        self.monitors = monitors
        trainer, strategy = self._trainer, self._trainer.strategy
        manual = not model.automatic_optimization
        self._before_update = functools.partial(private.before_update, trainer.precision_plugin, model)
        self.step = training_step_of(
            model,
            self._closure_for,
            ranks=ranks,
            around=self._around,
            stand_in=None if manual else lambda call: self._batches[call.position].give_nan_result(trainer),
            drop_bad_logs=functools.partial(private.drop_bad_logs, trainer),
            undoing=self._undoing,
            may_diverge=functools.partial(private.is_tuning, trainer),
        )
        self.training = guard.add(self.step, scaler)
        self.closures = Closures(self.training, self._before_update)
        self._backward = strategy.backward
        stack.callback(self.training.release_window)
        stack.enter_context(patched(strategy, backward=self._send_backward))
        monitors.drive(stack)
        if isinstance(self.training, ManualTraining):
            self.training.direct_steps.watch(stack)
            stack.enter_context(patched(strategy, training_step=self._run_manual))
        else:
            stack.enter_context(private.intercept_closures(trainer, self))
            if self._run.options.hold_scheduler_on_skip:
                stack.enter_context(private.hold_schedulers(trainer, lambda: self._skipped))

    def _train(self, arguments: tuple[Any, ...], *, first: bool) -> list[Any]:
        """Send one batch to the guard, and return the outputs of its window. Call it on all ranks."""
        trainer, wrapper = self._trainer, self.step.ranks.wrapper
        wrapper.before_step(training=True)
        self._run.now = trainer.global_step
        if trainer.current_epoch != self._epoch:
            if self._epoch < 0:  # A checkpoint has been loaded by now.
                self._bad_at_start = non_finite_weights(self._model)
            self._epoch = trainer.current_epoch
            self._run.state.scan()
        self.monitors.before_batch(self._run.now)
        return self._guard.train(self.step, arguments, first=first)

    def run_batch(self, batch: private.BatchClosure) -> None:
        """Run one batch under automatic optimization, when Lightning or an optimizer calls its closure."""
        training, every = self.training, self._trainer.accumulate_grad_batches
        training.overflows.before_pass()
        if first := not training.outputs or batch.index % every == 0:
            self._batches = []
        self._batches += [batch]
        batch.outputs = self._train(batch.arguments, first=first)
        if every > 1 and private.is_accumulating(self._trainer):
            training.pause()
        elif not self._updating:
            training.overflows.after_own_pass()

    def _run_manual(self, *arguments: Any) -> Any:
        """Take the place of the strategy's `training_step` under manual optimization."""
        with contextlib.ExitStack() as stack:
            if self._run.options.hold_scheduler_on_skip:
                for config in self._trainer.lr_scheduler_configs:
                    held = functools.partial(self._step_scheduler, config.scheduler.step, config.scheduler.optimizer)
                    stack.enter_context(patched(config.scheduler, step=held))
            outputs = self._train(arguments, first=False)
        output, outputs[-1] = outputs[-1], None
        self.monitors.after_batch()
        return output

    def _step_scheduler(self, step: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        assert isinstance(self.training, ManualTraining)
        if not self.training.has_skipped(optimizer):
            step(*args, **kwargs)

    def _closure_for(self, call: Call) -> Any:
        """Return Lightning's own closure for a call. The batch takes its result from the last real one."""
        batch = self._batches[call.position]
        closure = batch.make(call.arguments)
        if self.training.replay is None:
            batch.closure = closure
        return closure

    def _around(self, call: Call) -> contextlib.AbstractContextManager[Any]:
        """Do for a redo what Lightning's loop does around the first call."""
        if not call.is_redo:
            return AS_IT_IS
        private.begin_batch(self._model, call.arguments[0], "training_step" if self.step.manual else "optimizer_step")
        if self.step.manual or (call.is_last and not private.is_accumulating(self._trainer)):
            return AS_IT_IS
        return getattr(self._trainer.strategy, "block_backward_sync", contextlib.nullcontext)()

    def _send_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Take the place of the strategy's `backward`, which the guard then calls with the scaled loss."""

        def run(scaled: Tensor) -> Tensor:
            if not self.step.ranks.repeating:
                return self._backward(scaled, *args, **kwargs)
            # Under manual optimization the strategy arms DDP's reducer, which must sit out a pass that is repeated.
            with patched(self._trainer.strategy, pre_backward=ignore, post_backward=ignore):
                return self._backward(scaled, *args, **kwargs)

        return self._guard.backward(loss, run)

    def outside_autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for the backward pass and the update of a manual step."""
        return around_backward(self._run.device, promoted=bool(self._run.guard_state.training_plan))

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], options: dict[str, Any]) -> Any:
        """Run the closure, and step the optimizer if the guard agrees. Return what that gives. A collective."""
        manual = self.step.manual
        results: list[Any] = [None]
        self._updating = True
        try:
            loss = closure()
        finally:
            self._updating = False
        if loss is None and not manual and self._makes_no_update(optimizer):
            return None
        outputs = self.training.outputs or [loss]  # A redo replaces the loss there.

        def update(applies: bool) -> None:
            self._before_update(optimizer)
            if applies and manual:
                with self.outside_autocast():
                    results[0] = optimizer.step(**options)
            elif applies and self._run.options.dtype is torch.bfloat16:
                evaluate = self.closures.after_first_call(optimizer, closure, outputs[-1])
                results[0] = optimizer.step(**options, closure=evaluate)
            elif applies:
                results[0] = optimizer.step(**options)

        self._skipped = not self._guard.commit(optimizer, update=update)
        if self._skipped:
            count_as_stepped(optimizer)
            self.training.overflows.after_skip()
        return results[0]

    def _makes_no_update(self, optimizer: Optimizer) -> bool:
        """Settle a step that has returned None. Return True if it makes no update, and then its window is closed.

        As in stock Lightning it makes none in fp16, though the hooks before one run, and in bf16 one all the same.
        """
        outputs = self.training.outputs
        if outputs:
            self.training.settle(self.training.read_without_update())
        if (outputs and outputs[-1] is not None) or self._run.options.dtype is not torch.float16:
            return False
        self.training.close()
        self._before_update(optimizer)
        return True

    @contextlib.contextmanager
    def _undoing(self) -> Iterator[None]:
        """A window that is undone still counts towards `global_step` and the schedulers, as it does under 16-mixed."""
        now = [(holder, dict(holder)) for holder in private.loop_state(self._trainer)]
        yield
        for holder, entries in now:
            holder.update(entries)
        private.forget_logged_step(self._trainer)

    def check_weights(self) -> None:
        """Report weights that the last update or a hook after it has spoiled, which no step sees. A collective."""
        if self._epoch < 0:
            return
        now = non_finite_weights(self._model)
        names = max(
            self.step.ranks.gather([name for name in now if now[name] != self._bad_at_start.get(name)]), key=len
        )
        if names and not self.step.may_diverge():
            self._run.now = self._trainer.global_step
            if not self._guard.check_weights(self.step.ranks):
                self._run.resolve(spoiled_weights(names))
