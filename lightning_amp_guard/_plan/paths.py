"""Module paths, such as `encoder.layers.0`, as plans and incidents spell them. The root module's is `""`.

They leave out wrappers, such as DDP and that of `torch.compile`, so this file also knows how to see through those.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from lightning_amp_guard._utils.frameworks import ENTRY_POINTS, WRAPPED
from lightning_amp_guard._utils.torch_private import COMPILED, is_call_compiled, is_compiled


def entry_for(plan: Mapping[str, object], path: str) -> str | None:
    """Return the innermost entry that covers `path`, if any does."""
    while path and path not in plan:
        path = parent_of(path)
    return path if path in plan else None


def dtype_at(plan: Mapping[str, torch.dtype], path: str) -> torch.dtype | None:
    """Return the dtype that `plan` gives the module at `path`, or None if no entry covers it."""
    entry = entry_for(plan, path)
    return None if entry is None else plan[entry]


def in_order(path: str) -> list[str]:
    """Return a sort key that puts `layers.2` before `layers.10`."""
    return [part.zfill(12) if part.isdigit() else part for part in path.split(".")]


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def ancestors_of(path: str) -> Iterator[str]:
    """Yield the paths above `path`, from its parent to the root."""
    while path:
        yield (path := parent_of(path))


def is_within(path: str, ancestor: str) -> bool:
    """Return whether `path` is `ancestor` or lies below it."""
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def near_names(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests what a misspelt `name` may have meant."""
    known = [path for path in known if path]
    same_ending = [path for path in known if path.endswith("." + name)]
    if near := same_ending[:3] or difflib.get_close_matches(name, known, cutoff=0.5):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Paths are those of model.named_modules(), such as {', '.join(map(repr, known[:3] or ['']))}."


def misspelt(name: str, entries: Iterable[str]) -> list[str]:
    """Return the `entries` and their parents that `name` just misses. Siblings such as `netG` and `netD` do not."""
    parts = [entry.split(".") for entry in entries]
    known = sorted({".".join(path[: end + 1]) for path in parts for end in range(len(path))})
    return [path for path in known if path.endswith("." + name) or _differs_by_a_slip(path, name)]


def _differs_by_a_slip(path: str, name: str) -> bool:
    """Return whether the two differ by case, by one letter more, or by two letters that have changed places."""
    short, long = sorted((path.lower(), name.lower()), key=len)
    letters = [at for at, letter in enumerate(long) if letter.isalpha()]
    dropped = {long[:at] + long[at + 1 :] for at in letters}
    swapped = {long[: at - 1] + long[at] + long[at - 1] + long[at + 1 :] for at in letters if at}
    return short in {long, *dropped, *swapped}


def named_modules(model: nn.Module, *, shared: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Yield `model.named_modules()` as it would read without wrappers. `shared` lists a module under all its paths."""
    for path, module in model.named_modules(remove_duplicate=not shared):
        if not any(name in module._modules for name in WRAPPED):
            yield clean_path(path), module


def clean_path(path: str) -> str:
    """Return `path` without the parts that wrappers add, such as `_orig_mod`."""
    return ".".join(part for part in path.split(".") if part not in WRAPPED)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers, such as DDP and that of `torch.compile`."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = next((inner for name, inner in module._modules.items() if name in WRAPPED), None)
    return module if inner is None else unwrapped(inner)


def compiled_in(model: nn.Module) -> list[nn.Module]:
    """Return the modules in `model` that a wrapper of `torch.compile` holds."""
    return [inner for module in model.modules() for name, inner in module.named_children() if name == COMPILED]


def compiles_children(module: nn.Module) -> bool:
    """Return whether `module` is the wrapper of `torch.compile`, or one of its entry points is compiled."""
    methods = (getattr(module, name, None) for name in ("forward", *ENTRY_POINTS))
    return COMPILED in module._modules or any(map(is_compiled, methods))


def has_compiled_parts(model: nn.Module) -> bool:
    """Whether any module is seen to be compiled. A compiled function shows only when it runs."""
    return any(compiles_children(module) or is_call_compiled(module) for module in model.modules())
