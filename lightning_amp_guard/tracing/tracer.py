"""Watching every op of a replay, and following non-finite values from where they arise."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard.base.formats import FP16, HALF
from lightning_amp_guard.base.modes import Mode, is_composite
from lightning_amp_guard.base.tensors import as_real, fills, is_measurable, local
from lightning_amp_guard.base.tree import tensors_in
from lightning_amp_guard.tracing.flops import count_flops
from lightning_amp_guard.tracing.sites import Locator, Site
from lightning_amp_guard.tracing.trace import Event, Kind, SiteStats, Trace
from lightning_amp_guard.tracing.values import ValueStats, feeders_of, in_float32, measure, merge_events

_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_")
_SELECTING = ("argmax", "argmin", "amax", "amin", "max", "min", "topk", "sort", "median", "kthvalue")
_COMPARING = ("gt", "ge", "lt", "le")
_SINGULAR = ("div", "log", "sqrt", "pow", "reciprocal", "norm")
_TINY = 2.0**-18  # fp16 has six bits left here
_SAMPLE = 64


class Tracer(Mode):
    """Fills a `Trace`. It keeps numbers and no activations, so its memory grows only with the number of sites."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.trace = Trace()
        self.scaled = False
        self._locator = Locator(model)
        self._facts: weakref.WeakKeyDictionary[Any, ValueStats] = weakref.WeakKeyDictionary()
        self._roles: weakref.WeakKeyDictionary[Any, Kind] = weakref.WeakKeyDictionary()
        self._raised: tuple[BaseException, tuple[Event, ...]] | None = None
        self._order = 0
        self.label(model.parameters(), "weight")

    def label(self, tensors: Iterable[Tensor], role: Kind) -> None:
        """Say what a non-finite value in these tensors would mean."""
        parts = (as_real(local(tensor)) for tensor in tensors)
        self._roles.update({tensor.untyped_storage(): role for tensor in parts if is_measurable(tensor)})

    def blame(self, tensor: Tensor) -> None:
        """Note that `tensor` is part of the failure."""
        tensor = as_real(local(tensor))
        if is_measurable(tensor):
            self.trace.blamed = merge_events(
                [self.trace.blamed, self._facts.get(tensor.untyped_storage(), ValueStats()).events]
            )

    def blame_error(self, error: BaseException) -> None:
        if self._raised is not None and self._raised[0] is error:
            self.trace.blamed = self._raised[1]
            return
        module, source = self._locator.raising(error)
        site = Site(module or "", source, None, "forward")
        if module is None and self._locator.last is not None:
            site = self._locator.last._replace(op=None, source=source or self._locator.last.source)
        self.trace.blamed = (Event("raised", site, self._order),)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(cls, "to_local") for cls in types):
            return NotImplemented  # A DTensor comes back here as ops on its shard.
        if self.paused or getattr(op, "namespace", None) != "aten":
            return op(*args, **kwargs)
        if is_composite(op, args):
            return self.decomposed(op, args, kwargs)
        name = op.overloadpacket.__name__
        site = self._locator.locate(sys._getframe(1), name, lambda: self._feeder_of(args), scaled=self.scaled)
        if op.is_view or name in _UNWRITTEN:
            output = op(*args, **kwargs)
            if name in _UNWRITTEN and is_measurable(output):
                self._facts[output.untyped_storage()] = ValueStats()
            return output
        self._order += 1
        inputs = [tensor for tensor in map(as_real, tensors_in((args, kwargs))) if is_measurable(tensor)]
        facts = [self._facts_of(tensor, site) for tensor in inputs]
        try:
            output = op(*args, **kwargs)
        except Exception as error:
            events = merge_events([*(fact.events for fact in facts), [self._event("raised", site, facts)]])
            self._raised = error, events
            raise
        if name in _SELECTING or name in _COMPARING:
            fresh = [e for fact in facts for e in fact.events if e.kind in ("overflow", "singular") and not e.masklike]
            self.trace.swallowed = merge_events([self.trace.swallowed, fresh])
        self._observe(op, args, kwargs, output, site, inputs, facts)
        return output

    def _feeder_of(self, args: Any) -> str | None:
        halves = [tensor for tensor in tensors_in(args) if tensor.dtype in HALF and is_measurable(tensor)]
        known = self._facts.get(halves[0].untyped_storage()) if halves else None
        return known.feeder if known else None

    def _facts_of(self, tensor: Tensor, site: Site) -> ValueStats:
        storage = tensor.untyped_storage()
        facts = self._facts.get(storage)
        if facts is None or (facts.bad and not facts.events):
            facts = measure(tensor)
            if facts.bad:
                event = self._event(self._roles.get(storage, "constant"), site, [facts])
                facts = facts._replace(events=(event,))
            if facts.bad or fills(tensor):
                self._facts[storage] = facts
        elif facts.bad and not fills(tensor) and not measure(tensor).bad:
            return facts._replace(bad=frozenset(), events=())
        return facts

    def _observe(
        self, op: Any, args: Any, kwargs: Any, output: Any, site: Site, inputs: list[Tensor], facts: list[ValueStats]
    ) -> None:
        flops = count_flops(op, args, kwargs, output)
        self.trace.flops[site.module] += flops
        self.trace.half_flops[site.module] += flops if inputs and inputs[0].dtype in HALF else 0
        written = args[:1] if output is None and op._schema.is_mutable else output
        outputs = [tensor for tensor in map(as_real, tensors_in(written)) if is_measurable(tensor)]
        if "attention" in op.__name__ and "backward" not in op.__name__:
            # What follows the result is the kernel's own bookkeeping, which CUDA pads with inf.
            self._facts.update({tensor.untyped_storage(): ValueStats() for tensor in outputs[1:]})
            del outputs[1:]
        if not outputs:
            return
        stats = self.trace.sites.setdefault(site, SiteStats(self._order, feeders=feeders_of(facts)))
        input_peak = max((fact.peak for fact in facts), default=0.0)
        stats.input_peak = max(stats.input_peak, input_peak)
        for tensor in outputs:
            result = measure(tensor)
            half = tensor.dtype in HALF
            events: tuple[Event, ...] = ()
            if result.bad:
                events = self._explain(op, args, kwargs, site, inputs, facts, result, half)
            elif tensor.dtype == torch.float16 and result.peak < _TINY and facts and all(fact.peak for fact in facts):
                self._check_underflow(op, args, kwargs, site, facts, result)
            lost_at = None if flops else next((fact.lost_at for fact in facts if fact.lost_at), None)
            if half and not result.bad and _rounded_onto_edge(op, args, kwargs, result, lost_at is not None):
                lost_at = site
            for event in events:
                event.dtype = event.dtype or (tensor.dtype if half else None)
            feeder = site.module if half else next(iter(feeders_of(facts)), None)
            self._store(
                tensor,
                result._replace(events=events, feeder=feeder, half=tensor.dtype if half else None, lost_at=lost_at),
            )
            stats.half |= half
            stats.in_fp16 |= tensor.dtype == torch.float16
            stats.events = stats.events or events
            stats.peak = max(stats.peak, result.peak)
            if flops:
                operands = [fact.unmasked_peak for fact in facts]
                masked = any(fact.peak > max(fact.unmasked_peak, FP16.largest / 2) for fact in facts)
                stats.forced_peak = max(stats.forced_peak, result.unmasked_peak if masked else result.peak, *operands)
            elif input_peak < FP16.largest / 2 and facts:
                stats.forced_peak = max(stats.forced_peak, result.unmasked_peak)
        peaks = self.trace.module_peaks
        peaks[site.module] = max(peaks.get(site.module, 0.0), stats.peak, input_peak)
        if stats.sample is None and site.phase == "forward":
            flat = outputs[0].detach().flatten()
            stats.sample = flat[:: len(flat) // _SAMPLE | 1].to("cpu", torch.float32, copy=True)
        if flops:
            self.trace.matmuls.add(site)
            for event in (event for fact in facts for event in fact.events):
                if event.site == site._replace(op="_to_copy"):
                    event.consumer = event.consumer or site.op

    def _store(self, tensor: Tensor, facts: ValueStats) -> None:
        storage = tensor.untyped_storage()
        rest = None if fills(tensor) else self._facts.get(storage)
        if rest is not None:
            low, high = min(rest.low, facts.low), max(rest.high, facts.high)
            facts = facts._replace(
                low=low, high=high, bad=rest.bad | facts.bad, events=merge_events([rest.events, facts.events])
            )
        self._facts[storage] = facts

    def _explain(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        site: Site,
        inputs: list[Tensor],
        facts: list[ValueStats],
        result: ValueStats,
        half: bool,
    ) -> tuple[Event, ...]:
        """The events behind a non-finite result."""
        inherited = [fact.events for fact in facts]
        came_in = frozenset().union(*(fact.bad for fact in facts))
        if came_in:
            if "nan" in result.bad - came_in:
                inherited.append((self._event("spread", site, facts),))
            elif half and "inf" in result.bad - came_in and came_in == {"-inf"}:
                inherited.append((self._event("overflow", site, facts),))
            return merge_events(inherited)
        if any(isinstance(value, float) and not math.isfinite(value) for value in (*args, *kwargs.values())):
            return (self._event("constant", site, facts),)
        wide = in_float32(op, args, kwargs) if half else None
        huge = any(fact.peak > 1e15 for fact in facts) or site.op == "exp"
        overflowed = not wide.bad if wide and not huge else huge or (half and "nan" not in result.bad)
        event = self._event("overflow" if overflowed else "singular", site, facts)
        event.lost_at = None if overflowed else next((fact.lost_at for fact in facts if fact.lost_at), None)
        event.masklike = overflowed and result.bad == {"-inf"}
        event.magnitude = wide.peak if wide and not wide.bad else None
        event.met_zero = any(part in op.__name__ for part in _SINGULAR) and any(
            bool((tensor == 0).any()) for tensor in inputs
        )
        return (event,)

    def _check_underflow(
        self, op: Any, args: Any, kwargs: Any, site: Site, facts: list[ValueStats], result: ValueStats
    ) -> None:
        wide = in_float32(op, args, kwargs)
        if wide and 0 < wide.peak < _TINY and (wide.peak < _TINY / 8 or wide.peak != result.peak):
            self._event("underflow", site, facts).magnitude = wide.peak

    def _event(self, kind: Kind, site: Site, facts: list[ValueStats]) -> Event:
        peak = max((fact.peak for fact in facts), default=None)
        event = Event(kind, site, self._order, input_magnitude=peak, feeders=feeders_of(facts))
        event.dtype = next((fact.half for fact in facts if fact.half), None)
        self.trace.events.append(event)
        return event


def _rounded_onto_edge(op: Any, args: Any, kwargs: Any, result: ValueStats, lost_before: bool) -> bool:
    """Whether an op's extremes are exactly 0 or 1 only in 16 bits, as with `clamp(max=1 - 1e-7)` or `+ 1e-10`.

    An op that hands on an edge that was `lost_before`, as `1 - p` does, leaves the blame where it is.
    """
    if result.low not in (0.0, -1.0, 1.0) and result.high not in (0.0, 1.0):
        return False
    wide = in_float32(op, args, kwargs)
    pairs = zip(result[:2], wide[:2], strict=True) if wide else ()
    rounded = [edge != exact for edge, exact in pairs if edge in (0.0, -1.0, 1.0)]
    return any(rounded) and (all(rounded) or not lost_before)
