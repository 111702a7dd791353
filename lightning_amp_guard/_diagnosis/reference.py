"""The fp32 replay that others are measured against, and the model's own noise floor."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from lightning_amp_guard._diagnosis.finding import Settings
from lightning_amp_guard._diagnosis.kernels import KernelCheck, are_alike
from lightning_amp_guard._diagnosis.origin import origin_in_fp32
from lightning_amp_guard._ops.narrowing import Narrowing
from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._ops.weights import Alteration
from lightning_amp_guard._plan import STRICT, Plan
from lightning_amp_guard._plan.paths import is_within, named_modules, parent_of
from lightning_amp_guard._replay.outcome import (
    Outcome,
    ReplayError,
    distance,
    is_noise,
    loss_error,
    result_error,
    worst_part,
)
from lightning_amp_guard._replay.replayer import Replayer
from lightning_amp_guard._tracing.trace import Trace
from lightning_amp_guard._utils.formats import BF16, FP16, FP32, HALF

_CLOSE = 0.1
"""The distance within which a replay agrees, whatever the floor."""
_WHOLLY = 0.5
"""The distance from which a result has little to do with the reference."""
_NUDGE = 8 * FP32.rounding
"""A change of the weights that stands for fp32's own rounding."""
_TIMES_THE_FLOOR = 3.0
_TIMES_ANY_PART = 10.0
_MOST_SPARINGS = 12
"""How many groups of modules may go back to 16 bits without getting the step any further."""
_SCALE_FOR_HALF_KERNELS = 128.0


class Reference:
    """The step in real fp32: with no loss scale, and with the user's own casts to 16 bits undone.

    Deep networks amplify any rounding: the healthy fp16 gradients of ResNet-50 lie 58% from fp32's. So distances are
    held against the floor, which is how far fp32's own results move when every weight is nudged by one rounding step.
    It costs a replay, and is measured only once a distance is too large to pass without it.

    Unless the real step `raised`, an exception here means that some code takes only 16 bits. So does a kernel
    that `KernelCheck` finds to misread fp32. Where fp16 is too narrow for such code, it gets bf16.
    """

    def __init__(self, replayer: Replayer, settings: Settings, *, raised: bool = False) -> None:
        self.replayer = replayer
        self.settings = settings
        self._half = FP16 if settings.in_fp16 else BF16
        self._modules = dict(named_modules(replayer.model))
        self.half_only: set[str] = set()
        """The modules whose own code has to stay in 16 bits."""
        self.half_kernels: list[Site] = []
        """The code that has refused fp32, or misread it."""
        self._narrowing = Narrowing(self._half.dtype)
        self._checked: set[str] = set()
        """The modules whose kernels have been checked."""
        self._misreaders: set[str] = set()
        """Those among them whose kernels misread fp32."""
        self.outcome = first = self.run(trace=True)
        self._floor: float | None = None
        self._floor_of_parts = math.inf
        self._loss_counts = True
        self._spare_half_only_code(raised)
        if self.outcome.error is not None and not raised:
            raise ReplayError(f"its fp32 replay raises {first.error!r}")
        origin = origin_in_fp32(self.outcome.trace)
        if self.outcome.error is None and not (origin and origin.kind == "data"):
            self.half_kernels += self.outcome.trace.refusals
            if self.outcome.trace.kernels:
                self._check_kernels(replayer.run(settings.plan, settings.scale, trace=True).trace)
            if self.outcome.symptom is not None and self.half_kernels and settings.in_fp16:
                self._try_bf16()

    def run(self, *, trace: bool = False, compare: bool = True, alter: Alteration | None = None) -> Outcome:
        """Replay the step in fp32, apart from the `half_only` modules, and return the outcome."""
        return self._run(self._narrowing, trace=trace, compare=compare, alter=alter)

    def _run(
        self, narrowing: Narrowing, *, trace: bool = True, compare: bool = True, alter: Alteration | None = None
    ) -> Outcome:
        """Replay with all modules strictly in fp32 but those that are spared, which need a loss scale. Return that."""
        spared = self.half_only | narrowing.spared
        inside = [path for path in self._modules if path and parent_of(path) in spared]
        plan = Plan({"": STRICT} | dict.fromkeys(inside, STRICT) | dict.fromkeys(spared, narrowing.half))
        scale = min(self.settings.scale, _SCALE_FOR_HALF_KERNELS) if spared or narrowing.makers else 1.0
        return self.replayer.run(plan, scale, trace=trace, compare=compare, alter=alter, reference=narrowing)

    def _check_kernels(self, real: Trace) -> None:
        """Give the kernels that misread fp32 the dtypes that they have in `real`, or raise `ReplayError`."""
        self._checked.update(real.kernels)
        check = KernelCheck(real, self._narrowing, self._run)
        if misreaders := check.find_misreaders(self.outcome.trace, self._modules):
            self.half_kernels += [real.kernels[path].site for path in sorted(misreaders)]
            self._narrowing, self._misreaders = check.narrowing(misreaders), self._misreaders | misreaders
            self.outcome, self._floor = self.run(trace=True), None
            if self.outcome.error is not None:
                raise ReplayError(f"a kernel misreads fp32, and in 16 bits its replay raises {self.outcome.error!r}")

    def _try_bf16(self) -> None:
        """Put in bf16 what has stayed in fp16, if that makes the reference finite and the kernels read it rightly."""
        in_fp16, in_bf16 = self._narrowing, self._narrowing.in_dtype(torch.bfloat16)
        outcome = self._run(in_bf16)
        if outcome.symptom is not None:
            return
        if not in_fp16.makers or are_alike(*(self._run(replace(each, tamed=True)) for each in (in_bf16, in_fp16))):
            self._narrowing, self.outcome = in_bf16, outcome

    @property
    def overflows_in_fp16(self) -> bool:
        """Whether it fails only where it stays in fp16, and so says nothing against the model."""
        if self.outcome.symptom in (None, "exception"):
            return False
        for event in self.outcome.trace.events:
            if event.kind == "constant" and event.site in self.outcome.trace.refusals:
                return True  # No observer sees the cast that an op gets after it has refused fp32.
            if event.kind in ("data", "weight", "singular", "overflow") and not event.masklike:
                return event.kind == "overflow" and event.dtype == torch.float16
        return False

    def kernel_note(self, module: str) -> tuple[str, ...]:
        """Return the sentence that names a kernel for 16 bits only which `module` calls or feeds, if there is one."""
        sites = self.outcome.trace.sites
        for site in sorted(self.half_kernels, key=lambda site: site.module != module):
            if site.module == module or module in self.half_only or (site in sites and module in sites[site].feeders):
                kernel = f"{site.op or 'the code'} at {site.source}" if site.source else site.op or "the code"
                change = "keep its values within fp16's range, run it in bf16, or use a version that takes fp32"
                return (f"{kernel} cannot run in fp32; {change}",)
        return ()

    def _spare_half_only_code(self, raised: bool) -> None:
        """Put modules back in 16 bits until no code refuses fp32. Those that turn out not to matter stay in fp32."""
        doubtful: list[set[str]] = []
        while self.outcome.error is not None and len(doubtful) < _MOST_SPARINGS:
            if raised and self.replayer.reproduces_exception(self.outcome):
                break
            refuser = _refuser(self.outcome)
            groups = (group - self.half_only for group in self._groups_to_spare(refuser))
            if not (group := next(filter(None, groups), None)):
                break
            self.half_only |= group
            self.half_kernels += [event.site for event in self.outcome.trace.blamed if event.kind == "raised"]
            self.outcome = self.run(trace=True)
            if self.outcome.error is not None and _refuser(self.outcome) == refuser and refuser not in group:
                doubtful.append(group)
        for group in doubtful if self.outcome.error is None else []:
            self.half_only -= group
            if (outcome := self.run(trace=True)).error is None:
                self.outcome = outcome
            else:
                self.half_only |= group

    def _groups_to_spare(self, refuser: str) -> Iterator[set[str]]:
        """Yield the code that has refused fp32, and then what may have fed it, from the nearest matmul backwards."""
        kind, flops = type(self._modules[refuser]), self.outcome.trace.flops
        yield {path for path, module in self._modules.items() if type(module) is kind}
        if refuser:
            yield self._in_every_layer((path for path in flops if flops[path] and is_within(path, refuser)), refuser)
        between: set[str] = set()
        for path in reversed(flops):
            if flops[path]:
                yield self._in_every_layer(_route(path, refuser), refuser)
                yield self._in_every_layer(between, refuser)
                between = set()
            else:
                between |= _route(path, refuser)
        yield self._in_every_layer(between, refuser)

    def _in_every_layer(self, paths: Iterable[str], refuser: str) -> set[str]:
        """Return `paths`, and the modules that have their places in the other layers that hold such a `refuser`."""
        patterns = []
        for path in paths:
            layer = path
            while not is_within(refuser, layer):
                layer = parent_of(layer)
            patterns.append(re.sub(r"\d+", "[0-9]+", re.escape(layer)) + re.escape(path.removeprefix(layer)))
        return set(filter(re.compile("|".join(patterns)).fullmatch, self._modules)) if patterns else set()

    def agrees(self, got: Outcome) -> bool:
        """Return whether a replay is finite and close enough to the reference. It may run more of its own."""
        if got.symptom is not None:
            return False
        if not self._checked.issuperset(got.trace.kernels):  # The real step has raised before it came to them.
            self._check_kernels(got.trace)
        if any(
            _half_inputs(got, path) < _half_inputs(self.outcome, path)
            for path in self._misreaders & {*got.trace.kernels}
        ):
            return False  # Its results are nonsense, however little they weigh.
        if self._floor is None:
            if distance(got, self.outcome) <= _CLOSE:
                return True
            self._measure_floor()
        noise = self._floor or 0.0
        # A distance of 1 is that of no gradient at all, so beyond it only the floor itself excuses anything.
        allowed = max(_CLOSE, min(_TIMES_THE_FLOOR * noise, 1.0), noise)
        return distance(got, self.outcome, loss=self._loss_counts) <= allowed

    @property
    def is_sensitive(self) -> bool:
        """Whether `agrees` has found that any rounding to 16 bits moves the results far."""
        return (self._floor or 0.0) > _CLOSE

    def stands_out(self, error: float, *, of_forward: bool = False) -> bool:
        """Return whether this error in one part, such as a small head, is far more than rounding causes in any part.

        An op `of_forward` that magnifies rounding, as `cos` of a large number does, raises the floor itself.
        """
        if error < _WHOLLY or of_forward:
            return error >= _WHOLLY
        if self._floor is None:
            self._measure_floor()
        return error > _TIMES_ANY_PART * self._floor_of_parts

    def is_noise(self) -> bool:
        """Return whether fp32's own rounding changes the results wholly, as when a student still equals its teacher."""
        nudged = self.run(alter=Alteration(noise=_NUDGE))
        return nudged.symptom is None and result_error(nudged, self.outcome) > _WHOLLY

    def _measure_floor(self) -> None:
        """Replay with each weight nudged by one 16-bit rounding step, and store how far the results move."""
        nudged = self.run(alter=Alteration(noise=self._half.rounding))
        self._floor = 0.0
        if nudged.symptom is None:
            # A loss that is zero by construction is rounding noise in any dtype, and at times exactly 0.
            self._loss_counts = loss_error(nudged, self.outcome) < _CLOSE and not is_noise(self.outcome)
            self._floor = distance(nudged, self.outcome, loss=self._loss_counts)
            _, self._floor_of_parts = worst_part(nudged, self.outcome)


def _half_inputs(outcome: Outcome, path: str) -> int:
    """Return how many 16-bit tensors the kernels of a module have got in a replay."""
    kernel = outcome.trace.kernels.get(path)
    return sum(dtype in HALF for dtype in kernel.dtypes) if kernel else 0


def _refuser(outcome: Outcome) -> str:
    """Return the module whose code has raised in a replay."""
    return next((event.site.module for event in outcome.trace.blamed if event.kind == "raised"), "")


def _route(start: str, end: str) -> set[str]:
    """Return `start`, and the modules whose own code hands its output on to `end`."""
    route = {start}
    for path, other in (start, end), (end, start):
        while not is_within(other, path):
            route.add(path := parent_of(path))
    return route
