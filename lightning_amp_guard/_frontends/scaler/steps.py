"""Turning what a loop does between its autocast block and `unscale_` into a step for the guard."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_amp_guard._frontends.loop.parts import LoopParts
from lightning_amp_guard._frontends.scaler.interception import Interception, paused
from lightning_amp_guard._frontends.scaler.tape import OTHER_GRAPH, Entry, Tape
from lightning_amp_guard._guard.step import Call, Step
from lightning_amp_guard._ops.sites import boundary
from lightning_amp_guard._ops.upcast import with_casts
from lightning_amp_guard._plan.paths import unwrapped
from lightning_amp_guard._plan.regions import caller
from lightning_amp_guard._replay.outcome import ReplayError
from lightning_amp_guard._rollback.batches import Batch
from lightning_amp_guard._run.decision import StepReport
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.frameworks import is_users_frame
from lightning_amp_guard._utils.tensors import all_finite, version, weights_of
from lightning_amp_guard._utils.tree import tensors_in

_READS = {"item", "tolist", "numpy", "__float__", "__format__", "isfinite", "isnan", "isinf"}
"""The calls with which a loop tests its loss."""
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_REPAIRABLE = (RuntimeError, IndexError, ValueError)
_MOST_DISCARDED = 16
"""After this many backward passes whose gradients are discarded, the loop is taken not to be training."""
_Gradient = tuple[int, int, int | None]
"""The `id` of a weight, that of its gradient, and the gradient's version."""
_SEVERAL_PASSES = "one forward pass has several backward passes"
_USE_AMP_GUARD = "AmpGuard, which is handed the function, can repair such a step"


class TapedSteps:
    """Records each micro-batch on a tape, while the guard records and audits its window. The tapes are the step."""

    def __init__(self, parts: LoopParts, on_block: Callable[[], Any]) -> None:
        self._parts, self._run, self._guard, self._on_block = parts, parts.run, parts.guard, on_block
        parallel, model, self._device = parts.parallel, parts.run.model, parts.run.device.type
        reducing = parallel.reducing(list(model.parameters()))
        ranks = parallel.ranks_of(reducing)
        self._weights: Any = SimpleNamespace(param_groups=[], state={})
        """Stands for the optimizers, which are not known before `unscale_`."""
        self.step = Step(
            self._call,
            lambda _: parallel.bypassed(),
            ranks=ranks,
            optimizers=lambda: [self._weights],
            opens_alone=ranks.size > 1,  # Nothing tells a step from a forward pass that one rank makes for itself.
            around=lambda call: parallel.syncing(reducing, is_last=call.is_last),
        )
        self._evaluation = Step(self._evaluate, lambda _: parallel.bypassed(), "run", parallel.ranks)
        self.training = parts.guard.add(self.step)
        self.updates = 0
        self._tapes: list[Tape] = []
        """Those of the window that have had their backward pass."""
        self._open: Callable[[], Tape | None] = lambda: None
        """Gives the tape that is being recorded, which lives only as long as its graph or its other outputs."""
        self._starting: Tape | None = None
        """Holds a tape that has no output yet."""
        self._holders: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """Gives the open tape for each of its outputs that has no graph, such as a generator's detached samples."""
        self._new_block = False
        self._scaled: tuple[Any, Tensor] | None = None
        self._output: Any = None
        self._found: set[_Gradient] = set()
        """The gradients that the window's first backward pass found."""
        self._left: set[_Gradient] = set()
        """Those that its latest one left."""
        self._waiting: set[_Gradient] = set()
        """Those that an earlier window has left to another optimizer, which a redo would lose."""
        parts.around.stepping = parts.optimizers.known
        self._scan()
        self.between_windows()
        self._interception = Interception(self, parts.stack)

    def _scan(self) -> None:
        model = self._run.model
        self._modules = {id(part) for given in self._parts.modules for part in given.modules()}
        self._all = list(model.parameters())
        self._own = set(map(id, itertools.chain(self._all, model.buffers())))
        self._weights.param_groups = [{"params": self._all}]

    # What the loop does

    def takes(self, module: nn.Module) -> bool:
        if id(module) in self._modules:
            return True
        if id(unwrapped(module)) not in self._modules:
            return False
        if any(
            isinstance(part, DistributedDataParallel) and id(part) not in self._modules for part in module.modules()
        ):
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
        if (tape := self._tape_for((args, kwargs), is_module=True)) is not None:
            return self._record(tape, module, args, kwargs, "")
        if torch.is_grad_enabled() or not torch.is_autocast_enabled(self._device):
            return module(*args, **kwargs)
        if not self._tapes and self._open() is None:  # A sample that all ranks may have begun must go on.
            self._parts.monitors.on_replay()
        self._run.now = self.updates
        return self._guard.evaluate(self._evaluation, (args, kwargs, module))

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if (tape := self._tape_for((args, kwargs))) is None:
            return function(*args, **kwargs)
        if self._scaled is not None and any(t is self._scaled[0]() for t in tensors_in((args, kwargs))):
            if function in _BACKWARD:
                return self._backward(tape, function, args, kwargs)
            tape.flaw = "the scaled loss is used for more than its backward pass"
        elif function in _BACKWARD:
            tape.flaw = _SEVERAL_PASSES
        if name in _READS and tape.knows(args) and args[0].numel() == 1 and not all_finite(args[0]):
            self._repair_early(tape, args[0])
        return self._record(tape, function, args, kwargs, name)

    def scale(self, loss: Tensor) -> Tensor:
        """Return `loss` times the scale."""
        tape = self._open()
        if tape is None or not tape.knows(loss):
            self._give_up(_SEVERAL_PASSES if tape is None and self._tapes else OTHER_GRAPH)
            if not self._tapes:
                reason = self.training.diagnoser.flaw
                if self._parts.parallel.may_be_uneven():
                    reason = "a rank that has left under DDP's join() could take no part in a diagnosis"
                self._run.warnings.warn("tape", f"a step is not guarded, since {reason}.")
            return self.training.scaler.scale(loss) if self._run.options.dtype is torch.float16 else loss
        with paused(), self.training.watching(goes_on=True):
            scaled = self._guard.backward(tape.current(loss), lambda scaled: scaled)
        self._scaled = weakref.ref(scaled), loss
        return scaled

    def commit(self, optimizer: Optimizer, update: Callable[[bool], Any]) -> bool | None:
        """As `Guard.commit`, for the micro-batches so far. Return None if there are none."""
        self._interception.listen(False)
        self._end_tape()
        self._new_block = False
        taken = set(map(id, weights_of(optimizer)))
        self._waiting = {gradient for gradient in self._waiting if gradient[0] not in taken}
        if not self._tapes:
            self.training.diagnoser.flaw = None
            return None
        self._check_gradients()
        self.training.keep_calls(len(self._tapes))
        self._guard.resume_training()
        others = [weight for weight in self._all if id(weight) not in taken]
        self._weights.param_groups, self._weights.state = [*optimizer.param_groups, {"params": others}], optimizer.state
        try:
            with paused():
                applies = self._guard.commit(optimizer, update=update)
        finally:
            for tape in self._tapes:
                tape.latest.clear()
            self._tapes, self._scaled, self._output = [], None, None
            self.training.diagnoser.flaw = None
            if self.training.outputs:
                self.training.close()
        self._waiting |= _gradients_of(others) - self._found
        self._parts.monitors.after_batch()
        self.updates += 1
        return applies

    def between_windows(self) -> None:
        """Do what the ranks must do together before a window. Call it on all ranks, when no update is under way."""
        if self.step.opens_alone and not self._parts.parallel.may_be_uneven():
            self.training.prepare()

    # Recording

    def _tape_for(self, arguments: Any, *, is_module: bool = False) -> Tape | None:
        """Return the tape on which a call belongs. The first of a block starts one, unless it goes on with the last."""
        tape, in_block = self._open(), torch.is_autocast_enabled(self._device)
        self._starting = self._starting if in_block else None
        if tape is None or ((self._new_block or not in_block) and not tape.knows(arguments)):
            if not torch.is_grad_enabled() or self._parts.parallel.may_be_uneven():
                return None
            if in_block:
                with paused():
                    tape = self._start(arguments)
                self._interception.listen()
            elif not (is_module or any(tensor.requires_grad for tensor in tensors_in(arguments))):
                return None  # Such as loading the next batch.
        if tape is not None:
            self._new_block = False
            self._guard.resume_training()
        return tape

    def _start(self, arguments: Any) -> Tape:
        """Begin a micro-batch, and unless there are earlier ones, a window. It makes no collective."""
        training = self.training
        self._end_tape()
        if len(self._tapes) > _MOST_DISCARDED and all(weight.grad is None for weight in self._all):
            self._tapes, training.diagnoser.flaw = [], None
        if is_first := not self._tapes:
            training.diagnoser.number -= bool(training.outputs)  # A window that came to no update does not count.
            self._run.now, training.auditor.near_limit = self.updates, {}  # There is no tape yet to replay.
            training.scaler.set(training.updates.scale.value)
            self._parts.parallel.ranks.wrapper.before_step(training=True)
            self._parts.monitors.before_step(self._guard, self.step)
        else:
            training.keep_calls(len(self._tapes))
            training.pause()
        self._guard.train(self.step, ((),), first=is_first)  # The inputs are known only at the backward pass.
        training.auditor.before_batch(tensors_in(arguments, objects=True))
        if training.auditor.due:
            self._scan()
        self._starting = tape = Tape(self._own, edited=self._run.state.edits_batches, learns=training.auditor.learns)
        self._open = weakref.ref(tape)
        return tape

    def _end_tape(self) -> None:
        self._open, self._starting = lambda: None, None
        self._holders.clear()

    def _record(self, tape: Tape, function: Any, args: Any, kwargs: Any, name: str) -> Any:
        """Make a call under the plan, and add it to the tape. One that raises is repaired if it can be."""
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        entry = tape.begin(function, (args, kwargs), _users_line(), self._device, writes=writes)
        args, kwargs = tape.current((args, kwargs))
        try:
            with self.training.watching(goes_on=True):
                output = self._under_plan(function, *args, **kwargs)
        except Exception as error:
            if self.step.ranks.is_final(error) or (name and not isinstance(error, _REPAIRABLE)):
                raise
            tape.entries.append(entry)
            try:
                self._settle(tape, StepReport("exception", error=error))
            finally:
                tape.entries.pop()
            output = self._output
        outputs = list(tensors_in(output, objects=True))
        if name == "__bool__":
            tape.add(entry._replace(function=_expecting(output)), ())
        elif outputs or writes or name.startswith("register_"):
            tape.add(entry, outputs)
        elif name in _READS and tape.knows(args) and not all_finite(args[0]):
            tape.flaw = "the loop has read a value that is not finite, and may have used it"
        for tensor in outputs:
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[Tape], self._starting = tape, None  # type: ignore[index]
            elif not any(tensor is given for given in tensors_in((args, kwargs))) and id(tensor) not in self._own:
                self._holders[tensor], self._starting = tape, None
        return output

    def _backward(self, tape: Tape, function: Any, args: Any, kwargs: Any) -> None:
        """Make the backward pass that ends a micro-batch."""
        assert self._scaled is not None
        (_, loss), self._scaled = self._scaled, None
        if kwargs.get("create_graph") or len(list(tensors_in((args, kwargs)))) > 1:
            tape.flaw = "its backward pass has several losses, or options"
        if self._tapes:
            self._check_gradients(tape)
        else:
            self._found = _gradients_of(self._all)
            self._waiting &= self._found
        if self._waiting:
            tape.flaw = "one optimizer accumulates gradients across the steps of another"
        entry = tape.begin(self._backward_again, ((loss,), {}), _users_line(), self._device, writes=False)
        tape.add(entry, (), is_backward=True)
        self._hand_over(tape)
        self._end_tape()
        tape.release()
        run, casts = lambda _: function(*args, **kwargs), self._run.guard_state.casts
        with paused():
            try:
                with self.training.watching():
                    run(loss) if casts is None else with_casts(casts, run, loss)
            except Exception as error:
                if self.step.ranks.is_final(error):
                    raise
                self.training.settle(StepReport("exception", error=error))
            self._left = _gradients_of(self._all)

    def _check_gradients(self, following: Tape | None = None) -> None:
        """Give up on the window if its gradients have been changed, unless the `following` tape can do that too."""
        gradients = _gradients_of(self._all)
        if following is not None and not gradients:
            following.discards = True
        elif gradients != self._left:
            self._give_up("the loop changes gradients before they are unscaled, which a redo would not do")

    def _hand_over(self, tape: Tape) -> None:
        """Make the tape the last call of the window, with its inputs as the batch."""
        inputs, window, state = tape.finish(), self.training.window, self._run.state
        state.edits_batches |= tape.edited
        self._tapes.append(tape)
        if tape.flaw is not None:
            self._give_up(tape.flaw)
        if window is not None:
            window.batches[-1], window.is_partial = Batch((inputs,), edited=tape.writes), True

    def _give_up(self, reason: str) -> None:
        """Have the window at hand never replayed. The first reason is the one that an incident gives."""
        diagnoser = self.training.diagnoser
        diagnoser.flaw = diagnoser.flaw or f"{reason}. {_USE_AMP_GUARD}"

    def _repair_early(self, tape: Tape, loss: Tensor) -> None:
        """Repair a micro-batch whose loss the loop is about to read, since it may stop at NaN."""
        self.training.losses.append(loss.detach())
        report = self.training.read_without_update(1)
        self.training.losses.pop()
        self._settle(tape, report._replace(kind="state"))

    def _settle(self, tape: Tape, report: StepReport) -> None:
        """Have a micro-batch that has failed before its backward pass diagnosed, and redone as far as it had got."""
        earlier = list(self._tapes)
        if earlier:
            self._check_gradients(tape)
        self._hand_over(tape)
        try:
            with paused():
                self.training.settle(report)
        finally:
            self._tapes, self._left = earlier, _gradients_of(self._all)

    # Playing

    def _call(self, call: Call) -> None:
        """Play one micro-batch, in a replay or a redo. The first time, the loop itself makes the calls."""
        replay = self.training.replay
        if replay is None and not call.is_redo:
            return
        tape = self._tapes[call.position if replay is None else replay.position]
        if tape.discards:
            self._run.model.zero_grad()
        self._output, loss = tape.play(call.arguments[0], self._play, for_real=replay is None)
        if replay is not None:
            self._output = None
            if loss is not None and tape.entries[-1].function != self._backward_again:
                self._backward_again(loss)

    @boundary
    def _play(self, entry: Entry, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        dtype = entry.autocast or self._run.options.dtype
        with torch.set_grad_enabled(entry.grad_enabled), torch.autocast(self._device, dtype, bool(entry.autocast)):
            if entry.function == self._backward_again:
                return call(args, kwargs)
            return self._under_plan(lambda *args, **kwargs: call(args, kwargs), *args, **kwargs)

    def _backward_again(self, loss: Tensor) -> None:
        with torch.autocast(self._device, enabled=False):
            self._guard.backward(loss)

    def _under_plan(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return what a call gives. The loop's own code follows the plan's entry for the root."""
        plan = self._guard.plan
        if plan and "" in plan and torch.is_autocast_enabled(self._device) and not _is_about_the_tensor(function):
            return caller(plan, plan.strict, "", by_op=bool(plan.strict))(function, *args, **kwargs)
        return function(*args, **kwargs)

    @boundary
    def _evaluate(self, call: Call) -> Any:
        args, kwargs, module = call.arguments
        with torch.autocast(self._device, self._run.options.dtype):
            return self._under_plan(module, *args, **kwargs)


def _gradients_of(weights: Iterable[Tensor]) -> set[_Gradient]:
    return {(id(weight), id(weight.grad), version(weight.grad)) for weight in weights if weight.grad is not None}


def _is_about_the_tensor(function: Any) -> bool:
    """Return whether a call needs the very tensor that it is given, and not a copy in fp32."""
    return getattr(function, "__name__", "") in ("__get__", "__set__", "register_hook", "retain_grad", "requires_grad_")


def _expecting(answer: bool) -> Callable[[Tensor], None]:
    def check(condition: Tensor) -> None:
        if bool(condition) != answer:
            raise ReplayError(f"the loop has branched on a value that comes out otherwise. {_USE_AMP_GUARD}")

    return check


def _users_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back is not None and not is_users_frame(frame):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
