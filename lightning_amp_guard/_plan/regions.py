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

from lightning_amp_guard._plan.calls import call_half_model, call_in, call_spared, call_strictly
from lightning_amp_guard._plan.compiled import compiled_backward
from lightning_amp_guard._plan.gathering import Gathering
from lightning_amp_guard._plan.paths import dtype_at, is_within, named_modules, near_names, parent_of
from lightning_amp_guard._plan.weights import WidenedWeights, own_tensors
from lightning_amp_guard._utils.formats import HALF
from lightning_amp_guard._utils.frameworks import ENTRY_POINTS, is_framework


class Regions(AbstractContextManager["Regions"]):
    """A plan, attached to a model until `remove()` is called or the `with` block ends.

    Each covered method is replaced on the instance by a `functools.partial`. Hooks would be ignored by a model that
    is already compiled, a closure would make a deep copy use the original's weights, and a bound method or a swapped
    class would break pickle.

    Args:
        strict: The entries of the plan that also undo the code's own casts to 16 bits.
        private: Keep the plan out of pickles of the model.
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
        for path in plan:
            if path not in modules:
                raise ValueError(
                    f"The plan names {path!r}, which {type(model).__name__} does not have. {near_names(path, modules)}"
                )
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
        for path in _half_models(modules, plan, widened):
            weight = next(_unpromoted_weights(modules, plan, path))
            self._cover(modules[path], functools.partial(call_half_model, weight), named=True)
        if private:  # Each covered module pickles without its regions, though a deep copy keeps them.
            for module in {id(module): module for module, _, _ in self._entries.values()}.values():
                self._set(module, "__getstate__", functools.partial(_state_without_plan, module))
                if not hasattr(type(module), "__deepcopy__"):
                    self._set(module, "__deepcopy__", functools.partial(_copy_with_plan, module))
        self.attach()

    def _cover(self, module: nn.Module, call: functools.partial[Any], *, named: bool) -> None:
        """Prepare a region for each entry point of `module`. `attach` puts them in place."""
        for name in _entry_points(module, named):
            covered = self._entries.get((id(module), name))
            method = covered[1] if covered else getattr(module, name)
            region = functools.partial(call.func, *call.args, method)
            vars(region).update(__wrapped__=method, __name__=name)
            self._set(module, name, region)

    def _set(self, module: nn.Module, name: str, value: Any) -> None:
        self._entries[id(module), name] = module, value, vars(module).get(name)

    def attach(self) -> None:
        """Put the same regions back after `detach()`. New ones would make `torch.compile` compile again."""
        self._weights.widen()
        self.gathering.switch(wide=True)
        if self._promotes:
            compiled_backward.switch(self, promoted=True)
        for (_, name), (module, region, _) in self._entries.items():
            vars(module)[name] = region

    def detach(self, *, exactly: bool = True) -> None:
        """Take the regions off. With `exactly`, widened weights go back to 16 bits only if that loses nothing."""
        for (_, name), (module, region, previous) in self._entries.items():
            if vars(module).get(name) is region:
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
    ours = (call_in, call_strictly, call_spared, call_half_model, _state_without_plan, _copy_with_plan)
    return isinstance(value, functools.partial) and value.func in ours


def _is_matrix(module: nn.Module, tensor: Tensor) -> bool:
    # An RNN checks the dtype of its weights before any op runs.
    frozen = type(tensor) is nn.Parameter and not tensor.requires_grad
    return frozen and tensor.ndim > 1 and not isinstance(module, nn.RNNBase)


def _half_models(modules: Mapping[str, nn.Module], plan: Mapping[str, torch.dtype], widened: list[str]) -> list[str]:
    """Return the modules around the `widened` ones whose other weights are all stored in 16 bits."""
    found, visited = [], set()
    for path in widened:
        while path and (path := parent_of(path)) not in visited:
            visited.add(path)
            dtypes = {w.dtype for w in _unpromoted_weights(modules, plan, path) if w.is_floating_point()}
            if not dtypes <= set(HALF):
                break
            if dtypes:
                found.append(path)
    return found


def _unpromoted_weights(
    modules: Mapping[str, nn.Module], plan: Mapping[str, torch.dtype], path: str
) -> Iterator[Tensor]:
    """Yield the weights at and below `path` whose modules the plan does not put in fp32."""
    for inner, module in modules.items():
        if is_within(inner, path) and dtype_at(plan, inner) != torch.float32:
            yield from module.parameters(recurse=False)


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
    memo[id(module)] = twin = type(module).__new__(type(module))
    twin.__setstate__(copy.deepcopy(type(module).__getstate__(module), memo))
    return twin
