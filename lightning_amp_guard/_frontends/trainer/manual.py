"""A step under manual optimization."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._distributed.rescue import is_final
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.replays import around_backward, replay_manual
from lightning_amp_guard._frontends.trainer.training import TrainerStep
from lightning_amp_guard._guard.decision import Apply, Attempt, Skip
from lightning_amp_guard._guard.loss_scale import LossScale
from lightning_amp_guard._guard.training import LONGEST_WINDOW
from lightning_amp_guard._hooks.hook import Hook
from lightning_amp_guard._hooks.overflows import gradients_overflowed
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls
from lightning_amp_guard._report.hook_wording import Remark, overflow_reached
from lightning_amp_guard._report.listener import Update
from lightning_amp_guard._rollback.changes import changes_since, poisoned
from lightning_amp_guard._rollback.gradients import PendingGradients
from lightning_amp_guard._rollback.health import Health, Symptom
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._utils.errors import Failure, ignoring
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tensors import weights_of
from lightning_amp_guard._utils.tree import tensors_in


class _Part(NamedTuple):
    """One call to an optimizer's `step`."""

    update: Update
    health: Health
    scale: LossScale
    """The loss scale as the call found it."""


class ManualStep(TrainerStep):
    """Lets a failing step run to its end with its optimizer steps held back, since an exception would leave
    `toggle_optimizer` stuck. A redo suppresses the updates that were already applied.

    A window is a run of batches that ends with one in which an optimizer steps.
    """

    steps_inside = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.updating = False
        """Whether the hooks before an update are running, which see unscaled gradients."""
        self._training_step = self.trainer.strategy.training_step
        self._output: Any = None
        self._parts: dict[int, _Part] = {}
        self._batches = 0
        self._calls = 0
        self._backwards = 0
        self._most_backwards = 1
        self._pending = PendingGradients()
        self._holding = False
        self._inside = False
        self._own = Hook(self.model, "training_step")
        """The step's code after a backward pass has the gradients, as a hook does."""
        self.clipping.add(self._own)
        self._unstepped: list[Optimizer] = []
        self._on_trial = False
        self._aborted: Exception | None = None
        """What the step raised while its gradients were not finite."""

    def attach(self, stack: contextlib.ExitStack) -> None:
        super().attach(stack)
        stack.enter_context(patched(self.trainer.strategy, training_step=self._run_batch))

    def around_backward(self) -> contextlib.AbstractContextManager[Any]:
        return around_backward(self.guard.device, promoted=bool(self.guard.ledger.training_plan))

    def before_backward(self, loss: Tensor) -> Tensor:
        self._backwards += 1
        if self._backwards > self._most_backwards:  # Such a step may have begun to move weights, which an audit learns.
            self._most_backwards = self._backwards
            if self.auditor.audit is None:
                self.guard.advisor(self.track).audit_soon()
        self.clipping.end()
        return super().before_backward(loss)

    def after_backward(self) -> None:
        self._unstepped = list(self.optimizers)
        self.hand_over()

    def hand_over(self) -> None:
        """The step's own code has the gradients from here on, until `clipping.end()`."""
        if self._inside and (self.clipping.looking or self.clipping.given):
            self.clipping.begin(self._own, self._unstepped)

    @contextlib.contextmanager
    def unscaled(self, optimizer: Optimizer) -> Iterator[None]:
        """A context in which the optimizer's gradients are true ones."""
        with self.clipping.unwatched():
            found_inf = self.scaler.unscale(optimizer)
            yield
            if found_inf:
                self.scaler.rescale(weights_of(optimizer), found_inf)

    def _run_batch(self, *arguments: Any) -> Any:
        self.prepare()
        # Ranks must open their windows together, even if one of them has failed to record its own.
        if not self._batches % LONGEST_WINDOW or (self.window is None and not self.ranks.several):
            self._batches = 0
            (arguments,) = self.open_window(arguments, moving=weights_of(*self.optimizers))
            self._pending.save(
                weights_of(*self.optimizers), self.scale.value, learning=bool(self.window and self.window.is_full)
            )
            if self.window is not None:
                self.window.also_tell = self._pending.before_write
        else:
            arguments = self.add_call(arguments)
        self._batches += 1
        self._parts, self._readings = {}, []
        verdict = self.guard.settle(self, self.attempt(self._run_and_read, arguments))
        if len(self._parts) > self.applied:
            verdict = self._after_skip(verdict)
        if self._parts:
            skipped = len(self._parts) > self.applied
            self.after_hooks(verdict, skipped=skipped)
            if not skipped:
                self.clipping.after_update()
                leftovers = self.overflows.leftovers
                if not self.ranks.sharded and leftovers.are_carried_on() and self.is_sound_without_leftovers():
                    leftovers.undo()
                    leftovers.convict()
        for update, _, _ in self._parts.values():
            if verdict.stalled and not update.applied:  # Its back-off has been taken back.
                update = update._replace(scale_before=self.scale.value, scale_after=self.scale.value)
            self.count(update, stalled=False if update.applied else verdict.stalled)
        # A graph that is carried to a later batch's backward pass is part of the window.
        if self._parts or not (self._losses or self.ranks.several or any(self.stored_graphs())):
            self.close_window()
            self._batches = 0
        else:
            self.pause_window()
        output, self._output = self._output, None
        return output

    def _run_and_read(self, arguments: tuple[Any, ...]) -> Attempt:
        self._run(arguments, -1)
        return self.redo(None) if self._on_trial else self._read_batch()

    def _after_skip(self, verdict: Apply | Skip) -> Apply | Skip:
        """Redo a step at a lower scale if a routine overflow has done harm in its own code. Call it on all ranks."""
        guard, first, tried = self.guard, None, math.inf
        while isinstance(verdict, Skip) and verdict.fate is None:
            remark = self._harm()
            remark = next(filter(None, self.group.gather(remark)), None)
            if remark is None:
                break
            if self.scale.value <= self.scale.minimum or self.group.any(self.window is None or bool(self.unreplayable)):
                self.undo(only_damage=True)
                break
            first = first or remark
            if self._holding or self.scale.value >= tried:  # Otherwise the skipped update has backed off already.
                guard.set_scale(self, self.scale.after_overflow())
            tried = self.scale.value
            verdict = guard.settle(self, self.attempt(self.redo, None))
        if self._aborted is not None:
            raise self._aborted
        if first is not None:
            self.notices.tell(self._own, first)
            self.notices.share()
        return verdict

    def _harm(self) -> Remark | None:
        if self._aborted is not None and not self._raises_again(self._aborted):
            raise self._aborted
        names: list[str] = []
        if self.window is not None:
            with self.guard.warnings.tolerating("looking at what a step changed", "an overflow may have spoiled it"):
                changes = changes_since(self.window.start, self.window.keep)
                bad = poisoned(changes)
                redone = self._aborted or self._holding
                if bad and (redone or not self.overflows.leftovers.admit(self._own, changes, bad, self.guard.now)):
                    names = [change.path for change in bad]
        # A loss that depends on the scale is not judged, and that of a step which moves weights along gradients does.
        unjudged = self.auditor.uses_scale and any(part.health.loss is None for part in self._parts.values())
        moves_weights = unjudged and any(tensor.requires_grad for tensor in self.guard.state.written.values())
        harmed = names or self._aborted or self._holding or moves_weights
        return overflow_reached(names, self._aborted, redone=True) if harmed else None

    def _raises_again(self, error: Exception) -> bool:
        """Return whether a replay at the loss scale that the step met raises the same. It is True if none can tell."""
        if self.ranks.sharded:
            return True
        plan, scale = self.guard.plan_for(self), max(part.scale.value for part in self._parts.values())
        with ignoring(ReplayError):
            again, _ = self.guard.examiner.replay(
                self, self.window, lambda r: r.run(plan, scale, compare=False), raised=error
            )
            return Failure.of(error).recurs_as(again.failure)
        return True

    def _run(self, arguments: tuple[Any, ...], call: int) -> None:
        self._output = self.run_call(call, lambda: self._run_once(arguments), self._run_once)

    def _run_once(self, arguments: tuple[Any, ...]) -> Any:
        self._calls, self._backwards, self._holding, self._inside = 0, 0, False, True
        self._on_trial, self._aborted, self._unstepped = False, None, []
        try:
            with contextlib.ExitStack() as stack:
                for config in self.trainer.lr_scheduler_configs * self.guard.options.hold_scheduler_on_skip:
                    held = functools.partial(self._step_scheduler, config.scheduler.step, config.scheduler.optimizer)
                    stack.enter_context(patched(config.scheduler, step=held))
                return self._training_step(*arguments)
        except Exception as error:
            self.clipping.end()
            if is_final(error) or not self._skip_for(error):
                raise
        finally:
            self.clipping.end()
            self._inside = False

    def _skip_for(self, error: Exception) -> bool:
        """If the step has raised with gradients that overflowed, skip the update that it was about to make."""
        if self.ranks.raised is not None or self.scale.value <= 1:
            return False
        overflowed = [one for one in self._unstepped if gradients_overflowed(self.guard, weights_of(one))]
        if overflowed:
            self._aborted = error
            with self.auditor.pause():
                self._step_optimizer(overflowed[0], {})
        return bool(overflowed)

    def _read_batch(self) -> Attempt:
        if not self._parts:
            return self.read_without_update(self._backwards)
        if self.window is not None and (self.window.is_full or len(self._parts) > self.applied):
            self._keep_applied(self.window)
        failed = {call: part for call, part in self._parts.items() if not part.update.applied}
        loss = sum(abs(part.health.loss or 0.0) for part in self._parts.values())
        if not failed and self._left_out is None:
            return self.judged(Attempt(loss=loss, stake="steps", applied=self.applied))
        healths = [part.health for part in failed.values()]
        symptom: Symptom = next(
            (h.symptom for h in healths if h.symptom in ("loss", "buffer") and h.symptom), "gradient"
        )
        held = self._left_out is None and not any(health.symptom for health in healths)  # Only on a suspicion.
        attempt = Attempt(
            None if held else symptom,
            "steps",
            suspicious=held,
            loss=loss,
            poisoned=len({slot.name for health in healths for slot in health.poisoned}),
            parts=frozenset(failed),
            applied=self.applied,
            gradients_finite=self.signalling or any(health.gradients_finite for health in healths),
            gradients_lost=True,
            redoable=not self.unreplayable and not self.group.any(self.window is None),
            left_out=self._left_out,
            scale=next((part.scale for part in failed.values()), None),
        )
        return self.judged(attempt)

    def _keep_applied(self, window: Window) -> None:
        """Going back must leave the state of an optimizer that has stepped."""
        for index in {part.update.optimizer for part in self._parts.values() if part.update.applied}:
            for optimizer in self.optimizers[index : index + 1]:
                window.keep.update(map(id, tensors_in(list(optimizer.state.values()))))

    @property
    def applied(self) -> int:
        return sum(part.update.applied for part in self._parts.values())

    def _step_scheduler(self, step: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        index = self._index(optimizer)
        mine = [part for call, part in self._parts.items() if call < self._calls and part.update.optimizer == index]
        if not mine or mine[-1].update.applied:
            step(*args, **kwargs)

    def _index(self, optimizer: Optimizer) -> int:
        return next((index for index, other in enumerate(self.optimizers) if other is optimizer), len(self.optimizers))

    def optimizer_step(self, optimizer: Optimizer, closure: Any, options: dict[str, Any]) -> Any:
        closure()
        self.clipping.end()
        with self.auditor.pause():
            result = self._step_optimizer(optimizer, options)
        self._unstepped = [other for other in self._unstepped if other is not optimizer]
        self.hand_over()
        return result

    def _step_optimizer(self, optimizer: Optimizer, options: dict[str, Any]) -> Any:
        guard, ranks = self.guard, self.ranks
        health = self.read(optimizer)
        call, self._calls = self._calls, self._calls + 1
        if self._inside and call in self._parts and (self._parts[call].update.applied or ranks.progress.repeating):
            return None
        if self.clipping.looking and self._inside and health.symptom is None and not self._holding:
            self._holding = self._on_trial = self.clipping.wants_redo(optimizer)
        self.updating, self.overflows.skipped = True, not health.gradients_finite
        try:
            if self._aborted is None and not self._on_trial:
                private.before_update(self.trainer.precision_plugin, self.model, optimizer)
        finally:
            self.updating = False
        scale, salvaging = self.scale, self._left_out is not None
        # Gradients alone may overflow in a healthy run, and there the other optimizers must step as in stock.
        if health.symptom is not None and self._inside and not salvaging:
            self._holding |= self.group.any(health.symptom != "gradient" or ranks.raised is not None)
        elif self._inside and not self._holding:
            self._holding = self.auditor.is_suspicious(self.kept())
        apply = health.gradients_finite and not self._holding
        others = weights_of(*(other for other in self.optimizers if other is not optimizer))
        result = None
        if apply:
            if self.window is not None:
                self.window.keep.update(map(id, weights_of(optimizer)))
            with self.around_backward():
                result = optimizer.step(**options)
            guard.grow_scale(self, others)
        else:
            private.note_skipped(optimizer)
            if not self._holding and not salvaging:
                guard.set_scale(self, scale.after_overflow(), others)
        update = Update(self._index(optimizer), apply, scale.value, self.scale.value)
        if self._inside:
            self._parts[call] = _Part(update, health, scale)
        else:  # Stepped from a hook, where there is nothing to replay.
            self._readings = []
            self.after_hooks(Apply(), skipped=not apply)
            self.count(update, stalled=None)
        return result

    def replay(self, calls: Calls, recorder: Recorder) -> None:
        def hand_over(optimizers: Sequence[Optimizer]) -> None:
            self.clipping.end()
            if self._own in self.clipping.given:
                self.clipping.begin(self._own, optimizers)

        try:
            replay_manual(self.model, calls, recorder, hand_over)
        finally:
            self.clipping.end()

    def rerun(self, without: frozenset[int]) -> Attempt:
        """When salvaging, each optimizer step goes through if its own gradients are finite, so that none is starved."""
        assert self.window is not None
        self._pending.restore(self.model, self.scale.value)
        for call, arguments in enumerate(self.window.rewind()):
            private.begin_batch(self.model, arguments[0], "training_step")
            self._run(arguments, call)
        return self.redo(None) if self._on_trial else self._read_batch()

    def undo(self, *, only_damage: bool) -> None:
        super().undo(only_damage=only_damage or self.applied > 0)
