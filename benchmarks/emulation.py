"""How long a training step takes under `cuda_numerics()` and autocast, as a multiple of its time in plain fp32.

The two arms alternate within one run, and each round gives one ratio, so a busy machine slows both alike.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_amp_guard._emulation import cuda_numerics


def mlp(width: int) -> nn.Module:
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.GELU())))


def convnet() -> nn.Module:
    blocks = ((nn.Conv2d(inputs, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for inputs in (3, 64, 64, 64))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def transformer() -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True), 2)


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "MLP, width 512, batch 256": (lambda: mlp(512), (256, 512)),
    "ConvNet with BatchNorm, 64 channels, 16 images of 32x32": (convnet, (16, 3, 32, 32)),
    "Transformer, width 256, 8 sequences of 128": (transformer, (8, 128, 256)),
    "LSTM, width 256, 32 sequences of 64": (lambda: nn.LSTM(256, 256), (64, 32, 256)),
    "GRU, width 256, 32 sequences of 64": (lambda: nn.GRU(256, 256), (64, 32, 256)),
    "MLP, width 1024, batch 8": (lambda: mlp(1024), (8, 1024)),
    "MLP, width 32, batch 32": (lambda: mlp(32), (32, 32)),
}


def seconds_per_step(model: nn.Module, batch: torch.Tensor, dtype: torch.dtype, steps: int) -> float:
    emulate = dtype != torch.float32
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    times = []
    with cuda_numerics() if emulate else contextlib.nullcontext():
        for _ in range(1 + steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype) if emulate else contextlib.nullcontext():
                loss = tree_leaves(model(batch))[0].square().mean()
            (1024 * loss).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
    # The first step allocates the optimizer's state.
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Model | fp32 step | fp16 | bf16 |\n| --- | --- | --- | --- |")
    for name, (build, shape) in MODELS.items():
        model, batch = build(), torch.randn(shape)
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        rounds = [[seconds_per_step(model, batch, d, options.steps) for d in dtypes] for _ in range(options.rounds)]
        fp32 = statistics.median(times[0] for times in rounds)
        fp16, bf16 = (statistics.median(times[arm] / times[0] for times in rounds) for arm in (1, 2))
        print(f"| {name} | {1000 * fp32:.1f} ms | {fp16:.2f}x | {bf16:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
