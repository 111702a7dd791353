"""A step under automatic optimization."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.replays import replay_automatic
from lightning_amp_guard._frontends.trainer.training import TrainerStep
from lightning_amp_guard._guard.decision import Apply, Attempt
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls
from lightning_amp_guard._report.listener import Update
from lightning_amp_guard._utils.tensors import weights_of


class _Closure:
    """Stands in for Lightning's closure of one batch, so that a redone step's result replaces the failed one's."""

    def __init__(self, step: AutomaticStep, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._step = step
        self.make = make
        self.inner: Any = None
        self.loss: Tensor | None = None
        self._arguments = arguments

    def __call__(self, *_: Any, **__: Any) -> Tensor | None:
        self._step.run_batch(self, self._arguments)
        return self.loss

    def consume_result(self) -> Any:
        # A hook may have kept the optimizer from calling the closure, which Lightning's own then explains.
        result = (self.inner or self.make(self._arguments)).consume_result()
        self.inner, self._arguments = None, ()
        return result


class AutomaticStep(TrainerStep):
    """Its window is the batches that are accumulated for one update."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._closures: list[_Closure] = []
        self._due: Optimizer | None = None
        """The optimizer whose update is being settled."""
        self._skipped = self._updating = False

    def attach(self, stack: contextlib.ExitStack) -> None:
        super().attach(stack)
        stack.enter_context(private.intercept_closures(self.trainer, lambda make, args: _Closure(self, make, args)))
        if self.guard.options.hold_scheduler_on_skip:
            stack.enter_context(private.hold_schedulers(self.trainer, lambda: self._skipped))

    def run_batch(self, closure: _Closure, arguments: tuple[Any, ...]) -> None:
        trainer = self.trainer
        self.overflows.before_pass()
        self.prepare()
        if not self._closures or private.batch_index(trainer) % trainer.accumulate_grad_batches == 0:
            self._closures = []
            (arguments,) = self.open_window(arguments)
        else:
            arguments = self.add_call(arguments)
        closure.inner = closure.make(arguments)
        self._closures.append(closure)
        self.guard.settle(self, self.attempt(self._run, closure, closure.inner, -1))
        if private.is_accumulating(trainer):
            self.pause_window()
        elif not self._updating:
            self.overflows.after_own_pass()

    def _run(self, closure: _Closure, inner: Any, part: int) -> Attempt:
        """Run Lightning's closure of one batch, with its hooks and its backward pass."""

        def rerun(arguments: tuple[Any, ...]) -> tuple[Any, Tensor | None]:
            again = closure.make(arguments)
            return again, again()

        def stand_in() -> tuple[Any, Tensor | None]:
            return inner, private.give_nan_result(self.trainer, inner)

        ran, closure.loss = self.run_call(part, lambda: (inner, inner()), rerun, stand_in)
        if closure is self._closures[-1]:
            closure.inner = ran
        return Attempt()

    def replay(self, calls: Calls, recorder: Recorder) -> None:
        replay_automatic(self.model, calls, recorder)

    def rerun(self, without: frozenset[int]) -> Attempt:
        assert self.window is not None
        for weight in weights_of(*self.optimizers):
            weight.grad = None
        last = max(set(range(len(self.window))) - without)
        block_sync = getattr(self.trainer.strategy, "block_backward_sync", contextlib.nullcontext)
        for part, (closure, arguments) in enumerate(zip(self._closures, self.window.rewind(), strict=True)):
            if part not in without:
                private.begin_batch(self.model, arguments[0], "optimizer_step")
                syncs = part == last and not private.is_accumulating(self.trainer)
                with contextlib.nullcontext() if syncs else block_sync():
                    self._run(closure, closure.make(arguments), part)
        return Attempt() if self._due is None else self.read_window(self._due)

    def optimizer_step(self, optimizer: Optimizer, closure: Any, options: dict[str, Any]) -> Any:
        guard, plugin = self.guard, self.trainer.precision_plugin
        self._updating = True
        try:
            loss = closure()
        finally:
            self._updating = False
        if loss is None and self._closures:
            guard.settle(self, self.read_without_update(backwards=0))
            loss = self._closures[-1].loss
        # As in stock Lightning, None means no update in fp16, and in bf16 one with what has been accumulated.
        if loss is None and guard.options.dtype == torch.float16:
            self.close_window()
            private.before_update(plugin, self.model, optimizer)
            return None
        attempt, scale = self.read_window(optimizer), self.scale.value
        self._due = optimizer
        verdict = self.clipping.settle(guard.settle(self, attempt), optimizer)
        self.close_window()
        self._skipped = self.overflows.skipped = not isinstance(verdict, Apply)
        private.before_update(plugin, self.model, optimizer)
        self.after_hooks(verdict, skipped=self._skipped)
        result = None
        if self._skipped:
            private.note_skipped(optimizer)
        else:
            if guard.options.dtype == torch.bfloat16:
                options = options | {"closure": self._as_called_once(optimizer, closure, loss)}
            result = optimizer.step(**options)
            guard.grow_scale(self)
        self.count(Update(0, not self._skipped, scale, self.scale.value), stalled=verdict.stalled)
        return result

    def _as_called_once(self, optimizer: Optimizer, closure: Any, loss: Tensor | None) -> Callable[[], Any]:
        """The closure for an optimizer under bf16-mixed, which may want the loss, or another evaluation of it."""
        unclaimed = [loss]

        def evaluate() -> Tensor | None:
            if unclaimed:
                return unclaimed.pop()
            again = closure()
            self.close_window()
            private.before_update(self.trainer.precision_plugin, self.model, optimizer)
            return again

        return evaluate

    def close_window(self) -> None:
        super().close_window()
        self._closures, self._due = [], None
