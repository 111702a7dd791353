"""The step that `diagnose` looks at, as its replays run it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._frontends.loop.steps import call_under_plan
from lightning_amp_guard._replay.flag import is_replaying
from lightning_amp_guard._replay.recorder import Recorder
from lightning_amp_guard._replay.replayer import Calls
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._rollback.graphs import leaves
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.state import OuterState
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.patches import in_this_thread
from lightning_amp_guard._utils.torch_private import current_node
from lightning_amp_guard._utils.tree import tensors_in


class StepError(RuntimeError):
    """The step cannot be run in any dtype."""


class FunctionStep(OuterState):
    """A function of a model and a batch. It is a training step if it returns a loss, and inference if not."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], backend: Backend, options: Options) -> None:
        model = backend.root
        if not callable(function):
            raise TypeError(
                f"diagnose(model, function, batch) needs the function that computes the step, got {function!r:.80}. "
                "For the forward pass alone, call diagnose(model, model, inputs)."
            )
        self.model, self.function, self.arguments = model, function, arguments
        self.device, self.dtype, self.stateful = backend.device, options.dtype, options.state
        self._backend = backend
        self.method: str | None = None
        """The name of the function, if it is a method of the model."""
        if any(function is given for given in (model, *backend.modules)) and len(backend.modules) == 1:
            self.method = "forward" if has_forward(model) else None
        elif getattr(function, "__self__", None) is model:
            self.method = function.__name__
        self.vocabulary = Vocabulary("the step", False, "", "", "")
        self.backward_methods: list[str] = []
        """The methods of the model through which the step runs its backward pass, under autocast."""
        self.trains = False
        """Whether any replay has had a loss."""
        self.raised: tuple[Exception, TracebackType | None] | None = None
        """The exception of the last replay, with the traceback that its outcome drops."""
        self.caveats: list[str] = []
        """Sentences on what may be the matter if the step raises."""
        self.notes: list[str] = []
        """Lines for the report."""
        if isinstance(function, nn.Module) and arguments and isinstance(arguments[0], (Mapping, tuple, list)):
            self.caveats.append("The batch is one argument. To spread it, pass a function: lambda b: model(**b).")

    def roots(self) -> Mapping[str, Any]:
        return {f"{self.name}()": self.function}

    @property
    def name(self) -> str:
        """What the user's code is likely to call the function."""
        name = getattr(self.function, "__name__", "") if inspect.isfunction(self.function) else ""
        return self.method or (name if name.isidentifier() else "step")

    def prepare(self, stack: contextlib.ExitStack) -> None:
        """Begin a whole diagnosis. Until `stack` closes, DDP is bypassed and no optimizer may step."""
        stack.enter_context(self._backend.unreplicated())
        stack.enter_context(register_optimizer_step_pre_hook(_refuse_update))

    def replay(self, calls: Calls, recorder: Recorder, start: Snapshot) -> None:
        """Record one replay, and note whether it had a loss and what it raised."""
        self.raised = None
        try:
            with keeping_modes(self.model), _harmless_backward(self.model):
                self.run(calls, recorder, start)
        except Exception as error:
            self.raised = error, error.__traceback__
            raise
        finally:
            self.trains |= bool(recorder.outcome.losses)

    def run(self, calls: Calls, recorder: Recorder, start: Snapshot, logged: Sequence[Any] = ()) -> None:
        """Record the outputs or, if there is a loss, its gradients. `logged` fills with the step's other results."""
        for arguments in calls:
            # A method is looked up now, so that it is the one that the plan covers.
            is_method = self.method and inspect.ismethod(self.function)
            function = getattr(self.model, self.name) if is_method else self.function
            output = call_under_plan(recorder.plan, self.device, self.dtype, function, *arguments)
        if output is None and not self.vocabulary.root_is_module:
            raise MisuseError("The function returned None. Have it return the loss, or for inference the outputs.")
        if (loss := _loss_in(output)) is None:
            recorder.keep_outputs([output, logged], start)
            return
        for weight in self.model.parameters():
            weight.grad = None  # The function may have made a backward pass of its own, without the loss scale.
        recorder.keep_extras([value for value in tensors_in(output) if value is not loss], "an output")
        recorder.keep_extras(logged, "a logged value")
        with torch.autocast(self.device.type, enabled=False):
            recorder.backward(loss, Tensor.backward)
        recorder.check_gradients(self.model.parameters(), 0)
        recorder.keep_gradients(self.model.parameters())


def has_forward(module: nn.Module) -> bool:
    """Return whether it has a `forward` that can be wrapped."""
    return not isinstance(module, torch.jit.ScriptModule) and type(module).forward is not nn.Module.forward


def _loss_in(output: Any) -> Tensor | None:
    """Return the number with a gradient, if there is one: the output itself, its entry `"loss"`, or its first."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, (tuple, list)):
        output = next(iter(output), None)
    return output if isinstance(output, Tensor) and output.numel() == 1 and output.requires_grad else None


def _refuse_update(*_: Any) -> None:
    if is_replaying():
        raise MisuseError("The function steps an optimizer, and diagnose trains nothing. Have it return the loss.")


@contextlib.contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """A context that undoes calls of `train()` and `eval()`."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def _harmless_backward(model: nn.Module) -> Iterator[None]:
    """Have backward passes free no graph of the caller's, and leave no gradient on tensors outside the model."""
    own = set(map(id, model.parameters()))
    others: dict[int, tuple[Tensor, Tensor | None]] = {}
    original: Callable[..., None]

    def backward(tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, *args: Any, **kwargs: Any) -> None:
        for leaf in (leaf for tensor in tensors_in(tensors) for leaf in leaves(tensor)):
            if id(leaf) not in own and id(leaf) not in others:
                others[id(leaf)], leaf.grad = (leaf, leaf.grad), None
        # Checkpointing makes passes within a pass, on graphs of its own that should be freed at once.
        original(tensors, grad_tensors, retain_graph or current_node() is None, *args, **kwargs)

    try:
        with in_this_thread(torch.autograd, "backward", backward) as original:
            yield
    finally:
        for leaf, gradient in others.values():
            leaf.grad = gradient
