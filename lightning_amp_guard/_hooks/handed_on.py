"""Metrics that overflow at the end of an epoch, because the steps handed on their values in fp16."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._hooks.hook import Hook, HookCall, HookSnapshot, Result, trial
from lightning_amp_guard._plan.widening import widening
from lightning_amp_guard._report import hook_wording
from lightning_amp_guard._rollback.changes import non_finite
from lightning_amp_guard._rollback.reach import Place
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.tensors import is_dense
from lightning_amp_guard._utils.tree import map_tensors, tensors_in

_DEPTH = 3
"""Enough for `self.meters["loss"].sum`."""
_Path = tuple[Any, ...]
"""A hook, and the keys that lead on from its owner."""


class HandedOn:
    """A hook whose metric is not finite runs again in fp32. If that cures it, the hook runs in fp32 from then on."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run = run
        self._ranks = ranks
        self._hooks: list[Hook] = []
        self._read_halves: set[Hook] = set()
        self._sentinels: list[Tensor] = []
        """The fp16 tensors that were infinite before any step, such as the best score so far."""
        self._totals: set[_Path] = set()
        """The paths of running totals that have overflowed. Their holders may be new in each epoch."""

    def add(self, hook: Hook) -> None:
        """Say that this hook runs at the end of an epoch."""
        self._hooks.append(hook)
        if self._run.options.dtype == torch.float16:
            with self._tolerating():
                self._sentinels += _Halves(hook, self._run, ()).infinite

    def outputs_for(self, hook: Hook, arguments: tuple[Any, ...], index: int) -> tuple[Any, ...]:
        """The arguments for a hook that gets a step's outputs at `index`, and may be adding them up."""
        repaired = (
            self._run.has_repaired(other.name, "overflow") for other in self._hooks if other.owner is hook.owner
        )
        if index >= len(arguments) or not any(repaired):
            return arguments
        outputs = map_tensors(lambda t: t.float() if t.dtype == torch.float16 else t, arguments[index])
        return (*arguments[:index], outputs, *arguments[index + 1 :])

    def before_step(self) -> None:
        """A total that is reset to 0 takes the dtype of its first term, so it has to be widened while it grows."""
        for hook, *keys in self._totals:
            total = hook.owner
            for key in keys:
                total = _entries(total).get(key)
            if isinstance(total, Tensor) and total.dtype == torch.float16:
                with torch.inference_mode(total.is_inference()):
                    total.data = total.data.float()

    def run(self, call: HookCall, inner: Callable[[], Any], logged: Callable[[], Mapping[str, Tensor]]) -> Any:
        """Run a hook at the end of an epoch. `logged` gives what it has logged."""
        run, hook = self._run, call.hook
        repaired = self._run.has_repaired(hook.name, "overflow")
        # bf16 has fp32's range. And the search takes a walk through the model, which short epochs would feel.
        if run.options.dtype != torch.float16 or not (repaired or hook in self._read_halves or hook.is_watched):
            return inner()
        halves, before = None, None
        with self._tolerating():
            halves = _Halves(hook, run, self._sentinels)
            before = HookSnapshot(hook, run.state, run.device) if halves and not repaired else None
        if halves and repaired:
            self._totals |= halves.overflowed
            with halves.in_fp32():
                return inner()
        if not halves or before is None:
            return inner()
        metrics = _Metrics(hook.owner, logged)
        with before.watching(), halves:
            result = inner()
        if halves.read:
            self._read_halves.add(hook)
        cured: list[str] = []
        with self._tolerating():
            if halves.read and (bad := metrics.non_finite()):
                with trial(hook, run.state, run.device):
                    before.restore()
                    with halves.in_fp32(clamp=True):
                        error = Result.of(call).error
                    cured = [] if error else [name for name in bad if name not in metrics.non_finite()]
        if cured and run.resolve(hook_wording.metric_overflowed(hook, cured, list(halves.read)), self._ranks):
            self._totals |= halves.overflowed
        return result

    def _tolerating(self) -> contextlib.AbstractContextManager[None]:
        return self._run.warnings.tolerating("looking at a hook", "its metrics go unchecked")


class _Halves(TorchFunctionMode):
    """The fp16 tensors and NumPy arrays that a hook can reach, weights aside. As a context it notes what is `read`."""

    def __init__(self, hook: Hook, run: Run, sentinels: Sequence[Tensor]) -> None:
        super().__init__()
        reached = [(value, place) for value, _, place in hook.state(run.state).reachable()]
        self._tensors = {id(value): (value, place) for value, place in reached if _is_handed_on(value, place)}
        lists = [
            (value, place) for value, place in reached if type(value) is list and value and _is_half_array(value[-1])
        ]
        self._lists = [values for values, _ in lists]
        self.read = dict.fromkeys(_attribute_at(place) for _, place in lists)
        """The attributes whose values have been read. What NumPy reads cannot be seen, so all its arrays count."""
        meant = set(map(id, sentinels))
        totals = [
            tensor for tensor, place in self._tensors.values() if place.step is not ... and id(tensor) not in meant
        ]
        self.infinite = [tensor for tensor, bad in zip(totals, non_finite(totals), strict=True) if bad]
        self.overflowed = set(_paths((hook,), hook.owner, set(map(id, self.infinite)))) if self.infinite else set()
        """The paths of the totals that the steps have already left infinite."""

    def __bool__(self) -> bool:
        return bool(self._tensors or self._lists)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if id(tensor) in self._tensors:
                self.read[_attribute_at(self._tensors[id(tensor)][1])] = None
        return function(*args, **kwargs or {})

    @contextlib.contextmanager
    def in_fp32(self, *, clamp: bool = False) -> Iterator[None]:
        """A context in which the hook computes in fp32. That cannot cure a total of inf, so a trial may `clamp` it."""
        for arrays in self._lists:
            arrays[:] = [value.astype(np.float32) if _is_half_array(value) else value for value in arrays]
        if clamp:
            for total in self.infinite:
                with torch.inference_mode(total.is_inference()):
                    total.detach().nan_to_num_(torch.nan)
        with widening():
            yield


class _Metrics:
    """The numbers that a hook logs, stores as attributes of its owner, or appends to one, from now on."""

    def __init__(self, owner: Any, logged: Callable[[], Mapping[str, Tensor]]) -> None:
        self._owner, self._logged = owner, logged
        self._before = vars(owner).copy()
        self._lengths = {key: len(value) for key, value in self._before.items() if type(value) is list}

    def non_finite(self) -> list[str]:
        before = self._before
        values = {key: value for key, value in vars(self._owner).items() if value is not before.get(key)}
        values |= {key: before[key][-1] for key, length in self._lengths.items() if len(before[key]) > length}
        values = {key: value for key, value in values.items() if _is_number(value)} | {**self._logged()}
        return [key for key, bad in zip(values, non_finite([*values.values()]), strict=True) if bad]


def _attribute_at(place: Place) -> str:
    return str(place).partition("[")[0]


def _entries(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _paths(start: _Path, value: Any, wanted: set[int]) -> Iterator[_Path]:
    """The ways through attributes and dicts to the objects whose `id` is `wanted`."""
    if id(value) in wanted:
        yield start
    elif len(start) <= _DEPTH:
        for key, inner in _entries(value).items():
            yield from _paths((*start, key), inner, wanted)


def _is_handed_on(value: Any, place: Place) -> bool:
    if not isinstance(value, Tensor) or value.dtype != torch.float16 or not is_dense(value) or not value.numel():
        return False
    is_table = place.parent is not None and place.parent.key == "_buffers" and value.ndim > 0
    return not (isinstance(value, nn.Parameter) or is_table)


def _is_half_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype == np.float16


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and not value.ndim and value.is_floating_point())
