"""Hooks that show the outputs of a model's modules, and their gradients, to a `RangeRecorder` for one step."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_amp_guard._monitors.recorder import RangeRecorder, Sample, detailed_after
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._plan.paths import clean_path, compiles_children
from lightning_amp_guard._utils.errors import raise_if_interrupt
from lightning_amp_guard._utils.patches import Temporary, uncompiled
from lightning_amp_guard._utils.tensors import version
from lightning_amp_guard._utils.torch_private import current_mode, in_func_transform, is_call_compiled, no_modes
from lightning_amp_guard._utils.tree import tensors_in


class RangeHooks:
    """Forward hooks on each module where one changes nothing. Module `i` fills channel `2 * i`, its gradient the next.

    Args:
        exposed: As for `RangeRecorder`.
        eager: Switch compilation off until `remove()`, so that compiled modules are seen too.
        earlier: The last sample. With it, a large model is recorded in detail only in part: see `detailed_after`.
        compiled: Modules that are called through a wrapper of `torch.compile` which lies outside `model`.
    """

    def __init__(
        self,
        model: nn.Module,
        exposed: Collection[torch.dtype],
        *,
        eager: bool = False,
        earlier: Sample | None = None,
        compiled: Collection[nn.Module] = (),
    ) -> None:
        found = list(_walk(model, "", eager, set(), open_to_hooks=True))
        # The walk may reach these by another path, or begin below them, as inside DDP.
        closed = {id(inner) for module in compiled for inner in module.modules()}
        self.paths = [path for path, _, _ in found]
        self.modules = {path: module for path, module, _ in found}
        self.detailed = detailed_after(earlier, self.paths)
        """For each module, whether more is recorded than the extremes of its output."""
        self.recorder = RangeRecorder(2 * len(found), exposed)
        self.error: Exception | None = None
        """What first went wrong in a hook, where raising would have ended the user's step."""
        self._seen: dict[int, tuple[weakref.ref[Tensor], int | None, int]] = {}
        self._undo = contextlib.ExitStack()
        for index, (_, module, hookable) in enumerate(found):
            if hookable and id(module) not in closed:
                self._undo.enter_context(module.register_forward_hook(_Hook(self, 2 * index)))
        if eager:
            self._undo.enter_context(uncompiled())

    def remove(self) -> None:
        """Take all hooks off, and switch compilation on again."""
        self._undo.close()
        self._seen.clear()

    def on_output(self, channel: int, output: Any) -> None:
        """Record a module's output and hook its gradient. An exception is stored in `error`."""
        try:
            for tensor in tensors_in(output):
                if (tensor.is_floating_point() or tensor.is_complex()) and self._is_new(tensor):
                    self._record(channel, tensor)
                    if tensor.requires_grad and self.detailed[channel // 2]:
                        # A module's own backward hook would wrap the output, which breaks in-place ops on it.
                        self._undo.push(tensor.register_hook(functools.partial(self._on_gradient, channel + 1)))
        except Exception as error:
            raise_if_interrupt(error)
            self.error = self.error or error

    def _on_gradient(self, channel: int, gradient: Tensor | None) -> None:
        """Record a gradient. An exception waits in `error`, so that it does not end the backward pass."""
        try:
            if gradient is not None and not in_func_transform():
                self._record(channel, gradient)
        except Exception as error:
            raise_if_interrupt(error)
            self.error = self.error or error

    def _record(self, channel: int, tensor: Tensor) -> None:
        # Hide these ops from an audit, and from selective checkpointing, which pairs ops by counting them.
        mode = current_mode()
        hides = isinstance(mode, OpMode) or type(mode).__module__ == "torch.utils.checkpoint"
        with no_modes() if hides else contextlib.nullcontext():
            self.recorder.record(channel, tensor, only_extremes=not self.detailed[channel // 2])

    def _is_new(self, tensor: Tensor) -> bool:
        """Return whether no module has put these values out before, so that containers and reshapes get no credit."""
        if in_func_transform():
            return False
        base = tensor if tensor._base is None else tensor._base
        if id(base) in self._seen:
            reference, seen_version, seen_size = self._seen[id(base)]
            if reference() is base and seen_version == version(tensor) and seen_size >= base.numel():
                return False
        self._seen[id(base)] = (weakref.ref(base), version(tensor), tensor.numel())
        return True


class _Hook(Temporary):
    def __init__(self, hooks: RangeHooks, channel: int) -> None:
        self._hooks = hooks
        self._channel = channel

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        # A compiled function can call any module, and the model does not show which.
        if not torch.compiler.is_compiling():
            self._hooks.on_output(self._channel, output)

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a model that is copied or pickled during a sampled step a hook that does nothing, and is not ours."""
        return getattr, (contextlib.nullcontext(), "__exit__")


def _walk(
    module: nn.Module, path: str, eager: bool, seen: set[int], *, open_to_hooks: bool
) -> Iterator[tuple[str, nn.Module, bool]]:
    """Yield each module once, with its path and whether a hook leaves the step as it is. All ranks get the same."""
    seen.add(id(module))
    # This layer leaves its fused inference kernel, and so rounds differently, if it or a child has a hook.
    fused = isinstance(module, nn.TransformerEncoderLayer) and not module.training
    # Dynamo would trace a hook, and compile again when it has gone.
    call_compiled = not eager and is_call_compiled(module)
    open_to_hooks = open_to_hooks and not (fused or call_compiled or isinstance(module, torch.jit.ScriptModule))
    yield clean_path(path), module, open_to_hooks
    if open_to_hooks and not eager and module._modules:
        open_to_hooks = not compiles_children(module)
    for name, child in module.named_children():
        if id(child) not in seen:
            yield from _walk(child, f"{path}.{name}" if path else name, eager, seen, open_to_hooks=open_to_hooks)
