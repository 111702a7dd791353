"""Moving the loss scale of a training step, counting its updates, and ending a run that has stopped learning."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from lightning_amp_guard._diagnosis.finding import Repair
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._incident import AmpGuardError, Incident, figure
from lightning_amp_guard._monitors.scale_log import Update
from lightning_amp_guard._plan.promotions import needs_scale
from lightning_amp_guard._run.decision import Apply
from lightning_amp_guard._run.loss_scale import COLLAPSED, LossScale
from lightning_amp_guard._run.progress import UpdateCount
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.scaler import Scaler


class Updates:
    def __init__(self, run: Run, step: Step, scaler: Scaler) -> None:
        self._run, self._step, self._scaler = run, step, scaler
        self.progress = run.guard_state.progress[step.optimizer_key]

    @property
    def scale(self) -> LossScale:
        return self.progress.scale

    def set_scale(self, scale: LossScale, pending: Sequence[Tensor] = ()) -> None:
        """Scale later losses by `scale`, and bring the scaled gradients of the `pending` weights along."""
        self.progress.scale = scale
        if scale.value != self._scaler.value:
            self._scaler.set(scale.value, pending)

    def set_value(self, value: float) -> None:
        """Take a loss scale that the user has chosen."""
        self.set_scale(self.scale._replace(value=value))

    def grow_scale(self, pending: Sequence[Tensor] = ()) -> None:
        """Call after each sound update. Without fp16 in the plan there is nothing for the scale to follow."""
        scale, grows = self.progress.scale, self._run.guard_state.trains_in_fp16
        self.set_scale(scale.after_update() if grows else scale._replace(helps_down_to=None), pending)

    def move_scale(self, *, overflowed: bool) -> None:
        """Do what `GradScaler.update` does."""
        if overflowed:
            self.set_scale(self.scale.after_overflow())
        else:
            self.grow_scale()

    def scale_for(self, repair: Repair) -> str:
        """Take the loss scale at which `repair` was proved, if that matters. Return the words for a lower one."""
        scale = self.scale
        lowers = repair.scale < scale.value
        proved = repair.needs_scale or lowers or scale.value <= min(COLLAPSED, repair.scale / 2)
        self.set_scale(scale.reset_to(repair.scale) if proved else scale._replace(helps_down_to=None))
        drops_scale = not needs_scale(repair.plan, self._run.options.dtype)
        return f"lowered the loss scale to {figure(repair.scale)}; " if lowers and not drops_scale else ""

    def count(self, update: Update, stalled: bool | None, fault: Incident | None) -> None:
        """Record an update, and raise if too many in a row have `stalled` on `fault`. Call it on all ranks."""
        run, step, counts = self._run, self._step, self.progress.counts
        while len(counts) <= update.optimizer:
            counts.append(UpdateCount())
        count = counts[update.optimizer]
        count.note(applied=update.applied, stalled=stalled)
        run.listener.on_update(update)
        if not stalled or fault is None:
            return
        # Bad data often comes in stretches, and a run that has been learning would learn again after one.
        if count.has_stopped(run.options.patience * (2 if fault.cause == "data" and count.applied else 1)):
            who = self._name_of(update.optimizer)
            reason = f"{who} has stopped learning: its last {count.stalled} updates were all lost to this fault"
            if isinstance(run.decide("impossible"), Apply):
                run.warnings.warn(("stalled", who), f"{reason}\n{fault}")
            elif not step.may_diverge():
                raise AmpGuardError(fault, f"{reason[0].upper()}{reason[1:]}.")

    def _name_of(self, index: int) -> str:
        """Return what a message calls an optimizer, or "the run" if there is only one."""
        step = self._step
        if step.manual and len(step.optimizers()) > 1:
            return f"optimizer {index}"
        several = sum(bool(progress.counts) for progress in self._run.guard_state.progress.values()) > 1
        return f"the optimizer of {step.optimizer_key}" if several and step.optimizer_key else "the run"
