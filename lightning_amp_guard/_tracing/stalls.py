"""Seeing whether an update of 16-bit state rounds away, by doing it once more in fp32 on a corner of each tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.modes import Mode, is_composite, unseen
from lightning_amp_guard._utils.ops import OpInfo, info_of, tensors_of
from lightning_amp_guard._utils.storages import ByStorage
from lightning_amp_guard._utils.tensors import is_dense, read

_CORNER = 1024
_NUDGE = 1 / 16
_DEAD_ZONE = 0.04
"""An average that follows at the rate r stops `rounding / r` short of its target. Less than this does no harm."""
_FP32_NOISE = 1e-6
_UNFOLLOWED = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}


class _Lanes(NamedTuple):
    """The corner of a tensor in fp32."""

    exact: Tensor
    nudged: dict[str, Tensor]
    """For each state that it descends from, what it would be had that state been a little larger."""


class Follower:
    """Follows the values of `state` through elementwise ops. Give it each op of one call, and then `read` it."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self.error: Exception | None = None
        """What went wrong in our own code. Nothing is followed after it."""
        self._known = ByStorage[dict[Any, _Lanes | str]]()
        self._start: dict[str, Tensor] = {}
        for name, tensor in state.items():
            self._set(tensor, name)

    @property
    def has_followed(self) -> bool:
        return bool(self._start)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        info, results = info_of(op), []
        if not (info.moves_no_values or self.error):
            try:
                with unseen(), torch.no_grad():
                    results = list(self._compute(op, info, args, kwargs))
            except Exception as error:
                raise_if_interrupt(error)
                self.error = error.with_traceback(None)
        output = op(*args, **kwargs)
        if results:
            outputs = info.written_in(args, kwargs) or tensors_of([output], {})
            for tensor, (shape, lanes) in zip(outputs, results, strict=False):
                if is_dense(tensor):
                    self._set(tensor, lanes if tensor.shape == shape and tensor.is_floating_point() else None)
        return output

    def read(self, state: Mapping[str, Tensor], device: torch.device) -> dict[str, float]:
        """For the tensors of `state`, as it is now, that move slowly: what share of the update rounding has lost."""
        if self.error is not None:
            raise self.error
        rows = {}
        with unseen(), torch.no_grad():
            for name, tensor in state.items():
                if isinstance(lanes := self._get(tensor), _Lanes) and name in lanes.nudged:
                    old, exact = self._start[name].to(lanes.exact), lanes.exact
                    if exact is not self._start[name]:
                        terms = exact - old, _corner(tensor).to(exact) - exact, old, lanes.nudged[name] - exact
                        rows[name] = [torch.linalg.vector_norm(term) for term in terms]
            values = iter(read([norm for row in rows.values() for norm in row], device))
        losses = {}
        for name, wanted, missed, size, passed_on in zip(rows, values, values, values, values, strict=True):
            rounding = torch.finfo(state[name].dtype).eps / 2
            rate = abs(1 - passed_on / (_NUDGE * size)) if size else 1.0
            if rate * _DEAD_ZONE < rounding:
                # State that is within a rounding step of its target has arrived.
                moves = wanted > max(2 * rounding * rate, _FP32_NOISE) * size
                losses[name] = missed / wanted if moves else 0.0
        return losses

    def _compute(self, op: Any, info: OpInfo, args: Any, kwargs: Any) -> Iterator[tuple[Any, _Lanes | None]]:
        """For each output, the shape that it must have and its lanes."""
        if not any(self._get(tensor) is not None for tensor in tensors_of(args, kwargs)):
            return
        foreach = info.name.startswith("_foreach")
        if not (info.pointwise or foreach or info.name in ("_to_copy", "copy_", "clone")) or not _UNFOLLOWED.isdisjoint(
            op.tags
        ):
            yield from ((None, None) for _ in info.written_in(args, kwargs))
            return
        named = info.named(args, kwargs)
        for index in range(len(args[0])) if foreach else [None]:
            one = {key: [v[index]] if foreach and type(v) in (list, tuple) else v for key, v in named.items()}
            yield self._compute_one(op, info, one, len(args))

    def _compute_one(self, op: Any, info: OpInfo, named: dict[str, Any], positional: int) -> tuple[Any, _Lanes | None]:
        tensors = tensors_of((), named)
        if not all(map(is_dense, tensors)):
            return None, None
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
        inputs = {id(t): lanes for t in tensors if t.shape == shape and (lanes := self._lanes(t)) is not None}
        if not inputs or info.name == "_to_copy":
            return shape, next(iter(inputs.values()), None)

        def compute(seed: str | None) -> Tensor:
            def convert(value: Any, written: bool) -> Any:
                if not isinstance(value, Tensor):
                    return [convert(item, written) for item in value] if type(value) is list else value
                if lanes := inputs.get(id(value)):
                    corner = lanes.nudged.get(seed or "", lanes.exact).to(value.device)
                else:
                    corner = _corner(value.expand(shape)) if value.ndim else value
                return corner.to(torch.float32 if corner.is_floating_point() else corner.dtype, copy=written)

            wide = {key: convert(value, key in info.written) for key, value in named.items()}
            written = [wide[key] for key in info.written]
            output = op(*[wide.pop(key) for key in info.arguments[:positional]], **wide)
            return tensors_of(written or [output], {})[0]

        seeds = {seed for lanes in inputs.values() for seed in lanes.nudged}
        return shape, _Lanes(compute(None), {seed: compute(seed) for seed in sorted(seeds)[:4]})

    def _lanes(self, tensor: Tensor) -> _Lanes | None:
        lanes = self._get(tensor)
        if isinstance(lanes, str):
            start = self._start[lanes] = _corner(tensor).float()
            self._set(tensor, lanes := _Lanes(start, {lanes: start * (1 + _NUDGE)}))
        return lanes

    def _get(self, tensor: Tensor) -> _Lanes | str | None:
        views = self._known.get(tensor) if is_dense(tensor) else None
        return views.get(_view(tensor)) if views else None

    def _set(self, tensor: Tensor, lanes: _Lanes | str | None) -> None:
        views = self._known.setdefault(tensor, {})
        if lanes is None:
            views.clear()
        else:
            views[_view(tensor)] = lanes


class Following(Mode):
    """Gives a follower the ops of code that has no shadows."""

    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        return self.decomposed(op, args, kwargs) if is_composite(op, args) else self._follower.run(op, args, kwargs)


def _view(tensor: Tensor) -> tuple[int, Sequence[int], Sequence[int]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def _corner(tensor: Tensor) -> Tensor:
    """The first few entries along each dimension."""
    room, index = _CORNER, []
    for size in reversed(tensor.shape):
        index.append(slice(room))
        room = max(room // max(min(size, room), 1), 1)
    return tensor[tuple(reversed(index))]
