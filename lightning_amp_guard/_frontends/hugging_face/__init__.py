"""`guard_trainer`, for Hugging Face's Trainer. transformers and accelerate are imported only once it is called."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from lightning_amp_guard._frontends.hugging_face.accelerator import check_backend
from lightning_amp_guard._frontends.hugging_face.trainer import TrainerGuard
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._utils.checks import MisuseError

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_guards: weakref.WeakValueDictionary[int, TrainerGuard] = weakref.WeakValueDictionary()
"""The latest guard of each model, by the model's `id`."""


def guard_trainer(trainer: Any, **options: Any) -> TrainerGuard:
    """Guard `train`, `evaluate` and `predict` of a Hugging Face Trainer, or of any subclass. Call it on all ranks.

    The dtype is the trainer's, from `fp16=True` or `bf16=True`, and `options` are those of `GuardedPrecision`. Returns
    a context manager with `plan`, `training_plan`, `incidents`, `state_dict()`, `load_state_dict()` and `close()`,
    which need not be kept. It closes the guard of any earlier trainer of the same model.

    The step is `training_step` or `prediction_step`, and must call `self.accelerator.backward` for its backward pass.
    What it keeps in the trainer's attributes, such as TRL's metrics, is rolled back with the model. If it calls
    `self.log`, callbacks hear that from the failed run and from the redo. Callbacks run once for each batch, and are
    not watched for faults of their own.

    As in stock, autocast covers the model's `forward`, also outside the trainer, and so does the plan until `close()`.
    Paths start at the model. If the trainer holds other models, such as DPO's reference, they are guarded too, and
    paths start with the attribute: `model.lm_head`, `ref_model.lm_head`. One in 16 bits must be frozen for that.
    """
    _check(trainer)
    dtype = _dtype_of(trainer)
    settings = Options.of("guard_trainer", {"dtype": dtype, **options})
    if settings.dtype != dtype:
        raise ValueError(f"The trainer computes in {dtype}, so leave out dtype={settings.dtype}.")
    if (earlier := _guards.get(id(trainer.model))) is not None:
        if earlier.guards(trainer):
            raise MisuseError("This trainer is guarded already. To change the options, close() its guard first.")
        earlier.close()
    _guards[id(trainer.model)] = guard = TrainerGuard(trainer, settings)
    return guard


def _dtype_of(trainer: Any) -> torch.dtype:
    mode = "fp16" if trainer.args.fp16 else "bf16" if trainer.args.bf16 else trainer.accelerator.mixed_precision
    if mode not in _DTYPES:
        raise MisuseError("This trainer has no 16-bit mode to guard. Give its arguments fp16=True or bf16=True.")
    return _DTYPES[mode]


def _check(trainer: Any) -> None:
    """Raise if the steps of `trainer` could not be replayed."""
    if not all(hasattr(trainer, name) for name in ("accelerator", "args", "callback_handler")):
        raise TypeError(
            f"guard_trainer takes a Hugging Face Trainer, got {trainer!r:.80}. Give Lightning's precision='guarded16'."
        )
    check_backend("guard_trainer", trainer.accelerator)
    if trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled:
        raise MisuseError("guard_trainer cannot follow a model that the trainer shards with FSDP2. Use DDP.")
    if trainer.args.n_gpu > 1:
        raise MisuseError(
            "With several GPUs in one process the trainer uses DataParallel, whose copies of the model would follow no "
            "plan. Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if trainer.model_init is not None:
        raise MisuseError("With model_init, train() replaces the model that was guarded. Pass model= instead.")
    if any(word in trainer.args.optim for word in ("lomo", "layerwise")):
        raise MisuseError("This optimizer updates the weights during the backward pass, so no step could be redone.")
