"""How the guard's costs grow with the size of a model and with the length of a run. Run with `make bench`."""

from __future__ import annotations

import argparse
import gc
import logging
import os
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from benchmarks.workloads import WORKLOADS, Batch, Classifier, vectors
from lightning_amp_guard import GuardedPrecision

QUIET: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Block(nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.layer, self.norm, self.activation = nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()
        self.layer.weight.data *= gain

    def forward(self, x: Tensor) -> Tensor:
        return x + self.activation(self.norm(self.layer(x))) / 100


def repair(modules: int, folder: str, *, weigh: bool) -> tuple[int, float]:
    """Repair one overflow in a model. Returns the replays, and the seconds or the peak of Python's heap."""
    torch.manual_seed(0)
    blocks = [Block(1e5 if index == modules // 8 else 1) for index in range(modules // 4)]
    plugin = GuardedPrecision(audit=False, init_scale=1024)
    trainer = L.Trainer(devices=1, plugins=plugin, max_steps=1, logger=False, default_root_dir=folder, **QUIET)
    if weigh:
        tracemalloc.start()
    started = time.process_time()
    trainer.fit(Classifier(nn.Sequential(*blocks)), iter([vectors()]))
    cost = tracemalloc.get_traced_memory()[1] if weigh else time.process_time() - started
    tracemalloc.stop()
    return sum(incident.replays for incident in plugin.incidents), cost


class Weigh(L.Callback):
    """Prints what the run holds, after a tenth of it and at its end."""

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step in (trainer.max_steps // 10, trainer.max_steps):
            gc.collect()
            path = f"{trainer.default_root_dir}/weigh.ckpt"
            trainer.save_checkpoint(path)
            logs = sum(file.stat().st_size for file in Path(trainer.log_dir or "").rglob("*") if file.is_file())
            print(
                f"  step {trainer.global_step:,}: {sys.getallocatedblocks():,} blocks on Python's heap, "
                f"checkpoint {os.path.getsize(path) / 1e3:.0f} kB, logs {logs / trainer.global_step:.0f} bytes a step"
            )


def every_tenth_bad(batches: Iterator[Batch]) -> Iterator[Batch]:
    for index, (inputs, labels) in enumerate(batches):
        yield inputs * torch.nan if index % 10 == 9 else inputs, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        repair(40, folder, weigh=False)  # Imports and caches.
        (few, short), (many, long) = (repair(modules, folder, weigh=False) for modules in (500, 5000))
        (_, small), (_, large) = (repair(modules, folder, weigh=True) for modules in (500, 5000))
        print("a repair, from 500 to 5,000 modules")
        print(f"  {few} and {many} replays, {long / short:.1f} times the time, {large / small:.1f} times the memory")
        print("a run in which every tenth batch is bad")
        model, batches = WORKLOADS["mlp"].build()
        options = {"precision": "guarded16", "max_steps": steps, "default_root_dir": folder} | QUIET
        L.Trainer(devices=1, callbacks=[Weigh()], **options).fit(model, every_tenth_bad(batches))


if __name__ == "__main__":
    main()
