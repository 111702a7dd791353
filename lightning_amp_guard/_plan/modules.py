"""Module paths, as plans and incidents spell them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_amp_guard._utils.frameworks import ENTRY_POINTS, WRAPPED


def named_modules(model: nn.Module, *, shared: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Yield `model.named_modules()` as it would read without wrappers. `shared` lists a module under all its paths."""
    for path, module in model.named_modules(remove_duplicate=not shared):
        if not any(name in module._modules for name in WRAPPED):
            yield clean_path(path), module


def clean_path(path: str) -> str:
    """Return `path` without the parts that wrappers add, such as `_orig_mod`."""
    return ".".join(part for part in path.split(".") if part not in WRAPPED)


def _wrapped_in(module: nn.Module) -> nn.Module | None:
    """Return the module that `module` is a mere wrapper of, if it is one."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return module.module
    return next((inner for name, inner in module._modules.items() if name in WRAPPED), None)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers, such as DDP and that of `torch.compile`."""
    while (inner := _wrapped_in(module)) is not None:
        module = inner
    return module


def compiled_in(model: nn.Module) -> list[nn.Module]:
    """Return the modules in `model` that a wrapper of `torch.compile` holds."""
    return [inner for module in model.modules() if (inner := module._modules.get("_orig_mod")) is not None]


def is_call_compiled(module: nn.Module) -> bool:
    """Return whether `module.compile()` has been called."""
    return getattr(module, "_compiled_call_impl", None) is not None


def compiles_children(module: nn.Module) -> bool:
    """Return whether `module` is the wrapper of `torch.compile`, or one of its ways in is compiled."""
    methods = (getattr(module, name, None) for name in ("forward", *ENTRY_POINTS))
    return "_orig_mod" in module._modules or any(map(_is_compiled, methods))


def has_compiled_parts(model: nn.Module) -> bool:
    """Whether any module is seen to be compiled. A compiled function shows only when it runs."""
    return any(compiles_children(module) or is_call_compiled(module) for module in model.modules())


def _is_compiled(function: Any) -> bool:
    while function is not None:
        if hasattr(function, "_torchdynamo_orig_callable"):
            return not getattr(function, "_torchdynamo_disable", False)
        function = getattr(function, "__wrapped__", None)
    return False
