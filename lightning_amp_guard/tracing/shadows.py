"""Judging a step as it runs, by doing each op once more on fp32 shadows of its inputs.

The user's code runs once, and the real values are only read. The idea is that of LLVM's numerical sanitizer.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode

from lightning_amp_guard.base.formats import HALF
from lightning_amp_guard.base.memory import is_out_of_memory
from lightning_amp_guard.base.modes import Mode, is_composite, unseen
from lightning_amp_guard.base.ops import OpInfo, info_of, tensors_of
from lightning_amp_guard.base.tensors import is_dense, local
from lightning_amp_guard.tracing.held import BUDGET, Held, Known
from lightning_amp_guard.tracing.samples import Samples
from lightning_amp_guard.tracing.sites import Locator, Site, in_compiled_code, users_frames
from lightning_amp_guard.tracing.stalls import Follower
from lightning_amp_guard.tracing.suspects import Reading, Result

_REACH = 4
"""After this many matmuls a shadow starts again from the real values, so that depth does not amplify rounding."""
_COMPARED = (*HALF, torch.float32)
_INDICES = (torch.int32, torch.int64)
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
        self.before_write: Callable[[Tensor], None] | None = None
        """Is told of each tensor that an op is about to write to."""
        self.follower: Follower | None = None
        """Makes the real call of each op, if there is state in 16 bits to follow."""
        self._watch_compiled = watch_compiled
        self._locator = Locator(model)
        self._samples = Samples(device)
        self._results: list[Result] = []
        self._known: weakref.WeakKeyDictionary[Any, Known] = weakref.WeakKeyDictionary()
        self._held = Held()
        self._touchy: Tensor | None = None

    def mark_scale(self, scale: Tensor) -> None:
        """Say that what descends from this tensor is multiplied by the loss scale."""
        self._known[scale.untyped_storage()] = Known(scaled=True)

    def is_scaled(self, tensor: Tensor) -> bool:
        known = self._known.get(tensor.untyped_storage()) if is_dense(tensor) else None
        return known is not None and known.scaled

    def read(self, kept: Iterable[Tensor] = ()) -> Reading:
        """What the shadows have shown so far, in one transfer. `kept` are the tensors that outlive the step."""
        for tensor in filter(is_dense, map(local, kept)):
            known = self._known.get(tensor.untyped_storage())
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
                raise
            call = None  # The room that the shadows take belongs to the step.
        else:
            if call is not None:
                self._guarded(self._after, call, output)
            return output
        self._held.clear()
        self._guarded(self._samples.move_to_host)
        self._forget(info_of(op), args, kwargs)
        return op(*args, **kwargs)

    def _guarded(self, method: Any, *args: Any) -> Any:
        try:
            with unseen():
                return method(*args)
        except Exception as error:
            self._held.clear()
            if not is_out_of_memory(error):
                self.error = error.with_traceback(None)
            elif method == self._before:
                self._forget(info_of(args[0]), *args[1:])
            return None

    def _before(self, op: Any, args: Any, kwargs: Any) -> _Call | None:
        """Run the op on shadows, while the real inputs are as they came."""
        info = info_of(op)
        for tensor in info.written_in(args, kwargs) if self.before_write else ():
            self.before_write(tensor)  # type: ignore[misc]
        given = tensors_of(args, kwargs)
        tensors = list(filter(is_dense, given))
        inputs = [known for tensor in tensors if (known := self._known.get(tensor.untyped_storage())) is not None]
        feeder = next((known.result.feeder for known in inputs if known.result), None)
        scaled = any(known.scaled for known in inputs)
        site = self._locator.locate(sys._getframe(3), info.name, lambda: feeder, scaled=scaled)
        if scaled and info.bends and torch._C._current_autograd_node() is not None:
            self.bends_gradients |= any(users_frames(sys._getframe(3)))
        if info.moves_no_values:
            self._forget(info, args, kwargs)
            return None
        held = [known for known in inputs if known.shadow is not None]
        depth = max((known.depth for known in held), default=0) + info.matmul
        # What has been through no matmul, such as the cast of a weight, is a start already.
        taken = (held, depth) if depth <= _REACH else ([known for known in held if not known.depth], 1)
        call = _Call(info, site, tensors, inputs, scaled, *taken)
        involved = held or kwargs.get("dtype") in HALF or any(tensor.dtype in HALF for tensor in tensors)
        if involved and len(tensors) == len(given) and _can_shadow(info, args, kwargs, tensors):
            self._run_shadow(op, args, kwargs, call)
        self._forget(info, args, kwargs)
        return call

    def _run_shadow(self, op: Any, args: Any, kwargs: Any, call: _Call) -> None:
        info = call.info
        named = zip(info.arguments, args, strict=False)
        positional = [self._widen(value, call, name in info.written) for name, value in named]
        wide = {name: self._widen(value, call, name in info.written) for name, value in kwargs.items()}
        if info.name == "_to_copy" and positional[0].dtype == wide.get("dtype") == torch.float32:
            call.wanted = positional[0]  # So that no weight is copied.
            return
        try:
            call.wanted = op(*positional, **wide)
        except (RuntimeError, IndexError) as error:  # A kernel may refuse fp32, or the real op may be about to raise.
            if is_out_of_memory(error):
                self._held.clear()
        if info.chooses:
            call.scores, call.dim = positional[0], info.named(args, kwargs).get("dim", _default_dim(op))

    def _widen(self, value: Any, call: _Call, copy: bool = False) -> Any:
        if isinstance(value, (list, tuple)):
            return value if value and type(value[0]) is int else [self._widen(item, call) for item in value]
        if not isinstance(value, Tensor):
            return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value
        known = self._known.get(value.untyped_storage()) if call.shadowed and value.dtype in _COMPARED else None
        value = known.shadow_of(value) if known is not None and known in call.shadowed else value
        return value.float() if value.dtype in HALF else value.clone() if copy else value

    def _forget(self, info: OpInfo, args: Any, kwargs: Any) -> None:
        """Drop the shadows that an op is about to make stale."""
        for tensor in info.written_in(args, kwargs):
            storage = tensor.untyped_storage()
            self._held.forget(storage, self._known.get(storage))

    def _after(self, call: _Call, output: Any) -> None:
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
                known.unchecked = got.dtype == torch.float16 or any(source.unchecked for source in call.inputs)
            if known.result is not None or known.scaled or info.written:
                self._known[got.untyped_storage()] = known
        for source in call.inputs:
            if source.result is not None:
                source.result.escapes |= not compared or all(source is not other for other in call.shadowed)
                source.result.kept |= info.name in _EXITS
                source.result.feeds_matmul |= info.matmul
                source.result.feeds_backward |= call.scaled
        if info.touchy and torch.is_grad_enabled() and isinstance(output, Tensor):
            self._touchy = output

    def _compare(self, call: _Call, got: Tensor, want: Tensor, *, first: bool) -> Result | None:
        info, indexed = call.info, False
        if got.dtype in _INDICES and call.scores is not None and call.scores.ndim:
            kind = "order" if info.name == "sort" else "choice"
            index = self._samples.add_choice(call.scores, got, want, call.dim, ordered=kind == "order")
        elif got.dtype in (*_INDICES, torch.int16) and info.name in _MAKE_INTEGERS:
            kind, index = "integer", self._samples.add(got, want)
        elif got.dtype == torch.bool and info.name in _COMPARISONS and call.is_fair_test:
            kind, index = "test", self._samples.add_test(got, want)
        elif got.dtype in HALF or (got.dtype == torch.float32 and first):  # The rest are a kernel's own statistics.
            # An op that adds into chosen places can saturate in one of them, which a sample would miss.
            indexed = any(tensor.dtype in _INDICES for tensor in call.tensors)
            original = call.original_of(got)
            kind, index = "values", original.index if original else self._samples.add(got, want, with_peak=indexed)
        else:
            return None
        parents = [known.result for known in call.shadowed if known.result is not None]
        result = Result(
            call.site,
            order=len(self._results),
            kind=kind,  # type: ignore[arg-type]
            index=index,
            dtype=got.dtype,
            size=got.numel(),
            parents=parents,
            feeders=tuple(dict.fromkeys(known.result.feeder for known in call.inputs if known.result)),
            scaled=call.scaled,
            matmul=info.matmul,
            pointwise=info.pointwise,
            indexed=indexed,
            reduces=any(tensor.numel() > got.numel() for tensor in call.tensors),
            unary=len(call.tensors) == 1,
            after_unchecked=any(known.unchecked for known in call.inputs),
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
                known = [mode._known.get(g.untyped_storage()) for g in gradients if g is not None and is_dense(g)]
                for result in (result for result in results if result is not None and is_dense(result)):
                    mode._known[result.untyped_storage()] = Known(None, any(k and k.scaled for k in known), True)

        if node is not None:
            node.register_prehook(leave)
            node.register_hook(come_back)


@dataclass
class _Call:
    info: OpInfo
    site: Site
    tensors: list[Tensor]
    inputs: list[Known]
    scaled: bool
    shadowed: list[Known]
    """The inputs whose shadows it takes."""
    depth: int
    wanted: Any = None
    scores: Tensor | None = None
    dim: int | None = None

    @property
    def is_fair_test(self) -> bool:
        """Whether it is in the forward pass, and does not hold a shadow against a value that has lost its own."""
        lost = any(known.result and known not in self.shadowed for known in self.inputs)
        return self.site.phase == "forward" and not (lost and self.shadowed)

    def original_of(self, got: Tensor) -> Result | None:
        """The result of which `got` is a whole and exact copy, if any. Its comparison holds for both."""
        if self.info.name not in ("clone", "_to_copy") or not self.shadowed:
            return None
        source, result = self.tensors[0], self.shadowed[0].result
        whole = (
            result is not None
            and result.size == got.numel()
            and got.numel() * source.itemsize == source.untyped_storage().nbytes()
        )
        return result if whole and got.dtype in (source.dtype, torch.float32) else None


def _can_shadow(info: OpInfo, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
    if not info.repeatable or 4 * sum(map(Tensor.numel, tensors)) > BUDGET:
        return False
    if "dropout_p" in info.arguments and info.named(args, kwargs).get("dropout_p"):
        return False
    if tensors and kwargs.get("device") not in (None, tensors[0].device):
        return False
    # Bytes are a kernel's workspace, whose layout may depend on the dtype.
    return not any(tensor.dtype == torch.uint8 or tensor.is_complex() for tensor in tensors) or info.name == "_to_copy"


def _default_dim(op: Any) -> int | None:
    return next((argument.default_value for argument in op._schema.arguments if argument.name == "dim"), None)
