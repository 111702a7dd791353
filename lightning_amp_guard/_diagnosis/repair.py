"""Finding the cheapest change that makes a step agree with fp32."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch

from lightning_amp_guard._diagnosis.finding import SEARCH_FLOOR, PrecisionFault, Repair, Settings
from lightning_amp_guard._diagnosis.origin import (
    cause_of,
    fitting_scale,
    gradient_peaks,
    near_limit,
    precision_origin,
    suspected_origin,
    twins,
    where_lost,
)
from lightning_amp_guard._diagnosis.reference import Reference
from lightning_amp_guard._diagnosis.search import Modules, ModuleTree, Trial, search, trim
from lightning_amp_guard._incident import figure, listing
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.paths import dtype_at, parent_of
from lightning_amp_guard._plan.promotions import in_bf16
from lightning_amp_guard._replay.outcome import Outcome, largest, result_error
from lightning_amp_guard._replay.replayer import Replayer
from lightning_amp_guard._tracing.trace import Event, Trace

_WORTH_A_REPLAY = 0.02
"""The share of all FLOPs that a replay must stand to keep in 16 bits."""
_NEAR_ENOUGH = 0.01
"""The error below which a repair is not tried again without TF32."""
_UNNORMALISED = 1e3
"""The size from which values in a batch are worth a note."""
_FEW_BITS_LEFT = 2.0**-16
"""The size below which scaled gradients are about to underflow in fp16."""


@dataclass(eq=False, repr=False)
class Repairer:
    """Ties the search to real replays. `failing` is the trace of the step under the plan that the run has now.

    If the fault was `screened`, a repair must also leave the shadows nothing to suspect.
    """

    replayer: Replayer
    reference: Reference
    failing: Trace
    settings: Settings
    origin: Event | None = None
    screened: bool = field(default=False, kw_only=True)
    casts: torch.dtype | None = field(default=None, kw_only=True)
    """The `Repair.casts` that all trials have."""

    def __post_init__(self) -> None:
        reference, settings = self.reference, self.settings
        self._fp32 = reference.outcome.trace
        tree = ModuleTree.of(self.replayer.model, self._fp32.flops, settings.plan, settings.forbidden, settings.dtype)
        self._tree = replace(tree, half_only=frozenset(reference.half_only), blocks=reference.outcome.blocks)
        self._strict: Modules = frozenset()
        """The modules that have been seen to stay in 16 bits when promoted, through casts of their own."""
        self._peaks = gradient_peaks(self.failing, self._fp32, reference.outcome.scale)
        self._repairs: dict[Modules, Repair] = {}
        self._persisted = False
        """Whether the fault has stayed at its origin although that module was promoted."""
        self._too_large: Plan | None = None
        """The last plan that was turned down for lack of memory."""
        self._lines: dict[str | None, Event] = {}
        self.origin = self.origin or precision_origin(self.failing, self._fp32)
        self._cause = cause_of(self.origin)  # The search may move the origin, which changes no cause.
        overflows_in_backward = self.origin is not None and self.origin.site.scaled and self.origin.kind == "overflow"
        self._lowest = min(SEARCH_FLOOR, settings.scale) if overflows_in_backward else settings.min_scale

    def lower_scale(self) -> float | None:
        """Return a loss scale below the usual floor at which the step is sound as it is, if there is one."""
        scale = fitting_scale(self._peaks, ())
        if not self.settings.min_scale <= scale < self._lowest:
            return None
        outcome = self.replayer.run(self.settings.plan, scale)
        return scale if outcome.symptom is None and self.reference.agrees(outcome) else None

    def find(self, required: Iterable[str] = ()) -> Repair | None:
        """Return the cheapest repair that fits in memory and promotes at least the `required` modules, or None."""
        settings, share = self.settings, self._tree.fp32_share
        repair = self._if_it_fits(self._raise_scale())
        if repair is None or share(repair.plan) > share(settings.plan) + _WORTH_A_REPLAY:
            options = filter(None, [repair, self._promote(frozenset(required))])
            repair = min(options, key=lambda option: share(option.plan), default=None)
        if repair is None or share(repair.plan) > share(settings.plan) + _WORTH_A_REPLAY:
            # Casts slow every op of the backward pass, and no plan holds them, so they have to save FLOPs.
            cast = self._find_casts(frozenset(required))
            if cast and (repair is None or cast.half_flop_share > repair.half_flop_share + _WORTH_A_REPLAY):
                repair = cast
        too_costly = repair is None or share(repair.plan) > settings.max_fp32_share
        if too_costly and settings.allow_bf16 and settings.in_fp16:
            return self._if_it_fits(self._try(in_bf16(settings.plan), 1.0)[0]) or repair
        return repair

    def _find_casts(self, required: Modules) -> Repair | None:
        """Return a repair with casts, if the search has met an op that raises in the backward pass."""
        refusal = next((event for event in self._lines.values() if event.kind == "raised" and event.site.scaled), None)
        if refusal is None or not self.settings.allow_casts:
            return None
        # A gradient that a hook returns, and a tensor that it writes to, must keep their 16 bits.
        half = refusal.dtype or self.settings.dtype
        return replace(self, casts=torch.float32)._cast(required) or replace(self, casts=half)._cast(required)

    def _cast(self, required: Modules) -> Repair | None:
        """Return the repair by `casts`, with promotions for any other fault that lies behind the first."""
        trial = self._probe(required)
        if trial.agrees:
            return self._if_it_fits(self._repairs[required])
        return None if trial.raised else self._promote(required, trial)

    def _if_it_fits(self, repair: Repair | None) -> Repair | None:
        """Return `repair`, or None if replays had to save memory and the real step would not work under it."""
        if repair is None or not self.replayer.offloading:
            return repair
        outcome = self.replayer.rehearse(repair.plan, repair.scale, self.settings.plan, repair.casts)
        if outcome is None:
            self._too_large = repair.plan
            return None
        # A fault that takes the whole batch, such as a sum over it, does not show in pieces.
        return repair if self.replayer.pieces == 1 or outcome.symptom in (None, "gradient") else None

    def fault(self, repair: Repair | None, *notes: str) -> PrecisionFault:
        """Return the fault, with `repair`, which is None if `find` found none. `notes` go before its own."""
        notes += self.notes(repair)
        return PrecisionFault(
            cause=self._cause, origin=where_lost(self.origin), repair=repair, notes=notes, too_large=self._too_large
        )

    def notes(self, repair: Repair | None) -> tuple[str, ...]:
        """Return what else the user should know: a cast of their own, or a batch that wants normalising."""
        origin, casts = self.origin, self.reference.outcome.casts
        if origin is None:
            return ()
        involved = [origin.site.module, *(sorted(repair.plan.strict) if repair else origin.feeders)]
        lines = dict.fromkeys(casts[module] for module in involved if module in casts)
        notes = [f"your code asks for 16 bits at {listing(lines)}"] if lines else []
        peak, size = self.replayer.window.largest_value(), max(origin.magnitude or 0.0, origin.input_magnitude or 0.0)
        if origin.kind == "overflow" and peak > _UNNORMALISED and size / 64 < peak < size * 64:
            notes.append(f"the batch holds values up to {figure(peak)}; normalising inputs and targets may avoid this")
        if repair is not None and self.replayer.pieces > 1:
            notes.append(f"fp32 does not fit in memory, so replays cut the batch into {self.replayer.pieces} pieces")
        if repair is None:
            notes += self.reference.kernel_note(origin.site.module)
        return tuple(notes)

    def _raise_scale(self) -> Repair | None:
        """Try to mend gradients that underflow with a higher scale, and fp32 for the few modules that hold it down."""
        origin = self.origin
        if origin is None or origin.kind != "underflow" or not origin.site.scaled or not origin.magnitude:
            return None
        if not self.settings.has_scale:
            return None
        scale = 2.0 ** min(round(math.log2(self.settings.scale / origin.magnitude)), 64)
        wide = self._overflowing_at(scale)
        if self._tree.cost(wide) > 0.5:
            return None
        repair, _ = self._try(self._tree.plan(wide), scale)
        return repair and replace(repair, needs_scale=True)

    def _overflowing_at(self, scale: float) -> Modules:
        """Return the promotable modules whose gradients would not fit fp16 at this loss scale."""
        peaks = self._peaks
        return self._tree.promotable(path for path in peaks if fitting_scale({path: peaks[path]}, ()) < scale)

    def _promote(self, required: Modules, failure: Trial | None = None) -> Repair | None:
        """Search for modules to promote, and return the repair if one is found that fits in memory."""
        start = self._tree.promotable(required | self._near_limit(self.failing)) | self._overflowing_at(self._lowest)
        wide = search(self._tree, failure or self._failure(self.origin, self.failing), start, self._probe)
        if wide is not None and self._if_it_fits(self._repairs[wide]) is None:
            # The search has taken along what is cheap in FLOPs or near the limit, and there is no memory for that.
            fewer = trim(self._tree, wide, required, self._probe)
            wide = fewer if fewer != wide and self._if_it_fits(self._repairs[fewer]) else None
        if wide is None:
            return None
        self._blame_input(wide)
        first = self.origin and self.origin.site.source
        also = [event for line, event in self._lines.items() if line != first and event.site.module in wide]
        # An op that ran in the real step has raised only at what a trial handed it.
        also = [event for event in also if event.kind != "raised" or event.site not in self.failing.sites]
        return replace(self._repairs[wide], also=tuple(also[:3]))

    def _blame_input(self, wide: Modules) -> None:
        """Move `origin` to the op that made its input, if fp32 helped there and not at the origin itself."""
        origin = self.origin
        if origin is None or origin.kind not in ("drift", "singular") or not self._persisted:
            return
        sites = [
            site
            for site, stats in self.failing.sites.items()
            if site.module in wide.intersection(origin.feeders) - {origin.site.module}
            and stats.half
            and stats.order < origin.order
        ]
        if sites:
            self.origin = Event("lossy", sites[-1], origin.order, victim=origin.site)

    def _near_limit(self, trace: Trace) -> Modules:
        return frozenset(near_limit(trace, self._fp32) if self.settings.in_fp16 else ())

    def _probe(self, wide: Modules) -> Trial:
        """Replay with the `wide` modules promoted, and return the trial. A repair that agrees is stored."""
        scale = max(fitting_scale(self._peaks, wide, self.settings.top_scale), self._lowest)
        plan = self._tree.plan(wide, self._strict & wide)
        repair, outcome = self._try(plan, scale)
        still_half = {
            site.module for site, stats in outcome.trace.sites.items() if stats.half and site.phase == "forward"
        }
        if repair is None and (casting := still_half.intersection(self.reference.outcome.casts, wide) - self._strict):
            self._strict |= casting
            return self._probe(wide)
        if repair is not None and scale < self.settings.top_scale:
            # A step that failed ahead of its backward pass has not shown which gradients are in fp16. This one has.
            peaks = gradient_peaks(outcome.trace, self._fp32, self.reference.outcome.scale)
            if (higher := fitting_scale(peaks, wide, self.settings.top_scale)) > scale:
                repair = self._try(plan, higher)[0] or repair
        origin = None if repair else suspected_origin(outcome, self._fp32)
        if origin and origin.site.scaled and origin.kind == "overflow" and scale > self._lowest:
            # The forecast missed a gradient that only exists in 16 bits.
            repair, outcome = self._try(plan, max(scale / 256, self._lowest))
            origin = None if repair else suspected_origin(outcome, self._fp32)
        if not (origin and origin.kind == "overflow"):
            repair, outcome = self._without_tf32(wide, plan, repair, outcome)
        if repair:
            self._repairs[wide] = repair
            return Trial(agrees=True)
        origin = suspected_origin(outcome, self._fp32)
        if origin and self.origin and origin.site == self.origin.site and origin.site.module in wide:
            self._persisted = True
        return self._failure(origin, outcome.trace)

    def _without_tf32(
        self, wide: Modules, plan: Plan, repair: Repair | None, outcome: Outcome
    ) -> tuple[Repair | None, Outcome]:
        """Return the better of a trial and the same with TF32 off, which is slower and so must halve the error."""
        rounded = frozenset(path for path in outcome.trace.in_tf32 if dtype_at(plan, path) == torch.float32)
        error = (repair.error or 0.0) if repair else math.inf
        if not rounded or error < _NEAR_ENOUGH:
            return repair, outcome
        exact, its_outcome = self._try(self._tree.plan(wide, self._strict & wide | rounded), outcome.scale)
        if exact is not None and (exact.error or 0.0) < error / 2:
            return replace(exact, without_tf32=rounded), its_outcome
        return repair, outcome if repair else its_outcome

    def _try(self, plan: Plan, scale: float) -> tuple[Repair | None, Outcome]:
        """Replay once. Return a repair if the replay agrees with the reference, or else None, and the outcome."""
        screen = self.settings.screen if self.screened else None
        outcome = self.replayer.run(plan, scale, trace=True, screen=screen, casts=self.casts)
        if outcome.suspects or not self.reference.agrees(outcome):
            return None, outcome
        error = result_error(outcome, self.reference.outcome) if largest(outcome) else None
        trace = outcome.trace
        shares = {module: flops / trace.flops.total() for module, flops in trace.half_flops.items() if flops}
        repair = Repair(plan=plan, scale=scale, error=error, half_flop_share=trace.half_flop_share, half_flops=shares)
        return replace(repair, casts=self.casts), outcome

    def _failure(self, origin: Event | None, trace: Trace) -> Trial:
        """Return the trial for a replay that went wrong at `origin`, with the modules to try next."""
        if origin is None:
            return Trial(agrees=False)
        module = origin.site.module
        own = frozenset({module}) | self._near_limit(trace)
        # A line that fails in a second module will fail in the rest. Overflow needs no guess: the ranges show it.
        first_on_line = self._lines.setdefault(origin.site.source, origin)
        if first_on_line.site.module != module and (origin.kind != "overflow" or origin.masklike):
            own |= twins(origin, self._fp32)
        if origin.kind == "underflow" and origin.site.scaled:
            own |= {path for path, peak in self._peaks.items() if peak * self.settings.scale < _FEW_BITS_LEFT}
        feeders = frozenset([*origin.feeders, *(origin.lost_at[:1] if origin.lost_at else ())]) - {module}
        # An op that autocast leaves alone runs in fp32 as soon as its inputs come in fp32.
        follows_inputs = origin.site not in trace.matmuls and origin.consumer is None
        cheaper = self._tree.cost(feeders) < self._tree.cost([module]) - _WORTH_A_REPLAY
        first = [feeders, own] if follows_inputs and cheaper else [own, feeders]
        if origin.site.phase == "backward" and not origin.site.scaled:
            # The step's own torch.autograd.grad runs under autocast, which undoes a promotion in backward.
            first.insert(1, frozenset({""}))
        around = [frozenset({parent_of(module)}), self._tree.below(module) if module else frozenset()]
        return Trial(agrees=False, culprit=module, leads=[*first, *around], raised=origin.kind == "raised")
