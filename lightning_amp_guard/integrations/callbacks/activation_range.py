"""`ActivationRangeMonitor`."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_amp_guard.base import checks as options
from lightning_amp_guard.incident import Incident, figure, listing, module_name
from lightning_amp_guard.integrations.callbacks.base import Guard, Monitor, harmless
from lightning_amp_guard.plan import check_version
from lightning_amp_guard.plan.paths import parent_of
from lightning_amp_guard.ranges.hooks import RangeHooks
from lightning_amp_guard.ranges.metric import ModuleRange, RangeMetric, Sample, read_sample
from lightning_amp_guard.ranges.recorder import blank
from lightning_amp_guard.report import board
from lightning_amp_guard.report.range_charts import RangeCharts

STATE_VERSION = 1
LONGEST_DEFAULT_INTERVAL = 200

_log = logging.getLogger("lightning_amp_guard")


class ActivationRangeMonitor(Monitor):
    """On sampled steps, measures how near each module's outputs and their gradients come to fp16's limits.

    A module that is running out of headroom moves to fp32 under `guarded16`, and is named in a warning otherwise.

    Args:
        every_n_steps: Optimizer steps between samples. By default the samples start dense, when ranges change
            fastest, and thin out to one in 200 steps.
        min_headroom_bits: Flag a module whose largest output cannot double this many times. 0 flags only what is
            already past fp16's limit.
        top_k: How many of the modules most at risk get charts and histograms of their own.
        eager_samples: Run sampled steps uncompiled, so as to see inside `torch.compile`d code. Those steps then
            round as eager code does, and take its time and memory.
    """

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        min_headroom_bits: float = 1.0,
        top_k: int = 5,
        eager_samples: bool = False,
    ) -> None:
        if every_n_steps is not None:
            options.whole_number("every_n_steps", every_n_steps, least=1)
        self.every_n_steps = every_n_steps
        self.min_headroom_bits = options.non_negative("min_headroom_bits", min_headroom_bits)
        self.top_k = options.whole_number("top_k", top_k, least=0)
        self.eager_samples = options.flag("eager_samples", eager_samples)
        self._hooks: RangeHooks | None = None
        self._metric: RangeMetric | None = None
        self._step = 0
        self._start_afresh()

    def _start_afresh(self) -> None:
        # Step 0 is when a compiled function gets traced, and it should find no hooks on the modules that it calls.
        self._due: int = 1 if self.every_n_steps is None else 0
        self._ranges: dict[str, ModuleRange] = {}
        self._flagged: dict[str, int] = {}
        self._suspected: set[str] = set()
        self._request: dict[str, float] = {}
        self._charts = RangeCharts(self.top_k)
        self._resumed = False
        self._told_of_blindness = False

    @property
    def ranges(self) -> Mapping[str, ModuleRange]:
        """The latest sample, by module path. A module that only hands on another's output is not listed."""
        return self._ranges

    @property
    def flagged(self) -> Mapping[str, int]:
        """The modules that were found short of headroom, each with the step at which it was."""
        return dict(self._flagged)

    @harmless
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._metric = None
            if trainer.global_step == 0:  # A checkpoint is loaded after this.
                self._start_afresh()
            board.layout(trainer)

    @harmless
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._request:
            # A checkpoint can fall between the request and the step before which the plugin acts on it.
            request, self._request = self._request, {}
            if self._resumed and isinstance(trainer.precision_plugin, Guard):
                trainer.precision_plugin.request_promotion(request)
        if trainer.global_step >= self._due:
            self._unhook()
            self._step = trainer.global_step
            self._hooks = RangeHooks(pl_module, _exposed_dtypes(trainer), eager=self.eager_samples)

    @harmless
    def on_guard_replay(self, trainer: Trainer) -> None:
        self._unhook()  # The sample stays due, so the next batch gives it.

    @harmless
    def on_guard_incident(self, trainer: Trainer, pl_module: LightningModule, incident: Incident, batch: Any) -> None:
        if incident.repaired and incident.stage == "train":
            self._charts.mark_repair(incident)
            self._due = min(self._due, incident.step + 1)

    @harmless
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        hooks = self._hooks
        if hooks is None:
            return
        self._unhook()
        step = self._step
        if self.every_n_steps is None:
            self._due = step + min(max(step // 2, 1), LONGEST_DEFAULT_INTERVAL)
        else:
            self._due = (step // self.every_n_steps + 1) * self.every_n_steps
        sample = self._collect(trainer, hooks)
        self._ranges = sample.modules
        # All ranks have the same sample. They act on it before anything that can fail on one rank alone.
        self._flag(trainer, dict(zip(hooks.paths, hooks.modules, strict=True)))
        self._suspect(trainer)
        self._charts.add(trainer, sample, step)
        if hooks.error is not None:
            raise hooks.error
        if not sample.modules and not self._told_of_blindness and trainer.is_global_zero:
            self._told_of_blindness = True
            _log.info(
                "amp-guard: ActivationRangeMonitor saw no module's output. If the model is compiled, "
                "ActivationRangeMonitor(eager_samples=True) looks inside it."
            )

    @harmless
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unhook()  # A module that returns -1 from on_train_batch_start gets no on_train_batch_end.

    @harmless
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metric = None
        self._charts.draw(trainer, trainer.global_step)

    @harmless
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._unhook()
        self._charts.draw(trainer, trainer.global_step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "due": self._due,
            "flagged": dict(self._flagged),
            "suspected": sorted(self._suspected),
            "request": dict(self._request),
            "charts": self._charts.state_dict(),
        }

    @harmless
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict.get("version"), STATE_VERSION, "ActivationRangeMonitor's state")
        self._due, self._flagged = state_dict["due"], state_dict["flagged"]
        self._suspected = set(state_dict["suspected"])
        self._request, self._resumed = state_dict["request"], True
        self._charts.load_state_dict(state_dict["charts"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hooks": None, "_metric": None}

    def _unhook(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.remove()

    def _collect(self, trainer: Trainer, hooks: RangeHooks) -> Sample:
        device, channels = trainer.strategy.root_device, 2 * len(hooks.paths)
        try:
            summary = hooks.recorder.summarize(device)
        except Exception as error:
            # The other ranks are about to wait for this one.
            hooks.error, summary = error, blank(channels, device)
        if self._metric is None or len(self._metric.highs) != channels:
            self._metric = RangeMetric(channels, device, distributed=trainer.world_size > 1)
        self._metric.reset()
        self._metric.update(*summary)
        return read_sample(self._metric.compute(), hooks.paths, scaled=_exposed_dtypes(trainer) == (torch.float16,))

    def _suspect(self, trainer: Trainer) -> None:
        """An output that is not finite in a step that did not fail may be an overflow that something later hides."""
        paths = {
            path for path, entry in self._ranges.items() if entry.activation.exposed and not entry.activation.finite
        }
        if paths - self._suspected and isinstance(trainer.precision_plugin, Guard):
            self._suspected |= paths
            trainer.precision_plugin.audit_soon()

    def _flag(self, trainer: Trainer, modules: Mapping[str, nn.Module]) -> None:
        short = {
            path: entry.activation.peak
            for path, entry in self._ranges.items()
            if entry.activation.exposed
            and entry.activation.finite
            and entry.activation.headroom < self.min_headroom_bits
        }
        peaks = {path: peak for path, peak in _origins(short, modules).items() if path not in self._flagged}
        if not peaks:
            return
        self._flagged |= dict.fromkeys(peaks, self._step)
        if isinstance(trainer.precision_plugin, Guard):
            self._request, self._resumed = peaks, False
            trainer.precision_plugin.request_promotion(peaks)
        elif trainer.is_global_zero:
            worst = sorted(peaks, key=peaks.__getitem__, reverse=True)
            outputs = listing(f"{module_name(path)} ({figure(peaks[path])})" for path in worst)
            warnings.warn(
                f"amp-guard, step {self._step}: little or no fp16 headroom is left in the output of {outputs}; fp16 "
                'ends at 65504. In fp16, train with precision="guarded16", which moves such modules to fp32.',
                stacklevel=2,
            )


def _exposed_dtypes(trainer: Trainer) -> tuple[torch.dtype, ...]:
    """The dtypes of the tensors that are in fp16, or would be if this run were under fp16 autocast."""
    precision = str(trainer.precision)
    if isinstance(trainer.precision_plugin, Guard) or precision.startswith("16"):
        return (torch.float16,)
    if precision.startswith("bf16"):
        return (torch.float16, torch.bfloat16)
    return (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _origins(peaks: Mapping[str, float], modules: Mapping[str, nn.Module]) -> dict[str, float]:
    """Leave out the modules whose output may be large only because another's is. A later sample tells if not."""
    enclosing = set()
    for path in peaks:
        while path:
            path = parent_of(path)
            enclosing.add(path)
    inner = {path: peak for path, peak in peaks.items() if path not in enclosing}
    weighted = {path for path in inner if next(modules[path].parameters(), None) is not None}
    # Dropout enlarges what it lets through.
    explained = 2 * max((inner[path] for path in weighted), default=0.0)
    return {path: peak for path, peak in inner.items() if path in weighted or peak > explained}
