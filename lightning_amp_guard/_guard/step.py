"""What a front end hands to the guard, and how that is replayed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import SOLO, Ranks
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._replay.calls import Calls
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._rollback.gradients import OtherGradients
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._run.guard_state import SHARED
from lightning_amp_guard._utils.patches import AS_IT_IS
from lightning_amp_guard._utils.tensors import weights_of

Arguments = tuple[Any, ...]


class Call(NamedTuple):
    """One call of a step."""

    arguments: Arguments
    position: int = 0
    """Its place in the window. In a replay it is 0."""
    is_last: bool = True
    """Whether no other follows straight after it. If one does, the gradients need not be reduced yet."""
    is_redo: bool = False


def _nothing(*_: Any) -> Any:
    return ()


@dataclass(frozen=True, eq=False)
class Step:
    """How to run the user's code. The real run, the replays and the redo all use `call`."""

    call: Callable[[Call], Any]
    """Runs the forward pass under autocast, hands any loss to `Guard.backward`, and returns the step's output."""
    muted: Callable[[Replay], AbstractContextManager[Any]]
    """Returns a context in which `call` logs nothing, runs no hook of the framework's, and reduces no gradient."""
    stage: str = "train"
    ranks: Ranks = SOLO
    unreplayable: str | None = None
    """Why it can never be run again, if so."""
    optimizers: Callable[[], Sequence[Optimizer]] = _nothing
    optimizer_key: str = SHARED
    """The key of its loss scale and audit schedule in the `GuardState`."""
    manual: bool = False
    """Whether the user's code steps the optimizers itself. Otherwise it is called once for each micro-batch."""
    takes_gradient: bool = False
    """Whether its backward pass takes a `gradient`, as `Tensor.backward` does, and shows the loss to no hook."""
    opens_alone: bool = False
    """Whether one rank may open a window that the others do not. Its front end then calls `Training.prepare`."""
    around: Callable[[Call], AbstractContextManager[Any]] = lambda _: AS_IT_IS
    """Returns the context for a real call, in which the gradients of all but the last micro-batch are not reduced."""
    stand_in: Callable[[Call], Any] | None = None
    """Returns an output of NaN for a call that raised, while the other ranks have yet to learn of that."""
    logged: Callable[[Snapshot], Sequence[Tensor]] = _nothing
    """Returns the results since a snapshot that are neither returned nor stored in the model."""
    drop_bad_logs: Callable[..., Any] = _nothing
    """Takes back the non-finite values that have been logged since a snapshot, by the step or by one hook."""
    undoing: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    """Returns a context for undoing a skipped window, in which the framework keeps its count of steps."""
    defer: Callable[[Incident, Any], None] | None = None
    """Takes each incident with its batch, if the other ranks have yet to hear of it."""
    may_diverge: Callable[[], Any] = _nothing
    """Returns whether the run is meant to diverge now, as in a search for the learning rate."""


class Replay:
    """Runs a step for a `Replayer`. It takes the step's backward passes and updates, and records them.

    Args:
        start: The snapshot that the window began with, which shows what an evaluation step has stored.
        others: Knows the gradients that the window began with, of leaves that no optimizer has.
        on_gradients: Is told whenever it changes which optimizers' fresh gradients a manual step's own code has.
    """

    def __init__(
        self,
        step: Step,
        start: Snapshot,
        others: OtherGradients | None = None,
        on_gradients: Callable[[Sequence[Optimizer]], Any] = _nothing,
    ) -> None:
        self.logged: list[Any] = []
        """Fills with the values that the step logs."""
        self.recorder: Recorder
        self.on_update: Callable[[], Any] = _nothing
        self.scaled: Callable[[Tensor | None], AbstractContextManager[Any]] = contextlib.nullcontext
        """As `DirectSteps.scaled`."""
        self.has_scaled = True
        """Whether the gradients of a backward pass that the step makes by itself may carry the loss scale."""
        self._step, self._start, self._on_gradients = step, start, on_gradients
        self._others = others or OtherGradients(step.optimizers)
        self.position = 0
        """That of the call at hand in the window."""
        self._part = 0
        self._updated = False
        self._unstepped: list[Optimizer] = []

    def __call__(self, calls: Calls, recorder: Recorder) -> None:
        self.recorder, self._part, self._updated = recorder, 0, False
        try:
            with self._others.replaying():
                (self._train if self._step.stage == "train" else self._evaluate)(calls)
        finally:
            self._on_gradients(())
            del self.recorder, self.logged[:]

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        with self._step.muted(self):
            return self._step.call(Call(arguments))

    def _evaluate(self, calls: Calls) -> None:
        """Record the outputs of an evaluation step, or the gradients if `diagnose` was given one that trains."""
        recorder, outputs = self.recorder, [self._call(arguments) for arguments in calls]
        if self._step.stage == "diagnose" and recorder.outcome.losses:  # It has turned out to train.
            recorder.check_gradients(recorder.model.parameters(), 0)
            recorder.keep_gradients(recorder.model.parameters())
        else:
            recorder.keep_outputs([outputs, self.logged], self._start)

    def _train(self, calls: Calls) -> None:
        """Record a window. Each call that only accumulates gradients is one part of it, and so is each update."""
        step, recorder = self._step, self.recorder
        weights = list(recorder.model.parameters()) if step.manual else weights_of(*step.optimizers())
        for self.position, arguments in enumerate(calls):
            with torch.enable_grad():
                output = self._call(arguments)
            self._on_gradients(())
            if isinstance(output, Mapping):
                recorder.keep_extras([value for key, value in output.items() if key != "loss"], "an output")
            recorder.keep_extras(self.logged, "a logged value")
            self.logged.clear()
            if not self._updated and not self._end_part(weights):
                for weight in weights:  # So that the later parts are judged on their own.
                    weight.grad = None
        if not self._updated:
            with self.scaled(None):
                recorder.keep_gradients(weights, scaled=self.has_scaled or bool(recorder.outcome.losses))

    def _end_part(self, weights: Sequence[Tensor]) -> bool:
        """Return whether the gradients of `weights` are finite. If not, the part that ends here is marked as bad."""
        self._part += 1
        return self.recorder.check_gradients(weights, self._part - 1)

    def backward(self, loss: Tensor, run: Callable[[Tensor], Any]) -> Tensor:
        """Scale `loss` and have `run` make its backward pass. Return the loss, unscaled and detached."""
        self._on_gradients(())
        self._others.find(loss)
        with self.scaled(loss):
            self.recorder.backward(loss, run)
        self._unstepped = list(self._step.optimizers())
        self._on_gradients(self._unstepped)
        return loss.detach()

    def commit(self, optimizer: Optimizer) -> None:
        """Record the gradients that `optimizer` would apply now."""
        self._on_gradients(())
        self._end_part(weights_of(optimizer))
        with self.scaled(None):
            self.recorder.keep_gradients(weights_of(optimizer))
        self.on_update()
        self._updated = True
        self._unstepped = [other for other in self._unstepped if other is not optimizer]
        self._on_gradients(self._unstepped)
