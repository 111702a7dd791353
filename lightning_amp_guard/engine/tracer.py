"""Watching every op of a replay, and following non-finite values from where they arise."""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_amp_guard.engine.flops import count_flops
from lightning_amp_guard.engine.sites import Locator, Site
from lightning_amp_guard.engine.tensors import is_measurable, local
from lightning_amp_guard.engine.trace import Event, Kind, SiteStats, Trace
from lightning_amp_guard.engine.tree import map_tensors, tensors_in
from lightning_amp_guard.engine.weights import HALF
from lightning_amp_guard.incident import FP16_MAX

_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_")
_SELECTING = ("argmax", "argmin", "amax", "amin", "max", "min", "topk", "sort", "median", "kthvalue")
_SINGULAR = ("div", "log", "sqrt", "pow", "reciprocal", "norm")
_TINY = 2.0**-18  # fp16 has six bits left here
_MOST_EVENTS = 8
_SAMPLE = 64


class _Facts(NamedTuple):
    """What is known of the values in one storage. `low` and `high` leave non-finite values out."""

    low: float = 0.0
    high: float = 0.0
    bad: frozenset[str] = frozenset()
    events: tuple[Event, ...] = ()
    feeder: str | None = None
    half: bool = False

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)

    @property
    def unmasked_peak(self) -> float:
        """Large values that are all negative are taken for a mask."""
        return self.peak if self.high > self.peak / 64 else self.high


class Tracer(TorchDispatchMode):
    """Fills a `Trace`. It keeps numbers and no activations, so its memory grows only with the number of sites."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.trace = Trace()
        self.scaled = False
        self._locator = Locator(model)
        self._facts: weakref.WeakKeyDictionary[Any, _Facts] = weakref.WeakKeyDictionary()
        self._roles: weakref.WeakKeyDictionary[Any, Kind] = weakref.WeakKeyDictionary()
        self._nodes: dict[int, tuple[Site, str | None]] = {}
        self._last: Site | None = None
        self._raised: tuple[BaseException, tuple[Event, ...]] | None = None
        self._paused = False
        self._order = 0
        self.label(model.parameters(), "weight")

    def label(self, tensors: Iterable[Tensor], role: Kind) -> None:
        """Say what a non-finite value in these tensors would mean."""
        self._roles.update({tensor.untyped_storage(): role for tensor in map(local, tensors) if is_measurable(tensor)})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def blame(self, tensor: Tensor) -> None:
        """Note that `tensor` is part of the failure."""
        tensor = local(tensor)
        if is_measurable(tensor):
            self.trace.blamed = _merge([self.trace.blamed, self._facts.get(tensor.untyped_storage(), _Facts()).events])

    def blame_error(self, error: BaseException) -> None:
        if self._raised is not None and self._raised[0] is error:
            self.trace.blamed = self._raised[1]
            return
        module, source = self._locator.raising(error)
        site = Site(module or "", source, None, "forward")
        if module is None and self._last is not None:
            site = self._last._replace(op=None, source=source or self._last.source)
        self.trace.blamed = (Event("raised", site, self._order),)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(cls, "to_local") for cls in types):
            return NotImplemented  # A DTensor comes back here as ops on its shard.
        if self._paused or getattr(op, "namespace", None) != "aten":
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        site = self._last = self._locate(name, args)
        if op.is_view or name in _UNWRITTEN:
            output = op(*args, **kwargs)
            if name in _UNWRITTEN and is_measurable(output):
                self._facts[output.untyped_storage()] = _Facts()
            return output
        self._order += 1
        self.trace.selects |= name in _SELECTING
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if is_measurable(tensor)]
        facts = [self._facts_of(tensor, site) for tensor in inputs]
        try:
            output = op(*args, **kwargs)
        except Exception as error:
            events = _merge([*(fact.events for fact in facts), [self._event("raised", site, facts)]])
            self._raised = error, events
            raise
        self._observe(op, args, kwargs, output, site, inputs, facts)
        return output

    def _locate(self, name: str, args: Any) -> Site:
        module, source = self._locator.running(sys._getframe(2))
        site = Site(module or "", source, name, "forward")
        node = torch._C._current_autograd_node()
        # A module's frame inside backward is a checkpoint's recomputation, which counts as forward.
        if node is not None and module is None:
            fallback = Site(self._last.module if self._last else "", None, None, "forward")
            forward, feeder = self._nodes.get(node._sequence_nr(), (fallback, None))
            # A gradient that is cast down belongs to the module whose output was in 16 bits.
            owner = feeder if name == "_to_copy" and feeder is not None else forward.module
            site = Site(owner, source or forward.source, name, "backward", self.scaled)
        # Autograd numbers an op's node just before the op reaches this mode.
        newest = torch.autograd._get_sequence_nr() - 1
        if newest not in self._nodes:
            halves = [tensor for tensor in tensors_in(args) if tensor.dtype in HALF and is_measurable(tensor)]
            known = self._facts.get(halves[0].untyped_storage()) if halves else None
            self._nodes[newest] = site, known.feeder if known else None
        return site

    def _facts_of(self, tensor: Tensor, site: Site) -> _Facts:
        storage = tensor.untyped_storage()
        facts = self._facts.get(storage)
        if facts is None or (facts.bad and not facts.events):
            facts = _measure(tensor)
            if facts.bad:
                event = self._event(self._roles.get(storage, "constant"), site, [facts])
                facts = facts._replace(events=(event,))
            if facts.bad or _fills(tensor):
                self._facts[storage] = facts
        elif facts.bad and not _fills(tensor) and not _measure(tensor).bad:
            return facts._replace(bad=frozenset(), events=())
        return facts

    def _observe(
        self, op: Any, args: Any, kwargs: Any, output: Any, site: Site, inputs: list[Tensor], facts: list[_Facts]
    ) -> None:
        flops = count_flops(op, args, kwargs, output)
        self.trace.flops[site.module] += flops
        self.trace.half_flops += flops if inputs and inputs[0].dtype in HALF else 0
        written = args[:1] if output is None and op._schema.is_mutable else output
        outputs = [tensor for tensor in tensors_in(written) if is_measurable(tensor)]
        if not outputs:
            return
        stats = self.trace.sites.setdefault(site, SiteStats(self._order, feeders=_feeders(facts)))
        input_peak = max((fact.peak for fact in facts), default=0.0)
        stats.input_peak = max(stats.input_peak, input_peak)
        for tensor in outputs:
            result = _measure(tensor)
            half = tensor.dtype in HALF
            events: tuple[Event, ...] = ()
            if result.bad:
                events = self._explain(op, args, kwargs, site, inputs, facts, result, half)
            elif half and result.peak < _TINY and facts and all(fact.peak for fact in facts):
                self._check_underflow(op, args, kwargs, site, facts, result)
            feeder = site.module if half else next(iter(_feeders(facts)), None)
            self._store(tensor, result._replace(events=events, feeder=feeder, half=half))
            stats.half |= half
            stats.events = stats.events or events
            stats.peak = max(stats.peak, result.peak)
            if flops:
                operands = [fact.unmasked_peak for fact in facts]
                masked = any(fact.peak > max(fact.unmasked_peak, FP16_MAX / 2) for fact in facts)
                stats.forced_peak = max(stats.forced_peak, result.unmasked_peak if masked else result.peak, *operands)
            elif input_peak < FP16_MAX / 2 and facts:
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

    def _store(self, tensor: Tensor, facts: _Facts) -> None:
        storage = tensor.untyped_storage()
        rest = None if _fills(tensor) else self._facts.get(storage)
        if rest is not None:
            low, high = min(rest.low, facts.low), max(rest.high, facts.high)
            facts = facts._replace(
                low=low, high=high, bad=rest.bad | facts.bad, events=_merge([rest.events, facts.events])
            )
        self._facts[storage] = facts

    def _explain(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        site: Site,
        inputs: list[Tensor],
        facts: list[_Facts],
        result: _Facts,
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
            return _merge(inherited)
        if any(isinstance(value, float) and not math.isfinite(value) for value in (*args, *kwargs.values())):
            return (self._event("constant", site, facts),)
        wide = _in_float32(op, args, kwargs) if half else None
        huge = any(fact.peak > 1e15 for fact in facts) or site.op == "exp"
        overflowed = not wide.bad if wide and not huge else huge or (half and "nan" not in result.bad)
        event = self._event("overflow" if overflowed else "singular", site, facts)
        event.masklike = overflowed and result.bad == {"-inf"}
        event.magnitude = wide.peak if wide and not wide.bad else None
        event.met_zero = any(part in op.__name__ for part in _SINGULAR) and any(
            bool((tensor == 0).any()) for tensor in inputs
        )
        return (event,)

    def _check_underflow(
        self, op: Any, args: Any, kwargs: Any, site: Site, facts: list[_Facts], result: _Facts
    ) -> None:
        wide = _in_float32(op, args, kwargs)
        if wide and 0 < wide.peak < _TINY and (wide.peak < _TINY / 8 or wide.peak != result.peak):
            self._event("underflow", site, facts).magnitude = wide.peak

    def _event(self, kind: Kind, site: Site, facts: list[_Facts]) -> Event:
        peak = max((fact.peak for fact in facts), default=None)
        event = Event(kind, site, self._order, input_magnitude=peak, feeders=_feeders(facts))
        self.trace.events.append(event)
        return event


def _measure(tensor: Tensor) -> _Facts:
    low, high = torch.stack(torch.aminmax(tensor.detach())).tolist()
    if math.isfinite(low) and math.isfinite(high):
        return _Facts(low, high)
    tests = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    bad = frozenset(name for name, test in tests.items() if test(tensor).any())
    return _measure(tensor.detach().nan_to_num(0.0, 0.0, 0.0))._replace(bad=bad)


def _in_float32(op: Any, args: Any, kwargs: Any) -> _Facts | None:
    """What an op gives on the same inputs in fp32, if it can be run a second time."""
    if op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags or "batch_norm" in op.__name__:
        return None
    args, kwargs = map_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF else tensor, (args, kwargs))
    try:
        output = op(*args, **{key: torch.float32 if value in HALF else value for key, value in kwargs.items()})
    except RuntimeError:
        return None
    results = [_measure(tensor) for tensor in tensors_in(output) if is_measurable(tensor)]
    return max(results, key=lambda facts: (bool(facts.bad), facts.peak), default=None)


def _fills(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def _feeders(facts: list[_Facts]) -> tuple[str, ...]:
    nearest = [fact for fact in facts if fact.half] or facts
    return tuple(dict.fromkeys(fact.feeder for fact in nearest if fact.feeder is not None))


def _merge(groups: Iterable[Iterable[Event]]) -> tuple[Event, ...]:
    """The events of all groups, cut to the earliest few. Masks are the first to go."""
    events = {event for group in groups for event in group}
    ranked = sorted(events, key=lambda event: (event.kind == "constant" or event.masklike, event.order))
    return tuple(ranked[:_MOST_EVENTS])
