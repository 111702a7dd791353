"""The models that the benchmarks train."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def loss(self, batch: Batch) -> Tensor:
        inputs, labels = batch
        return F.cross_entropy(self.net(inputs).flatten(0, -2), labels.flatten())

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


class Residual(nn.Module):
    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        stride = channels // channels_in
        self.branch = nn.Sequential(
            *convolution(channels_in, channels, stride), nn.ReLU(inplace=True), *convolution(channels, channels)
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(channels_in, channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.branch(x))


def convolution(channels_in: int, channels: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(channels_in, channels, 3, stride, 1, bias=False), nn.BatchNorm2d(channels)


def transformer() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
    return nn.Sequential(nn.Embedding(512, 256), *layers, nn.Linear(256, 512))


def resnet() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Residual, widths, widths[1:])
    return nn.Sequential(
        *convolution(3, 16), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def many_modules() -> nn.Module:
    """The norms have no weights, so that the optimizer's time does not hide the guard's."""
    return nn.Sequential(nn.Linear(8, 16), *(nn.BatchNorm1d(16, affine=False) for _ in range(3000)), nn.Linear(16, 4))


class Llama(nn.Module):
    """As deep as a real one and so narrow that its step is all Python and launches, as it can be on a GPU."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM  # `benchmarks.hardware` runs without it.

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 512}
        self.model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=32, use_cache=False, **sizes))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs).logits


def tokens(shape: tuple[int, int] = (4, 64)) -> Batch:
    inputs = torch.randint(512, shape)
    return inputs, torch.where(torch.rand(shape) < 0.7, inputs, torch.randint(512, shape))


def images() -> Batch:
    labels = torch.randint(10, (16,))
    return torch.randn(16, 3, 32, 32) + labels.view(-1, 1, 1, 1) / 10, labels


def vectors() -> Batch:
    inputs = torch.randn(16, 8)
    return inputs, inputs[:, :4].argmax(1)


@dataclass(frozen=True)
class Workload:
    net: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    steps_a_turn: int = 1
    """More for a model so small that a change of threads would cost as much as its step."""

    audit: bool = True

    def build(self) -> tuple[Classifier, Iterator[Batch]]:
        """The same model every time, and an endless supply of ready-made batches."""
        torch.manual_seed(0)
        return Classifier(self.net()), _cycle([self.batch() for _ in range(200)])


def _cycle(batches: list[Batch]) -> Iterator[Batch]:
    while True:
        yield from batches


WORKLOADS = {
    "mlp": Workload(mlp, vectors, steps_a_turn=20),
    "transformer": Workload(transformer, tokens),
    "resnet": Workload(resnet, images),
    "llama": Workload(lambda: nn.Sequential(Llama()), lambda: tokens((1, 8))),
    "many_modules": Workload(many_modules, vectors, audit=False),
}
