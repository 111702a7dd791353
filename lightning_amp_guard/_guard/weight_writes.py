"""An optimizer's writes to bf16 weights: measuring what they round away, and making them so that nothing is lost."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor

from lightning_amp_guard._ops.mode import Observer, Proceed, Rewrite
from lightning_amp_guard._ops.op import Op, tensors_of
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.patches import in_this_thread
from lightning_amp_guard._utils.tensors import ByStorage, is_dense, read_all, sample
from lightning_amp_guard._utils.torch_private import no_dispatch

_FINFO = torch.finfo
_SAMPLE = 1024
_PIECE = 1 << 20
"""The most values that are upcast at a time."""
_ALIGNED = 0.999
"""The cosine from which a change counts as a multiple of the weight, and so as weight decay."""
_GRADIENT = ""
"""Stands for any gradient, among the names of weights."""


class Rounding(NamedTuple):
    """What one update has lost of one weight."""

    lost: float
    """The share of the update, apart from weight decay. Values that were rounded up make up for others."""
    values: int
    """How many values that was measured on."""
    decay_lost: float
    """The share of the weight that decay should have taken, and did not."""
    reachable: bool
    """Whether `ExactWrites` would get the optimizer's arithmetic."""
    corrected: bool
    """Whether the optimizer makes up for its rounding by itself."""


def _address(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()


def _targets(op: Op) -> Sequence[Tensor]:
    """Return the tensors that an op updates value by value: one, or the first list of a foreach or fused op."""
    info = op.info
    elementwise = info.pointwise or info.foreach or info.name == "copy_" or info.name.startswith("_fused_")
    if not elementwise or op.has_subclass or info.arguments[0] not in info.written:
        return ()
    targets = op.args[0] if isinstance(op.args[0], (list, tuple)) else op.args[:1]
    return targets if all(map(is_dense, op.tensors)) else ()


def _for_targets(op: Op, indices: Sequence[int]) -> Op:
    """Return the op for only these of its `_targets`."""

    def chosen(name: str, value: Any) -> Any:
        has_one_each = (isinstance(value, (list, tuple)) and value) or name == "scalars"
        if not has_one_each:
            return value
        return value[list(indices)] if isinstance(value, Tensor) else [value[index] for index in indices]

    return op.with_arguments(list(map(chosen, op.info.arguments, op.args)), op.kwargs)


def _on_part(op: Op, part: Callable[[Tensor], Tensor]) -> Op:
    """Return an op with one target for a `part` of its tensors. Scalars, such as the count of steps, stay whole."""
    shape = _targets(op)[0].shape
    return op.map_arguments(lambda tensor: part(tensor.expand(shape)) if tensor.ndim or not shape else tensor)


def _sample(tensor: Tensor) -> Tensor:
    return sample(tensor.detach(), _SAMPLE)


class RoundingMeter(Observer):
    """Repeats in fp32, on samples, each write that one update makes to these weights."""

    optional = True

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._names = {_address(weight): name for name, weight in weights.items()}
        self._start = {name: _sample(weight).float() for name, weight in weights.items()}
        self._pushed = {name: _sample(one.grad) != 0 for name, one in weights.items() if one.grad is not None}
        self._writes: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        """The values before each write, and its result in fp32."""
        self._sources: dict[str, weakref.ref[Any]] = {}
        """The storage that each weight was copied from."""
        self._read: ByStorage[bool] = ByStorage()
        """What has gone into a difference or a cast since it was last written."""
        self._examined: set[str] = set()
        self._origins = {_address(one.grad): {_GRADIENT} for one in weights.values() if one.grad is not None}
        """What each tensor's values come from: gradients, and weights that have been written."""
        self._compared: set[str] = set()
        """The weights that have met their update again since they were last written."""
        self._draws = False

    def before(self, op: Op) -> bool | None:
        if op.info.aliases or op.has_subclass:
            return None
        self._draws |= Tag.nondeterministic_seeded in op.func.tags
        for index, target in enumerate(_targets(op)):
            if (name := self._names.get(_address(target))) is not None:
                self._note_write(name, _for_targets(op, [index]))
        if "sub" in op.info.name or op.info.name in ("_to_copy", "neg") or op.kwargs.get("alpha") == -1:
            for tensor in filter(is_dense, op.tensors):
                self._read[tensor] = True
        for tensor in op.written:
            self._read.pop(tensor)
        return True

    def after(self, op: Op, output: Any, note: Any) -> None:
        results = tensors_of([output])
        if not op.info.foreach:
            self._follow(op, results)
            return
        for index in range(len(op.args[0])):
            self._follow(_for_targets(op, [index]), results[index : index + 1])

    def _follow(self, op: Op, results: Sequence[Tensor]) -> None:
        """Note from which weights, and whether from a gradient, the results of one of the optimizer's ops descend."""
        inputs = [tensor for tensor in op.tensors if is_dense(tensor)]
        for result in filter(is_dense, (*results, *op.written)):
            alike = (_address(tensor) for tensor in inputs if tensor.numel() == result.numel())
            origins = {origin for address in alike for origin in self._origins.get(address, ())}
            if (name := self._names.get(_address(result))) is not None:
                origins = {name}
                self._compared.discard(name)
            elif _GRADIENT in origins:
                self._compared |= origins
            self._origins[_address(result)] = origins

    def _note_write(self, name: str, op: Op) -> None:
        """Keep a sample of a weight from before an op writes to it, and what the op gives there in fp32."""
        source = op.tensors[-1]
        if op.info.name.endswith("copy_"):
            if self._read.get(source):
                self._examined.add(name)
            if source.dtype in HALF:  # It was rounded earlier.
                return
            self._sources[name] = weakref.ref(source.untyped_storage())
        sampled = _on_part(op, _sample)
        exact = sampled.in_fp32(on_copies=True, read=Tensor.contiguous)
        exact.run()
        self._writes[name].append((sampled.written[0].float(), exact.written[0]))

    def _is_corrected(self, name: str) -> bool:
        """Return whether the optimizer keeps an fp32 copy of the weight, or works out what it has rounded away.

        That takes both the new weight and its update, as in Kahan's method. An average of weights needs no update.
        """
        has_master = name in self._sources and self._sources[name]() is not None
        is_read = bool(self._read.get(self._weights[name]))
        return (
            has_master or name in self._examined or (is_read and (name in self._compared or name not in self._writes))
        )

    def read(self, factor: float = 1.0) -> dict[str, Rounding]:
        """Return what the update has lost, or would have had it been `factor` times as large."""
        corrected = {name: self._is_corrected(name) for name in self._weights}
        sums = read_all([self._sums(name, factor) for name in self._weights])
        readings = {}
        for name, (wanted, made, values, decay_lost) in zip(self._weights, sums, strict=True):
            reachable = name in self._writes
            is_known = wanted > 0 and not corrected[name] and (reachable or not (self._draws or factor > 1))
            lost = 1 - made / wanted if is_known else 0.0
            readings[name] = Rounding(lost, int(values) * is_known, decay_lost, reachable, corrected[name])
        return readings

    def _sums(self, name: str, factor: float) -> Tensor:
        """Return the size of the update, how much of it was made, how many values it had, and the decay lost."""
        weight, start = self._weights[name], self._start[name]
        total = start.new_zeros(4)
        if name not in self._writes and name in self._pushed:  # All that shows is which values have moved.
            pushed = self._pushed[name]
            total[:3] = torch.stack([pushed.sum(), (pushed & (_sample(weight) != start)).sum(), pushed.sum()])
        for before, exact in self._writes.get(name, ()):
            wanted = (exact - before) * factor
            made = (before + wanted).bfloat16().float() - before
            size, shrink = before.square().sum(), -(wanted * before).sum()
            # Gains that start equal and get equal updates are aligned too, and a single value always is.
            is_decay = (shrink > _ALIGNED * (size * wanted.square().sum()).sqrt()) & (before.amax() > before.amin())
            update = torch.stack([wanted.square().sum(), (made * wanted).sum(), (wanted != 0).sum()])
            total[:3] += torch.where(is_decay, 0.0, update)
            total[3] += torch.where(is_decay, ((made - wanted) * before).sum() / size, 0.0)
        return total


class ExactWrites(Rewrite):
    """Computes each write to these weights in fp32, and rounds the result so that small updates add up.

    Args:
        weights: Each with the fp32 tensor that carries what rounding has left over, or None to round stochastically.
        sources: The bf16 tensors that have been copied into weights, such as Lookahead's slow ones. It adds to them.
            Their updates are the weights' too, and are rounded stochastically.
        seed: For that rounding, which must be the same on all ranks and leave the user's generators alone.
    """

    def __init__(self, weights: Sequence[tuple[Tensor, Tensor | None]], sources: ByStorage[bool], seed: int) -> None:
        self._carries = {_address(weight): carry for weight, carry in weights}
        self._sources, self._seed = sources, seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def on_enter(self, stack: contextlib.ExitStack) -> None:
        """Have an optimizer that asks for bf16's epsilon get that of fp32. bf16's exceeds most gradients."""

        def finfo(dtype: torch.dtype = torch.float32) -> Any:
            return _FINFO(torch.float32 if dtype == torch.bfloat16 else dtype)

        stack.enter_context(in_this_thread(torch, "finfo", finfo))

    def handle(self, op: Op, proceed: Proceed) -> Any:
        targets = _targets(op)
        ours = [self._is_ours(target) for target in targets]
        if not any(ours):
            return proceed(op)
        if others := [index for index, is_ours in enumerate(ours) if not is_ours]:
            proceed(_for_targets(op, others))
        with no_dispatch(), torch.no_grad():
            for index, target in enumerate(targets):
                if ours[index]:
                    self._write(_for_targets(op, [index]), target)
        return op.args[0] if isinstance(op.args[0], Tensor) else None

    def _is_ours(self, target: Tensor) -> bool:
        return target.dtype == torch.bfloat16 and (_address(target) in self._carries or bool(self._sources.get(target)))

    def _write(self, op: Op, target: Tensor) -> None:
        """Do an op's write in fp32, a piece at a time, and round it with a carry or else stochastically."""
        carry, replaces = self._carries.get(_address(target)), op.info.name.endswith("copy_")
        if replaces and op.tensors[-1].dtype == torch.bfloat16 and _address(target) in self._carries:
            self._sources[op.tensors[-1]] = True
        for part in _pieces(target):
            piece = _on_part(op, part)
            wide = piece.in_fp32(on_copies=True, read=Tensor.contiguous)
            weight, exact = piece.written[0], wide.written[0]
            left_over = None if carry is None else part(carry.view(target.shape))
            if left_over is not None and not replaces:
                _add_left_over(exact, left_over)
            wide.run()
            if left_over is not None and replaces:
                _add_left_over(exact, left_over)
            for state, values in zip(piece.written[1:], wide.written[1:], strict=True):
                state.copy_(values)
            if left_over is None:
                weight.copy_(self._round_stochastically(exact))
            else:
                weight.copy_(exact)
                left_over.copy_(exact.sub_(weight).nan_to_num_(0.0, 0.0, 0.0))

    def _round_stochastically(self, exact: Tensor) -> Tensor:
        """Return `exact` with noise added to the 16 bits that bf16 lacks, and those bits then cleared."""
        device = exact.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        noise = torch.randint(
            1 << 16, exact.shape, generator=self._generators[device], dtype=torch.int32, device=device
        )
        rounded = noise.add_(exact.view(torch.int32)).bitwise_and_(-1 << 16).view(torch.float32)
        return torch.where(exact.isnan(), exact, rounded)


def new_carry(weight: Tensor, seed: int) -> Tensor:
    """Return a carry that puts each value at a random place among those that round to it.

    From zeros no value would move until its updates had added up to half a step, and then all would at once.
    """
    weight, generator = weight.detach(), torch.Generator(weight.device).manual_seed(seed)
    carry = torch.rand(weight.shape, generator=generator, dtype=torch.float32, device=weight.device).sub_(0.5)
    for part in _pieces(weight):
        values, shares = part(weight), part(carry)
        neighbours = values.nextafter(torch.full_like(values, math.inf).copysign_(shares))
        shares.mul_((neighbours - values).abs_()).nan_to_num_(0.0, 0.0, 0.0)
    return carry


def _add_left_over(values: Tensor, left_over: Tensor) -> None:
    """Add to fp32 `values` what rounding has left over, except where it cannot be theirs, as the user has set them."""
    rounded = values.bfloat16()
    values.add_(torch.where((rounded + left_over).bfloat16() == rounded, left_over, 0.0))


def _pieces(tensor: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield functions that each give some rows of a tensor of this shape."""
    if tensor.numel() <= _PIECE:
        yield lambda whole: whole
        return
    rows = max(_PIECE * len(tensor) // tensor.numel(), 1)
    for first in range(0, len(tensor), rows):
        yield lambda whole, first=first: whole[first : first + rows]  # type: ignore[misc]
