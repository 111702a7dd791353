"""The user's code that autograd calls: hooks on tensors, modules and nodes, and the `backward` of a `Function`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_amp_guard._hooks.hook import Hook
from lightning_amp_guard._run.run import Run
from lightning_amp_guard._utils.frameworks import is_framework
from lightning_amp_guard._utils.patches import in_this_thread, patched
from lightning_amp_guard._utils.tensors import weights_of
from lightning_amp_guard._utils.torch_private import backward_hooks_of, engine_entry, hooks_of_tensor, own_backward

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
        self.clipping_code: set[CodeType | None] = set()
        """What audits have seen to clamp or measure gradients. Only if there is any is each step's graph searched."""
        self._run, self._optimizers = run, optimizers
        self._around = around
        self._on_new = on_new
        self._hooks: dict[Any, Hook] = {}

    def __bool__(self) -> bool:
        return bool(self.clipping_code or self._hooks)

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
            if self.clipping_code and not self._run.compiled:
                self._wrap_graphs(stack)
            yield

    def _wrap_graphs(self, stack: contextlib.ExitStack) -> None:
        """Until `stack` closes, wrap what a step attaches to its graphs, also to those that a checkpoint rebuilds."""

        def register_hook(tensor: Any, hook: Any) -> Any:
            handle = register(tensor, hook)
            # An activation's hook goes with its graph, whose backward pass may come after `stack` has closed.
            self._wrap(stack if tensor.is_leaf else contextlib.ExitStack(), hooks_of_tensor(tensor)[0], _on_tensor)
            return handle

        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            # A backward pass inside this one has to start in this thread too.
            with contextlib.ExitStack() as in_pass, torch.autograd.set_multithreading_enabled(False):
                for node in _nodes_below(outputs):
                    self._wrap_node(in_pass, node)
                return run(outputs, *args, **kwargs)

        register = stack.enter_context(in_this_thread(Tensor, "register_hook", register_hook))
        run = stack.enter_context(in_this_thread(*engine_entry(), run_backward))

    def _wrap_node(self, stack: contextlib.ExitStack, node: Any) -> None:
        """Wrap the node's hooks and its own `backward`, if audits have seen them clamp or measure gradients."""
        if self._clips(backward := own_backward(node)) and (hook := self._hook_for(backward)):
            around = functools.partial(self._around, hook)
            stack.enter_context(patched(node, apply=functools.partial(_on_function, around, node.apply)))
        after = functools.partial(_on_accumulator, node.variable) if hasattr(node, "variable") else _on_node
        for register, adapter in (node.register_prehook, _on_node), (node.register_hook, after):
            with register(lambda *_: None) as handle:  # Only a handle leads to a node's hooks.
                hooks = handle.hooks_dict_ref()
            if any(map(self._clips, hooks.values())):
                self._wrap(stack, hooks, adapter)

    def _clips(self, function: Any) -> bool:
        inner = getattr(function, "func", function)
        inner = inspect.unwrap(inner) if inspect.isroutine(inner) else type(inner).__call__
        return hasattr(inner, "__code__") and inner.__code__ in self.clipping_code

    def _tables(self) -> list[_Table]:
        """Return the dicts of backward hooks on the weights and modules, each with its adapter."""
        tables: list[Any] = []
        for weight in weights_of(*self._optimizers()):
            tables += zip(hooks_of_tensor(weight), (_on_tensor, _on_weight), strict=True)
        if not self._run.compiled:
            for module in self._run.model.modules():
                tables += [(hooks, _on_module) for hooks in backward_hooks_of(module)]
        return [(hooks, adapter) for hooks, adapter in tables if hooks]

    def _wrap(self, stack: contextlib.ExitStack, hooks: dict[int, Any], adapter: Callable[..., Any]) -> None:
        """Until `stack` closes, have the user's hooks in this dict run through `around`."""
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
        code = inner.__name__ if is_op else getattr(inspect.unwrap(inner), "__code__", type(inner))
        if code not in self._hooks:
            self._hooks[code] = Hook.of_function(inner)
            self._on_new(self._hooks[code])
        return self._hooks[code]


def _nodes_below(outputs: Sequence[Any]) -> set[Any]:
    """Return the nodes of a backward pass that starts at these tensors or gradient edges."""
    nodes, pending = set(), [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    return nodes


def _put_back(hooks: dict[int, Any], key: int, function: Any) -> None:
    if key in hooks:
        hooks[key] = function


def _on_tensor(around: _Around, function: Callable[..., Any], gradient: Tensor | None) -> Any:
    return around([gradient], lambda given: given if (result := function(*given)) is None else [result])[0]


def _on_function(around: _Around, apply: Callable[..., Any], *gradients: Any) -> Any:
    """A `Function` keeps its dtypes, as it may hand the gradients to a kernel."""

    def call(given: Gradients) -> Gradients:
        results = apply(*(new if new is old else new.to(old.dtype) for new, old in zip(given, gradients, strict=True)))
        return results if isinstance(results, tuple) else [results]

    return tuple(around(gradients, call))


def _on_module(around: _Around, function: Callable[..., Any], module: nn.Module, *groups: Gradients) -> Any:
    return _on_node(around, functools.partial(function, module), *groups)


def _on_accumulator(weight: Tensor, around: _Around, function: Callable[..., Any], *groups: Gradients) -> None:
    _on_weight(around, lambda _: function(*groups), weight)


def _on_node(around: _Around, function: Callable[..., Any], first: Gradients, *more: Gradients) -> Any:
    """The hook may replace the gradients in `first`. A pre-hook has no `more`."""

    def call(given: Gradients) -> Gradients:
        groups = tuple(given[: len(first)]), *(tuple(given[len(first) :]) for _ in more)
        return groups[0] if (result := function(*groups)) is None else result

    return tuple(around([*first, *(gradient for group in more for gradient in group)], call))


def _on_weight(around: _Around, function: Callable[..., Any], weight: Tensor) -> None:
    """Run a hook that follows a weight's accumulation, and so edits `weight.grad`, through `around`."""

    def store(gradients: Gradients) -> None:
        if weight.grad is not None and gradients[0] is not weight.grad:
            weight.grad.copy_(gradients[0])  # It may be a view of DDP's bucket.

    def call(given: Gradients) -> Gradients:
        store(given)
        function(weight)
        return [weight.grad]

    store(around([weight.grad], call))
