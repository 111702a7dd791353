"""The function that `diagnose` was given, as a `Step`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._frontends.loop.steps import call_under_plan
from lightning_amp_guard._guard.step import Call, Replay, Step
from lightning_amp_guard._replay.flag import is_replaying
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._rollback.gradients import OtherGradients
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.frameworks import is_users_frame
from lightning_amp_guard._utils.patches import in_this_thread, patched
from lightning_amp_guard._utils.torch_private import current_node
from lightning_amp_guard._utils.tree import tensors_in

STAGE = "diagnose"


class StepError(RuntimeError):
    """The step cannot be run in any dtype."""


class UserFunction:
    """A function of a model and a batch, with the `step` that runs it and what the report says of it.

    It is a training step if it returns a loss, and inference if not.
    """

    def __init__(self, function: Any, arguments: tuple[Any, ...], backend: Backend, options: Options) -> None:
        model = backend.root
        if not callable(function):
            raise TypeError(
                f"diagnose(model, function, batch) needs the function that computes the step, got {function!r:.80}. "
                "For the forward pass alone, call diagnose(model, model, inputs)."
            )
        self.model: Any = model
        self.function, self.arguments, self.device, self.options = function, arguments, backend.device, options
        self.step = Step(self._call, self.reporting_to, STAGE)
        self._replay: Replay
        self.around = OuterState()
        """The state outside the model and the function."""
        self.around.stateful = options.state
        self.method: str | None = None
        """The name of the function, if it is a method of the model."""
        if any(function is given for given in (model, *backend.modules)) and len(backend.modules) == 1:
            self.method = "forward" if has_forward(model) else None
        elif getattr(function, "__self__", None) is model:
            self.method = function.__name__
        self.vocabulary = Vocabulary("the step", False)
        self.caveats: list[str] = []
        """Sentences on what may be the matter if the step raises."""
        self.notes: list[str] = []
        """Lines for the report."""
        if isinstance(function, nn.Module) and arguments and isinstance(arguments[0], (Mapping, tuple, list)):
            self.caveats.append("The batch is one argument. To spread it, pass a function: lambda b: model(**b).")

    @property
    def name(self) -> str:
        """What the report calls the function."""
        return self.method or self.variable or "step"

    @property
    def variable(self) -> str | None:
        """The name under which the code that has called `diagnose` holds the function, if it has one."""
        if isinstance(self.function, nn.Module):  # Its variable has to go on holding a module.
            return None
        own = getattr(self.function, "__name__", "")
        if inspect.isfunction(self.function) and self.function.__globals__.get(own) is self.function:
            return own
        return _variable_for(self.function, own)

    def reporting_to(self, replay: Replay) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the step hands its loss and its gradients to `replay`."""
        return patched(self, _replay=replay)

    def _call(self, call: Call) -> Any:
        """Call the function. If its output holds a loss, run backward and return None. Otherwise return the output."""
        model, replay = self.model, self._replay
        # A method is looked up now, so that it is the one that the plan covers.
        function = getattr(model, self.method) if self.method and inspect.ismethod(self.function) else self.function
        # The function may make a backward pass of its own, without the loss scale. That must not add to these.
        of_earlier_pieces = [(weight, weight.grad) for weight in model.parameters()]
        nn.Module.zero_grad(model)
        autocast = torch.autocast(self.device.type, self.options.dtype)
        output = call_under_plan(replay.recorder.plan, autocast, function, *call.arguments)
        if output is None and not self.vocabulary.root_is_module:
            raise MisuseError("The function returned None. Have it return the loss, or for inference the outputs.")
        if (loss := _loss_in(output)) is None:
            return output
        for weight, gradient in of_earlier_pieces:
            weight.grad = gradient
        replay.recorder.keep_extras([value for value in tensors_in(output) if value is not loss], "an output")
        replay.recorder.keep_extras(replay.logged, "a logged value")
        replay.logged.clear()
        with torch.autocast(self.device.type, enabled=False):
            replay.backward(loss, Tensor.backward)
        return None


def expression_for(model: nn.Module | Mapping[str, nn.Module]) -> str | None:
    """Return Python source for the root module, in the variables of the code that called `diagnose`, or None."""
    variable = _variable_for(model, "model")
    if isinstance(model, Mapping):
        parts = {key: expression_for(module) for key, module in model.items()}
        spelt = "{" + ", ".join(f"{key!r}: {part}" for key, part in parts.items()) + "}"
        return f"torch.nn.ModuleDict({variable or spelt})" if variable or all(parts.values()) else None
    owners = {name: value for name, value in _users_scope().items() if issubclass(type(value), nn.Module)}
    as_parts = (
        f"{name}.get_submodule({path!r})"
        for name, owner in owners.items()
        for path, module in owner.named_modules()
        if module is model
    )
    found = variable or next(as_parts, None)
    return f"{found}.module" if found and isinstance(model, nn.parallel.DistributedDataParallel) else found


def _variable_for(value: object, preferred: str) -> str | None:
    """Return the name of a variable that holds `value` in the caller of `diagnose`, `preferred` if that does."""
    names = [name for name, held in _users_scope().items() if held is value]
    return min(names, key=lambda name: (name != preferred, name.startswith("_")), default=None)


def _users_scope() -> dict[str, Any]:
    """Return the variables of the code that has called `diagnose`."""
    frame = inspect.currentframe()
    while frame is not None and not is_users_frame(frame):
        frame = frame.f_back
    scope = {**frame.f_globals, **frame.f_locals} if frame else {}
    return {name: value for name, value in scope.items() if name.isidentifier()}


def has_forward(module: nn.Module) -> bool:
    """Return whether it has a `forward` that can be wrapped."""
    return not isinstance(module, torch.jit.ScriptModule) and type(module).forward is not nn.Module.forward


def _loss_in(output: Any) -> Tensor | None:
    """Return the loss: the output, its entry `"loss"` or its first item, if that has one element and requires grad."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, (tuple, list)):
        output = next(iter(output), None)
    return output if isinstance(output, Tensor) and output.numel() == 1 and output.requires_grad else None


def refuse_update(*_: Any) -> None:
    """Raise if an optimizer steps inside a replay. It is a global optimizer pre-hook."""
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
def harmless_backward(others: OtherGradients) -> Iterator[None]:
    """A context in which backward passes retain their graphs, and tell `others` of their leaves."""
    original: Callable[..., None]

    def backward(tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, *args: Any, **kwargs: Any) -> None:
        for tensor in tensors_in(tensors):
            others.find(tensor)
        # Checkpointing makes passes within a pass, on graphs of its own that should be freed at once.
        original(tensors, grad_tensors, retain_graph or current_node() is None, *args, **kwargs)

    with in_this_thread(torch.autograd, "backward", backward) as original:
        yield
