"""`Guard`: the events that a front end sends."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._guard.evaluation import Evaluation
from lightning_amp_guard._guard.half_weights import HalfWeights
from lightning_amp_guard._guard.manual import ManualTraining
from lightning_amp_guard._guard.step import Arguments, Step
from lightning_amp_guard._guard.training import Training
from lightning_amp_guard._monitors.view import Advisor
from lightning_amp_guard._ops.upcast import with_casts
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._report import messages
from lightning_amp_guard._report.listener import log
from lightning_amp_guard._run.decision import APPLY
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._run.scaler import Scaler

_FEWEST_CALLS = 256
"""How many calls a loop makes at least between two scans for a change of stage."""


class Guard:
    """Guards the steps of one run.

    A front end calls `train` with each batch. Its step calls `backward`, and `commit` comes before each optimizer
    step. An evaluation step needs only `evaluate`.

    Args:
        widened: The modules whose half weights were stored in fp32 before the run began.
    """

    def __init__(self, run: Run, widened: list[str]) -> None:
        self.run = run
        self.training: Training
        """What runs the training step that was added or called last."""
        self._half_weights = HalfWeights(run, widened)
        self._trainings: dict[Step, Training] = {}
        self._evaluations: dict[Step, Evaluation] = {}
        self._current: Training | Evaluation | None = None
        run.guard_state.is_unchecked = True
        self._calls_since_scan = 0

    def add(self, step: Step, scaler: Scaler | None = None) -> Training:
        """Make a training step known ahead of its first call. `scaler` is the one that the user's code can reach."""
        scaler = scaler or Scaler(self.run.device, self.run.guard_state.progress[step.optimizer_key].scale)
        kind = ManualTraining if step.manual else Training
        self.training = self._trainings[step] = kind(self.run, step, scaler, self._half_weights)
        return self.training

    def train(self, step: Step, *calls: Arguments, first: bool = False) -> list[Any]:
        """Call `step` with each tuple of arguments. Call it on all ranks.

        The calls join the window that is open, unless they are the `first` of one. Returns the outputs of the whole
        window, in a list that a redo updates, with None for a micro-batch that it leaves out.
        """
        self.training = training = self._trainings[step]
        self._switch_to(training, trains=True)
        return training.call(calls, first=first)

    def begin(self, *, first: bool) -> None:
        """As `train`, for a call of the last step that the front end makes itself, and whose arguments come later."""
        self._switch_to(self.training, trains=True)
        self.training.begin([()], first=first)

    def resume_training(self) -> None:
        """Go back to the open window, if an evaluation step has run since its last call."""
        if self._current is not self.training:
            self._switch_to(self.training, trains=True)

    def backward(self, loss: Tensor, run: Callable[..., Any] = Tensor.backward) -> Any:
        """Scale `loss` and have `run` make its backward pass. In a replay, record it."""
        if self.run.guard_state.casts is not None:
            run = functools.partial(with_casts, self.run.guard_state.casts, run)
        return (self.training.replay or self.training).backward(loss, run)

    def commit(self, *optimizers: Optimizer, update: Callable[[bool], Any] | None = None) -> bool:
        """Unscale the gradients, check the window, and repair it if it has failed. A collective.

        Returns True if the optimizers are to step. A front end that steps them itself does so in `update`, which gets
        that answer before the loss scale moves on.
        """
        return self.training.commit(optimizers, update)

    def step(self, optimizer: Optimizer, *args: Any) -> Any:
        """Return `optimizer.step(*args)`, for a framework that replaces that method between `commit` and the call."""
        if self._half_weights.pending:
            self._half_weights.steps.patch(optimizer)
        return optimizer.step(*args)

    def follow_scales(self) -> None:
        """Scale later losses as the `GuardState` says. Call it when that has been loaded."""
        for training in self._trainings.values():
            training.scaler.set(training.updates.scale.value)

    def check_weights(self, ranks: Ranks, *, stops: bool = True) -> bool:
        """Return whether an update has spoiled weights, and say so. Call it when training ends. A collective."""
        return self._half_weights.steps.check_weights(ranks, stops=stops)

    def evaluation(self, step: Step) -> Evaluation:
        if step not in self._evaluations:
            self._evaluations[step] = Evaluation(self.run, step)
        return self._evaluations[step]

    def evaluate(self, step: Step, arguments: Arguments) -> Any:
        """Return the output of `step`, repaired if need be. For a sharded model this is a collective."""
        evaluation = self.evaluation(step)
        self._switch_to(evaluation, trains=False)
        return evaluation.call(arguments)

    @property
    def plan(self) -> Plan | None:
        """The plan of the call that is running, be that real or a replay."""
        replay = self._current and self._current.replay
        return replay.recorder.plan if replay else self.run.attachment.plan

    def advisor(self, step: Step) -> Advisor:
        """Return what samples of ranges may ask for, when they are of this training step."""
        auditor = self._trainings[step].auditor

        def request_promotion(peaks: Mapping[str, float]) -> None:
            auditor.near_limit = dict(peaks) if self.run.decide("optional") == APPLY else {}

        return Advisor(auditor.audit_soon, request_promotion)

    def _switch_to(self, runner: Training | Evaluation, *, trains: bool) -> None:
        """Make `runner` the current one, and attach the plan for its stage."""
        run, previous, self._current = self.run, self._current, runner
        if run.guard_state.is_unchecked and runner.step.stage != "sanity_check":
            run.guard_state.is_unchecked = False
            self._drop_missing_modules()
            self._tell_of_limits()
        plan = run.guard_state.training_plan if trains else run.guard_state.plan
        self._calls_since_scan += 1
        if previous is None or (previous.step.stage != runner.step.stage and self._is_worth_a_scan(previous, runner)):
            run.state.scan()
            self._calls_since_scan = 0
        if plan is not run.attachment.plan or plan:  # Its regions may no longer fit the model.
            run.attachment.attach(plan)

    def _is_worth_a_scan(self, *runners: Training | Evaluation) -> bool:
        """Return whether to scan the model between two stages. A loop may evaluate a teacher in every step."""
        return self._calls_since_scan >= _FEWEST_CALLS or all(runner.step.stage != "run" for runner in runners)

    def _drop_missing_modules(self) -> None:
        """Fit a stored plan to the model. That waits for a step, since a hook may add modules after the loading."""
        run = self.run
        if (gone := run.guard_state.keep_only(dict(named_modules(run.model, shared=True)))) and run.prints:
            log.warning("%s", messages.dropped(gone))

    def _tell_of_limits(self) -> None:
        """Say so if the options have overruled a plan that came from a checkpoint or an earlier run."""
        run = self.run
        allowed, stored = run.guard_state.plan, run.guard_state.unlimited_plan
        if stored != allowed and run.prints and run.warnings.is_new("limits"):
            log.warning("%s", messages.overruled(stored, allowed))
