"""The fix that `diagnose` offers: lines of plain PyTorch, for those who want no dependency."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.paths import dtype_at, in_order, is_within, named_modules, parent_of
from lightning_amp_guard._plan.weights import own_tensors
from lightning_amp_guard._utils.formats import HALF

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
for amp_module in {model}.modules():
    if any(weight.requires_grad for weight in amp_module.parameters(recurse=False)):
        amp_module.float()"""
_WIDTH = 100


class Recipe:
    """Collects the lines that give a model `plan` under plain autocast. `handle` is their expression for the model."""

    def __init__(self, model: nn.Module, plan: Plan, device: torch.device, handle: str | None) -> None:
        self._modules = dict(named_modules(model))
        self._plan, self._handle = plan, handle or "model"
        self._preface = "" if handle else "# Here `model` stands for what was diagnosed, as one module.\n"
        # What was diagnosed on a laptop is pasted on a GPU.
        self._device = '"cuda"' if device.type == "cuda" else '"cuda" if torch.cuda.is_available() else "cpu"'
        self._definitions = ""
        self._lines: list[str] = []

    @property
    def code(self) -> str:
        imports = "import functools, torch" if self._definitions else "import torch"
        return "\n".join([f"{self._preface}{imports}\n{self._definitions}", *self._lines]) if self._lines else ""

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
        while path:
            parent = parent_of(path)
            if dtype_at(self._plan, parent) != torch.float32 or any(is_within(inner, parent) for inner in narrow):
                break
            path = parent
        return path

    def wrap(
        self, methods: Mapping[tuple[str, str], torch.dtype], step: str | None, *, is_method: bool, nested: bool
    ) -> None:
        """Add lines that make each (module path, method name) in `methods` compute in its dtype.

        Args:
            step: The name of the step function, which gets the plan's dtype for the root. None if it has no name.
            is_method: Whether `step` is a method of the model, and not a variable.
            nested: Whether tensors inside tuples, lists and dicts must be upcast too.
        """
        if not self._plan:
            return
        widen = _WIDEN.format(containers=_CONTAINERS if nested else "")
        wrap = _WRAP.format(outside=_OUTSIDE if any(dtype in HALF for dtype in self._plan.values()) else "")
        self._definitions = f"\nAMP_DEVICE = {self._device}\n\n{widen}\n{wrap}"
        root = self._plan.get("")
        if root is not None and step and is_method:
            methods = {("", step): root, **methods}
        groups = defaultdict(list)
        for (path, name), dtype in methods.items():
            groups[name, dtype].append(path)
        for (name, dtype), paths in groups.items():
            self._for_each(paths, f"{{0}}.{name} = wrap({{0}}.{name}, {dtype})")
        if root is not None and step is None:
            self._lines.append("# One edit is yours. The step has no name to rebind, so where you call it, call")
            self._lines.append(f"# wrap(your_step, {root}) instead. Its own code needs that dtype.")
        elif root is not None and not is_method:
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
            if len(listed) >= _WIDTH - 20:
                listed = "\n" + "".join(f"    {name},\n" for name in names)
            head = [f"for amp_path in [{listed}]:", f"    amp_module = {self._handle}.get_submodule(amp_path)"]
            if self._lines[-3:-1] != head:  # Otherwise the last loop takes this statement too.
                self._lines += head
            self._lines.append(f"    {statement.format('amp_module')}")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)
