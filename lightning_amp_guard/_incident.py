"""What went wrong, what was done about it, and how that reads."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_amp_guard._ops.sites import Phase
from lightning_amp_guard._plan import Plan, encode
from lightning_amp_guard._utils.checks import check_version
from lightning_amp_guard._utils.formats import FP16
from lightning_amp_guard._utils.pickling import public

Cause = Literal["overflow", "underflow", "rounding", "dtype", "data", "model", "divergence", "unknown"]
Action = Literal["promoted", "bf16", "rescaled", "widened", "skipped", "kept", "reported", "raised"]

RECORD_VERSION = 2
"""That of an incident as plain data, in the incident log and in pickles."""

_HEADLINES: dict[str, str] = {
    "overflow": "{dtype} overflow",
    "underflow": "{dtype} underflow",
    "rounding": "16-bit rounding error",
    "dtype": "dtype error",
    "data": "bad values in the batch (not a precision fault)",
    "model": "a failure that fp32 has too (not a precision fault)",
    "divergence": "the loss is running away (not a precision fault)",
    "unknown": "a failure that could not be diagnosed",
}


@public
@dataclass(frozen=True, kw_only=True)
class Incident:
    """One fault. `str(incident)` is the message that the user sees.

    Attributes:
        step: How many optimizer steps had been made or skipped when it first happened. That is `trainer.global_step`,
            or the count of calls of `AmpGuard.backward`.
        cause: `"overflow"`, `"underflow"`, `"rounding"` or `"dtype"`. If it is not about precision: `"data"`,
            `"model"`, `"divergence"` or `"unknown"`.
        action: A repair: `"promoted"`, `"bf16"`, `"rescaled"` or `"widened"`. Otherwise `"skipped"`, `"kept"`,
            `"reported"` or `"raised"`.
        stage: `"train"`, `"sanity_check"`, `"validate"`, `"test"`, `"predict"`, or for `AmpGuard.run`, `"run"`.
        module: The path of the module where the fault arose: `""` for the step's own code, None if unknown.
        module_type: The name of that module's class.
        phase: `"forward"` or `"backward"`.
        op: The ATen op at fault or, for a fault around the step, the hook: `"Model.on_after_backward()"`.
        source: The user's line, as `file:line`. A backward op has the line of its forward op.
        magnitude: The value that did not fit, as computed in fp32.
        input_magnitude: The largest finite value that went into `op`.
        plan: The plan that was adopted or is suggested.
        error: The relative distance from fp32 of a replay under `plan`. None if none could be compared.
        half_flop_share: The share of the FLOPs of matmuls, convolutions and attention that `plan` leaves in 16 bits.
        replays: How many replays it has cost.
        count: How often the same fault has happened.
        dtype: The 16-bit format that the step was in where the fault arose: `"fp16"` or `"bf16"`.
        details: The lines of the message below its headline.
    """

    step: int
    cause: Cause
    action: Action
    stage: str = "train"
    module: str | None = None
    module_type: str | None = None
    phase: Phase | None = None
    op: str | None = None
    source: str | None = None
    magnitude: float | None = None
    input_magnitude: float | None = None
    plan: Plan = field(default_factory=Plan)
    error: float | None = None
    half_flop_share: float | None = None
    replays: int = 0
    count: int = 1
    dtype: str = "fp16"
    details: tuple[str, ...] = ()

    @property
    def repaired(self) -> bool:
        """Whether `action` is a repair."""
        return self.action in ("promoted", "bf16", "rescaled", "widened")

    @property
    def headline(self) -> str:
        """The first line of the message."""
        when = f"step {self.step}" + ("" if self.stage == "train" else f" ({self.stage.replace('_', ' ')})")
        foreseen = self.cause == "overflow" and self.magnitude is not None and self.magnitude <= FP16.largest
        what = _HEADLINES[self.cause].format(dtype=self.dtype)
        text = f"{when}: near {what}" if foreseen else f"{when}: {what}"
        if self.op is not None and self.op.endswith(".step()"):  # An optimizer. `module` only owns a spoiled weight.
            text = f"{when}: NaN or inf" if self.cause == "unknown" else text
            text += f" in {self.op}"
        elif self.module == "" and self.op is not None and self.op.endswith("()"):  # A hook.
            text = f"{when}: clipping of scaled gradients" if self.cause == "underflow" else text
            text += f" in {self.op}"
        elif self.module is not None:
            # Outside a Trainer the code at "" is a function, which has no type.
            name = module_name(self.module, "the LightningModule" if self.module_type else "the step")
            text += f" in {name}" + (f" ({self.module_type})" if self.module_type else "")
        return text + (f", {self.phase}" if self.phase else "")

    def __str__(self) -> str:
        return "\n  ".join([f"amp-guard, {self.headline}", *self.details])

    def __getstate__(self) -> dict[str, Any]:
        return to_record(self) | {"version": RECORD_VERSION}

    def __setstate__(self, record: dict[str, Any]) -> None:
        check_version(record.get("version", 1), RECORD_VERSION, "This pickled Incident")
        vars(self).update(vars(from_record(record)))


@public
class AmpGuardError(RuntimeError):
    """Training cannot go on. `incident` holds the diagnosis."""

    def __init__(self, incident: Incident, reason: str = "") -> None:
        super().__init__(incident, reason)
        self.incident = incident
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason}\n{self.incident}".strip()


def to_record(incident: Incident) -> dict[str, Any]:
    """Return the incident as plain data, for checkpoints and logs."""
    record = {entry.name: getattr(incident, entry.name) for entry in dataclasses.fields(incident)}
    return record | {"plan": encode(incident.plan), "details": list(incident.details)}


def from_record(record: Mapping[str, Any]) -> Incident:
    """Return the incident that `to_record` wrote, in this release or an earlier one."""
    values = {entry.name: record[entry.name] for entry in dataclasses.fields(Incident) if entry.name in record}
    values.update(plan=Plan(values.get("plan")), details=tuple(values.get("details", ())))
    return Incident(**values)


def module_name(path: str, root: str) -> str:
    """Return what messages call the module at `path`. `root` owns the code at `""`."""
    return path or f"{root}'s own code"


def listing(names: Iterable[str], most: int = 4) -> str:
    """Return `a`, `a and b`, or `a, b, c, d and 3 more`."""
    shown = list(names)
    if len(shown) > most + 1:
        shown = [*shown[:most], f"{len(shown) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def figure(value: float) -> str:
    """Return a magnitude in few characters: 0.25, 312, 2.6e5."""
    mantissa, _, exponent = (f"{value:.3g}" if 1e-3 <= abs(value) < 999 else f"{value:.1e}").partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent and value else mantissa


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def on_ranks(ranks: Collection[int]) -> str:
    return f"on rank{'s' if len(ranks) > 1 else ''} {listing(map(str, sorted(ranks)))}"


def first_line(error: Exception) -> str:
    """Return the first line of an exception's message, which may be empty."""
    return next(iter(str(error).strip().splitlines()), "")


def printable(line: str) -> str:
    """Return `line` with control characters escaped, so that a name or an error cannot steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
