"""The harm that a routine overflow does in a manual step's own code, which a redo at a lower loss scale cures."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch.optim import Optimizer

from lightning_amp_guard._diagnosis.finding import Observation
from lightning_amp_guard._guard.training import Training
from lightning_amp_guard._hooks.hook import Hook
from lightning_amp_guard._hooks.overflows import gradients_overflowed
from lightning_amp_guard._report.observations import overflow_reached
from lightning_amp_guard._utils.tensors import weights_of


class OverflowHarm:
    """Follows one batch through its redos. The step's `own_code` may store what it reads of the gradients, or raise."""

    def __init__(self, training: Training, own_code: Hook) -> None:
        self.raised: Exception | None = None
        """What the latest call of the step has raised while its gradients were not finite."""
        self._training, self._own_code = training, own_code
        self._first: Observation | None = None
        self._tried_scale = math.inf

    def blame(self, error: Exception, unstepped: Iterable[Optimizer]) -> Optimizer | None:
        """Return one of these optimizers whose gradients have overflowed, if any, and then keep `error` as `raised`."""
        training = self._training
        if training.ranks.raised is not None or training.scaler.value <= 1:
            return None
        overflowed = next((one for one in unstepped if gradients_overflowed(training.run, weights_of(one))), None)
        if overflowed is not None:
            self.raised = error
        return overflowed

    def wants_redo(self, scale: float, *, held: bool, unjudged: bool) -> bool:
        """Return whether an overflow at this loss `scale` has done harm, and if so lower the scale. A collective.

        Args:
            held: Whether updates have been held back for the verdict.
            unjudged: Whether a loss could not be judged, as it depends on the scale.
        """
        training, updates = self._training, self._training.updates
        harm = next(filter(None, training.ranks.gather(self._find(scale, held, unjudged))), None)
        if harm is None:
            return False
        if updates.scale.value <= updates.scale.minimum or training.ranks.any(not training.can_redo):
            training.undo(only_damage=True)
            return False
        self._first = self._first or harm
        if held or updates.scale.value >= self._tried_scale:  # Else the skipped update has backed off.
            updates.set_scale(updates.scale.after_overflow())
        self._tried_scale = updates.scale.value
        return True

    def conclude(self) -> None:
        """Raise what no redo has cured, or else announce any harm. Call it on all ranks, when the batch is settled."""
        run, ranks = self._training.run, self._training.ranks
        if self.raised is not None:
            raise self.raised
        if self._first is not None:
            run.resolve(self._first, ranks)
            run.share(ranks)

    def _find(self, scale: float, held: bool, unjudged: bool) -> Observation | None:
        """Return the harm on this rank. Raise the step's exception if a replay shows that it has another cause."""
        training, window, error = self._training, self._training.window, self.raised
        if error is not None and not training.diagnoser.raises_again(window, error, scale):
            raise error
        is_redone = bool(error or held)
        names = training.overflows.spoiled_in(window, self._own_code, is_redone=is_redone) if window else []
        # The loss of a step that moves weights along their gradients depends on the scale.
        moves_weights = unjudged and any(tensor.requires_grad for tensor in training.run.state.written.values())
        harmed = names or is_redone or moves_weights
        return overflow_reached(self._own_code, names, error, redone=True) if harmed else None
