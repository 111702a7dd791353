"""Finds and repairs fp16 failures in PyTorch and Lightning. Importing it teaches Trainer `precision="guarded16"`."""

from lightning_amp_guard import _migrations
from lightning_amp_guard._emulation import cuda_numerics
from lightning_amp_guard._frontends.amp_guard import AmpGuard
from lightning_amp_guard._frontends.callbacks.activation_range import ActivationRangeMonitor
from lightning_amp_guard._frontends.callbacks.loss_scale import LossScaleMonitor
from lightning_amp_guard._frontends.callbacks.non_finite import NonFiniteDetector
from lightning_amp_guard._frontends.diagnose import diagnose
from lightning_amp_guard._frontends.hugging_face import guard_trainer
from lightning_amp_guard._frontends.scaler.scaler import GuardedScaler
from lightning_amp_guard._frontends.trainer import registration as _registration
from lightning_amp_guard._frontends.trainer.plugin import GuardedPrecision
from lightning_amp_guard._incident import AmpGuardError, Incident
from lightning_amp_guard._plan import Plan
from lightning_amp_guard._replay.flag import is_replaying

__all__ = [
    "ActivationRangeMonitor",
    "AmpGuard",
    "AmpGuardError",
    "GuardedPrecision",
    "GuardedScaler",
    "Incident",
    "LossScaleMonitor",
    "NonFiniteDetector",
    "Plan",
    "cuda_numerics",
    "diagnose",
    "guard_trainer",
    "is_replaying",
]

_registration.register()
_migrations.install()
