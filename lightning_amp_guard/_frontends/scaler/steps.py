"""Telling the guard of a loop's micro-batches while the loop makes their calls."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._frontends.loop.parts import LoopParts
from lightning_amp_guard._frontends.loop.steps import call_under_plan
from lightning_amp_guard._frontends.scaler.gradients import GradientWatch
from lightning_amp_guard._frontends.scaler.interception import paused
from lightning_amp_guard._frontends.scaler.player import Player, stand_in_for_loss
from lightning_amp_guard._frontends.scaler.tape import USE_AMP_GUARD, Tape
from lightning_amp_guard._guard.step import Call, Step
from lightning_amp_guard._ops.upcast import with_casts
from lightning_amp_guard._rollback.batches import Batch
from lightning_amp_guard._run.decision import StepReport
from lightning_amp_guard._utils.formats import unmasked_max
from lightning_amp_guard._utils.tensors import all_finite, is_measurable, non_finite, state_of, weights_of
from lightning_amp_guard._utils.tree import tensors_in

_MOST_DISCARDED = 16
"""After this many backward passes whose gradients are discarded, the loop is taken not to be training."""


class TapedSteps:
    """Makes a loop's calls while the guard records and audits its window."""

    def __init__(self, parts: LoopParts) -> None:
        self._parts, self._run, self._guard, self._device = parts, parts.run, parts.guard, parts.run.device.type
        self._optimizer: Any = SimpleNamespace(param_groups=[], state={})
        """Stands for the optimizers, which are not known before `unscale_`."""
        self._reads_arrays = False
        """Whether the loop has been seen to read more than a loss before a backward pass."""
        self._masks_output = False
        """Whether the model has been seen to give NaN or inf for finite inputs, and no plan would change that."""
        self._player, self._gradients = Player(parts.guard, parts.modules), GradientWatch()
        self.tapes, self.writes, self.redone = self._player.tapes, self._player.writes, self._player.redone
        reducing = parts.parallel.reducing(list(parts.run.model.parameters()))
        self.training = parts.add_step(
            self._player.play,
            reducing,
            optimizers=lambda: [self._optimizer],
            # Nothing tells a step from a forward pass that one rank makes for itself.
            opens_alone=parts.parallel.ranks.may_take_other_paths,
            stand_in=None,
        )
        self._evaluation = Step(self._evaluate, self.training.step.muted, "run", parts.parallel.ranks)
        self.training.diagnoser.review = self._player.review
        parts.around.stepping = parts.optimizers.known
        self._scan()
        self.between_windows()

    def _scan(self) -> None:
        """Note the model's modules, weights and buffers as they are now. Walks the whole model."""
        model, self._outline = self._run.model, self._run.state.inventory.outline
        self.modules = {id(part) for given in self._parts.modules for part in given.modules()}
        """The `id` of each module of the model, and of its wrappers."""
        self._gradients.weights = weights = list(model.parameters())
        self._own = {id(tensor): tensor for tensor in (*weights, *model.buffers())}  # No other tensor gets their ids.
        self._optimizer.param_groups = [{"params": weights}]

    def why_unguarded(self) -> str | None:
        """Return why the scaler has to do just what `GradScaler` does, if so. Otherwise the ranks could part."""
        if self._parts.parallel.may_be_uneven():
            return "a rank that has left under DDP's join() could take no part in a diagnosis"
        if self._parts.parallel.may_reduce_by_hand():
            return "a repair would not reach the other ranks. Wrap the model in DDP, and pass the wrapper"
        return None

    def between_windows(self) -> None:
        """Do what the ranks must do together before a window. Call it on all ranks, when no update is under way."""
        if self.training.step.opens_alone and not self._parts.parallel.may_be_uneven():
            self.training.prepare()

    def begin(self, tensors: list[Tensor]) -> Tape:
        """Begin a micro-batch, and unless there are earlier ones, a window. It makes no collective."""
        training = self.training
        if len(self.tapes) > _MOST_DISCARDED and self._gradients.are_cleared():
            self._forget_window()
        if is_first := not self.tapes:
            training.diagnoser.number -= bool(training.outputs)  # A window that came to no update does not count.
            self._run.now, training.auditor.near_limit = self._parts.updates, {}  # There is no tape yet to replay.
            self._parts.before_window(training, self._parts.parallel.ranks.wrapper)
        else:
            training.keep_calls(len(self.tapes))
            training.pause()
        self._guard.begin(first=is_first)
        training.auditor.before_batch(tensors)
        if training.auditor.due or self._run.state.inventory.outline is not self._outline:
            self._scan()
        self._player.settings.begin(len(self.tapes), self._run.state.inventory.holders, learns=training.auditor.learns)
        return Tape(self._own, self._device, edited=self._run.state.edits_batches, learns=training.auditor.learns)

    def call(self, tape: Tape, function: Any, args: Any, kwargs: Any) -> Any:
        """Make a call under the plan, and add it to the tape. One that raises is repaired if it can be."""
        self._guard.resume_training()
        entry = tape.begin(function, args, kwargs)
        new_args, new_kwargs = self.redone.current((args, kwargs))
        is_module = isinstance(function, nn.Module)
        noting = self._player.settings.noting(entry, function) if is_module else contextlib.nullcontext()
        try:
            with noting, self.training.watching(goes_on=True):
                output = self._player.under_plan(entry.function, entry.function)(*new_args, **new_kwargs)
        except Exception as error:
            # Python itself probes a tensor with calls that raise AttributeError.
            if isinstance(error, AttributeError) or self.training.ranks.is_final(error):
                raise
            tape.entries.append(entry)
            try:
                self._settle_unfinished(tape, StepReport("exception", error=error))
            finally:
                tape.entries.pop()
            output, self._player.output = self._player.output, None
        tape.add(entry, args, output)
        if is_module and (self._reads_arrays or self.training.auditor.learns):
            outputs = filter(is_measurable, tensors_in(output, objects=True))
            tape.peaks = [unmasked_max(tensor.detach()) for tensor in outputs if tensor.requires_grad]
        return output

    def evaluate(self, module: nn.Module, args: Any, kwargs: Any, *, within_batch: bool) -> Any:
        """Return the output of a call that is on no tape and needs no gradient, repaired if need be."""
        if torch.get_autocast_dtype(self._device) != self._run.options.dtype:
            return module(*args, **kwargs)
        if not (self.tapes or within_batch):  # A sample that all ranks may have begun must go on.
            self._parts.monitors.on_replay()
        self._run.now = self._parts.updates
        return self._guard.evaluate(self._evaluation, (args, kwargs, module))

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss of the open tape times the scale."""
        with paused(), self.training.watching(goes_on=True):
            return self._guard.backward(self.redone.current(loss), lambda scaled: scaled)

    def scale_unrecorded(self, loss: Tensor, reason: str) -> Tensor:
        """Return `loss` times the scale, and give up on its window for this reason."""
        self._give_up(reason)
        if not self.tapes:
            why = self.why_unguarded() or self.training.diagnoser.flaw
            self._run.warnings.warn("tape", f"a step is not guarded, since {why}.")
        loss = self.redone.current(loss)
        return self.training.scaler.scale(loss) if self._run.options.dtype is torch.float16 else loss

    def without_backward(self, tape: Tape, loss: Tensor, reason: str) -> None:
        """End a tape whose scaled loss has had no backward pass. If it has made gradients all the same, it counts."""
        if not self._gradients.are_cleared() and self._gradients.have_changed():
            tape.flaw = tape.flaw or reason
            self.backward(tape, loss, lambda: None)
        else:
            del self.training.losses[len(self.tapes) :]

    def backward(self, tape: Tape, loss: Tensor, run: Callable[[], Any], *, retain_graph: bool = False) -> None:
        """End the tape with the backward pass of `loss`, which `run` makes."""
        self._guard.resume_training()
        if not self.tapes:
            self._gradients.before_first_backward()
            if self.training.others.are_known:  # The loop may have cleared them since the forward pass.
                self.training.others.save()
        if self._gradients.waiting:
            tape.flaw = "one optimizer accumulates gradients across the steps of another"
        tape.end(self._player.backward, loss, retain_graph=retain_graph)
        self._hand_over(tape)
        tape.release()
        if (window := self.training.window) is not None:
            window.losses = {**window.losses, len(self.tapes) - 1: loss.detach()}
        casts = self._run.guard_state.casts
        # A backward pass inside the autocast block would undo a promotion.
        autocast = torch.autocast(self._device, enabled=False) if self._guard.plan else contextlib.nullcontext()
        try:
            with autocast, self.training.watching():
                run() if casts is None else with_casts(casts, lambda _: run(), loss)
        except Exception as error:
            if self.training.ranks.is_final(error):
                raise
            self.training.settle(StepReport("exception", error=error))
        self._gradients.after_backward()

    def commit(self, optimizer: Optimizer, update: Callable[[bool], Any]) -> bool | None:
        """As `Guard.commit`, for the micro-batches so far. Return None if there are none."""
        taken = set(map(id, weights_of(optimizer)))
        self._gradients.take(taken)
        if not self.tapes:
            self._forget_window()
            return None
        self._check_gradients()
        self.training.keep_calls(len(self.tapes))
        self._guard.resume_training()
        others = [weight for weight in self._gradients.weights if id(weight) not in taken]
        self._optimizer.param_groups = [*optimizer.param_groups, {"params": others}]
        self._optimizer.state = state_of(optimizer)
        try:
            with paused():
                applies = self._guard.commit(optimizer, update=update)
        finally:
            self._forget_window()
            if self.training.outputs:
                self.training.close()
        self._gradients.leave(others)
        self._parts.monitors.after_batch()
        self._parts.updates += 1
        return applies

    def before_read(self, tape: Tape, tensor: Tensor) -> None:
        """Repair a micro-batch that has failed, before the loop reads from it. The loop may stop at NaN, or use it."""
        self._guard.resume_training()
        is_number = tensor.is_floating_point() and tensor.numel() == 1
        bad = _non_finite([tensor] if is_number else tape.results())
        self._reads_arrays |= not is_number
        # The loop has let go of an output that is not finite, which only a repair would show to be a fault.
        if in_doubt := bool(not (bad or is_number or self._masks_output) and _non_finite(tape.peaks)):
            bad, tape.peaks = _non_finite(tape.nearest_to_output()), []
        if not bad or tape.is_settled:
            return
        loss = min(bad, key=Tensor.numel)
        if loss.numel() > 1:
            with torch.enable_grad():
                loss = self.call(tape, stand_in_for_loss, (loss,), {})
        self.training.losses.append(loss.detach())
        report = self.training.read_without_update(1)
        self.training.losses.pop()
        self._settle_unfinished(tape, report if in_doubt else report._replace(kind="state"))
        tape.is_settled = not all_finite(loss)
        self._masks_output |= in_doubt and tape.is_settled and not _non_finite(tape.inputs)

    def before_late_read(self, tape: Tape) -> None:
        """As `before_read`, for the last micro-batch once it has had its backward pass.

        A fault with no repair is left to the update.
        """
        if tape.is_settled:
            return
        tape.is_settled = True
        if any(non_finite(self.training.losses[-1:])):
            self._guard.resume_training()
            self._check_gradients()
            self._settle(self.training.read_without_update(1))

    def _settle_unfinished(self, tape: Tape, report: StepReport) -> None:
        """Have a micro-batch that has failed before its backward pass diagnosed, and redone as far as it had got."""
        self._hand_over(tape)
        try:
            self._settle(report)
        finally:
            self.tapes.pop()

    def _settle(self, report: StepReport) -> None:
        """As `Runner.settle`, from inside one of the loop's calls."""
        try:
            with paused(), torch.inference_mode(False):
                self.training.settle(report)
        finally:
            self._gradients.after_backward()

    def _hand_over(self, tape: Tape) -> None:
        """Make the tape the last call of the window, with its inputs as the batch."""
        if self.tapes and self._gradients.are_cleared():
            tape.discards = True
        elif self.tapes:
            self._check_gradients()
        inputs, window = tape.finish(), self.training.window
        self._run.state.edits_batches |= tape.edited
        self.tapes.append(tape)
        if tape.flaw is not None:
            self._give_up(tape.flaw)
        if window is not None:
            window.batches[-1], window.is_partial = Batch((inputs,), edited=tape.writes), True

    def _check_gradients(self) -> None:
        if self._gradients.have_changed():
            self._give_up("the loop changes gradients before they are unscaled, which a redo would not do")

    def _give_up(self, reason: str) -> None:
        """Have the window at hand never replayed. The first reason is the one that an incident gives."""
        diagnoser = self.training.diagnoser
        diagnoser.flaw = diagnoser.flaw or f"{reason}. {USE_AMP_GUARD}"

    def _forget_window(self) -> None:
        self._player.clear()
        self.training.diagnoser.flaw = None

    def _evaluate(self, call: Call) -> Any:
        args, kwargs, module = call.arguments
        return call_under_plan(self._guard.plan, self._run.autocast(), module, *args, **kwargs)


def _non_finite(tensors: list[Tensor]) -> list[Tensor]:
    """Return those that hold NaN or inf, masks aside."""
    return list(itertools.compress(tensors, non_finite(tensors, masks=[True] * len(tensors))))
