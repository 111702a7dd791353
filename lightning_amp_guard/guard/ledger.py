"""What the guard has learned and done. It outlives a single fit, and goes into checkpoints."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_amp_guard.diagnosis.audit import Schedule
from lightning_amp_guard.guard.trend import LossTrend
from lightning_amp_guard.incident import Incident, counted, from_record, to_record
from lightning_amp_guard.plan import Plan, encode, merge

MOST_INCIDENTS = 200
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

    def has_stopped(self, patience: int) -> bool:
        """The longer a run has learned, the longer a stretch of bad batches it is given to get through."""
        return self.stalled >= max(patience, min(self.applied // 10, _LONGEST_PATIENCE))


class Ledger:
    def __init__(self, plan: Plan) -> None:
        self.training_plan = plan
        self.plan = plan
        """The training plan, and on top of it what only evaluation needs."""
        self.half_flop_share = 1.0
        self.incidents: list[Incident] = []
        self.updates: list[UpdateCount] = []
        self.widened: list[str] = []
        """Modules whose half weights are now stored in fp32."""
        self.trend = LossTrend()
        self.schedule = Schedule()

    def adopt(self, plan: Plan, *, training: bool) -> None:
        same = self.plan == self.training_plan
        if training:
            self.training_plan = plan
        self.plan = plan if same or not training else merge(self.plan, plan)

    def count_of(self, optimizer: int) -> UpdateCount:
        while len(self.updates) <= optimizer:
            self.updates.append(UpdateCount())
        return self.updates[optimizer]

    def record(self, incident: Incident) -> tuple[Incident, bool]:
        """Add an incident, or count it with an earlier one of its kind. Returns the entry, and whether it is new."""
        full = len(self.incidents) >= MOST_INCIDENTS
        for index, earlier in enumerate([] if incident.repaired else self.incidents):
            if _kind(earlier, exact=not full) == _kind(incident, exact=not full):
                counts = {"count": earlier.count + 1, "replays": earlier.replays + incident.replays}
                self.incidents[index] = dataclasses.replace(earlier, **counts)  # type: ignore[arg-type]
                return self.incidents[index], False
        self.incidents.append(incident)
        return incident, True

    def summary(self) -> str:
        lines = [f"amp-guard: {counted(len(self.incidents), 'incident')} in this run"]
        for incident in self.incidents[:10]:
            times = f", {incident.count} times" if incident.count > 1 else ""
            lines.append(f"{incident.headline}: {incident.action}{times}")
        if len(self.incidents) > 10:
            lines.append("the rest are in trainer.precision_plugin.incidents")
        for index, count in enumerate(self.updates):
            who = f"optimizer {index}: " if len(self.updates) > 1 else ""
            lines.append(f"{who}{counted(count.applied, 'update')} applied, {count.skipped} skipped")
            if count.searching:
                lines[-1] += f" ({count.searching} in the usual search for a loss scale)"
        if len(self.training_plan) > 6:
            lines.append('to keep the plan: trainer.precision_plugin.plan.save("plan.json")')
        elif self.training_plan:
            lines.append(f"to start with this plan next time: GuardedPrecision(plan={encode(self.training_plan)})")
        return "\n  ".join(lines)

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": encode(self.plan),
            "training_plan": encode(self.training_plan),
            "half_flop_share": self.half_flop_share,
            "incidents": list(map(to_record, self.incidents)),
            "updates": list(map(dataclasses.asdict, self.updates)),
            "widened": list(self.widened),
            "first_loss": self.trend.first,
            "latest_losses": list(self.trend.latest),
            "audit": self.schedule._asdict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.plan, self.training_plan = Plan(state["plan"]), Plan(state["training_plan"])
        self.half_flop_share = state["half_flop_share"]
        self.incidents = list(map(from_record, state["incidents"]))
        self.updates = [UpdateCount(**count) for count in state["updates"]]
        self.widened = list(state["widened"])
        self.trend = LossTrend(state["first_loss"], state["latest_losses"])
        self.schedule = Schedule(**state["audit"])


def _kind(incident: Incident, exact: bool) -> tuple[Any, ...]:
    place = (incident.module, incident.op, incident.source) if exact and incident.cause != "divergence" else ()
    return incident.stage, incident.cause, incident.repaired, *place
