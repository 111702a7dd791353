"""What the monitors share, and how they and the precision plugin talk to each other."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_amp_guard._frontends import private
from lightning_amp_guard._incident import AmpGuardError, Incident
from lightning_amp_guard._monitors.range_log import Advisor
from lightning_amp_guard._report.listener import Update
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.repeats import Once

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


VOCABULARY = Vocabulary("the LightningModule", True, "GuardedPrecision(", "trainer.precision_plugin", "16-mixed")


class GuardPlugin:
    """The side of the precision plugin that monitors see. Test for it with `isinstance`."""

    @property
    def half_flop_share(self) -> float:
        """The share of a training step's matmul and convolution FLOPs that the plan leaves in 16 bits."""
        raise NotImplementedError

    @property
    def incidents(self) -> list[Incident]:
        raise NotImplementedError

    @property
    def advisor(self) -> Advisor | None:
        raise NotImplementedError


class Monitor(_Callback):
    """A callback that, under `guarded16`, also hears from the plugin. All ranks get these calls."""

    def __init__(self) -> None:
        self._warnings = Once()

    def idle_under_guard(self) -> list[str]:
        """Return the hooks of every training step that Lightning need not call. A subclass's own are kept."""
        hooks = {name: getattr(type(self), name) for name in _STEP_HOOKS}
        return [name for name, hook in hooks.items() if is_framework(hook.__module__)]

    def on_guard_update(self, trainer: Trainer, update: Update) -> None:
        """An optimizer step was applied or skipped."""

    def on_guard_replay(self, trainer: Trainer) -> None:
        """The current step is about to be audited or run again. Remove hooks and forget what they saw of it."""

    def on_guard_audit(self, trainer: Trainer, errors: Mapping[str, float], step: int) -> None:
        """An audit has measured how far each module's results lie from fp32's."""

    def on_guard_incident(self, trainer: Trainer, pl_module: LightningModule, incident: Incident, batch: Any) -> None:
        """A new incident, with the batch that provoked it if there is one. Recurrences are not announced."""


def monitors_of(trainer: Trainer) -> list[Monitor]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Monitor)]  # type: ignore[attr-defined]


class Monitors:
    """The listener that passes on what the guard does to a Trainer's monitors."""

    def __init__(self, model: LightningModule) -> None:
        self._model = model
        self._trainer = model.trainer
        self._starting: list[Callable[..., None]] = []
        self._ending: list[Callable[..., None]] = []
        self._counting: list[Callable[..., None]] = []

    @contextlib.contextmanager
    def driven(self) -> Iterator[None]:
        """A context in which the guard calls the monitors for each batch, which costs a tenth of Lightning's call."""
        with contextlib.ExitStack() as stack:
            for monitor in monitors_of(self._trainer):
                idle = monitor.idle_under_guard()
                self._starting += _own_hook(monitor, "on_train_batch_start", idle)
                self._ending += _own_hook(monitor, "on_train_batch_end", idle)
                self._counting += _own_hook(monitor, "on_guard_update", ["on_guard_update"])
                stack.enter_context(private.skip_idle_hooks(monitor, idle))
            yield

    def before_batch(self) -> None:
        for hook in self._starting:
            hook(self._trainer, self._model, None, None)

    def after_batch(self) -> None:
        for hook in self._ending:
            hook(self._trainer, self._model, None, None, None)

    def on_update(self, update: Update) -> None:
        for hook in self._counting:
            hook(self._trainer, update)

    def on_replay(self) -> None:
        for monitor in monitors_of(self._trainer):
            monitor.on_guard_replay(self._trainer)

    def on_audit(self, errors: Mapping[str, float], step: int) -> None:
        for monitor in monitors_of(self._trainer):
            monitor.on_guard_audit(self._trainer, errors, step)

    def on_incident(self, incident: Incident, batch: Any) -> None:
        # A detector that is set to raise goes last, so that the others have heard.
        for monitor in sorted(monitors_of(self._trainer), key=lambda monitor: hasattr(monitor, "on_fault")):
            monitor.on_guard_incident(self._trainer, self._model, incident, batch)


def _own_hook(monitor: Monitor, name: str, among: Collection[str]) -> list[Callable[..., None]]:
    """Return the monitor's hook of this name, if it is `among` these and has work to do under the guard."""
    hook = getattr(type(monitor), name)
    has_work = name in among and hook is not getattr(Monitor, name) and not hasattr(hook, "stock_only")
    return [getattr(monitor, name)] if has_work else []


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
            action, consequence = f"{type(self).__name__}.{hook.__name__}", "what this monitor reports may have gaps"
            self._warnings.tolerate(error, action, consequence)

    return cast(_Hook, call)
