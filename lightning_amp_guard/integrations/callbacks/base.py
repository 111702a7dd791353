"""What the monitors share, and how they and the precision plugin talk to each other."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_amp_guard.incident import AmpGuardError, Incident
from lightning_amp_guard.plan import Plan

if TYPE_CHECKING:
    _Callback = Callback
else:
    try:
        import pytorch_lightning
    except ImportError:
        _Callback = Callback
    else:

        class _Callback(Callback, pytorch_lightning.Callback):
            """Each of Lightning's two namespaces accepts only its own Callback class."""


_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


class Update(NamedTuple):
    """The final outcome of one optimizer step."""

    optimizer: int
    """Index into `trainer.optimizers`."""
    applied: bool
    scale_before: float
    scale_after: float


class Guard:
    """The side of the precision plugin that monitors see. Test for it with `isinstance`."""

    @property
    def training_plan(self) -> Plan:
        raise NotImplementedError

    @property
    def half_flop_share(self) -> float:
        """The share of a training step's matmul and convolution FLOPs that the plan leaves in 16 bits."""
        raise NotImplementedError

    def audit_soon(self) -> None:
        """Ask that the next step be compared with fp32. Every rank must make the same call."""
        raise NotImplementedError

    def request_promotion(self, peaks: Mapping[str, float]) -> None:
        """Ask that these modules, whose fp16 outputs reached these values, move to fp32 before the next step.

        Every rank must make the same call.
        """
        raise NotImplementedError


class Monitor(_Callback):
    """A callback that, under `guarded16`, also hears from the plugin. All ranks get these calls."""

    def idle_under_guard(self) -> list[str]:
        """The hooks of every training step that have nothing to do under `guarded16`. A subclass's own are kept."""
        hooks = {name: getattr(type(self), name) for name in _STEP_HOOKS}
        return [name for name, hook in hooks.items() if hook is getattr(Callback, name) or hasattr(hook, "stock_only")]

    def on_guard_update(self, trainer: Trainer, update: Update) -> None:
        """An optimizer step was applied or skipped."""

    def on_guard_replay(self, trainer: Trainer) -> None:
        """The current step is about to be run again. Remove hooks and forget what they saw of it."""

    def on_guard_incident(self, trainer: Trainer, pl_module: LightningModule, incident: Incident, batch: Any) -> None:
        """A new incident, with the batch that provoked it if there is one. Recurrences are not announced."""


_Hook = TypeVar("_Hook", bound=Callable[..., None])


def stock_only(hook: _Hook) -> _Hook:
    """Mark a hook that does nothing under `guarded16`, where the plugin does its work."""
    vars(hook)["stock_only"] = True
    return hook


def harmless(hook: _Hook) -> _Hook:
    """Turn a fault in one of a monitor's hooks into a single warning, so that it never ends the run."""

    @functools.wraps(hook)
    def call(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            hook(self, *args, **kwargs)
        except (AmpGuardError, Warning):  # A warning is raised only where the user has asked for that.
            raise
        except Exception as error:
            failed = vars(self).setdefault("_failed_hooks", set())
            if hook.__name__ not in failed:
                failed.add(hook.__name__)
                warnings.warn(
                    f"amp-guard: {type(self).__name__}.{hook.__name__} failed with {error!r}. Training goes on, "
                    "but what this monitor reports may have gaps.",
                    stacklevel=2,
                )

    return cast(_Hook, call)
