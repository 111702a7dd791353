"""The options of the guard, checked."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

import torch
from torch import nn

from lightning_amp_guard._diagnosis.finding import Settings
from lightning_amp_guard._plan import Plan, dtype_named
from lightning_amp_guard._plan.paths import dtype_at
from lightning_amp_guard._plan.promotions import check_pins, resolve_pins, select
from lightning_amp_guard._plan.selectors import Selector, check_selectors
from lightning_amp_guard._plan.weights import modules_training_in, widen_modules
from lightning_amp_guard._run.loss_scale import COLLAPSED, NO_SCALE, LossScale
from lightning_amp_guard._tracing.suspects import Screen
from lightning_amp_guard._utils import checks
from lightning_amp_guard._utils.checks import NUMBER, check
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.memory import has_native_bf16

OnFault = Literal["repair", "warn", "raise"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `GuardedPrecision` for what each one means."""

    dtype: torch.dtype = torch.float16
    on_fault: OnFault = "repair"
    plan: Mapping[Selector, torch.dtype | str] = field(default_factory=dict)
    never_promote: tuple[Selector, ...] = ()
    allow_bf16: bool | None = None
    max_fp32_share: float = 0.25
    audit: bool = True
    patience: int = 20
    hold_scheduler_on_skip: bool = False
    emulate_cuda: bool = True
    state: Sequence[Any] = ()
    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min_scale: float = 2.0**-14

    @classmethod
    def of(cls, owner: str, given: Mapping[str, Any]) -> Options:
        """The options that were `given` to the class `owner` as keywords."""
        known = [entry.name for entry in fields(cls)]
        for name in given.keys() - known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"Its options are {', '.join(known)}."
            raise TypeError(f"{owner}() got an unexpected keyword argument {name!r}. {hint}")
        return cls(**given)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _half_dtype(self.dtype))
        if self.on_fault not in get_args(OnFault):
            raise ValueError(f"on_fault must be 'repair', 'warn' or 'raise', got {self.on_fault!r}.")
        object.__setattr__(self, "plan", {} if self.plan is None else check_pins(self.plan))
        object.__setattr__(self, "never_promote", check_selectors(self.never_promote, "never_promote"))
        object.__setattr__(self, "state", tuple(self.state) if isinstance(self.state, (list, tuple)) else (self.state,))
        for owner in self.state:
            if not all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict")):
                raise TypeError(f"state takes objects with state_dict() and load_state_dict(), got {owner!r:.80}.")
        for name in ("audit", "hold_scheduler_on_skip", "emulate_cuda"):
            checks.flag(name, getattr(self, name))
        for name in ("patience", "growth_interval"):
            checks.steps(name, getattr(self, name))
        check("allow_bf16", self.allow_bf16, (bool, type(None)), "True, False or None")
        check("max_fp32_share", self.max_fp32_share, NUMBER, "a share from 0 to 1", lambda value: 0 <= value <= 1)
        check("growth_factor", self.growth_factor, NUMBER, "above 1", lambda value: 1 < value < math.inf)
        check("backoff_factor", self.backoff_factor, NUMBER, "between 0 and 1", lambda value: 0 < value < 1)
        check("min_scale", self.min_scale, NUMBER, "at least 2**-64", lambda value: 2.0**-64 <= value < math.inf)
        within = f"from min_scale ({self.min_scale}) to 2**64"
        check("init_scale", self.init_scale, NUMBER, within, lambda value: self.min_scale <= value <= 2.0**64)

    @property
    def first_scale(self) -> LossScale:
        """The loss scale that a run begins with."""
        if self.dtype != torch.float16:
            return NO_SCALE
        factors = float(self.growth_factor), float(self.backoff_factor)
        return LossScale(float(self.init_scale), *factors, self.growth_interval, float(self.min_scale))

    def settings(
        self, plan: Plan, scale: LossScale, forbidden: tuple[str, ...], device: torch.device, screen: Screen
    ) -> Settings:
        """Return what a diagnosis may do about a step under `plan` and at `scale`."""
        has_collapsed = scale.value <= COLLAPSED and not scale.is_fixed
        return Settings(
            plan=plan,
            dtype=self.dtype,
            scale=scale.value,
            has_scale=not scale.is_fixed,
            top_scale=max(scale.value, self.init_scale) if has_collapsed else scale.value,
            min_scale=scale.minimum,
            forbidden=forbidden,
            allow_bf16=self.bf16_allowed(device),
            max_fp32_share=self.max_fp32_share,
            screen=screen,
        )

    def bf16_allowed(self, device: torch.device) -> bool:
        return has_native_bf16(device) if self.allow_bf16 is None else self.allow_bf16

    def check_device(self, device: torch.device) -> None:
        """Raise if the run is to be in bf16 on a GPU that only emulates it, unless the user has asked for that."""
        if self.dtype == torch.bfloat16 and device.type == "cuda" and not (self.allow_bf16 or has_native_bf16(device)):
            raise ValueError(
                f"{device} has no bf16 in hardware, which came with Ampere (A100, RTX 30). Train in fp16, with "
                "precision='guarded16' or dtype=torch.float16, or pass allow_bf16=True to have it emulated, slowly."
            )

    @property
    def untrainable(self) -> tuple[torch.dtype, ...]:
        """The dtypes in which weights cannot be trained: they cannot be unscaled, and Adam's eps is 0 in fp16."""
        return HALF if self.dtype == torch.float16 else (torch.float16,)

    def widen(self, model: nn.Module) -> list[str]:
        """Store such weights in fp32, and return their modules' paths."""
        found = modules_training_in(model, self.untrainable)
        widen_modules(model, found)
        return list(found)

    def resolve(self, model: nn.Module) -> tuple[Plan, tuple[str, ...]]:
        """The pins, and the paths that may never be promoted, in `model`."""
        pins = resolve_pins(model, self.plan)
        forbidden = tuple(path for selector in self.never_promote for path in select(model, selector, "never_promote"))
        for path in forbidden:
            if dtype_at(pins, path) == torch.float32:
                raise ValueError(f"{path!r} is pinned to fp32 by plan and also in never_promote. Remove it from one.")
        return pins, forbidden


def _half_dtype(value: object) -> torch.dtype:
    dtype = dtype_named(value)
    if dtype not in HALF:
        raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, got {value!r}.")
    return dtype
