"""`AmpGuard`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._distributed.parallel import Parallel
from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.hugging_face.accelerator import bare_optimizer, check_for_loop
from lightning_amp_guard._frontends.hugging_face.reporting import TrackerWriter
from lightning_amp_guard._frontends.loggers import LoggerWriter, folder_of
from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._frontends.loop.monitors import Monitors
from lightning_amp_guard._frontends.loop.optimizers import Optimizers
from lightning_amp_guard._frontends.loop.steps import Backward, call_under_plan
from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.step import Call, Step
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._plan.weights import widen_modules
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._rollback.outer import OuterState
from lightning_amp_guard._run.guard_state import GuardState, Results
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.tensors import stack_on, weights_of

T = TypeVar("T")
VOCABULARY = Vocabulary("the step", False, "AmpGuard(..., ", "guard", "GradScaler")


@dataclasses.dataclass(frozen=True)
class Result:
    """What `AmpGuard.backward` returns. Its tensors are detached."""

    ok: bool
    """Whether the weights have gradients to apply. If not they have none, and `optimizer.step()` does nothing."""
    loss: Tensor
    """The mean over the micro-batches that were not left out."""
    outputs: list[Any]
    """What the function returned for each micro-batch, or None for one that was left out."""
    incident: Incident | None
    """The last incident of this call, if it had any."""


class AmpGuard(Results):
    """Trains in 16 bits in a hand-written loop or under Fabric: finds what fails, moves it to fp32, redoes the step.

    It takes the place of both `torch.autocast` and `GradScaler`. Build it once the model is on its device and wrapped.

    Args:
        model: A module, or a dict of all the modules that the loop trains or updates. They may be compiled or in DDP.
        fabric: The Fabric that set up the model. Its loggers get the charts and the incident log.
        accelerator: The Accelerator that prepared the model. Its trackers get the charts.
        log_dir: A folder for the TensorBoard charts and the incident log.
        options: Those of `GuardedPrecision`.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        *,
        fabric: Any = None,
        accelerator: Any = None,
        log_dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        settings, backend = Options.of("AmpGuard", options), Backend("AmpGuard", model)
        _check_fabric(fabric, backend)
        if accelerator is not None:
            check_for_loop(accelerator)
        if settings.hold_scheduler_on_skip:
            warnings.warn(
                "amp-guard: your loop steps the scheduler, so hold it back with `if result.ok:`.", stacklevel=2
            )
        root, device = backend.root, backend.device
        self._backend, self._fabric, self._updates = backend, fabric, 0
        self._accelerator = accelerator
        self._parallel = parallel = Parallel(backend.modules, device, fabric and fabric.world_size)
        self._monitors, self._optimizers = Monitors(backend.modules), Optimizers(root)
        self._around = around = _AroundLoop(settings.state, self._optimizers.known)
        self._guard_state = state = GuardState(settings.first_scale)
        self._run = run = Run(root, around, parallel.ranks, device, settings, state, VOCABULARY, self._monitors)
        if widened := settings.widen(root):
            for wrapper in parallel.wrappers:
                wrapper.new_reducer()  # Its buckets have the dtypes that the weights had.
        self._guard = guard = Guard(run, widened)
        self._backwards: dict[tuple[Any, ...], Backward] = {}

        def evaluate(call: Call) -> Any:  # It must not hold `self`, which closes when the user lets go of it.
            *args, kwargs = call.arguments
            return call_under_plan(guard.plan, device, settings.dtype, around.function, *args, **kwargs)

        self._evaluation = Step(evaluate, contextlib.nullcontext, "run", parallel.ranks)
        loggers = [] if fabric is None else fabric.loggers
        folder = next(filter(None, map(folder_of, loggers)), None)
        writers = [*map(LoggerWriter, loggers), *map(TrackerWriter, accelerator.trackers if accelerator else ())]
        self._monitors.open(run, writers, os.fspath(log_dir) if log_dir else None, folder)
        stack = contextlib.ExitStack()
        stack.enter_context(run.emulating())
        for callback in (run.summarize, self._monitors.close, self._optimizers.close):
            stack.callback(callback)
        self._close = weakref.finalize(self, stack.close)

    def backward(
        self, function: Callable[..., Any], *batches: Any, optimizer: Optimizer | Sequence[Optimizer]
    ) -> Result:
        """Give the optimizer's weights the true gradients of the mean of `function(batch)` over `batches`.

        `function` returns the loss, or a dict with it under `"loss"`. With no batches it is called once, with nothing.
        The gradients of other weights are kept. Under DDP this is a collective: call it on all ranks.
        """
        weights = self._begin(function)
        try:
            optimizers: Any = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
            if self._fabric is not None:
                optimizers = list(map(private.unwrap_fabric_optimizer, optimizers))
            if self._accelerator is not None:
                optimizers = list(map(bare_optimizer, optimizers))
            backward, self._around.stepping = self._backward_for(optimizers), optimizers
            for wrapper in self._parallel.wrappers:
                wrapper.before_step(training=True)
            self._monitors.before_step(self._guard, backward.step)
            ok, outputs = backward(function, batches, optimizers, weights)
            self._updates += 1
            self._monitors.after_batch()
        finally:
            self._end()
        if ok:
            self._optimizers.expect_step(optimizers)
        losses = [out if isinstance(out, Tensor) else out["loss"] for out in outputs if out is not None]
        loss = losses[0] if len(losses) == 1 and not losses[0].ndim else stack_on(losses, losses[0].device).mean()
        return Result(ok, loss, outputs, self._run.latest)

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Return `function(*args, **kwargs)`, guarded. Use it for validation and sampling; its repairs apply only here.

        It bypasses DDP and makes no collective, so one rank may call it alone.
        """
        self._begin(function)
        try:
            self._evaluation.ranks.wrapper.before_step(training=False)
            with self._parallel.bypassed():
                return self._guard.evaluate(self._evaluation, (*args, kwargs))
        finally:
            self._end()

    def state_dict(self) -> dict[str, Any]:
        """Return plain data: the plan, the incidents, and each optimizer's loss scale."""
        return self._guard_state.state_dict() | {"step": self._updates, "monitors": self._monitors.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it before loading the model and the optimizer: it stores in fp32 what the saved run had stored so."""
        self._guard_state.load_state_dict(state)
        widen_modules(self._run.model, set(self._guard_state.widened))
        self._updates = state.get("step", 0)
        if "monitors" in state:  # The state of a Trainer's plugin has none.
            self._monitors.load_state_dict(state["monitors"])

    def close(self) -> None:
        """Finish the logs, print the summary and end the emulation of CUDA. The results stay readable."""
        self._close()

    def __enter__(self) -> AmpGuard:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, function: Callable[..., Any]) -> list[Tensor]:
        """Start a call of `function` and return the model's weights. Raise, with nothing changed, on misuse."""
        run = self._run
        if not self._close.alive:
            raise MisuseError("This AmpGuard has been closed. Build a new one, and give it this one's state_dict().")
        if self._around.function is not None:
            raise MisuseError("The guard was called from inside a guarded function. Call the model directly there.")
        if not callable(function):
            raise TypeError(
                f"The guard takes the function that computes the step, not its result: got {function!r:.80}."
            )
        weights = self._backend.weights()
        if weights and weights[0].device != run.device and self._backend.device != run.device:
            raise MisuseError(f"The model has left {run.device}. Build AmpGuard after moving the model to its device.")
        run.now, run.latest, self._around.function = self._updates, None, function
        return weights

    def _end(self) -> None:
        """Take the plan and the hooks of a sample off the model, which has them only for the length of a call."""
        self._around.function, self._around.stepping = None, ()
        self._monitors.on_replay()
        if self._run.attachment.plan:
            self._run.attachment.attach(None)

    def _backward_for(self, optimizers: Sequence[Optimizer]) -> Backward:
        """Return the step for these optimizers, once they have been checked."""
        key = self._optimizers.key_of(optimizers)
        reducing = self._parallel.reducing(weights_of(*optimizers)) if self._parallel.wrappers else ()
        if (key, reducing) not in self._backwards:
            run = Tensor.backward if self._fabric is None else self._fabric.backward
            self._backwards[key, reducing] = Backward(self._guard, self._parallel, key, reducing, run)
        return self._backwards[key, reducing]


def _check_fabric(fabric: Any, backend: Backend) -> None:
    """Raise if `fabric` is missing for these modules, or does what the guard has to do itself."""
    if fabric is None:
        if any(private.is_fabric_wrapper(part) for module in backend.modules for part in module.modules()):
            raise ValueError("This model was set up by Fabric. Pass that too, as AmpGuard(model, fabric=fabric).")
        return
    if not hasattr(fabric, "no_backward_sync"):
        raise TypeError(f"fabric must be the Fabric that set up the model, got {fabric!r}.")
    precision, strategy = fabric.strategy.precision.precision, type(fabric.strategy)
    if private.manages_precision(fabric.strategy):
        raise ValueError(f"AmpGuard cannot be used with {strategy.__name__}, which manages precision itself.")
    if precision != "32-true":
        raise ValueError(
            f"This Fabric has precision={precision!r}, and AmpGuard does the autocast and the loss scaling itself. "
            "Build Fabric with no precision."
        )


class _AroundLoop(OuterState):
    """What a loop's steps reach besides the model: the function that is being called, and the optimizers."""

    def __init__(self, stateful: Sequence[Any], known: Iterable[Optimizer]) -> None:
        self.stateful, self._known = stateful, known
        self.function: Any = None
        self.stepping: Sequence[Optimizer] = ()

    def optimizers(self) -> Iterable[Optimizer]:
        return self.stepping

    def roots(self) -> Mapping[str, Any]:
        inner = getattr(self.function, "func", self.function)
        return {f"{getattr(inner, '__qualname__', type(inner).__name__)}()": self.function}

    def distant_roots(self) -> Mapping[str, Any]:
        return {
            f"optimizers[{index}].{name}": getattr(optimizer, name)
            for index, optimizer in enumerate(self._known)
            for name in ("param_groups", "state")
        }
