"""From pins, repairs and the user's limits to the plan that a step follows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from lightning_amp_guard.plan import Plan, encode, merge, uses_fp16
from lightning_amp_guard.plan.paths import dtype_at, parent_of


class Promotion(NamedTuple):
    """What one repair changed."""

    entries: Plan
    """The modules that went to fp32, and those inside them that were spared, with the dtype that they keep."""
    to_bf16: bool = False
    """Whether all that was in fp16 went to bf16."""
    for_training: bool = True
    step: int = 0

    @classmethod
    def between(cls, before: Plan, after: Plan, *, for_training: bool, step: int = 0) -> Promotion:
        to_bf16 = uses_fp16(before) and not uses_fp16(after) and after[""] == torch.bfloat16
        before = in_bf16(before) if to_bf16 else before
        dtypes = {path: dtype_at(after, path) or torch.float16 for path in (*before, *after)}
        changed = {path: dtype for path, dtype in dtypes.items() if dtype != before.get(path)}
        return cls(Plan(changed), to_bf16, for_training, step)

    def to_record(self) -> dict[str, Any]:
        return self._asdict() | {"entries": encode(self.entries)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Promotion:
        return cls(Plan(record["entries"]), record["to_bf16"], record["for_training"], record["step"])


def build_plan(pins: Plan, promotions: Iterable[Promotion], *, training: bool) -> Plan:
    """The plan for training steps, or for evaluation, which follows every promotion. No promotion lowers a dtype."""
    plan = pins
    for promotion in promotions:
        if promotion.for_training or not training:
            plan = _promoted(in_bf16(plan) if promotion.to_bf16 else plan, promotion.entries)
    return merge(plan, pins)


def in_bf16(plan: Plan) -> Plan:
    """`plan` with bf16 wherever it has fp16."""
    entries = {path: torch.bfloat16 if dtype == torch.float16 else dtype for path, dtype in plan.items()}
    return Plan({"": torch.bfloat16} | entries)


def _promoted(plan: Plan, entries: Plan) -> Plan:
    raised = merge(plan, entries)
    result = {**plan, **{path: raised[path] for path in entries}}
    for path in entries:
        if path and result[path] == torch.float32 == dtype_at(result, parent_of(path)):
            del result[path]
    return Plan(result)
