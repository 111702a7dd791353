"""An optimizer's writes to bf16 weights: measuring what they round away, and making them so that nothing is lost."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor

from lightning_amp_guard._ops.mode import Observer, Proceed, Rewrite
from lightning_amp_guard._ops.op import Op
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import ByStorage, is_dense, read_all, sample
from lightning_amp_guard._utils.torch_private import no_dispatch

_SAMPLE = 1024
_PIECE = 1 << 20
"""The most values that are upcast at a time."""
_ALIGNED = 0.999
"""The cosine from which a change counts as a multiple of the weight, and so as weight decay."""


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


def _run_in_fp32(op: Op, part: Callable[[Tensor], Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Run an op with one target on upcast copies of a `part` of its tensors.

    Returns that part of each tensor that it writes to, with the result for it. The target comes first.
    """
    shape, written, results = _targets(op)[0].shape, set(map(id, op.written)), []

    def upcast(tensor: Tensor) -> Tensor:
        if shape and not tensor.ndim:  # Such as the count of steps.
            return tensor
        values = part(tensor.expand(shape))
        dtype = torch.float32 if values.dtype in HALF else values.dtype
        copy = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if id(tensor) in written:
            results.append((values, copy))
        return copy

    op.map_arguments(upcast).run()
    return results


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
        self._draws = False

    def before(self, op: Op) -> None:
        if op.info.aliases or op.has_subclass:
            return
        self._draws |= Tag.nondeterministic_seeded in op.func.tags
        for index, target in enumerate(_targets(op)):
            if (name := self._names.get(_address(target))) is not None:
                self._note_write(name, _for_targets(op, [index]))
        if "sub" in op.info.name or op.info.name in ("_to_copy", "neg") or op.kwargs.get("alpha") == -1:
            for tensor in filter(is_dense, op.tensors):
                self._read[tensor] = True
        for tensor in op.written:
            self._read.pop(tensor)

    def _note_write(self, name: str, op: Op) -> None:
        source = op.tensors[-1]
        if op.info.name.endswith("copy_"):
            self._sources[name] = weakref.ref(source.untyped_storage())
            if self._read.get(source):
                self._examined.add(name)
            if source.dtype in HALF:  # It was rounded earlier.
                return
        before, exact = _run_in_fp32(op, _sample)[0]
        self._writes[name].append((before.float(), exact))

    def _is_corrected(self, name: str) -> bool:
        """Return whether the optimizer keeps a copy of the weight, or looks at what it has rounded, as Kahan does."""
        has_master = name in self._sources and self._sources[name]() is not None
        return has_master or name in self._examined or bool(self._read.get(self._weights[name]))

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
        seed: For that rounding, which must be the same on all ranks and leave the user's generators alone.
    """

    def __init__(self, weights: Sequence[tuple[Tensor, Tensor | None]], seed: int) -> None:
        self._carries = {_address(weight): carry for weight, carry in weights}
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def handle(self, op: Op, proceed: Proceed) -> Any:
        targets = _targets(op)
        ours = [target.dtype == torch.bfloat16 and _address(target) in self._carries for target in targets]
        if not any(ours):
            return proceed(op)
        if others := [index for index, is_ours in enumerate(ours) if not is_ours]:
            proceed(_for_targets(op, others))
        with no_dispatch(), torch.no_grad():
            for index, target in enumerate(targets):
                if ours[index]:
                    self._write(_for_targets(op, [index]), target)
        return op.args[0] if isinstance(op.args[0], Tensor) else None

    def _write(self, op: Op, target: Tensor) -> None:
        carry = self._carries[_address(target)]
        for part in _pieces(target):
            (weight, exact), *state = _run_in_fp32(op, part)
            for tensor, values in state:
                tensor.copy_(values)
            if carry is None:
                weight.copy_(self._round_stochastically(exact))
            else:
                left_over = part(carry.view(target.shape))
                weight.copy_(exact.add_(left_over))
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


def _pieces(tensor: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield functions that each give some rows of a tensor of this shape."""
    if tensor.numel() <= _PIECE:
        yield lambda whole: whole
        return
    rows = max(_PIECE * len(tensor) // tensor.numel(), 1)
    for first in range(0, len(tensor), rows):
        yield lambda whole, first=first: whole[first : first + rows]  # type: ignore[misc]
