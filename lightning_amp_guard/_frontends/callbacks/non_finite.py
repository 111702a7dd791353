"""Finding the first non-finite tensor that mattered."""

from __future__ import annotations

import contextlib
import math
import warnings
from dataclasses import replace
from typing import Any, Literal, TypeGuard

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard import _migrations
from lightning_amp_guard._diagnosis.finding import Fault, PrecisionFault, Undiagnosed
from lightning_amp_guard._frontends.callbacks.base import VOCABULARY, Monitor, Monitors, ranks_of, view_of
from lightning_amp_guard._frontends.callbacks.stock_watch import StockWatch
from lightning_amp_guard._frontends.loggers import board_of, folder_of
from lightning_amp_guard._frontends.trainer.plugin import GuardedMixin
from lightning_amp_guard._incident import Action, AmpGuardError, Incident, listing
from lightning_amp_guard._monitors.monitoring import harmless
from lightning_amp_guard._report.incident_log import IncidentLog, save_batch
from lightning_amp_guard._report.listener import log
from lightning_amp_guard._report.wording import Wording
from lightning_amp_guard._run.decision import Raise, decide_observed
from lightning_amp_guard._utils import checks
from lightning_amp_guard._utils.errors import ignoring, is_interrupt
from lightning_amp_guard._utils.pickling import PickledAsState, public
from lightning_amp_guard._utils.tensors import read


@public
class NonFiniteDetector(PickledAsState, Monitor):
    """Reports where a training step first turned non-finite: the module, the op and the line.

    It stays quiet about masks of -inf and about a loss scale that is merely too high. Under `guarded16` the plugin
    does the finding, and this callback keeps the record. Each incident is written as it happens, to the loggers and to
    `amp_guard/incidents.jsonl` in the log folder. It also warns of a logged metric that ends an epoch as NaN or inf.

    Without the guard it repairs nothing, adds one host read to each update, and does not watch evaluation. After eight
    failures it diagnoses only the 16th, the 32nd and so on. In one process it also explains a dtype error before the
    exception goes up. Under DDP each rank reports its own faults, and those in the backward pass only once the scale is
    down to 1. Under FSDP or DeepSpeed it reports the symptom with no replay.

    Attributes:
        incidents: What it has found.

    Args:
        on_fault: Whether to warn or to raise `AmpGuardError`. Under `guarded16`, only a fault that was not repaired
            raises.
        save_batch: Also save the batch that provoked an incident, in the log folder. Each rank saves its own.
    """

    _migrate = _migrations.non_finite_detector

    def __init__(self, *, on_fault: Literal["warn", "raise"] = "warn", save_batch: bool = False) -> None:
        super().__init__()
        self.save_batch = checks.flag("save_batch", save_batch)
        if on_fault not in ("warn", "raise"):
            raise ValueError(
                f"on_fault must be 'warn' or 'raise', got {on_fault!r}. Repairs take precision='guarded16'."
            )
        self.on_fault = on_fault
        self.incidents: list[Incident] = []
        """What this callback found by itself, under a precision other than `guarded16`."""
        self._earlier = 0
        """How many of those are from earlier runs."""
        self._watch: StockWatch | None = None
        self._named: set[str] = set()
        self._explained = False
        self._shared_folder: str | None = None
        self._log = IncidentLog()

    @property
    def _stops(self) -> bool:
        """Whether a fault that has not been repaired ends the run."""
        return isinstance(decide_observed("optional", self.on_fault), Raise)

    def _options_and_state(self) -> _migrations.Upgraded:
        return {"on_fault": self.on_fault, "save_batch": self.save_batch}, {"incidents": self.incidents}

    def _rebuild(self, options: dict[str, Any], state: dict[str, Any]) -> None:
        NonFiniteDetector.__init__(self, **options)
        self.incidents = list(state["incidents"])

    @harmless
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._shared_folder = None
        if stage == "fit":
            self._log, self._earlier = IncidentLog(), len(self.incidents)
        if self.save_batch:
            # Only rank 0 knows which version_N the logger took, and an incident is no time for a collective.
            self._shared_folder = ranks_of(trainer).broadcast(self._folder(trainer) if trainer.is_global_zero else "")

    @harmless
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._watch = None if isinstance(trainer.precision_plugin, GuardedMixin) else StockWatch(pl_module)

    @harmless
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._watch is not None:
            self._watch.begin_batch(batch, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._watch is not None:
            self._watch.note_loss(loss)

    @harmless
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """In a stock run, check the window, and report a fault that has not been reported before."""
        found = self._watch and self._watch.check(optimizer)
        if not found:
            return
        fault, batch = found
        incident = self._incident(trainer, fault, "raised" if self._stops else "reported")
        if any(replace(incident, step=0).headline == replace(other, step=0).headline for other in self._found()):
            return
        self.incidents.append(incident)
        Monitors(pl_module).on_incident(incident, batch)
        warnings.warn(str(incident), stacklevel=2)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """In a stock run, say so if the exception is a dtype error that fp32 would not have."""
        watch, self._watch = self._watch, None
        if watch is not None:
            with ignoring(Exception), contextlib.closing(watch):  # Nothing may take the place of `exception`.
                if _may_stem_from_dtype(exception) and (found := watch.explain(exception)):
                    self.incidents.append(incident := self._incident(trainer, found[0], "reported"))
                    log.warning("%s", incident)
                    self._write(trainer, incident, found[1])
        super().on_exception(trainer, pl_module, exception)

    def _found(self) -> list[Incident]:
        return self.incidents[self._earlier :]

    def _incident(self, trainer: Trainer, fault: Fault, action: Action) -> Incident:
        """Return the incident for a fault of a stock run, which says whether the guard could repair it."""
        view, outcome = view_of(trainer), []
        if isinstance(fault, PrecisionFault):
            outcome.append(f"{view.guarded_precision} can repair this")
        elif not isinstance(fault, Undiagnosed):
            outcome.append("no precision can mend this")
        wording = Wording(view.model, VOCABULARY, torch.bfloat16 if view.dtype == "bf16" else torch.float16)
        return wording.incident(fault, action, outcome, step=view.step, stage="train")

    def on_guard_incident(self, trainer: Trainer, pl_module: LightningModule, incident: Incident, batch: Any) -> None:
        """Log an incident, and raise if it is not repaired and this detector is to stop the run."""
        self._write(trainer, incident, batch)
        self._explained |= (incident.op or "").endswith("_epoch_end()") and incident.cause == "overflow"
        if not incident.repaired:
            self._explained |= incident.action == "reported"
            if self._stops:
                raise AmpGuardError(incident)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A callback's on_train_epoch_end runs before the module's.
        self._check_metrics(trainer, "train", trainer.current_epoch - 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is not None:
            self._watch.close()
        self._watch = None
        self._check_metrics(trainer, "train", trainer.current_epoch - 1)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is not None and not trainer.sanity_checking:  # So that validation is not blamed for them.
            self._check_metrics(trainer, "train", trainer.current_epoch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._check_metrics(trainer, "validation", trainer.current_epoch)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_metrics(trainer, "test", trainer.current_epoch)

    @harmless
    def _write(self, trainer: Trainer, incident: Incident, batch: Any) -> None:
        """Save this rank's batch if that is wanted, and on rank 0 log the incident."""
        board, batch_file = board_of(trainer), None
        if self.save_batch and batch is not None:
            with board.tolerating("the file for the failing batch"):
                stem = f"batch-step{incident.step}-rank{trainer.global_rank}"
                batch_file = save_batch(self._folder(trainer), stem, batch)
        if trainer.is_global_zero:
            self._log.write(board, self._folder(trainer), incident, batch_file)

    def _folder(self, trainer: Trainer) -> str:
        return self._shared_folder or folder_of(trainer.logger) or trainer.default_root_dir

    @harmless
    def _check_metrics(self, trainer: Trainer, stage: str, epoch: int) -> None:
        """Name the metrics that are not finite although no step has been blamed."""
        logged = {name: torch.as_tensor(value) for name, value in trainer.callback_metrics.items()}
        metrics = {name: value for name, value in logged.items() if name not in self._named and value.numel() == 1}
        values = read([value.float() for value in metrics.values()], trainer.strategy.root_device)
        names = [name for name, value in zip(metrics, values, strict=True) if not math.isfinite(value)]
        self._named.update(names)
        if not names or self._explained or not trainer.is_global_zero:
            return
        view, when = view_of(trainer), f"epoch {max(epoch, 0)}" + ("" if stage == "train" else f" ({stage})")
        if view.dtype not in ("fp16", "bf16"):
            advice = f". The run is in {view.dtype}, so check the data and how it is computed."
        elif stage != "train" and view.handle is None:
            advice = f". NonFiniteDetector checks training steps only; {view.guarded_precision} checks these too."
        else:
            advice = (
                f", and no step was found at fault. If an epoch-end hook computes it from {view.dtype} outputs, call "
                ".float() on them first."
            )
        warnings.warn(f"amp-guard: {listing(map(repr, names))} ended {when} as NaN or inf{advice}", stacklevel=2)


def _may_stem_from_dtype(error: BaseException) -> TypeGuard[Exception]:
    """Return whether it is worth a replay, and safe, to find out."""
    others = (AmpGuardError, Warning, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError)
    return isinstance(error, Exception) and not isinstance(error, others) and not is_interrupt(error)
