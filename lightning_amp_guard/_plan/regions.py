"""Making modules compute in the dtype that a plan gives them."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._plan.calls import call_in, call_spared, call_strictly
from lightning_amp_guard._plan.compiled import compiled_backward
from lightning_amp_guard._plan.copies import call_method
from lightning_amp_guard._plan.gathering import Gathering
from lightning_amp_guard._plan.paths import ancestors_of, dtype_at, is_within, named_modules, unwrapped
from lightning_amp_guard._plan.serving import (
    call_half_model,
    call_recurrent,
    call_served,
    convert_promoted,
    restore_dtypes,
    stored_dtypes,
)
from lightning_amp_guard._plan.weights import WidenedWeights, own_tensors
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.frameworks import ENTRY_POINTS, is_framework
from lightning_amp_guard._utils.outline import Outline
from lightning_amp_guard._utils.torch_private import CONVERT_TENSORS

CALLS = (
    call_in,
    call_method,
    call_strictly,
    call_spared,
    call_half_model,
    call_served,
    call_recurrent,
    convert_promoted,
)
"""A model with a plan holds partials of these in the place of its methods, so users' pickles name them."""


class Regions(AbstractContextManager["Regions"]):
    """A plan, attached to a model until `remove()` is called or the `with` block ends.

    Each covered method is replaced on the instance by a `functools.partial`. Hooks would be ignored by a model that
    is already compiled, a closure would make a deep copy use the original's weights, and a bound method or a swapped
    class would break pickle. An entry whose module the model lacks for now is passed over.

    Args:
        strict: The entries of the plan that also undo the code's own casts to 16 bits.
        private: They are a guard's: keep them out of pickles of the model, and note what `still_fit` compares.
        by_op: An `Upcast` around the whole step does most of the work. So cover only the modules that the plan
            names, and leave large frozen weights as they are.
        lean: Leave frozen matrices as they are, for `upcast_on_read`.
        gathering: How FSDP2 is to gather weights, if not as this plan needs them.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: Mapping[str, torch.dtype],
        strict: Collection[str] = (),
        *,
        private: bool = False,
        by_op: bool = False,
        lean: bool = False,
        gathering: Gathering | None = None,
    ) -> None:
        modules = dict(named_modules(model, shared=True))
        self._links = list(_links_to(plan, modules)) if private else []
        plan = {path: dtype for path, dtype in plan.items() if path in modules}
        outermost = [path for path in plan if private and not plan.keys() & set(ancestors_of(path))]
        self._outlines = [Outline(modules[path]) for path in outermost]
        self._is_private, self._is_attached = private, False
        self._entries: dict[tuple[int, str], tuple[nn.Module, Any, Any]] = {}
        self.gathering = gathering or Gathering(modules, plan, strict)
        self._weights = WidenedWeights()
        self._promotes = torch.float32 in plan.values()
        self.left_in_half: list[Tensor] = []
        done, widened = set(), []
        # A module that is registered under several paths follows the one that the plan names.
        for path in [*plan, *modules]:
            module, dtype = modules[path], dtype_at(plan, path)
            if dtype is None or id(module) in done:
                continue
            done.add(id(module))
            if dtype == torch.float32:
                held = [t for t in vars(module).values() if type(t) is Tensor and not t.requires_grad]
                left = [t for t in own_tensors(module) if (by_op or lean) and _is_matrix(module, t)]
                self._weights.add(module, [t for t in own_tensors(module) if all(t is not m for m in left)] + held)
                self.left_in_half += [matrix for matrix in left if matrix.dtype in HALF]
                if path in plan:
                    widened.append(path)
            if path in plan or not by_op:
                self._cover(module, caller(plan, strict, path, by_op), named=path in plan)
        self._cover_half_models(modules, plan, widened)
        if private:  # Each covered module pickles without its regions, though a deep copy keeps them.
            for module in {id(module): module for module, _, _ in self._entries.values()}.values():
                self._set(module, "__getstate__", functools.partial(_state_without_plan, module))
                if not hasattr(type(module), "__deepcopy__"):
                    self._set(module, "__deepcopy__", functools.partial(_copy_with_plan, module))
        self.attach()

    def _cover_half_models(
        self, modules: Mapping[str, nn.Module], plan: Mapping[str, torch.dtype], widened: list[str]
    ) -> None:
        """Let the modules around the `widened` ones be called without autocast, if they are stored in 16 bits."""
        weights = [
            (path, weight)
            for path, module in modules.items()
            if widened and dtype_at(plan, path) != torch.float32
            for weight in module.parameters(recurse=False)
            if weight.is_floating_point()
        ]
        for outer in dict.fromkeys(path for entry in widened for path in ancestors_of(entry)):
            inside = [weight for path, weight in weights if is_within(path, outer)]
            if inside and all(weight.dtype in HALF for weight in inside):
                self._cover(modules[outer], functools.partial(call_half_model, inside[0]), named=True)

    def _cover(self, module: nn.Module, call: functools.partial[Any], *, named: bool) -> None:
        """Prepare a region for each entry point of `module`. `attach` puts them in place."""
        for name in _entry_points(module, named):
            covered = self._entries.get((id(module), name))
            method = covered[1] if covered else getattr(module, name)
            is_own = inspect.ismethod(method) and name not in vars(module) and method.__self__ is module
            inner = functools.partial(call_method, method) if is_own and method.__name__ == name else method
            region = functools.partial(call.func, *call.args, inner)
            vars(region).update(__wrapped__=method, __name__=name)
            self._set(module, name, region)

    def _set(self, module: nn.Module, name: str, value: Any) -> None:
        self._entries[id(module), name] = module, value, vars(module).get(name)
        if self._is_private:  # A temporary patch may put this region back later, or be removed from under it.
            value.replaces = vars(module).get(name)

    def attach(self) -> None:
        """Put the same regions back after `detach()`. New ones would make `torch.compile` compile again."""
        self._weights.widen()
        self.gathering.switch(wide=True)
        if self._promotes:
            compiled_backward.switch(self, promoted=True)
        for (_, name), (module, region, _) in self._entries.items():
            vars(module)[name] = region
        self._is_attached = True

    def still_fit(self) -> bool:
        """Return whether the modules, weights and methods that they cover are still the model's."""
        return (
            all(parent._modules.get(name) is child for parent, name, child in self._links)
            and not any(outline.has_changed() for outline in self._outlines)
            and all(
                vars(module).get(name) is (region if self._is_attached else previous)
                for (_, name), (module, region, previous) in self._entries.items()
            )
        )

    def detach(self, *, exactly: bool = True) -> None:
        """Take the regions off. With `exactly`, widened weights go back to 16 bits only if that loses nothing."""
        self._is_attached = False
        for (_, name), (module, region, previous) in self._entries.items():
            found: Any = vars(module).get(name)
            if self._is_private and is_ours(found) and hasattr(found, "replaces"):
                previous = found.replaces
            elif region is not found and region is not getattr(found, "replaces", None):
                continue
            del vars(module)[name]
            if previous is not None:
                vars(module)[name] = previous
        if self._promotes:
            compiled_backward.switch(self, promoted=False)
        self.gathering.switch(wide=False)
        self._weights.narrow(exactly=exactly)

    def remove(self) -> None:
        """Leave the model as it was before the plan."""
        self.detach(exactly=False)

    def __exit__(self, *_: object) -> None:
        self.remove()


class AppliedPlan(Regions):
    """The regions of `Plan.apply`. No replay checks them, and the user may convert the model at any time."""

    def _cover_half_models(
        self, modules: Mapping[str, nn.Module], plan: Mapping[str, torch.dtype], widened: list[str]
    ) -> None:
        """Keep the plan working when the model is cast to 16 bits or is called with no autocast."""
        self._stored: dict[int, tuple[nn.Module, dict[str, Tensor]]] = {}
        for path, module in modules.items():
            if dtype_at(plan, path) == torch.float32 and (stored := stored_dtypes(module)):
                self._stored[id(module)] = module, stored
                convert = functools.partial(convert_promoted, module, stored, getattr(module, CONVERT_TENSORS))
                self._set(module, CONVERT_TENSORS, convert)
        weights = {key: stored for key, (_, stored) in self._stored.items()}
        around = {id(m): m for path, m in modules.items() if any(is_within(entry, path) for entry in plan)}
        for module in around.values():
            inside = [weights.get(id(inner), inner._parameters) for inner in module.modules() if inner._parameters]
            self._cover(module, functools.partial(call_served, inside), named=True)
        for module in {id(m): m for m in modules.values() if isinstance(m, nn.RNNBase) and widened}.values():
            self._cover(module, functools.partial(call_recurrent, module), named=False)

    def remove(self) -> None:
        """Leave the model as it would be had it never had the plan."""
        super().remove()
        while self._stored:
            restore_dtypes(*self._stored.popitem()[1])


def caller(
    plan: Mapping[str, torch.dtype], strict: Collection[str], path: str, by_op: bool = False
) -> functools.partial[Any]:
    """Return a function that calls another in the dtype that `plan` gives `path`, which it must cover."""
    dtype = dtype_at(plan, path)
    call: Callable[..., Any] = call_in
    if dtype == torch.float32 and path in strict:
        call = call_strictly
    elif dtype != torch.float32 and (by_op or any(is_within(path, outer) for outer in strict)):
        call = call_spared
    return functools.partial(call, dtype)


def is_ours(value: object) -> bool:
    """Return whether `value` is something that a plan puts among a module's attributes."""
    return isinstance(value, functools.partial) and value.func in (*CALLS, _state_without_plan, _copy_with_plan)


def _links_to(paths: Collection[str], modules: Mapping[str, nn.Module]) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yield each step on the way to `paths`: a module, a name, and its child of that name or None."""
    for path in {*paths, *(outer for inner in paths for outer in ancestors_of(inner))} - {""}:
        parent, _, name = path.rpartition(".")
        if parent in modules and not isinstance(module := unwrapped(modules[parent]), torch.jit.ScriptModule):
            yield module, name, module._modules.get(name)


def _is_matrix(module: nn.Module, tensor: Tensor) -> bool:
    # An RNN checks the dtype of its weights before any op runs.
    frozen = type(tensor) is nn.Parameter and not tensor.requires_grad
    return frozen and tensor.ndim > 1 and not isinstance(module, nn.RNNBase)


def _entry_points(module: nn.Module, named: bool) -> Iterator[str]:
    """Yield "forward", and for a module that the plan names also its other public methods, such as "encode"."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    if type(module).forward is not nn.Module.forward:
        yield "forward"
    if not named:
        return
    ours = [cls for cls in type(module).__mro__ if not is_framework(cls.__module__)]
    inherited = {name for cls in type(module).__mro__ if cls not in ours for name in vars(cls)}
    yield from (name for name in sorted(ENTRY_POINTS & inherited) if getattr(module, name) is not None)
    for name in sorted({name for cls in ours for name in vars(cls)} - inherited):
        if not name.startswith("_") and inspect.isfunction(inspect.getattr_static(type(module), name)):
            yield name


def _state_without_plan(module: nn.Module) -> dict[str, Any]:
    """Return the state to pickle of `module`, with its own methods in the place of regions."""
    state: dict[str, Any] = {}
    for name, value in type(module).__getstate__(module).items():
        while is_ours(value):
            value = getattr(value, "__wrapped__", state)
        is_own_method = getattr(value, "__func__", None) is getattr(type(module), name, state)
        if value is not state and not is_own_method:
            state[name] = value
    return state


def _copy_with_plan(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Return a deep copy that keeps the plan, since a moving average, say, has to compute as the model does."""
    if own := getattr(type(module), "__deepcopy__", None):  # A parametrization has changed its class since.
        return own(module, memo)
    memo[id(module)] = twin = type(module).__new__(type(module))
    twin.__setstate__(copy.deepcopy(type(module).__getstate__(module), memo))
    return twin
