"""Judging a step as it runs, by doing each op once more on fp32 shadows of its inputs.

The user's code runs once, and the real values are only read. The idea is that of LLVM's numerical sanitizer.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode

from lightning_amp_guard._tracing.calls import INDICES, Call
from lightning_amp_guard._tracing.held import Held, Known
from lightning_amp_guard._tracing.samples import Samples
from lightning_amp_guard._tracing.sites import Locator, in_compiled_code, users_frames
from lightning_amp_guard._tracing.stalls import Follower
from lightning_amp_guard._tracing.suspects import Reading, Result
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.memory import is_out_of_memory
from lightning_amp_guard._utils.modes import Mode, is_composite, unseen
from lightning_amp_guard._utils.ops import info_of
from lightning_amp_guard._utils.storages import ByStorage
from lightning_amp_guard._utils.tensors import is_dense, local

_COMPARED = (*HALF, torch.float32)
_INTEGERS = (*INDICES, torch.int16, torch.int8, torch.uint8)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MAKE_INTEGERS = ("_to_copy", "bucketize", "searchsorted")
_EXITS = ("_local_scalar_dense", "multinomial")
"""What these read counts as a result, since it goes on as a number, by `item`, or as a draw."""


class Shadows(Mode):
    """Enter it around any number of stretches of a step, and `read` it when the step is over.

    With `watch_compiled` it stops at the first op of compiled code, whose kernels write behind its back.
    """

    def __init__(self, model: nn.Module, device: torch.device, *, watch_compiled: bool = False) -> None:
        super().__init__()
        self.compiled = False
        self.bends_gradients = False
        """Whether the user's code has been seen to treat a scaled gradient as no derivative would, in backward."""
        self.error: Exception | None = None
        """What first went wrong in our own code. Nothing is shadowed after it."""
        self.dtype_error: int | None = None
        """The `id` of the last op's exception, if that op ran on the same values in fp32."""
        self.before_write: Callable[[Tensor], None] | None = None
        """Is told of each tensor that an op is about to write to."""
        self.follower: Follower | None = None
        """Makes the real call of each op, if there is state in 16 bits to follow."""
        self._watch_compiled = watch_compiled
        self._locator = Locator(model)
        self._samples = Samples(device)
        self._results: list[Result] = []
        self._known = ByStorage[Known]()
        self._held = Held()
        self._touchy: Tensor | None = None

    def mark_scale(self, scale: Tensor) -> None:
        """Say that what descends from this tensor is multiplied by the loss scale."""
        self._known[scale] = Known(scaled=True)

    def is_scaled(self, tensor: Tensor) -> bool:
        known = self._known.get(tensor) if is_dense(tensor) else None
        return known is not None and known.scaled

    def read(self, kept: Iterable[Tensor] = ()) -> Reading:
        """What the shadows have shown so far, in one transfer. `kept` are the tensors that outlive the step."""
        for tensor in filter(is_dense, map(local, kept)):
            known = self._known.get(tensor)
            if known is not None and known.result is not None:
                known.result.kept = True
        self._held.clear()
        with unseen(), torch.no_grad():
            return Reading(self._results, *self._samples.read())

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._held.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._touchy is not None:
            self._step_aside_in_backward()
        if self.paused or self.error or self.compiled or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if types:  # A DTensor comes back here as ops on its shard.
            return NotImplemented if any(hasattr(cls, "to_local") for cls in types) else op(*args, **kwargs)
        if is_composite(op, args):
            return self.decomposed(op, args, kwargs)
        if self._watch_compiled and in_compiled_code(sys._getframe(1)):
            self.compiled = True
            return op(*args, **kwargs)
        if op.is_view and not self._locator.has_new_node():
            return op(*args, **kwargs)
        call = self._guarded(self._before, op, args, kwargs)
        try:
            output = op(*args, **kwargs) if self.follower is None else self.follower.run(op, args, kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                self.dtype_error = id(error) if call is not None and call.wanted is not None else None
                raise
            call = None  # The room that the shadows take belongs to the step.
        else:
            if call is not None:
                self._guarded(self._after, call, output)
            return output
        self._held.clear()
        self._guarded(self._samples.move_to_host)
        self._forget(info_of(op).written_in(args, kwargs))
        return op(*args, **kwargs)

    def _guarded(self, method: Any, *args: Any) -> Any:
        try:
            if not torch._C._len_torch_dispatch_stack():  # There is no other mode to hide from, as a rule.
                return method(*args)
            with unseen():
                return method(*args)
        except Exception as error:
            raise_if_interrupt(error)
            self._held.clear()
            if not is_out_of_memory(error):
                self.error = error.with_traceback(None)
            elif method == self._before:
                self._forget(info_of(args[0]).written_in(*args[1:]))
            return None

    def _before(self, op: Any, args: Any, kwargs: Any) -> Call | None:
        """Run the op on shadows, while the real inputs are as they came."""
        info = info_of(op)
        written = info.written_in(args, kwargs)
        for tensor in written if self.before_write else ():
            self.before_write(tensor)  # type: ignore[misc]
        call, frame = Call(info, args, kwargs, self._known), sys._getframe(3)
        call.site = self._locator.locate(frame, info.name, lambda: next(iter(call.feeders), None), scaled=call.scaled)
        if call.scaled and info.bends and torch._C._current_autograd_node() is not None:
            self.bends_gradients |= any(users_frames(frame))
        if not info.moves_no_values and call.gets_shadow:
            self._run_shadow(op, call)
        self._forget(written)
        return None if info.moves_no_values else call

    def _run_shadow(self, op: Any, call: Call) -> None:
        info = call.info
        named = zip(info.arguments, call.args, strict=False)
        positional = [_widen(value, call, name in info.written) for name, value in named]
        wide = {name: _widen(value, call, name in info.written) for name, value in call.kwargs.items()}
        if info.name == "_to_copy" and positional[0].dtype == wide.get("dtype") == torch.float32:
            call.wanted = positional[0]  # So that no weight is copied.
            return
        try:
            call.wanted = op(*positional, **wide)
        except (RuntimeError, IndexError) as error:  # A kernel may refuse fp32, or the real op may be about to raise.
            raise_if_interrupt(error)
            if is_out_of_memory(error):
                self._held.clear()
        if info.chooses:
            call.scores, call.dim = positional[0], info.named(call.args, call.kwargs).get("dim", _default_dim(op))

    def _forget(self, written: list[Tensor]) -> None:
        """Drop the shadows that a write to these tensors makes stale."""
        for tensor in written:
            self._held.forget(tensor.untyped_storage(), self._known.get(tensor))

    def _after(self, call: Call, output: Any) -> None:
        info = call.info
        outputs = output if isinstance(output, (list, tuple)) else (output,)
        wanted = call.wanted if isinstance(call.wanted, (list, tuple)) else [call.wanted] * len(outputs)
        compared = False
        for source in call.inputs:
            self._held.note_use(source)
        for index, (got, want) in enumerate(zip(outputs, wanted, strict=True)):
            if not isinstance(got, Tensor) or not is_dense(got):
                continue
            known = Known(scaled=call.scaled, depth=call.depth)
            if want is not None and want.shape == got.shape and got.numel():
                known.result = self._compare(call, got, want, first=index == 0)
            if known.result is not None:
                compared = got.dtype != torch.bool  # A few answers, as to isfinite, can steer the whole step.
                if got.is_floating_point():
                    self._held.add(known, got, want, in_place=bool(info.written))
            elif want is None:
                # Through dropout, say, a wrong tensor is still the same wrong tensor.
                alike = index == 0 and call.inputs and got.shape == call.tensors[0].shape and got.is_floating_point()
                known.result = call.inputs[0].result if alike else None
                known.unchecked = got.dtype == torch.float16 or call.after_unchecked
            if known.result is not None or known.scaled or info.written:
                self._known[got] = known
        for source in call.inputs:
            if source.result is not None:
                source.result.escapes |= not compared or not call.takes_shadow(source)
                source.result.kept |= info.name in _EXITS
                source.result.feeds_matmul |= info.matmul
                source.result.feeds_backward |= call.scaled
        if info.touchy and torch.is_grad_enabled() and isinstance(output, Tensor):
            self._touchy = output

    def _compare(self, call: Call, got: Tensor, want: Tensor, *, first: bool) -> Result | None:
        info, indexed = call.info, False
        if got.dtype in INDICES and call.scores is not None and call.scores.ndim:
            kind = "order" if info.name == "sort" else "choice"
            index = self._samples.add_choice(call.scores, got, want, call.dim, ordered=kind == "order")
        elif got.dtype in _INTEGERS and info.name in _MAKE_INTEGERS:
            kind, index = "integer", self._samples.add(got, want)
        elif got.dtype == torch.bool and info.name in _COMPARISONS and call.is_fair_test:
            kind, index = "test", self._samples.add_test(got, want)
        elif got.dtype in HALF or (got.dtype == torch.float32 and first):  # The rest are a kernel's own statistics.
            # An op that adds into chosen places can saturate in one of them, which a sample would miss.
            indexed = not call.dtypes.isdisjoint(INDICES)
            original = call.original_of(got)
            kind, index = "values", original.index if original else self._samples.add(got, want, with_peak=indexed)
        else:
            return None
        parents = [known.result for known in call.shadowed.values() if known.result is not None]
        result = Result(
            call.site,
            order=len(self._results),
            kind=kind,  # type: ignore[arg-type]
            index=index,
            dtype=got.dtype,
            size=got.numel(),
            parents=parents,
            feeders=tuple(dict.fromkeys(call.feeders)),
            scaled=call.scaled,
            matmul=info.matmul,
            pointwise=info.pointwise,
            indexed=indexed,
            reduces=max(call.sizes, default=0) > got.numel(),
            unary=len(call.tensors) == 1,
            after_unchecked=call.after_unchecked,
        )
        self._results.append(result)
        return result

    def _step_aside_in_backward(self) -> None:
        """Leave the backward pass of the last op unwatched. Autograd has given the op its node by now."""
        assert self._touchy is not None
        node, self._touchy = self._touchy.grad_fn, None
        reference, left = weakref.ref(self), []

        def leave(gradients: Any) -> None:
            if (mode := reference()) is not None and _get_current_dispatch_mode() is mode:
                left.append(_pop_mode())

        def come_back(results: Any, gradients: Any) -> None:
            if left:
                _push_mode(mode := left.pop())
                known = [mode._known.get(g) for g in gradients if g is not None and is_dense(g)]
                for result in (result for result in results if result is not None and is_dense(result)):
                    mode._known[result] = Known(None, any(k and k.scaled for k in known), True)

        if node is not None:
            node.register_prehook(leave)
            node.register_hook(come_back)


def _widen(value: Any, call: Call, copy: bool = False) -> Any:
    """An argument as the op's shadow gets it."""
    if isinstance(value, (list, tuple)):
        is_shape = value and type(value[0]) is int
        return value if is_shape else [_widen(item, call) for item in value]
    if not isinstance(value, Tensor):
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value
    if (known := call.shadowed.get(id(value))) is not None and value.dtype in _COMPARED:
        value = known.shadow_of(value)
    return value.float() if value.dtype in HALF else value.clone() if copy else value


def _default_dim(op: Any) -> int | None:
    return next((argument.default_value for argument in op._schema.arguments if argument.name == "dim"), None)
