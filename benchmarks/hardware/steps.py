"""The time and peak memory of a healthy, an audited and a repaired step, each beside a stock one."""

from __future__ import annotations

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn

from benchmarks.workloads import Batch, Classifier, Residual, convolution
from lightning_amp_guard import GuardedPrecision
from lightning_amp_guard._frontends.callbacks.base import Monitors
from tests.device.gpus import Gpu

WARM_UP = 3
SCALE = 256.0
"""Low enough that no update is skipped."""


def transformer(large: bool) -> tuple[list[nn.Module], Batch]:
    width, depth, shape = (768, 12, (16, 256)) if large else (64, 1, (2, 16))
    layers = [nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True) for _ in range(depth)]
    tokens = torch.randint(512, shape)
    return [nn.Embedding(512, width), *layers, nn.Linear(width, 512)], (tokens, tokens.roll(1))


def resnet(large: bool) -> tuple[list[nn.Module], Batch]:
    widths, shape = ([64] * 4 + [128] * 4 + [256] * 6, (64, 3, 64, 64)) if large else ([8, 8, 16], (4, 3, 16, 16))
    body = [*convolution(3, widths[0]), nn.ReLU(), *map(Residual, widths, widths[1:])]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    return [*body, *head], (torch.randn(shape), torch.randint(10, shape[:1]))


class Amplifier(nn.Module):
    """Changes nothing in fp32, and overflows fp16 once its gain is raised."""

    gain = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain / self.gain


class FusedClassifier(Classifier):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4, fused=True)


def time_the_wait(gpu: Gpu, quick: bool, emit: Callable[..., None]) -> None:
    """Time whole runs beside stock ones that never wait for the device, as the guard does once in each step."""

    class Clock(Callback):
        def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
            if batch_idx in (first, last):  # Any wait between would hide what is measured.
                gpu.synchronize()
                readings.append((time.perf_counter(), gpu.take_peak()))

    first, last = (WARM_UP, WARM_UP + 2) if quick else (70, 120)  # No audit is due among the later steps.
    readings: list[tuple[float, int]] = []

    def run(plugin: Any) -> tuple[float, int]:
        gc.collect()
        torch.manual_seed(0)
        layers, batch = transformer(gpu.is_real and not quick)
        on_device = tuple(tensor.to(gpu.device) for tensor in batch)
        gpu.fit(FusedClassifier(nn.Sequential(*layers)), [on_device] * (last + 1), plugin, callbacks=[Clock()])
        (start, _), (end, peak) = readings[-2:]
        return (end - start) / (last - first), peak

    stock, guarded = (
        run(gpu.stock(torch.amp.GradScaler(gpu.device.type, SCALE))),
        run(GuardedPrecision(init_scale=SCALE)),
    )
    emit(name="transformer, fused Adam in fp16", stock=stock, guarded=guarded)
    if not gpu.is_real or torch.cuda.is_bf16_supported(including_emulation=False):
        stock, guarded = (
            run(MixedPrecision("bf16-mixed", gpu.device.type)),
            run(GuardedPrecision(dtype="bfloat16", allow_bf16=True)),
        )
        emit(name="transformer, fused Adam in bf16", precision="bf16-mixed", stock=stock, guarded=guarded)


class Stopwatch(Callback):
    """Files the seconds and peak bytes of each step under its kind. It plants a fault in step `faulty`."""

    def __init__(self, gpu: Gpu, faulty: int | None = None) -> None:
        self.steps: dict[str, list[tuple[float, int]]] = defaultdict(list)
        self._gpu, self._faulty = gpu, faulty
        self._kind, self._started = "healthy", 0.0

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == self._faulty:
            pl_module.net[-1].gain = 2.0**24

    def watching(self) -> Any:
        """Return a context in which it hears of each audit."""
        on_replay = Monitors.on_replay

        def note_audit(monitors: Monitors) -> None:
            self._kind = "audited"
            on_replay(monitors)

        return mock.patch.object(Monitors, "on_replay", note_audit)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._gpu.synchronize()
        kind, self._kind = "repaired" if batch_idx == self._faulty else self._kind, "healthy"
        cost = time.perf_counter() - self._started, self._gpu.take_peak()
        if batch_idx >= WARM_UP:
            self.steps[kind].append(cost)
        self._started = time.perf_counter()

    def median(self, kind: str) -> list[float]:
        return [statistics.median(values) for values in zip(*self.steps[kind], strict=True)]


def time_all(gpu: Gpu, quick: bool, emit: Callable[..., None]) -> None:
    steps = 7 if quick else 70

    def run(build: Callable[[bool], Any], plugin: Any, stopwatch: Stopwatch) -> Stopwatch:
        gc.collect()
        torch.manual_seed(0)
        layers, batch = build(gpu.is_real and not quick)
        with stopwatch.watching():
            gpu.fit(Classifier(nn.Sequential(*layers, Amplifier())), [batch] * steps, plugin, callbacks=[stopwatch])
        return stopwatch

    for build in (resnet,) if quick else (transformer, resnet):
        stock = run(build, gpu.stock(torch.amp.GradScaler(gpu.device.type, SCALE)), Stopwatch(gpu)).median("healthy")
        plugin = GuardedPrecision(init_scale=SCALE, allow_bf16=False)
        guarded = run(build, plugin, Stopwatch(gpu, faulty=steps - 1))
        for kind in ("healthy", "audited"):
            emit(name=f"{build.__name__}, {kind} step", stock=stock, guarded=guarded.median(kind))
        if (seen := [(incident.step, incident.action) for incident in plugin.incidents]) != [(steps - 1, "promoted")]:
            raise RuntimeError(f"{build.__name__} should have had one repair, in step {steps - 1}, and had {seen}")
        emit(name=f"{build.__name__}, repaired step", stock=stock, guarded=guarded.median("repaired"))
