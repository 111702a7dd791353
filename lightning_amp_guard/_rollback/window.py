"""The batches behind one optimizer step, kept so that they can be run again."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from lightning_amp_guard._rollback.batches import Batch
from lightning_amp_guard._rollback.changes import Change, assign_all, repeating
from lightning_amp_guard._rollback.classify import kind_of
from lightning_amp_guard._rollback.effects import only_counts, were_spoiled
from lightning_amp_guard._rollback.files import dropping_appends
from lightning_amp_guard._rollback.iterators import Recorded, Rewindable, is_plain_iterator
from lightning_amp_guard._rollback.kinds import GENERATOR, ITERATOR, POSITION, TENSOR, WRAPPER, WRITER
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._rollback.targets import Targets
from lightning_amp_guard._utils.formats import CERTAIN, is_mask
from lightning_amp_guard._utils.memory import bytes_of
from lightning_amp_guard._utils.tensors import as_real, bumped, is_measurable, non_finite, read, versions
from lightning_amp_guard._utils.torch_private import no_modes

_MOST_SPARE_BYTES = 1 << 24


class _Gap(NamedTuple):
    """What lies between two calls."""

    generators: Snapshot | None
    changes: Sequence[Change]
    """What other code has changed."""


class Window:
    """A snapshot, and the arguments of every call to the user's step since. Call `close` when it is over.

    Nearly all windows end without a replay, so what only a replay or an audit needs has its default on the class.

    Args:
        full: Take a deep snapshot, and not only one of what is known to change.
        one_stream: Nothing draws random numbers between the calls, so the generators are restored once.
    """

    keep: frozenset[int] = frozenset()
    """The `id` of each tensor that going back must leave, such as the weights of an optimizer that has stepped."""
    lost: Sequence[str] = ()
    """The names of what the step has been seen to change, and going back does not restore."""
    is_partial = False
    """Whether the calls repeat only a part of what the user's code did, as a recording of its torch calls does, or a
    step of which an update has gone through with its hooks. A redo keeps what the rest has changed."""
    replayed: frozenset[tuple[int, Any]] = frozenset()
    """For such calls, what replays have been seen to change, by the `id` of the holder and the key."""
    losses: Mapping[int, Tensor] = {}
    """For such calls, by position, the real losses that a replay has yet to reproduce."""
    retains_graph = False
    """Whether the loss depends on a graph from before the window, which backward must then not free."""
    also_tell: Callable[[Tensor], None] | None = None
    """Is told of each write too."""
    after_rewind: Callable[[], None] | None = None
    """Corrects the state that the window began with."""
    escaped: Sequence[Change] = ()
    """The `lost` changes, as a replay has made them again. Their `old` states are what the real run has left."""
    files: Sequence[IO[Any]] = ()
    """The open files that the step can reach."""
    appended: dict[str, float] | None = None
    """How many writes it has appended to each file, once a replay has shown that."""
    _gaps: Sequence[_Gap] = ()
    _paused: Snapshot | None = None
    _recorded: Recorded | None = None
    _drawn: Sequence[Batch] = ()
    """The items that the calls have drawn from iterators, which they may edit as they do a batch."""
    _spare: Sequence[Tensor] = ()
    """Large buffers that are copied in case the first call writes to them by a kernel, which no op announces."""
    _indexed = 0
    _versions: list[int | None] | None = None
    """From the second call on, those that the watched tensors had when the latest began."""

    def __init__(self, state: ModelState, device: torch.device, *, full: bool = False, one_stream: bool = False):
        self.state, self.device, self.full, self._one_stream = state, device, full, one_stream
        self.batches: list[Batch] = []
        """One for each call."""
        self.start = state.deep_snapshot(device) if full else state.snapshot(device)
        if full:
            buffers = [t for t in self.start.targets.summed if type(t) is Tensor and id(t) not in self.start.copies]
            self._spare = buffers if bytes_of(buffers) <= _MOST_SPARE_BYTES else ()
            for tensor in self._spare:
                self.start.copy_now(tensor)
        if state.iterator_holders:
            self._record_iterators(late=False)

    @property
    def recorded(self) -> Recorded:
        """The recorders of the iterators that the calls draw from."""
        if self._recorded is None:
            self._drawn = drawn = list[Batch]()
            self._recorded = Recorded(functools.partial(_keep_item, drawn, self.full or self.state.edits_batches))
        return self._recorded

    @functools.cached_property
    def _by_storage(self) -> dict[Any, list[Batch]]:
        """The first `_indexed` batches, by the storages for which no write has been announced yet."""
        return {}

    def __len__(self) -> int:
        return len(self.batches)

    def add(self, arguments: tuple[Any, ...]) -> None:
        """Record a call that is about to be made. Make it with `arguments(-1)`."""
        if self.batches:
            self.escaped, self.appended = (), None
            changes, self._paused = self._paused.diff() if self._paused else [], None
            changes = [c._replace(new=c.new.detach().clone()) if c.kind is TENSOR else c for c in changes]
            self._versions = versions(self.start.targets.watched)
            # The data loader may have drawn random numbers since the last call.
            self._gaps = [*self._gaps, _Gap(None if self._one_stream else self._global_generators(), changes)]
        if ITERATOR in map(kind_of, arguments):
            arguments = tuple(self.recorded.of(value) if is_plain_iterator(value) else value for value in arguments)
        self.batches.append(Batch(arguments, edited=self.state.edits_batches))

    def _global_generators(self) -> Snapshot:
        return Snapshot(Targets(opaque=self.state.ambient(self.device)))

    def keep_calls(self, count: int) -> None:
        """Forget all but the first `count` calls, which are at least one."""
        self.batches, self._gaps = self.batches[:count], self._gaps[: count - 1]

    def before_update(self, weights: Sequence[Tensor]) -> None:
        """Note that the step is about to update these weights, which neither going back nor a redo's end may undo."""
        ids = set(map(id, weights))
        self.keep |= ids
        self.is_partial = True
        for change in self.escaped:
            if id(change.holder) in ids:
                change.revert()
        self.escaped = [change for change in self.escaped if id(change.holder) not in ids]

    def pause(self) -> None:
        """Note that a call has ended and another will follow. What hooks change until then, `rewind` repeats."""
        if self.full and len(self) == 1:  # No hook has run yet, so all that has changed is the step's doing.
            self.state.learn(self.start, self.keep)
            for key in set(map(id, self._spare)).difference(self.state.written):
                self.start.copies.pop(key, None)
        elif not self.full:
            self.learn_from_call()
        self.batches[-1].offload()
        self._by_storage, self._indexed = {}, len(self.batches)
        known = self.state.targets()
        tensors = known.tensors | {id(tensor): tensor for group in known.groups for tensor in group}
        self._paused = Snapshot(Targets(known.containers, known.logs, known.objects, watched=list(tensors.values())))
        self.lost = sorted(self.state.written_by_hooks)

    def before_write(self, tensor: Tensor) -> None:
        """Save what is needed, as an op of the real step is about to write to `tensor`."""
        if self.full:
            self.start.before_write(tensor)
        if self.also_tell is not None:
            self.also_tell(tensor)
        for batch in self.batches[self._indexed :]:
            for storage in batch.snapshot.by_storage:
                self._by_storage.setdefault(storage, []).append(batch)
        self._indexed = len(self.batches)
        for batch in self._by_storage.pop(tensor.untyped_storage(), ()):
            self.state.edits_batches |= batch.snapshot.before_write(tensor)

    def learn(self) -> None:
        """Have later windows copy what these calls changed. Call it before updating weights that are not in `keep`."""
        for batch in self.batches:
            self.state.edits_batches |= batch.is_spoiled()
        for item in self._drawn:
            self.state.edits_batches |= bool(item.written())
        if self.full:
            self.state.learn(self.start, self.keep, with_hooks=len(self) > 1 and not self._one_stream)
        elif self.start.targets.watched:
            self.learn_from_call()
            self.state.learn_replacements(self.start)

    def learn_from_call(self) -> None:
        """Have later windows copy the frozen and large tensors that the latest call wrote to."""
        written = self.start.bumped() if self._versions is None else bumped(self.start.targets.watched, self._versions)
        if written:
            self.state.learn_writes(self.start, written)

    def close(self) -> None:
        """Put the user's own iterators back in their places."""
        if self._recorded is not None:
            self._recorded.swap_out()

    def record_all_iterators(self) -> None:
        """Record every iterator that cannot go back. Call it before replays, so that they use up no item of any."""
        self._record_iterators(late=True)
        for batch in self.batches:
            batch.arguments = tuple(
                self.recorded.of(value, "the batch") if kind_of(value) is ITERATOR else value
                for value in batch.arguments
            )

    def _record_iterators(self, *, late: bool) -> None:
        """Put recorders in the places of the plain iterators, or if it is `late`, of all that cannot go back."""
        for holder in self.state.holders_of_iterators():
            kind = kind_of(holder)
            if kind is None or kind in (WRAPPER, WRITER) or not (kind.keyed or type(holder) in (list, deque)):
                continue
            for key, value in list(kind.children(holder)):
                plain = self.state.holds_iterators and is_plain_iterator(value)
                if plain or type(value) is Rewindable or (late and kind_of(value) is ITERATOR):
                    name = key if isinstance(key, str) else type(value).__name__
                    self.recorded.swap_in(holder, kind, key, value, name if late else None)

    def arguments(self, index: int) -> tuple[Any, ...]:
        """Return the arguments of one of the calls."""
        return self.batches[index].arguments

    def bad_values(self) -> int:
        """Return how many values in the batches are not finite, with those of the items that the calls have drawn."""
        originals = (tensor for batch in (*self.batches, *self._drawn) for tensor in batch.originals())
        tensors = filter(is_measurable, map(as_real, originals))
        return int(sum(read([(~tensor.isfinite()).sum() for tensor in tensors], self.device)))

    def largest_value(self) -> float:
        """Return the largest finite magnitude in the batches, masks aside."""
        tensors = [t.nan_to_num(0.0, 0.0, 0.0) for batch in self.batches for t in batch.originals() if is_measurable(t)]
        peaks = [t.masked_fill(is_mask(t, CERTAIN), 0.0).abs().amax().float() for t in tensors]
        return max(read(peaks, self.device), default=0.0)

    def progress(self) -> Snapshot:
        """Return a snapshot of where all generators and the recorded iterators have got to."""
        held = {key: entry for key, entry in self.start.targets.objects.items() if entry[1] is GENERATOR}
        held |= {id(iterator): (iterator, POSITION) for iterator in self.recorded.iterators.values()}
        return Snapshot(Targets(objects=held, opaque=self.state.ambient(self.device)))

    @contextlib.contextmanager
    def keeping_progress(self, must_advance: Callable[[Sequence[Change]], bool]) -> Iterator[None]:
        """A context for undoing calls for good. Generators and iterators stay as far as they have got.

        So do counters, if they are all that has changed or if they `must_advance` for the fault to pass. Otherwise
        they are undone with the rest, so that a sum and its count do not part.
        """
        progress = self.progress()
        counters = [
            change
            for change in self.start.diff()
            if type(change.new) is int and change.is_assignment and id(change.holder) in self.state.inventory.holders
            if change.key != "_update_count"  # A metric's count of updates belongs to its states.
        ]
        if counters and not only_counts(self.start, self.keep, self.state.inventory.slots):
            counters = counters if not self.bad_values() and must_advance(counters) else []
        yield
        progress.restore()
        assign_all(counters)

    @contextlib.contextmanager
    def redoing(self, *, raised: bool) -> Iterator[None]:
        """A context for a redo. What the real run has done for good stays, and the redo does not do it again.

        Unless that run has `raised`, it has drawn all the random numbers that a partial redo does, and maybe more.
        """
        generators = self._global_generators() if self.is_partial and not raised else None
        first = self.start.diff(self.keep, by_value=True) if self.is_partial else []
        first = [change for change in first if (id(change.holder), change.key) not in self.replayed]
        first = [change._replace(new=change.new.clone()) if change.kind is TENSOR else change for change in first]
        try:
            with dropping_appends(self.files, self.appended) if self.appended else contextlib.nullcontext():
                yield
        finally:
            # The redo may have written over the NaN of the failed run.
            for change, is_spoiled in zip(self.escaped, were_spoiled(self.escaped), strict=True):
                if not is_spoiled or non_finite([change.current if change.is_assignment else change.holder])[0]:
                    change.revert()
        if generators is not None:
            generators.restore()
        if first:
            redone = {(id(change.holder), change.key) for change in self.start.diff(self.keep, by_value=True)}
            # What the redo has put under a number, such as a hook under its handle's, may have had another at first.
            numbered = {holder for holder, key in redone if type(key) is int}
            rest = [c for c in first if (id(c.holder), c.key) not in redone and id(c.holder) not in numbered]
            if not any(non_finite([change.new for change in rest], masks=[True] * len(rest))):
                with repeating(rest):
                    pass

    def rewind(self) -> Iterator[tuple[Any, ...]]:
        """Go back to the start, then yield the arguments of each call, with the state as that call found it."""
        for item in reversed(self._drawn):
            item.snapshot.restore(keep=self.keep)
        self.start.restore(keep=self.keep)
        self.recorded.rewind()
        if self.after_rewind is not None:
            self.after_rewind()
        return self._each_call()

    def _each_call(self) -> Iterator[tuple[Any, ...]]:
        """Yield the arguments of each call, and between two calls repeat what other code did there."""
        for batch, (generators, changes) in zip(self.batches, [*self._gaps, _Gap(None, ())], strict=True):
            with repeating(changes):
                yield batch.fresh()
            if generators is not None:
                generators.restore()


def _keep_item(drawn: list[Batch], edited: bool, item: Any) -> None:
    with no_modes():
        drawn.append(Batch((item,), edited=edited))
