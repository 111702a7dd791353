"""What the monitors share, and how they and the precision plugin talk to each other."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_amp_guard._frontends.loggers import board_of
from lightning_amp_guard._incident import AmpGuardError, Incident
from lightning_amp_guard._monitors.range_log import RangeLog
from lightning_amp_guard._monitors.scale_log import ScaleLog
from lightning_amp_guard._report.listener import Update
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.pickling import PickledAsState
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


class Monitor(_Callback):
    """A callback that, under `guarded16`, also hears from the plugin. All ranks get these calls."""

    def __init__(self) -> None:
        self._warnings = Once()

    def on_guard_batch_start(self, trainer: Trainer, step: int) -> None:
        """Takes the place of `on_train_batch_start`, unless a subclass has its own. `step` is the `global_step`."""

    def on_guard_update(self, update: Update, step: int) -> None:
        """An optimizer step was applied or skipped, in the batch that began at this `global_step`."""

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
        self._model, self._trainer, self._step = model, model.trainer, 0
        self._all: list[Monitor] = []
        self._starting: list[Monitor] = []
        self._ending: list[Callable[..., None]] = []

    def drive(self, stack: contextlib.ExitStack) -> None:
        """Until `stack` closes, the guard calls the monitors for each batch, at a tenth of Lightning's cost."""
        self._all = monitors_of(self._trainer)
        for monitor in self._all:
            idle = [name for name in _STEP_HOOKS if is_framework(getattr(type(monitor), name).__module__)]
            if "on_train_batch_start" in idle:
                self._starting.append(monitor)
            if "on_train_batch_end" in idle:
                self._ending.append(monitor.on_train_batch_end)
            # Lightning passes over a hook that is None, and enters its profiler for any other, even an empty one.
            stack.enter_context(patched(monitor, **dict.fromkeys(idle)))

    def before_batch(self, step: int) -> None:
        self._step = step
        for monitor in self._starting:
            monitor.on_guard_batch_start(self._trainer, step)

    def after_batch(self) -> None:
        for hook in self._ending:
            hook(self._trainer, self._model, None, None, None)

    def on_update(self, update: Update) -> None:
        for monitor in self._all:
            monitor.on_guard_update(update, self._step)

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


_Hook = TypeVar("_Hook", bound=Callable[..., None])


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


class ChartingMonitor(PickledAsState, Monitor):
    """A monitor whose state is one log, which it charts and keeps in checkpoints."""

    _log: RangeLog | ScaleLog
    _start_afresh: Callable[[], None]
    """Replaces the log by an empty one."""

    @harmless
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            if trainer.global_step == 0:  # A checkpoint is loaded after this.
                self._start_afresh()
            board_of(trainer).layout()

    def state_dict(self) -> dict[str, Any]:
        return self._log.state_dict()

    @harmless
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._log.load_state_dict(state_dict)
