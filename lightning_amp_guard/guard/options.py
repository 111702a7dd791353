"""The plugin's options, checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from lightning_amp_guard.plan.selectors import Selector

OnFault = Literal["repair", "warn", "raise"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `GuardedPrecision` for what each one means."""

    on_fault: OnFault
    pins: Mapping[Selector, torch.dtype]
    never_promote: tuple[Selector, ...]
    allow_bf16: bool | None
    max_fp32_share: float
    audit: bool
    patience: int
    hold_scheduler_on_skip: bool
    emulate_cuda: bool
    init_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    min_scale: float

    def __post_init__(self) -> None:
        if self.on_fault not in get_args(OnFault):
            raise ValueError(f"on_fault must be 'repair', 'warn' or 'raise', got {self.on_fault!r}.")
        for name in ("audit", "hold_scheduler_on_skip", "emulate_cuda"):
            self._check(name, (bool,), "True or False")
        self._check("allow_bf16", (bool, type(None)), "True, False or None")
        for name in ("patience", "growth_interval"):
            self._check(name, (int,), "a number of steps, 1 or more", lambda value: value >= 1)
        number = (int, float)
        self._check("max_fp32_share", number, "a share from 0 to 1", lambda value: 0 <= value <= 1)
        self._check("growth_factor", number, "above 1", lambda value: 1 < value < math.inf)
        self._check("backoff_factor", number, "between 0 and 1", lambda value: 0 < value < 1)
        self._check("min_scale", number, "at least 2**-64", lambda value: 2.0**-64 <= value < math.inf)
        within = f"from min_scale ({self.min_scale}) to 2**64"
        self._check("init_scale", number, within, lambda value: self.min_scale <= value <= 2.0**64)

    def _check(
        self, name: str, types: tuple[type, ...], wanted: str, holds: Callable[[Any], bool] = lambda _: True
    ) -> None:
        value = getattr(self, name)
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise TypeError(f"{name} must be {wanted}, got {value!r}.")
        if not holds(value):
            raise ValueError(f"{name} must be {wanted}, got {value!r}.")

    def bf16_allowed(self, device: torch.device) -> bool:
        if self.allow_bf16 is not None:
            return self.allow_bf16
        # By default torch also says yes on a T4 or a V100, where bf16 is emulated and slower than fp32.
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
