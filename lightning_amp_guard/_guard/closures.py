"""Checking each evaluation of an optimizer that calls its closure several times for one update, as LBFGS does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_amp_guard._guard.optimizer_steps import Escape, name_of, starting_with
from lightning_amp_guard._guard.training import Training
from lightning_amp_guard._report import observations
from lightning_amp_guard._utils.tensors import clone_all, gradients_of, local, non_finite, weights_of, zero_gradients


class Closures:
    """The first evaluation decides whether there is an update. A later one that fails and has no repair gives the
    first one's loss and zero gradients, which makes a line search turn back.

    Args:
        before_update: Runs the hooks that follow each evaluation.
    """

    def __init__(self, training: Training, before_update: Callable[[Optimizer], Any]) -> None:
        self._training, self._before_update = training, before_update
        self._starts_in_place: set[int] = set()
        """The `id` of each optimizer that has been seen to call its closure before it moves the weights."""

    def after_first_call(self, optimizer: Optimizer, closure: Callable[[], Any], loss: Any) -> Callable[[], Any]:
        """Return the closure for an optimizer whose window has given `loss`. Each further call is a window too."""
        training = self._training

        def evaluate() -> Any:
            closure()
            outputs = training.outputs  # A redo replaces the loss there.
            is_sound = training.check_again(optimizer)
            if not is_sound:
                zero_gradients(weights_of(optimizer))
            self._before_update(optimizer)
            return outputs[-1] if is_sound else loss

        return starting_with([loss], evaluate)

    def drive(self, optimizer: Optimizer, closure: Callable[[], Any], options: dict[str, Any]) -> Any:
        """Step an optimizer to which a manual step has given a closure, and return what that gives. A collective."""
        weights, losses = weights_of(optimizer), list[Any]()
        # One that has moved the weights by its first evaluation must be taken back if that fails.
        start = {} if id(optimizer) in self._starts_in_place else clone_all(weights)

        def evaluate() -> Any:
            if losses:
                return self._call_again(optimizer, closure, losses[0])
            if start and all(torch.equal(local(weight), local(start[id(weight)])) for weight in weights):
                self._starts_in_place.add(id(optimizer))
                start.clear()
            losses.append(closure())
            if not self._training.commit([optimizer], lambda _: self._before_update(optimizer)):
                raise escape
            start.clear()
            return losses[0]

        with Escape() as escape:
            return optimizer.step(closure=evaluate, **options)
        for weight in weights:
            if id(weight) in start:
                weight.detach().copy_(start[id(weight)])
        return losses[0]

    def _call_again(self, optimizer: Optimizer, closure: Callable[[], Any], first_loss: Any) -> Any:
        """Return the loss of a later evaluation, or if that fails, `first_loss` with zero gradients. A collective."""
        training = self._training
        with training.auditor.pause():
            loss = closure()
            losses, training.losses = training.losses, []
            if training.ranks.any(any(non_finite([losses, gradients_of(weights_of(optimizer))]))):
                training.run.resolve(observations.closure_failed(name_of(optimizer)))
                zero_gradients(weights_of(optimizer))
                loss = first_loss
            self._before_update(optimizer)
        return loss
