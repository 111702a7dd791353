"""What all front ends of a training step have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._diagnosis.finding import Finding, OtherFault
from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.rescue import run_or_rescue
from lightning_amp_guard._distributed.signal import FailureSignal
from lightning_amp_guard._guard.auditor import Auditor
from lightning_amp_guard._guard.decision import Attempt, Stake
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.half_weights import HalfWeights
from lightning_amp_guard._guard.loss_scale import LossScale
from lightning_amp_guard._guard.precautions import withdraw_precautions
from lightning_amp_guard._guard.scaler import Scaler
from lightning_amp_guard._guard.step import Step
from lightning_amp_guard._hooks.clipping import Clipping
from lightning_amp_guard._hooks.notices import Notices, announce
from lightning_amp_guard._report.hook_wording import incident_of, overflow_reached
from lightning_amp_guard._rollback.census import Census
from lightning_amp_guard._rollback.graphs import reached
from lightning_amp_guard._rollback.health import Health, HealthCheck
from lightning_amp_guard._utils.repeats import is_due
from lightning_amp_guard._utils.tensors import as_scalar, weights_of

T = TypeVar("T")
LONGEST_WINDOW = 128
"""The most batches that are kept while no optimizer steps."""


class TrainingStep(Step):
    """Records a window of batches, and reads its health where GradScaler would: just before an optimizer steps."""

    def __init__(self, guard: Guard, ranks: Ranks, scaler: Scaler, half_weights: HalfWeights, notices: Notices) -> None:
        super().__init__(ranks)
        self.guard = guard
        self.scaler = scaler
        self.auditor = Auditor(guard, self)
        self.clipping = Clipping(guard, self, scaler, self.auditor, notices)
        self._half_weights = half_weights
        self.stalls = half_weights.stalls
        self._check = HealthCheck(guard.state, guard.device)
        self._signal = FailureSignal(self._check)
        self._left_out: frozenset[int] | None = None
        self._losses: list[Tensor] = []
        self._readings: list[Health] = []
        self._windows = 0
        self._graphs: dict[Any, str] = {}
        self._stale_graphs: set[str] = set()

    @property
    def scale(self) -> LossScale:
        return self.guard.ledger.track(self.track).scale

    @property
    def signalling(self) -> bool:
        """Whether a rank's failure is being passed to the others through the gradients."""
        return self.ranks.several and self._left_out is None

    def rescale(self, value: float, pending: Sequence[Tensor] = ()) -> None:
        self.scaler.set(value, pending)

    @contextlib.contextmanager
    def replaying_at(self, scale: float) -> Iterator[None]:
        self._signal.stop()
        before = self.scaler.value
        self.scaler.set(scale)
        try:
            with self.clipping.watching():
                yield
        finally:
            self.scaler.set(before)

    def open_window(self, *calls: tuple[Any, ...], **how: Any) -> list[tuple[Any, ...]]:
        """Start a window, and return the arguments to make these calls with. Call it on all ranks.

        `how` goes to `Window`.
        """
        guard = self.guard
        self.clipping.before_window()
        self.release_window()
        self._losses, self._readings, self._left_out = [], [], None
        self._half_weights.check()
        full = self.auditor.before_window(calls, self.scaler.tensor, how)
        self._half_weights.trained.before_window(self.ranks)
        self.stalls.before_window(self, self.auditor.audit if full else None)
        if full or is_due(self._windows):
            guard.state.scan()
            self._stale_graphs.clear()
        self.number, self._windows = self._windows, self._windows + 1
        if self.signalling:
            self._signal.start()
        self.window = guard.record(self, None, calls[0], full=full, **how)
        for arguments in calls[1:]:
            self.window = self.window and guard.record(self, self.window, arguments)
        if self.auditor.audit and self.window and isinstance(self.window.start, Census):
            self.stalls.follow(self.auditor.audit, self.window.start)
        self._graphs = {}
        return self._recorded(calls)

    def add_call(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Add a call to the window, and return the arguments to make it with."""
        self.auditor.before_call(arguments, self.scaler.tensor)
        self.window = self.window and self.guard.record(self, self.window, arguments)
        return self._recorded([arguments])[0]

    def pause_window(self) -> None:
        """Call when a call has ended and another will follow."""
        try:
            if self.window is not None:
                self.window.pause()
        except MemoryError as error:
            self.guard.warnings.warn("host", f"{error}. Training goes on, but such an update cannot be repaired.")
            self.release_window()

    def _recorded(self, calls: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        if self.window is None or self.unreplayable:
            return list(calls)
        batches = self.window.batches[-len(calls) :]
        self._graphs |= {tensor.grad_fn: "" for batch in batches for tensor in batch.tensors if tensor.grad_fn}
        if len(self.window) == len(calls):
            self._graphs |= {node: name for node, name in self.stored_graphs() if name not in self._stale_graphs}
        return [batch.arguments for batch in batches]

    def stored_graphs(self) -> Iterator[tuple[Any, str]]:
        """The autograd nodes of the tensors in the modules' attributes, with their names."""
        for slot in self.guard.state.attributes:
            if isinstance(value := slot.holder.get(slot.key), Tensor) and value.grad_fn is not None:
                yield value.grad_fn, slot.name

    def close_window(self) -> None:
        self.stalls.after_window(sound=True)
        self.auditor.after_window()
        self.release_window()
        self._signal.stop()
        self._left_out, self._graphs = None, {}

    def kept(self) -> Iterator[Tensor]:
        """The tensors that the window has left in the model."""
        if self.window is not None:
            yield from (new for _, new, _ in self.window.start.changes(self.guard.state.slots))

    def judged(self, attempt: Attempt) -> Attempt:
        """Add what audits know to an attempt that has just been read. Call it on all ranks."""
        if self._left_out is not None:
            return attempt
        if self.window is not None:
            with self.guard.warnings.tolerating("looking at what a step changed", "a rollback may miss some of it"):
                self.window.learn()
        return self.auditor.judge(attempt, self.kept(), (attempt.scale or self.scale).value)

    def run_call(
        self,
        call: int,
        run: Callable[[], T],
        rerun: Callable[[tuple[Any, ...]], T],
        stand_in: Callable[[], T] | None = None,
    ) -> T:
        """Make call number `call` of the window. On several ranks, see that an exception reaches the others."""

        def watched() -> T:
            with self.clipping.watching(), self.auditor.watching(self.window):
                return run()

        if not self.ranks.several:
            return watched()
        window = None if self.unreplayable else self.window
        return run_or_rescue(self.ranks, self.guard.attachment, window, call, watched, rerun, stand_in)

    def before_backward(self, loss: Tensor) -> Tensor:
        """Call with each loss, before it is scaled. Returns the loss to go on with."""
        self._losses.append(as_scalar(loss))
        self.auditor.before_backward(loss)
        if self._graphs and self.window is not None:
            if reached(loss, self._graphs):
                self.window.retains_graph = True
            else:  # Such as the last step's loss, which would cost this walk on every step.
                self._stale_graphs.update(self._graphs.values())
        alarmed, audit = self.ranks.raised is not None, self.auditor.audit
        if not (self.signalling or alarmed):
            return loss
        with self.auditor.pause():
            # A rank that audits alone has only the gradients by which to call the others.
            alarmed |= audit is not None and not audit.everywhere and self.auditor.is_suspicious(self.kept())
            return self._signal.spread(loss, raised=alarmed)

    def read(self, *optimizers: Optimizer) -> Health:
        """Unscale the gradients and make the step's one transfer to the host. Call it on all ranks."""
        self._signal.stop()
        self._half_weights.check()
        self._half_weights.trained.before_update(optimizers)
        found_inf = [flag for optimizer in optimizers for flag in self.scaler.unscale(optimizer)]
        losses, self._losses = self._losses, []
        health = self._check.read(self.window.start if self.window else None, losses, found_inf, self.scaler.tensor)
        if health.scale != self.scaler.value:  # The user has set it.
            self.scaler.value = health.scale
            self.guard.set_scale(self, self.scale._replace(value=health.scale))
        if health.symptom == "loss" and not (health.gradients_finite or health.poisoned) and self.auditor.uses_scale:
            health = health._replace(loss=None)  # A scale that is too high reaches the loss of such a step too.
        if self.ranks.several:
            own, health = health, self.ranks.align(health, weights_of(*optimizers), signalling=self.signalling)
            if own.symptom and not health.symptom:
                self.restore(own)
        self._readings.append(health)
        return health

    def read_window(self, *optimizers: Optimizer) -> Attempt:
        """`read`, for a window of micro-batches that ends in one update."""
        self._readings = []
        health = self.read(*optimizers)
        if health.symptom is None and self._left_out is None:
            return self.judged(Attempt(loss=health.loss))
        attempt = Attempt(
            health.symptom,
            loss=health.loss,
            poisoned=len(health.poisoned),
            parts=frozenset(range(len(self.window) if self.window else 1)),
            gradients_finite=health.gradients_finite,
            gradients_lost=self.signalling,
            redoable=self.window is not None and not self.unreplayable,
            left_out=self._left_out,
        )
        return self.judged(attempt)

    def read_without_update(self, backwards: int) -> Attempt:
        """Check a batch that makes no update, after that many backward passes. Several ranks could not agree on it."""
        if self.ranks.several or self.window is None:
            return Attempt()
        losses = self._losses[len(self._losses) - backwards :]
        health = self._check.read(self.window.start, losses, [], self.scaler.tensor)
        self._readings = [health]
        stake: Stake = "gradients" if backwards else "state"
        return self.judged(Attempt(health.symptom, stake, poisoned=len(health.poisoned)))

    def make_room(self) -> bool:
        return withdraw_precautions(self.guard, self)

    def redo(self, without: frozenset[int] | None) -> Attempt:
        assert self.window is not None
        self._losses, self._readings, self._left_out = [], [], without
        self.auditor.before_redo()
        self._half_weights.trained.before_window(self.ranks)
        self.stalls.after_window(sound=False)
        if without is None:
            return self.rerun(frozenset())
        with self.window.keeping_progress():
            return self.rerun(without)

    def rerun(self, without: frozenset[int]) -> Attempt:
        """Drop the window's gradients, rewind it, and make its calls again."""
        raise NotImplementedError

    def undo(self, *, only_damage: bool) -> None:
        self.stalls.after_window(sound=False)
        if self.window is None:
            return
        if only_damage:
            for health in self._readings:
                self.restore(health)
        else:
            with self.window.keeping_progress():
                for _ in self.window.rewind():
                    pass

    def after_overflow(self) -> None:
        own = [slot.name for health in self._readings for slot in health.poisoned]
        if names := list(dict.fromkeys(name for of_rank in self.group.gather(own) for name in of_rank)):
            self.undo(only_damage=True)
            guard, remark = self.guard, overflow_reached(names, None)
            announce(guard, incident_of(remark, None, None, guard.options.on_fault, step=guard.now))

    def restore(self, health: Health) -> None:
        """Put back what had turned non-finite."""
        for slot in health.poisoned if self.window else ():
            self.window.start.restore_slot(slot)  # type: ignore[union-attr]

    def batch(self, finding: Finding) -> Any:
        bad = finding.bad_parts if isinstance(finding, OtherFault) and not self.steps_inside else None
        return next(iter(self.window.arguments(min(bad))), None) if bad and self.window else super().batch(finding)
