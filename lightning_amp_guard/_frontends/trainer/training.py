"""What automatic and manual optimization have in common."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.replays import why_unreplayable
from lightning_amp_guard._guard.decision import Apply, Skip
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.half_weights import HalfWeights
from lightning_amp_guard._guard.scaler import Scaler
from lightning_amp_guard._guard.training import TrainingStep
from lightning_amp_guard._hooks.notices import Notices
from lightning_amp_guard._hooks.overflows import Overflows
from lightning_amp_guard._incident import AmpGuardError
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._replay.replayer import Replayer
from lightning_amp_guard._report.listener import Update
from lightning_amp_guard._rollback.health import Health, non_finite_weights


class TrainerStep(TrainingStep):
    """The `training_step` of a LightningModule."""

    def __init__(
        self, model: LightningModule, guard: Guard, ranks: Ranks, scaler: Scaler, widened: list[str], notices: Notices
    ) -> None:
        super().__init__(guard, ranks, scaler, HalfWeights(guard, widened), notices)
        self.model = model
        self.trainer = model.trainer
        self.unreplayable = why_unreplayable(model.training_step)
        self.notices = notices
        self.overflows = Overflows(guard, notices, functools.partial(private.drop_bad_logs, self.trainer))
        self._epoch = -1
        self._bad_at_start: dict[str, str] = {}

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.trainer.optimizers

    def attach(self, stack: contextlib.ExitStack) -> None:
        """Get between Lightning and the step, until `stack` closes."""
        stack.enter_context(private.before_fit_ends(self.trainer, self._check_weights))
        if self.ranks.several:
            stack.enter_context(private.follow_progress(self.trainer.strategy, self.ranks.progress))

    def optimizer_step(self, optimizer: Optimizer, closure: Any, options: dict[str, Any]) -> Any:
        """Take the place of the plugin's method of that name."""
        raise NotImplementedError

    def before_backward(self, loss: Tensor) -> Tensor:
        self.overflows.skipped = False
        return super().before_backward(loss)

    def after_backward(self) -> None:
        """Call after each backward pass and its hooks."""

    def after_hooks(self, verdict: Apply | Skip, *, skipped: bool) -> None:
        """Call on all ranks, when an update has been made or `skipped` and the hooks before it have run."""
        self.overflows.loss_is_spared = not self.auditor.uses_scale
        self.overflows.conclude(skipped=skipped, routine=verdict.fate is None)
        if skipped or (self.ranks.several and self.clipping.is_due):
            self.notices.share()

    def prepare(self) -> None:
        """Call before each batch, on all ranks."""
        self.ranks.wrapper.before_step(training=True)
        self.guard.prepare(self)
        if self.overflows.leftovers.calls:
            self.overflows.leftovers.expire()
        if self._epoch < 0:  # A checkpoint has been loaded by now.
            self._bad_at_start = non_finite_weights(self.model)
        if self.trainer.current_epoch != self._epoch:
            self._epoch = self.trainer.current_epoch
            self.guard.state.scan()

    def heal(self) -> bool:
        leftovers = self.overflows.leftovers
        if not self.group.any(bool(leftovers.calls)):
            return False
        cured = self.is_sound_without_leftovers()
        if self.group.any(not cured) or self.window is None:
            return False
        self.window.after_rewind = copy.copy(leftovers).undo
        leftovers.convict()
        return True

    def is_sound_without_leftovers(self) -> bool:
        """Replay the window without what hooks have stored from gradients that overflowed."""
        leftovers, window, carried_on = self.overflows.leftovers, self.window, []
        if window is None:
            return False

        def procedure(replayer: Replayer) -> bool:
            replayer.after_run = lambda: carried_on.append(leftovers.are_carried_on())
            return replayer.run(self.guard.plan_for(self), 1.0, compare=False).symptom is None and not any(carried_on)

        window.after_rewind = leftovers.undo
        try:
            return self.guard.examiner.replay(self, window, procedure)[0]
        except ReplayError:
            return False
        finally:
            window.after_rewind = None

    def _check_weights(self) -> None:
        """No step sees what the last update, or a hook after it, has done to the weights. Call it on all ranks."""
        if self._epoch < 0:
            return
        guard = self.guard
        own = [name for name, top in non_finite_weights(self.model).items() if top != self._bad_at_start.get(name)]
        if self.group.any(bool(own)) and not private.is_tuning(self.trainer):
            incident = guard.author.spoiled_weights(max(self.group.gather(own), key=len), step=self.trainer.global_step)
            if guard.options.on_fault != "warn":
                raise AmpGuardError(guard.announce(incident), "The weights are not finite.")
            guard.announce(replace(incident, action="reported"))

    def restore(self, health: Health) -> None:
        super().restore(health)
        if self.window is not None:
            private.drop_bad_logs(self.trainer, self.window.start)

    def undo(self, *, only_damage: bool) -> None:
        """A window that is undone still counts towards `global_step` and the schedulers, as it does under 16-mixed."""
        now = [(holder, dict(holder)) for holder in private.loop_state(self.trainer)]
        super().undo(only_damage=only_damage)
        if not only_damage:
            for holder, entries in now:
                holder.update(entries)
            private.forget_logged_step(self.trainer)

    def count(self, update: Update, *, stalled: bool | None) -> None:
        who = f"optimizer {update.optimizer}" if len(self.optimizers) > 1 else "the run"
        may_stop = not (stalled and private.is_tuning(self.trainer))
        self.guard.count(self, update, stalled=stalled, who=who, may_stop=may_stop)
