"""Guarding validation, test and prediction steps."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_amp_guard.base.memory import is_out_of_memory
from lightning_amp_guard.base.patches import patched
from lightning_amp_guard.diagnosis.audit import audit
from lightning_amp_guard.guard.guard import MOST_REPAIRS, Session
from lightning_amp_guard.integrations import private
from lightning_amp_guard.integrations.replays import EvaluationStep
from lightning_amp_guard.integrations.training_loop import is_due
from lightning_amp_guard.plan.regions import STEP_NAMES
from lightning_amp_guard.ranges.hooks import RangeHooks
from lightning_amp_guard.replay.outcome import ReplayError
from lightning_amp_guard.rollback.health import bad_outputs
from lightning_amp_guard.rollback.window import Window

_LONGEST_GAP = 64


class EvaluationGuard:
    """Checks what each step returns, logs and stores. Its repairs apply to evaluation only."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._bad: list[Tensor] = []
        self._tolerated: Counter[str] = Counter()
        """How many tensors of each stage's step have been found to hold NaN on purpose, such as masked targets."""
        self._runs: Counter[str] = Counter()
        self._audited_at = -1
        self._validations = 0

    def attach(self, stack: contextlib.ExitStack) -> None:
        strategy = self._session.trainer.strategy
        steps = {name: functools.partial(self._guard, name, getattr(strategy, name)) for name in STEP_NAMES[1:]}
        stack.enter_context(patched(strategy, **steps))

    def _guard(self, name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        session = self._session
        stage = session.trainer.state.stage
        session.enter(stage.value if stage else "validate", name)
        window = session.record(None, arguments)
        if window is None:
            return step(*arguments)
        batch = window.arguments(0)[0]
        replay = EvaluationStep(session.model, name, window.start)
        if session.stage == "validate" and session.trainer.global_step != self._audited_at:
            self._audit(window, replay)
        for attempts_left in reversed(range(MOST_REPAIRS + 1)):
            try:
                output, suspicious = self._run(step, arguments)
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, StopIteration):
                    raise
                finding = session.diagnose(window, replay, "exception", repair=attempts_left > 0)
                if not session.will_repair(finding):
                    if finding.explains_exception:
                        session.give_up(finding, "reported", "the exception goes up", batch)
                    raise
            else:
                sound = self._is_sound(window, output)
                if sound and not suspicious:
                    break
                finding = session.diagnose(window, replay, "output", repair=attempts_left > 0)
                if sound and not finding.is_about_precision:
                    break
                if finding.fp32_symptom == "output" and name != "predict_step" and self._only_arrays_are_bad():
                    self._tolerated[session.stage] = len(self._bad)
                    break
                if not session.will_repair(finding):
                    session.give_up(finding, "reported", "the results of this batch stand as they are", batch)
                    break
            session.repair(finding, batch, "redid the batch")
            (arguments,) = window.rewind()
            private.begin_batch(session.model, arguments[0], name)
        return output

    def _run(self, step: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, bool]:
        """The step's output, and whether a module was seen to return NaN or inf on the way.

        Tokens and accuracies are finite whatever the logits were, so some batches get hooks on every module.
        """
        session = self._session
        self._runs[session.stage] += 1
        count = self._runs[session.stage]
        if not session.options.audit or session.ranks.several or not (is_due(count) or count % _LONGEST_GAP == 0):
            return step(*arguments), False
        hooks = RangeHooks(session.model, [torch.float16])
        try:
            output = step(*arguments)
        finally:
            hooks.remove()
        return output, hooks.saw_non_finite(session.device)

    def _audit(self, window: Window, replay: EvaluationStep) -> None:
        """Compare the first batch of a fit's 1st, 2nd, 4th, ... validation with fp32, for a hidden overflow.

        Steps of the other stages often write files, so they run again only when they fail.
        """
        session = self._session
        self._audited_at, self._validations = session.trainer.global_step, self._validations + 1
        fitting = session.trainer.state.fn == "fit"
        if not (fitting and session.options.audit and is_due(self._validations)) or session.ranks.several:
            return
        with contextlib.suppress(ReplayError):
            result, replays = session.examine(window, replay, lambda r: audit(r, session.settings(), suspected=False))
            if result.finding is not None:
                finding = replace(result.finding, replays=replays)
                session.act_on_audit(finding, window.arguments(0)[0], "found by an audit, before the batch")

    def _is_sound(self, window: Window, output: Any) -> bool:
        session = self._session
        try:
            logged = private.first_logged(session.trainer, window.start)
            self._bad = bad_outputs([output, logged], window.start, window.device)
        except Exception as error:
            session.warn_once("outputs", f"the outputs of an evaluation step could not be checked ({error!r}).")
            return True
        return len(self._bad) <= self._tolerated[session.stage] and all(tensor.numel() > 1 for tensor in self._bad)

    def _only_arrays_are_bad(self) -> bool:
        return all(tensor.numel() > 1 for tensor in self._bad) and not self._session.ranks.together
