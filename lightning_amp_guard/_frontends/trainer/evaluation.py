"""Validation, test and prediction steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.replays import replay_evaluation, why_unreplayable
from lightning_amp_guard._guard.evaluation import EvaluationStep
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls
from lightning_amp_guard._utils.patches import patched

_METHODS = {
    "sanity_check": "validation_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


class TrainerEvaluation(EvaluationStep):
    """The batches of one of the Trainer's stages."""

    def __init__(self, model: LightningModule, guard: Guard, ranks: Ranks, stage: str) -> None:
        super().__init__(guard, ranks, stage)
        self.model = model
        self.method = _METHODS[stage]
        self.unreplayable = why_unreplayable(getattr(model, self.method))
        self.returns_targets = stage != "predict"
        self._step = getattr(model.trainer.strategy, self.method)
        self.may_replay = stage == "validate"

    def __call__(self, *arguments: Any) -> Any:
        self.ranks.wrapper.before_step(training=False)
        self.run(arguments)
        return self.take_output()

    def call(self, arguments: tuple[Any, ...], *, again: bool) -> Any:
        if again:
            private.begin_batch(self.model, arguments[0], self.method)
        return self._step(*arguments)

    def replay(self, calls: Calls, recorder: Recorder) -> None:
        assert self.window is not None
        replay_evaluation(self.model, self.method, self.window.start, calls, recorder)

    def logged(self) -> list[Tensor]:
        return private.first_logged(self.model.trainer, self.window.start) if self.window else []


def attach_evaluation(
    stack: contextlib.ExitStack, model: LightningModule, make: Callable[[str], TrainerEvaluation]
) -> dict[str, TrainerEvaluation]:
    """Get between the strategy and the evaluation steps, until `stack` closes. Returns the step of each stage."""
    steps, trainer = {stage: make(stage) for stage in _METHODS}, model.trainer

    def validation_step(*arguments: Any) -> Any:
        return steps["sanity_check" if trainer.sanity_checking else "validate"](*arguments)

    methods = {"validation_step": validation_step, "test_step": steps["test"], "predict_step": steps["predict"]}
    stack.enter_context(patched(trainer.strategy, **methods))
    return steps
