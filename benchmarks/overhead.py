"""What the guard, each callback and two other debuggers add to a healthy run. Run with `make bench`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import logging
import statistics
import tempfile
import warnings
from collections import Counter
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from transformers.debug_utils import DebugUnderflowOverflow

import lightning_amp_guard as guard
from benchmarks.turns import Turns, interleave
from benchmarks.workloads import WORKLOADS, Workload
from lightning_amp_guard.integrations.callbacks.base import Monitor

STOCK, GUARDED = "16-mixed", "guarded16"
CALLBACKS = ("LossScaleMonitor", "ActivationRangeMonitor", "NonFiniteDetector")
PEERS = ("detect_anomaly", "DebugUnderflowOverflow")
LONG_RUN = 10_000


class Kinds(Monitor):
    """Notes whether each step was plain, sampled by the range monitor, or audited on schedule."""

    def __init__(self) -> None:
        self.kinds: list[str] = []
        self._kind = "plain"

    def on_guard_replay(self, trainer: L.Trainer) -> None:
        self._kind = "audited"

    def on_before_backward(self, trainer: L.Trainer, pl_module: Any, loss: torch.Tensor) -> None:
        if self._kind == "plain" and pl_module.net[0]._forward_hooks:
            self._kind = "sampled"

    def on_train_batch_end(self, *_: Any) -> None:
        self.kinds.append(self._kind)
        self._kind = "plain"


class Anomaly(L.Callback):
    """The Trainer's own flag is process-wide for the whole fit, so it would slow the other arms too."""

    def on_train_batch_start(self, *_: Any) -> None:
        torch.set_anomaly_enabled(True)

    def on_before_optimizer_step(self, *_: Any) -> None:
        torch.set_anomaly_enabled(False)


def prepare(arm: str, workload: Workload, steps: int, device: str, folder: str, *callbacks: L.Callback) -> Any:
    """A function that trains one arm."""
    model, batches = workload.build()
    extra = [getattr(guard, arm)()] if arm in CALLBACKS else [Anomaly()] if arm == PEERS[0] else []
    if arm == PEERS[1]:
        DebugUnderflowOverflow(model.net)
    # detect_anomaly aborts on a scale that is too high, so every arm starts from one that fits.
    if arm == GUARDED:
        plugins: list[Any] = [guard.GuardedPrecision(init_scale=1024)]
    else:
        plugins = [] if arm == "fp32" else [MixedPrecision(STOCK, device, torch.amp.GradScaler(device, 1024))]
    trainer = L.Trainer(
        accelerator=device,
        devices=1,
        plugins=plugins,
        max_steps=steps,
        callbacks=[*extra, *callbacks],
        default_root_dir=f"{folder}/{arm}",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return functools.partial(trainer.fit, model, batches)


def measure(
    workload: Workload, steps: dict[str, int], device: str, folder: str
) -> tuple[dict[str, list[float]], list[str]]:
    """The seconds of each arm's steps, and the kind of each guarded step."""
    turns = {arm: Turns(device, workload.steps_a_turn) for arm in steps}
    kinds = {arm: Kinds() for arm in steps}
    fits = {arm: prepare(arm, workload, steps[arm], device, folder, kinds[arm], turns[arm]) for arm in steps}
    interleave([(turns[arm], fits[arm]) for arm in steps])
    return {arm: turns[arm].seconds for arm in steps}, kinds[GUARDED].kinds


def spread(values: list[float], digits: int = 3) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(seconds: dict[str, list[float]], kinds: list[str], long_run: Counter[str]) -> None:
    stock, guarded = seconds[STOCK], seconds[GUARDED]
    print(f"  a stock step takes {1e3 * statistics.median(stock):.2f} ms; time over stock, median (quartiles):")
    for arm in list(seconds)[1:]:
        print(
            f"  {arm:<24}{spread([ours / theirs for ours, theirs in zip(seconds[arm][1:-1], stock[1:], strict=False)])}"
        )
    extra = {}
    for kind in long_run:
        pairs = [(guarded[step], stock[step]) for step in range(1, len(kinds)) if kinds[step] == kind]
        extra[kind] = statistics.mean(ours - theirs for ours, theirs in pairs)
        print(f"  {GUARDED + ', ' + kind:<24}{spread([ours / theirs for ours, theirs in pairs])}, {len(pairs)} steps")
    added = [1e6 * (guarded[step] - stock[step]) for step in range(1, len(kinds)) if kinds[step] == "plain"]
    print(f"  a plain step adds {spread(added, 0)} microseconds")
    print(f"  whole run of {len(kinds):,} steps, with set-up and tear-down: {sum(guarded) / sum(stock):.3f}")
    if len(kinds) != LONG_RUN:
        ends = guarded[0] + guarded[-1] - stock[0] - stock[-1]
        total = ends + sum(extra[kind] * count for kind, count in long_run.items())
        print(f"  {LONG_RUN:,} steps, added up by kind: {1 + total / (LONG_RUN * statistics.mean(stock[1:-1])):.3f}")


def report_memory(workload: Workload, arms: list[str], folder: str) -> None:
    """Run the arms one after another, as side by side they would share one peak."""

    class AfterAudits(L.Callback):
        def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
            if trainer.global_step == 20:
                self.with_audits = torch.cuda.max_memory_allocated()
                torch.cuda.reset_peak_memory_stats()

    for arm in arms:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        prepare(arm, workload, 30, "cuda", folder, early := AfterAudits())()
        later = torch.cuda.max_memory_allocated()
        print(
            f"  {arm:<24}peak memory {later / 2**20:.0f} MiB; {early.with_audits / 2**20:.0f} MiB in the first 20 steps"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=list(WORKLOADS)[1:], default=list(WORKLOADS)[1:])
    parser.add_argument(
        "--steps", type=int, default=1000, help="of the stock and the guarded run; the rest get a tenth"
    )
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"torch {torch.__version__}, Lightning {L.__version__}, {hardware}")
    others = [*CALLBACKS, *PEERS, *["fp32"] * (device == "cuda")]
    long_run: Counter[str] = Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        guard.cuda_numerics() if device == "cpu" else contextlib.nullcontext(),
    ):
        measure(WORKLOADS["mlp"], dict.fromkeys([STOCK, GUARDED, *others], 3), device, folder)  # Imports and caches.
        for name in ["mlp", *arguments.models]:
            # The MLP is cheap enough for a real long run, which also tells how many steps there are of each kind.
            steps = LONG_RUN if name == "mlp" else arguments.steps
            lengths = {STOCK: steps, GUARDED: steps} | dict.fromkeys(others, steps // 10)
            seconds, kinds = measure(WORKLOADS[name], lengths, device, folder)
            long_run = long_run or Counter(kinds)
            print(name)
            report(seconds, kinds, long_run)
            if device == "cuda":
                report_memory(WORKLOADS[name], list(lengths), folder)


if __name__ == "__main__":
    main()
