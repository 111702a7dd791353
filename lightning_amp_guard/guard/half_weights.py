"""Keeping trainable weights in fp32 when the model was cast to half."""

from __future__ import annotations

from lightning_amp_guard.guard.guard import Session
from lightning_amp_guard.incident import AmpGuardError, Incident, listing
from lightning_amp_guard.plan.modules import named_modules
from lightning_amp_guard.plan.weights import half_parameters, widen_trainable


class HalfWeights:
    """GradScaler cannot unscale half gradients, and half weights would round small updates away."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._frozen = half_parameters(session.model)
        self.unreported: list[str] = []
        """Modules that were widened before the run began, and before any checkpoint's incidents were loaded."""

    def check(self) -> None:
        """Widen the weights that have become trainable."""
        if self.unreported:
            paths, self.unreported = self.unreported, []
            _report(self._session, [path for path in paths if path not in self._session.ledger.widened])
        if any(weight.requires_grad for weight in self._frozen):
            _report(self._session, widen_trainable(self._session.model))
            self._frozen = half_parameters(self._session.model)
            self._session.state.scan()


def _report(session: Session, paths: list[str]) -> None:
    if not paths:
        return
    session.ledger.widened += paths
    stops = session.options.on_fault == "raise"
    names = listing(path or "the LightningModule" for path in paths)
    incident = Incident(
        step=session.trainer.global_step,
        cause="dtype",
        action="raised" if stops else "widened",
        module=paths[0],
        module_type=type(dict(named_modules(session.model))[paths[0]]).__name__,
        details=(
            f"the trainable weights of {names} are stored in 16 bits, where their gradients cannot be unscaled",
            "call .float() on them" if stops else "they are now stored in fp32; frozen weights stay as they are",
        ),
    )
    session.announce(incident)
    if stops:
        raise AmpGuardError(incident)
