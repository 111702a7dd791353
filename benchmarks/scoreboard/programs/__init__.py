"""Small training runs, one in each file of this folder. A file's docstring tells its story, and it defines:

build()      returns the seeded LightningModule and its DataLoader. `training_step` returns the loss, and a
             `validation_step` logs "val_loss"
STEPS        how many batches to train
KIND         "healthy", "not_precision", or a fault of precision: "overflow", "underflow", "dtype_error",
             "poisoned_state" or "silent"
CULPRIT      the modules where the fault arises. "" is the LightningModule's own code
FIX          modules whose running in fp32 cures it. To name one of them counts as naming the culprit

and where it needs them:

DTYPE        torch.bfloat16, if it starts in bf16
TRAINER      more arguments for the Trainer
STOPS        True, if nothing can be learned from it in any precision
mend(model)  the cure, if that is a change of code
"""

import importlib
import pkgutil

import torch

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))


def load(name):
    return importlib.import_module(f"{__name__}.{name}")


def starting_dtype(program):
    return getattr(program, "DTYPE", torch.float16)


def has_precision_fault(program):
    return program.KIND not in ("healthy", "not_precision")


def compute_dtype(trainer):
    """For a program that casts by hand to the dtype of its run."""
    return {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(trainer.precision, torch.float32)
