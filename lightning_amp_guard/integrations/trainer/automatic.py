"""Guarding a step under automatic optimization."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard.base.patches import patched
from lightning_amp_guard.diagnosis.finding import Finding
from lightning_amp_guard.distributed.rescue import run_or_rescue
from lightning_amp_guard.guard.guard import MOST_REPAIRS, Session
from lightning_amp_guard.guard.training import TrainingGuard
from lightning_amp_guard.integrations import private
from lightning_amp_guard.integrations.callbacks.base import Update
from lightning_amp_guard.integrations.replays import AutomaticStep
from lightning_amp_guard.integrations.training_loop import weights_of
from lightning_amp_guard.rollback.health import Health


class _Closure:
    """Stands in for Lightning's closure of one batch, so that a redone step's result replaces the failed one's."""

    def __init__(self, guard: AutomaticGuard, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._guard = guard
        self.make = make
        self.inner = make(arguments)
        self.loss: Tensor | None = None
        self._arguments = arguments

    def __call__(self, *_: Any, **__: Any) -> Tensor | None:
        self._guard.run_batch(self, self._arguments)
        return self.loss

    def consume_result(self) -> Any:
        result = self.inner.consume_result()
        self.inner, self._arguments = None, ()
        return result


class AutomaticGuard(TrainingGuard):
    """Records the accumulation window, and checks it where GradScaler would: just before the optimizer steps."""

    def __init__(self, session: Session) -> None:
        super().__init__(session, AutomaticStep(session.model))
        self._closures: list[_Closure] = []
        self._skipped = False

    def attach(self, stack: contextlib.ExitStack) -> None:
        trainer = self.session.trainer
        stack.enter_context(private.intercept_closures(trainer, lambda make, args: _Closure(self, make, args)))
        if self.session.options.hold_scheduler_on_skip:
            stack.enter_context(private.hold_schedulers(trainer, lambda: self._skipped))

    def run_batch(self, closure: _Closure, arguments: tuple[Any, ...]) -> None:
        session, trainer = self.session, self.session.trainer
        session.enter("train", "training_step")
        if not self._closures or private.batch_index(trainer) % trainer.accumulate_grad_batches == 0:
            self._closures = []
            self._open_window(arguments)
        elif self._window is not None:
            self._window = session.record(self._window, arguments)
        self._closures.append(closure)
        try:
            closure.inner, closure.loss = self._run(closure, closure.inner, -1)
        except Exception as error:
            self._repair(self._diagnose_error(error, repair=True))
            self._redo_until_it_runs()
        if self._window is not None and private.is_accumulating(trainer):
            self._window.pause()

    def _run(self, closure: _Closure, inner: Any, part: int) -> tuple[Any, Tensor | None]:
        """Run Lightning's closure of one batch. Returns the closure that holds the result, and the loss."""

        def rerun(arguments: tuple[Any, ...]) -> tuple[Any, Tensor | None]:
            again = closure.make(arguments)
            return again, again()

        def stand_in() -> tuple[Any, Tensor | None]:
            return inner, private.give_nan_result(self.session.trainer, inner)

        return run_or_rescue(self.session, self._window, part, lambda: (inner, inner()), rerun, stand_in)

    def _redo_until_it_runs(self) -> None:
        for attempts_left in reversed(range(MOST_REPAIRS)):
            try:
                self._redo()
                return
            except Exception as error:
                self._repair(self._diagnose_error(error, repair=attempts_left > 0))

    def _redo(self, without: Collection[int] = ()) -> None:
        """Roll back, and run the window again through Lightning, hooks and logging included."""
        assert self._window is not None
        session, trainer = self.session, self.session.trainer
        for weight in weights_of(trainer.optimizers[0]):
            weight.grad = None
        self._losses = []
        last = max(set(range(len(self._window))).difference(without))
        for part, (closure, arguments) in enumerate(zip(self._closures, self._window.rewind(), strict=True)):
            if part not in without:
                private.begin_batch(session.model, arguments[0], "optimizer_step")
                inner = closure.make(arguments)
                with session.ranks.syncing(part == last and not private.is_accumulating(trainer)):
                    inner, closure.loss = self._run(closure, inner, part)
                if closure is self._closures[-1]:
                    closure.inner = inner

    def optimizer_step(self, optimizer: Optimizer, closure: Any, options: dict[str, Any]) -> Any:
        session, scaling = self.session, self.session.scaling
        plugin = session.trainer.precision_plugin
        if closure() is None and not self._recover_skipped():  # As in stock Lightning, None means no update.
            private.before_update(plugin, session.model, optimizer)
            self._closures, self._window = [], None
            return None
        self._learn()
        reading = self._read(optimizer)
        scale = scaling.value
        apply = True
        stalled: bool | None = False
        if reading.symptom is None:
            session.ledger.trend.add(reading.loss)
        else:
            apply, stalled = self._settle(optimizer, reading)
        self._closures, self._window, self._skipped = [], None, not apply
        private.before_update(plugin, session.model, optimizer)
        result = None
        if apply:
            result = optimizer.step(**options)
            scaling.adopt(self._grown())
        else:
            private.note_skipped(optimizer)
        self._count(Update(0, apply, scale, scaling.value), stalled=stalled)
        return result

    def _recover_skipped(self) -> bool:
        """Whether a step that returned None has been repaired and now gives a loss."""
        if not self._closures or not self._mend_without_update(backwards=0):
            return False
        self._redo_until_it_runs()
        return self._closures[-1].loss is not None

    def _settle(self, optimizer: Optimizer, reading: Health) -> tuple[bool, bool | None]:
        """Deal with a failed window. Returns whether to apply the gradients, and whether a fault stalls learning."""
        session, scaling = self.session, self.session.scaling
        for attempts_left in reversed(range(MOST_REPAIRS + 1)):
            if reading.symptom is None:
                session.ledger.trend.add(reading.loss)
                return True, False
            finding = self._diagnose(reading.symptom, scaling.policy, repair=attempts_left > 0)
            if session.will_repair(finding):
                self._repair(finding, reading.poisoned)
            elif not (finding.dismissed and attempts_left):
                break
            self._redo_until_it_runs()
            reading = self._read(optimizer)
        if finding.cause is None:
            session.ledger.trend.add(reading.loss)
            scaling.adopt(scaling.policy._replace(helps_down_to=finding.helps_down_to).after_overflow())
            return False, None
        return self._salvage(optimizer, reading, finding)

    def _salvage(self, optimizer: Optimizer, reading: Health, finding: Finding) -> tuple[bool, bool | None]:
        """Make the most of a window that cannot be repaired."""
        session, window, bad = self.session, self._window, finding.bad_parts
        batch = self._batch(finding)
        if bad is None:
            usable = reading.gradients_finite and finding.cause != "divergence"
            bad = frozenset(() if usable else range(len(self._closures)))
        if len(bad) == len(self._closures):
            self._skip_window()
            self._fault = session.give_up(finding, "skipped", "skipped the update and undid what the step wrote", batch)
            return False, True
        if window is not None and (bad or self.spreading):
            with window.keeping_progress(), patched(self, spreading=False):
                self._redo(without=bad)
            reading = self._read(optimizer)
        self._undo_damage(reading)
        if bad:
            done = f"left out {len(bad)} of {len(self._closures)} accumulated batches and kept the update"
        else:
            done = "the gradients are finite, so the update was kept, as under 16-mixed"
        self._fault = session.give_up(finding, "skipped" if bad else "kept", done, batch)
        if not reading.gradients_finite:
            session.scaling.adopt(session.scaling.policy.after_overflow())
        return reading.gradients_finite, not (reading.gradients_finite and finding.any_gradient)
