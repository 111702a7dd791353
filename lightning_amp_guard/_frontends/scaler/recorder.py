"""Deciding which of a loop's calls make up a micro-batch, and putting them on its tape.

A tape opens with the first call in an autocast block. It takes every call in that block, and later ones that need
gradients or take its tensors. The backward pass of its scaled loss closes it and adds it to the window. A tape whose
loss is never scaled is dropped.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from lightning_amp_guard._frontends.loop.parts import LoopParts
from lightning_amp_guard._frontends.scaler.entry import TO_PYTHON
from lightning_amp_guard._frontends.scaler.interception import Interception, paused
from lightning_amp_guard._frontends.scaler.steps import TapedSteps
from lightning_amp_guard._frontends.scaler.tape import OTHER_GRAPH, USED_NON_FINITE, Tape
from lightning_amp_guard._ops.info import BACKWARD
from lightning_amp_guard._plan.calls import in_autocast
from lightning_amp_guard._plan.paths import unwrapped
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.tensors import all_finite
from lightning_amp_guard._utils.tree import tensors_in

_READS = {*TO_PYTHON, "__bool__", "__format__", "isfinite", "isnan", "isinf"}
"""The calls with which a loop reads or tests a value, which waits for the device."""
_LINEAR: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(["div", "div_", "__truediv__", "__itruediv__"], Tensor.div),
    **dict.fromkeys(["mul", "mul_", "__mul__", "__imul__", "__rmul__"], Tensor.mul),
    "mean": Tensor.mean,
    "sum": Tensor.sum,
}
"""With no other tensor, these do to the scaled loss what they do to the loss."""
_USES_SCALED_LOSS = "the scaled loss is used for other things than one backward pass"
_SEVERAL_PASSES = "one forward pass has several backward passes"


class _Scaled(NamedTuple):
    """A scaled loss that awaits its backward pass."""

    tensor: weakref.ref[Tensor]
    loss: Tensor


class LoopRecorder:
    """The `Handler` of a loop's calls. `on_block` is told of each autocast block first."""

    def __init__(self, parts: LoopParts, on_block: Callable[[], Any]) -> None:
        self.steps = TapedSteps(parts)
        self.has_trained = False
        """Whether a call of the model has been put on a tape."""
        self._on_block, self._device, self._models = on_block, parts.run.device.type, parts.modules
        self._open: Callable[[], Tape | None] = lambda: None
        """Gives the tape that is being recorded, which lives only as long as its graph or its other outputs."""
        self._starting: Tape | None = None
        """Holds a tape until it has an output with a graph, or any output and a tensor from outside."""
        self._holders: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """Gives the open tape for each of its outputs that has no graph, such as a generator's detached samples."""
        self._new_block = False
        self._scaled: list[_Scaled] = []
        """Those of the open tape, the newest first."""
        self._interception = Interception(self, parts.stack)

    def takes(self, module: nn.Module) -> bool:
        known = self.steps.modules
        if id(module) in known:
            return True
        if id(unwrapped(module)) not in known:
            return False
        if any(isinstance(part, DistributedDataParallel) and id(part) not in known for part in module.modules()):
            raise MisuseError(
                "GuardedScaler was given the model without its DDP wrapper, so a repair would not reach the other "
                "ranks. Wrap the model first, and pass the wrapper."
            )
        return True

    def on_block(self) -> None:
        if torch.is_autocast_enabled(self._device):
            self._on_block()
            self._new_block, self._starting = True, None
            self._interception.listen(torch.is_grad_enabled() or self._open() is not None)

    def on_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        given = list(tensors_in((*args, *kwargs.values()), objects=True))
        if (tape := self._tape_for(given, is_module=True)) is not None:
            self.has_trained = True
            self._interception.listen()  # One block may be around several updates.
            return self._record(tape, module, args, kwargs, given)
        if torch.is_grad_enabled() or not torch.is_autocast_enabled(self._device):
            return module(*args, **kwargs)
        return self.steps.evaluate(module, args, kwargs, within_batch=self._open() is not None)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        given = list(tensors_in((*args, *kwargs.values()), objects=True))
        reads = getattr(function, "__name__", "") in _READS
        if (over := self._tape_behind(function, given)) is not None:
            if reads:
                self.steps.before_late_read(over)
            follows = over.can_follow(function, given)
            output = self.steps.writes.call(function, args, kwargs, () if follows else given)
            over.add_afterwards(function, args, kwargs, output, follows=follows)
            return output
        if (tape := self._tape_for(given)) is None:
            return self.steps.writes.call(function, args, kwargs, given if self.steps.tapes else ())
        scaled = next((one for one in self._scaled if id(one.tensor()) in map(id, given)), None)
        if function in BACKWARD and self._scaled:
            return self._backward(tape, scaled, function, args, kwargs, given)
        if scaled is not None:
            return self._on_scaled_loss(tape, scaled.loss, function, args, kwargs, given)
        if function in BACKWARD:
            tape.flaw = _SEVERAL_PASSES
        reads = reads and tape.knows(tensors_in(args[:1]))
        if reads:
            self._before_read(tape, args[0])
        output = self._record(tape, function, args, kwargs, given)
        if reads and args[0].numel() > 1 and not isinstance(output, Tensor) and not all_finite(args[0]):
            tape.flaw = USED_NON_FINITE
        return output

    def _before_read(self, tape: Tape, tensor: Tensor) -> None:
        """As `TapedSteps.before_read`. The losses that a repair replaces are scaled anew."""
        redone = self.steps.redone
        losses = [redone.current(scaled.loss) for scaled in self._scaled]
        self.steps.before_read(tape, tensor)
        for scaled, loss in zip(self._scaled, losses, strict=True):
            if redone.current(scaled.loss) is not loss and (old := scaled.tensor()) is not None:
                redone.replace(old, self.steps.scale(scaled.loss))

    def _on_scaled_loss(
        self, tape: Tape, loss: Tensor, function: Any, args: Any, kwargs: Any, given: list[Tensor]
    ) -> Any:
        """Make a call that takes the scaled `loss`, other than its backward pass."""
        name = getattr(function, "__name__", "")
        if name in _READS:
            self._before_read(tape, loss)
        if name in _READS or name == "detach":
            return function(*args, **kwargs)
        if name not in _LINEAR or len(given) > 1 or not args or args[0] is not given[0]:
            output = self._record(tape, function, args, kwargs, given)
            tape.flaw = _USES_SCALED_LOSS
            return output
        output = function(*self.steps.redone.current(args), **kwargs)
        loss = self._record(tape, _LINEAR[name], (loss, *args[1:]), kwargs, given)
        self._scaled.insert(0, _Scaled(weakref.ref(output), loss))
        return output

    def _backward(
        self, tape: Tape, scaled: _Scaled | None, function: Any, args: Any, kwargs: Any, given: list[Tensor]
    ) -> None:
        """Make the backward pass that ends a micro-batch."""
        if scaled is None or len(given) > 1 or kwargs.get("create_graph"):
            tape.flaw = tape.flaw or "its backward pass has several losses, or options"
        loss, self._scaled = (scaled or self._scaled[0]).loss, []
        self._end_tape()
        with paused():
            run = functools.partial(function, *self.steps.redone.current(args), **kwargs)
            self.steps.backward(tape, loss, run, retain_graph=bool(kwargs.get("retain_graph")))

    def scale(self, loss: Tensor) -> Tensor:
        """Return `loss` times the scale."""
        tape = self._open()
        if tape is None or not tape.knows([loss]):
            return self.steps.scale_unrecorded(
                loss, _SEVERAL_PASSES if tape is None and self.steps.tapes else OTHER_GRAPH
            )
        scaled = self.steps.scale(loss)
        self._scaled.insert(0, _Scaled(weakref.ref(scaled), loss))
        return scaled

    def stop(self) -> None:
        """Record nothing until the next autocast block or call of a module."""
        self._interception.listen(False)
        self._end_tape()
        self._new_block = False

    def _tape_behind(self, function: Any, given: list[Tensor]) -> Tape | None:
        """Return the tape that has had its backward pass, if a call takes a result of it and starts no other."""
        if not self.steps.tapes or self._open() is not None or not (tape := self.steps.tapes[-1]).has_given(given):
            return None
        in_block = in_autocast(self._device)
        return None if in_block and (self._new_block or not tape.can_follow(function, given)) else tape

    def _tape_for(self, given: list[Tensor], *, is_module: bool = False) -> Tape | None:
        """Return the tape for a call on these tensors. A block's first starts one, unless it goes on with the last."""
        tape, in_block = self._open(), in_autocast(self._device)
        # Entering `no_grad` inside a block opens a tape, on which a teacher belongs and a validation loop does not.
        if tape is not None and not torch.is_grad_enabled():
            in_eval_mode = is_module and not any(module.training for module in self._models)
            if tape.is_evaluation(in_eval_mode=in_eval_mode):
                self._end_tape()
                return None
        self._starting = self._starting if in_block else None
        if tape is None or ((self._new_block or not in_block) and not tape.knows(given)):
            if not torch.is_grad_enabled() or self.steps.why_unguarded():
                return None
            if in_block:
                self._end_tape()
                self._starting = tape = self.steps.begin(given)
                self._open = weakref.ref(tape)
            elif not (is_module or any(tensor.requires_grad for tensor in given)):
                if tape is not None:  # It may be loading the next batch, or taking what a module has handed out.
                    tape.aside.extend(given)
                return None
        if tape is not None:
            self._new_block = False
        return tape

    def _end_tape(self) -> None:
        """Let go of the open tape. If its scaled loss has had no backward pass, tell the steps so."""
        tape, scaled = self._open(), self._scaled
        self._open, self._starting, self._scaled = lambda: None, None, []
        self._holders.clear()
        if tape is not None and scaled:
            with paused():
                self.steps.without_backward(tape, scaled[0].loss, _USES_SCALED_LOSS)

    def _record(self, tape: Tape, function: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        """Make a call on the `given` tensors as a part of the tape, and have what it makes keep the tape alive."""
        output = self.steps.call(tape, function, args, kwargs)
        for tensor in tensors_in(output, objects=True):
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[Tape], self._starting = tape, None  # type: ignore[index]
            elif id(tensor) not in map(id, given) and id(tensor) not in tape.own:
                self._holders[tensor] = tape
                self._starting = None if tape.inputs else self._starting
        return output
