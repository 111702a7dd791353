"""From the user's options and from repairs to the plan that a step follows.

The paths, globs and classes that users write become pins. `build_plan` adds the promotions, within the user's limits.
"""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_amp_guard._plan import STRICT, Plan, by_precedence, encode, is_strict, merge, parse_dtype, uses_fp16
from lightning_amp_guard._plan.paths import dtype_at, is_within, named_modules, parent_of
from lightning_amp_guard._plan.selectors import Selector, check_selectors, hint, matches


def check_pins(value: Any) -> dict[Selector, torch.dtype | str]:
    """Return the user's `plan=` as a mapping from selectors to dtypes. Selectors that come without dtypes mean fp32."""
    if isinstance(value, os.PathLike):
        raise TypeError(f"plan got a file. To use a saved plan, pass Plan.load({os.fspath(value)!r}).")
    if isinstance(value, Mapping):
        given: Mapping[Any, Any] = by_precedence(value) if isinstance(value, Plan) else value
        keys = check_selectors(list(given), "plan")
        return {key: STRICT if is_strict(given[key]) else parse_dtype(given[key], key) for key in keys}
    return dict.fromkeys(check_selectors(value, "plan"), torch.float32)


def select(model: nn.Module, selector: Selector, option: str) -> list[str]:
    """Return the paths that `selector` matches, or raise a `ValueError` if there are none."""
    modules = dict(named_modules(model, shared=True))
    if not (found := matches(selector, modules)):
        name = type(model).__name__
        raise ValueError(f"{selector!r} in {option} matches no module of {name}. {hint(selector, modules)}")
    return found


def resolve_pins(model: nn.Module, pins: Mapping[Selector, torch.dtype | str]) -> Plan:
    """Return the plan that gives each selected module its dtype. Where selectors overlap, the later one wins."""
    return Plan({path: dtype for selector, dtype in pins.items() for path in select(model, selector, "plan")})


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
        """Return the promotion that turns the plan `before` into `after`."""
        to_bf16 = uses_fp16(before) and not uses_fp16(after) and after[""] == torch.bfloat16
        before = in_bf16(before) if to_bf16 else before
        dtypes = {path: dtype_at(after, path) or torch.float16 for path in (*before, *after)}
        changed = {path: dtype for path, dtype in dtypes.items() if dtype != before.get(path)}
        return cls(Plan(changed | dict.fromkeys(after.strict - before.strict, STRICT)), to_bf16, for_training, step)

    def within(self, paths: Container[str]) -> Promotion:
        """Return this promotion with only the entries for these paths."""
        return self._replace(entries=only(self.entries, paths))

    def to_record(self) -> dict[str, Any]:
        return self._asdict() | {"entries": encode(self.entries)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Promotion:
        return cls(Plan(record["entries"]), record["to_bf16"], record["for_training"], record["step"])


class Limits(NamedTuple):
    """What the options of a run allow. They win over promotions that an earlier run has made."""

    forbidden: tuple[str, ...] = ()
    allow_bf16: bool = True
    dtype: torch.dtype = torch.float16
    """That of the run's autocast, which a plan leaves unsaid."""


def build_plan(pins: Plan, promotions: Iterable[Promotion], limits: Limits = Limits(), *, training: bool) -> Plan:  # noqa: B008
    """Return the plan for training, or for evaluation, which follows every promotion. No promotion lowers a dtype."""
    plan, refused_bf16 = pins, False
    for promotion in promotions:
        if promotion.for_training or not training:
            refused_bf16 |= promotion.to_bf16 and not limits.allow_bf16 and limits.dtype == torch.float16
            entries = _with(promotion.entries, torch.bfloat16, torch.float16) if refused_bf16 else promotion.entries
            plan = _promoted(in_bf16(plan) if promotion.to_bf16 and not refused_bf16 else plan, entries)
    plan = _sparing(merge(plan, pins), limits.forbidden)
    if limits.dtype == torch.bfloat16:
        return Plan({path: name for path, name in encode(in_bf16(plan)).items() if path or name != "bfloat16"})
    return plan


def only(plan: Plan, paths: Container[str]) -> Plan:
    """Return the entries of `plan` that are for these paths."""
    return Plan({path: name for path, name in encode(plan).items() if path in paths})


def needs_scale(plan: Plan, autocast: torch.dtype) -> bool:
    """Return whether a run has a loss scale. One that is in bf16, from the start or since a switch, has none."""
    return autocast == torch.float16 and (uses_fp16(plan) or torch.bfloat16 not in plan.values())


def in_bf16(plan: Plan) -> Plan:
    """Return `plan` with bf16 wherever it has fp16."""
    return Plan({"": "bfloat16"} | encode(_with(plan, torch.float16, torch.bfloat16)))


def _with(plan: Plan, old: torch.dtype, new: torch.dtype) -> Plan:
    """Return `plan` with the dtype `new` in the place of `old`."""
    return Plan({**encode(plan), **{path: new for path, dtype in plan.items() if dtype == old}})


def _promoted(plan: Plan, entries: Plan) -> Plan:
    """Return `plan` with `entries` merged in, leaving out those that a parent in fp32 already implies."""
    raised = merge(plan, entries)
    result = {**plan, **{path: raised[path] for path in entries}}
    for path in entries.keys() - raised.strict:
        if path and result[path] == torch.float32 == dtype_at(result, parent_of(path)):
            del result[path]
    return Plan(result | dict.fromkeys(raised.strict, STRICT))


def _sparing(plan: Plan, forbidden: tuple[str, ...]) -> Plan:
    """Return `plan` with nothing in fp32 at or below the `forbidden` paths."""
    if not forbidden:
        return plan
    half = torch.float16 if needs_scale(plan, torch.float16) else torch.bfloat16
    banned = {path for path in plan for outer in forbidden if plan[path] == torch.float32 and is_within(path, outer)}
    kept = Plan({path: name for path, name in encode(plan).items() if path not in banned})
    return Plan({**encode(kept), **{path: half for path in forbidden if dtype_at(kept, path) == torch.float32}})
