"""Checking what users pass, so that a mistake shows at once and not hours into a run."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
NUMBER = (int, float)


class MisuseError(ValueError):
    """The guard was called with something unsupported. The step has not failed, so nothing is diagnosed."""


def check(
    name: str, value: T, types: tuple[type, ...], wanted: str, holds: Callable[[Any], bool] = lambda _: True
) -> T:
    """Return `value`, or raise an error that says what the option `name` must be."""
    typed = isinstance(value, types) and (bool in types or not isinstance(value, bool))
    if not (typed and holds(value)):
        raise (ValueError if typed else TypeError)(f"{name} must be {wanted}, got {value!r}.")
    return value


def flag(name: str, value: bool) -> bool:
    return check(name, value, (bool,), "True or False")


def steps(name: str, value: int) -> int:
    return check(name, value, (int,), "a number of steps, 1 or more", lambda value: value >= 1)


def non_negative(name: str, value: float) -> float:
    return float(check(name, value, NUMBER, "a finite number, 0 or more", lambda value: 0 <= value < math.inf))


def check_version(version: object, newest: int, what: str) -> None:
    """Raise unless `version` is a format version from 1 to `newest`. `what` names the stored thing in the message."""
    if type(version) is not int or version < 1:
        raise ValueError(f'{what} has no valid "version" (found {version!r}). The current version is {newest}.')
    if version > newest:
        raise ValueError(
            f"{what} has format version {version}, and this release reads up to {newest}. Upgrade lightning_amp_guard."
        )
