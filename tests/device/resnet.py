"""A model with as many modules and ops as a real one."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn


def convolution(channels_in, channels, size, stride=1):
    return nn.Conv2d(channels_in, channels, size, stride, size // 2, bias=False), nn.BatchNorm2d(channels)


class Bottleneck(nn.Module):
    def __init__(self, channels_in, stride):
        super().__init__()
        first, second = convolution(channels_in, 8, 1), convolution(8, 8, 3, stride)
        self.branch = nn.Sequential(*first, nn.ReLU(), *second, nn.ReLU(), *convolution(8, 32, 1))
        same_shape = (channels_in, stride) == (32, 1)
        self.shortcut = nn.Identity() if same_shape else nn.Sequential(*convolution(channels_in, 32, 1, stride))

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


class ResNet50(L.LightningModule):
    """ResNet-50's layers, with few channels."""

    def __init__(self):
        super().__init__()
        strides = [stride for depth in (4, 6, 3) for stride in (2, *[1] * (depth - 1))]
        blocks = nn.Sequential(Bottleneck(8, 1), *(Bottleneck(32, stride) for stride in (1, 1, *strides)))
        stem = nn.Sequential(*convolution(3, 8, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.net = nn.Sequential(stem, blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)
