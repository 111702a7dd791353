"""Module paths, as plans and incidents spell them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

# torch.compile and checkpoint_wrapper put the real module under these names.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def named_modules(model: nn.Module, *, shared: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """`model.named_modules()` as it would read without wrappers. `shared` lists a module under all its paths."""
    for path, module in model.named_modules(remove_duplicate=not shared):
        if not any(name in module._modules for name in _WRAPPED):
            yield clean_path(path), module


def clean_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPED)
