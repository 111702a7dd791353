"""`AmpGuard`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.hugging_face.accelerator import bare_optimizer, check_for_loop
from lightning_amp_guard._frontends.hugging_face.reporting import TrackerWriter
from lightning_amp_guard._frontends.loggers import LoggerWriter, folder_of
from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._frontends.loop.parts import Closing, LoopParts
from lightning_amp_guard._frontends.loop.steps import Backward, call_under_plan
from lightning_amp_guard._guard.step import Call, Step
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._utils.checks import MisuseError, flag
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


class AmpGuard(Closing):
    """Trains in 16 bits in a hand-written loop or under Fabric: finds what fails, moves it to fp32, redoes the step.

    It takes the place of both `torch.autocast` and `GradScaler`. Build it once the model is on its device and wrapped.
    A healthy run equals one with a `GradScaler` for each optimizer. The plan is on the model only during a call.

    In fp16, trainable half weights are stored in fp32 from here on. Load a checkpoint of such a model afterwards, or
    its weights are rounded on the way in.

    Args:
        model: A module, or a dict of all the modules that the loop trains or updates. They may be compiled or in DDP.
            Paths start at the module or at the dict's keys.
        fabric: The Fabric that set up the model. Its loggers get the charts and the incident log.
        accelerator: The Accelerator that prepared the model. Its trackers get the charts.
        log_dir: A folder for the TensorBoard charts, the report and the incident log. By default nothing is written.
        enabled: With False the same loop trains in plain fp32, and nothing is watched or written.
        options: Those of `GuardedPrecision`.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        *,
        fabric: Any = None,
        accelerator: Any = None,
        log_dir: str | os.PathLike[str] | None = None,
        enabled: bool = True,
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
        self._backend, self._fabric, self._accelerator = backend, fabric, accelerator
        self._enabled = flag("enabled", enabled)
        self._parts = parts = LoopParts(backend, settings, VOCABULARY, fabric and fabric.world_size, enabled=enabled)
        self._guard_state = parts.run.guard_state
        self._backwards: dict[tuple[Any, ...], Backward] = {}
        self._close = weakref.finalize(self, parts.stack.close)
        if enabled:
            loggers = [] if fabric is None else fabric.loggers
            writers = [*map(LoggerWriter, loggers), *map(TrackerWriter, accelerator.trackers if accelerator else ())]
            parts.open(log_dir, writers, next(filter(None, map(folder_of, loggers)), None))

        def evaluate(call: Call) -> Any:  # It must not hold `self`, which closes when the user lets go of it.
            *args, kwargs = call.arguments
            return call_under_plan(parts.guard.plan, parts.run.autocast(), parts.around.function, *args, **kwargs)

        self._evaluation = Step(evaluate, contextlib.nullcontext, "run", parts.parallel.ranks)

    def backward(
        self, function: Callable[..., Any], *batches: Any, optimizer: Optimizer | Sequence[Optimizer]
    ) -> Result:
        """Give the optimizer's weights the true gradients of the mean of `function(batch)` over `batches`.

        `function` returns the loss, or a dict with it under `"loss"`. With no batches it is called once, with nothing.
        Optimizers that share the loss go in one list, and step or skip together. The gradients of other weights are
        kept, and a tensor outside the modules gets a scaled one. Under DDP this is a collective: call it on all ranks.

        Pass all micro-batches at once. A second call before `optimizer.step()` or `zero_grad()` is an error, and so is
        an input that carries an autograd graph from outside the call.
        """
        weights = self._begin(function)
        try:
            optimizers: Any = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
            if self._fabric is not None:
                optimizers = list(map(private.unwrap_fabric_optimizer, optimizers))
            if self._accelerator is not None:
                optimizers = list(map(bare_optimizer, optimizers))
            known = self._parts.optimizers.check(optimizers)
            self._parts.around.stepping = optimizers
            ok, outputs = self._backward_for(known[0].key, optimizers).run(function, batches, optimizers, weights)
            self._parts.updates += 1
        finally:
            self._end()
        for one in known:
            one.waiting = ok
        losses = [out if isinstance(out, Tensor) else out["loss"] for out in outputs if out is not None]
        loss = losses[0] if len(losses) == 1 and not losses[0].ndim else stack_on(losses, losses[0].device).mean()
        return Result(ok, loss, outputs, self._parts.run.latest)

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Return `function(*args, **kwargs)`, guarded. Use it for validation and sampling; its repairs apply only here.

        It bypasses DDP and makes no collective, so one rank may call it alone.
        """
        self._begin(function)
        try:
            with self._parts.parallel.bypassed():
                if not self._enabled:
                    return function(*args, **kwargs)
                self._evaluation.ranks.wrapper.before_step(training=False)
                return self._parts.guard.evaluate(self._evaluation, (*args, kwargs))
        finally:
            self._end()

    def state_dict(self) -> dict[str, Any]:
        """Return plain data: the plan, the incidents, and each optimizer's loss scale."""
        return self._parts.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it before loading the model and the optimizer: it stores in fp32 what the saved run had stored so."""
        self._parts.load_state_dict(state)

    def close(self) -> None:
        """Finish the logs, print the summary and end the emulation of CUDA. The results stay readable."""
        self._close()

    def _begin(self, function: Callable[..., Any]) -> list[nn.Parameter]:
        """Start a call of `function` and return the model's weights. Raise, with nothing changed, on misuse."""
        run, around = self._parts.run, self._parts.around
        if not self._close.alive:
            raise MisuseError("This AmpGuard has been closed. Build a new one, and give it this one's state_dict().")
        if around.function is not None:
            raise MisuseError("The guard was called from inside a guarded function. Call the model directly there.")
        if not callable(function):
            raise TypeError(
                f"The guard takes the function that computes the step, not its result: got {function!r:.80}."
            )
        outline = run.state.inventory.outline
        weights = list(run.model.parameters()) if outline.has_changed() else outline.weights
        if weights:
            self._backend.check_device(run.device, weights[0])
        run.now, run.latest, around.function = self._parts.updates, None, function
        return weights

    def _end(self) -> None:
        """Take the plan and the hooks of a sample off the model, which has them only for the length of a call."""
        parts = self._parts
        parts.around.function, parts.around.stepping = None, ()
        parts.monitors.on_replay()
        if parts.run.attachment.plan:
            parts.run.attachment.attach(None)

    def _backward_for(self, key: str, optimizers: Sequence[Optimizer]) -> Backward:
        """Return the step for these optimizers, whose progress is kept under `key`."""
        parts = self._parts
        reducing = parts.parallel.reducing(weights_of(*optimizers)) if parts.parallel.wrappers else ()
        if (key, reducing) not in self._backwards:
            run = Tensor.backward if self._fabric is None else self._fabric.backward
            self._backwards[key, reducing] = Backward(parts, key, reducing, run, enabled=self._enabled)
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
