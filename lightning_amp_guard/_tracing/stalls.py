"""Seeing whether an update of 16-bit state rounds away, by doing it once more in fp32 on a corner of each tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._ops.mode import Observer
from lightning_amp_guard._ops.op import Op, tensors_of
from lightning_amp_guard._utils.tensors import ByStorage, is_dense, read
from lightning_amp_guard._utils.torch_private import no_dispatch

_CORNER = 1024
_NUDGE = 1 / 16
_DEAD_ZONE = 0.04
"""An average that follows at the rate r stops `rounding / r` short of its target. Less than this does no harm."""
_FP32_NOISE = 1e-6


class _Corner(NamedTuple):
    """The corner of a tensor in fp32."""

    exact: Tensor
    nudged: dict[str, Tensor]
    """For each state that it descends from, what it would be had that state been a little larger."""


_Expected = tuple[torch.Size | None, _Corner | None]
"""For one output of an op, the shape that it must have and its corner. None if it cannot be followed."""


class StallObserver(Observer):
    """Follows the values of `state` through elementwise ops. Show it the ops of one call, and then `read` it."""

    takes_subclasses = False
    needs_decomposition = True
    optional = True

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._corners = ByStorage[dict[Any, _Corner | str]]()
        """For each view of a storage, its corner, or the name of a state that no op has read yet."""
        self._start: dict[str, Tensor] = {}
        for name, tensor in state.items():
            self._set(tensor, name)

    @property
    def has_followed(self) -> bool:
        return bool(self._start)

    def before(self, op: Op) -> list[_Expected] | None:
        info = op.info
        if info.moves_no_values or all(self._get(tensor) is None for tensor in op.tensors):
            return None
        elementwise = info.pointwise or info.foreach or info.name in ("_to_copy", "copy_", "clone")
        if not (elementwise and op.can_run_twice):
            return [(None, None) for _ in op.written]
        parts = [_one_of_foreach(op, index) for index in range(len(op.args[0]))] if info.foreach else [op]
        with torch.no_grad():
            return list(map(self._run_on_corners, parts))

    def after(self, op: Op, output: Any, expected: list[_Expected]) -> None:
        for tensor, (shape, corner) in zip(op.written or tensors_of([output]), expected, strict=False):
            if is_dense(tensor):
                self._set(tensor, corner if tensor.shape == shape and tensor.is_floating_point() else None)

    def read(self, state: Mapping[str, Tensor], device: torch.device) -> dict[str, float]:
        """Return the share of the update that rounding has lost, for each tensor of `state` that moves slowly."""
        if self.error is not None:
            raise self.error
        rows = {}
        with no_dispatch(), torch.no_grad():
            for name, tensor in state.items():
                if isinstance(corner := self._get(tensor), _Corner) and name in corner.nudged:
                    old, exact = self._start[name].to(corner.exact), corner.exact
                    if exact is not self._start[name]:
                        terms = exact - old, _cut_corner(tensor).to(exact) - exact, old, corner.nudged[name] - exact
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

    def _run_on_corners(self, op: Op) -> _Expected:
        tensors = op.tensors
        if not all(map(is_dense, tensors)):
            return None, None
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
        inputs = {id(t): corner for t in tensors if t.shape == shape and (corner := self._corner_of(t))}
        if not inputs or op.info.name == "_to_copy":
            return shape, next(iter(inputs.values()), None)

        def compute(seed: str | None) -> Tensor:
            def read_corner(tensor: Tensor) -> Tensor:
                if corner := inputs.get(id(tensor)):
                    return corner.nudged.get(seed or "", corner.exact).to(tensor.device)
                values = _cut_corner(tensor.expand(shape)) if tensor.ndim else tensor
                return values.float() if values.dtype == torch.float64 else values

            on_corners = op.in_fp32(on_copies=True, read=read_corner)
            output = on_corners.run()
            return (on_corners.written or tensors_of([output]))[0]

        seeds = {seed for corner in inputs.values() for seed in corner.nudged}
        return shape, _Corner(compute(None), {seed: compute(seed) for seed in sorted(seeds)[:4]})

    def _corner_of(self, tensor: Tensor) -> _Corner | None:
        """Return the corner of a tensor that descends from the state. That of a state is cut on its first use."""
        corner = self._get(tensor)
        if isinstance(corner, str):
            start = self._start[corner] = _cut_corner(tensor).float()
            self._set(tensor, corner := _Corner(start, {corner: start * (1 + _NUDGE)}))
        return corner

    def _get(self, tensor: Tensor) -> _Corner | str | None:
        views = self._corners.get(tensor) if is_dense(tensor) else None
        return views.get(_view(tensor)) if views else None

    def _set(self, tensor: Tensor, corner: _Corner | str | None) -> None:
        views = self._corners.setdefault(tensor, {})
        if corner is None:
            views.clear()
        else:
            views[_view(tensor)] = corner


def _one_of_foreach(op: Op, index: int) -> Op:
    """Return a foreach op with each of its lists cut to the entry at `index`."""
    return op.map_arguments(lambda values: [values[index]], (list, tuple))


def _view(tensor: Tensor) -> tuple[int, Sequence[int], Sequence[int]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def _cut_corner(tensor: Tensor) -> Tensor:
    """Return the first few entries along each dimension."""
    left, index = _CORNER, []
    for size in reversed(tensor.shape):
        index.append(slice(left))
        left = max(left // max(min(size, left), 1), 1)
    return tensor[tuple(reversed(index))]
