"""Sampling the ranges of a run on a thinning schedule, and acting on what the samples show."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._incident import Incident, figure, listing, module_name
from lightning_amp_guard._monitors.board import Board
from lightning_amp_guard._monitors.charts import ErrorCharts, RangeCharts
from lightning_amp_guard._monitors.hooks import RangeHooks
from lightning_amp_guard._monitors.recorder import ModuleRange, Range, RangeMetric, Sample, blank, read_sample
from lightning_amp_guard._monitors.view import Advisor
from lightning_amp_guard._plan.paths import parent_of
from lightning_amp_guard._utils.checks import check_version
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.repeats import Once

STATE_VERSION = 1
LONGEST_DEFAULT_INTERVAL = 200


@dataclass(eq=False)
class RangeLog:
    """Decides which steps are sampled, charts them, and flags the modules that are short of headroom.

    `root` is the name of the root module. `ActivationRangeMonitor` explains the other arguments.
    """

    root: str
    every_n_steps: int | None = None
    min_headroom_bits: float = 1.0
    top_k: int = 5
    eager: bool = False

    def __post_init__(self) -> None:
        self.ranges: dict[str, ModuleRange] = {}
        self.flagged: dict[str, int] = {}
        self.told = Once()
        self.compiled: Sequence[nn.Module] = ()
        """As for `RangeHooks`."""
        self._hooks: RangeHooks | None = None
        self._metric: RangeMetric | None = None
        self._earlier: Sample | None = None
        self._scaled = True
        self._step = 0
        # Step 0 is when a compiled function gets traced, and it should find no hooks on the modules that it calls.
        self._due: int = 1 if self.every_n_steps is None else 0
        self._suspected: set[str] = set()
        self._request: dict[str, float] = {}
        self._resumed = False
        self._charts = RangeCharts(self.top_k, self.root)
        self.errors = ErrorCharts(self.top_k, self.root)

    @property
    def is_sampling(self) -> bool:
        return self._hooks is not None

    def is_due(self, step: int) -> bool:
        """Return whether `begin` has anything to do."""
        return step >= self._due or bool(self._request)

    def begin(self, model: nn.Module, step: int, exposed: tuple[torch.dtype, ...], advisor: Advisor | None) -> None:
        """Hook the model if a sample is due. Call it before each training batch.

        `exposed` are the dtypes that fp16's limits would apply to.
        """
        # A checkpoint can fall between a request and the step in which the guard acts on it.
        request, self._request = self._request, {}
        if request and self._resumed and advisor is not None:
            advisor.request_promotion(request)
        if step >= self._due:
            self.unhook()
            self._step, self._scaled = step, exposed == (torch.float16,)
            self._hooks = RangeHooks(model, exposed, eager=self.eager, earlier=self._earlier, compiled=self.compiled)

    def end(
        self, out: Board, device: torch.device, advisor: Advisor | None, world_size: int, process_group: Any = None
    ) -> None:
        """Chart the sample and act on it. Call it after each training batch. For a sampled one it is a collective."""
        hooks, step, every = self._hooks, self._step, self.every_n_steps
        if hooks is None:
            return
        self.unhook()
        self._due = (step // every + 1) * every if every else step + min(max(step // 2, 1), LONGEST_DEFAULT_INTERVAL)
        sample = self._collect(hooks, device, world_size, process_group)
        self.ranges, self._earlier = sample.modules, sample
        # All ranks have the same sample. They act on it before anything that can fail on one rank alone.
        outputs = {path: entry.activation for path, entry in self.ranges.items() if entry.activation.exposed}
        finite = {path: output for path, output in outputs.items() if output.finite}
        self._flag(finite, hooks, advisor, out.speaks)
        self._suspect(outputs.keys() - finite.keys(), advisor)
        self._charts.add(out, sample, step)
        if hooks.error is not None:
            raise hooks.error

    def unhook(self) -> None:
        """Give up a sample that is under way. It stays due, so the next batch gives it."""
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.remove()

    def mark_repair(self, incident: Incident) -> None:
        """Mark a repair in the charts, and sample the next step in full."""
        self._charts.mark_repair(incident)
        self._due, self._earlier = min(self._due, incident.step + 1), None

    def finish(self, out: Board, step: int) -> None:
        """Remove the hooks and write the charts that are still pending."""
        self.unhook()
        self._metric = self._earlier = None
        self._charts.draw(out, step)
        self.errors.finish(out, step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "due": self._due,
            "flagged": dict(self.flagged),
            "suspected": sorted(self._suspected),
            "request": dict(self._request),
            "charts": self._charts.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state.get("version"), STATE_VERSION, "ActivationRangeMonitor's state")
        self._due, self.flagged, self._suspected = state["due"], dict(state["flagged"]), set(state["suspected"])
        self._request, self._resumed = state["request"], True
        self._charts.load_state_dict(state["charts"])

    def _collect(self, hooks: RangeHooks, device: torch.device, world_size: int, process_group: Any) -> Sample:
        """Return what the hooks recorded, reduced over all ranks. A collective."""
        channels = 2 * len(hooks.paths)
        try:
            summary = hooks.recorder.summarize(device)
        except Exception as error:
            raise_if_interrupt(error)
            # The other ranks are about to wait for this one.
            hooks.error, summary = error, blank(channels, device)
        if self._metric is None or len(self._metric.highs) != channels:
            self._metric = RangeMetric(channels, device, distributed=world_size > 1, group=process_group)
        self._metric.reset()
        self._metric.update(*summary)
        return read_sample(
            self._metric.compute(), hooks.paths, scaled=self._scaled, earlier=self._earlier, detailed=hooks.detailed
        )

    def _suspect(self, paths: set[str], advisor: Advisor | None) -> None:
        """Ask for an audit if an output is newly non-finite. It may be an overflow that something later hides."""
        if paths - self._suspected and advisor is not None:
            self._suspected |= paths
            advisor.audit_soon()

    def _flag(self, outputs: Mapping[str, Range], hooks: RangeHooks, advisor: Advisor | None, speaks: bool) -> None:
        """Ask the guard to promote the modules that are newly short of headroom, or warn if there is no guard."""
        short = {path: output.peak for path, output in outputs.items() if output.headroom < self.min_headroom_bits}
        peaks = {path: peak for path, peak in _origins(short, hooks.modules).items() if path not in self.flagged}
        if not peaks:
            return
        self.flagged |= dict.fromkeys(peaks, self._step)
        if advisor is not None:
            self._request, self._resumed = peaks, False
            advisor.request_promotion(peaks)
        elif speaks:
            worst = sorted(peaks, key=peaks.__getitem__, reverse=True)
            names = listing(f"{module_name(path, f'the {self.root}')} ({figure(peaks[path])})" for path in worst)
            warnings.warn(
                f"amp-guard, step {self._step}: little or no fp16 headroom is left in the output of {names}; fp16 "
                'ends at 65504. In fp16, train with precision="guarded16", which moves such modules to fp32.',
                stacklevel=2,
            )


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
