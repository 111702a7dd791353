"""The sentences for faults in the code around the step."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from lightning_amp_guard._incident import REPAIRS, Action, Cause, Incident, counted, figure, listing
from lightning_amp_guard._plan.modules import named_modules
from lightning_amp_guard._plan.paths import is_within

TALKED_TO_RANKS = "it had made a collective before the error, so it cannot be run again"


class Remark(NamedTuple):
    """What was found in a hook, what is done about it by default, and what the user can do."""

    cause: Cause
    found: tuple[str, ...]
    action: Action
    done: str
    remedy: str
    module: str = ""
    module_type: str | None = None
    dtype: str = "fp16"
    source: str | None = None


def incident_of(
    remark: Remark, hook: str | None, source: str | None, on_fault: str, *, step: int, stage: str = "train"
) -> Incident:
    action, done = remark.action, remark.done
    if on_fault == "raise" and action != "reported":
        action, done = "raised", "stopped, as on_fault is 'raise'"
    elif on_fault == "warn" and action in REPAIRS:
        action, done = "reported", "the run goes on unchanged"
    return Incident(
        step=step,
        stage=stage,
        cause=remark.cause,
        action=action,
        module=remark.module,
        module_type=remark.module_type,
        op=hook,
        source=remark.source or source,
        dtype=remark.dtype,
        details=(*remark.found, done, remark.remedy),
    )


def note(hook: str, remark: Remark) -> str:
    """What is added to an exception that goes up."""
    return "\n  ".join([f"amp-guard: a dtype error in {hook}", *remark.found[1:], remark.done, remark.remedy])


def overflow_reached(poisoned: Sequence[str], error: Exception | None, *, redone: bool = False) -> Remark:
    harm = [f"wrote NaN or inf into {listing(poisoned)}"] * bool(poisoned)
    harm += [f"raised {_brief(error)}"] if error else []
    done = "skipped the update" + " and undid what that call wrote" * bool(poisoned)
    return Remark(
        "overflow",
        (f"after a routine overflow of the gradients, this code {listing(harm) or 'made the loss NaN or inf'}",),
        "skipped",
        "undid the step and redid it at a lower loss scale" if redone else done,
        "nothing needs fp32; have the code pass over gradients that are not finite",
    )


def clipped_scaled(shrink: float, scale: float, *, redone: bool, inside: bool) -> Remark:
    """`inside` says that the code runs inside the backward pass."""
    return Remark(
        "underflow",
        (f"it made gradients {figure(shrink)} times smaller while they carried the loss scale of {figure(scale)}",),
        "rescaled" if redone else "reported",
        "it gets true gradients from now on; redid the step"
        if redone
        else "this could not be verified or repaired, as the step cannot be redone",
        "to do without this, multiply the limit by the loss scale"
        if inside
        else "to do without this, clip in on_before_optimizer_step, or with self.clip_gradients just before the update",
    )


def mixed_dtypes(source: str | None, error: Exception, dtype: str, obstacle: str | None) -> Remark:
    where = f"at {source}" if source else "in it"
    return Remark(
        "dtype",
        (f"it raised {_brief(error)}", f"hooks run outside autocast, and an op {where} met a tensor in 16 bits"),
        "widened" if obstacle is None else "reported",
        "ran the hook again; an op in it that refuses its dtypes now gets casts"
        if obstacle is None
        else f"not repaired: {obstacle}",
        "call .float() on that tensor, or run the code inside `with trainer.precision_plugin.forward_context():`",
        dtype=dtype,
        source=source,
    )


def no_cast_helps(hook: str) -> str:
    return (
        f"amp-guard: {hook} runs outside autocast, and torch was given a tensor in 16 bits here. Casting the arguments "
        "of an op does not cure it; if that dtype is the cause, call .float() on the tensor."
    )


def not_asked(on_fault: str) -> str:
    return f"on_fault is {on_fault!r}"


def has_changed(names: Sequence[str]) -> str:
    what = listing(names) if names else "weights or gradients"
    return f"it had changed {what} before the error, so it cannot be run again"


def metric_overflowed(metrics: Sequence[str], places: Sequence[str]) -> Remark:
    return Remark(
        "overflow",
        (f"{listing(map(repr, metrics))} came out NaN or inf, and steps had left values in fp16 in {listing(places)}",),
        "widened",
        "this epoch's result stands; from now on the hook computes in fp32",
        "to do without this, call .float() on what a step hands on",
    )


def stalled(
    model: nn.Module, names: Sequence[str], slow: Sequence[str], lost: float, hook: str | None, dtype: str
) -> Remark:
    modules = dict(named_modules(model))
    module = max((path for path in modules if all(is_within(name, path) for name in slow)), key=len)
    share = "all" if lost > 0.99 else f"{100 * lost:.0f}% or more"
    return Remark(
        "rounding",
        (f"{dtype} rounds away {share} of what {hook or 'the step'} changes in {listing(names, 2)}",),
        "widened",
        f"{counted(len(slow), 'tensor')} with such updates {'is' if len(slow) == 1 else 'are'} now stored in fp32",
        "to do without this, keep averages and totals in fp32",
        module,
        type(modules[module]).__name__ if module else None,
        dtype,
    )


def narrowed_again(stall: Remark) -> Remark:
    return stall._replace(action="reported", done="widening has not helped, as the code casts it back to 16 bits")


def _brief(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {textwrap.shorten(first_line, 110, placeholder=' ...')}".rstrip(": ")
