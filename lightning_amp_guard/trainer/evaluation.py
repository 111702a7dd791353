"""Guarding validation, test and prediction steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from lightning_amp_guard.callbacks.steps import STEP_NAMES, EvaluationStep
from lightning_amp_guard.engine.patches import patched
from lightning_amp_guard.engine.replay import is_out_of_memory
from lightning_amp_guard.engine.watch import outputs_are_sound
from lightning_amp_guard.engine.window import Window
from lightning_amp_guard.trainer import private
from lightning_amp_guard.trainer.session import MOST_REPAIRS, Session


class EvaluationGuard:
    """Checks what each step returns, logs and stores. Its repairs apply to evaluation only."""

    def __init__(self, session: Session) -> None:
        self._session = session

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
        for attempts_left in reversed(range(MOST_REPAIRS + 1)):
            try:
                output = step(*arguments)
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, StopIteration):
                    raise
                finding = session.diagnose(window, replay, "exception", repair=attempts_left > 0)
                if not session.will_repair(finding):
                    if finding.cause != "unknown" and finding.fp32_symptom != "exception":
                        session.give_up(finding, "reported", "the exception goes up", batch)
                    raise
            else:
                if self._is_sound(window, output):
                    break
                finding = session.diagnose(window, replay, "output", repair=attempts_left > 0)
                if not session.will_repair(finding):
                    session.give_up(finding, "reported", "the results of this batch stand as they are", batch)
                    break
            session.repair(finding, batch, "redid the batch")
            (arguments,) = window.rewind()
            private.begin_batch(session.model, arguments[0], name)
        return output

    def _is_sound(self, window: Window, output: Any) -> bool:
        try:
            return outputs_are_sound(
                [output, private.first_logged(self._session.trainer, window.start)], window.start, window.device
            )
        except Exception as error:
            self._session.warn_once("outputs", f"the outputs of an evaluation step could not be checked ({error!r}).")
            return True
