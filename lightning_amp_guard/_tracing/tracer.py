"""Watching every op of a replay, and measuring what goes in and comes out."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._plan.modules import named_modules
from lightning_amp_guard._tracing.backlog import Backlog
from lightning_amp_guard._tracing.flops import count_flops
from lightning_amp_guard._tracing.lineage import Call, Lineage, Operand, Stored, Written
from lightning_amp_guard._tracing.sites import Locator, Site
from lightning_amp_guard._tracing.trace import Event, Kind, Trace
from lightning_amp_guard._tracing.values import ValueStats, extremes, in_float32, merge_events
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.modes import Mode, is_composite, unseen
from lightning_amp_guard._utils.sampling import sample
from lightning_amp_guard._utils.storages import ByStorage
from lightning_amp_guard._utils.tensors import as_real, fills, is_measurable, local
from lightning_amp_guard._utils.tf32 import rounds_fp32
from lightning_amp_guard._utils.tree import tensors_in

_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_")
_SINGULAR = ("div", "log", "sqrt", "pow", "reciprocal", "norm")
_SAMPLE = 64


class Tracer(Mode):
    """Fills a `Trace`. It keeps numbers and no activations.

    With `deferred` it waits for the device only in `catch_up`, `blame` and every few thousand ops. It cannot then know
    which results will want explaining, so it repeats every 16-bit op in fp32, which takes time and memory.
    """

    def __init__(self, model: nn.Module, *, deferred: bool = False) -> None:
        super().__init__()
        self.trace = Trace()
        self.scaled = False
        self._locator = Locator(model)
        self._backlog = Backlog(deferred=deferred)
        self._lineage = Lineage(self.trace)
        self._storages = ByStorage[Stored]()
        self._sampled: set[Site] = set()
        self._raised: tuple[BaseException, Call] | None = None
        self._order = 0
        self._recurrent = {path: False for path, module in named_modules(model) if isinstance(module, nn.RNNBase)}
        self.label(model.parameters(), "weight")

    def label(self, tensors: Iterable[Tensor], role: Kind) -> None:
        """Say what a non-finite value in these tensors would mean."""
        for tensor in filter(is_measurable, (as_real(local(tensor)) for tensor in tensors)):
            self._stored(tensor).role = role

    def history_of(self, tensor: Tensor) -> Stored:
        """What is known of a tensor's storage, for a copy of all of it to `inherit`."""
        return self._stored(tensor)

    def inherit(self, copy: Tensor, history: Stored) -> None:
        self._storages[copy] = history

    def catch_up(self) -> None:
        """Bring the trace up to date."""
        with unseen():
            self._backlog.clear()

    def blame(self, tensor: Tensor) -> None:
        """Note that `tensor` is part of the failure."""
        self.catch_up()
        if is_measurable(tensor := as_real(local(tensor))) and (facts := self._stored(tensor).facts):
            self.trace.blamed = merge_events([self.trace.blamed, facts.events])

    def blame_error(self, error: BaseException) -> None:
        if self._raised is not None and self._raised[0] is error:
            self.catch_up()
            self.trace.blamed = self._raised[1].behind_error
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
            if name in _UNWRITTEN:
                self._pass_over([output])
            return output
        self._order += 1
        call = Call(site, self._order)
        inputs = [tensor for tensor in map(as_real, tensors_in((args, kwargs))) if is_measurable(tensor)]
        aside = contextlib.nullcontext if types else unseen  # Only its own class can read a subclass.
        with aside():
            self._backlog.add(functools.partial(self._lineage.read, call, list(map(self._operand, inputs))))
        try:
            output = op(*args, **kwargs)
        except Exception as error:
            self._raised = error, call
            self._backlog.add(functools.partial(self._lineage.raised, call))
            raise
        with aside():
            self._observe(op, args, kwargs, output, call, inputs)
        return output

    def _stored(self, tensor: Tensor) -> Stored:
        return self._storages.setdefault(tensor, Stored())

    def _feeder_of(self, args: Any) -> str | None:
        halves = (tensor for tensor in tensors_in(args) if tensor.dtype in HALF and is_measurable(tensor))
        return next((self._stored(tensor).writer for tensor in halves), None)

    def _pass_over(self, tensors: Iterable[Tensor]) -> None:
        """Say that the values in these tensors mean nothing."""
        for tensor in filter(is_measurable, tensors):
            self._storages[tensor] = Stored(ValueStats(), self._stored(tensor).role, measured=True)

    def _operand(self, tensor: Tensor) -> Operand:
        stored, whole, backlog = self._stored(tensor), fills(tensor), self._backlog
        if stored.measured and whole:
            return Operand(stored, tensor.dtype, whole, list)
        stored.measured |= whole
        return Operand(stored, tensor.dtype, whole, backlog.ask(lambda: [extremes(tensor, wait=not backlog.deferred)]))

    def _observe(self, op: Any, args: Any, kwargs: Any, output: Any, call: Call, inputs: list[Tensor]) -> None:
        site, ask, wait = call.site, self._backlog.ask, not self._backlog.deferred
        flops = count_flops(op, args, kwargs, output)
        self.trace.flops[site.module] += flops
        # The emulation runs an RNN as cuDNN does, from 16 bits to 16 bits with fp32 between.
        if site.module in self._recurrent:
            self._recurrent[site.module] |= getattr(output, "dtype", None) in HALF
        if self._recurrent.get(site.module) or (inputs and inputs[0].dtype in HALF):
            self.trace.half_flops[site.module] += flops
        if flops and inputs and inputs[0].dtype == torch.float32 and rounds_fp32(inputs[0].device, op.__name__):
            self.trace.in_tf32.add(site.module)
        written = args[:1] if output is None and op._schema.is_mutable else output
        outputs = [tensor for tensor in map(as_real, tensors_in(written)) if is_measurable(tensor)]
        if "attention" in op.__name__ and "backward" not in op.__name__:
            # What follows the result is the kernel's own bookkeeping, which CUDA pads with inf.
            self._pass_over(outputs[1:])
            del outputs[1:]
        if not outputs:
            return
        for tensor in outputs:
            self._stored(tensor).measured, self._stored(tensor).writer = True, site.module
        half = any(tensor.dtype in HALF for tensor in outputs)
        singular = any(part in op.__name__ for part in _SINGULAR)
        sampled = site.phase == "forward" and site not in self._sampled
        self._sampled.add(site)
        result = Written(
            [Operand(self._stored(t), t.dtype, fills(t), ask(lambda t=t: [extremes(t, wait=wait)])) for t in outputs],  # type: ignore[misc]
            matmul=bool(flops),
            asks_for_inf=any(isinstance(v, float) and not math.isfinite(v) for v in (*args, *kwargs.values())),
            wide=ask(lambda: in_float32(op, args, kwargs, wait=wait)) if half else list,
            nonzero=ask(lambda: [tensor.all().reshape(1) for tensor in inputs]) if singular else list,
            sample=ask(lambda: [sample(outputs[0].detach(), _SAMPLE).to(torch.float32, copy=True)])
            if sampled
            else list,
        )
        self._backlog.add(functools.partial(self._lineage.wrote, call, result))
