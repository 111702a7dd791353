"""Calls of an optimizer's `step` that go past the framework, which would have unscaled and checked the gradients.

A manual step makes such a call on the bare optimizer, or through a method such as SAM's `second_step`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._guard.left_gradients import LeftGradients
from lightning_amp_guard._guard.optimizer_steps import name_of, patch_step
from lightning_amp_guard._guard.training import Training
from lightning_amp_guard._hooks.hook import Hook
from lightning_amp_guard._hooks.leftovers import gradient_norms
from lightning_amp_guard._report.observations import stepped_directly
from lightning_amp_guard._utils.patches import patched
from lightning_amp_guard._utils.tensors import (
    clear_gradients,
    gradient_versions,
    gradients_of,
    optimizers_in,
    read_all,
    weights_of,
    zero_gradients,
)
from lightning_amp_guard._utils.tree import INERT

_VALUES = (*INERT, Tensor, np.generic)


class DirectSteps:
    """Watches each optimizer until its first step. If that is a direct one, it and all later ones are committed.

    `is_updating` returns whether the guard itself is making an update.
    """

    def __init__(self, training: Training, own_code: Hook, is_updating: Callable[[], bool]) -> None:
        self._training, self._own_code, self._is_updating = training, own_code, is_updating
        self._patches: dict[Optimizer, contextlib.ExitStack] = {}
        self._undecided: dict[Optimizer, list[Tensor]] = {}
        """For each optimizer that has yet to step, the norms of its gradients as the guard last left them."""
        self._norms_after: dict[Optimizer, list[Tensor]] = {}
        """The norms of the gradients after each optimizer's latest `step`, which tell whether it clears them."""
        self.left = LeftGradients(training.auditor)
        self._while_undecided = contextlib.ExitStack()
        self._scale_was_read = False

    def watch(self, stack: contextlib.ExitStack) -> None:
        """Intercept `step` of the optimizers and those that they wrap, and `get_scale`, until `stack` closes."""
        training, scaler = self._training, self._training.scaler.grad_scaler
        if training.updates.scale.is_fixed and training.ranks.may_take_other_paths:
            return  # There is no scale to take off, and a rank may step alone.
        for owner in training.step.optimizers():
            self._patches[owner], self._undecided[owner] = stack.enter_context(contextlib.ExitStack()), []
            for optimizer in optimizers_in(owner):
                self._patches[owner].callback(patch_step(optimizer, functools.partial(self._step, owner, optimizer)))
        stack.enter_context(self._while_undecided)
        self._while_undecided.enter_context(patched(scaler, get_scale=functools.partial(self._read, scaler.get_scale)))
        for table in (self._patches, self._undecided):  # A patch stays if a scheduler has wrapped it since.
            stack.callback(table.clear)

    @contextlib.contextmanager
    def around_backward(self) -> Iterator[None]:
        """A context for a backward pass of the guard's. One that the user makes by `loss.backward()` has no scale."""
        before = {owner: gradient_versions(weights_of(owner)) for owner in self._undecided}
        with self.left.accumulating():
            yield
        for owner in self._undecided:
            if gradient_versions(weights_of(owner)) != before[owner]:
                self.note_gradients(owner)

    def note_gradients(self, owner: Optimizer) -> None:
        """Keep the norms of gradients that the guard has left scaled, to tell at a first step if they still are."""
        if owner in self._undecided:
            with self._training.auditor.pause():
                self._undecided[owner] = gradient_norms(weights_of(owner))

    def follow_scale(self, old: float) -> None:
        """Call when an update has moved the loss scale from `old`, and the scaled gradients with it."""
        if (new := self._training.scaler.value) != old:
            self.left.follow(new)
            with self._training.auditor.pause():
                for norms in self._undecided.values():
                    norms[:] = [norm * (new / old) for norm in norms]

    def _read(self, get_scale: Callable[[], float]) -> float:
        self._scale_was_read = True
        return get_scale()

    def _step(self, owner: Optimizer, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Take the place of `optimizer.step`: unscale and check the gradients of a direct call, and pass any other on.

        `owner` is the user's optimizer, which is `optimizer` or wraps it. Returns what `step` does, or None if skipped.
        """
        training = self._training
        # Given any other object, such as a closure or a scaler, it may make the gradients or unscale them itself.
        gets_values = all(isinstance(value, _VALUES) for value in (*args, *kwargs.values()))
        is_direct = gets_values and not (self._is_updating() or training.scaler.is_driven)
        if owner in self._undecided and training.replay is None and (not is_direct or gradients_of(weights_of(owner))):
            self._decide(owner, optimizer, is_direct=is_direct)
        if not is_direct or owner in self._undecided or owner not in self._patches:
            return step(*args, **kwargs)
        return self._commit(optimizer, functools.partial(optimizer.step, *args, **kwargs))

    def _commit(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        """Return `step()` if the guard agrees to the update. If not, clear the gradients as the last call did."""
        training, weights, results = self._training, weights_of(optimizer), []

        def update(applies: bool) -> None:
            if applies:
                had_gradients = any(weight.grad is not None for weight in weights)
                results.append(step())  # This comes back to `_step`, and is passed on.
                if had_gradients:
                    with training.auditor.pause():
                        self._norms_after[optimizer] = gradient_norms(weights)

        if training.replay is not None:
            training.replay.commit(optimizer)
        else:
            training.commit([optimizer], update)
            self.left.add(weights, training.scaler.value, overflowed=training.overflows.skipped)
        norms = self._norms_after.get(optimizer)
        if not results and norms is not None and not np.any(read_all(norms)):
            clear = zero_gradients if norms else clear_gradients
            clear(weights)
        return next(iter(results), None)

    def _decide(self, owner: Optimizer, optimizer: Optimizer, *, is_direct: bool) -> None:
        """Leave `owner` alone for good, unless its first step `is_direct` and no code can have seen to the scale."""
        training, left = self._training, self._undecided.pop(owner)
        self.left.rescale(weights_of(owner))
        with training.auditor.pause():
            commits = is_direct and not self._scale_was_read and _are_equal(left, gradient_norms(weights_of(owner)))
        if commits and not training.updates.scale.is_fixed:
            commits = training.run.resolve(stepped_directly(self._own_code, name_of(optimizer), training.scaler.value))
        if not commits:
            self._patches.pop(owner).close()
        if not self._undecided:
            self._while_undecided.close()


def _are_equal(norms: list[Tensor], others: list[Tensor]) -> bool:
    return np.array_equal(read_all(norms), read_all(others), equal_nan=True)
