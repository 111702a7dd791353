"""The paths, globs and classes by which users name modules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lightning_amp_guard._plan.paths import clean_path, near_names

Selector = str | type[nn.Module]


def check_selectors(value: Any, option: str) -> tuple[Selector, ...]:
    """Return one selector or several as a tuple, or raise a `TypeError` that names `option`."""
    selectors = tuple(value) if isinstance(value, Iterable) and not isinstance(value, (str, nn.Module)) else (value,)
    for selector in selectors:
        if not isinstance(selector, str) and not (isinstance(selector, type) and issubclass(selector, nn.Module)):
            shown = f"an instance of {type(selector).__name__}" if isinstance(selector, nn.Module) else repr(selector)
            raise TypeError(
                f"{option} got {shown}. Name modules by path ('decoder.4'), glob ('blocks.*.attention') or class "
                "(nn.ConvTranspose2d)."
            )
    return selectors


def as_text(selector: Selector) -> str:
    """Return a selector as a plan stores it, where a class reads `<torch.nn.modules.linear.Linear>`."""
    return selector if isinstance(selector, str) else f"<{selector.__module__}.{selector.__qualname__}>"


def is_class(text: str) -> bool:
    return text.startswith("<") and text.endswith(">")


def matches(selector: Selector, modules: Mapping[str, nn.Module]) -> list[str]:
    """Return the paths of those `modules` that `selector` names."""
    if not isinstance(selector, str):
        return [path for path, module in modules.items() if isinstance(module, selector)]
    pattern = clean_path(selector)
    if pattern in modules:
        return [pattern]
    if is_class(selector):
        return [path for path, module in modules.items() if selector in map(as_text, type(module).__mro__)]
    return [path for path in modules if path and fnmatchcase(path, pattern)]


def hint(selector: Selector, modules: Mapping[str, nn.Module]) -> str:
    """Return a sentence on what a `selector` that matches nothing may have meant."""
    classes = {type(module) for module in modules.values()}
    if not isinstance(selector, str) or is_class(selector):
        return f"Its modules are of the classes {', '.join(sorted({cls.__name__ for cls in classes}))}."
    if selector.endswith((".json", ".ckpt")):
        return f"To use a saved plan, pass Plan.load({selector!r})."
    name = selector.removeprefix("torch.").removeprefix("nn.")
    if any(base.__name__ == name for cls in classes for base in cls.__mro__):
        spelt = f"nn.{name}" if hasattr(nn, name) else name
        return f"To select by class, pass the class itself, {spelt}, without quotes."
    return near_names(clean_path(selector), modules)
