"""The rules that tell a wrong value that matters from one that does not.

Each table answers one question about one value. The first rule that applies gives the answer, so the order counts.
`tests/suspects/` holds, for each rule, a reading whose verdict changes without it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, ParamSpec, TypeVar

import torch

from lightning_amp_guard._tracing import thresholds
from lightning_amp_guard._tracing.results import Value
from lightning_amp_guard._tracing.samples import SAMPLE, Comparison
from lightning_amp_guard._tracing.trace import Kind
from lightning_amp_guard._utils.formats import HALF

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Rule(Generic[P, T]):
    """One row of a table: a name, the answer, and when it applies."""

    name: str
    answer: T
    applies: Callable[P, object]


@dataclass
class Table(Generic[P, T]):
    """Rules in their order. Calling it returns the answer of the first that applies, or else `otherwise`."""

    rules: list[Rule[P, T]]
    otherwise: T

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return next((rule.answer for rule in self.rules if rule.applies(*args, **kwargs)), self.otherwise)


is_wrong_choice: Table[[str, float], bool] = Table(
    [
        Rule("worse picks", True, lambda kind, regret: kind == "choice" and regret > thresholds.CHOICE_REGRET),
        Rule("worse order", True, lambda kind, regret: kind == "order" and regret > thresholds.ORDER_REGRET),
        Rule("wrong answers", True, lambda kind, regret: kind == "test" and regret > thresholds.WRONG_TESTS),
    ],
    otherwise=False,
)
"""Whether the indices or booleans of a `Result.kind`, with the regret that `Samples` gave them, are wrong."""


def _few_are_off_by_one(value: Value, measured: Comparison) -> bool:
    is_slight = measured.difference**2 <= thresholds.OFF_BY_ONE * measured.unequal
    return value.sampled < thresholds.FEW_INTEGERS and is_slight


def _bytes_are_close(value: Value, measured: Comparison) -> bool:
    return value.dtype.itemsize == 1 and measured.difference <= thresholds.WRONG_LEVELS * measured.wanted


def _integers_collide(value: Value, measured: Comparison) -> bool:
    """Return whether some differ, and come from values too large to hold each integer, as from 256 on in bf16."""
    halves = [parent for parent in value.parents if parent.dtype in HALF]
    skips_integers = any(parent.peak > 2 / torch.finfo(parent.dtype).eps for parent in halves)
    return skips_integers and measured.unequal > thresholds.COLLIDING_INTEGERS * value.sampled


are_wrong_integers: Table[[Value, Comparison], bool] = Table(
    [
        Rule("a few are off by one", False, _few_are_off_by_one),
        Rule("bytes are off by a level", False, _bytes_are_close),
        Rule("integers collide", True, _integers_collide),
        Rule("many differ", True, lambda value, measured: measured.unequal > thresholds.WRONG_INTEGERS * value.sampled),
    ],
    otherwise=False,
)
"""Whether integers that were made from floats, as by a cast, `int` or `bucketize`, are wrong."""


def _is_first_overflow(value: Value) -> bool:
    return value.overflowed and all(parent.cause != "overflow" for parent in value.parents)


def _noise_becomes_signal(value: Value) -> bool:
    """Return whether noise around a true zero has gone into a value that is not zero, as in the exp of a log-ratio."""
    tainted = [parent for parent in value.parents if parent.tainted]
    if not tainted or value.kind != "values" or value.site.phase != "forward" or not value.pointwise:
        return False
    least = value.absolute_error / thresholds.BLOWN_UP
    return not value.is_noise and all(parent.is_noise and parent.absolute_error > least for parent in tainted)


def _is_flushed(value: Value) -> bool:
    is_tiny = value.dtype == torch.float16 and value.typical < thresholds.SUBNORMAL
    return is_tiny and value.measured.got <= thresholds.FLUSHED * value.measured.wanted


def _only_outliers_differ(value: Value) -> bool:
    return value.pointwise and value.measured.common_difference < thresholds.TAINTED * value.measured.wanted


cause_at: Table[[Value], Kind | Literal["inherited"] | None] = Table(
    [
        # An overflow says more than any rounding that came before it.
        Rule("first overflow", "overflow", _is_first_overflow),
        Rule("an input was wrong", "inherited", lambda value: any(parent.cause for parent in value.parents)),
        Rule("turns non-finite", "overflow", lambda value: value.broken),
        Rule("noise becomes a signal", "drift", _noise_becomes_signal),
        Rule("an input was innocently off", None, lambda value: any(parent.tainted for parent in value.parents)),
        # From here on every input was right, so the error begins at this op.
        Rule("wrong indices, integers or answers", "tie", lambda value: value.kind != "values"),
        Rule("scores tie", "tie", lambda value: value.has_ties),
        Rule("flushed to zero", "underflow", _is_flushed),
        # The gradient of a bias before a norm is one such value.
        Rule("zero by construction", None, lambda value: value.is_noise),
        # The excuses below do not hold for a count that saturates in one place, nor for an error that has built up.
        Rule("indexed", "drift", lambda value: value.indexed),
        Rule("built up", "drift", lambda value: any(p.error > thresholds.NEARLY_TAINTED for p in value.parents)),
        # Terms may cancel, and a sum is as good as its terms.
        Rule("a single number", None, lambda value: value.size == 1),
        Rule("a sum", None, lambda value: value.reduces and not value.matmul),
        # A few elements fall on the other side of a kink, as in the derivative of ReLU, or lie near a pole.
        Rule("only outliers differ", None, _only_outliers_differ),
    ],
    otherwise="drift",
)
"""Why a tainted value is off: the kind of error that begins at its op, "inherited", or None for an innocent reason."""


def _is_non_finite(value: Value) -> bool:
    """Return whether it holds NaN or inf, or descends from a value that did."""
    return value.broken or value.cause == "overflow"


def _non_finite_goes_on(value: Value) -> bool:
    return _is_non_finite(value) and (value.escapes or value.kept or value.feeds_matmul)


def _overflow_leaves_zeros(value: Value) -> bool:
    overflowed = value.origin is not None and value.origin.overflowed
    return overflowed and any(child.measured.zeroed for child in value.children)


def _readers_will_tell(value: Value) -> bool:
    """Return whether it is non-finite, and the samples of the ops that read it cover the same elements."""
    sizes = [child.size for child in value.children]
    return value.broken and bool(sizes) and all(size == value.size or size <= SAMPLE for size in sizes)


def _began_between_equal_runs(value: Value) -> bool:
    """Return whether the real value at the origin is all zeros, and its shadow may be nothing but rounding.

    Two runs of one network differ by exactly 0, and their shadows by the rounding of one of them. An op with one
    tensor, such as `x - 8192` or `1 - p`, has lost a signal if its true result is sizeable or all of one sign.
    """
    origin = value.origin
    if origin is None or origin.kind != "values" or origin.measured.got:
        return False
    has_one_sign = origin.measured.low * origin.measured.high > 0
    return not (origin.unary and origin.typical > (thresholds.NORMAL if has_one_sign else thresholds.SIZEABLE))


def _lasts_into_backward(value: Value) -> bool:
    """Return whether backward reads it, and no forward op other than a sum has made it right again."""
    lasts = all(child.tainted or child.reduces or child.scaled for child in value.children)
    return value.feeds_backward and lasts


does_harm: Table[[Value], bool] = Table(
    [
        Rule("wrong indices, integers or answers", True, lambda value: value.kind != "values"),
        # An op may make the right thing of inf, as a sigmoid does. A division by inf does not.
        Rule("non-finite and goes on", True, _non_finite_goes_on),
        Rule("an overflow leaves zeros", True, _overflow_leaves_zeros),
        Rule("non-finite, and its readers will tell", False, _readers_will_tell),
        Rule("non-finite", True, _is_non_finite),
        Rule("scores tie", True, lambda value: value.has_ties and value.kept),
        Rule("a small error", False, lambda value: value.error < thresholds.WRONG),
        # A tiny term that flushes to zero is harmless, until it is scaled up or stored.
        Rule("underflow, scaled up", True, lambda v: v.cause == "underflow" and v.typical > thresholds.NORMAL),
        Rule("underflow, kept", True, lambda v: v.cause == "underflow" and v.kept and v.size > 1),
        Rule("underflow", False, lambda value: value.cause == "underflow"),
        Rule("feeds a matmul", True, lambda value: value.feeds_matmul),
        Rule("two equal runs", False, _began_between_equal_runs),
        Rule("kept", True, lambda value: value.kept),
        Rule("goes into what is kept", True, lambda value: any(child.kept for child in value.children)),
        Rule("lasts into backward", True, _lasts_into_backward),
    ],
    otherwise=False,
)
"""Whether a value that has an origin, and does not carry the loss scale, makes that origin a suspect."""


@dataclass(frozen=True)
class GradientSizes:
    """What a gradient is held against. All are root mean squares that include the loss scale."""

    largest: float
    """That of the step's largest result of a matmul in backward."""
    largest_input: float
    """That of the largest gradient on its way into one. What a norm leaves of a far larger one is only noise."""
    negligible: float
    """The size below which the optimizer no longer follows a gradient."""


def _is_off_by_much(value: Value, sizes: GradientSizes) -> bool:
    largest = sizes.largest if value.matmul else sizes.largest_input
    return value.error * value.typical > thresholds.GRADIENT_SHARE * largest


gradient_does_harm: Table[[Value, GradientSizes], bool] = Table(
    [
        # The gradients of weights come out of matmuls. One that has not taken its input's shadow cannot show the error.
        Rule("no matmul", False, lambda value, _: not (value.matmul or (value.feeds_matmul and value.escapes))),
        Rule("a small error", False, lambda value, _: value.error < thresholds.WRONG),
        # The loss scale deals with this. See `backing_off_helps`.
        Rule("overflow", False, lambda value, _: value.cause == "overflow"),
        # Adam moves a weight at full speed however small its gradient is beside the others.
        Rule("underflow", True, lambda value, sizes: value.cause == "underflow" and value.typical > sizes.negligible),
        Rule("two equal runs", False, lambda value, _: value.cause == "drift" and _began_between_equal_runs(value)),
        Rule("off by much of the largest", True, _is_off_by_much),
    ],
    otherwise=False,
)
"""Whether a value that has an origin, and carries the loss scale, makes that origin a suspect."""


def _is_sound_gradient(value: Value) -> bool:
    return value.kind != "values" or (value.peak < math.inf and not value.broken and not value.overflowed)


def _overflows_unscaled(value: Value) -> bool:
    return value.overflowed and not value.scaled and value.site.phase == "backward"


def _reads_an_underflow(value: Value) -> bool:
    return any(parent.cause == "underflow" and not parent.scaled for parent in value.parents)


backing_off_helps: Table[[Value], bool | None] = Table(
    [
        # As in a second derivative, it is as large at any scale.
        Rule("overflows without the scale", False, _overflows_unscaled),
        Rule("not scaled", None, lambda value: not value.scaled),
        Rule("sound", None, _is_sound_gradient),
        # It may have divided by that zero, which fails at any scale.
        Rule("reads an underflow", False, _reads_an_underflow),
        Rule("too large", True, lambda value: value.overflowed),
        # Its shadow began from an inf that an unchecked op made. Otherwise it is a pole, such as the root of 0.
        Rule("overflowed unseen", True, lambda value: value.after_unchecked and not value.peak < math.inf),
    ],
    otherwise=False,
)
"""Whether a lower loss scale would make this value finite. None if it is no bad gradient."""
