"""What `diagnose` returns: a report that reads well in a terminal and in a notebook."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from lightning_amp_guard._incident import Incident, counted, module_name, printable
from lightning_amp_guard._plan import Plan, encode
from lightning_amp_guard._report.explanations import UNVERIFIABLE, agreement, percent
from lightning_amp_guard._utils.formats import FORMATS

_ROWS = 5
_PRECISION = ("overflow", "underflow", "rounding", "dtype")
_LEAST_BITS = 1.0
_AMPLE_BITS = 64.0
"""Only bf16 leaves this much, and there it is not worth a line."""
_STYLE = 'style="text-align: left; white-space: pre-wrap"'


class _Section(NamedTuple):
    title: str
    rows: Sequence[tuple[str, ...]]
    kind: Literal["lines", "table", "code"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Diagnosis:
    """What `diagnose` found in one step. `str()` gives the report."""

    incidents: list[Incident]
    """The faults, in the order in which they came to light. Empty for a sound step."""
    plan: Plan
    """The plan that mends those that can be mended."""
    fix: str
    """The same as Python source that needs only torch. Empty if there is nothing to do, or no cure."""
    sound: bool
    """Whether the step is sound with that fix. Only then are the figures below known, and they hold under `plan`."""
    loss_scale: float | None
    """The loss scale at which it was. None without a loss, and in bf16."""
    error: float | None
    """The relative distance of its gradients, or its outputs, from fp32's."""
    half_flop_share: float | None
    headroom: Mapping[str, float]
    """How often each module's 16-bit values can double before they overflow, from the least up."""
    errors: Mapping[str, float]
    """The largest relative error among each module's forward results, from the most down."""
    dtype: torch.dtype
    title: str
    root: str
    """The owner of the code at the path `""`."""
    trains: bool
    emulated: bool
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        blocks = []
        for title, rows, kind in self._sections():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
            # Code is not indented, so that it can be pasted as it is.
            blocks.append("\n".join([title, "", *lines] if kind == "code" else [title, *(f"  {x}" for x in lines)]))
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        parts = []
        for title, rows, kind in self._sections():
            parts.append(f"<p><strong>{html.escape(title)}</strong></p>")
            if kind == "table":
                cells = ("".join(f"<td {_STYLE}>{html.escape(cell)}</td>" for cell in row) for row in rows)
                parts.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>")
            elif rows:
                text = html.escape("\n".join(line for (line,) in rows))
                parts.append(f"<pre><code>{text}</code></pre>" if kind == "code" else f"<pre {_STYLE}>{text}</pre>")
        # These classes keep MathJax from reading the dollar signs of a name.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _sections(self) -> Iterator[_Section]:
        """Yield the parts of the report, which both the text and the HTML show."""
        yield _text(f"amp-guard: {self._verdict()}", self._summary())
        for incident in self.incidents:
            yield _text(incident.headline.partition(": ")[2], incident.details)
        if not self.incidents:
            near = {path: f"{bits:.1f} bits" for path, bits in self.headroom.items() if bits < _AMPLE_BITS}
            yield from self._table("Least headroom", near)
            shares = {path: percent(error) for path, error in self.errors.items() if error > 1e-6}
            yield from self._table("Most error in the forward pass", shares)
        elif self.plan:
            yield _text("The plan, for plan= or Plan(...)", _plan_lines(self.plan))
        if self.fix:
            title = "The fix in plain PyTorch. Paste it after building the model, and keep your autocast:"
            yield _text(title, self.fix.split("\n"), "code")

    def _verdict(self) -> str:
        """Return the first line: whether the step is sound, and if not whether precision is the cause."""
        name, causes = FORMATS[self.dtype].name, [incident.cause for incident in self.incidents]
        swamped = (self.error or 0.0) > UNVERIFIABLE
        if not causes and swamped:
            return f"no fault was found in {name}, but this step is too sensitive to rounding to be sure"
        if not causes:
            return f"this step is sound in {name}, on this batch and with these weights"
        if causes == ["unknown"]:
            return f"this step fails in {name}, and could not be diagnosed"
        if not any(cause in _PRECISION for cause in causes):
            return "this step fails in fp32 too, so precision is not the cause"
        faults = counted(sum(cause in _PRECISION for cause in causes), "precision fault")
        fix = "it is too sensitive to rounding to be sure of the fix" if swamped else "there is a fix"
        return f"this step has {faults} in {name}, and {fix if self.sound else 'no full fix was found'}"

    def _summary(self) -> Iterator[str]:
        """Yield the lines under the verdict: what was run, how far it is from fp32, and any notes."""
        facts = [self.title]
        if self.trains:
            facts.append("forward and backward")
        elif self.sound:
            facts.append("forward only, as it gave no loss")
        if self.emulated:
            facts.append("on the CPU with CUDA's numerics")
        yield ", ".join(facts)
        if not self.incidents and self.error is not None:
            scale = f"at a loss scale of 2**{math.log2(self.loss_scale):g}, " if self.loss_scale else ""
            yield scale + agreement(self.error, training=self.trains)
        elif not self.incidents:
            yield "it gives no floating point values, or only zeros, to compare with fp32's"
        tightest = next(iter(self.headroom.items()), None)
        if tightest and tightest[1] < _LEAST_BITS:
            yield f"{module_name(tightest[0], self.root)} is near its limit, so another batch may overflow there"
        yield from self.notes

    def _table(self, title: str, figures: Mapping[str, str]) -> Iterator[_Section]:
        if rows := [(text, printable(module_name(path, self.root))) for path, text in figures.items()]:
            yield _Section(title, rows[:_ROWS], "table")


def _text(title: str, lines: Iterable[str], kind: Literal["lines", "code"] = "lines") -> _Section:
    return _Section(printable(title), [(printable(line),) for line in lines], kind)


def _plan_lines(plan: Plan) -> list[str]:
    """Return the plan as a Python dict, on one line if that is short."""
    entries = encode(plan)
    if len(text := repr(entries)) < 100:
        return [text]
    return ["{", *(f"    {path!r}: {name!r}," for path, name in entries.items()), "}"]
