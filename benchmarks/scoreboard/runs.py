"""Trains one program under one tool, and records what its user would see."""

import contextlib
import io
import math
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field

import lightning as L
import torch

from benchmarks.scoreboard import programs, tracebacks
from lightning_amp_guard import cuda_numerics

SETTINGS = {
    "devices": 1,
    "max_epochs": -1,
    "num_sanity_val_steps": 0,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    """One for each batch."""
    val_loss: float | None = None
    """The last one, if the program validates."""
    scale: float | None = None
    """The last loss scale, if there is one."""
    error: str | None = None
    """The class of the exception that ended the run."""
    reports: list[str | None] = field(default_factory=list)
    """For each report that the tool made, the module that it names."""
    traced: set[str] = field(default_factory=set)
    """The modules that tracebacks point at."""

    @property
    def final_loss(self):
        """The mean of the finite losses among the last ten."""
        finite = list(filter(math.isfinite, self.losses[-10:]))
        return sum(finite) / len(finite) if finite else math.nan


class Recorder(L.Callback):
    """Fills in the losses and the scale of a `Run`, and stops after `steps` batches."""

    def __init__(self, run, steps):
        self.run, self.steps = run, steps

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.run.losses.append(float(outputs["loss"]))
        self.run.scale = trainer.scaler and trainer.scaler.get_scale()
        trainer.should_stop = len(self.run.losses) >= self.steps

    def on_validation_end(self, trainer, pl_module):
        self.run.val_loss = float(trainer.callback_metrics["val_loss"])


def train(program, tool, device="cpu"):
    """Return the `Run`, and the Trainer that made it."""
    dtype = tool.dtype or programs.starting_dtype(program)
    model, loader = program.build()
    recast_half_weights(model, dtype)
    options = SETTINGS | getattr(program, "TRAINER", {}) | tool.set_up(model, dtype, device)
    run, failure = Run(), ""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()) as printed,
        warnings.catch_warnings(record=True) as warned,
        cuda_numerics() if device == "cpu" and dtype != torch.float32 else contextlib.nullcontext(),
    ):
        warnings.simplefilter("always")
        recorder = Recorder(run, program.STEPS)
        trainer = L.Trainer(accelerator=device, callbacks=[recorder], default_root_dir=folder, **options)
        try:
            trainer.fit(model, loader)
        except Exception as error:
            run.error, failure = type(error).__name__, traceback.format_exc()
    messages = [str(warning.message) for warning in warned]  # `detect_anomaly` warns with the forward traceback.
    run.reports = tool.reports(trainer, "\n".join([printed.getvalue(), *messages]))
    run.traced = {path for text in [failure, *messages] for path in tracebacks.modules_in(text, model)}
    return run, trainer


def recast_half_weights(model, dtype):
    """Whoever tries another dtype also changes the `.half()` or `.bfloat16()` in their script."""
    for module in model.modules():
        if {weight.element_size() for weight in module.parameters()} == {2}:
            module.to(dtype)
