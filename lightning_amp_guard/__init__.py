"""Finds and repairs fp16 failures in PyTorch and Lightning. Importing it teaches Trainer `precision="guarded16"`."""

from lightning_amp_guard import _released
from lightning_amp_guard.emulation import cuda_numerics
from lightning_amp_guard.incident import AmpGuardError, Incident
from lightning_amp_guard.integrations.amp_guard import AmpGuard
from lightning_amp_guard.integrations.callbacks.activation_range import ActivationRangeMonitor
from lightning_amp_guard.integrations.callbacks.loss_scale import LossScaleMonitor
from lightning_amp_guard.integrations.callbacks.non_finite import NonFiniteDetector
from lightning_amp_guard.integrations.diagnose import diagnose
from lightning_amp_guard.integrations.trainer import registration as _registration
from lightning_amp_guard.integrations.trainer.plugin import GuardedPrecision
from lightning_amp_guard.plan import Plan
from lightning_amp_guard.replay.flag import is_replaying

__all__ = [
    "ActivationRangeMonitor",
    "AmpGuard",
    "AmpGuardError",
    "GuardedPrecision",
    "Incident",
    "LossScaleMonitor",
    "NonFiniteDetector",
    "Plan",
    "cuda_numerics",
    "diagnose",
    "is_replaying",
]

_registration.register()
_released.install()
