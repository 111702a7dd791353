"""What the monitors share, and how they and the precision plugin talk to each other."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._distributed.wrappers import Foreign
from lightning_amp_guard._frontends.loggers import board_of, folder_of
from lightning_amp_guard._incident import Incident
from lightning_amp_guard._monitors.monitoring import Monitoring, harmless
from lightning_amp_guard._monitors.range_log import RangeLog
from lightning_amp_guard._monitors.scale_log import ScaleLog
from lightning_amp_guard._monitors.view import RunView
from lightning_amp_guard._report.listener import log
from lightning_amp_guard._report.run_report import RunReport
from lightning_amp_guard._report.wording import Vocabulary
from lightning_amp_guard._run.guard_state import Results
from lightning_amp_guard._utils.formats import HALF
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

_DTYPES = {"16": "fp16", "bf16": "bf16", "64": "fp64"}

VOCABULARY = Vocabulary("the LightningModule", True, "GuardedPrecision(", "trainer.precision_plugin", "16-mixed")


class Monitor(_Callback):
    """A callback that, under `guarded16`, also hears from the plugin. In a stock run the last one reports."""

    def __init__(self) -> None:
        self._warnings = Once()
        self._report_is_due = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_is_due = not isinstance(trainer.precision_plugin, Results)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._report(trainer)

    def _found(self) -> Sequence[Incident] | None:
        """Return the faults that it has found in a stock run, or None if it looks for none."""
        return None

    def _report(self, trainer: Trainer) -> None:
        due, self._report_is_due = self._report_is_due, False
        is_last = due and not any(monitor._report_is_due for monitor in monitors_of(trainer))
        if is_last and trainer.is_global_zero:
            with self._warnings.tolerating("the report", "this run has none"):
                Monitors(trainer.lightning_module).report()

    def on_guard_incident(self, trainer: Trainer, pl_module: LightningModule, incident: Incident, batch: Any) -> None:
        """All ranks get each new incident, with the batch that provoked it if there is one."""


class ChartingMonitor(PickledAsState, Monitor):
    """A monitor whose state is one log, which it charts and keeps in checkpoints.

    In a stock run its own hooks feed the log. In a guarded one `Monitors` does.
    """

    _log: RangeLog | ScaleLog
    _start_afresh: Callable[[], None]
    """Replaces the log by an empty one."""

    @harmless
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            if trainer.global_step == 0:  # A checkpoint is loaded after this.
                self._start_afresh()
            board_of(trainer).layout()

    @harmless
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer)

    @harmless
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(trainer)
        super().on_exception(trainer, pl_module, exception)

    def state_dict(self) -> dict[str, Any]:
        return self._log.state_dict()

    @harmless
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._log.load_state_dict(state_dict)

    def _finish(self, trainer: Trainer) -> None:
        self._log.finish(view_of(trainer))


def monitors_of(trainer: Trainer) -> list[Monitor]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Monitor)]  # type: ignore[attr-defined]


class Monitors(Monitoring):
    """The listener that passes on what the guard does to a Trainer's monitors."""

    def __init__(self, model: LightningModule) -> None:
        self._model, self._trainer = model, model.trainer
        logs = [monitor._log for monitor in monitors_of(self._trainer) if isinstance(monitor, ChartingMonitor)]
        super().__init__(
            [log for log in logs if isinstance(log, RangeLog)], [log for log in logs if isinstance(log, ScaleLog)]
        )

    def view(self) -> RunView:
        return view_of(self._trainer)

    def folder(self) -> str | None:
        """A healthy run that has no logger, and was given no folder, leaves the working directory alone."""
        trainer = self._trainer
        wanted = trainer.loggers or trainer.default_root_dir != os.getcwd() or self.view().incidents
        return (folder_of(trainer.logger) or trainer.default_root_dir) if wanted else None

    @property
    def unsampled(self) -> list[RangeLog]:
        """The logs of ranges that have had no sample, and have none under way."""
        return [ranges for ranges in self._ranges if ranges.hooks is None and not ranges.extremes.samples]

    def stop_recording(self) -> None:
        """A stock run's step is about to be replayed. Its sample is kept, since every step may fail as it has."""
        for ranges in self._ranges:
            ranges.stop_recording()

    def report(self) -> None:
        """Write the report of a stock run, and print its line."""
        histories = (scales.history for scales in self._scales)
        updates = next(((sum(one.applied.values()), sum(one.skipped.values())) for one in histories), None)
        report = RunReport(self.view(), VOCABULARY.root, self.extremes(), updates)
        log.warning("amp-guard: %s; %s", report.headline(), report.publish(self.folder()))

    def drive(self, stack: contextlib.ExitStack) -> None:
        """Until `stack` closes, switch off the hooks that the monitors need in each batch of a stock run only."""
        for monitor in monitors_of(self._trainer):
            idle = [name for name in _STEP_HOOKS if is_framework(getattr(type(monitor), name).__module__)]
            # Lightning passes over a hook that is None, and enters its profiler for any other, even an empty one.
            stack.enter_context(patched(monitor, **dict.fromkeys(idle)))

    def on_incident(self, incident: Incident, batch: Any) -> None:
        super().on_incident(incident, batch)
        for monitor in monitors_of(self._trainer):
            monitor.on_guard_incident(self._trainer, self._model, incident, batch)


def ranks_of(trainer: Trainer) -> Ranks:
    """Return a Trainer's processes, for a monitor, which leaves the model's wrapper alone."""
    wrapper = None if isinstance(trainer.model, DistributedDataParallel) else Foreign()
    return Ranks.of(trainer.world_size, trainer.strategy.root_device, wrapper)


def view_of(trainer: Trainer) -> RunView:
    """Return a Trainer's run, guarded or stock, as it stands."""
    plugin: Any = trainer.precision_plugin
    device = trainer.strategy.root_device

    def all_reduce(tensor: torch.Tensor, operation: Any) -> torch.Tensor:
        return ranks_of(trainer).all_reduce(tensor, operation)

    view = RunView(
        board_of(trainer), trainer.lightning_module, device, trainer.global_step, all_reduce, len(trainer.optimizers)
    )
    view = view._replace(dtype=_DTYPES.get(str(trainer.precision).partition("-")[0], "fp32"))
    if isinstance(trainer.precision_plugin, Results):
        return view._replace(
            handle=VOCABULARY.handle,
            advisor=plugin.advisor,
            half_flop_share=plugin.half_flop_share,
            incidents=plugin.incidents,
        )
    found = [incidents for monitor in monitors_of(trainer) if (incidents := monitor._found()) is not None]
    view = view._replace(detects=bool(found), incidents=found[0] if found else ())
    if view.dtype == "fp16":
        return view
    return view._replace(exposed=HALF if view.dtype == "bf16" else (*HALF, torch.float32, torch.float64))
