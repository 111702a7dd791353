"""What `diagnose` returns: a report that reads well in a terminal and in a notebook, and a fix.

The fix is lines of plain PyTorch, for those who want no dependency.
"""

from __future__ import annotations

import html
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_amp_guard._incident import Incident, counted, module_name, printable
from lightning_amp_guard._plan import Plan, encode
from lightning_amp_guard._plan.paths import dtype_at, in_order, is_within, named_modules, parent_of
from lightning_amp_guard._plan.weights import own_tensors
from lightning_amp_guard._report.wording import UNVERIFIABLE, agreement, percent
from lightning_amp_guard._utils.formats import FORMATS, HALF

_ROWS = 5
_PRECISION = ("overflow", "underflow", "rounding", "dtype")
_LEAST_BITS = 1.0
_AMPLE_BITS = 64.0
"""Only bf16 leaves this much, and there it is not worth a line."""
_STYLE = 'style="text-align: left; white-space: pre-wrap"'

_WIDEN = """\
def widen(x):
{containers}    return x.float() if torch.is_tensor(x) and x.dtype in (torch.float16, torch.bfloat16) else x
"""
_CONTAINERS = """\
    if isinstance(x, tuple):
        return getattr(x, "_make", type(x))([widen(item) for item in x])
    for key in list(x) if isinstance(x, dict) else range(len(x)) if isinstance(x, list) else ():
        x[key] = widen(x[key])
"""
# A partial, since with a closure a deep copy of the model would compute with the original's weights.
_WRAP = """\
def call_in(dtype, method, /, *args, **kwargs):
{outside}    with torch.autocast(AMP_DEVICE, dtype, enabled=dtype != torch.float32):
        return widen(method(*map(widen, args), **{{key: widen(x) for key, x in kwargs.items()}}))

def wrap(method, dtype):
    return functools.update_wrapper(functools.partial(call_in, dtype, method), method)
"""
_OUTSIDE = """\
    if not torch.is_autocast_enabled(AMP_DEVICE) and torch.get_autocast_dtype(AMP_DEVICE) != torch.float32:
        return method(*args, **kwargs)  # Neither under autocast, nor inside a call in fp32.
"""
_TRAINABLE = """\
for module in {model}.modules():
    if any(weight.requires_grad for weight in module.parameters(recurse=False)):
        module.float()"""
_WIDTH = 100


class _Section(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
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
        name, causes = FORMATS[self.dtype].name, [incident.cause for incident in self.incidents]
        if not causes and (self.error or 0.0) > UNVERIFIABLE:
            return f"no fault was found in {name}, but this step is too sensitive to rounding to be sure"
        if not causes:
            return f"this step is sound in {name}, on this batch and with these weights"
        if causes == ["unknown"]:
            return f"this step fails in {name}, and could not be diagnosed"
        if not any(cause in _PRECISION for cause in causes):
            return "this step fails in fp32 too, so precision is not the cause"
        faults = counted(sum(cause in _PRECISION for cause in causes), "precision fault")
        return f"this step has {faults} in {name}, and " + ("there is a fix" if self.sound else "no full fix was found")

    def _summary(self) -> Iterator[str]:
        passes = "forward and backward" if self.trains else "forward only, as it gave no loss"
        passes = passes if self.trains or self.sound else ""
        where = "on the CPU with CUDA's numerics" if self.emulated else ""
        yield ", ".join(filter(None, [self.title, passes, where]))
        if not self.incidents and self.error is not None:
            scale = f"at a loss scale of 2**{math.log2(self.loss_scale):g}, " if self.loss_scale else ""
            yield scale + agreement(self.error, "gradients" if self.trains else "outputs")
        elif not self.incidents:
            yield "it gives no floating point values, or only zeros, to compare with fp32's"
        tightest = next(iter(self.headroom.items()), None)
        if tightest and tightest[1] < _LEAST_BITS:
            yield f"{module_name(tightest[0], self.root)} is near its limit, so another batch may overflow there"
        yield from self.notes

    def _table(self, title: str, figures: Mapping[str, str]) -> Iterator[_Section]:
        if rows := [(text, printable(module_name(path, self.root))) for path, text in figures.items()]:
            yield _Section(title, list(rows[:_ROWS]), "table")


def _text(title: str, lines: Iterable[str], kind: Literal["lines", "code"] = "lines") -> _Section:
    return _Section(printable(title), [(printable(line),) for line in lines], kind)


def _plan_lines(plan: Plan) -> list[str]:
    entries = encode(plan)
    if len(text := repr(entries)) < 100:
        return [text]
    return ["{", *(f"    {path!r}: {name!r}," for path, name in entries.items()), "}"]


class Recipe:
    """Collects the lines that give a model `plan` under plain autocast. `handle` is their expression for the model."""

    def __init__(self, model: nn.Module, plan: Plan, device: torch.device, handle: str) -> None:
        self._modules = dict(named_modules(model))
        self._plan, self._handle = plan, handle
        # What was diagnosed on a laptop is pasted on a GPU.
        self._device = '"cuda"' if device.type == "cuda" else '"cuda" if torch.cuda.is_available() else "cpu"'
        self._definitions = ""
        self._lines: list[str] = []

    @property
    def code(self) -> str:
        imports = "import functools, torch" if self._definitions else "import torch"
        return "\n".join([f"{imports}\n{self._definitions}", *self._lines]) if self._lines else ""

    def store_in_fp32(self, *, trainable: bool) -> None:
        """Add lines that upcast the half weights of the modules in fp32, and those that are `trainable`."""
        if trainable:
            self._lines.append(_TRAINABLE.format(model=self._handle))
        wide = {path: module for path, module in self._modules.items() if dtype_at(self._plan, path) == torch.float32}
        halves = [path for path, module in wide.items() if any(t.dtype in HALF for t in own_tensors(module))]
        self._for_each(set(map(self._outermost, halves)), "{0}.float()")
        for path, module in wide.items():
            for name, value in vars(module).items():
                if type(value) is Tensor and value.dtype in HALF and not value.requires_grad and name.isidentifier():
                    self._for_each([path], f"{{0}}.{name} = {{0}}.{name}.float()")

    def _outermost(self, path: str) -> str:
        """Return the largest module around `path` that is in fp32 throughout."""
        narrow = [inner for inner in self._plan if self._plan[inner] != torch.float32]
        while path and dtype_at(self._plan, parent := parent_of(path)) == torch.float32:
            if any(is_within(inner, parent) for inner in narrow):
                break
            path = parent
        return path

    def wrap(self, methods: Mapping[tuple[str, str], torch.dtype], step: str, *, is_method: bool, nested: bool) -> None:
        """Have each (path, method) compute in its dtype, and the function named `step` in that of the root.

        `nested` says that tensors must be widened inside containers too.
        """
        if not self._plan:
            return
        widen = _WIDEN.format(containers=_CONTAINERS if nested else "")
        wrap = _WRAP.format(outside=_OUTSIDE if any(dtype in HALF for dtype in self._plan.values()) else "")
        self._definitions = f"\nAMP_DEVICE = {self._device}\n\n{widen}\n{wrap}"
        if (root := self._plan.get("")) is not None and is_method:
            methods = {("", step): root, **methods}
        groups = defaultdict(list)
        for (path, name), dtype in methods.items():
            groups[name, dtype].append(path)
        for (name, dtype), paths in groups.items():
            self._for_each(paths, f"{{0}}.{name} = wrap({{0}}.{name}, {dtype})")
        if root is not None and not is_method:
            self._lines.append(f"{step} = wrap({step}, {root})  # the function that was diagnosed")
        if root == torch.bfloat16:
            self._lines.append("# Or just switch your own autocast to torch.bfloat16, and drop the GradScaler.")

    def undo_casts(self, without_tf32: frozenset[str], step: str) -> None:
        """Add the lines that stand for the plan's strict entries. Those `without_tf32` have no casts of their own."""
        if without_tf32:
            self._lines.append("torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False")
        for path in sorted(self._plan.strict - without_tf32):
            where = _literal(path) if path else step
            self._lines.append(f"# Edit {where} too: remove its own cast to 16 bits, at the line that is named above.")

    def set_scale(self, scale: float | None) -> None:
        """Add a line that starts a `GradScaler` at `scale`, if there is one."""
        if scale is not None:
            self._lines.append(f"scaler = torch.amp.GradScaler({self._device}, init_scale=2.0**{math.log2(scale):g})")

    def _for_each(self, paths: Iterable[str], statement: str) -> None:
        """Add `statement` for the module at each path, which stands in it as `{0}`."""
        paths = sorted(paths, key=in_order)
        if "" in paths and "(" not in self._handle:
            paths.remove("")
            self._lines.append(statement.format(self._handle))
        if paths:
            names = list(map(_literal, paths))
            listed = ", ".join(names)
            listed = listed if len(listed) < _WIDTH - 20 else "\n" + "".join(f"    {name},\n" for name in names)
            head = [f"for module_path in [{listed}]:", f"    module = {self._handle}.get_submodule(module_path)"]
            if self._lines[-3:-1] != head:  # Otherwise the last loop takes this statement too.
                self._lines += head
            self._lines.append(f"    {statement.format('module')}")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)
