"""Calls of an optimizer's `step` that go past the framework, which would have unscaled and checked the gradients.

A manual step makes such a call on the bare optimizer, or through a method such as SAM's `second_step`. Such code
knows of no loss scale. So after the first call, gradients carry the scale only during the guard's backward pass, and
whatever the code reads, copies or adds to them is true.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from lightning_amp_guard._guard.optimizer_steps import name_of, patch_step
from lightning_amp_guard._guard.training import Training
from lightning_amp_guard._hooks.hook import Hook
from lightning_amp_guard._hooks.leftovers import gradient_norms
from lightning_amp_guard._hooks.overflows import gradients_overflowed
from lightning_amp_guard._report.observations import stepped_directly
from lightning_amp_guard._rollback.graphs import leaves
from lightning_amp_guard._utils.checks import MisuseError
from lightning_amp_guard._utils.patches import AS_IT_IS, patched
from lightning_amp_guard._utils.tensors import (
    clear_gradients,
    gradient_versions,
    gradients_of,
    hold,
    optimizers_in,
    read_all,
    weights_of,
    zero_gradients,
)
from lightning_amp_guard._utils.tree import INERT

_VALUES = (*INERT, Tensor, np.generic)
_NEVER_SCALED = (
    "An optimizer is about to step on gradients that were made without the loss scale, and dividing them by it would "
    "leave next to nothing. Make them by self.manual_backward(loss), or from self.trainer.scaler.scale(loss), or train "
    'with precision="guarded-bf16", which has no scale.'
)


class DirectSteps:
    """Watches each optimizer until its first step. If that is a direct one, it and all later ones are committed.

    Args:
        is_updating: Returns whether the guard itself is making an update.
        hide_scale: Is called ahead of the first direct step on scaled gradients.
    """

    def __init__(
        self, training: Training, own_code: Hook, is_updating: Callable[[], bool], hide_scale: Callable[[], None]
    ) -> None:
        self._training, self._own_code = training, own_code
        self._is_updating, self._hide_scale = is_updating, hide_scale
        self._patches: dict[Optimizer, contextlib.ExitStack] = {}
        self._undecided: dict[Optimizer, tuple[list[Tensor], float]] = {}
        """For each optimizer that has yet to step, the norms of its gradients from the guard, and their scale."""
        self._norms_after: dict[Optimizer, list[Tensor]] = {}
        """The norms of the gradients after each optimizer's latest `step`, which tell whether it clears them."""
        self._overflowed: list[Optimizer] = []
        """Those whose latest call was skipped, as their gradients were not finite."""
        self._while_undecided = contextlib.ExitStack()
        self._scale_was_read = False
        self.backward_pass = contextlib.ExitStack()
        """Holds `scaled` for a real backward pass. The front end closes it ahead of the hooks that follow the pass."""
        self.has_scaled = False
        """Whether the guard or the user's code has scaled any loss yet."""

    def watch(self, stack: contextlib.ExitStack) -> None:
        """Intercept `step` of the optimizers and those that they wrap, and the scaler, until `stack` closes."""
        training, scaler = self._training, self._training.scaler.grad_scaler
        if training.updates.scale.is_fixed and training.ranks.may_take_other_paths:
            return  # There is no scale to take off, and a rank may step alone.
        for owner in training.step.optimizers():
            self._patches[owner], self._undecided[owner] = stack.enter_context(contextlib.ExitStack()), ([], 1.0)
            for optimizer in optimizers_in(owner):
                self._patches[owner].callback(patch_step(optimizer, functools.partial(self._step, owner, optimizer)))
        stack.enter_context(self._while_undecided)
        get_scale, scale = functools.partial(self._read, scaler.get_scale), functools.partial(self._scale, scaler.scale)
        self._while_undecided.enter_context(patched(scaler, get_scale=get_scale, scale=scale))
        for table in (self._patches, self._undecided):  # A patch stays if a scheduler has wrapped it since.
            stack.callback(table.clear)

    @contextlib.contextmanager
    def around_backward(self, loss: Tensor) -> Iterator[None]:
        """A context for a backward pass of the guard's. One that the user makes by `loss.backward()` has no scale."""
        self.has_scaled = True
        self.drop_overflowed()
        before = {owner: gradient_versions(weights_of(owner)) for owner in self._undecided}
        with self.backward_pass:
            self.backward_pass.enter_context(self.scaled(loss))
            yield
        for owner in self._undecided:
            if gradient_versions(weights_of(owner)) != before[owner]:
                self.note_gradients(owner)

    def scaled(self, loss: Tensor | None) -> contextlib.AbstractContextManager[None]:
        """Return a context in which gradients carry the loss scale: the optimizers', and any that `loss` reaches."""
        scaler, optimizers = self._training.scaler, self._training.step.optimizers()
        if not scaler.is_hidden:
            return AS_IT_IS
        return scaler.shown({*weights_of(*optimizers), *(() if loss is None else leaves(loss))})

    def check_scaled(self, optimizer: Optimizer) -> None:
        """Raise, as `GradScaler` does, if the optimizer has gradients to unscale and no loss has ever been scaled."""
        if not (self.has_scaled or self._training.updates.scale.is_fixed) and gradients_of(weights_of(optimizer)):
            raise MisuseError(_NEVER_SCALED)

    def note_gradients(self, owner: Optimizer) -> None:
        """Keep the norms of gradients that the guard has left scaled, to tell at a first step if they still are."""
        if owner in self._undecided:
            with self._training.auditor.pause():
                self._undecided[owner] = gradient_norms(weights_of(owner)), self._training.scaler.value

    def drop_overflowed(self) -> None:
        """Zero what a skipped call has left of an overflow, which would spoil all that is added to it."""
        while self._overflowed:
            weights = weights_of(self._overflowed.pop())
            with self._training.auditor.pause():
                if gradients_overflowed(self._training.run, weights):
                    zero_gradients(weights)

    def _read(self, get_scale: Callable[[], float]) -> float:
        self._scale_was_read = True
        return get_scale()

    def _scale(self, scale: Callable[[Any], Any], outputs: Any) -> Any:
        self.has_scaled = True
        return scale(outputs)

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
            if training.overflows.skipped:
                self._overflowed.append(optimizer)
        norms = self._norms_after.get(optimizer)
        if not results and norms is not None and not any(hold(norms)):
            clear = zero_gradients if norms else clear_gradients
            clear(weights)
        return next(iter(results), None)

    def _decide(self, owner: Optimizer, optimizer: Optimizer, *, is_direct: bool) -> None:
        """Leave `owner` alone for good, unless its first step `is_direct` and no code can have seen to the scale.

        For a direct step it is a collective.
        """
        training, scaler = self._training, self._training.scaler
        commits = is_direct and (scaler.is_hidden or not training.ranks.any(self._may_know_of_scale(owner)))
        del self._undecided[owner]
        if commits and not (scaler.is_hidden or training.updates.scale.is_fixed):
            commits = training.run.resolve(stepped_directly(self._own_code, name_of(optimizer), scaler.value))
            if commits:
                self._hide_scale()
        if not commits:
            self._patches.pop(owner).close()
        if self.has_scaled and not self._undecided:
            self._while_undecided.close()

    def _may_know_of_scale(self, owner: Optimizer) -> bool:
        """Return whether any code has asked for the scale, or has changed the gradients since the guard left them."""
        if self._scale_was_read:
            return True
        norms, scale = self._undecided[owner]
        with self._training.auditor.pause():
            left = np.divide(read_all(norms), scale)
            found = np.divide(read_all(gradient_norms(weights_of(owner))), self._training.scaler.value)
        return left.shape != found.shape or not np.allclose(left, found, atol=0, equal_nan=True)
