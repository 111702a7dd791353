"""Opens the pickles of commits 1baa1c2 and e314795, which hold private classes and their attributes.

`install` gives the names in those files something to resolve to. The other functions turn the attributes of a public
object into the options and the state that it is pickled with now. Nothing here imports from the package.
"""

from __future__ import annotations

import collections
import contextlib
import pkgutil
import sys
import types
from typing import Any

Upgraded = tuple[dict[str, Any], dict[str, Any]]
"""The arguments of the constructor, and the state to load."""


class _Attributes:
    """Takes the place of a private class, and keeps what that held."""


def _tuple(fields: str) -> type:
    return collections.namedtuple("Fields", fields)


_LOSS_SCALE = _tuple("value growth_factor backoff_factor growth_interval minimum clean_steps helps_down_to")

_PUBLIC = [
    # Both commits
    "incident.Incident",
    "incident.AmpGuardError",
    "plan.Plan",
    # 1baa1c2
    "callbacks.activation_range.ActivationRangeMonitor",
    "callbacks.loss_scale.LossScaleMonitor",
    "callbacks.non_finite.NonFiniteDetector",
    "trainer.plugin.GuardedPrecision",
    # e314795
    "integrations.callbacks.activation_range.ActivationRangeMonitor",
    "integrations.callbacks.loss_scale.LossScaleMonitor",
    "integrations.callbacks.non_finite.NonFiniteDetector",
    "integrations.trainer.plugin.GuardedPrecision",
]
"""The classes that the package now exports under the same name."""
_ONLY_ATTRIBUTES = [
    # 1baa1c2
    "callbacks.heat_map.HeatMap",
    "callbacks.range_charts.RangeCharts",
    "callbacks.range_metric.ModuleRange",
    "callbacks.range_metric.Range",
    "callbacks.range_metric.Sample",
    "callbacks.scale_history.ScaleHistory",
    "engine.trend.LossTrend",
    "trainer.ledger.Ledger",
    "trainer.ledger.UpdateCount",
    "trainer.options.Options",
    "trainer.scaling.Scaling",
    # e314795
    "guard.ledger.Ledger",
    "guard.options.Options",
    "guard.scaler.Scaler",
    "ranges.metric.ModuleRange",
    "ranges.metric.Range",
    "ranges.metric.Sample",
    "report.error_charts.ErrorCharts",
    "report.heat_map.HeatMap",
    "report.incident_log.IncidentLog",
    "report.range_charts.RangeCharts",
    "report.range_log.RangeLog",
    "report.scale_log.ScaleHistory",
    "report.scale_log.ScaleLog",
]
"""The private classes for which `_Attributes` stands in."""
_OTHERS: dict[str, Any] = {
    # 1baa1c2
    "engine.audit.Schedule": _tuple("step next_step second_looks scale retried"),
    "engine.regions._call_in": "Plan.call_in",
    "engine.scale.LossScale": _LOSS_SCALE,
    "engine.taps._Tap": lambda: contextlib.nullcontext().__exit__,
    "trainer.registration.LegacyGuardedPrecision": "GuardedPrecision.Legacy",
    # e314795
    "base.repeats.Once": type("Once", (set,), {}),
    "guard.loss_scale.LossScale": _LOSS_SCALE,
    "guard.schedule.Schedule": _tuple("step next_step scale retried"),
    "guard.track.Track": _tuple("scale schedule trend counts"),
    "guard.track.UpdateCount": _tuple("applied skipped searching stalled"),
    "guard.trend.LossTrend": _tuple("first latest"),
    "integrations.trainer.registration.LegacyGuardedPrecision": "GuardedPrecision.Legacy",
    "plan.calls.call_in": "Plan.call_in",
    "plan.calls.call_strictly": "Plan.call_strictly",
    "plan.calls.call_spared": "Plan.call_spared",
    "plan.calls.call_half_model": "Plan.call_half_model",
    "plan.promotions.Limits": _tuple("forbidden allow_bf16 dtype"),
    "plan.promotions.Promotion": _tuple("entries to_bf16 for_training step"),
    "ranges.hooks._Hook": lambda: contextlib.nullcontext().__exit__,
    "report.listener.Update": _tuple("optimizer applied scale_before scale_after"),
}
"""What stands in for each of the other names. A string is a name in today's package."""


def install() -> None:
    """Put a module in `sys.modules` for each one that the files name, which is where pickle finds it."""
    public = {old: old.rpartition(".")[2] for old in _PUBLIC}
    for old, value in (public | dict.fromkeys(_ONLY_ATTRIBUTES, _Attributes) | _OTHERS).items():
        path, _, name = f"{__package__}.{old}".rpartition(".")
        module = sys.modules.setdefault(path, types.ModuleType(path))
        setattr(module, name, pkgutil.resolve_name(f"{__package__}:{value}") if isinstance(value, str) else value)


def plan(old: dict[str, Any]) -> dict[str, Any]:
    return old["_entries"] | dict.fromkeys(old.get("strict", ()), "float32-strict")


def plugin(attributes: dict[str, Any]) -> Upgraded:
    """Return the options and the state of a plugin from the attributes of its old pickle."""
    own = "_scaling _pinned _session _attached" if "_scaling" in attributes else "_scaler _run"
    old = _take(attributes, f"{own} _options _ledger _forbidden _widened _training")
    options, ledger = dict(vars(old._options)), old._ledger
    state = {name: getattr(ledger, name) for name in ("plan", "training_plan", "half_flop_share", "widened")}
    state["incidents"] = list(map(vars, ledger.incidents))
    if "pins" in options:
        options["plan"] = options.pop("pins")
        track = _track(old._scaling.policy, ledger.schedule, ledger.trend, map(vars, ledger.updates))
        return options, state | track | {"version": 1}
    scale, schedule, trend, counts = ledger.tracks[""]
    state |= _track(scale, schedule, trend, (count._asdict() for count in counts))
    state |= {"pins": ledger.pins, "promotions": [promotion._asdict() for promotion in ledger.promotions]}
    state |= {"limits": ledger._limits._asdict(), "dtype": ledger._limits.dtype, "dismissed": ledger.dismissed}
    return options, state | {"version": 2}


def _track(scale: Any, schedule: Any, trend: Any, counts: Any) -> dict[str, Any]:
    """Return the record of an old loss scale, schedule and trend, as a checkpoint has it."""
    return {
        "scaler": {"scale": scale.value, "growth_factor": scale.growth_factor, "_growth_tracker": scale.clean_steps},
        "audit": schedule._asdict(),
        "first_loss": trend.first,
        "latest_losses": trend.latest,
        "updates": list(counts),
    }


def loss_scale_monitor(attributes: dict[str, Any]) -> Upgraded:
    """As `plugin`, for a `LossScaleMonitor`."""
    own = "_log _seen" if isinstance(attributes.get("_log"), _Attributes) else "_history _has_scale _step _written"
    old = _take(attributes, f"{own} collapse_below _stock _from_guard _failed_hooks")
    log = _without_underscores(getattr(old, "_log", old))
    state = {"version": 1, "step": log["step"], "written": log["written"], "history": vars(log["history"])}
    return {"collapse_below": old.collapse_below}, state


def activation_range_monitor(attributes: dict[str, Any]) -> Upgraded:
    """As `plugin`, for an `ActivationRangeMonitor`."""
    names = ("every_n_steps", "min_headroom_bits", "top_k", "eager_samples")
    first = "_taps _metric _step _due _ranges _flagged _suspected _request _charts _resumed _told_of_blindness"
    own = "_log" if isinstance(attributes.get("_log"), _Attributes) else first
    old = _take(attributes, " ".join([own, *names, "_failed_hooks"]))
    log = _without_underscores(getattr(old, "_log", old))
    state = {name: log[name] for name in ("due", "flagged", "suspected", "request")}
    state |= {"version": 1, "charts": {"tags": log["charts"]._tags, "map": vars(log["charts"]._map)}}
    state["ranges"] = {
        path: {side: values and vars(values) for side, values in vars(entry).items()}
        for path, entry in log["ranges"].items()
    }
    return {name: getattr(old, name) for name in names}, state


def non_finite_detector(attributes: dict[str, Any]) -> Upgraded:
    own = "_log" if isinstance(attributes.get("_log"), _Attributes) else "_latest"
    old = _take(attributes, f"{own} on_fault save_batch incidents _failed_hooks")
    return {"on_fault": old.on_fault, "save_batch": old.save_batch}, {"incidents": old.incidents}


def _take(attributes: dict[str, Any], names: str) -> Any:
    """Remove the attributes with these names, and return them as an object."""
    return types.SimpleNamespace(**{name: attributes.pop(name) for name in names.split() if name in attributes})


def _without_underscores(old: Any) -> dict[str, Any]:
    return {name.lstrip("_"): value for name, value in vars(old).items()}
