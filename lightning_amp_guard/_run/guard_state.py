"""What the guard has learned and done. It outlives a single run, and goes into checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

from lightning_amp_guard._incident import Incident, from_record, to_record
from lightning_amp_guard._plan import STATE_VERSION, Plan, encode, merge, parse_dtype, uses_fp16
from lightning_amp_guard._plan.promotions import Limits, Promotion, build_plan, needs_scale, only
from lightning_amp_guard._run.loss_scale import NO_SCALE, LossScale
from lightning_amp_guard._run.progress import OptimizerProgress
from lightning_amp_guard._utils.checks import check_version
from lightning_amp_guard._utils.errors import raise_if_interrupt

MOST_INCIDENTS = 200
SHARED = ""
"""The key of the progress that optimizers share if they have none of their own."""


class GuardState:
    def __init__(self, first_scale: LossScale) -> None:
        self.pins = Plan()
        self.promotions: list[Promotion] = []
        self.precautions: list[Promotion] | None = []
        """The promotions of this process that no step had failed for. None once they have had to be withdrawn."""
        self.casts: torch.dtype | None = None
        """The dtype for ops that refuse their inputs in a backward pass. It is not saved, but found again."""
        self.is_unchecked = True
        """Whether the plan may come from another run, and has yet to be held against the model."""
        self.half_flop_share = 1.0
        self.incidents: list[Incident] = []
        self.widened: list[str] = []
        """Modules whose half weights are now stored in fp32."""
        self.dismissed = 0
        """How many suspicions have cost a replay and come to nothing."""
        self.progress = self._with_defaults({SHARED: OptimizerProgress(first_scale)})
        self._first_scale = first_scale
        self._limits = Limits()
        self._rebuild()

    def _rebuild(self) -> None:
        """Work out both plans from the pins and promotions, and drop or bring back the loss scale to suit them."""
        self.training_plan = build_plan(self.pins, self.promotions, self._limits, training=True)
        self.plan = build_plan(self.pins, self.promotions, self._limits, training=False)
        """The training plan, and on top of it what only evaluation needs."""
        self.trains_in_fp16 = uses_fp16(self.training_plan, self._limits.dtype)
        scale = self._starting_scale()
        for progress in self.progress.values():
            if progress.scale.is_fixed != scale.is_fixed:
                progress.scale = scale

    def _starting_scale(self) -> LossScale:
        return self._first_scale if needs_scale(self.training_plan, self._limits.dtype) else NO_SCALE

    def limit(self, limits: Limits) -> None:
        self._limits = limits
        self._rebuild()

    @property
    def unlimited_plan(self) -> Plan:
        return build_plan(self.pins, self.promotions, Limits(dtype=self._limits.dtype), training=False)

    def pin(self, pins: Plan) -> None:
        self.pins = merge(self.pins, pins)
        self._rebuild()

    def promote(self, *promotions: Promotion) -> None:
        self.promotions = [p for p in dict.fromkeys([*self.promotions, *promotions]) if p.entries or p.to_bf16]
        self._rebuild()

    def keep_only(self, paths: Container[str]) -> list[str]:
        """Drop the pins and promotions of modules other than these, and return those modules' paths."""
        plans = [self.pins, *(promotion.entries for promotion in self.promotions)]
        gone = list(dict.fromkeys(path for plan in plans for path in plan if path not in paths))
        if gone:
            self.pins = only(self.pins, paths)
            self.promotions = [promotion.within(paths) for promotion in self.promotions]
            self.promote()
        return gone

    def withdraw_precautions(self) -> bool:
        """Returns whether there were any."""
        if not self.precautions:
            return False
        self.promotions = [promotion for promotion in self.promotions if promotion not in self.precautions]
        self.precautions = None
        self.half_flop_share = self.half_flop_share if self.promotions else 1.0
        self._rebuild()
        return True

    def _with_defaults(self, known: Mapping[str, OptimizerProgress]) -> dict[str, OptimizerProgress]:
        return defaultdict(lambda: OptimizerProgress(self._starting_scale()), known)

    def record(self, incident: Incident) -> tuple[Incident, bool]:
        """Add an incident, or count it with an earlier one of its kind. Returns the entry, and whether it is new."""
        full = len(self.incidents) >= MOST_INCIDENTS
        for index, earlier in enumerate([] if incident.repaired else self.incidents):
            if _kind(earlier, exact=not full) == _kind(incident, exact=not full):
                replays = earlier.replays + incident.replays
                self.incidents[index] = dataclasses.replace(earlier, count=earlier.count + 1, replays=replays)
                return self.incidents[index], False
        self.incidents.append(incident)
        return incident, True

    def met_in_another_stage(self, incident: Incident) -> bool:
        """Whether the same op has failed in the same way, with the same outcome, in another kind of step."""
        kind = _kind(incident, exact=True)[1:]
        return any(other.stage != incident.stage and _kind(other, exact=True)[1:] == kind for other in self.incidents)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "pins": encode(self.pins),
            "promotions": [promotion.to_record() for promotion in self.promotions],
            # These two follow from the others. They are for `Plan.load`, and for people to read or edit.
            "plan": encode(self.plan),
            "training_plan": encode(self.training_plan),
            "limits": {"forbidden": list(self._limits.forbidden), "allow_bf16": self._limits.allow_bf16},
            **({"dtype": "bfloat16"} if self._limits.dtype == torch.bfloat16 else {}),
            "half_flop_share": self.half_flop_share,
            "incidents": list(map(to_record, self.incidents)),
            "dismissed": self.dismissed,
            "widened": list(self.widened),
            **self.progress[SHARED].to_record(),
            "optimizers": {key: progress.to_record() for key, progress in self.progress.items() if key != SHARED},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all but the pins, which add up, and the settings of the loss scale."""
        if not isinstance(state, Mapping):
            raise TypeError(f"The guard's state is the dict that state_dict() gave, got {state!r:.80}.")
        check_version(state.get("version"), STATE_VERSION, "The guard's state in this checkpoint")
        with explaining_damage():
            records = {SHARED: state, **state.get("optimizers", {})}
            progress = {
                key: OptimizerProgress.from_record(record, self._first_scale) for key, record in records.items()
            }
            pins, promotions = _pins_and_promotions(state)
            incidents, widened = list(map(from_record, state["incidents"])), list(state["widened"])
            share, dismissed = float(state["half_flop_share"]), int(state.get("dismissed", 0))
        loaded = self._with_defaults(progress)
        for key in [*self.progress, *loaded]:  # In place, since each training step holds its own.
            vars(self.progress[key]).update(vars(loaded[key]))
        self.promotions, self.incidents, self.widened = promotions, incidents, widened
        self.half_flop_share, self.dismissed, self.is_unchecked = share, dismissed, True
        self.pin(pins)


class Results:
    """What users read from a front end, during a run and after it."""

    _guard_state: GuardState

    @property
    def plan(self) -> Plan:
        """Every module that is pinned or has been moved, those that only evaluation needs included."""
        return self._guard_state.plan

    @property
    def training_plan(self) -> Plan:
        """The part of `plan` that training steps follow."""
        return self._guard_state.training_plan

    @property
    def incidents(self) -> list[Incident]:
        """The faults so far. After 200, those that are not repaired are merged by stage and cause."""
        return list(self._guard_state.incidents)


@contextlib.contextmanager
def explaining_damage() -> Iterator[None]:
    """A context in which to read a saved state."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise_if_interrupt(error)
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(
            f"The guard's state in this checkpoint is damaged: {cause}. Resume from an earlier checkpoint, or delete "
            "the state from this one to go on without its plan and loss scale."
        ) from error


def limits_in(state: Mapping[str, Any]) -> Limits:
    """The limits of the run that saved `state`."""
    stored = state.get("limits", {"forbidden": (), "allow_bf16": True})
    return Limits(tuple(stored["forbidden"]), stored["allow_bf16"], parse_dtype(state.get("dtype", "fp16"), "dtype"))


def _pins_and_promotions(state: Mapping[str, Any]) -> tuple[Plan, list[Promotion]]:
    """Return the pins and promotions that give the plans in a saved state."""
    training, evaluation = Plan(state["training_plan"]), Plan(state["plan"])
    pins, promotions = Plan(state.get("pins")), list(map(Promotion.from_record, state.get("promotions", ())))
    limits = limits_in(state)
    if [build_plan(pins, promotions, limits, training=flag) for flag in (True, False)] == [training, evaluation]:
        return pins, promotions
    # The plans are all that version 1 has, and in a later state they win if someone has edited them.
    promotions = [
        Promotion.between(Plan(), training, for_training=True),
        Promotion.between(training, evaluation, for_training=False),
    ]
    # A promotion leaves out an fp32 module inside another, where an entry still covers the module's other methods.
    built = build_plan(Plan(), promotions, training=True)
    pins = Plan({path: dtype for path, dtype in encode(training).items() if path not in built})
    return pins, [promotion for promotion in promotions if promotion.entries or promotion.to_bf16]


def _kind(incident: Incident, exact: bool) -> tuple[Any, ...]:
    place = (incident.module, incident.op, incident.source) if exact and incident.cause != "divergence" else ()
    return incident.stage, incident.cause, incident.repaired, *place
