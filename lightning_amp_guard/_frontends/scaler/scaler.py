"""`GuardedScaler`."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._frontends.loop.backend import Backend
from lightning_amp_guard._frontends.loop.parts import Closing, LoopParts
from lightning_amp_guard._frontends.scaler.recorder import LoopRecorder
from lightning_amp_guard._plan import CHECKPOINT_KEY
from lightning_amp_guard._plan.weights import modules_training_in
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._run.guard_state import SHARED, GuardState
from lightning_amp_guard._run.loss_scale import LossScale
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._utils.checks import MisuseError, flag
from lightning_amp_guard._utils.torch_private import count_as_stepped, takes_found_inf

VOCABULARY = Vocabulary("the loop", False, "GuardedScaler(..., ", "scaler", "GradScaler")


class GuardedScaler(Closing, torch.amp.GradScaler):
    """Takes the place of `torch.amp.GradScaler()` in a loop that is otherwise unchanged, and repairs its faults.

    Build it once the model is on its device and wrapped, in the thread that runs the loop. Its `state_dict` and
    `GradScaler`'s load into each other. A pickled copy is a `GradScaler`, with no plan. The plan stays on the model
    until `close()`.

    A step is repaired in `unscale_` or `step`. In a single process it is repaired earlier if a call raises, or if the
    loop reads or tests a value while the loss or an output of the model is not finite. Tensors that the loop still
    holds then get the new values. Calls under `no_grad` are guarded as evaluation. Where two optimizers share one loss,
    gradients that overflow only for the second count as routine. Under DDP one rank may run the bare model by itself,
    and an exception goes up unrepaired.

    Args:
        model: A module, or a dict of all the modules that the loop trains or updates. They may be compiled or in DDP.
        log_dir: A folder for the TensorBoard charts and the incident log.
        enabled: With False it does nothing, as a `GradScaler` does.
        options: Those of `GuardedPrecision`. The loop's autocast decides the `dtype`, whatever is given.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        *,
        log_dir: str | os.PathLike[str] | None = None,
        enabled: bool = True,
        **options: Any,
    ) -> None:
        settings, self._backend = Options.of("GuardedScaler", options), Backend("GuardedScaler", model)
        torch.amp.GradScaler.__init__(self, "cpu", enabled=flag("enabled", enabled))
        self._log_dir = log_dir
        self._guard_state = GuardState(settings.first_scale)
        self._verdicts: dict[int, bool] = {}
        """For each optimizer that has been unscaled since the last `update`, whether it is to step."""
        self._stepped: set[int] = set()
        self._overflowed = False
        self._close: Any = lambda: None
        if modules_training_in(self._backend.root, [torch.bfloat16]):
            settings = dataclasses.replace(settings, dtype=torch.bfloat16)
        if enabled:
            self._open(settings)

    def _open(self, options: Options, told: Iterable[Hashable] = ()) -> None:
        """Build the guard, which will not say again what the user has been `told`."""
        self._parts = parts = LoopParts(self._backend, options, VOCABULARY)
        parts.run.warnings.update(told)
        parts.open(self._log_dir)
        alive = weakref.WeakMethod(self._follow_autocast)  # The scaler closes when the user lets go of it.
        self._recorder = LoopRecorder(parts, lambda: (follow := alive()) and follow())
        self._steps = self._recorder.steps
        self._guard_state, self._close = parts.run.guard_state, weakref.finalize(self, parts.stack.close)

    def _follow_autocast(self) -> None:
        """Take the dtype of an autocast block, unless the model has been called for training in an earlier one."""
        run = self._parts.run
        if not self._recorder.has_trained and (dtype := torch.get_autocast_dtype(run.device.type)) != run.options.dtype:
            state, close = self._parts.state_dict(), self._close
            self._open(dataclasses.replace(run.options, dtype=dtype), run.warnings)
            close()
            self._parts.load_state_dict(state)
            self._recorder.on_block()

    @property
    def _loss_scale(self) -> LossScale:
        return self._guard_state.progress[SHARED].scale

    @property
    def _scale(self) -> Tensor | None:
        """`GradScaler`'s private attribute, which loops read to log the scale, and assign to put a floor under it."""
        return self._steps.training.scaler.tensor if self._enabled else None

    @_scale.setter
    def _scale(self, scale: Tensor | None) -> None:
        if scale is not None and self._enabled:
            self._steps.training.updates.set_value(float(scale))

    def scale(self, outputs: Any) -> Any:
        """Return a loss, or each of several, times the loss scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            self._backend.check_device(self._parts.run.device, outputs)
            return self._recorder.scale(outputs)
        if not isinstance(outputs, Iterable):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        return (
            type(outputs)(map(self.scale, outputs)) if isinstance(outputs, (list, tuple)) else map(self.scale, outputs)
        )

    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscale the optimizer's gradients, and repair the step if it has failed. Under DDP this is a collective."""
        if not self._enabled:
            return
        if id(optimizer) in self._verdicts:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update().")
        self._parts.optimizers.check([optimizer])
        self._recorder.stop()
        training, before, after = self._steps.training, self._loss_scale, list[LossScale]()
        applies = self._steps.commit(optimizer, lambda _: after.append(self._loss_scale))
        if applies is None:
            applies = not training.scaler.overflowed(optimizer)
            self._overflowed |= not applies
        else:  # The scale moves in `update`, since other optimizers may have gradients that carry it.
            self._overflowed |= not applies and after[0].value < before.value
            training.updates.set_scale(after[0] if applies else before._replace(helps_down_to=after[0].helps_down_to))
        self._verdicts[id(optimizer)] = applies

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Call `unscale_` unless that has been done, and step the optimizer if its gradients are sound."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        if id(optimizer) in self._stepped:
            raise RuntimeError("step() has already been called since the last update().")
        if id(optimizer) not in self._verdicts:
            self.unscale_(optimizer)
        self._stepped.add(id(optimizer))
        if self._verdicts[id(optimizer)]:
            return optimizer.step(*args, **kwargs)
        if takes_found_inf(optimizer):  # GradScaler calls a fused optimizer all the same.
            count_as_stepped(optimizer)
        return None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Move the loss scale on, or set it to `new_scale`. Under DDP this may be a collective."""
        if not self._enabled:
            return
        updates = self._steps.training.updates
        if new_scale is not None:
            updates.set_value(float(new_scale))
        elif not self._verdicts:
            raise MisuseError("update() has nothing to go by. Call step(optimizer) first.")
        elif self._overflowed or any(self._verdicts.values()):
            updates.move_scale(overflowed=self._overflowed)
        self._verdicts, self._stepped, self._overflowed = {}, set(), False
        self._steps.between_windows()

    def get_scale(self) -> float:
        return self._loss_scale.value if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._loss_scale.growth_factor

    def get_backoff_factor(self) -> float:
        return self._loss_scale.backoff_factor

    def get_growth_interval(self) -> int:
        return self._loss_scale.growth_interval

    def set_growth_factor(self, new_factor: float) -> None:
        self._configure(growth_factor=new_factor)

    def set_backoff_factor(self, new_factor: float) -> None:
        self._configure(backoff_factor=new_factor)

    def set_growth_interval(self, new_interval: int) -> None:
        self._configure(growth_interval=new_interval)

    def _configure(self, **settings: Any) -> None:
        if not self._loss_scale.is_fixed:
            self._guard_state.progress[SHARED].scale = self._loss_scale._replace(**settings)

    def state_dict(self) -> dict[str, Any]:
        """Return `GradScaler`'s state, with the guard's own under one more key."""
        if not self._enabled:
            return {}
        # A GradScaler that loads the state of a run in bf16 needs a scale all the same.
        state = (Options().first_scale if self._loss_scale.is_fixed else self._loss_scale).to_record()
        return state | {CHECKPOINT_KEY: self._parts.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` returned, or a `GradScaler`'s state. Call it before loading the model's."""
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("The source state dict is empty, possibly because it was saved by a disabled scaler.")
        if CHECKPOINT_KEY in state_dict:
            self._parts.load_state_dict(state_dict[CHECKPOINT_KEY])
        self._configure(**{name: state_dict[name] for name in ("growth_factor", "backoff_factor", "growth_interval")})
        self._steps.training.updates.set_scale(self._loss_scale.resumed(state_dict))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Be pickled or copied as the `GradScaler` that has this state, since there is no model to guard then."""
        stock = torch.amp.GradScaler(self._backend.device.type, enabled=self._enabled)
        stock.load_state_dict(self.state_dict())
        return torch.amp.GradScaler, ("cpu",), stock.__getstate__()

    def close(self) -> None:
        """Take the plan off the model, finish the logs and print the summary. The results stay readable."""
        self._close()
