"""Going on from an earlier run: from a checkpoint, or with a model that another Trainer in this process has had.

Libraries that build their own Trainer need the second.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_amp_guard._diagnosis.finding import SEARCH_FLOOR
from lightning_amp_guard._incident import figure, listing
from lightning_amp_guard._plan import CHECKPOINT_KEY, encode
from lightning_amp_guard._plan.paths import clean_path, named_modules, parent_of
from lightning_amp_guard._plan.promotions import Promotion
from lightning_amp_guard._plan.regions import is_ours
from lightning_amp_guard._plan.weights import set_dtype
from lightning_amp_guard._report.listener import log
from lightning_amp_guard._rollback.health import non_finite_weights
from lightning_amp_guard._run.guard_state import GuardState, limits_in
from lightning_amp_guard._run.loss_scale import NO_SCALE, LossScale
from lightning_amp_guard._utils.errors import ignoring
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.tensors import is_measurable, local

STOCK_KEY = "MixedPrecision"
# By `id`, since a module may define equality. Nothing is put on the model, so nothing gets into its pickles.
_earlier = WeakIdKeyDictionary()


def resume_from_stock(state: Mapping[str, Any], first: LossScale) -> LossScale:
    """Return the loss scale of a 16-mixed run, unless it had collapsed."""
    if not state["scale"] < math.inf:
        raise ValueError(f"its loss scale is {state['scale']}")
    if state["scale"] >= SEARCH_FLOOR or first.is_fixed:
        return first.resumed(state)
    log.warning(
        "amp-guard: the loss scale in this checkpoint had collapsed to %s; it starts again from %s",
        figure(state["scale"]),
        figure(first.value),
    )
    return first


def reload_widened(model: nn.Module, saved: Mapping[str, Any], widened: Collection[str]) -> None:
    """Lightning loads weights before they are widened, which rounds them through fp16. Load those again."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        value = saved.get(name)
        if parent_of(clean_path(name)) in widened and isinstance(value, torch.Tensor) and value.dtype not in HALF:
            if tensor.dtype in HALF:
                set_dtype(tensor, value.dtype)
            tensor.data.copy_(value)


def warn_of_damage(model: nn.Module) -> None:
    """Name the weights and buffers that were loaded as NaN. They may hold inf on purpose."""
    weights = [name for name, top in non_finite_weights(model).items() if top == "nan"]
    buffers = [name for name, t in model.named_buffers() if is_measurable(local(t)) and local(t).isnan().any()]
    if weights or buffers:
        warnings.warn(
            f"amp-guard: this checkpoint already holds non-finite values in {listing([*weights, *buffers], 8)}. "
            "No change of precision can mend them: resume from an earlier checkpoint, or reset them.",
            stacklevel=2,
        )


def state_in(checkpoint: Mapping[str, Any]) -> GuardState | None:
    """Return the guard's state in a checkpoint, if it has one that this release can read."""
    with ignoring(KeyError, TypeError, ValueError):
        guard_state = GuardState(NO_SCALE)
        guard_state.load_state_dict(checkpoint[CHECKPOINT_KEY])
        guard_state.limit(limits_in(checkpoint[CHECKPOINT_KEY]))
        return guard_state
    return None


def remember(model: nn.Module, guard_state: GuardState) -> None:
    """Keep the repairs and the plan of a run that has ended, for as long as `model` lives."""
    _earlier[model] = list(guard_state.promotions), guard_state.plan


def recall(model: nn.Module) -> list[Promotion]:
    """Return the repairs that earlier runs have made to `model`, for the modules that it still has."""
    promotions, _ = _earlier.get(model, ([], None))
    paths = dict(named_modules(model, shared=True)) if promotions else {}
    return [promotion.within(paths) for promotion in promotions]


def warn_if_not_followed(model: nn.Module, precision: str, checkpoint: Mapping[str, Any]) -> None:
    """Call when a stock Trainer in 16 bits starts on `model`, with the `checkpoint` that it has loaded, if any."""
    saved = state_in(checkpoint)
    plan = saved.plan if saved else _earlier.get(model, ([], None))[1]
    if plan and not any(is_ours(value) for module in model.modules() for value in vars(module).values()):
        log.warning(
            "amp-guard: this %s was run with the plan %s, and a Trainer in plain %s does not follow it, so it runs "
            "without the repairs. Give it a guarded precision, or first call plan.apply(model). A guarded Trainer's "
            "own `precision` reads as the stock one, so it cannot be passed on.",
            type(model).__name__,
            encode(plan),
            precision,
        )
