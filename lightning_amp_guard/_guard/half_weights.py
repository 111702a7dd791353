"""Keeping trainable weights in fp32 when the model was cast to half."""

from __future__ import annotations

from torch import nn

from lightning_amp_guard._guard.guard import Guard
from lightning_amp_guard._guard.trained_halves import TrainedHalves
from lightning_amp_guard._hooks.stalls import Stalls
from lightning_amp_guard._incident import AmpGuardError


class HalfWeights:
    """GradScaler cannot unscale half gradients, and half weights would round small updates away.

    `widened` are the modules that were widened before the run began, and before any checkpoint's incidents were loaded.
    """

    def __init__(self, guard: Guard, widened: list[str]) -> None:
        self.stalls = Stalls(guard)
        self._guard = guard
        self._frozen = self._untrainable()
        self._unreported = widened
        self.trained = TrainedHalves(guard)

    def check(self) -> None:
        """Widen the weights that have become trainable. Call it before a step, and before unscaling."""
        guard = self._guard
        if self._unreported:
            paths, self._unreported = self._unreported, []
            self._report([path for path in paths if path not in guard.ledger.widened])
        if any(weight.requires_grad for weight in self._frozen):
            self._report(guard.options.widen(guard.model))
            self._frozen = self._untrainable()
            guard.state.scan()

    def _untrainable(self) -> list[nn.Parameter]:
        return [weight for weight in self._guard.model.parameters() if weight.dtype in self._guard.options.untrainable]

    def _report(self, paths: list[str]) -> None:
        if not paths:
            return
        guard, stops = self._guard, self._guard.options.on_fault == "raise"
        guard.ledger.widened += paths
        incident = guard.announce(guard.author.half_weights(paths, stops=stops, step=guard.now))
        if stops:
            raise AmpGuardError(incident)
