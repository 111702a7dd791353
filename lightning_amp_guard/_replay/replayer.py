"""Running a recorded window again under another plan, leaving no trace on the model."""

from __future__ import annotations

import contextlib
import gc
import math
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_amp_guard._ops.attention import UngroupQueries
from lightning_amp_guard._ops.casts import UpcastAndFindCasts
from lightning_amp_guard._ops.draws import DrawInFp32, NoFusedDropout
from lightning_amp_guard._ops.mode import BeforeWrite, OpMode
from lightning_amp_guard._ops.narrowing import Narrow, Narrowing
from lightning_amp_guard._ops.weights import Alteration, upcast_on_read
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._plan.regions import Regions
from lightning_amp_guard._replay.calls import Calls, in_pieces, labelled, with_other_draws
from lightning_amp_guard._replay.flag import replaying
from lightning_amp_guard._replay.memory import ReplayMemory, reserve_optimizer_memory
from lightning_amp_guard._replay.outcome import Outcome, ReplayError
from lightning_amp_guard._replay.pieces import CheckedIndices, rows_in
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._rollback.effects import describe, of_whole_dict, out_of_reach
from lightning_amp_guard._rollback.outputs import SkipOps, holding_outputs
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.targets import Slot
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._tracing.shadows import Shadows
from lightning_amp_guard._tracing.suspects import Screen
from lightning_amp_guard._tracing.tracer import Tracer
from lightning_amp_guard._utils.errors import Failure, as_interrupt, raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.memory import (
    bytes_of,
    free_memory,
    host_budget,
    is_out_of_memory,
    release_cached_memory,
)
from lightning_amp_guard._utils.patches import silenced, uncompiled

T = TypeVar("T")
Replay = Callable[[Calls, Recorder], None]
"""Runs the user's step once for each tuple of arguments, under autocast, and reports to the recorder."""


class _Request(NamedTuple):
    """The arguments of `Replayer.run`."""

    plan: Plan
    scale: float
    trace: bool = False
    """Fill the outcome's `trace`."""
    compare: bool = True
    """The outcome holds values, and randomness does not depend on dtype. Without it, the step draws just what it drew
    the first time."""
    alter: Alteration | None = None
    """Changes the weights as ops see them."""
    screen: Screen | None = None
    """If given, the replay has shadows, and this selects the outcome's `suspects`."""
    reference: Narrowing | None = None
    """If given, the replay is the reference: it runs in fp32, except for what this keeps in 16 bits."""
    as_real: bool = False
    """Use memory as a real step would, with no offloading and no retry. The outcome's error may be a MemoryError."""
    casts: torch.dtype | None = None
    """The dtype for ops that refuse their inputs in a backward pass."""
    lean: bool = False
    """Upcast 16-bit weights only as ops read them."""


class _TooLargeError(ReplayError):
    """A replay for a comparison has run out of memory, which smaller pieces of the batch may not."""


class Replayer:
    """Replays a window. Use it as a context manager, with no plan attached to the model.

    `raised` is the exception of the real step, if it had one.
    """

    is_collective = False

    def __init__(self, window: Window, step: Replay, raised: Exception | None = None) -> None:
        self.model = window.state.model
        self.count = 0
        self.window = window
        self.carried: list[Slot] = []
        """Slots that replays begin with as the failed step left them."""
        self.excused: frozenset[int] = frozenset()
        """The positions of the outputs that are not finite in fp32 either, and so are no symptom."""
        self.before_run: Callable[[Plan, bool], None] | None = None
        """Is told the plan of each replay that is about to start, and whether that is the reference."""
        self.after_run: Callable[[], None] = lambda: None
        """Is called when a replay has ended, before its effects are undone."""
        self._step = step
        self._raised = raised
        self._real_failure = Failure.of(raised) if raised else None
        self._recurring = [self._real_failure] if self._real_failure else []
        """The exceptions that are known to be the step's own, as two runs have raised them."""
        self._checked: set[bool] = set()
        """The first reference and the first other replay check the undo, since they may take different paths."""
        self.optimizers: Sequence[Optimizer] = ()
        """A plan must leave memory for the state that these have yet to make."""
        self.deadline = math.inf
        """The `time.monotonic()` after which no replay may start, since other ranks are waiting."""
        self.redraws = 0
        """How far replays move torch's generators on, so as to draw other numbers than the real step."""
        self.pieces = 1
        """Into how many pieces comparisons cut each batch."""

    @property
    def offloading(self) -> bool:
        """Whether a replay has run out of memory, so that later ones keep what they can on the host."""
        return self._memory.is_short

    def __enter__(self) -> Replayer:
        # The gradients of up to three replays.
        if 3 * bytes_of(w for w in self.model.parameters() if w.requires_grad and w.is_cpu) > host_budget():
            raise ReplayError("the host has too little free memory to compare gradients")
        window = self.window
        window.state.scan()
        self._now = window.state.deep_snapshot(window.device, for_replay=True)
        window.record_all_iterators()
        self._progress = window.progress()
        for copy in window.start.copies.values():
            self._now.copy_now(copy.tensor)
        # No op announces a kernel's writes. They go to buffers above all, and a GPU has no memory for weights twice.
        large = self._now.targets.summed
        self._copy_if_it_fits([tensor for tensor in large if not isinstance(tensor, nn.Parameter)])
        if window.device.type == "cpu":
            self._copy_if_it_fits([tensor for tensor in large if isinstance(tensor, nn.Parameter)])
        window.files = self._now.targets.files
        self._memory = ReplayMemory(self.model)
        return self

    def _copy_if_it_fits(self, tensors: list[torch.Tensor]) -> None:
        """Add copies of `tensors` to the snapshot, if they take under a quarter of the device's free memory."""
        if tensors and 4 * bytes_of(tensors) < free_memory(self.window.device):
            for tensor in tensors:
                self._now.copy_now(tensor)

    def __exit__(self, *_: object) -> None:
        self._memory.restore_gradients()
        release_cached_memory(self.window.device)

    def carry_out(self, procedure: Callable[[Replayer], T]) -> T:
        """Return `procedure(self)`. If a replay in it runs out of memory, start over with the batch in more pieces."""
        while True:
            try:
                return procedure(self)
            except _TooLargeError:
                rows = max(rows_in(batch.arguments) for batch in self.window.batches)
                if self.pieces >= rows:
                    raise
            except ReplayError as error:
                if self.pieces > 1:
                    raise ReplayError(f"fp32 fits in memory only with the batch in pieces, and then {error}") from error
                raise
            self.pieces = min(2 * self.pieces, rows)

    def bad_values(self) -> int:
        """Return how many values in the batches are not finite, on all ranks that replay."""
        return self.window.bad_values()

    def reproduces_exception(self, outcome: Outcome) -> bool:
        """Return whether a replay raised what the real step did, if that raised at all."""
        return self._real_failure is None or self._real_failure.recurs_as(outcome.failure)

    def on_all_ranks(self, holds: bool) -> bool:
        """Return whether `holds` is true on every rank that replays. A collective if `is_collective`."""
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
        reference: Narrowing | None = None,
        as_real: bool = False,
        casts: torch.dtype | None = None,
    ) -> Outcome:
        """Replay the window under `plan` at the loss scale `scale`, undo its effects, and return its outcome.

        `_Request` documents the options. The step's own exception is returned in `Outcome.error`, once a second run has
        raised it too; one that does not recur is raised. A replay that runs out of memory is retried with offloading.
        If `is_collective`, the other ranks replay too.

        Raises:
            ReplayError: The step cannot be replayed, does not fit in memory, or is past the `deadline`.
        """
        request = _Request(plan, scale, trace, compare, alter, screen, reference, as_real, casts)
        if time.monotonic() > self.deadline:
            raise ReplayError("the other ranks would time out while they wait; raise the process group's timeout")
        if self.before_run is not None:
            self.before_run(plan, reference is not None)
        self.count += 1
        outcome = self._attempt(request)
        if is_out_of_memory(outcome.error) and not request.as_real:
            outcome = self._with_less_memory(request)
        if isinstance(outcome.error, ReplayError):
            raise outcome.error
        if outcome.error is not None and outcome.failure is not None:
            self._check_that_it_recurs(outcome.error, outcome.failure, request)
        return outcome

    def _check_that_it_recurs(self, error: Exception, failure: Failure, request: _Request) -> None:
        """Replay once more, and raise `error` if it does not recur, since it then came from outside the step.

        One that has been seen before is not checked. Nor is any where ranks replay together, as one cannot alone.
        """
        if self.is_collective or any(map(failure.recurs_as, self._recurring)):
            return
        self.count += 1
        again = self._attempt(request._replace(trace=False, screen=None))
        if not (failure.recurs_as(again.failure) or is_out_of_memory(again.error)):
            raise as_interrupt(error)
        self._recurring.append(failure)

    def rehearse(self, plan: Plan, scale: float, before: Plan, casts: torch.dtype | None) -> Outcome | None:
        """Replay the whole batch under `plan` with a real step's memory use. Return the outcome, or None if it OOMs.

        `before` is the plan that the run has now.
        """
        outcome = self.run(plan, scale, compare=False, as_real=True, casts=casts)
        estimated = is_out_of_memory(outcome.error) and self.optimizers
        if estimated and is_out_of_memory(self.run(before, scale, compare=False, as_real=True).error):
            self.optimizers = ()  # Their state must be smaller than estimated, or the run would not fit as it is.
            return self.rehearse(plan, scale, before, casts)
        return None if is_out_of_memory(outcome.error) else outcome

    def _with_less_memory(self, request: _Request) -> Outcome:
        """Retry with offloading, then with weights upcast op by op. Return the first outcome that fits, or raise."""
        retries = [] if self.offloading else [request]
        if request.plan and not request.reference and any(weight.dtype in HALF for weight in self.model.parameters()):
            retries.append(request._replace(lean=True))
        if not self.offloading:
            if self._raised is not None:
                traceback.clear_frames(self._raised.__traceback__)  # They hold the real step's activations.
            self._memory.free()
        for retry in retries:
            outcome = self._attempt(retry)
            if not is_out_of_memory(outcome.error):
                return outcome
        kind = _TooLargeError if request.compare or request.reference else ReplayError
        raise kind("a replay ran out of memory, even with as much on the host as that has room for")

    def _attempt(self, request: _Request) -> Outcome:
        """Run one replay, restore the state from before it, and return its outcome.

        Running out of memory does not raise: the outcome is then empty, and its `error` is a `MemoryError`.
        """
        if self.offloading:
            gc.collect()
        try:
            outcome = self._replay(request)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            outcome = None
        finally:
            nn.Module.zero_grad(self.model)  # The model may override it.
            self._now.restore_dtypes()
            self._now.restore()
            self.window.recorded.rewind()
            self._progress.restore()
        if outcome is None or is_out_of_memory(outcome.error):
            return Outcome(request.scale, error=MemoryError("out of memory"))
        self._memory.watch(outcome)
        return outcome

    def _replay(self, request: _Request) -> Outcome:
        """Rewind the window, run the step under the plan and the requested handlers, and return the outcome.

        It leaves the replay's writes in place, for `_attempt` to undo.
        """
        window, model, plan, memory = self.window, self.model, request.plan, self._memory
        offloading = memory.is_short and not request.as_real
        tracer = Tracer(model, deferred=window.device.type != "cpu" and not memory.is_short) if request.trace else None
        shadows = None if request.screen is None else Shadows(model, window.device)
        outcome = Outcome(request.scale, trace=tracer.trace) if tracer else Outcome(request.scale)
        recorder = Recorder(model, plan, outcome, tracer, shadows, request.compare, self.on_all_ranks, memory.copy)
        recorder.retains_graph, recorder.excused = window.retains_graph, self.excused
        recorder.casts = request.casts
        nn.Module.zero_grad(model)
        calls = window.rewind()
        if self.redraws:
            calls = with_other_draws(calls, self.redraws, window.device)
        for slot in self.carried:
            self._now.restore_slot(slot)
        rewound = None
        reference = request.reference
        if bool(reference) not in self._checked:
            rewound = window.state.deep_snapshot(window.device, for_replay=True)
        is_cut = self.pieces > 1 and (request.compare or request.reference)
        if is_cut:
            calls = in_pieces(calls, self.pieces, recorder)
        # A candidate that runs beside this ballast will fit as a real step too.
        proves_fit = request.as_real or (request.compare and not (request.reference or offloading))
        ballast = []
        if proves_fit:
            ballast = reserve_optimizer_memory(self.optimizers)
            recorder.until_backward = memory.reserve_gradient_memory()
        upcast = None
        if reference:
            upcast = UpcastAndFindCasts(named_modules(model), outcome.casts, outcome.blocks, reference.half)
            upcast.on_upcast = tracer.note_upcast if tracer else None
        with Regions(model, plan, plan.strict, by_op=bool(reference), lean=request.lean) as regions:
            # Observers see the weights and dtypes that an op runs on, but a draw as the step asked for it.
            mode = OpMode(
                SkipOps() if rewound else None,
                request.alter.rewrite(model.parameters()) if request.alter else None,
                upcast_on_read(regions.left_in_half) if request.lean else None,
                upcast,
                Narrow(named_modules(model), reference) if reference and reference.makers else None,
                UngroupQueries() if reference else None,
                NoFusedDropout(model) if request.compare else None,
                shadows,
                tracer,
                BeforeWrite(*(snapshot.before_write for snapshot in (self._now, rewound) if snapshot)),
                DrawInFp32() if request.compare else None,
                CheckedIndices() if is_cut else None,
            )
            resident = (tensor for batch in window.batches for tensor in batch.tensors)
            with (
                memory.offloading(resident, tracer) if offloading else contextlib.nullcontext(),
                holding_outputs(window.files, window.state.repeated if rewound else None) as appended,
            ):
                self._run_step(labelled(calls, tracer) if tracer else calls, recorder, mode)
            ballast.clear()
            self.after_run()
            if is_out_of_memory(outcome.error):
                return outcome
            watched = [slot for slot in window.state.inventory.slots if slot.name not in window.state.unwatched]
            recorder.keep_buffers(window.start, watched)
            if shadows and request.screen and shadows.dtype_error != id(outcome.error):
                reading = shadows.read(recorder.kept, recorder.ranked)
                outcome.suspects, outcome.errors = request.screen.suspects(reading, request.scale), reading.errors()
            nn.Module.zero_grad(model)
        if rewound is not None:
            self._checked.add(bool(reference))
            # A sound reference may write what the failed step did not, as behind a test for NaN.
            if not request.reference or outcome.symptom is not None:
                self._check_undo(rewound)
            if not request.reference and window.appended is None:
                # The real step has written as much. Only if it raised has a redo more to add.
                window.appended = appended if outcome.error else dict.fromkeys(appended, math.inf)
            if window.is_partial:
                window.replayed |= {(id(change.holder), change.key) for change in rewound.diff(window.keep)}
            window.state.learn(rewound, window.keep)
        return outcome

    def _check_undo(self, rewound: Snapshot) -> None:
        """Record in `window.lost` what this replay wrote that the window has no copy of.

        The real step wrote it too, and that write cannot be undone. `rewound` is a snapshot from just before the
        replay.
        """
        window = self.window
        spoiled = ["the batch" for batch in window.batches if batch.is_spoiled()]
        escaped = out_of_reach(rewound, window.start, self._now, window.keep)
        # A data set that a step can reach may hold the very objects of the batch.
        of_batches = {key for batch in window.batches for key in (*batch.snapshot.objects, *map(id, batch.tensors))}
        escaped = [change for change in escaped if id(change.holder) not in of_batches]
        window.escaped = [of_whole_dict(change, rewound) for change in escaped]
        drawn = [f"what it drew from {name}" for name in window.recorded.drawn_late()]
        window.lost = list(dict.fromkeys([*window.lost, *describe(escaped), *spoiled, *drawn]))

    def _run_step(self, calls: Calls, recorder: Recorder, mode: OpMode) -> None:
        """Run the step eagerly under `mode`, and store its exception, if any, in the recorder's outcome."""
        # The real step has already printed and warned.
        with silenced(), uncompiled(), replaying(), contextlib.ExitStack() as stack:
            if torch.is_anomaly_enabled():  # It would raise at the very NaN that is being traced.
                stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.enter_context(mode)
            try:
                self._step(calls, recorder)
            except Exception as error:
                raise_if_interrupt(error)
                if recorder.tracer:
                    recorder.tracer.blame_error(error)
                recorder.outcome.failure = Failure.of(error)
                # The frames hold the activations. They stay if the step raises the very object that will go up.
                recorder.outcome.error = error if error is self._raised else error.with_traceback(None)
