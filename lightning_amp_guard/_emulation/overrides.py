"""Replacing ATen kernels and Python attributes of torch, and taking the replacements out again."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from lightning_amp_guard._utils.torch_private import OpOverload, hidden_from_dynamo

Kernel = Callable[..., Any]
"""Takes the dispatch key set and then the op's arguments, less any trailing ones that are at their default."""

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


class Overrides:
    """A set of replacements, which closing `stack` takes out. Ops are named as in `"sum.dim_IntList"`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._library = torch.library.Library("aten", "IMPL")
        self._ops: list[OpOverload] = []
        stack.callback(self._remove_kernels)

    def replace(self, name: str, key: str, replacement: Callable[..., Any]) -> None:
        """Serve `name` at dispatch `key` with `replacement`, if this version of torch has the op.

        It is called with the op, the original kernel, and then the arguments of a `Kernel`.
        """
        op = find_op(name)
        if op is None:
            return
        original = torch.library.get_kernel(op, getattr(torch.DispatchKey, key))  # By name it is four times as slow.
        kernel = functools.partial(replacement, op, original.call_boxed)
        hidden_from_dynamo(kernel.func)  # After a graph break, it would compile the kernel as the user's code.
        self._library.impl(op, kernel, key, with_keyset=True, allow_override=True)
        self._ops.append(op)
        op._dispatch_cache.clear()

    def skip(self, name: str, key: str) -> None:
        """Let calls of `name` pass dispatch `key` as if it had no kernel there."""
        self._library.impl(name, torch.library.fallthrough_kernel, key, allow_override=True)

    def set(self, owner: object, name: str, value: Any) -> None:
        """Replace an attribute of `owner`."""
        self._stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _remove_kernels(self) -> None:
        self._library._destroy()
        # The Python dispatcher, which torch.compile traces with, remembers which key served each op.
        for op in self._ops:
            op._dispatch_cache.clear()


@functools.cache
def find_op(name: str) -> OpOverload | None:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


@functools.cache
def ops_with_kernel(key: str) -> frozenset[str]:
    """Return the ATen ops that torch itself registers at `key`. Cached, so ask before replacing any at that key."""
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return frozenset(n.removeprefix("aten::") for n in names if torch._C._dispatch_has_kernel_for_dispatch_key(n, key))


def without_autocast() -> AbstractContextManager[None]:
    """Turn CPU autocast off as its own kernels do: much cheaper than `torch.autocast`, and the cache is kept."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def is_plain_eager(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a real one that no subclass, tracer or `torch.func` transform stands in for."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch._C._are_functorch_transforms_active()
