"""Running a recorded window again under another plan, leaving no trace on the model."""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard.base.device import release_cached_memory
from lightning_amp_guard.base.memory import bytes_of, host_budget, is_out_of_memory
from lightning_amp_guard.base.tensors import is_measurable, local
from lightning_amp_guard.base.threads import silenced, uncompiled
from lightning_amp_guard.base.tree import tensors_in
from lightning_amp_guard.plan import Plan
from lightning_amp_guard.plan.regions import Regions
from lightning_amp_guard.replay.draws import common_draws
from lightning_amp_guard.replay.iterators import Iterators
from lightning_amp_guard.replay.outcome import Outcome, ReplayError
from lightning_amp_guard.replay.recorder import Recorder
from lightning_amp_guard.rollback.snapshot import Snapshot
from lightning_amp_guard.rollback.state import Slot
from lightning_amp_guard.rollback.window import Window
from lightning_amp_guard.tracing.shadows import Shadows
from lightning_amp_guard.tracing.suspects import Screen
from lightning_amp_guard.tracing.tracer import Tracer

Calls = Iterator[tuple[Any, ...]]
Replay = Callable[[Calls, Recorder], None]
"""Runs the user's step once for each tuple of arguments, under autocast, and reports to the recorder."""


class Alteration(NamedTuple):
    """Multiplies every weight by `factor`, plus normal noise of size `noise` from a generator of its own."""

    factor: float = 1.0
    noise: float = 0.0

    def apply(self, weights: Iterable[Tensor]) -> None:
        generator = torch.Generator().manual_seed(0)
        for values in filter(is_measurable, (local(weight.data) for weight in weights)):
            factors = torch.randn(values.shape, generator=generator).mul_(self.noise).add_(self.factor)
            values.mul_(factors.to(values.device))


class Replayer:
    """Replays a window. Use it as a context manager, with no plan attached to the model.

    `raised` is the exception of the real step, if it had one.
    """

    def __init__(self, window: Window, step: Replay, raised: Exception | None = None) -> None:
        self.model = window.state.model
        self.count = 0
        self.window = window
        self.iterators = Iterators(self.model)
        self.carried: list[Slot] = []
        """Slots that replays begin with as the failed step left them."""
        self._step = step
        self._raised = raised
        self._offload = False

    def __enter__(self) -> Replayer:
        # A copy of the weights, and the gradients of up to three replays.
        if 4 * bytes_of(weight for weight in self.model.parameters() if weight.requires_grad) > host_budget():
            raise ReplayError("the host has too little free memory to compare gradients")
        self._now = Snapshot(self.window.state, self.window.device, full=True)
        self._weights = [(weight, weight.grad, weight.requires_grad) for weight in self.model.parameters()]
        return self

    def __exit__(self, *_: object) -> None:
        for weight, gradient, _required in self._weights:
            weight.grad = None if gradient is None else gradient.to(weight.device)
        release_cached_memory(self.window.device)

    def bad_values(self) -> int:
        """How many values in the batches are not finite."""
        return self.window.bad_values()

    def on_all_ranks(self, holds: bool) -> bool:
        """Whether something `holds` in each process that takes part in these replays."""
        return holds

    def run(
        self,
        plan: Plan,
        scale: float,
        *,
        trace: bool = False,
        compare: bool = True,
        alter: Alteration | None = None,
        screen: Screen | None = None,
    ) -> Outcome:
        """Replay under `plan` at the loss scale `scale`.

        With `compare` the outcome holds values, and randomness does not depend on dtype; without, the step draws just
        what it drew the first time. `alter` changes the weights, for this replay only. With a `screen` it has shadows.
        """
        self.count += 1
        outcome = self._attempt(plan, scale, trace, compare, alter, screen)
        if is_out_of_memory(outcome.error) and not self._offload:
            del outcome
            self._make_room()
            outcome = self._attempt(plan, scale, trace, compare, alter, screen)
        if is_out_of_memory(outcome.error):
            raise ReplayError("a replay ran out of memory, even with its activations on the host")
        if isinstance(outcome.error, ReplayError):
            raise outcome.error
        return outcome

    def _make_room(self) -> None:
        self._offload = True
        if self._raised is not None:
            traceback.clear_frames(self._raised.__traceback__)  # They hold the real step's activations.
        for index, (weight, gradient, required) in enumerate(self._weights):
            # A gradient that is a view belongs to one of DDP's buckets, and moving it would free nothing.
            if type(gradient) is torch.Tensor and not gradient._is_view():
                self._weights[index] = weight, gradient.cpu(), required
        gc.collect()

    def _attempt(
        self, plan: Plan, scale: float, trace: bool, compare: bool, alter: Alteration | None, screen: Screen | None
    ) -> Outcome:
        window = self.window
        tracer = Tracer(self.model) if trace else None
        shadows = None if screen is None else Shadows(self.model, window.device)
        recorder = Recorder(self.model, plan, scale, tracer, shadows, compare, self.on_all_ranks)
        self._clear_gradients()
        try:
            calls = window.rewind()
            for slot in self.carried:
                self._now.restore_slot(slot)
            self.iterators.stand_in()
            with Regions(self.model, plan):
                if alter is not None:
                    alter.apply(filter(self._now.has_copy_of, self.model.parameters()))
                self._run_step(calls, recorder, tracer, shadows, compare)
                if self.count == 1:
                    self._now.learn(window.keep)
                watched = [slot for slot in window.state.slots if slot.name not in window.state.unwatched]
                recorder.keep_buffers(window.start, watched)
                if shadows and screen:
                    recorder.outcome.suspects = screen.suspects(shadows.read(recorder.kept), scale)
                self._clear_gradients()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            recorder.outcome.error = MemoryError()
        finally:
            self._clear_gradients()
            self._now.restore()
            for weight, _gradient, required in self._weights:
                weight.requires_grad = required
        return recorder.outcome

    def _run_step(
        self, calls: Calls, recorder: Recorder, tracer: Tracer | None, shadows: Shadows | None, compare: bool
    ) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(silenced())  # The step has had its say once.
            stack.enter_context(uncompiled())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if torch.is_anomaly_enabled():  # It would raise at the very NaN that is being traced.
                stack.enter_context(torch.autograd.set_detect_anomaly(False))
            if self._offload:
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            if compare:
                stack.enter_context(common_draws(self.model))
            if tracer:
                calls = _labelled(calls, stack.enter_context(tracer))
            if shadows:
                stack.enter_context(shadows)
            try:
                self._step(calls, recorder)
            except Exception as error:
                if tracer:
                    tracer.blame_error(error)
                # The frames hold the activations. They stay if the step raises the very object that will go up.
                recorder.outcome.error = error if error is self._raised else error.with_traceback(None)

    def _clear_gradients(self) -> None:
        for weight in self.model.parameters():
            weight.grad = None


def _labelled(calls: Calls, tracer: Tracer) -> Calls:
    while True:
        with tracer.pause():
            arguments = next(calls, None)
            if arguments is None:
                return
            tracer.label(tensors_in(arguments, objects=True), "data")
        yield arguments
