"""Passing what a guard does on to the logs of ranges and of loss scales, so that no fault of theirs ends the run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

from lightning_amp_guard._incident import AmpGuardError, Incident
from lightning_amp_guard._monitors.extremes import Extremes
from lightning_amp_guard._monitors.range_log import RangeLog
from lightning_amp_guard._monitors.scale_log import ScaleLog, Update
from lightning_amp_guard._monitors.view import RunView
from lightning_amp_guard._utils.repeats import Once

_Method = TypeVar("_Method", bound=Callable[..., None])


def harmless(method: _Method) -> _Method:
    """Turn a fault in a monitor's method into a single warning, which the monitor's `_warnings` remembers."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            method(self, *args, **kwargs)
        except (AmpGuardError, Warning):  # A warning is raised only where the user has asked for that.
            raise
        except Exception as error:
            action = f"{type(self).__name__}.{method.__name__}"
            self._warnings.tolerate(error, action, "what this monitor reports may have gaps")

    return cast(_Method, call)


class Monitoring:
    """Gets a guard's events. Each front end has a subclass, which says where the logs go and records the incidents.

    All ranks get the `on_` calls, but not always at the same time, so none of those may make a collective.
    """

    def __init__(self, ranges: Collection[RangeLog], scales: Collection[ScaleLog]) -> None:
        self._ranges = ranges
        self._scales = scales
        self._counting = scales
        """Those that follow the loss scale of the current batch."""
        self._step = 0
        self._warnings = Once()

    def view(self) -> RunView:
        """Return the run as it stands."""
        raise NotImplementedError

    def folder(self) -> str | None:
        """Return the folder for the incident log and the report, if there is one. Not a collective."""
        raise NotImplementedError

    def extremes(self) -> Extremes:
        """Return the worst that samples and audits have seen."""
        return next((ranges.extremes for ranges in self._ranges), Extremes())

    def before_batch(self, step: int) -> None:
        """Begin the samples that are due. Call it before each training batch, on all ranks."""
        self._step = step
        for ranges in self._ranges:
            if step >= ranges.due or ranges.request:
                self._sample(ranges.begin)

    def after_batch(self) -> None:
        """End the samples. Call it after each training batch, on all ranks: on a sampled step it is a collective."""
        for ranges in self._ranges:
            if ranges.hooks is not None:
                self._sample(ranges.end)

    @harmless
    def on_update(self, update: Update) -> None:
        """Count an optimizer step that was applied or skipped, and log the loss scale if that is due."""
        for scales in self._counting:
            scales.note(self.view, self._step, update)
        self._step += 1  # Under manual optimization a batch can have several updates, and each is a step.

    def on_replay(self) -> None:
        """Drop any sample of the current step, which is about to be audited or run again."""
        for ranges in self._ranges:
            ranges.unhook()

    @harmless
    def on_audit(self, errors: Mapping[str, float], peaks: Mapping[str, float], step: int, seconds: float) -> None:
        """Chart an audit's relative `errors` from fp32, by module, and keep them and the `peaks` for the report."""
        for ranges in self._ranges:
            ranges.extremes.add_audit(errors, peaks, step, seconds)
            ranges.errors.add(self.view().board, errors, step)

    @harmless
    def on_incident(self, incident: Incident, batch: Any) -> None:
        """Mark a repair of training in the charts. `batch` provoked the incident, and is there for subclasses."""
        if incident.repaired and incident.stage == "train":
            for ranges in self._ranges:
                ranges.mark_repair(incident)
            for scales in self._scales:
                scales.history.search_again()

    @harmless
    def _sample(self, begin_or_end: Callable[[RunView], None]) -> None:
        begin_or_end(self.view())
