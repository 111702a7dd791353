"""Metrics that overflow at the end of an epoch, because the steps handed on their values in fp16."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_amp_guard._distributed.ranks import Ranks
from lightning_amp_guard._hooks.hook import AroundCalls, Hook, HookCall, Result
from lightning_amp_guard._ops.upcast import upcasting
from lightning_amp_guard._report import observations
from lightning_amp_guard._rollback.discover import Node, Pattern, discover, follow
from lightning_amp_guard._run.decision import APPLY
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.tensors import is_dense, non_finite
from lightning_amp_guard._utils.tree import map_tensors, tensors_in

_DEPTH = 3
"""Enough for `self.meters["loss"].sum`."""
_UNCHECKED = "its metrics go unchecked"


class HandedOn:
    """A hook whose metric is not finite runs again in fp32. If that cures it, it counts, and the hook stays in fp32."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run = run
        self._ranks = ranks
        self._hooks: list[Hook] = []
        self._read_halves: set[Hook] = set()
        self._sentinels: list[Tensor] = []
        """The fp16 tensors that were infinite before any step, such as the best score so far."""
        self._totals: set[Pattern] = set()
        """The places of running totals that have overflowed. Their holders may be new in each epoch."""

    def add(self, hook: Hook) -> None:
        """Say that this hook runs at the end of an epoch."""
        self._hooks.append(hook)
        if self._run.options.dtype == torch.float16:
            with self._run.warnings.tolerating("looking at a hook", _UNCHECKED):
                self._sentinels += _Halves(hook, self._run, ()).infinite

    def upcast_outputs(self, call: HookCall, index: int) -> Any:
        """Run a hook that gets a step's outputs at `index`. They are in fp32 if its owner's metrics have overflowed."""
        own, args = (hook for hook in self._hooks if hook.owner is call.hook.owner), call.args
        if index < len(args) and any(self._run.has_repaired(hook.name, "overflow") for hook in own):
            outputs = map_tensors(lambda t: t.float() if t.dtype == torch.float16 else t, args[index])
            call.args = (*args[:index], outputs, *args[index + 1 :])
        return call.proceed()

    def before_step(self) -> None:
        """Upcast in place the fp16 totals that have overflowed before.

        Call it before each step, since a total that is reset to 0 takes the dtype of its first term.
        """
        for hook, *keys in self._totals:
            for total in follow(vars(hook.owner), tuple(keys)):
                if isinstance(total, Tensor) and total.dtype == torch.float16:
                    with torch.inference_mode(total.is_inference()):
                        total.data = total.data.float()

    def run(self, call: HookCall, logged: Callable[[], Mapping[str, Tensor]]) -> Any:
        """Run a hook at the end of an epoch. `logged` gives what it has logged."""
        run, hook = self._run, call.hook
        repaired = self._run.has_repaired(hook.name, "overflow")
        # bf16 has fp32's range. And the search takes a walk through the model, which short epochs would feel.
        if run.options.dtype != torch.float16 or not (repaired or hook in self._read_halves or hook.is_watched):
            return call.proceed()
        halves = start = None
        with call.tolerating(_UNCHECKED):
            halves = _Halves(hook, run, self._sentinels)
            start = call.snapshot() if halves and not repaired else None
        if halves and repaired:
            self._totals |= halves.overflowed
            with halves.in_fp32():
                return call.proceed()
        if not (halves and start):
            return call.proceed()
        bad_metrics = _watch_metrics(hook.owner, logged)
        collectives = self._ranks.collectives_made()
        with AroundCalls(None, after=halves.note_read):
            first = Result.of(call.proceed, start)
        value, cured = first.unwrap(), list[str]()
        # A total of inf is lost for good, and a second call reaches no other rank.
        can_redo = not halves.infinite and collectives == self._ranks.collectives_made()
        redone = can_redo and run.decide("optional") == APPLY

        def is_cured(second: Result) -> list[str]:
            cured.extend(name for name in bad if second.succeeded() and name not in bad_metrics())
            return cured

        if halves.read:
            self._read_halves.add(hook)
            with call.tolerating(_UNCHECKED):
                if bad := bad_metrics():
                    call.trial(first, under=halves.in_fp32(clamp=True), passes=is_cured, keep=redone)
        if cured and run.resolve(observations.metric_overflowed(hook, cured, [*halves.read], redone), self._ranks):
            self._totals |= halves.overflowed
        return value


class _Halves:
    """The fp16 tensors and NumPy arrays that a hook can reach, weights aside."""

    def __init__(self, hook: Hook, run: Run, sentinels: Sequence[Tensor]) -> None:
        reached = hook.state(run.state).reachable()
        self._tensors = {id(node.value): node for node in reached if _is_handed_on(node)}
        lists = [node for node in reached if type(node.value) is list and node.value and _is_half_array(node.value[-1])]
        self._lists = [node.value for node in lists]
        self.read = dict.fromkeys(map(_attribute_at, lists))
        """The attributes whose values have been read. What NumPy reads cannot be seen, so all its arrays count."""
        meant = set(map(id, sentinels))
        totals = [node.value for key, node in self._tensors.items() if node.exact and key not in meant]
        self.infinite = [tensor for tensor, bad in zip(totals, non_finite(totals), strict=True) if bad]
        self.overflowed = _places_of(self.infinite, hook) if self.infinite else set()
        """The places of the totals that the steps have already left infinite."""

    def __bool__(self) -> bool:
        return bool(self._tensors or self._lists)

    def note_read(self, arguments: Any) -> None:
        """Enter in `read` those among the arguments of a torch function."""
        for tensor in tensors_in(arguments):
            if id(tensor) in self._tensors:
                self.read[_attribute_at(self._tensors[id(tensor)])] = None

    @contextlib.contextmanager
    def in_fp32(self, *, clamp: bool = False) -> Iterator[None]:
        """A context in which the hook computes in fp32. That cannot cure a total of inf, so a trial may `clamp` it."""
        for arrays in self._lists:
            arrays[:] = [value.astype(np.float32) if _is_half_array(value) else value for value in arrays]
        if clamp:
            for total in self.infinite:
                with torch.inference_mode(total.is_inference()):
                    total.detach().nan_to_num_(torch.nan)
        with upcasting():
            yield


def _watch_metrics(owner: Any, logged: Callable[[], Mapping[str, Tensor]]) -> Callable[[], list[str]]:
    """Watch the numbers that a hook logs, stores as attributes of its owner, or appends to one, from now on.

    Returns a function that names those which are not finite.
    """
    before = vars(owner).copy()
    lengths = {key: len(value) for key, value in before.items() if type(value) is list}

    def bad_metrics() -> list[str]:
        values = {key: value for key, value in vars(owner).items() if value is not before.get(key)}
        values |= {key: before[key][-1] for key, length in lengths.items() if len(before[key]) > length}
        values = {key: value for key, value in values.items() if _is_number(value)} | {**logged()}
        return [key for key, bad in zip(values, non_finite([*values.values()]), strict=True) if bad]

    return bad_metrics


def _attribute_at(node: Node) -> str:
    return node.path.partition("[")[0]


def _places_of(tensors: list[Tensor], hook: Hook) -> set[Pattern]:
    """Return where the hook's owner holds these tensors, through attributes and dicts. Each begins with the hook."""
    wanted = set(map(id, tensors))
    nodes = discover({hook: vars(hook.owner)}, enter=lambda node: node.kind.keyed and node.depth < _DEPTH)
    return {node.pattern for node in nodes if id(node.value) in wanted}


def _is_handed_on(node: Node) -> bool:
    """Return whether a node is an fp16 tensor that a step may have left, and no weight or table."""
    value = node.value
    if not isinstance(value, Tensor) or value.dtype != torch.float16 or not is_dense(value) or not value.numel():
        return False
    is_table = node.parent is not None and node.parent.key == "_buffers" and value.ndim > 0
    return not (isinstance(value, nn.Parameter) or is_table)


def _is_half_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype == np.float16


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and not value.ndim and value.is_floating_point())
