"""Judging a step as it runs, by doing each op once more on fp32 shadows of its inputs.

The user's code runs once, and the real values are only read. The idea is that of LLVM's numerical sanitizer.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._ops.info import info_of
from lightning_amp_guard._ops.kernels import KernelObserver, Launch
from lightning_amp_guard._ops.mode import OpMode, Proceed, handlers_of
from lightning_amp_guard._ops.op import Op, tensors_of
from lightning_amp_guard._ops.sites import Locator, users_frames
from lightning_amp_guard._ops.tf32 import rounds_fp32, without_tf32
from lightning_amp_guard._ops.twins import TWINS
from lightning_amp_guard._plan.paths import named_modules
from lightning_amp_guard._tracing.results import Result
from lightning_amp_guard._tracing.samples import Samples
from lightning_amp_guard._tracing.shadow_cache import ShadowCache, StorageRecord
from lightning_amp_guard._tracing.shadowed_op import INDICES, ShadowedOp
from lightning_amp_guard._tracing.suspects import Reading
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.functions import other_thread_runs_users_code
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.tensors import ByStorage, current_stream, is_dense, local
from lightning_amp_guard._utils.torch_private import (
    ahead_of_modes,
    as_for_caller,
    current_node,
    mode_stack,
    no_dispatch,
    schema_of,
    set_mode_stack,
)

_INTEGERS = (*INDICES, torch.int16, torch.int8, torch.uint8)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MAKE_INTEGERS = ("_to_copy", "bucketize", "searchsorted")
_ITEM = "_local_scalar_dense"
_EXITS = (_ITEM, "multinomial")
"""What these read counts as a result, since it goes on as a number, by `item`, or as a draw."""
_FP32_LIMITS = {
    (dtype, limit(torch.finfo(dtype))): limit(torch.finfo(torch.float32))
    for limit in (lambda info: info.eps, lambda info: 1 - info.eps, lambda info: info.tiny)
    for dtype in HALF
}
"""Code that takes a bound or an offset from `torch.finfo` of a 16-bit dtype would take these in fp32."""
_DIFFER_UNDER_MODES = (
    *("linalg_svdvals.default", "linalg_eigvalsh.default", "linalg_lstsq.default", "linalg_pinv.atol_rtol_tensor"),
    *("linalg_matrix_exp.default", "_trilinear.default", "ldexp.Tensor", "mvlgamma.default"),
    "embedding_renorm_.default",
)
"""Under any dispatch mode these take another routine, or lose autocast for the ops inside their kernels."""


class Shadows(KernelObserver):
    """Runs each op a second time in fp32, and compares the outputs on the device.

    Enter its mode around one or more parts of a step, and call `read` when the step is over.
    """

    takes_subclasses = False
    needs_decomposition = True
    optional = True

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.clipping_code: set[CodeType | None] = set()
        """The user's code that has clamped a scaled gradient in backward, or taken its norm. None is torch's own."""
        self.dtype_error: int | None = None
        """The `id` of the last op's exception, if that op ran on the same values in fp32."""
        self.before_write: Callable[[Tensor], None] | None = None
        """Is told of each tensor that an op is about to write to."""
        self.goes_on = False
        """Whether the mode will be entered again for this step, so that shadows are kept when it exits."""
        self._locator = Locator(named_modules(model))
        self._device, self._stream = device, current_stream(device)
        self._may_switch_tf32 = rounds_fp32(device) and not other_thread_runs_users_code()
        """TF32 has no more digits than fp16, but its switches hold for all threads."""
        self._samples = Samples(device)
        self._results: list[Result] = []
        self._records = ByStorage[StorageRecord]()
        self._cache = ShadowCache()
        self._half = torch.float16
        """The 16-bit dtype that an op has last taken."""
        self._numbers: dict[int, Result] = {}
        """The results that have left as Python numbers, by each integer that they may be rounded to."""

    def mark_scale(self, scale: Tensor) -> None:
        """Mark `scale` as the loss scale, so that every tensor computed from it counts as scaled."""
        self._records[scale] = StorageRecord(scaled=True)

    def is_scaled(self, tensor: Tensor) -> bool:
        """Return whether `tensor` has been computed from the loss scale."""
        record = self._records.get(tensor) if is_dense(tensor) else None
        return record is not None and record.scaled

    def read(self, kept: Iterable[Tensor] = (), ranked: Iterable[Tensor] = ()) -> Reading:
        """Return what the shadows have shown so far, in one transfer.

        `kept` are the tensors that outlive the step, and `ranked` those among them that a metric has collected.
        """
        for result in self._results_of(kept):
            result.kept = True
        scores = self._results_of(ranked)
        while scores:
            result = scores.pop()
            if not result.ranked:
                result.ranked = True
                scores += [parent for parent in result.parents if parent.size >= result.size and not result.matmul]
        self._cache.clear()
        with no_dispatch(), torch.no_grad():
            return Reading(self._results, *self._samples.read())

    def _results_of(self, tensors: Iterable[Tensor]) -> list[Result]:
        records = map(self._records.get, filter(is_dense, map(local, tensors)))
        return [record.result for record in records if record is not None and record.result is not None]

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        super().on_enter(stack)
        if not self.goes_on:
            stack.callback(self._cache.clear)
        if self.before_write is not None:  # It is a real step.
            stack.enter_context(ahead_of_modes(_DIFFER_UNDER_MODES, _run_without_mode))

    def handle(self, op: Op, proceed: Proceed) -> Any:
        def with_autocast(op: Op) -> Any:
            with as_for_caller(op.func):
                return proceed(op)

        # A library's op may be written in Python, with ops that autocast knows.
        return super().handle(op, proceed if op.func.namespace == "aten" else with_autocast)

    def before(self, op: Op) -> ShadowedOp | None:
        """Run the op on shadows, while the real inputs are as they came."""
        if self._numbers:
            self._note_integers((*op.args, *op.kwargs.values()))
        if op.func.is_view and not self._locator.has_new_node():
            return None
        written = op.written
        if self.before_write is not None:
            for tensor in written:
                self.before_write(tensor)
        # On another stream, a sample could be written after its memory has gone to one of the user's tensors.
        call = ShadowedOp(op, self._records, may_run=current_stream(self._device) == self._stream)
        call.site = self._locator.locate(op.frame, op.info.name, call.first_feeder, scaled=call.scaled)
        if call.scaled and op.info.is_clamp_or_norm and current_node() is not None:
            self.clipping_code.update([frame.f_code for frame in users_frames(op.frame)] or [None])
        if not (op.info.moves_no_values or op.info.name in TWINS) and call.gets_shadow:
            self._run_shadow(op, call)
        elif op.info.name == _ITEM and call.shadowed:
            call.wanted = call.shadow_of(call.tensors[0])
        if written:
            call.overwritten = copy.copy(self._records.get(written[0])) or StorageRecord()
        for tensor in written:
            self._cache.forget(tensor.untyped_storage(), self._records.get(tensor))
        return None if op.info.moves_no_values else call

    def exposed(self, tensors: list[Tensor], launch: Launch) -> None:
        """Drop the shadows of what a kernel may write to."""
        for tensor in tensors:
            self._cache.forget(tensor.untyped_storage(), self._records.get(tensor))

    def _note_integers(self, arguments: Iterable[Any]) -> None:
        """Mark each result that left by `item()` and that an op now gets, rounded, as an integer argument."""
        for value in arguments:
            if isinstance(value, (list, tuple)):
                self._note_integers(value)
            elif type(value) is int and value in self._numbers:
                self._numbers[value].comes_back = True

    def _run_shadow(self, op: Op, call: ShadowedOp, outputs: Sequence[Tensor] = ()) -> None:
        """Run the op in fp32 on the shadows of its inputs, and store the output in `call.wanted` unless it raises.

        Given the real op's `outputs`, it runs the op's twin.
        """
        shadow = op.in_fp32(on_copies=True, read=call.shadow_of)
        self._half = next(iter(call.dtypes.intersection(HALF)), self._half)
        if op.info.is_clamp_or_norm or op.info.name in ("add", "add_"):
            shadow.args = [_FP32_LIMITS.get((self._half, x), x) if type(x) is float else x for x in shadow.args]
        if op.info.name == "_to_copy" and shadow.args[0].dtype == shadow.kwargs.get("dtype") == torch.float32:
            call.wanted = shadow.args[0]  # So that no weight is copied.
            return
        try:
            with without_tf32(op) if self._may_switch_tf32 else contextlib.nullcontext():
                call.wanted = TWINS[op.info.name](shadow.named, outputs) if outputs else shadow.run()
        except (RuntimeError, IndexError) as error:  # A kernel may refuse fp32, or the real op may be about to raise.
            raise_if_interrupt(error)
            if is_out_of_memory(error):
                self._cache.clear()
        if op.info.chooses:
            call.scores = shadow.args[0]

    def raised(self, error: Exception, call: ShadowedOp | None) -> None:
        self.dtype_error = id(error) if call is not None and call.wanted is not None else None

    def free_memory(self) -> bool:
        self._cache.clear()
        self._samples.move_to_host()
        return True

    def failed(self, error: Exception) -> None:
        """Drop all shadows. Any error but running out of memory also stops this observer."""
        self._cache.clear()
        if not is_out_of_memory(error):
            super().failed(error)

    def after(self, op: Op, output: Any, call: ShadowedOp) -> None:
        """Compare the outputs with their shadows, and note what has become of the inputs."""
        info = op.info
        outputs = output if isinstance(output, (list, tuple)) else (output,)
        if info.name in TWINS and call.gets_shadow:
            self._run_shadow(op, call, outputs)
        wanted = call.wanted if isinstance(call.wanted, (list, tuple)) else (call.wanted,)
        compared = False
        for source in call.inputs:
            self._cache.note_use(source)
        if info.name == _ITEM and call.wanted is not None:
            self._follow_number(call, output)
        for index, (got, want) in enumerate(itertools.zip_longest(outputs, wanted)):
            if not isinstance(got, Tensor) or not is_dense(got):
                continue
            record = StorageRecord(scaled=call.scaled, depth=call.depth)
            if want is not None and want.shape == got.shape and got.numel():
                record.result = self._compare(call, got, want, first=index == 0)
            if record.result is not None:
                compared = got.dtype != torch.bool  # A few answers, as to isfinite, can steer the whole step.
                if got.is_floating_point():
                    self._cache.add(record, got, want, call.overwritten)
            elif want is None:
                # Through an op with no shadow, a wrong tensor is still the same wrong tensor.
                alike = index == 0 and call.inputs and got.shape == call.tensors[0].shape and got.is_floating_point()
                record.result = call.inputs[0].result if alike else None
                record.unchecked = got.dtype == torch.float16 or call.after_unchecked
            if record.result is not None or record.scaled or info.written:
                self._records[got] = record
        for source in call.inputs:
            if source.result is not None:
                source.result.escapes |= not compared or not call.takes_shadow(source)
                source.result.kept |= info.name in _EXITS
                source.result.feeds_matmul |= info.matmul
                source.result.feeds_backward |= call.scaled
        if info.backward_differs_under_mode and torch.is_grad_enabled() and isinstance(output, Tensor):
            op.mode.after_autograd(self._skip_backward, output)

    def _follow_number(self, call: ShadowedOp, number: Any) -> None:
        """Compare a value that has left as a Python number, in case it is used as an offset, a length or a count."""
        if isinstance(number, float) and math.isfinite(number):
            result = self._add(call, "number", self._samples.add(call.tensors[0], call.wanted), torch.int64, 1)
            self._numbers |= {math.floor(number): result, math.ceil(number): result}

    def _compare(self, call: ShadowedOp, got: Tensor, want: Tensor, *, first: bool) -> Result | None:
        """Sample one output and its shadow. Return their result, or None for an output that means nothing."""
        info, indexed = call.op.info, False
        if got.dtype in INDICES and call.scores is not None and call.scores.ndim:
            kind = "order" if info.name == "sort" else "choice"
            index = self._samples.add_choice(call.scores, got, want, _dim_of(call.op), ordered=kind == "order")
        elif got.dtype in _INTEGERS and info.name in _MAKE_INTEGERS:
            kind, index = "integer", self._samples.add(got, want)
        elif got.dtype == torch.bool and info.name in _COMPARISONS and call.is_fair_test:
            kind, index = "test", self._samples.add_test(got, want)
        elif got.dtype in HALF or (got.dtype == torch.float32 and first):  # The rest are a kernel's own statistics.
            # An op that adds into chosen places can saturate in one of them, which a sample would miss.
            indexed = info.takes_coordinates or not call.dtypes.isdisjoint(INDICES)
            original = call.original_of(got)
            kind = "values"
            index = original.index if original else self._samples.add(got, want, with_peak=indexed)
        else:
            return None
        return self._add(call, kind, index, got.dtype, got.numel(), indexed=indexed)

    def _add(
        self, call: ShadowedOp, kind: Any, index: int, dtype: torch.dtype, size: int, *, indexed: bool = False
    ) -> Result:
        """Append a result of the op, and return it."""
        parents = [record.result for record in call.shadowed.values() if record.result is not None]
        result = Result(
            call.site,
            order=len(self._results),
            kind=kind,
            index=index,
            dtype=dtype,
            size=size,
            parents=parents,
            feeders=tuple(dict.fromkeys(call.feeders)),
            scaled=call.scaled,
            matmul=call.op.info.matmul,
            pointwise=call.op.info.pointwise,
            indexed=indexed,
            reduces=max(map(Tensor.numel, call.tensors), default=0) > size,
            unary=len(call.tensors) == 1,
            after_unchecked=call.after_unchecked,
        )
        self._results.append(result)
        return result

    def _skip_backward(self, output: Tensor) -> None:
        """Have the autograd node of `output` run without the optional observers, and so in an audit under no mode."""
        reference = weakref.ref(self)
        stacks: list[list[Any]] = []

        def before_node(gradients: Any) -> None:
            modes = mode_stack()
            if modes and reference() in handlers_of(modes[-1]):
                stacks.append(modes)
                needed = [handler for handler in handlers_of(modes[-1]) if not handler.optional]
                set_mode_stack([*modes[:-1], OpMode(*needed)] if needed else modes[:-1])

        def after_node(results: Any, gradients: Any) -> None:
            if stacks and (shadows := reference()) is not None:
                set_mode_stack(stacks.pop())
                scaled = any(map(shadows.is_scaled, tensors_of(gradients)))
                for result in filter(is_dense, tensors_of(results)):
                    shadows._records[result] = StorageRecord(scaled=scaled, unchecked=True)

        if output.grad_fn is not None:
            output.grad_fn.register_prehook(before_node)
            output.grad_fn.register_hook(after_node)


def _run_without_mode(func: Any, go_on: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an op as in a step that is not audited, if an audit's mode is the only one. It gets no shadow."""
    modes = mode_stack()
    shadows = next(iter(handlers_of(modes[0])), None) if len(modes) == 1 else None
    if not isinstance(shadows, Shadows) or shadows.before_write is None:
        return go_on(*args, **kwargs)
    set_mode_stack([])
    try:
        if info_of(func).written and is_dense(args[0]):
            shadows.before_write(args[0])
            shadows._cache.clear()
        return func(*args, **kwargs)
    finally:
        set_mode_stack(modes)


def _dim_of(op: Op) -> int | None:
    """Return the dimension along which an op chooses, or None if it chooses among all values."""
    defaults = {argument.name: argument.default_value for argument in schema_of(op.func).arguments}
    return (defaults | op.named).get("dim")
