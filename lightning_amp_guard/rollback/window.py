"""The batches behind one optimizer step, kept so that they can be run again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard.base.tensors import clone_all, is_measurable
from lightning_amp_guard.base.tree import copy_tree, tensors_in
from lightning_amp_guard.rollback.rng import RngState
from lightning_amp_guard.rollback.snapshot import BetweenCalls, Snapshot
from lightning_amp_guard.rollback.state import ModelState


class _Call(NamedTuple):
    arguments: tuple[Any, ...]
    rng: RngState | None
    gap: BetweenCalls | None


class Window:
    """A snapshot, and the arguments of every call to the user's step since.

    `moving` are the weights that an optimizer may update inside the window. Going back keeps their values, and
    restores only which of them are trainable, since such steps toggle that. With `one_stream`, nothing draws random
    numbers between the calls, so the generators are restored once.
    """

    def __init__(
        self,
        state: ModelState,
        device: torch.device,
        *,
        full: bool = False,
        moving: Sequence[Tensor] = (),
        one_stream: bool = False,
    ) -> None:
        self.state = state
        self.device = device
        self._one_stream = one_stream
        self.keep = set(map(id, moving))
        self._trainable = [(weight, weight.requires_grad) for weight in moving]
        try:
            self.start = Snapshot(state, device, full=full)
        except MemoryError:
            self.start = Snapshot(state, device)
        self._calls: list[_Call] = []
        self._gap: BetweenCalls | None = None

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, arguments: tuple[Any, ...]) -> None:
        """Record a call that is about to be made. Its arguments are copied, since steps edit batches in place."""
        if self._gap is not None:
            self._gap.end()
        # The data loader may have drawn random numbers since the last call.
        rng = RngState(self.device, others=self.state.uses_other_rngs) if self._calls and not self._one_stream else None
        self._calls.append(_Call(_copy(arguments), rng, self._gap))
        self._gap = None

    def pause(self) -> None:
        """Note that a call has ended and another will follow."""
        self._gap = BetweenCalls(self.state)

    def arguments(self, index: int) -> tuple[Any, ...]:
        return self._calls[index].arguments

    def bad_values(self) -> int:
        """How many values in the batches are not finite."""
        tensors = [tensor for call in self._calls for tensor in tensors_in(call.arguments, objects=True)]
        return sum(int((~tensor.isfinite()).sum()) for tensor in tensors if is_measurable(tensor))

    @contextlib.contextmanager
    def keeping_progress(self) -> Iterator[None]:
        """Keep the RNG and the counters as they are now, or a fault that depends on them would strike every batch."""
        rng, counters = RngState(self.device, others=True), self.state.counters()
        yield
        rng.restore()
        for holder, values in counters:
            holder.update({key: value for key, value in values.items() if key in holder})

    def rewind(self) -> Iterator[tuple[Any, ...]]:
        """Go back to the start, then yield fresh arguments for each call, with the state as that call found it."""
        self.start.restore(self.keep)
        for weight, trainable in self._trainable:
            weight.requires_grad = trainable
        return self._each_call()

    def _each_call(self) -> Iterator[tuple[Any, ...]]:
        gaps = [call.gap for call in self._calls[1:]]
        for call, gap in zip(self._calls, [*gaps, None], strict=True):
            if call.rng is not None:
                call.rng.restore()
            with gap.after() if gap else contextlib.nullcontext():
                yield _copy(call.arguments)


def _copy(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    tensors: list[Tensor] = list(tensors_in(arguments, objects=True))
    copies = clone_all(tensors)
    for tensor in tensors:
        if tensor.requires_grad:
            copies[id(tensor)].requires_grad_()
    return copy_tree(arguments, copies)
