"""Telling the other ranks of a bad loss or buffer through the gradients, which they are about to receive anyway."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_amp_guard._rollback.graphs import nearest_weight
from lightning_amp_guard._rollback.health import HealthCheck
from lightning_amp_guard._utils.tensors import stack_on


class FailureSignal:
    """Judges buffers as `HealthCheck` does, but on the device: nothing may be read back before the backward pass."""

    def __init__(self, check: HealthCheck) -> None:
        self._check = check
        self._hook: RemovableHandle | None = None
        self._before: dict[tuple[str, torch.Size], Tensor] = {}

    def start(self) -> None:
        """Note the norms of the buffers. Call it when a window begins."""
        self._before = self._norms()

    def spread(self, loss: Tensor, *, raised: bool) -> Tensor:
        """Return `loss` times 1, or times NaN if it or a buffer is not finite, or the step has `raised`."""
        with torch.no_grad():
            bad = ~loss.isfinite().all()
            if norms := self._norms():
                # A new buffer may well be a mask of -inf, so it counts as having been infinite before.
                unknown = None if norms.keys() <= self._before.keys() else torch.full((), math.inf, device=loss.device)
                now = stack_on(list(norms.values()), loss.device)
                before = stack_on([self._before.get(key, unknown) for key in norms], loss.device)  # type: ignore[misc]
                bad |= ((before.isfinite() & ~now.isfinite()) | (now.isnan() & ~before.isnan())).any()
            factor = loss.new_full((), math.nan if raised else 1.0).masked_fill(bad, math.nan)
        # A hinge or a mask on the way back would turn the NaN into zeros, so one weight's gradient gets it directly.
        self.stop()
        if (node := nearest_weight(loss)) is not None:
            self._hook = node.register_prehook(
                lambda gradients: tuple(g if g is None else g * factor.to(g.device) for g in gradients)
            )
        return loss * factor

    def stop(self) -> None:
        """Remove the hook of `spread`. Call it after the backward pass."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _norms(self) -> dict[tuple[str, torch.Size], Tensor]:
        slots, norms = self._check.buffer_norms()
        return {(slot.name, slot.holder[slot.key].shape): norm for slot, norm in zip(slots, norms, strict=True)}
