"""What the monitors know of a run, whichever front end it is under."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple


class Advisor(NamedTuple):
    """What samples can ask of a guard. Every rank must make the same calls."""

    audit_soon: Callable[[], None]
    request_promotion: Callable[[Mapping[str, float]], None]
    """Takes the modules that are short of headroom, each with the peak of its output."""
