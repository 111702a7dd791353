"""Guarding a step under manual optimization."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard.base.patches import patched
from lightning_amp_guard.diagnosis.finding import Finding
from lightning_amp_guard.distributed.rescue import run_or_rescue
from lightning_amp_guard.guard.guard import MOST_REPAIRS, Session
from lightning_amp_guard.guard.loss_scale import LossScale
from lightning_amp_guard.guard.training import TrainingGuard
from lightning_amp_guard.incident import counted
from lightning_amp_guard.integrations import private
from lightning_amp_guard.integrations.callbacks.base import Update
from lightning_amp_guard.integrations.replays import ManualStep
from lightning_amp_guard.integrations.training_loop import LONGEST_WINDOW, around_backward, weights_of
from lightning_amp_guard.rollback.health import Health, Symptom


@dataclass
class _Part:
    """One call to an optimizer's `step`."""

    update: Update
    reading: Health
    policy: LossScale
    """The loss scale as the call found it."""


class ManualGuard(TrainingGuard):
    """Lets a failing step run to its end with its optimizer steps held back, since an exception would leave
    `toggle_optimizer` stuck. Then it runs the step again, and suppresses the updates that were already applied.

    A window is a run of batches that ends with one in which an optimizer steps.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session, ManualStep(session.model))
        self.updating = False
        """Whether the hooks before an update are running, which see unscaled gradients."""
        self._parts: dict[int, _Part] = {}
        self._batches = 0
        self._calls = 0
        self._backwards = 0
        self._holding = False
        self._lenient = False
        self._inside = False

    def attach(self, stack: contextlib.ExitStack) -> None:
        strategy = self.session.trainer.strategy
        stack.enter_context(patched(strategy, training_step=functools.partial(self._guard, strategy.training_step)))

    def around_backward(self) -> contextlib.AbstractContextManager[Any]:
        return around_backward(self.session.device, promoted=bool(self.session.plan))

    def before_backward(self, loss: Tensor) -> Tensor:
        self._backwards += 1
        return super().before_backward(loss)

    def _guard(self, step: Callable[..., Any], *arguments: Any) -> Any:
        session = self.session
        session.enter("train", "training_step")
        # Ranks must open their windows together, even if one of them has failed to record its own.
        if not self._batches % LONGEST_WINDOW or (self._window is None and not session.ranks.several):
            self._batches = 0
            self._open_window(arguments, moving=self._weights())
        elif self._window is not None:
            self._window = session.record(self._window, arguments)
        self._batches += 1
        self._parts = {}
        output = self._settle(step, lambda: self._run(step, arguments))
        if self._parts or not (self._losses or session.ranks.several):
            self._learn()
            self._window, self._batches = None, 0
        elif self._window is not None:
            self._window.pause()
        return output

    def _run(self, step: Callable[..., Any], arguments: tuple[Any, ...], call: int = -1) -> Any:
        run = functools.partial(self._run_once, step)
        return run_or_rescue(self.session, self._window, call, lambda: run(arguments), run)

    def _run_once(self, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._calls, self._backwards, self._holding = 0, 0, False
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(self, _inside=True))
            for config in self.session.trainer.lr_scheduler_configs * self.session.options.hold_scheduler_on_skip:
                held = functools.partial(self._step_scheduler, config.scheduler.step, config.scheduler.optimizer)
                stack.enter_context(patched(config.scheduler, step=held))
            return step(*arguments)

    def _step_scheduler(self, step: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        index = self._index(optimizer)
        mine = [part for call, part in self._parts.items() if call < self._calls and part.update.optimizer == index]
        if not mine or mine[-1].update.applied:
            step(*args, **kwargs)

    def _index(self, optimizer: Optimizer) -> int:
        optimizers = self.session.trainer.optimizers
        return next((index for index, other in enumerate(optimizers) if other is optimizer), len(optimizers))

    def optimizer_step(self, optimizer: Optimizer, closure: Any, options: dict[str, Any]) -> Any:
        session, scaling = self.session, self.session.scaling
        closure()
        reading = self._read(optimizer)
        call, self._calls = self._calls, self._calls + 1
        done = call in self._parts and (self._parts[call].update.applied or session.ranks.progress.repeating)
        if self._inside and done:
            return None
        with patched(self, updating=True):
            private.before_update(session.trainer.precision_plugin, session.model, optimizer)
        policy = scaling.policy
        # Gradients alone may overflow in a healthy run, and there the other optimizers must step as in stock.
        if reading.symptom is not None and self._inside and not self._lenient:
            self._holding |= session.ranks.any(reading.symptom != "gradient" or session.ranks.raised is not None)
        apply = reading.gradients_finite and not self._holding
        others = self._weights(but=optimizer)
        result = None
        if apply:
            with self.around_backward():
                result = optimizer.step(**options)
            scaling.adopt(self._grown(), others)
        else:
            private.note_skipped(optimizer)
            if not self._holding and not self._lenient:
                scaling.adopt(policy.after_overflow(), others)
        update = Update(self._index(optimizer), apply, policy.value, scaling.value)
        if self._inside:
            self._parts[call] = _Part(update, reading, policy)
        else:  # Stepped from a hook, where there is nothing to replay.
            self._count(update, stalled=None)
        return result

    def _settle(self, step: Callable[..., Any], run: Callable[[], Any]) -> Any:
        session = self.session
        redo = functools.partial(self._redo, step)
        for attempts_left in reversed(range(MOST_REPAIRS + 1)):
            try:
                output = run()
            except Exception as error:
                self._repair(self._diagnose_error(error, repair=attempts_left > 0), caveats=self._caveats())
                run = redo
                continue
            failed = [part for part in self._parts.values() if not part.update.applied]
            if not self._parts and attempts_left and self._mend_without_update(self._backwards):
                run = redo
                continue
            if not failed:
                self._finish(stalled=False)
                return output
            finding = self._examine(failed, repair=attempts_left > 0)
            if session.will_repair(finding):
                poisoned = {slot.name for part in failed for slot in part.reading.poisoned}
                self._repair(finding, list(poisoned), self._caveats())
            elif not (finding.dismissed and attempts_left):
                break
            run = redo
        if finding.cause is None:
            self._finish(stalled=None)
            return output
        return self._salvage(redo, output, finding, failed)

    def _examine(self, failed: list[_Part], *, repair: bool) -> Finding:
        """Diagnose at the loss scale that the failure met. Its back-offs stand only if they are what was needed."""
        scaling, first = self.session.scaling, failed[0]
        symptoms = [part.reading.symptom for part in failed]
        symptom: Symptom = next((s for s in symptoms if s in ("loss", "buffer") and s), "gradient")
        after = scaling.policy
        with patched(scaling, policy=first.policy):
            finding = self._diagnose(symptom, first.policy, repair=repair)
        if finding.cause is None and not finding.dismissed:
            scaling.adopt(after._replace(helps_down_to=finding.helps_down_to))
        else:
            scaling.adopt(first.policy, self._weights())
            for part in failed:
                part.update = part.update._replace(scale_before=scaling.value, scale_after=scaling.value)
        return finding

    def _salvage(self, redo: Callable[[], Any], output: Any, finding: Finding, failed: list[_Part]) -> Any:
        """Apply the updates that the fault does not touch, so that one optimizer's trouble starves no other."""
        window = self._window
        innocent = any(part.reading.gradients_finite for part in failed) or self.spreading
        recorded = not self.session.ranks.any(window is None)
        if window is not None and recorded and innocent and finding.cause != "divergence" and self.session.replayable:
            with window.keeping_progress(), patched(self, _lenient=True, spreading=False):
                output = redo()
        updates = [part.update for part in self._parts.values()]
        if window is not None and not any(update.applied for update in updates):
            self._skip_window()
        else:
            for part in self._parts.values():
                self._undo_damage(part.reading)
        skipped = sum(not update.applied for update in updates)
        done = f"skipped {skipped} of {counted(len(updates), 'optimizer step')} and restored what turned non-finite"
        self._fault = self.session.give_up(finding, "skipped" if skipped else "kept", done, self._batch(finding))
        self._finish(stalled=True)
        return output

    def _redo(self, step: Callable[..., Any]) -> Any:
        assert self._window is not None
        self.session.model.zero_grad()
        self._losses = []
        for call, arguments in enumerate(self._window.rewind()):
            private.begin_batch(self.session.model, arguments[0], "training_step")
            output = self._run(step, arguments, call)
        return output

    def _weights(self, but: Optimizer | None = None) -> list[Tensor]:
        return [weight for other in self.session.trainer.optimizers if other is not but for weight in weights_of(other)]

    def _caveats(self) -> tuple[str, ...]:
        applied = sum(part.update.applied for part in self._parts.values())
        if not applied:
            return ()
        return (
            f"not exact: {counted(applied, 'optimizer step')} of this batch had gone through and moved the weights",
        )

    def _finish(self, *, stalled: bool | None) -> None:
        parts = list(self._parts.values())
        if parts and not stalled:
            self.session.ledger.trend.add(sum(abs(part.reading.loss or 0.0) for part in parts))
        for part in parts:
            self._count(part.update, stalled=False if part.update.applied else stalled)
