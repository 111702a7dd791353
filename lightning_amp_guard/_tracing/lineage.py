"""Following non-finite values from where they arise, by the tracer's measurements. It sees no tensor of the step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._tracing.backlog import Answer, no_answer
from lightning_amp_guard._tracing.trace import Event, Kind, SiteStats, Trace
from lightning_amp_guard._tracing.values import ValueStats, feeders_of, merge_events, worst_of
from lightning_amp_guard._utils.formats import FP16, HALF, LIKELY

_SELECTING = ("argmax", "argmin", "amax", "amin", "max", "min", "topk", "sort", "median", "kthvalue")
_COMPARING = ("gt", "ge", "lt", "le")
_TINY = 2.0**-18  # fp16 has six bits left here


@dataclass
class Stored:
    """What is known of one storage. `Lineage` fills `facts`, perhaps later. The tracer fills the rest at once."""

    facts: ValueStats | None = None
    role: Kind = "constant"
    """What a non-finite value means that no op was seen to write."""
    measured: bool = False
    writer: str | None = None
    """The module that last wrote to it."""
    carries_scale: bool | None = None
    """Whether its values descend from the loss scale. None until an op has read or written them."""
    maker: Site | None = None
    """The op that allocated it."""
    kernel: TracedOp | None = None
    """The kernel that has got it since it was last measured, and may have written to it."""


class Operand(NamedTuple):
    """One input or output of an op."""

    stored: Stored
    dtype: torch.dtype
    whole: bool
    """Whether it fills its storage."""
    extremes: Answer


class Written(NamedTuple):
    """The outputs of an op, and what was measured of them."""

    outputs: list[Operand]
    sample: Answer
    matmul: bool = False
    asks_for_inf: bool = False
    wide: Answer = no_answer
    """The extremes of its outputs in fp32, if it has any in 16 bits and can be run again."""
    nonzero: Answer = no_answer
    """For an op that may have a pole at zero, whether each input is free of zeros."""


@dataclass
class TracedOp:
    """One call of an op, with what is known of its inputs once it has been `read`."""

    site: Site
    order: int
    inputs: list[ValueStats] = field(default_factory=list)
    carries_scale: bool = False


class Lineage:
    """Fills a trace. For each op in turn call `read`, and then `wrote` unless it has raised."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def read(self, call: TracedOp, inputs: list[Operand]) -> None:
        """Add the stats of `inputs` to `call`, and record non-finite values that go into a choice or a comparison."""
        call.inputs += [self._facts_of(operand, call) for operand in inputs]
        if call.site.op in _SELECTING or call.site.op in _COMPARING:
            events = (event for facts in call.inputs for event in facts.events)
            fresh = [event for event in events if event.kind in ("overflow", "singular") and not event.masklike]
            self._trace.swallowed = merge_events([self._trace.swallowed, fresh])

    def behind_error(self, call: TracedOp) -> tuple[Event, ...]:
        """Return an event for the exception of an op that has been `read`, with the events behind its inputs."""
        return merge_events([*(facts.events for facts in call.inputs), [self._event("raised", call)]])

    def wrote(self, call: TracedOp, written: Written) -> None:
        """Store the stats and events of each output, and update those of the op's site."""
        trace, site, inputs = self._trace, call.site, call.inputs
        stats = trace.sites.setdefault(site, SiteStats(call.order, feeders=feeders_of(inputs)))
        input_peak = max((facts.peak for facts in inputs), default=0.0)
        stats.input_peak = max(stats.input_peak, input_peak)
        for output in written.outputs:
            result = self._follow(call, written, output)
            _store(output, result)
            stats.half |= output.dtype in HALF
            stats.in_fp16 |= output.dtype == torch.float16
            stats.events = stats.events or result.events
            stats.peak = max(stats.peak, result.peak)
            if call.carries_scale:
                stats.gradient_peak = max(stats.gradient_peak, result.peak)
            if written.matmul:
                operands = [facts.unmasked_peak for facts in inputs]
                masked = any(facts.peak > max(facts.unmasked_peak, -LIKELY) for facts in inputs)
                stats.forced_peak = max(stats.forced_peak, result.unmasked_peak if masked else result.peak, *operands)
            elif input_peak < FP16.largest / 2 and inputs:
                stats.forced_peak = max(stats.forced_peak, result.unmasked_peak)
        for values in written.sample():
            stats.sample = torch.tensor(values, dtype=torch.float32, device="cpu")
        if written.matmul:
            trace.matmuls.add(site)
            for event in (event for facts in inputs for event in facts.events):
                if event.site == site._replace(op="_to_copy"):
                    event.consumer = event.consumer or site.op

    def _facts_of(self, operand: Operand, call: TracedOp) -> ValueStats:
        """Return the stats of an input. A non-finite value that no op wrote gets an event of its storage's `role`."""
        stored = operand.stored
        if stored.facts is None:
            facts = worst_of(operand.extremes()) or ValueStats()
            if facts.bad:
                facts = facts._replace(events=(self._event(stored.role, TracedOp(call.site, call.order, [facts])),))
            if facts.bad or operand.whole:
                stored.facts = facts
            return facts
        if stored.facts.bad and not operand.whole:
            part = worst_of(operand.extremes())
            if part is not None and not part.bad:  # The non-finite values lie outside this view.
                return stored.facts._replace(bad=frozenset(), events=())
        return stored.facts

    def _follow(self, call: TracedOp, written: Written, output: Operand) -> ValueStats:
        """Return the stats of one output, with the events behind its non-finite values. It records underflows too."""
        result, inputs = worst_of(output.extremes()) or ValueStats(), call.inputs
        half = output.dtype if output.dtype in HALF else None
        events = self._explain(call, written, result, half=bool(half)) if result.bad else ()
        for event in events:
            event.dtype = event.dtype or half
        tiny = half == torch.float16 and not result.bad and result.peak < _TINY
        if tiny and inputs and all(facts.peak for facts in inputs):
            wide = worst_of(written.wide())
            if wide and 0 < wide.peak < _TINY and (wide.peak < _TINY / 8 or wide.peak != result.peak):
                self._event("underflow", call).magnitude = wide.peak
        lost_at = None if written.matmul else _lost_at(inputs)
        if half and not result.bad and _rounded_onto_edge(written, result, lost_at is not None):
            lost_at = call.site
        feeder = call.site.module if half else next(iter(feeders_of(inputs)), None)
        return result._replace(events=events, feeder=feeder, half=half, lost_at=lost_at)

    def _explain(self, call: TracedOp, written: Written, result: ValueStats, *, half: bool) -> tuple[Event, ...]:
        """Return the events behind a non-finite output: those of the inputs, or a new one if those were finite."""
        inherited = [facts.events for facts in call.inputs]
        came_in = frozenset().union(*(facts.bad for facts in call.inputs))
        if came_in:
            if "nan" in result.bad - came_in:
                inherited.append((self._event("spread", call),))
            elif half and "inf" in result.bad - came_in and came_in == {"-inf"}:
                inherited.append((self._event("overflow", call),))
            return merge_events(inherited)
        if written.asks_for_inf:
            return (self._event("constant", call),)
        wide = worst_of(written.wide()) if half else None
        huge = any(facts.peak > 1e15 for facts in call.inputs) or call.site.op == "exp"
        if wide and not wide.bad and wide.peak < FP16.largest / 2:
            # The result would fit, so the kernel has lost something inside: a square, or a constant such as an eps.
            overflowed = any(facts.peak**2 > FP16.largest for facts in call.inputs)
            wide = None
        elif huge:
            overflowed = True
        elif wide:
            overflowed = not wide.bad
        else:
            overflowed = half and "nan" not in result.bad
        event = self._event("overflow" if overflowed else "singular", call)
        event.lost_at = None if overflowed else _lost_at(call.inputs)
        event.masklike = overflowed and result.bad == {"-inf"}
        event.magnitude = wide.peak if wide and not wide.bad else None
        event.met_zero = not all(nonzero for (nonzero,) in written.nonzero())
        return (event,)

    def _event(self, kind: Kind, call: TracedOp) -> Event:
        """Append an event at `call` to the trace, and return it."""
        peak = max((facts.peak for facts in call.inputs), default=None)
        event = Event(kind, call.site, call.order, input_magnitude=peak, feeders=feeders_of(call.inputs))
        event.dtype = next((facts.half for facts in call.inputs if facts.half), None)
        self._trace.events.append(event)
        return event


def _store(output: Operand, facts: ValueStats) -> None:
    """Store the stats of an output. Those of a slice are merged with the rest of its storage."""
    rest = None if output.whole else output.stored.facts
    if rest is not None:
        low, high = min(rest.low, facts.low), max(rest.high, facts.high)
        events = merge_events([rest.events, facts.events])
        facts = facts._replace(low=low, high=high, bad=rest.bad | facts.bad, events=events)
    output.stored.facts = facts


def _lost_at(inputs: list[ValueStats]) -> Site | None:
    return next((facts.lost_at for facts in inputs if facts.lost_at), None)


def _rounded_onto_edge(written: Written, result: ValueStats, lost_before: bool) -> bool:
    """Return whether an op's extremes are exactly -1, 0 or 1 only in 16 bits, as with `clamp(max=1 - 1e-7)`.

    An op that hands on an edge that was `lost_before`, as `1 - p` does, leaves the blame where it is.
    """
    if result.low not in (0.0, -1.0, 1.0) and result.high not in (0.0, 1.0):
        return False
    wide = worst_of(written.wide())
    if wide is None:
        return False
    pairs = (result.low, wide.low), (result.high, wide.high)
    rounded = [edge != exact for edge, exact in pairs if edge in (0.0, -1.0, 1.0)]
    return any(rounded) and (all(rounded) or not lost_before)
