"""Watching every op of a replay, and measuring what goes in and comes out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._ops.info import count_flops
from lightning_amp_guard._ops.kernels import KernelObserver, Launch
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._ops.sites import Locator, Site, in_compiled_code, raised_in_backward
from lightning_amp_guard._ops.tf32 import rounds_fp32
from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._tracing.backlog import Answer, Backlog, no_answer
from lightning_amp_guard._tracing.lineage import Lineage, Operand, Stored, TracedOp, Written
from lightning_amp_guard._tracing.trace import Event, Kernel, Kind, Trace
from lightning_amp_guard._tracing.values import ValueStats, extremes, extremes_in_fp32, merge_events
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import (
    ByStorage,
    as_real,
    fills,
    holds_numbers,
    is_dense,
    is_measurable,
    is_plain,
    local,
    sample,
)
from lightning_amp_guard._utils.torch_private import has_own_dispatch, no_dispatch
from lightning_amp_guard._utils.tree import tensors_in

_SINGULAR = ("div", "log", "sqrt", "pow", "reciprocal", "norm")
_SAMPLE = 64


class Tracer(KernelObserver):
    """Fills a `Trace`. It keeps numbers and no activations.

    With `deferred` it waits for the device only in `catch_up`, `blame` and every few thousand ops. It cannot then know
    which results will want explaining, so it repeats every 16-bit op in fp32, which takes time and memory.
    """

    needs_decomposition = True

    def __init__(self, model: nn.Module, *, deferred: bool = False) -> None:
        self.trace = Trace()
        self.scaled = False
        self._locator = Locator(named_modules(model))
        self._backlog = Backlog(deferred=deferred)
        self._waits = not deferred
        self._lineage = Lineage(self.trace)
        self._storages = ByStorage[Stored]()
        self._sampled: set[Site] = set()
        self._raised: tuple[BaseException, TracedOp] | None = None
        self._order = 0
        self._recurrent = {path: False for path, module in named_modules(model) if isinstance(module, nn.RNNBase)}
        self._kernel: TracedOp | None = None
        """The kernels that the current module has called. They count as one op, which reads all that they have got."""
        self.label(model.parameters(), "weight")
        for weight in model.parameters():
            if not holds_numbers(weight) and not has_own_dispatch(weight) and is_plain(weight):
                self._storages[weight] = Stored(ValueStats(), measured=True)  # Its views are plain tensors.

    def label(self, tensors: Iterable[Tensor], role: Kind) -> None:
        """Record that a non-finite value found in these tensors is an event of the kind `role`."""
        for tensor in filter(is_measurable, (as_real(local(tensor)) for tensor in tensors)):
            self.stored(tensor).role = role

    def stored(self, tensor: Tensor) -> Stored:
        """Return what is known of a tensor's storage. A copy of all of it can `inherit` that."""
        return self._storages.setdefault(tensor, Stored())

    def inherit(self, copy: Tensor, history: Stored) -> None:
        """Give the storage of `copy` the record that `stored` returned for its original."""
        self._storages[copy] = history

    def note_upcast(self, tensor: Tensor, copy: Tensor) -> None:
        """Give the fp32 `copy`, which no observed op has made, the record of `tensor`, if the step made that."""
        if self.paused or not is_measurable(tensor):
            return
        stored = self.stored(tensor)
        if stored.maker is not None:
            self._follow_kernel(tensor)
            if fills(tensor):
                self.inherit(copy, stored)

    def catch_up(self) -> None:
        """Wait for the pending measurements, and bring the trace up to date."""
        with no_dispatch():
            self._backlog.flush()

    def blame(self, tensor: Tensor) -> None:
        """Add the events behind the non-finite values of `tensor` to `trace.blamed`."""
        tensor = as_real(local(tensor))
        if not is_measurable(tensor):
            return
        self._follow_kernel(tensor)
        self.catch_up()
        if facts := self.stored(tensor).facts:
            self.trace.blamed = merge_events([self.trace.blamed, facts.events])

    def blame_error(self, error: BaseException) -> None:
        """Set `trace.blamed` to where `error` was raised and, if an op raised it, to the events behind its inputs."""
        if self._raised is not None and self._raised[0] is error:
            self.catch_up()
            self.trace.blamed = self._lineage.behind_error(self._raised[1])
            return
        module, source = self._locator.raising(error)
        site, last = Site(module or "", source, None, "forward"), self._locator.last
        if raised_in_backward(error) and (function := self._locator.function_raising(error)) is not None:
            last = function._replace(phase="backward", scaled=self.scaled or bool(last and last.scaled))
        if last is not None and (raised_in_backward(error) or (module is None and source is None)):
            site = last._replace(op=None, source=source or last.source)
        feeders = (last.module,) if last is not None and module is None else ()
        self.trace.blamed = (Event("raised", site, self._order, feeders=feeders),)

    def before(self, op: Op) -> TracedOp | None:
        if op.func.namespace != "aten" and not op.info.opaque:
            return None
        site = self._locator.locate(op.frame, op.info.name, lambda: self._feeder_of(op.args), scaled=self.scaled)
        if self._kernel is not None and not _is_same_call(site, self._kernel.site):
            self._kernel = None
        if op.func.is_view:
            return None
        if op.info.opaque:
            self._note_kernel(site, op.tensors)
        if torch.Tag.nondeterministic_seeded in op.func.tags and not self.trace.draws_compiled:
            self.trace.draws_compiled = in_compiled_code(op.frame)
        if op.info.allocates:
            return TracedOp(site, self._order)
        if op.info.overwrites:  # What a Function has allocated may be for an op to fill, and is garbage until then.
            for tensor in _measurable_in(op.written):
                self.stored(tensor).kernel = None
        self._order += 1
        call = TracedOp(site, self._order)
        self._read(call, _measurable_in(op.tensors))
        return call

    def _read(self, call: TracedOp, tensors: list[Tensor]) -> None:
        """Add `tensors` to the inputs of `call`."""
        for tensor in tensors:
            self._follow_kernel(tensor)
        operands, scaled = list(map(self._operand, tensors)), call.site.scaled
        for operand in operands:
            if operand.stored.carries_scale is None:  # What turns up in backward may be a kernel's gradient.
                operand.stored.carries_scale = scaled
        call.carries_scale |= scaled and any(operand.stored.carries_scale for operand in operands)
        self._backlog.add(self._lineage.read, call, operands)

    def exposed(self, tensors: list[Tensor], launch: Launch) -> None:
        site = self._locator.locate(launch.frame, launch.name, lambda: None, scaled=self.scaled)
        self._note_kernel(site, tensors)
        if self._kernel is None or not _is_same_call(site, self._kernel.site):
            self._order += 1
            self._kernel = TracedOp(site, self._order)
        new = [tensor for tensor in _measurable_in(tensors) if self.stored(tensor).kernel is not self._kernel]
        self._read(self._kernel, new)
        for stored in map(self.stored, new):
            if stored.maker is not None or stored.role != "weight":
                stored.kernel = self._kernel

    def _note_kernel(self, site: Site, tensors: list[Tensor]) -> None:
        """Record in `trace.kernels` the dtypes that a kernel gets, and which ops made its 16-bit inputs."""
        for tensor in tensors:
            if tensor.is_floating_point() and is_dense(tensor):
                kernel, maker = self.trace.kernels.setdefault(site.module, Kernel(site)), self.stored(tensor).maker
                kernel.dtypes.append(tensor.dtype)
                if tensor.dtype in HALF and maker is not None and maker.phase == "forward":
                    kernel.makers[maker] = tensor.dtype

    def _follow_kernel(self, tensor: Tensor) -> None:
        """Measure a tensor again if a kernel has had it, and take what it holds now for that kernel's result."""
        stored = self.stored(tensor)
        if (call := stored.kernel) is None:
            return
        if fills(tensor):
            stored.kernel = None
        stored.writer = stored.writer or call.site.module
        if stored.maker and stored.maker.scaled:
            stored.carries_scale = call.carries_scale
        result = Written([self._operand(tensor, written=True)], self._ask_for_sample(call.site, tensor))
        self._backlog.add(self._lineage.wrote, call, result)

    def raised(self, error: Exception, call: TracedOp | None) -> None:
        if call is not None:
            self._raised = error, call
            if call.site not in self.trace.refusals:
                self.trace.refusals.append(call.site)

    def after(self, op: Op, output: Any, call: TracedOp) -> None:
        if op.info.allocates:
            self._ignore_values([output])
            if is_measurable(output):
                self.stored(output).maker = call.site
            return
        site, name, inputs = call.site, op.info.name, _measurable_in(op.tensors)
        flops = self._count_flops(op, output, site.module, inputs)
        if op.info.opaque:
            outputs = _measurable_in([output, op.written])
        elif output is None and op.info.written:  # As an in-place foreach op.
            outputs = _measurable_in(op.args[:1])
        else:
            outputs = _measurable_in(output)
        if "attention" in name and "backward" not in name:
            # What follows the result is the kernel's own bookkeeping, which CUDA pads with inf.
            self._ignore_values(outputs[1:])
            del outputs[1:]
        if not outputs:
            return
        for tensor in outputs:
            stored = self.stored(tensor)
            if stored.maker is None and not (op.info.written or op.info.aliases):
                stored.maker = site
            stored.writer = site.module
            stored.carries_scale = call.carries_scale if inputs else None
        ask = self._backlog.ask
        half = any(tensor.dtype in HALF for tensor in outputs)
        singular = any(part in op.func.__name__ for part in _SINGULAR)
        result = Written(
            [self._operand(tensor, written=True) for tensor in outputs],
            matmul=bool(flops),
            asks_for_inf=any(isinstance(v, float) and not math.isfinite(v) for v in (*op.args, *op.kwargs.values())),
            wide=ask(lambda: extremes_in_fp32(op, wait=self._waits)) if half else no_answer,
            nonzero=ask(lambda: [tensor.all().reshape(1) for tensor in inputs]) if singular else no_answer,
            sample=self._ask_for_sample(site, outputs[0]),
        )
        self._backlog.add(self._lineage.wrote, call, result)

    def _ask_for_sample(self, site: Site, tensor: Tensor) -> Answer:
        """Return an `Answer` with a sample of `tensor` if it is a forward site's first output, else `no_answer`."""
        if site.phase != "forward" or site in self._sampled:
            return no_answer
        self._sampled.add(site)
        return self._backlog.ask(lambda: [_sample_of(tensor)])

    def _count_flops(self, op: Op, output: Any, module: str, inputs: list[Tensor]) -> int:
        """Add the op's FLOPs to the trace, by the precision that they ran in, and return them."""
        flops = count_flops(op.func, op.args, op.kwargs, output)
        self.trace.flops[module] += flops
        # The emulation runs an RNN as cuDNN does, from 16 bits to 16 bits with fp32 between.
        if module in self._recurrent:
            self._recurrent[module] |= getattr(output, "dtype", None) in HALF
        if self._recurrent.get(module) or (inputs and inputs[0].dtype in HALF):
            self.trace.half_flops[module] += flops
        if flops and inputs and inputs[0].dtype == torch.float32 and rounds_fp32(inputs[0].device, op.info.name):
            self.trace.in_tf32.add(module)
        return flops

    def _feeder_of(self, args: Any) -> str | None:
        """Return the module that last wrote the first 16-bit tensor in `args`, or None."""
        halves = (tensor for tensor in tensors_in(args) if tensor.dtype in HALF and is_measurable(tensor))
        return next((self.stored(tensor).writer for tensor in halves), None)

    def _ignore_values(self, tensors: Iterable[Tensor]) -> None:
        """Treat these tensors as finite without measuring them, since they are uninitialized or padding."""
        for tensor in filter(is_measurable, tensors):
            self._storages[tensor] = Stored(ValueStats(), self.stored(tensor).role, measured=True)

    def _operand(self, tensor: Tensor, *, written: bool = False) -> Operand:
        """Return an op's input or output, and ask for its extremes unless they are known."""
        stored, whole = self.stored(tensor), fills(tensor)
        known = stored.measured and whole and not written
        stored.measured |= whole or written
        answer = no_answer if known else self._backlog.ask(lambda: [extremes(tensor, wait=self._waits)])
        return Operand(stored, tensor.dtype, whole, answer)


def _is_same_call(site: Site, other: Site) -> bool:
    return site.module == other.module and site.phase == other.phase


def _measurable_in(values: Any) -> list[Tensor]:
    return [tensor for tensor in map(as_real, tensors_in(values)) if is_measurable(tensor)]


def _sample_of(tensor: Tensor) -> Tensor:
    return sample(tensor.detach(), _SAMPLE).to(torch.float32, copy=True)
