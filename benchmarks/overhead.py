"""What the guard, each callback and two other debuggers add to a healthy run. Run with `make bench`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import logging
import queue
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils._python_dispatch import _get_current_dispatch_mode
from transformers.debug_utils import DebugUnderflowOverflow

import lightning_amp_guard as guard
from benchmarks import hugging_face
from benchmarks.turns import Turns, interleave
from benchmarks.workloads import WORKLOADS, Batch, Classifier, Workload

STOCK, GUARDED = "16-mixed", "guarded16"
STOCK_BF16, GUARDED_BF16 = "bf16-mixed", "guarded-bf16"
SCALER_LOOP, GUARDED_LOOP = "GradScaler loop", "AmpGuard loop"
GUARDED_SCALER = "GuardedScaler loop"
LOOPS = (SCALER_LOOP, GUARDED_LOOP, GUARDED_SCALER)
STOCK_HF, GUARDED_HF = "Hugging Face Trainer", "guard_trainer"
BASELINES = {
    GUARDED: STOCK,
    GUARDED_BF16: STOCK_BF16,
    GUARDED_LOOP: SCALER_LOOP,
    GUARDED_SCALER: SCALER_LOOP,
    GUARDED_HF: STOCK_HF,
}
CALLBACKS = ("LossScaleMonitor", "ActivationRangeMonitor", "NonFiniteDetector")
PEERS = ("detect_anomaly", "DebugUnderflowOverflow")
FIRST_SCALE = 1024  # detect_anomaly aborts on a scale that is too high, so every arm starts from one that fits.


class Kinds:
    """Notes whether each step was plain, sampled by the range monitor, or audited."""

    def __init__(self, model: Classifier) -> None:
        # The guard would take a list for the model's state, and save it in each step.
        self._seen: queue.SimpleQueue[str] = queue.SimpleQueue()
        first, seen = model.net[0], self._seen

        def note(*_: Any) -> None:
            audited = _get_current_dispatch_mode() is not None
            seen.put("audited" if audited else "sampled" if first._forward_hooks else "plain")

        model.net.register_forward_pre_hook(note)

    def seen(self) -> list[str]:
        return [self._seen.get() for _ in range(self._seen.qsize())]


class Anomaly(L.Callback):
    """The Trainer's own flag is process-wide for the whole fit, so it would slow the other arms too."""

    def on_train_batch_start(self, *_: Any) -> None:
        torch.set_anomaly_enabled(True)

    def on_before_optimizer_step(self, *_: Any) -> None:
        torch.set_anomaly_enabled(False)


def trainer_for(arm: str, audit: bool, steps: int, device: str, folder: str, *callbacks: L.Callback) -> L.Trainer:
    extra = [getattr(guard, arm)()] if arm in CALLBACKS else [Anomaly()] if arm == PEERS[0] else []
    if arm in (GUARDED, GUARDED_BF16):
        plugins: list[Any] = [
            guard.GuardedPrecision(dtype="fp16" if arm == GUARDED else "bf16", audit=audit, init_scale=FIRST_SCALE)
        ]
    elif arm == STOCK_BF16:
        plugins = [MixedPrecision(STOCK_BF16, device)]
    else:
        plugins = [] if arm == "fp32" else [MixedPrecision(STOCK, device, torch.amp.GradScaler(device, FIRST_SCALE))]
    return L.Trainer(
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


def loop(arm: str, model: Classifier, batches: Iterator[Batch], steps: int, device: str, turns: Turns) -> None:
    optimizer = model.to(device).configure_optimizers()
    batches = (tuple(part.to(device) for part in batch) for batch in itertools.islice(batches, steps))
    if arm == GUARDED_LOOP:
        with guard.AmpGuard(model, init_scale=FIRST_SCALE) as amp:
            for batch in batches:
                amp.backward(model.loss, batch, optimizer=optimizer)
                optimizer.step()
                turns.on_train_batch_end()
        return
    guarded = arm == GUARDED_SCALER
    scaler = (
        guard.GuardedScaler(model, init_scale=FIRST_SCALE) if guarded else torch.amp.GradScaler(device, FIRST_SCALE)
    )
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model.loss(batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        turns.on_train_batch_end()
    if isinstance(scaler, guard.GuardedScaler):
        scaler.close()


def measure(
    workload: Workload, steps: dict[str, int], device: str, folder: str
) -> tuple[dict[str, list[float]], dict[str, list[str]]]:
    """The seconds of each arm's steps, and the kind of each."""
    runs, kinds = {}, {}
    for arm, count in steps.items():
        turns, (model, batches) = Turns(device, workload.steps_a_turn), workload.build()
        kinds[arm] = Kinds(model)
        if arm == PEERS[1]:
            DebugUnderflowOverflow(model.net)
        if arm in LOOPS:
            runs[arm] = turns, functools.partial(loop, arm, model, batches, count, device, turns)
        elif arm in (STOCK_HF, GUARDED_HF):
            theirs = hugging_face.trainer_for(model, batches, count, device, f"{folder}/{arm}", turns, FIRST_SCALE)
            if arm == GUARDED_HF:
                guard.guard_trainer(theirs, audit=workload.audit, init_scale=FIRST_SCALE)
            runs[arm] = turns, theirs.train
        else:
            trainer = trainer_for(arm, workload.audit, count, device, folder, turns)
            runs[arm] = turns, functools.partial(trainer.fit, model, batches)
    interleave(list(runs.values()))
    return {arm: turns.seconds for arm, (turns, _) in runs.items()}, {arm: one.seen() for arm, one in kinds.items()}


def spread(values: list[float], digits: int = 3) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(seconds: dict[str, list[float]], kinds: dict[str, list[str]]) -> None:
    for arm in seconds:
        if arm in BASELINES.values():
            print(f"  {arm:<24}a step takes {1e3 * statistics.median(seconds[arm]):.2f} ms")
            continue
        ours, stock = seconds[arm], seconds[BASELINES.get(arm, STOCK)]
        pairs = list(zip(ours[1:-1], stock[1:], kinds[arm][1:], strict=False))
        if arm not in BASELINES:
            print(f"  {arm:<24}{spread([one / other for one, other, _ in pairs])}")
            continue
        print(f"  {arm:<24}{sum(ours) / sum(stock):.3f} for {len(ours) - 1:,} steps, with set-up and tear-down")
        for kind in ("plain", "sampled", "audited"):
            ratios = [one / other for one, other, seen in pairs if seen == kind]
            if len(ratios) > 1:
                print(f"    {kind:<22}{spread(ratios)}, {len(ratios)} steps")
        added = [1e6 * (one - other) for one, other, seen in pairs if seen == "plain"]
        print(f"    a plain step adds {spread(added, 0)} microseconds")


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
        trainer_for(arm, workload.audit, 30, "cuda", folder, early := AfterAudits()).fit(*workload.build())
        later = torch.cuda.max_memory_allocated()
        print(
            f"  {arm:<24}peak memory {later / 2**20:.0f} MiB; {early.with_audits / 2**20:.0f} MiB in the first 20 steps"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=1000, help="of 16-mixed and guarded16 (default: %(default)s)")
    parser.add_argument("--other-steps", type=int, default=1000, help="in bf16 and in the loops; a tenth for the rest")
    parser.add_argument("--only", nargs="*", choices=list(BASELINES), help="these arms, each beside its stock one")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"torch {torch.__version__}, Lightning {L.__version__}, {hardware}")
    print(f"The loss scale starts at {FIRST_SCALE:,} in every arm")
    print("Time over that of the stock arm above it, or else of 16-mixed: the median, and the quartiles")
    others = dict.fromkeys([*CALLBACKS, *PEERS, *["fp32"] * (device == "cuda")], arguments.other_steps // 10)
    lengths = dict.fromkeys([STOCK, GUARDED], arguments.steps) | others
    lengths |= dict.fromkeys([STOCK_BF16, GUARDED_BF16, *LOOPS], arguments.other_steps)
    lengths |= dict.fromkeys([STOCK_HF, GUARDED_HF], arguments.other_steps)
    if arguments.only:
        lengths = {one: lengths[one] for arm in arguments.only for one in (BASELINES[arm], arm)}
    with (
        tempfile.TemporaryDirectory() as folder,
        guard.cuda_numerics() if device == "cpu" else contextlib.nullcontext(),
    ):
        measure(WORKLOADS["mlp"], dict.fromkeys(lengths, 3), device, folder)  # Imports and caches.
        for name in arguments.models:
            print(name, flush=True)
            # It is there for what grows with the number of modules, and its steps are slow.
            steps = dict.fromkeys([STOCK, GUARDED], 40) if name == "many_modules" else lengths
            report(*measure(WORKLOADS[name], steps, device, folder))
            if device == "cuda":
                report_memory(
                    WORKLOADS[name],
                    [arm for arm in steps if arm not in (*LOOPS, STOCK_HF, GUARDED_HF)],
                    folder,
                )


if __name__ == "__main__":
    main()
