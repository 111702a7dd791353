"""Recording the calls of one micro-batch, and making them again."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_amp_guard._frontends.scaler.entry import TO_PYTHON, Entry, GeneratorState, draws, name_of, users_line
from lightning_amp_guard._ops.info import works_in_place
from lightning_amp_guard._plan.calls import in_autocast
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._utils.errors import ignoring, raise_if_interrupt
from lightning_amp_guard._utils.tensors import is_dense, version
from lightning_amp_guard._utils.tree import INERT, map_tensors, tensors_in

OTHER_GRAPH = (
    "its loss depends on a graph that was not recorded: from outside its autocast block, from a compiled function, "
    "from torch.func, from an autograd.Function outside any module, or from a module's hook or attribute"
)
USED_NON_FINITE = "the loop has read a value that is not finite, and may have used it"
USE_AMP_GUARD = "AmpGuard, which is handed the function, can repair such a step"
Replace = Callable[[Tensor, Tensor], None]
_QUESTIONS = {"__bool__", "__len__", "numel", "size"}
"""The calls whose answers steer the loop, so that they must come out the same."""
_USUAL_INPUTS = 16
_MOST_EXTRA_BYTES = 2**27
"""What a tape keeps beyond its usual number of inputs. One block around a whole evaluation would keep all batches."""


class _Known(NamedTuple):
    """A tensor that is on a tape."""

    tensor: weakref.ref[Tensor]
    placeholder: Tensor
    has_graph: bool
    """Whether its graph, if it has one, is that of recorded calls."""
    is_result: bool
    """Whether a recorded call gave it. Otherwise it came from outside."""


class Tape:
    """The outermost module calls of a forward pass, and the torch calls between them.

    It keeps the tensors that came from outside, and none that it has seen made. `own` has the `id` of each weight and
    buffer of the model. With `edited`, calls are known to write to tensors from outside, so it keeps copies. If it
    `learns`, it keeps copies until that is known.
    """

    def __init__(self, own: Collection[int], device: str, *, edited: bool, learns: bool) -> None:
        self.entries: list[Entry] = []
        self.afterwards: list[Entry] = []
        """The calls after the backward pass that have made tensors of the tape's own, as `detach` does."""
        self.taken_at: tuple[str, int] | None = None
        """The first line after the backward pass that has put a result together with a tensor from elsewhere."""
        self.inputs: list[Tensor] = []
        """The tensors from outside."""
        self.aside: deque[Tensor] = deque(maxlen=_USUAL_INPUTS)
        """The latest tensors that have gone into calls which are not on it, such as those that load the next batch."""
        self.flaw: str | None = None
        """Why playing it would not do what the loop did, if that is known."""
        self.is_settled = False
        """Whether a read needs no check: it has failed with no repair to be had, or been checked after backward."""
        self.edited = edited
        self.writes = False
        """Whether playing it may write to its inputs."""
        self.discards = False
        """Whether the loop has set the gradients of all earlier micro-batches to None."""
        self.loss: Tensor | None = None
        """The placeholder of the latest single number that has a gradient."""
        self.peaks: list[Tensor] = []
        """The largest value of each output of the last module, if the loop may read what it makes of those."""
        self.own, self._device, self._learns = own, device, learns
        self._extra_bytes = 0
        self._meets_other_graph = False
        """Whether an argument of the call at hand has a graph that is not on the tape."""
        self._slots: list[Tensor] = []
        self._watched: list[tuple[Tensor, int | None]] = []
        """The tensors from outside that no call is expected to write to, with their versions."""
        self._known: dict[int, _Known] = {}
        """By `id`, which a tensor that has gone may have left to another."""
        self._numbers = itertools.count()

    def knows(self, tensors: Iterable[Tensor]) -> bool:
        """Return whether any of these is on the tape."""
        return any(map(self._find, tensors))

    def is_evaluation(self, *, in_eval_mode: bool) -> bool:
        """Return whether it has no graph, and either has many inputs or the model is `in_eval_mode`."""
        has_many = len(self._slots) > _USUAL_INPUTS
        return (in_eval_mode or has_many) and not any(known.has_graph for known in self._known.values())

    def has_given(self, tensors: Iterable[Tensor]) -> bool:
        """Return whether any of these is the result of a recorded call."""
        return any(known.is_result for known in map(self._find, tensors) if known)

    def _find(self, tensor: Tensor) -> _Known | None:
        known = self._known.get(id(tensor))
        return known if known is not None and known.tensor() is tensor else None

    def _held(self) -> list[tuple[Tensor, _Known]]:
        """Return the tensors on the tape that the loop still holds."""
        return [(tensor, known) for known in self._known.values() if (tensor := known.tensor()) is not None]

    def results(self) -> list[Tensor]:
        """Return what the loop still holds of the modules' outputs that have a gradient, and of its latest loss."""
        names = [name for entry in self.entries if isinstance(entry.function, nn.Module) for name in entry.outputs]
        return self._held_of([*names, self.loss])

    def nearest_to_output(self) -> list[Tensor]:
        """Return the first tensor that the loop still holds of the last module's outputs and of the results since."""
        last = max((i for i, entry in enumerate(self.entries) if isinstance(entry.function, nn.Module)), default=0)
        return self._held_of([name for entry in self.entries[last:] for name in entry.outputs])[:1]

    def _held_of(self, placeholders: Iterable[Tensor | None]) -> list[Tensor]:
        """Return in their order the tensors for these placeholders that have a gradient and are still held."""
        held = {id(known.placeholder): tensor for tensor, known in self._held() if known.has_graph}
        return [held.pop(key) for key in map(id, placeholders) if key in held]

    def begin(self, function: Any, args: Any, kwargs: Any) -> Entry:
        """Return the entry for a call that is about to be made."""
        device, self._meets_other_graph = self._device, False
        autocast = torch.get_autocast_dtype(device) if in_autocast(device) else None
        convert = functools.partial(self._with_placeholders, self.edited or works_in_place(name_of(function)))
        try:
            arguments = tuple(map(convert, args)), dict(zip(kwargs, map(convert, kwargs.values()), strict=True))
        except Exception as error:  # A container may check what is put into it, as a TensorDict does.
            raise_if_interrupt(error)
            arguments, self.flaw = ((), {}), "an argument of one of its calls cannot be recorded"
        if function is Tensor.register_hook:  # A check for clipping has its own for a while.
            function = _register_hook
        return Entry(function, arguments, users_line(), autocast, torch.is_grad_enabled(), len(self._slots), [])

    def _with_placeholders(self, copy: bool, value: Any) -> Any:
        """Return an argument with placeholders for its tensors. Those from outside are kept, or with `copy` copied."""
        if isinstance(value, Tensor):
            return self._placeholder(copy, value)
        if type(value) in INERT:
            return value
        if isinstance(value, torch.Generator):
            return GeneratorState(value)
        return map_tensors(functools.partial(self._placeholder, copy), value, objects=True)

    def _placeholder(self, copy: bool, tensor: Tensor) -> Tensor:
        """Return what stands for a tensor on the tape. A new one becomes an input, kept or with `copy` copied."""
        if id(tensor) in self.own:
            return tensor
        if (known := self._find(tensor)) is None:
            known = self._name(tensor, is_result=False)
            self._slots.append(known.placeholder)
            kept = tensor if tensor.grad_fn is None else tensor.detach()
            self.inputs.append(_copy(kept) if copy or self._learns else kept)
            self.writes |= copy
            if not copy:
                self._watched.append((kept, version(kept)))
            if len(self._slots) > _USUAL_INPUTS:
                self._extra_bytes += tensor.numel() * tensor.element_size()
            if self._extra_bytes > _MOST_EXTRA_BYTES:
                self.flaw = "its autocast block takes in too many tensors to keep"
                self.release()
        self._meets_other_graph |= not known.has_graph and tensor.grad_fn is not None
        return known.placeholder

    def _name(self, tensor: Tensor, *, is_result: bool) -> _Known:
        """Give a tensor a new placeholder, and return its record."""
        has_graph = is_result and tensor.grad_fn is not None
        known = _Known(weakref.ref(tensor), _placeholder(next(self._numbers)), has_graph, is_result)
        self._known[id(tensor)] = known
        return known

    def add(self, entry: Entry, args: Any, output: Any) -> None:
        """Append the call that was begun last, which has given `output`, unless it only asked for something."""
        outputs, name, in_place = list(tensors_in(output, objects=True)), entry.name, works_in_place(entry.name)
        if self._meets_other_graph and any(tensor.grad_fn is not None for tensor in outputs):
            self.flaw = OTHER_GRAPH
        elif in_place and not self._meets_other_graph:
            self._note_graphs(args[:1])
        if name in _QUESTIONS or isinstance(output, torch.Size):
            self.entries.append(dataclasses.replace(entry, function=_expecting(entry.function, output)))
        elif outputs or name in ("", *TO_PYTHON) or in_place or "register_" in name:
            self.entries.append(entry)
        for tensor in outputs:
            entry.outputs.append(self._name(tensor, is_result=True).placeholder)
            if tensor.requires_grad and tensor.numel() == 1:
                self.loss = entry.outputs[-1]

    def _note_graphs(self, written: Any) -> None:
        """A write gives its graph to the tensor that is written to, and to any of which that is a view."""
        for target in tensors_in(written):
            for tensor in (target, target._base):
                if tensor is not None and (known := self._find(tensor)) is not None:
                    self._known[id(tensor)] = known._replace(has_graph=tensor.grad_fn is not None)

    def can_follow(self, function: Any, given: Sequence[Tensor]) -> bool:
        """Return whether a call after the backward pass can be made again.

        It must take only the tape's tensors, write to no input, and draw no random numbers.
        """
        targets = given[:1] if works_in_place(name_of(function)) else given
        return all(map(self._find, given)) and self.has_given(targets) and not draws(name_of(function))

    def add_afterwards(self, function: Any, args: Any, kwargs: Any, output: Any, *, follows: bool) -> None:
        """Note a call that has taken a result after the backward pass, and that the tape `follows` or cannot."""
        outputs = list(tensors_in(output, objects=True))
        if not (outputs or works_in_place(name_of(function))):
            return
        if follows:
            self.afterwards.append(entry := self.begin(function, args, kwargs))
            entry.outputs += [self._name(tensor, is_result=True).placeholder for tensor in outputs]
        else:
            self.taken_at = self.taken_at or users_line()

    def end(self, backward: Callable[..., None], loss: Tensor, *, retain_graph: bool) -> None:
        """Append the backward pass."""
        self.entries.append(self.begin(backward, (loss, retain_graph), {}))
        if self._meets_other_graph:
            self.flaw = OTHER_GRAPH

    def finish(self) -> list[Tensor]:
        """Return the `inputs`, once it is checked that no call has written to one of which there is no copy."""
        if any(version(tensor) != before for tensor, before in self._watched):
            self.edited = self.writes = True
            if not self._learns:
                self.flaw = "a module has written to its input, for the first time"
        return list(self.inputs)

    def idle_among(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return those of its `inputs` that cannot affect the gradients, such as a running sum for a log."""
        taken = [dict.fromkeys(map(id, tensors_in(entry.arguments, objects=True))) for entry in self.entries]
        return [tensor for slot, tensor in zip(self._slots, inputs, strict=False) if not self._steers(slot, taken)]

    def _steers(self, slot: Tensor, taken: Sequence[dict[int, None]]) -> bool:
        """`taken` has the `id` of each tensor that each entry takes, in their order."""
        reached = {id(slot)}
        for entry, ids in zip(self.entries, taken, strict=True):
            if not ids.keys().isdisjoint(reached):
                # The backward pass and a read have no outputs. A write may reach a view that other calls take.
                if not (entry.name and entry.outputs) or (
                    works_in_place(entry.name) and next(iter(ids)) not in reached
                ):
                    return True
                reached.update(map(id, entry.outputs))
        return False

    def release(self) -> None:
        """Let go of the tensors from outside. The loop may keep its loss, and with that the tape."""
        self.inputs, self._watched = [], []

    def play(
        self, inputs: Sequence[Tensor], run: Callable[..., Any], *, afterwards: bool, replace: Replace | None
    ) -> tuple[Any, Tensor | None]:
        """Make the calls again through `run(entry, args, kwargs)`. Return the output of the last one, and the loss.

        Args:
            afterwards: Make those after the backward pass too.
            replace: In a redo, gets each tensor that the loop still holds, and its new one.
        """
        if self.flaw is not None:
            raise ReplayError(self.flaw)
        held = {id(known.placeholder): tensor for tensor, known in self._held()}
        values = {id(slot): _to_play(kept, held.get(id(slot))) for slot, kept in zip(self._slots, inputs, strict=True)}
        later = self.afterwards if afterwards else []
        last_use = {id(t): entry for entry in self.entries + later for t in tensors_in(entry.arguments, objects=True)}

        def play_entry(entry: Entry) -> Any:
            args, kwargs = map_tensors(lambda t: values.get(id(t), t), entry.arguments, objects=True)
            output = run(entry, args, kwargs)
            for placeholder, tensor in zip(entry.outputs, tensors_in(output, objects=True), strict=False):
                if replace is not None and id(placeholder) in held:
                    replace(held[id(placeholder)], tensor)
                if id(placeholder) in last_use or placeholder is self.loss:
                    values[id(placeholder)] = tensor
            for placeholder in tensors_in(entry.arguments, objects=True):
                if last_use[id(placeholder)] is entry and placeholder is not self.loss:
                    values.pop(id(placeholder), None)
            return output

        output = None
        for entry in self.entries:
            output = play_entry(entry)
        with ignoring(Exception):  # The gradients do not depend on these.
            for entry in later:
                play_entry(entry)
        return output, values.get(id(self.loss))


@functools.lru_cache(maxsize=1024)
def _placeholder(number: int) -> Tensor:
    """Return a tensor that only stands for another. Each tape counts from 0, so most need no new one."""
    return torch.empty(0, device="meta")


def _register_hook(tensor: Tensor, hook: Any) -> Any:
    return tensor.register_hook(hook)


def _expecting(question: Callable[..., Any], answer: Any) -> Callable[..., None]:
    """Return a function that raises `ReplayError` unless `question` gives `answer` again."""

    def check(*args: Any, **kwargs: Any) -> None:
        if question(*args, **kwargs) != answer:
            raise ReplayError(f"the loop has used a test or a size that comes out otherwise. {USE_AMP_GUARD}")

    return check


def _to_play(kept: Tensor, own: Tensor | None) -> Tensor:
    """Return the tensor for an input. A leaf that is still the loop's `own`, and unchanged, gets its gradient again."""
    if not kept.requires_grad:
        return kept
    if own is not None and is_dense(own) and own.is_leaf and own.requires_grad and torch.equal(own, kept):
        return own
    return _copy(kept)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
