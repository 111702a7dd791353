"""How the guard tells others what it does."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, Protocol

from lightning_amp_guard._incident import Incident
from lightning_amp_guard._monitors.scale_log import Update

__all__ = ["Listener", "Update", "log"]

log = logging.getLogger("lightning_amp_guard")


class Listener(Protocol):
    """All ranks get these calls, but not always at the same time, so none may make a collective."""

    def on_update(self, update: Update) -> None:
        """An optimizer step was applied or skipped."""

    def on_replay(self) -> None:
        """The current step is about to be audited or run again. Remove hooks and forget what they saw of it."""

    def on_audit(self, errors: Mapping[str, float], step: int) -> None:
        """An audit of a training step has measured how far each module's results lie from fp32's."""

    def on_incident(self, incident: Incident, batch: Any) -> None:
        """A new incident, with the batch that provoked it if there is one. Recurrences are not announced."""
