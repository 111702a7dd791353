"""A workload under Hugging Face's Trainer, for `overhead`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.turns import Turns
from benchmarks.workloads import Batch, Classifier


class WithLoss(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.model.loss(batch)}


class OnBatches(transformers.Trainer):
    def get_train_dataloader(self) -> Iterator[dict[str, Batch]]:
        return ({"batch": batch} for batch in self.train_dataset)


class Timing(transformers.TrainerCallback):
    def __init__(self, turns: Turns) -> None:
        self._turns = turns

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._turns.on_train_batch_end()


def trainer_for(
    model: Classifier, batches: Iterator[Batch], steps: int, device: str, folder: str, turns: Turns, scale: float
) -> transformers.Trainer:
    """Return a stock Trainer in fp16. On a CPU, where Accelerate would train in fp32, it is set up as on CUDA."""
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, fp16=True, use_cpu=device == "cpu", max_steps=steps, **quiet)
    trainer = OnBatches(WithLoss(model), arguments, callbacks=[Timing(turns)])
    trainer.train_dataset = batches
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler(device, scale)
    return trainer
