"""What the guard keeps for each of a loop's optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from lightning_amp_guard._incident import counted
from lightning_amp_guard._plan.modules import clean_path
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.tensors import weights_of


class Optimizers:
    """Names each optimizer's track, and knows which have gradients that they have not applied yet."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tracks: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._checked: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._waiting: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hooks: list[Any] = []

    def track_of(self, optimizers: Sequence[Optimizer]) -> str:
        """The key of their track. Raises, with nothing changed, if they cannot be given new gradients now."""
        if not optimizers:
            raise MisuseError("optimizer= is empty. Pass the optimizer that will step.")
        for optimizer in optimizers:
            self._check(optimizer)
        if len(optimizers) > 1 and len(set(map(id, weights := weights_of(*optimizers)))) < len(weights):
            raise MisuseError("Two of the optimizers share a weight, such as a tied embedding. Give it to only one.")
        if optimizers[0] not in self._tracks:
            # A name that a later process gives the same optimizer, in whichever order it calls them.
            first = weights_of(optimizers[0])[0]
            name = next(clean_path(name) for name, weight in self._model.named_parameters() if weight is first)
            name += f" ({type(optimizers[0]).__name__})"
            while name in self._tracks.values():
                name += "'"
            self._tracks[optimizers[0]] = name
        return self._tracks[optimizers[0]]

    def expect_step(self, optimizers: Sequence[Optimizer]) -> None:
        self._waiting.update(optimizer for optimizer in optimizers if _takes_hooks(optimizer))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _check(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer= must be a torch.optim.Optimizer, or a list of them, got {optimizer!r:.80}.")
        weights = weights_of(optimizer)
        if optimizer in self._waiting and any(weight.grad is not None and weight.grad.any() for weight in weights):
            raise MisuseError(
                "This optimizer has not stepped since the last guard.backward, whose gradients would be lost. To "
                "accumulate, pass all micro-batches to one call: guard.backward(function, first, second, "
                "optimizer=...). To discard them, call optimizer.zero_grad() first."
            )
        if self._checked.get(optimizer) != len(weights):
            self._admit(optimizer, weights)

    def _admit(self, optimizer: Optimizer, weights: list[torch.Tensor]) -> None:
        if isinstance(optimizer, LBFGS):
            raise MisuseError("LBFGS calls the loss itself, with no loss scale, so it cannot train in fp16. Use fp32.")
        known = set(map(id, self._model.parameters()))
        if outside := [weight for weight in weights if id(weight) not in known]:
            raise MisuseError(
                f"The optimizer has {counted(len(outside), 'weight')} outside the guarded modules, the first of shape "
                f"{tuple(outside[0].shape)}. Give AmpGuard all that is trained, as in AmpGuard({{'model': model, "
                "'head': head}), with loose parameters in an nn.ParameterList."
            )
        for weight in weights:  # The moments of a weight that has been widened since they were made.
            state = optimizer.state.get(weight, {}) if weight.dtype == torch.float32 else {}
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.dtype == torch.float16:
                    state[key] = value.float()
        if optimizer not in self._checked and _takes_hooks(optimizer):
            waiting = self._waiting
            self._hooks.append(optimizer.register_step_pre_hook(lambda stepping, *_: waiting.discard(stepping)))
        self._checked[optimizer] = len(weights)


def _takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that never ran `Optimizer.__init__` does not."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)
