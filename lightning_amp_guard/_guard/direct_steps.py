"""Calls of an optimizer's `step` that go past the framework, which would have unscaled and checked the gradients.

A manual step makes such a call on the bare optimizer, or through a method such as SAM's `second_step`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._guard.optimizer_steps import name_of, shadow_step
from lightning_amp_guard._guard.training import Training
from lightning_amp_guard._hooks.hook import Hook
from lightning_amp_guard._hooks.leftovers import gradient_norms
from lightning_amp_guard._report.observations import stepped_directly
from lightning_amp_guard._utils.tensors import gradient_versions, optimizers_in, read_all, weights_of


class DirectSteps:
    """Watches each optimizer until its first step. If that is a direct one, it and all later ones are committed."""

    def __init__(self, training: Training, own_code: Hook, is_updating: Callable[[], bool]) -> None:
        self._training, self._own_code, self._is_updating = training, own_code, is_updating
        self._shadows: dict[Optimizer, contextlib.ExitStack] = {}
        self._undecided: dict[Optimizer, list[Tensor]] = {}
        """For each optimizer that has yet to step, the norms of its gradients as the guard last left them."""

    def watch(self, stack: contextlib.ExitStack) -> None:
        """Shadow `step` on the step's optimizers and those that they wrap, until `stack` closes at the latest."""
        for owner in self._training.step.optimizers():
            self._shadows[owner], self._undecided[owner] = stack.enter_context(contextlib.ExitStack()), []
            for optimizer in optimizers_in(owner):
                self._shadows[owner].callback(shadow_step(optimizer, functools.partial(self._step, owner, optimizer)))

    @contextlib.contextmanager
    def around_backward(self) -> Iterator[None]:
        """A context for a backward pass of the guard's. One that the user makes by `loss.backward()` has no scale."""
        before = {owner: gradient_versions(weights_of(owner)) for owner in self._undecided}
        yield
        for owner in self._undecided:
            if gradient_versions(weights_of(owner)) != before[owner]:
                self.note_gradients(owner)

    def note_gradients(self, owner: Optimizer) -> None:
        """Note that the guard has just left the gradients of `owner` scaled."""
        if owner in self._undecided:
            with self._training.auditor.pause():
                self._undecided[owner] = gradient_norms(weights_of(owner))

    def _step(self, owner: Optimizer, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        training, results = self._training, list[Any]([None])
        is_checked = bool(self._is_updating() or args or kwargs or training.scaler.is_driven)
        if (
            owner in self._undecided
            and training.replay is None
            and (is_checked or gradient_versions(weights_of(owner)))
        ):
            self._decide(owner, optimizer, is_checked=is_checked)
        if is_checked or owner in self._undecided or owner not in self._shadows:
            return step(*args, **kwargs)
        if training.replay is not None:
            return training.replay.commit(optimizer)
        training.commit([optimizer], lambda applies: results.append(optimizer.step() if applies else None))
        return results[-1]

    def _decide(self, owner: Optimizer, optimizer: Optimizer, *, is_checked: bool) -> None:
        """Leave `owner` alone for good, unless its first step is unchecked and has gradients as the guard left them."""
        training, left = self._training, self._undecided.pop(owner)
        with training.auditor.pause():
            # As text, since NaN equals nothing.
            is_direct = not is_checked and str(read_all(left)) == str(read_all(gradient_norms(weights_of(owner))))
        if is_direct and not training.updates.scale.is_fixed:
            finding = stepped_directly(self._own_code, name_of(optimizer), training.scaler.value)
            is_direct = training.run.resolve(finding)
        if not is_direct:
            self._shadows.pop(owner).close()
