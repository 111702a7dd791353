"""The batches behind one optimizer step, kept so that they can be run again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._rollback.batches import Batch
from lightning_amp_guard._rollback.census import Census
from lightning_amp_guard._rollback.gaps import Gap
from lightning_amp_guard._rollback.iterators import Recorded, is_iterator, is_plain_iterator
from lightning_amp_guard._rollback.kinds import kind_of
from lightning_amp_guard._rollback.rng import RngState
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.state import ModelState, version
from lightning_amp_guard._utils.masks import CERTAIN, is_mask
from lightning_amp_guard._utils.tensors import as_real, is_measurable, read


class _Call(NamedTuple):
    batch: Batch
    rng: RngState | None
    gap: Gap | None


class Window:
    """A snapshot, and the arguments of every call to the user's step since. Call `close` when it is over.

    Args:
        full: Take a census, and not only a snapshot of what is known to change.
        moving: The weights that an optimizer may update inside the window. Going back restores which of them are
            trainable, since such steps toggle that.
        one_stream: Nothing draws random numbers between the calls, so the generators are restored once.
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
        self.keep: set[int] = set()
        """The `id` of each tensor that going back must leave, such as the weights of an optimizer that has stepped."""
        self.lost: list[str] = []
        """The names of what the step has been seen to change, and going back does not restore."""
        self.retains_graph = False
        """Whether the loss depends on a graph from before the window, which backward must then not free."""
        self.also_tell: Callable[[Tensor], None] | None = None
        """Is told of each write too."""
        self.after_rewind: Callable[[], None] | None = None
        """Corrects the state that the window began with."""
        self._one_stream = one_stream
        self._trainable = [(weight, weight.requires_grad) for weight in moving]
        self._calls: list[_Call] = []
        self._gap: Gap | None = None
        self._uncopied = [] if full else [(tensor, version(tensor)) for tensor in state.uncopied()]
        self.start = (Census if full else Snapshot)(state, device)
        self.recorded = Recorded()
        state.record_iterators(self.recorded)

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, arguments: tuple[Any, ...]) -> None:
        """Record a call that is about to be made. Make it with `arguments(-1)`."""
        if self._gap is not None:
            self._gap.end()
        # The data loader may have drawn random numbers since the last call.
        fresh_stream = self._calls and not self._one_stream
        others = self.state.uses_other_rngs or self.is_full
        rng = RngState(self.device, *self.state.devices, others=others) if fresh_stream else None
        self._calls.append(
            _Call(
                Batch(
                    tuple(self.recorded.of(v) if is_plain_iterator(v) else v for v in arguments),
                    edited=self.state.edits_batches,
                ),
                rng,
                self._gap,
            )
        )
        self._gap = None

    @property
    def is_full(self) -> bool:
        return isinstance(self.start, Census)

    def pause(self) -> None:
        """Note that a call has ended and another will follow."""
        self._note_writes()  # Before any hook runs.
        self._calls[-1].batch.park()
        self._gap = Gap(self.start)
        self.lost = sorted(self.state.written_in_gaps)

    def before_write(self, tensor: Tensor) -> None:
        """An op of the real step is about to write to `tensor`."""
        self.start.before_write(tensor)
        if self.also_tell is not None:
            self.also_tell(tensor)
        for call in self._calls if self._one_stream else self._calls[-1:]:
            self.state.edits_batches |= call.batch.before_write(tensor)

    def learn(self) -> None:
        """Call once the calls have been made, and before the weights are updated unless they are in `keep`."""
        self.state.edits_batches |= any(call.batch.is_spoiled for call in self._calls)
        if isinstance(self.start, Census):
            self.start.learn(self.keep, with_gaps=len(self) > 1 and not self._one_stream)
        self._note_writes()

    def _note_writes(self) -> None:
        """From the next window on, copy the tensors that the calls so far were the first to write to."""
        for tensor, before in self._uncopied:
            if version(tensor) != before and not tensor.requires_grad:
                self.state.written[id(tensor)] = tensor
        self._uncopied = []

    def close(self) -> None:
        self.recorded.swap_out()

    def record_all_iterators(self) -> None:
        """Call before replays, so that they use up no item of any iterator."""
        self.state.record_iterators(self.recorded, late=True)
        for batch in self.batches:
            batch.arguments = tuple(
                self.recorded.of(value, "the batch") if is_iterator(value) and kind_of(value) is None else value
                for value in batch.arguments
            )

    def arguments(self, index: int) -> tuple[Any, ...]:
        return self._calls[index].batch.arguments

    @property
    def batches(self) -> list[Batch]:
        return [call.batch for call in self._calls]

    def bad_values(self) -> int:
        """How many values in the batches are not finite."""
        counts = [
            (~t.isfinite()).sum() for batch in self.batches for t in map(as_real, batch.originals()) if is_measurable(t)
        ]
        return int(sum(read(counts, self.device)))

    def largest_value(self) -> float:
        """The largest finite magnitude in the batches, masks aside."""
        tensors = [t.nan_to_num(0.0, 0.0, 0.0) for batch in self.batches for t in batch.originals() if is_measurable(t)]
        peaks = [t.masked_fill(is_mask(t, CERTAIN), 0.0).abs().amax().float() for t in tensors]
        return max(read(peaks, self.device), default=0.0)

    @contextlib.contextmanager
    def keeping_progress(self) -> Iterator[None]:
        """Keep generators, iterators and counters as they are now, or a fault that depends on them would recur."""
        rng, progress = (
            RngState(self.device, *self.state.devices, others=True),
            self.start.progress(self.recorded.iterators.values()),
        )
        counters = [
            (holder, {key: value for key, value in holder.items() if type(value) is int and key != "_update_count"})
            for holder in self.state.holders.values()
        ]
        yield
        rng.restore()
        progress.restore()
        for holder, values in counters:
            holder.update({key: value for key, value in values.items() if key in holder})

    def rewind(self) -> Iterator[tuple[Any, ...]]:
        """Go back to the start, then yield the arguments of each call, with the state as that call found it."""
        self.start.restore(self.keep)
        self.recorded.rewind()
        if self.after_rewind is not None:
            self.after_rewind()
        for weight, trainable in self._trainable:
            weight.requires_grad = trainable
        return self._each_call()

    def _each_call(self) -> Iterator[tuple[Any, ...]]:
        gaps = [call.gap for call in self._calls[1:]]
        for call, gap in zip(self._calls, [*gaps, None], strict=True):
            if call.rng is not None:
                call.rng.restore()
            with gap.after() if gap else contextlib.nullcontext():
                yield call.batch.fresh()
