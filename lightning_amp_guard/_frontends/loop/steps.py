"""The two kinds of step of a hand-written loop."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._frontends.loop import calls as user
from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._guard.decision import Apply, Attempt, Skip
from lightning_amp_guard._guard.evaluation import EvaluationStep
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.half_weights import HalfWeights
from lightning_amp_guard._guard.scaler import Scaler
from lightning_amp_guard._guard.training import TrainingStep
from lightning_amp_guard._hooks.notices import Notices
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.tensors import weights_of
from lightning_amp_guard._utils.tree import map_tensors


class BackwardStep(TrainingStep):
    """The calls of `AmpGuard.backward` for one optimizer, or for several that step together.

    `reducing` are the DDP wrappers that hold its weights.
    """

    def __init__(
        self, guard: Guard, ranks: Ranks, half_weights: HalfWeights, backend: Backend, track: str, reducing: list[Any]
    ) -> None:
        scaler = Scaler(guard.device, guard.ledger.track(track).scale)
        super().__init__(guard, ranks, scaler, half_weights, Notices(guard, ranks.group, lambda: self.stage))
        self.track = track
        self._backend = backend
        self.reducing = reducing
        self._optimizers: Sequence[Optimizer] = ()
        self._function: Callable[..., Any] = _nothing
        self._captured: dict[Any, str] = {}
        self._outputs: list[Any] = []

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    def run(
        self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], optimizers: Sequence[Optimizer]
    ) -> tuple[Apply | Skip, list[Any]]:
        """Leave true gradients on the weights, or none. Returns the verdict and the detached output of each call."""
        self._function, self._optimizers, self._outputs = function, optimizers, [None] * len(calls)
        self._captured = user.captured_graphs(function)
        self.scaler.set(self.scale.value)
        verdict = None
        try:
            with _set_aside(self.guard.model, weights_of(*optimizers)):
                self._drop_gradients()
                calls = self.open_window(*calls, one_stream=True)
                verdict = self.guard.settle(self, self.attempt(self._run_all, calls, frozenset()))
                verdict = self.clipping.settle(verdict, *optimizers)
                return verdict, self._outputs
        except MisuseError:
            if self.window is not None:
                for _ in self.window.rewind():
                    pass
            raise
        finally:
            if not isinstance(verdict, Apply):
                self._drop_gradients()
            self.close_window()
            self._function, self._optimizers, self._outputs, self._captured = _nothing, (), [], {}

    def _drop_gradients(self) -> None:
        for weight in weights_of(*self._optimizers):
            weight.grad = None

    def _run_all(self, calls: Calls, without: frozenset[int]) -> Attempt:
        last = max(set(range(len(self._outputs))) - without)
        for part, arguments in enumerate(calls):
            self._outputs[part] = None
            if part not in without:
                with contextlib.ExitStack() as stack:
                    for replica in self._backend.replicas:
                        if part != last or replica not in self.reducing:
                            stack.enter_context(self._backend.no_sync(replica))
                        if replica not in self.reducing:
                            stack.enter_context(replica.register_forward_hook(_go_on_broadcasting))
                    run = functools.partial(self._run_one, arguments)
                    self._outputs[part] = self.run_call(part, run, self._run_one, self._nan)
        return self.read_window(*self._optimizers)

    def _run_one(self, arguments: tuple[Any, ...]) -> Any:
        output, loss = self._forward(arguments, self.guard.attachment.plan)
        scaled = self.scaler.grad_scaler.scale(self.before_backward(loss))
        if self.ranks.several:
            self.ranks.progress.before_backward()
        self._backward(scaled)
        if self.ranks.several:
            self.ranks.progress.after_backward()
        return map_tensors(Tensor.detach, output, objects=True)

    def _forward(self, arguments: tuple[Any, ...], plan: Any) -> tuple[Any, Tensor]:
        output = user.call(self._function, arguments, plan, self.guard)
        loss = user.loss_in(output)
        user.refuse_captured(loss, self._captured)
        return output, loss / len(self._outputs) if len(self._outputs) > 1 else loss

    def _backward(self, loss: Tensor) -> None:
        # Autocast around the whole loop would reach into the backward pass, and undo promotions there.
        with torch.autocast(self.guard.device.type, enabled=False):
            self._backend.backward(loss)

    def _nan(self) -> Tensor:
        return torch.full((), math.nan, device=self.guard.device)

    def replay(self, calls: Calls, recorder: Recorder) -> None:
        def run(arguments: tuple[Any, ...]) -> None:
            output, loss = self._forward(arguments, recorder.plan)
            extras = [value for key, value in output.items() if key != "loss"] if isinstance(output, Mapping) else []
            recorder.keep_extras(extras, "an output")
            recorder.backward(loss, self._backward)

        with self._backend.unreplicated():
            recorder.accumulate(calls, run, weights_of(*self._optimizers))

    def rerun(self, without: frozenset[int]) -> Attempt:
        assert self.window is not None
        self._drop_gradients()
        return self._run_all(self.window.rewind(), without)


class RunStep(EvaluationStep):
    """The calls of `AmpGuard.run`. The keywords of a call are its last argument."""

    returns_targets = False

    def __init__(self, guard: Guard, ranks: Ranks, backend: Backend) -> None:
        super().__init__(guard, ranks, "run")
        self._function: Callable[..., Any] = _nothing
        self._backend = backend

    def __call__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._function = function
        try:
            with self._backend.unreplicated():
                self.run(arguments)
        finally:
            self._function = _nothing
        return self.take_output()

    def call(self, arguments: tuple[Any, ...], *, again: bool) -> Any:
        return self._call_under(self.guard.attachment.plan, arguments)

    def replay(self, calls: Calls, recorder: Recorder) -> None:
        assert self.window is not None
        outputs = [self._call_under(recorder.plan, arguments) for arguments in calls]
        recorder.keep_outputs(outputs, self.window.start)

    def _call_under(self, plan: Any, arguments: tuple[Any, ...]) -> Any:
        return user.call(functools.partial(_with_keywords, self._function), arguments, plan, self.guard)


def _go_on_broadcasting(replica: Any, *_: Any) -> None:
    """Under `no_sync` DDP would also stop broadcasting its buffers, which it does not in a stock loop."""
    replica.require_forward_param_sync = torch.is_grad_enabled()


def _with_keywords(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments[:-1], **arguments[-1])


def _nothing() -> None:
    """Takes the place of the user's function between calls, so that what it refers to can be freed."""


@contextlib.contextmanager
def _set_aside(model: nn.Module, own: Sequence[Tensor]) -> Iterator[None]:
    """Keep the gradients of all weights but `own` as they are."""
    ids = set(map(id, own))
    others = [(weight, weight.grad) for weight in model.parameters() if id(weight) not in ids and weight.requires_grad]
    for weight, _ in others:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in others:
            weight.grad = gradient
