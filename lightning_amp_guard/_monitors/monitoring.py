"""Passing what a guard does on to the logs of ranges and of loss scales, so that no fault of theirs ends the run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

from lightning_amp_guard._incident import AmpGuardError, Incident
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
        except Exception as error:
            _tolerate(self, method, error)

    return cast(_Method, call)


def _tolerate(monitor: Any, method: Callable[..., None], error: Exception) -> None:
    if isinstance(error, (AmpGuardError, Warning)):  # A warning is raised only where the user has asked for that.
        raise error
    action = f"{type(monitor).__name__}.{method.__name__}"
    monitor._warnings.tolerate(error, action, "what this monitor reports may have gaps")


class Monitoring:
    """A guard's `Listener`. Each front end has a subclass, which says where the logs go and records the incidents.

    On a plain step it only compares integers and counts the update.
    """

    def __init__(self, ranges: Collection[RangeLog], scales: Collection[ScaleLog]) -> None:
        self._ranges = ranges
        self._scales = scales
        self._counting = scales
        """Those that follow the loss scale of the batch at hand."""
        self._step = 0
        self._warnings = Once()

    def view(self) -> RunView:
        """Return the run as it stands."""
        raise NotImplementedError

    def before_batch(self, step: int) -> None:
        """Begin the samples that are due. Call it before each training batch, on all ranks."""
        self._step = step
        for ranges in self._ranges:
            if step >= ranges.due or ranges.request:
                self._sample(ranges.begin)

    def after_batch(self) -> None:
        """End the samples, if there are any, and then it is a collective. Call it after each training batch."""
        for ranges in self._ranges:
            if ranges.hooks is not None:
                self._sample(ranges.end)

    def on_update(self, update: Update) -> None:
        try:  # `harmless` would cost every step one more call.
            for scales in self._counting:
                scales.note(self.view, self._step, update)
        except Exception as error:
            _tolerate(self, self.on_update, error)
        self._step += 1  # Under manual optimization a batch can have several updates, and each is a step.

    def on_replay(self) -> None:
        for ranges in self._ranges:
            ranges.unhook()

    @harmless
    def on_audit(self, errors: Mapping[str, float], step: int) -> None:
        for ranges in self._ranges:
            ranges.errors.add(self.view().board, errors, step)

    @harmless
    def on_incident(self, incident: Incident, batch: Any) -> None:
        if incident.repaired and incident.stage == "train":
            for ranges in self._ranges:
                ranges.mark_repair(incident)
            for scales in self._scales:
                scales.history.search_again()

    @harmless
    def _sample(self, begin_or_end: Callable[[RunView], None]) -> None:
        begin_or_end(self.view())
