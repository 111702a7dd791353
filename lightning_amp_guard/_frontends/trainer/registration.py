"""Teaching Trainer the precision strings. For any other precision, what is installed here changes nothing."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Literal, Union

import torch
from lightning.pytorch import Trainer

from lightning_amp_guard._frontends import private
from lightning_amp_guard._frontends.callbacks.activation_range import ActivationRangeMonitor
from lightning_amp_guard._frontends.callbacks.loss_scale import LossScaleMonitor
from lightning_amp_guard._frontends.callbacks.non_finite import NonFiniteDetector
from lightning_amp_guard._frontends.trainer import earlier_runs, spawn
from lightning_amp_guard._frontends.trainer.plugin import GuardedMixin, GuardedPrecision
from lightning_amp_guard._utils.pickling import attach_public

PRECISIONS = {"guarded16": torch.float16, "guarded-bf16": torch.bfloat16}
_MONITORS = (LossScaleMonitor, ActivationRangeMonitor, NonFiniteDetector)
_CALLBACKS_INSTEAD = (
    "Use precision='16-mixed' or 'bf16-mixed' with callbacks=[LossScaleMonitor(), ActivationRangeMonitor(), "
    "NonFiniteDetector()] to watch the run without repairs."
)

_legacy_base = private.find(private.NAMESPACES[1], "plugins:MixedPrecision")


class LegacyGuardedPrecision(GuardedMixin, _legacy_base or object):  # type: ignore[misc]
    """What a `GuardedPrecision` becomes when it is handed to a `pytorch_lightning.Trainer`."""


attach_public(GuardedPrecision, "Legacy", LegacyGuardedPrecision)


def register() -> None:
    private.register_own_classes()
    for namespace in private.NAMESPACES:
        trainer = private.find(namespace, "trainer:Trainer")
        if trainer is not None and not hasattr(trainer, "_knows_guarded16"):
            trainer._knows_guarded16 = True
            choose = functools.partial(_choose_plugins, legacy=namespace != private.NAMESPACES[0])
            private.wrap_connectors(namespace, choose, _check_setting, _before_run)
            private.after_every_run(namespace, _tear_down)
            private.wrap_launcher(namespace, spawn.pack, spawn.unpack)
            # LightningCLI checks its arguments against this annotation.
            annotations = inspect.unwrap(trainer.__init__).__annotations__
            annotations["precision"] = Union[annotations.get("precision"), Literal["guarded16", "guarded-bf16"]]  # noqa: UP007
    for namespace in private.FABRIC_NAMESPACES:
        private.check_fabric_arguments(namespace, _refuse_under_fabric)


def _refuse_under_fabric(precision: Any, plugins: Any) -> None:
    if precision in PRECISIONS or any(isinstance(plugin, GuardedMixin) for plugin in _listed(plugins)):
        raise ValueError(
            "GuardedPrecision and its precisions are for a Trainer, which owns the step that they redo. Under "
            "Fabric, leave the precision unset and use lightning_amp_guard.AmpGuard(model, fabric=fabric)."
        )


def _listed(plugins: Any) -> list[Any]:
    return [] if plugins is None else list(plugins) if isinstance(plugins, (list, tuple)) else [plugins]


def _choose_plugins(precision: Any, plugins: Any, *, legacy: bool) -> tuple[Any, Any]:
    listed = _listed(plugins)
    guards = [plugin for plugin in listed if isinstance(plugin, GuardedMixin)]
    if not guards and precision not in PRECISIONS:
        return precision, plugins
    if not guards:
        other = next((plugin for plugin in listed if hasattr(plugin, "forward_context")), None)
        if other is not None:
            raise ValueError(
                f"precision={precision!r} and the plugin {type(other).__name__} both set the precision. Choose one."
            )
        guards.append(GuardedPrecision(dtype=PRECISIONS[precision]))
        listed += guards
    elif precision in PRECISIONS and (precision == "guarded-bf16") != (guards[0].precision == "bf16-mixed"):
        raise ValueError(
            f"precision={precision!r} and the plugin's dtype disagree. Leave precision out, and choose with "
            "GuardedPrecision(dtype=...)."
        )
    if legacy and type(guards[0]) is GuardedPrecision:
        guards[0].__class__ = LegacyGuardedPrecision
    return None if precision in PRECISIONS else precision, listed


def _check_setting(connector: Any) -> None:
    if not isinstance(connector.precision_plugin, GuardedMixin):
        return
    accelerator = {cls.__name__ for cls in type(connector.accelerator).__mro__}
    if private.manages_precision(connector.strategy):
        name = type(connector.strategy).__name__
        raise ValueError(f"The guard cannot be used with {name}, which manages precision itself. {_CALLBACKS_INSTEAD}")
    if not accelerator & {"CPUAccelerator", "CUDAAccelerator"}:
        raise ValueError(
            f"The guard runs on CUDA and on the CPU, not on {type(connector.accelerator).__name__}. Pass "
            f"accelerator='cpu' to rehearse a CUDA run. {_CALLBACKS_INSTEAD}"
        )


def _tear_down(trainer: Trainer) -> None:
    if isinstance(trainer.precision_plugin, GuardedMixin):
        trainer.precision_plugin.teardown()


def _before_run(trainer: Trainer) -> None:
    if not isinstance(trainer.precision_plugin, GuardedMixin):
        earlier_runs.warn_if_left_behind(trainer.lightning_module, str(trainer.precision))
    else:
        # The monitors that the user left out go ahead of the checkpoint callbacks, which must stay last.
        present = trainer.callbacks  # type: ignore[attr-defined]
        present[:0] = [monitor() for monitor in _MONITORS if not any(isinstance(other, monitor) for other in present)]
