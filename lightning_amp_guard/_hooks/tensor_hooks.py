"""The user's hooks inside a backward pass, as in `hidden.register_hook(lambda g: g.clamp(-1, 1))`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._hooks.hook import AroundCalls, Hook
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.tensors import weights_of

Gradients = Sequence[Any]
"""Tensors, and None for each input that needs no gradient."""
Call = Callable[[Gradients], Gradients]
"""Runs a hook on these gradients, and returns those that the backward pass is to go on with."""
_Around = Callable[[Gradients, Call], Gradients]
_Table = tuple[dict[int, Any], Callable[..., Any]]
"""Hooks as torch holds them, and the function below that knows their signature."""


class TensorHooks:
    """Has `around(hook, gradients, call)` called in the place of each hook. Those with the same code are one `Hook`.

    `on_new` is told of each `Hook` when it is first met.
    """

    def __init__(
        self,
        run: Run,
        optimizers: Callable[[], Sequence[Optimizer]],
        around: Callable[[Hook, Gradients, Call], Gradients],
        on_new: Callable[[Hook], None],
    ) -> None:
        self.on_activations = False
        """Whether to catch the hooks that a step registers as it runs, which slows each of its calls to torch."""
        self._run, self._optimizers = run, optimizers
        self._around = around
        self._on_new = on_new
        self._hooks: dict[Any, Hook] = {}

    def __bool__(self) -> bool:
        return self.on_activations or bool(self._hooks)

    def __contains__(self, hook: Hook) -> bool:
        return hook in self._hooks.values()

    def find(self) -> None:
        for hooks, _ in self._tables():
            for function in hooks.values():
                self._hook_for(function)

    @contextlib.contextmanager
    def wrapped(self) -> Iterator[None]:
        """A context for a forward and its backward pass. No longer, as a module's hooks are pickled with it."""
        with contextlib.ExitStack() as stack:
            for hooks, adapter in self._tables():
                self._wrap(stack, hooks, adapter)
            if self.on_activations:
                stack.enter_context(
                    AroundCalls(
                        [Tensor.register_hook],
                        after=lambda args: self._wrap(stack, args[0]._backward_hooks, _on_tensor),
                    )
                )
            yield

    def _tables(self) -> list[_Table]:
        tables: list[Any] = []
        for weight in weights_of(*self._optimizers()):
            tables += [(weight._backward_hooks, _on_tensor), (weight._post_accumulate_grad_hooks, _on_weight)]
        if not self._run.compiled:
            for module in self._run.model.modules():
                tables += [(module._backward_pre_hooks, _on_module), (module._backward_hooks, _on_module)]
        return [(hooks, adapter) for hooks, adapter in tables if hooks]

    def _wrap(self, stack: contextlib.ExitStack, hooks: dict[int, Any], adapter: Callable[..., Any]) -> None:
        for key, function in hooks.items():
            if hook := self._hook_for(function):
                around = functools.partial(self._around, hook)
                hooks[key] = functools.wraps(function)(functools.partial(adapter, around, function))
                stack.callback(_put_back, hooks, key, function)

    def _hook_for(self, function: Any) -> Hook | None:
        """None for a framework's function, or one that is wrapped already."""
        inner = getattr(function, "func", function)
        is_op = inspect.isbuiltin(inner)  # As in `partial(torch.clamp, min=-1, max=1)`.
        if is_framework(getattr(inner, "__module__", None)) and not is_op:
            return None
        code = inner.__name__ if is_op else getattr(inner, "__code__", type(inner))
        if code not in self._hooks:
            self._hooks[code] = Hook.of_function(inner)
            self._on_new(self._hooks[code])
        return self._hooks[code]


def _put_back(hooks: dict[int, Any], key: int, function: Any) -> None:
    if key in hooks:
        hooks[key] = function


def _on_tensor(around: _Around, function: Callable[..., Any], gradient: Tensor | None) -> Any:
    return around([gradient], lambda given: given if (result := function(*given)) is None else [result])[0]


def _on_module(around: _Around, function: Callable[..., Any], module: nn.Module, first: Gradients, *more: Any) -> Any:
    """The hook may replace the gradients in `first`. A pre-hook has no `more`."""

    def call(given: Gradients) -> Gradients:
        groups = tuple(given[: len(first)]), *(tuple(given[len(first) :]) for _ in more)
        return groups[0] if (result := function(module, *groups)) is None else result

    return tuple(around([*first, *(gradient for group in more for gradient in group)], call))


def _on_weight(around: _Around, function: Callable[..., Any], weight: Tensor) -> None:
    def store(gradients: Gradients) -> None:
        if weight.grad is not None and gradients[0] is not weight.grad:
            weight.grad.copy_(gradients[0])  # It may be a view of DDP's bucket.

    def call(given: Gradients) -> Gradients:
        store(given)
        function(weight)
        return [weight.grad]

    store(around([weight.grad], call))
