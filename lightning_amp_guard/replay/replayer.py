"""Running a recorded window again under another plan, leaving no trace on the model."""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from lightning_amp_guard.base.device import release_cached_memory
from lightning_amp_guard.base.memory import bytes_of, host_budget, is_out_of_memory
from lightning_amp_guard.base.threads import silenced, uncompiled
from lightning_amp_guard.base.tree import tensors_in
from lightning_amp_guard.plan import Plan
from lightning_amp_guard.plan.regions import Regions
from lightning_amp_guard.plan.widening import widening
from lightning_amp_guard.replay.alteration import Alteration
from lightning_amp_guard.replay.casts import Casts
from lightning_amp_guard.replay.draws import common_draws
from lightning_amp_guard.replay.flag import replaying
from lightning_amp_guard.replay.outcome import Outcome, ReplayError
from lightning_amp_guard.replay.recorder import Recorder
from lightning_amp_guard.rollback.census import Census, Journal
from lightning_amp_guard.rollback.state import Slot
from lightning_amp_guard.rollback.window import Window
from lightning_amp_guard.tracing.shadows import Shadows
from lightning_amp_guard.tracing.suspects import Screen
from lightning_amp_guard.tracing.tracer import Tracer

Calls = Iterator[tuple[Any, ...]]
Replay = Callable[[Calls, Recorder], None]
"""Runs the user's step once for each tuple of arguments, under autocast, and reports to the recorder."""
_CHECKED = 2
"""The first replays check the undo: one in 16 bits and one in fp32, which may take different paths."""


class _Request(NamedTuple):
    plan: Plan
    scale: float
    trace: bool
    compare: bool
    alter: Alteration | None
    screen: Screen | None
    reference: bool


class Replayer:
    """Replays a window. Use it as a context manager, with no plan attached to the model.

    `raised` is the exception of the real step, if it had one.
    """

    def __init__(self, window: Window, step: Replay, raised: Exception | None = None) -> None:
        self.model = window.state.model
        self.count = 0
        self.window = window
        self.carried: list[Slot] = []
        """Slots that replays begin with as the failed step left them."""
        self.before_run: Callable[[Plan, bool], None] | None = None
        """Is told the plan of each replay that is about to start, and whether that is the reference."""
        self._step = step
        self._raised = raised
        self.offloading = False
        """Whether a replay has run out of memory, so that all later ones keep their activations on the host."""

    def __enter__(self) -> Replayer:
        # The gradients of up to three replays.
        if 3 * bytes_of(weight for weight in self.model.parameters() if weight.requires_grad) > host_budget():
            raise ReplayError("the host has too little free memory to compare gradients")
        window = self.window
        window.state.scan()
        self._now = Census(window.state, window.device, window.iterators)
        for tensor, _, _ in window.start.tensors.values():
            self._now.preserve(tensor)
        self._weights = [(weight, weight.grad, weight.requires_grad) for weight in self.model.parameters()]
        return self

    def __exit__(self, *_: object) -> None:
        for weight, gradient, _required in self._weights:
            weight.grad = None if gradient is None else gradient.to(weight.device)
        release_cached_memory(self.window.device)

    def bad_values(self) -> int:
        """How many values in the batches are not finite."""
        return self.window.bad_values()

    def raised_too(self, error: Exception) -> bool:
        """Whether the real step raised the same, as far as is known."""
        return self._raised is None or repr(error) == repr(self._raised)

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
        reference: bool = False,
    ) -> Outcome:
        """Replay under `plan` at the loss scale `scale`.

        With `compare` the outcome holds values, and randomness does not depend on dtype; without, the step draws just
        what it drew the first time. `alter` changes the weights as ops see them. With a `screen` it has shadows.
        The `reference` undoes all casts to 16 bits.
        """
        if self.before_run is not None:
            self.before_run(plan, reference)
        self.count += 1
        request = _Request(plan, scale, trace, compare, alter, screen, reference)
        outcome = self._attempt(request)
        if is_out_of_memory(outcome.error) and not self.offloading:
            del outcome
            self._make_room()
            outcome = self._attempt(request)
        if is_out_of_memory(outcome.error):
            raise ReplayError("a replay ran out of memory, even with its activations on the host")
        if isinstance(outcome.error, ReplayError):
            raise outcome.error
        return outcome

    def _make_room(self) -> None:
        self.offloading = True
        if self._raised is not None:
            traceback.clear_frames(self._raised.__traceback__)  # They hold the real step's activations.
        for index, (weight, gradient, required) in enumerate(self._weights):
            # A gradient that is a view belongs to one of DDP's buckets, and moving it would free nothing.
            if type(gradient) is torch.Tensor and not gradient._is_view():
                self._weights[index] = weight, gradient.cpu(), required
        gc.collect()

    def _attempt(self, request: _Request) -> Outcome:
        window, model, plan = self.window, self.model, request.plan
        tracer = Tracer(model, deferred=window.device.type != "cpu" and not self.offloading) if request.trace else None
        shadows = None if request.screen is None else Shadows(model, window.device)
        recorder = Recorder(model, plan, request.scale, tracer, shadows, request.compare, self.on_all_ranks)
        recorder.retains_graph, outcome = window.retains_graph, recorder.outcome
        self._clear_gradients()
        try:
            calls = window.rewind()
            for slot in self.carried:
                self._now.restore_slot(slot)
            rewound = Census(window.state, window.device) if self.count <= _CHECKED else None
            # The last of these is the first to see each op.
            modes = [
                Journal(*filter(None, (self._now, rewound))),
                common_draws(model) if request.compare else None,
                tracer,
                shadows,
                Casts(model, outcome.casts, outcome.blocks) if request.reference else None,
                request.alter and request.alter.applied(model),
            ]
            with Regions(model, plan, plan.strict, by_op=request.reference):
                self._run_step(_labelled(calls, tracer) if tracer else calls, recorder, tracer, modes)
                watched = [slot for slot in window.state.slots if slot.name not in window.state.unwatched]
                recorder.keep_buffers(window.start, watched)
                if shadows and request.screen:
                    reading = shadows.read(recorder.kept)
                    outcome.suspects, outcome.errors = request.screen.suspects(reading, request.scale), reading.errors()
                self._clear_gradients()
            if rewound is not None:
                self._check_undo(rewound)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            outcome.error = MemoryError()
        finally:
            self._clear_gradients()
            self._now.restore()
            for weight, _gradient, required in self._weights:
                weight.requires_grad = required
        return outcome

    def _check_undo(self, rewound: Census) -> None:
        """What this replay changed, the real step changed too. If the window holds no copy, that change stands."""
        window = self.window
        spoiled = ["the batch"] * any(batch.is_spoiled for batch in window.batches)
        window.lost = list(dict.fromkeys([*window.lost, *rewound.beyond(window.start, window.keep), *spoiled]))
        rewound.learn(window.keep)

    def _run_step(self, calls: Calls, recorder: Recorder, tracer: Tracer | None, modes: list[Any]) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(silenced())  # The step has had its say once.
            stack.enter_context(uncompiled())
            stack.enter_context(replaying())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if torch.is_anomaly_enabled():  # It would raise at the very NaN that is being traced.
                stack.enter_context(torch.autograd.set_detect_anomaly(False))
            if self.offloading:
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            for mode in filter(None, modes):
                stack.enter_context(mode)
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
        with tracer.pause(), widening(active=False):
            arguments = next(calls, None)
            if arguments is None:
                return
            tracer.label(tensors_in(arguments, objects=True), "data")
        yield arguments
