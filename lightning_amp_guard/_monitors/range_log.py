"""Sampling the ranges of a run on a thinning schedule, and acting on what the samples show."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._incident import Incident, figure, listing, module_name
from lightning_amp_guard._monitors.charts import ErrorCharts, RangeCharts
from lightning_amp_guard._monitors.extremes import Extremes
from lightning_amp_guard._monitors.hooks import RangeHooks
from lightning_amp_guard._monitors.recorder import ModuleRange, Range, RangeMetric, Sample, blank, read_sample
from lightning_amp_guard._monitors.view import Advisor, RunView
from lightning_amp_guard._plan.paths import ancestors_of
from lightning_amp_guard._utils.checks import check_version
from lightning_amp_guard._utils.errors import raise_if_interrupt

STATE_VERSION = 1
LONGEST_DEFAULT_INTERVAL = 200


@dataclass(eq=False)
class RangeLog:
    """Decides which steps are sampled, charts them, and flags the modules that are short of headroom.

    `root` is the name of the root module, and `if_blind` is logged once if a sample sees no module's output.
    `ActivationRangeMonitor` explains the other arguments.
    """

    root: str
    every_n_steps: int | None = None
    min_headroom_bits: float = 1.0
    top_k: int = 5
    eager: bool = False
    if_blind: str = ""

    def __post_init__(self) -> None:
        self.ranges: dict[str, ModuleRange] = {}
        self.flagged: dict[str, int] = {}
        self.compiled: Sequence[nn.Module] = ()
        """As for `RangeHooks`."""
        self.hooks: RangeHooks | None = None
        """The hooks of the sample in progress."""
        self._earlier: Sample | None = None
        self._step = 0
        # Step 0 is when a compiled function gets traced, and it should find no hooks on the modules that it calls.
        self.due: int = 1 if self.every_n_steps is None else 0
        """The next step to sample."""
        self._suspected: set[str] = set()
        self.request: dict[str, float] = {}
        """The promotions that the guard has been asked for, until the next step begins."""
        self._resumed = False
        self._charts = RangeCharts(self.top_k, self.root)
        self.errors = ErrorCharts(self.top_k, self.root)
        self.extremes = Extremes()

    def begin(self, view: RunView) -> None:
        """Hook the model if a sample is due. Call it before a training batch at step `due`, or with a `request`."""
        # A checkpoint can fall between a request and the step in which the guard acts on it.
        request, self.request = self.request, {}
        if request and self._resumed and view.advisor is not None:
            view.advisor.request_promotion(request)
        if view.step >= self.due:
            self.unhook()
            self._step = view.step
            self.hooks = RangeHooks(
                view.model, view.exposed, eager=self.eager, earlier=self._earlier, compiled=self.compiled
            )

    def end(self, view: RunView) -> None:
        """Chart the sample and act on it. Call it after a training batch that has `hooks`. A collective."""
        hooks, step, every = self.hooks, self._step, self.every_n_steps
        assert hooks is not None
        self.unhook()
        if every:
            self.due = (step // every + 1) * every
        else:
            self.due = step + min(max(step // 2, 1), LONGEST_DEFAULT_INTERVAL)
        in_bf16 = {hooks.paths[channel // 2] for channel in hooks.recorder.channels_in(torch.bfloat16)}
        sample = self._collect(hooks, view)
        self.ranges, self._earlier = sample.modules, sample
        # All ranks have the same sample. They act on it before anything that can fail on one rank alone.
        outputs = {path: entry.activation for path, entry in self.ranges.items() if entry.activation.exposed}
        finite = {path: output for path, output in outputs.items() if output.finite}
        self._flag(finite, hooks, view)
        self._suspect(outputs.keys() - finite.keys(), view.advisor)
        self.extremes.add_sample(sample, step, in_bf16)
        self._charts.add(view.board, sample, step)
        if hooks.error is not None:
            raise hooks.error
        if self.if_blind and not self.ranges and view.board.speaks:
            logging.getLogger("lightning_amp_guard").info(self.if_blind)
            self.if_blind = ""

    def unhook(self) -> None:
        """Drop the sample in progress, if any. It stays due, so the next batch is sampled."""
        if self.hooks is not None:
            self.hooks.remove()
            self.hooks = None

    def stop_recording(self) -> None:
        """Remove the hooks of the sample in progress, but keep what they recorded. `end` still has to follow."""
        if self.hooks is not None:
            self.hooks.remove()

    def mark_repair(self, incident: Incident) -> None:
        """Mark a repair in the charts, and sample the next step in full."""
        self._charts.mark_repair(incident)
        self.due, self._earlier = min(self.due, incident.step + 1), None

    def finish(self, view: RunView) -> None:
        """Remove the hooks and write the charts that are still pending."""
        self.unhook()
        self._earlier = None
        self._charts.draw(view.board, view.step)
        self.errors.finish(view.board, view.step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "due": self.due,
            "flagged": dict(self.flagged),
            "suspected": sorted(self._suspected),
            "request": dict(self.request),
            "charts": self._charts.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state.get("version"), STATE_VERSION, "ActivationRangeMonitor's state")
        self.due, self.flagged, self._suspected = state["due"], dict(state["flagged"]), set(state["suspected"])
        self.request, self._resumed = state["request"], True
        self._charts.load_state_dict(state["charts"])

    def _collect(self, hooks: RangeHooks, view: RunView) -> Sample:
        """Return what the hooks recorded, reduced over all ranks. A collective."""
        channels = 2 * len(hooks.paths)
        try:
            summary = hooks.recorder.summarize(view.device)
        except Exception as error:
            raise_if_interrupt(error)
            # The other ranks are about to wait for this one.
            hooks.error, summary = error, blank(channels, view.device)
        metric = RangeMetric(channels, view.device, view.all_reduce)
        metric.update(*summary)
        scaled = view.exposed == (torch.float16,)
        return read_sample(metric.compute(), hooks.paths, scaled=scaled, earlier=self._earlier, detailed=hooks.detailed)

    def _suspect(self, paths: set[str], advisor: Advisor | None) -> None:
        """Ask for an audit if an output is newly non-finite. It may be an overflow that something later hides."""
        if paths - self._suspected and advisor is not None:
            self._suspected |= paths
            advisor.audit_soon()

    def _flag(self, outputs: Mapping[str, Range], hooks: RangeHooks, view: RunView) -> None:
        """Ask the guard to promote the modules that are newly short of headroom, or warn if there is no guard."""
        short = {path: output.peak for path, output in outputs.items() if output.headroom < self.min_headroom_bits}
        peaks = {path: peak for path, peak in _origins(short, hooks.modules).items() if path not in self.flagged}
        if not peaks:
            return
        self.flagged |= dict.fromkeys(peaks, self._step)
        if view.advisor is not None:
            self.request, self._resumed = peaks, False
            view.advisor.request_promotion(peaks)
        elif view.board.speaks:
            worst = sorted(peaks, key=peaks.__getitem__, reverse=True)
            names = listing(f"{module_name(path, f'the {self.root}')} ({figure(peaks[path])})" for path in worst)
            harmless = "" if view.dtype == "fp16" else f" That does no harm to this run, which is in {view.dtype}."
            warnings.warn(
                f"amp-guard, step {self._step}: little or no fp16 headroom is left in the output of {names}; fp16 "
                f'ends at 65504.{harmless} In fp16, train with precision="guarded16", which moves such modules '
                "to fp32.",
                stacklevel=2,
            )


def _origins(peaks: Mapping[str, float], modules: Mapping[str, nn.Module]) -> dict[str, float]:
    """Return `peaks` without the modules that enclose another of them, or have no weights and may only hand it on."""
    enclosing = {outer for path in peaks for outer in ancestors_of(path)}
    inner = {path: peak for path, peak in peaks.items() if path not in enclosing}
    weighted = {path for path in inner if next(modules[path].parameters(), None) is not None}
    # Dropout enlarges what it lets through.
    explained = 2 * max((inner[path] for path in weighted), default=0.0)
    return {path: peak for path, peak in inner.items() if path in weighted or peak > explained}
