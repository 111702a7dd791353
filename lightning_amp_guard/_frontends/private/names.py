"""The private names that are relied on, and finding them in either namespace."""

from __future__ import annotations

import pkgutil
from typing import Any

import lightning
import torch

from lightning_amp_guard._utils import frameworks

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
FABRIC_NAMESPACES = ("lightning.fabric", "lightning_fabric")
STEP_NAMES = ("training_step", "validation_step", "test_step", "predict_step")
_OWN_PRECISION = ("FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy", "SingleDeviceXLAStrategy")

ACCELERATOR_CONNECTOR = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
CALLBACK_CONNECTOR = "trainer.connectors.callback_connector:_CallbackConnector"
LAUNCHER = "strategies.launchers.multiprocessing:_MultiProcessingLauncher"
_NEEDED = (
    f"{LAUNCHER}._recover_results_in_main_process",
    "loops.evaluation_loop:_EvaluationLoop.on_run_end",
    f"{ACCELERATOR_CONNECTOR}._lazy_init_strategy",
    f"{CALLBACK_CONNECTOR}._attach_model_callbacks",
    "loops.optimization.automatic:_AutomaticOptimization._make_closure",
    "loops.optimization.automatic:_AutomaticOptimization._make_zero_grad_fn",
    "loops.optimization.automatic:Closure.consume_result",
    "loops.fit_loop:_FitLoop._should_accumulate",
    "loops.training_epoch_loop:_TrainingEpochLoop.update_lr_schedulers",
    "plugins.precision:Precision._after_closure",
    "trainer.trainer:Trainer._results",
)
_NEEDED_OF_TORCH = (
    "amp:GradScaler._found_inf_per_device",
    "amp:GradScaler._lazy_init_scale_growth_tracker",
    "autograd:_get_sequence_nr",
    "_C:_current_autograd_node",
    "compiler:set_stance",
)


frameworks.PACKAGES.update({"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"})
frameworks.WRAPPED.update({"_forward_module", "_original_module"})
frameworks.ENTRY_POINTS.update(STEP_NAMES)
frameworks.BOOKKEEPING.update({"_trainer", "_hparams_initial", "_example_input_array", "_current_fx_name"})
frameworks.BOOKKEEPING.update({"_fabric", "_fabric_optimizers", "_metric_attributes", "_compiler_ctx", "_device_mesh"})


def register_own_classes() -> None:
    names = (
        "trainer:Trainer",
        "loggers:Logger",
        "strategies:Strategy",
        "plugins:Precision",
        "core.optimizer:LightningOptimizer",
    )
    found = [find(namespace, name) for namespace in NAMESPACES for name in names]
    found += [
        find(namespace, name)
        for namespace in FABRIC_NAMESPACES
        for name in ("fabric:Fabric", "loggers:Logger", "strategies:Strategy")
    ]
    frameworks.OUT_OF_REACH.update(filter(None, found))


def find(package: str, location: str) -> Any:
    """The object at `location` within a package, or None."""
    try:
        return pkgutil.resolve_name(f"{package}.{location}")
    except (ImportError, AttributeError):
        return None


def check_available() -> None:
    wanted = [*((NAMESPACES[0], name) for name in _NEEDED), *(("torch", name) for name in _NEEDED_OF_TORCH)]
    missing = [f"{package}.{name.replace(':', '.')}" for package, name in wanted if find(package, name) is None]
    if missing:
        raise RuntimeError(
            f"guarded16 relies on {', '.join(missing)}, which Lightning {lightning.__version__} with torch "
            f"{torch.__version__} does not have. Upgrade lightning_amp_guard, install versions that "
            "docs/support.md lists, or use precision='16-mixed'."
        )


def manages_precision(strategy: Any) -> bool:
    """Whether a strategy of the Trainer or of Fabric does its own casting and scaling."""
    return any(cls.__name__ in _OWN_PRECISION for cls in type(strategy).__mro__)
