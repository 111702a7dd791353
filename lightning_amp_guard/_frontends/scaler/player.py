"""Playing the tapes of a window, in replays and in the redo."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._diagnosis.finding import Fault, PrecisionFault, repair_of
from lightning_amp_guard._diagnosis.origin import cause_of, precision_origin
from lightning_amp_guard._frontends.loop.steps import as_root
from lightning_amp_guard._frontends.scaler.entry import Entry
from lightning_amp_guard._frontends.scaler.leaks import DOUBT, Leaks
from lightning_amp_guard._frontends.scaler.redone import Redone
from lightning_amp_guard._frontends.scaler.settings import SettingsWatch
from lightning_amp_guard._frontends.scaler.tape import Tape
from lightning_amp_guard._frontends.scaler.writes import WriteWatch
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.step import Call
from lightning_amp_guard._ops.sites import boundary, short_path
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._replay.replayer import Replayer
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tree import tensors_in

_ABOUT_THE_TENSOR = ("__get__", "__set__", "_register_hook", "retain_grad", "requires_grad_")
"""The calls that need the very tensor that they are given, and not a copy in fp32."""
_UNFINISHED = "the loop had not come to its backward pass, so the figures below are for its calls so far"


class Player:
    """Holds the window's tapes. Its `play` is the step that the guard replays and redoes."""

    def __init__(self, guard: Guard, models: Sequence[nn.Module]) -> None:
        self.tapes: list[Tape] = []
        """Those that have had their backward pass."""
        self.settings, self.writes, self.redone = SettingsWatch(), WriteWatch(), Redone()
        self.output: Any = None
        """That of the last call of a redo."""
        self._guard, self._run, self._device = guard, guard.run, guard.run.device.type
        self._models = models
        self._leaks: Leaks | None = None

    def clear(self) -> None:
        """Forget the window."""
        for tape in self.tapes:
            tape.aside.clear()
        self.tapes.clear()
        self.settings.clear()
        self.writes.clear()
        self.redone.after_window()
        self.output = None

    def play(self, call: Call) -> None:
        """Make one micro-batch's recorded calls again. A redo keeps the last call's result in `output`."""
        replay = self._guard.training.replay
        tape = self.tapes[position := call.position if replay is None else replay.position]
        if tape.discards:
            self._run.model.zero_grad()
        with contextlib.ExitStack() as undo:
            self.settings.apply_earlier(position, undo)
            play, replace = functools.partial(self._play_entry, position, undo), None if replay else self._replace
            output, loss = tape.play(call.arguments[0], play, afterwards=bool(replace or self._leaks), replace=replace)
        if replay is None:
            self.output = output
        elif (last := tape.entries[-1]).function != self.backward:
            # The real run stopped before its backward pass, so make one to get gradients to compare. If its last call
            # raised, that call's output stands in for a loss.
            results = [] if last.outputs else [t for t in tensors_in(output, objects=True) if t.requires_grad]
            loss = stand_in_for_loss(min(results, key=Tensor.numel)) if results else loss
            if loss is not None:
                self.backward(loss)

    def _replace(self, old: Tensor, new: Tensor) -> None:
        if old not in self.writes:  # The loop has made something else of it, such as a running sum.
            self.redone.replace(old, new)

    @boundary
    def _play_entry(self, position: int, undo: contextlib.ExitStack, entry: Entry, args: Any, kwargs: Any) -> Any:
        """Make one recorded call, with the grad mode, autocast and module attributes that it had."""
        if (settings := self.settings.found[position].get(entry)) is not None:
            settings.apply(undo)
        dtype, casts = entry.autocast or self._run.options.dtype, entry.autocast in HALF
        with torch.set_grad_enabled(entry.grad_enabled), torch.autocast(self._device, dtype, casts):
            if entry.function == self.backward:
                return entry(*args, **kwargs)
            call = functools.partial(self.under_plan(entry.function, entry), *args, **kwargs)
            return self._leaks.run(position, entry, call) if self._leaks else call()

    def review(self, replayer: Replayer, fault: Fault) -> Fault:
        """Return the fault, unverified if its repair or else fp32 changes a value that the tapes take for constant."""
        batches = enumerate(replayer.window.batches)
        inputs = [[*batch.arguments[0], *self.settings.earlier_tensors(position)] for position, batch in batches]
        before, after, repair = Leaks(self.tapes, inputs), Leaks(self.tapes, inputs), repair_of(fault)
        if repair and (line := next((tape.taken_at for tape in self.tapes if tape.taken_at), None)):
            note = f"what the loop had made of the failed results at {short_path(line[0])}:{line[1]} was not redone"
            fault = dataclasses.replace(fault, notes=(*fault.notes, note))
        called = [entry.function for entry in self.tapes[-1].entries]
        if repair and self.backward not in called and not any(model in called for model in self._models):
            fault = dataclasses.replace(fault, notes=(*fault.notes, _UNFINISHED))
        with patched(self, _leaks=before):
            failing = replayer.run(self._guard.training.diagnoser.plan, 1.0, compare=False, trace=not repair)
        own = (*self._run.model.parameters(), *self._run.model.buffers())
        if any(id(tensor) in before.taken and tensor in self.writes for tensor in own):
            self._guard.training.stale |= {0}
        if replayer.on_all_ranks(not before.found):
            return fault
        with patched(self, _leaks=after):
            plan = repair.plan if repair else Plan({"": torch.float32})
            mended = replayer.run(plan, 1.0, compare=False, trace=not repair)
        reason = before.compare(after)
        if reason is None or reason is DOUBT:
            return dataclasses.replace(fault, notes=(*fault.notes, reason)) if reason and repair else fault
        origin = fault.origin if repair else precision_origin(failing.trace, mended.trace)
        if origin is None:
            raise ReplayError(reason)
        return PrecisionFault(cause=cause_of(origin), origin=origin, unverified=reason)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Make the backward pass with which a tape ends."""
        with torch.autocast(self._device, enabled=False):
            self._guard.backward(loss, functools.partial(Tensor.backward, retain_graph=retain_graph))

    def under_plan(self, function: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        """Return what makes a `call` of `function`. The loop's own code follows the plan's entry for the root."""
        if torch.is_autocast_enabled(self._device) and getattr(function, "__name__", "") not in _ABOUT_THE_TENSOR:
            return as_root(self._guard.plan, call)
        return call


def stand_in_for_loss(output: Tensor) -> Tensor:
    """Return a number by whose gradients a repair can be verified. Under a norm, those of a plain mean would be 0."""
    values = output.float().flatten()
    return (values.masked_fill(values.isneginf(), 0.0) * torch.arange(len(values), device=values.device).cos()).mean()
