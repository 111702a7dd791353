"""From a step to its diagnosis, by replays alone."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import TracebackType
from typing import NoReturn, TypeVar

import torch

from lightning_amp_guard._diagnosis.audit import confirm, distance_note
from lightning_amp_guard._diagnosis.failure import diagnose, undiagnosed
from lightning_amp_guard._diagnosis.finding import (
    SEARCH_FLOOR,
    Fault,
    PrecisionFault,
    Repair,
    ScaleTooHigh,
    Settings,
    fp32_symptom_of,
    repair_of,
)
from lightning_amp_guard._diagnosis.reference import Reference
from lightning_amp_guard._diagnosis.repair import Repairer
from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._frontends.diagnose.function import (
    STAGE,
    StepError,
    UserFunction,
    harmless_backward,
    keeping_modes,
)
from lightning_amp_guard._frontends.diagnose.switches import Switches
from lightning_amp_guard._guard.step import Replay
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._ops.mode import BeforeWrite, OpMode
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.promotions import needs_scale
from lightning_amp_guard._plan.weights import WidenedWeights, modules_training_in, own_tensors
from lightning_amp_guard._replay.outcome import Outcome, ReplayError, largest, result_error, worst_part
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls, Replayer
from lightning_amp_guard._report.diagnosis import Diagnosis
from lightning_amp_guard._report.listener import ProgressLog
from lightning_amp_guard._report.observations import half_weights
from lightning_amp_guard._report.recipe import Recipe
from lightning_amp_guard._report.wording import Wording
from lightning_amp_guard._rollback.gradients import OtherGradients
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._run.decision import MOST_REDOS
from lightning_amp_guard._tracing.suspects import Screen
from lightning_amp_guard._tracing.trace import Trace
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.formats import FORMATS, HALF
from lightning_amp_guard._utils.frameworks import is_framework

T = TypeVar("T")
_ADAMS_EPS = 1e-8
"""The optimizer is not known, and under the usual one gradients from this size on move weights at full speed."""


class FaultSearch:
    """Searches the step for a fault, and again under each repair that it finds, since one fault can hide another."""

    def __init__(self, given: UserFunction, ranks: Ranks) -> None:
        self._given, self._model, self._ranks = given, given.model, ranks
        options = given.options
        pins, forbidden = options.resolve(self._model)
        self._settings = options.settings(pins, options.first_scale, forbidden, given.device, Screen(_ADAMS_EPS))
        self._wording = Wording(self._model, given.vocabulary, options.dtype, limited=bool(forbidden))
        self._progress = ProgressLog() if ranks.rank == 0 else None
        self._switches: Switches
        """Where the dtype changed in the last audit."""
        self._watching: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._state = ModelState(self._model, given.around)
        self._state.edits_batches = True  # No real step has shown whether it does.
        self._replays = 0
        self._trains = False
        """Whether any replay has had a loss."""
        self._raised: tuple[Exception, TracebackType | None]
        """The latest exception of a replay, with the traceback that its outcome drops."""
        self._sound: Outcome | None = None
        """The replay, under the latest plan, in which nothing was wrong. It holds no tensors of results."""
        self._error: float | None = None
        self._integers: tuple[int, int] | None = None

    def run(self, *, handle: str | None, emulated: bool) -> Diagnosis:
        """Return the diagnosis. `handle` is the user's expression for the model, if there is one."""
        given, incidents, repairs = self._given, list[Incident](), list[Repair]()
        pins = self._settings.plan
        with self._trainable_in_fp32() as widened:
            if widened:
                finding = half_weights(widened, self._settings.dtype, given.vocabulary)
                finding = replace(finding, action="reported", done=finding.advice)
                incidents.append(self._wording.observed(finding, None, step=0, stage=STAGE))
            for _ in range(MOST_REDOS + 1):
                self._replays, before = 0, self._settings.plan
                if (fault := self._find_fault()) is None:
                    break
                fault = replace(fault, replays=self._replays)
                incidents.append(self._wording.proposed(fault, before, training=self._trains, stage=STAGE))
                if (repair := repair_of(fault)) is None:
                    break
                repairs.append(repair)
                self._error = repair.error
                self._settings = replace(self._settings, plan=repair.plan, scale=repair.scale)
                if not needs_scale(repair.plan, self._settings.dtype):
                    self._settings = replace(self._settings, has_scale=False, scale=1.0, top_scale=1.0, min_scale=1.0)
        settings, sound = self._settings, self._sound
        scale = settings.scale if self._trains and settings.has_scale else None
        # A fault that is not of precision, such as NaN in the batch, says nothing against the repairs before it.
        if repairs and sound is None and isinstance(fault, PrecisionFault):
            settings, incidents = replace(settings, plan=pins), [replace(each, plan=Plan()) for each in incidents]
            given.notes.append("no plan is offered, since the step still fails under the repairs that were tried")
        recipe = Recipe(self._model, settings.plan, given.device, handle)
        if sound is not None and incidents:
            recipe.store_in_fp32(trainable=bool(widened))
            methods = self._switches.methods
            if given.step.manual:  # It makes its backward pass under autocast.
                methods["", "manual_backward"] = torch.float32
            step = given.method or given.variable
            recipe.wrap(methods, step, is_method=bool(given.method), nested=self._switches.nested)
            recipe.undo_casts(frozenset().union(*(repair.without_tf32 for repair in repairs)), given.name)
            recipe.set_scale(scale if any(repair.needs_scale for repair in repairs) else None)
        return Diagnosis(
            incidents=incidents,
            plan=settings.plan,
            fix=recipe.code,
            sound=sound is not None,
            dtype=settings.dtype,
            loss_scale=scale if sound else None,
            error=self._error if sound else None,
            half_flop_share=sound.trace.half_flop_share if sound else None,
            headroom=_headroom(sound.trace) if sound else {},
            errors=dict(sorted(sound.errors.items(), key=lambda item: -item[1])) if sound else {},
            title=f"{given.name} of {type(self._model).__name__}" if given.method else type(self._model).__name__,
            root=given.vocabulary.root,
            trains=self._trains,
            emulated=emulated,
            notes=(*self._notes(), *given.notes),
        )

    def _notes(self) -> Iterator[str]:
        """Yield the report's extra lines on a sound step."""
        if self._sound and self._integers:
            unequal, total = self._integers
            some = f"{unequal} of its {total} integer outputs differ from" if unequal else "its integer outputs equal"
            yield f"with the fix, {some} fp32's" if self._settings.plan else f"{some} fp32's"
        if self._sound and not any(self._sound.trace.flops.keys()) and next(self._model.children(), None) is not None:
            yield "no submodule of the model ran; check that it is the model that the function calls"

    @contextlib.contextmanager
    def _trainable_in_fp32(self) -> Iterator[list[str]]:
        """Upcast the modules that train 16-bit weights, if the step has a loss and a loss scale. Yields their paths."""
        found = modules_training_in(self._model, HALF)
        if found and self._settings.has_scale:
            # Only running the step shows whether it has a loss.
            self._replay(lambda replayer: Reference(replayer, self._settings, raised=True))
        if not self._trains:
            found = {}
        weights = WidenedWeights()
        gradients = [(weight, weight.grad) for module in found.values() for weight in module.parameters(recurse=False)]
        for module in found.values():
            weights.add(module, own_tensors(module))
        try:
            weights.widen()
            yield list(found)
        finally:
            weights.narrow(exactly=False)
            for weight, gradient in gradients:
                weight.grad = gradient

    def _find_fault(self) -> Fault | None:
        """Return the first fault of the step under the plan so far, or None if it is sound."""
        self._sound = None
        first = self._replay(self._settle_scale)
        symptom = first.symptom
        if isinstance(first.error, MisuseError):
            self._raise()
        try:
            if symptom is not None:
                finding = self._replay(lambda replayer: diagnose(replayer, self._settings, symptom), first.error)
                if isinstance(finding, Fault):
                    if fp32_symptom_of(finding) == "exception" and finding.cause != "data":
                        self._raise()
                    return finding
                if isinstance(finding, ScaleTooHigh) and finding.helps_down_to:
                    self._settings = replace(self._settings, scale=finding.helps_down_to)
            return self._replay(self._audit)
        except ReplayError as error:
            if symptom is None:
                raise
            return undiagnosed(symptom, error)

    def _raise(self) -> NoReturn:
        """Raise the last replay's exception: a `MisuseError` as it is, and any other as the cause of a `StepError`."""
        error, frames = self._raised
        if isinstance(error, MisuseError):
            raise error
        while frames and frames.tb_next and is_framework(frames.tb_frame.f_globals.get("__name__")):
            frames = frames.tb_next
        verdict = f"The step raises in fp32 too, so precision is not the cause: {type(error).__name__}: {error}"
        raise StepError("\n".join([verdict, *self._given.caveats])) from error.with_traceback(frames)

    def _settle_scale(self, replayer: Replayer) -> Outcome:
        """Lower the loss scale to what GradScaler would find. Return the outcome that shows whether it fails."""

        def run(exponent: float) -> Outcome:
            return replayer.run(self._settings.plan, 2.0**exponent, compare=False)

        high, low = math.log2(self._settings.scale), math.log2(SEARCH_FLOOR)
        outcome = run(high)
        if outcome.symptom == "gradient" and high > low:
            outcome = run(low)
            while outcome.symptom is None and high - low > 1:
                middle = (high + low) // 2
                low, high = (low, middle) if run(middle).symptom else (middle, high)
            self._settings = replace(self._settings, scale=2.0**low)
        return outcome

    def _audit(self, replayer: Replayer) -> Fault | None:
        """Replay with shadows, and return a fault that leaves all values finite. If none, store `_sound`."""
        settings = self._settings
        self._switches = Switches(self._model, settings.plan, settings.dtype)
        self._watching = self._switches.watching
        half = replayer.run(settings.plan, settings.scale, trace=True, screen=settings.screen)
        self._watching = contextlib.nullcontext
        if half.suspects and (fault := confirm(replayer, settings, expected=True, repair=True)):
            return fault
        if self._error is None:  # A repair has been held against fp32 already.
            reference = Reference(replayer, settings)
            if reference.outcome.symptom is None and not reference.agrees(half):
                return _far_from_fp32(replayer, reference, half, settings)
            self._error = result_error(half, reference.outcome) if largest(reference.outcome) else None
            self._integers = None if self._trains else _unequal_integers(half, reference.outcome)
        self._sound = replace(half, results=[], buffers=[], effects={})
        return None

    def _replay(self, procedure: Callable[[Replayer], T], raised: Exception | None = None) -> T:
        """Return `procedure(replayer)` for a replayer of the step. The batch and the model are left as they were."""
        given, model = self._given, self._model
        window, others = Window(self._state, given.device, full=True), OtherGradients(given.step.optimizers)

        def replay(calls: Calls, recorder: Recorder) -> None:
            # No real step has told the window what it writes to.
            mode = OpMode(BeforeWrite(window.start.before_write))
            try:
                with mode, self._watching(), keeping_modes(model), harmless_backward(others):
                    Replay(given.step, window.start, others)(calls, recorder)
            except Exception as error:
                self._raised = error, error.__traceback__
                raise
            finally:
                self._trains |= bool(recorder.outcome.losses)

        def with_progress(replayer: Replayer) -> T:
            replayer.before_run = self._progress
            try:
                return procedure(replayer)
            finally:
                self._replays += replayer.count

        try:
            window.add(given.arguments)
            return self._ranks.replay(window, replay, with_progress, self._ranks.shards, raised)[0]
        finally:
            list(window.rewind())
            window.close()


def _far_from_fp32(replayer: Replayer, reference: Reference, half: Outcome, settings: Settings) -> PrecisionFault:
    """Return the fault of a step whose result is wrong though no one op is. Training cannot afford this comparison."""
    repairer = Repairer(replayer, reference, half.trace, settings)
    return repairer.fault(repairer.find(), distance_note(*worst_part(half, reference.outcome)))


def _unequal_integers(got: Outcome, wanted: Outcome) -> tuple[int, int] | None:
    """Return how many of the integer outputs, such as tokens or classes, differ, and how many there are."""
    unequal = total = 0
    for name, values in wanted.effects.items():
        if values.is_floating_point() or values.is_complex():
            continue
        total += values.numel()
        ours = got.effects.get(name)
        if ours is None or ours.shape != values.shape:
            unequal += values.numel()
        else:
            unequal += int((values.cpu() != ours.cpu()).sum())
    return (unequal, total) if total else None


def _headroom(trace: Trace) -> dict[str, float]:
    """Return how often each module's 16-bit values can double, least first. Masks and scaled gradients aside."""
    bits: dict[str, float] = {}
    for site, stats in trace.sites.items():
        if stats.half and not site.scaled and stats.forced_peak:
            largest = FORMATS[torch.float16 if stats.in_fp16 else torch.bfloat16].largest
            bits[site.module] = min(bits.get(site.module, math.inf), math.log2(largest / stats.forced_peak))
    return dict(sorted(bits.items(), key=lambda item: item[1]))
