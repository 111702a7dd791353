"""How the training of one loss scale's optimizers has gone so far."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_amp_guard._run.loss_scale import LossScale
from lightning_amp_guard._run.schedule import STORED, Schedule
from lightning_amp_guard._run.trend import LossTrend

_LONGEST_PATIENCE = 1000


@dataclass
class UpdateCount:
    """The updates of one optimizer."""

    applied: int = 0
    skipped: int = 0
    searching: int = 0
    """How many of the skipped ones only had a loss scale that was too high."""
    stalled: int = 0
    """How many in a row have been lost to a fault."""

    def note(self, *, applied: bool, stalled: bool | None) -> None:
        """Count an update. `stalled` says whether a fault kept it from learning. It is None in a scale search."""
        self.applied += applied
        self.skipped += not applied
        if stalled is None:
            self.searching += not applied
        else:
            self.stalled = self.stalled + 1 if stalled else 0

    def has_stopped(self, patience: int) -> bool:
        """The longer a run has learned, the longer a stretch of bad batches it is given to get through."""
        return self.stalled >= max(patience, min(self.applied // 10, _LONGEST_PATIENCE))


@dataclass
class OptimizerProgress:
    scale: LossScale
    schedule: Schedule = field(default_factory=Schedule)
    trend: LossTrend = field(default_factory=LossTrend)
    counts: list[UpdateCount] = field(default_factory=list)
    """By the index of the optimizer."""

    def to_record(self) -> dict[str, Any]:
        return {
            "scaler": self.scale.to_record(),
            "updates": list(map(asdict, self.counts)),
            "first_loss": self.trend.first,
            "latest_losses": list(self.trend.latest),
            "audit": {name: getattr(self.schedule, name) for name in STORED},
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any], scale: LossScale) -> OptimizerProgress:
        """`scale` has the settings of the run that goes on."""
        if not 0 < record["scaler"]["scale"] < math.inf:
            raise ValueError(f"its loss scale is {record['scaler']['scale']}")
        return cls(
            scale.resumed(record["scaler"]),
            Schedule(*(record["audit"][name] for name in STORED)),
            LossTrend(record["first_loss"], map(float, record["latest_losses"])),
            [UpdateCount(**count) for count in record["updates"]],
        )
