"""Turning the paths, globs and classes that users write into module paths."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from lightning_amp_guard._plan import STRICT, Plan, encode, is_strict, parse_dtype
from lightning_amp_guard._plan.modules import clean_path, named_modules
from lightning_amp_guard._plan.paths import near_names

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


def check_pins(value: Any) -> dict[Selector, torch.dtype | str]:
    """Return the user's `plan=` as a mapping from selectors to dtypes. Selectors that come without dtypes mean fp32."""
    if isinstance(value, os.PathLike):
        raise TypeError(f"plan got a file. To use a saved plan, pass Plan.load({os.fspath(value)!r}).")
    if isinstance(value, Mapping):
        given: Mapping[Any, Any] = encode(value) if isinstance(value, Plan) else value
        keys = check_selectors(list(given), "plan")
        return {key: STRICT if is_strict(given[key]) else parse_dtype(given[key], key) for key in keys}
    return dict.fromkeys(check_selectors(value, "plan"), torch.float32)


def select(model: nn.Module, selector: Selector, option: str) -> list[str]:
    """Return the paths that `selector` matches, or raise a `ValueError` if there are none."""
    modules = dict(named_modules(model, shared=True))
    if isinstance(selector, str):
        pattern = clean_path(selector)
        found = [pattern] if pattern in modules else [path for path in modules if path and fnmatchcase(path, pattern)]
        hint = near_names(pattern, modules)
        if pattern.endswith((".json", ".ckpt")):
            hint = f"To use a saved plan, pass Plan.load({selector!r})."
    else:
        found = [path for path, module in modules.items() if isinstance(module, selector)]
        hint = f"Its modules are of the classes {', '.join(sorted({type(m).__name__ for m in modules.values()}))}."
    if not found:
        raise ValueError(f"{selector!r} in {option} matches no module of {type(model).__name__}. {hint}")
    return found


def resolve_pins(model: nn.Module, pins: Mapping[Selector, torch.dtype | str]) -> Plan:
    """Return the plan that gives each selected module its dtype. Where selectors overlap, the later one wins."""
    return Plan({path: dtype for selector, dtype in pins.items() for path in select(model, selector, "plan")})
