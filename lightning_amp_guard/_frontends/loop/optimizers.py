"""What the guard keeps for each of a loop's optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_amp_guard._incident import counted
from lightning_amp_guard._plan.paths import clean_path
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.tensors import weights_of
from lightning_amp_guard._utils.torch_private import step_post_hooks


@dataclass
class Known:
    """What is known of one optimizer."""

    weights: int = 0
    """How many it had when they were last checked."""
    key: str = ""
    """That of its progress in the `GuardState`, once it has been the first of a call's optimizers."""
    hook: RemovableHandle | None = None
    """What tells of its steps. A wrapper that never ran `Optimizer.__init__` takes none."""
    waiting: bool = False
    """Whether it has been given gradients since it last stepped, which it must apply or discard before it gets more."""

    def on_step(self, *_: Any) -> None:
        self.waiting = False


class Optimizers:
    """Names each optimizer for the `GuardState`, and knows which have gradients that they have not applied yet."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.known: weakref.WeakKeyDictionary[Optimizer, Known] = weakref.WeakKeyDictionary()

    def check(self, optimizers: Sequence[Optimizer]) -> list[Known]:
        """Return what is known of each. Raise, with nothing changed, if they cannot be given new gradients now."""
        if not optimizers:
            raise MisuseError("optimizer= is empty. Pass the optimizer that will step.")
        known = [self._check(optimizer) for optimizer in optimizers]
        if len(optimizers) > 1 and len(set(map(id, weights := weights_of(*optimizers)))) < len(weights):
            raise MisuseError("Two of the optimizers share a weight, such as a tied embedding. Give it to only one.")
        known[0].key = known[0].key or self._name(optimizers[0])
        return known

    def _name(self, optimizer: Optimizer) -> str:
        """Return a name that a later process gives the same optimizer, in whichever order it calls them."""
        first = weights_of(optimizer)[0]
        name = next(clean_path(name) for name, weight in self._model.named_parameters() if weight is first)
        name += f" ({type(optimizer).__name__})"
        while any(name == known.key for known in self.known.values()):
            name += "'"
        return name

    def close(self) -> None:
        for known in self.known.values():
            if known.hook is not None:
                known.hook.remove()

    def _check(self, optimizer: Optimizer) -> Known:
        """Return what is known of an optimizer. Raise if it cannot be guarded, or has gradients yet to apply."""
        if not hasattr(optimizer, "param_groups"):  # GradScaler asks no more of a wrapper, such as a scheduled one.
            raise TypeError(f"optimizer= must be a torch.optim.Optimizer, or a list of them, got {optimizer!r:.80}.")
        weights, known = weights_of(optimizer), self.known.get(optimizer) or Known()
        if known.waiting and known.hook and any(weight.grad is not None and weight.grad.any() for weight in weights):
            raise MisuseError(
                "This optimizer has not stepped since the last guard.backward, whose gradients would be lost. To "
                "accumulate, pass all micro-batches to one call: guard.backward(function, first, second, "
                "optimizer=...). To discard them, call optimizer.zero_grad() first."
            )
        if not known.weights or known.weights != len(weights):
            self.admit(optimizer)
            if known.hook is None and step_post_hooks(optimizer) is not None:
                known.hook = optimizer.register_step_pre_hook(known.on_step)
            known.weights, self.known[optimizer] = len(weights), known
        return known

    def admit(self, optimizer: Optimizer) -> None:
        """Raise if an optimizer that is new or has new weights cannot be guarded."""
        if isinstance(optimizer, LBFGS):
            raise MisuseError("LBFGS calls the loss itself, with no loss scale, so it cannot train in fp16. Use fp32.")
        known = set(map(id, self._model.parameters()))
        if outside := [weight for weight in weights_of(optimizer) if id(weight) not in known]:
            raise MisuseError(
                f"The optimizer has {counted(len(outside), 'weight')} outside the guarded modules, the first of shape "
                f"{tuple(outside[0].shape)}. Make all that is trained a part of the model, with loose parameters in "
                "an nn.ParameterList. A loop may pass several modules, as in {'model': model, 'head': head}."
            )
