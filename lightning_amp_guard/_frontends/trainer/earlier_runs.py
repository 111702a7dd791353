"""Taking a model's plan along to the next guarded Trainer in the process, as libraries that build their own need."""

from __future__ import annotations

import weakref

from torch import nn

from lightning_amp_guard._plan import Plan, encode
from lightning_amp_guard._plan.modules import named_modules
from lightning_amp_guard._plan.promotions import Promotion
from lightning_amp_guard._plan.regions import is_ours
from lightning_amp_guard._report.listener import log
from lightning_amp_guard._run.ledger import Ledger

# By `id`, since a module may define equality. Nothing is put on the model, so nothing gets into its pickles.
_promotions: dict[int, list[Promotion]] = {}


def remember(model: nn.Module, ledger: Ledger) -> None:
    if id(model) not in _promotions:
        weakref.finalize(model, _promotions.pop, id(model), None)
    _promotions[id(model)] = list(ledger.promotions)


def recall(model: nn.Module) -> list[Promotion]:
    """The repairs that earlier runs have made to `model`, for the modules that it still has."""
    paths = dict(named_modules(model, shared=True)) if _promotions.get(id(model)) else {}
    earlier = _promotions.get(id(model), [])
    return [
        p._replace(entries=Plan({path: name for path, name in encode(p.entries).items() if path in paths}))
        for p in earlier
    ]


def warn_if_left_behind(model: nn.Module, precision: str) -> None:
    """Call when a stock Trainer starts on `model`. Some libraries build one from a guarded Trainer's `precision`."""
    if not precision.endswith("-mixed") or not _promotions.get(id(model)):
        return
    if not any(is_ours(value) for module in model.modules() for value in vars(module).values()):
        log.warning(
            "amp-guard: an earlier run repaired this %s, and this Trainer runs it in plain %s, without the repairs. "
            "Give it a guarded precision, or apply the plan. A guarded Trainer's own `precision` reads as the stock "
            "one, so it cannot be passed on.",
            type(model).__name__,
            precision,
        )
