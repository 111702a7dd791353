"""Detecting updates of 16-bit state that round away, by repeating them in fp32 on a small corner of each tensor.

A corner is the first thousand or so elements. Each op is also run on a corner of state that is nudged up a little: how
much of the nudge survives gives the rate at which an average forgets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._ops.mode import Observer
from lightning_amp_guard._ops.op import Op, tensors_of
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import ByStorage, is_dense, read
from lightning_amp_guard._utils.torch_private import no_dispatch

_CORNER = 1024
_NUDGE = 1 / 16
_DEAD_ZONE = 0.04
"""An average that follows at the rate r stops `rounding / r` short of its target. Less than this does no harm."""
_FP32_NOISE = 1e-6
_MOST_PARTS = 32
"""So many slices of one state, or writes to chosen places in it, are measured."""
_GATHERS = ("index", "index_select", "gather", "embedding", "masked_select", "take")
_SCATTERS: dict[str, Callable[..., Tensor]] = {
    "index_put": lambda state, indices, *_: torch.ops.aten.index(state, indices),
    "_index_put_impl": lambda state, indices, *_: torch.ops.aten.index(state, indices),
    "index_copy": lambda state, dim, index, *_: state.index_select(dim, index),
    "index_add": lambda state, dim, index, *_: state.index_select(dim, index),
    "scatter": lambda state, dim, index, *_: state.gather(dim, index),
    "scatter_add": lambda state, dim, index, *_: state.gather(dim, index),
}
"""For each op that writes to chosen places, how to read those places."""


class _Corner(NamedTuple):
    """The corner of a tensor in fp32."""

    exact: Tensor
    nudged: dict[str, Tensor]
    """For each state that it descends from, what it would be had that state been a little larger."""


class _Write(NamedTuple):
    """The corner of a write to a state, or to a part of it, in fp32."""

    old: Tensor
    exact: Tensor
    nudged: Tensor
    stored: Tensor

    def norms(self) -> list[Tensor]:
        """Return the sizes of the update, of what rounding missed, of the state, and of what the nudge passed on."""
        old = self.old.to(self.exact)
        terms = self.exact - old, self.stored.to(self.exact) - self.exact, old, self.nudged - self.exact
        return [torch.linalg.vector_norm(term) for term in terms]


_Expected = tuple[torch.Size | None, _Corner | str | None]
"""For one output of an op, the shape that it must have, if any, and its corner. None if it cannot be followed."""


class StallObserver(Observer):
    """Follows `state`, its slices and what is gathered from it through elementwise ops, and back into the state.

    Show it the ops of one call, and then `read` it.
    """

    takes_subclasses = False
    needs_decomposition = True
    optional = True

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._corners = ByStorage[dict[Any, _Corner | str]]()
        """For each view of a storage, its corner, or the name of the state whose values it has and no op has read."""
        self._names = ByStorage[dict[Any, str]]()
        self._views = {name: _view(tensor) for name, tensor in state.items()}
        self._start: dict[str, dict[Any, Tensor]] = {}
        """For each state, the corners of its views as they were first read."""
        self._parts: dict[str, dict[Any, _Write]] = {}
        self.has_followed = False
        for name, tensor in state.items():
            self._names.setdefault(tensor, {})[_view(tensor)] = name

    def before(self, op: Op) -> list[_Expected] | None:
        info = op.info
        if info.moves_no_values or all(self._get(tensor) is None for tensor in op.tensors):
            return None
        if info.name in _GATHERS and (name := self._name_of(op.args[0])):
            return [(None, name)]
        with torch.no_grad():
            if op.written and info.name.rstrip("_") in _SCATTERS:
                self._note_scatter(op)
                return [(None, None)]
            elementwise = info.pointwise or info.foreach or info.name in ("_to_copy", "copy_", "clone")
            if not (elementwise and op.can_run_twice):
                for tensor in op.written:  # What is written afresh, as a workspace is, keeps no average.
                    self._names.pop(tensor)
                return [(None, None) for _ in op.written]
            parts = [_one_of_foreach(op, index) for index in range(len(op.args[0]))] if info.foreach else [op]
            return list(map(self._run_on_corners, parts))

    def after(self, op: Op, output: Any, expected: list[_Expected]) -> None:
        for tensor, (shape, corner) in zip(op.written or tensors_of([output]), expected, strict=False):
            if not is_dense(tensor):
                continue
            self._set(tensor, corner if shape in (None, tensor.shape) and tensor.is_floating_point() else None)
            name, view = self._name_of(tensor), _view(tensor)
            if name and view != self._views[name]:
                self._note_part(name, view, self._write_to(tensor, name, view))
                self._set(tensor, None)  # The corners of its other views are stale.
                self._set(tensor, corner)

    def read(self, state: Mapping[str, Tensor], device: torch.device) -> dict[str, float]:
        """Return the share of the update that rounding has lost, for each tensor of `state` that moves slowly."""
        if self.error is not None:
            raise self.error
        rows = {}
        with no_dispatch(), torch.no_grad():
            for name, tensor in state.items():
                whole = self._write_to(tensor, name, self._views.get(name))
                writes = [whole] if whole else self._parts.get(name, {}).values()
                parts = [write.norms() for write in writes]
                if parts:
                    rows[name] = [functools.reduce(torch.hypot, norms) for norms in zip(*parts, strict=True)]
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

    def _write_to(self, tensor: Tensor, name: str, view: Any) -> _Write | None:
        """Return the update from that view of the state to `tensor`. None if it is unchanged, or not made from it."""
        corner, old = self._get(tensor), self._start.get(name, {}).get(view)
        if not isinstance(corner, _Corner) or name not in corner.nudged or old is None:
            return None
        if corner.exact is old or corner.exact.shape != old.shape:
            return None
        return _Write(old, corner.exact, corner.nudged[name], _cut_corner(tensor).float())

    def _note_part(self, name: str, key: Any, write: _Write | None) -> None:
        parts = self._parts.setdefault(name, {})
        if write is not None and len(parts) < _MOST_PARTS:
            parts[key] = write

    def _note_scatter(self, op: Op) -> None:
        """Measure a write to chosen places of a state, as if it had been made elementwise on what they hold."""
        state, source, named = op.args[0], op.tensors[-1], op.named
        name = self._name_of(state)
        if not (name and is_dense(source) and source.is_floating_point()):
            return
        try:
            held = _SCATTERS[op.info.name.rstrip("_")](*op.args)
            source = source if source.shape == held.shape else source.expand(held.shape)
        except (RuntimeError, IndexError) as error:  # The real op may be about to raise.
            raise_if_interrupt(error)
            return
        old, corner = _cut_corner(held).float(), self._corner_of(source)
        exact = (corner.exact if corner else _cut_corner(source)).to(old)
        nudged = corner.nudged.get(name, exact).to(old) if corner else exact
        if "add" in op.info.name or named.get("accumulate"):
            alpha = named.get("alpha", 1)
            exact, nudged = old + alpha * exact, old * (1 + _NUDGE) + alpha * nudged
        self.has_followed = True
        self._note_part(name, object(), _Write(old, exact, nudged, exact.to(state.dtype)))

    def _run_on_corners(self, op: Op) -> _Expected:
        """Run an elementwise op in fp32 on the corners of its inputs. Return the output's shape and corner."""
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
            name, start = corner, _cut_corner(tensor).float()
            self.has_followed = True
            if self._name_of(tensor):
                starts, view = self._start.setdefault(name, {}), _view(tensor)
                if len(starts) > _MOST_PARTS and view not in starts and view != self._views[name]:
                    return None
                starts[view] = start
            corner = _Corner(start, {name: start * (1 + _NUDGE)})
            self._set(tensor, corner)
        return corner

    def _name_of(self, tensor: Tensor) -> str | None:
        """Return the name of the state that `tensor` is, or is a view of."""
        names = self._names.get(tensor) if is_dense(tensor) and tensor.dtype in HALF else None
        return names.get(_view(tensor), next(iter(names.values()))) if names else None

    def _get(self, tensor: Tensor) -> _Corner | str | None:
        """Return the tensor's corner, or the name of its state if no corner has been cut yet, or None."""
        views = self._corners.get(tensor) if is_dense(tensor) else None
        return (views or {}).get(_view(tensor)) or self._name_of(tensor)

    def _set(self, tensor: Tensor, corner: _Corner | str | None) -> None:
        """Store the corner of this view. None drops those of all views of the storage."""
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
