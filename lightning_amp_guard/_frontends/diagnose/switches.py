"""Finding the few calls at which a plan changes the dtype, so that a fix in plain PyTorch wraps only those."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._frontends.diagnose.function import has_forward
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._plan.paths import dtype_at, named_modules
from lightning_amp_guard._plan.regions import is_ours
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tree import tensors_in


class Switches:
    """Records in one replay which methods run in another dtype than their caller. `dtype` is that of autocast."""

    def __init__(self, model: nn.Module, plan: Plan, dtype: torch.dtype) -> None:
        self._model, self._plan = model, plan
        self._dtypes = [plan.get("", dtype)]
        modules = dict(named_modules(model, shared=True))
        self.methods = {(path, "forward"): plan[path] for path in plan if has_forward(modules[path])}
        """The dtype for each module path and method name. Those of the plan's entries count even if they were idle."""
        self.nested = False
        """Whether 16-bit tensors cross into fp32 code inside containers."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap the methods that the plan covers, to record their calls. Enter it while the plan is attached."""
        with contextlib.ExitStack() as stack:
            for path, module in named_modules(self._model):
                if (dtype := dtype_at(self._plan, path)) is not None:
                    regions = {name: value for name, value in vars(module).items() if is_ours(value)}
                    spies = {name: self._spy(region, path, name, dtype) for name, region in regions.items()}
                    stack.enter_context(patched(module, **spies))
            yield

    def _spy(self, region: Any, path: str, name: str, dtype: torch.dtype) -> Callable[..., Any]:
        """Return `region` such that each call notes whether it changes the dtype, and whether containers cross that."""

        @functools.wraps(region)
        def spy(*args: Any, **kwargs: Any) -> Any:
            switches = dtype != self._dtypes[-1]
            if switches:
                self.methods[path, name] = dtype
                inside = tensors_in([value for value in (*args, *kwargs.values()) if not isinstance(value, Tensor)])
                self.nested |= dtype == torch.float32 and any(tensor.dtype in HALF for tensor in inside)
            self._dtypes.append(dtype)
            try:
                output = region(*args, **kwargs)
            finally:
                self._dtypes.pop()
            self.nested |= switches and dtype != torch.float32 and not isinstance(output, Tensor)
            return output

        return spy
