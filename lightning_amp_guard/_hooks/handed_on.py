"""Metrics that overflow at the end of an epoch, because the steps handed on their values in fp16."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._hooks.hook import Hook, is_looked_at
from lightning_amp_guard._hooks.notices import Notices
from lightning_amp_guard._report import hook_wording
from lightning_amp_guard._rollback.reach import Place
from lightning_amp_guard._utils.formats import FP16
from lightning_amp_guard._utils.tensors import is_dense, read
from lightning_amp_guard._utils.tree import map_tensors

_DEPTH = 3
"""Enough for `self.meters["loss"].sum`."""
_Path = tuple[Any, ...]
"""A hook, and the keys that lead on from its owner."""


class HandedOn:
    """Once a hook's metric has overflowed, the fp16 values that were put aside for it are widened before it runs."""

    def __init__(self, guard: Guard, notices: Notices) -> None:
        self._guard = guard
        self._notices = notices
        self._hooks: list[Hook] = []
        self._get_halves: set[Hook] = set()
        self._totals: set[_Path] = set()
        """The ways to running totals, whose holders may be new in each epoch."""

    def add(self, hook: Hook) -> None:
        """Say that this hook runs at the end of an epoch."""
        self._hooks.append(hook)

    def _widens_for(self, owner: Any) -> bool:
        """Whether one of the owner's metrics has overflowed, in this run or in one that it resumes."""
        return any(hook.owner is owner and self._notices.has_repaired(hook, "overflow") for hook in self._hooks)

    def outputs_for(self, hook: Hook, arguments: tuple[Any, ...], index: int) -> tuple[Any, ...]:
        """The arguments for a hook that gets a step's outputs at `index`, and may be adding them up."""
        if index >= len(arguments) or not self._widens_for(hook.owner):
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
                _widen(total)

    def run(self, hook: Hook, call: Callable[[], Any], logged: Callable[[], Mapping[str, Tensor]]) -> Any:
        """Run a hook at the end of an epoch. `logged` gives what it has logged."""
        guard = self._guard
        # bf16 has fp32's range. And the search takes a walk through the model, which short epochs would feel.
        if guard.options.dtype != torch.float16 or not (hook in self._get_halves or is_looked_at(hook.calls)):
            return call()
        halves: list[tuple[Tensor, Place]] = []
        lists: list[tuple[list[Any], Place]] = []
        paths: set[_Path] = set()
        with guard.warnings.tolerating("looking at a hook", "its metrics go unchecked"):
            reached = list(hook.state(guard.state).reachable())
            lists = [(value, place) for value, _, place in reached if type(value) is list and _has_half_arrays(value)]
            halves = [(value, place) for value, _, place in reached if _is_handed_on(value, place)]
            paths = set(_paths((hook,), hook.owner, {id(tensor) for tensor, _ in halves})) if halves else paths
        if halves or lists or self._widens_for(hook.owner):
            self._get_halves.add(hook)
        if self._widens_for(hook.owner):
            self._totals |= paths
            for tensor, _ in halves:
                _widen(tensor)
            for arrays, _ in lists:
                arrays[:] = [value.astype(np.float32) if _is_half_array(value) else value for value in arrays]
            return call()
        halves += [(torch.tensor(np.array(v)), place) for values, place in lists for v in values if _is_half_array(v)]
        if not halves:
            return call()
        # A running total is often reset in place.
        totals = [tensor.detach().float() for tensor, place in halves if place.step is not ... and not tensor.ndim]
        attributes = vars(hook.owner).copy()
        lengths = {key: len(value) for key, value in attributes.items() if type(value) is list}
        result = call()
        metrics = {key: value for key, value in vars(hook.owner).items() if value is not attributes.get(key)}
        metrics |= {key: attributes[key][-1] for key, length in lengths.items() if len(attributes[key]) > length}
        metrics = {key: torch.as_tensor(value) for key, value in metrics.items() if _is_number(value)} | {**logged()}
        values = dict(
            zip(metrics, read([value.detach().float() for value in metrics.values()], guard.device), strict=True)
        )
        bad = {key: value for key, value in values.items() if not math.isfinite(value)}
        if bad and _explain([*totals, *(tensor for tensor, _ in halves)], bad, guard.device):
            places = dict.fromkeys(str(place).partition("[")[0] for _, place in halves)
            self._notices.tell(hook, hook_wording.metric_overflowed(list(bad), list(places)))
            self._totals |= paths if self._widens_for(hook.owner) else set()
        return result


def _widen(tensor: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.data.float()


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
    return not isinstance(value, nn.Parameter) and (
        place.parent is None or place.parent.key != "_buffers" or not value.ndim
    )


def _has_half_arrays(values: list[Any]) -> bool:
    return bool(values) and _is_half_array(values[-1])


def _is_half_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype == np.float16


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and not value.ndim and value.is_floating_point())


def _explain(halves: list[Tensor], bad: Mapping[str, float], device: torch.device) -> bool:
    """Whether fp16's range can be the cause. A NaN from values that are few and small has another, such as 0 / 0."""
    norms = read([torch.linalg.vector_norm(tensor.detach(), dtype=torch.float32) for tensor in halves], device)
    if any(map(math.isnan, norms)):
        return False
    size = max(sum(norm * norm for norm in norms), sum(map(Tensor.numel, halves)))
    return size > FP16.largest or any(map(math.isinf, bad.values()))
