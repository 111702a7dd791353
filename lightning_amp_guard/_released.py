"""Loading what release 1baa1c2 pickled, whose files name the modules of that release."""

from __future__ import annotations

import collections
import sys
import types
from typing import Any

from lightning_amp_guard.guard.loss_scale import LossScale
from lightning_amp_guard.incident import to_record
from lightning_amp_guard.integrations.callbacks.activation_range import ActivationRangeMonitor
from lightning_amp_guard.integrations.callbacks.loss_scale import LossScaleMonitor
from lightning_amp_guard.integrations.callbacks.non_finite import NonFiniteDetector
from lightning_amp_guard.integrations.trainer.plugin import GuardedPrecision
from lightning_amp_guard.plan import encode
from lightning_amp_guard.plan.calls import call_in
from lightning_amp_guard.ranges.hooks import _Hook
from lightning_amp_guard.ranges.metric import ModuleRange, Range


class _Attributes:
    """Takes the place of a private class. What it held is read by the migration of the public object around it."""


def _migrating(cls: type, migrate: Any) -> type:
    """A class to unpickle as, whose instances then become those of `cls` through `migrate(instance, old)`."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = cls
        migrate(self, types.SimpleNamespace(**state))

    return type(cls.__name__, (cls,), {"__setstate__": __setstate__})


def _plugin(plugin: Any, old: Any) -> None:
    options, ledger = dict(vars(old._options)), old._ledger
    plugin.__init__(plan=options.pop("pins"), **options)
    plugin.load_state_dict(
        {
            "version": 1,
            "scaler": old._scaling.policy.to_record(),
            "plan": encode(ledger.plan),
            "training_plan": encode(ledger.training_plan),
            "half_flop_share": ledger.half_flop_share,
            "incidents": list(map(to_record, ledger.incidents)),
            "updates": list(map(vars, ledger.updates)),
            "widened": ledger.widened,
            "first_loss": ledger.trend.first,
            "latest_losses": ledger.trend.latest,
            "audit": ledger.schedule._asdict(),
        }
    )


def _scales(monitor: Any, old: Any) -> None:
    monitor.__init__(collapse_below=old.collapse_below)
    monitor.load_state_dict({"version": 1, "step": old._step, "written": old._written, "history": vars(old._history)})


def _ranges(monitor: Any, old: Any) -> None:
    names = ("every_n_steps", "min_headroom_bits", "top_k", "eager_samples")
    monitor.__init__(**{name: getattr(old, name) for name in names})
    state = {name: getattr(old, f"_{name}") for name in ("due", "flagged", "suspected", "request")}
    monitor.load_state_dict(
        state | {"version": 1, "charts": {"tags": old._charts._tags, "map": vars(old._charts._map)}}
    )
    monitor._log.ranges = old._ranges


def _detector(monitor: Any, old: Any) -> None:
    monitor.__init__(on_fault=old.on_fault, save_batch=old.save_batch)
    monitor.incidents = old.incidents


_PLUGIN = _migrating(GuardedPrecision, _plugin)
_NAMES: dict[str, dict[str, Any]] = {
    "engine": {},
    "engine.regions": {"_call_in": call_in},
    "engine.taps": {"_Tap": _Hook},
    "engine.audit": {"Schedule": collections.namedtuple("Schedule", "step next_step second_looks scale retried")},
    "engine.scale": {"LossScale": LossScale},
    "engine.trend": {"LossTrend": _Attributes},
    "trainer": {},
    "trainer.plugin": {"GuardedPrecision": _PLUGIN},
    "trainer.registration": {"LegacyGuardedPrecision": _PLUGIN},
    "trainer.ledger": {"Ledger": _Attributes, "UpdateCount": _Attributes},
    "trainer.options": {"Options": _Attributes},
    "trainer.scaling": {"Scaling": _Attributes},
    "callbacks": {},
    "callbacks.activation_range": {"ActivationRangeMonitor": _migrating(ActivationRangeMonitor, _ranges)},
    "callbacks.loss_scale": {"LossScaleMonitor": _migrating(LossScaleMonitor, _scales)},
    "callbacks.non_finite": {"NonFiniteDetector": _migrating(NonFiniteDetector, _detector)},
    "callbacks.heat_map": {"HeatMap": _Attributes},
    "callbacks.range_charts": {"RangeCharts": _Attributes},
    "callbacks.range_metric": {"ModuleRange": ModuleRange, "Range": Range},
    "callbacks.scale_history": {"ScaleHistory": _Attributes},
}


def install() -> None:
    for name, contents in _NAMES.items():
        module = sys.modules[f"{__package__}.{name}"] = types.ModuleType(f"{__package__}.{name}")
        vars(module).update(contents)
