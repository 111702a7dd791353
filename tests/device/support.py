"""What the tests of a device share."""

import contextlib
import itertools

import lightning as L
import torch
from torch import nn


class Stack(L.LightningModule):
    """Trains a row of layers to a fixed, bounded target. Its batch is one tensor."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.calls = tally()

    def training_step(self, inputs, batch_idx):
        self.calls()
        outputs = self.layers(inputs)
        return (nn.functional.layer_norm(outputs, outputs.shape[-1:])[..., 0] - 1).square().mean() / 16

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-2)


def tally():
    """Counts its calls where no rollback can undo it. Returns how many came before."""
    return itertools.count().__next__


def conv_net(depth, channels):
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(channels if index else 3, channels, 3, padding=1, bias=False) for index in range(depth)]
    blocks = [nn.Sequential(convolution, nn.BatchNorm2d(channels), nn.ReLU()) for convolution in convolutions]
    return Stack(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


class Meter(L.Callback):
    """Measures each training step, or only those in `steps`."""

    def __init__(self, gpu, steps=None):
        self.usage = {}
        self._gpu, self._steps, self._open = gpu, steps, contextlib.ExitStack()

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if self._steps is None or batch_idx in self._steps:
            self.usage[batch_idx] = self._open.enter_context(self._gpu.measure())

    def on_train_batch_end(self, *_):
        self._open.close()

    on_exception = on_train_batch_end


def assert_quiet(trainer, steps):
    """The guard reported nothing, and ran no step a second time."""
    assert trainer.precision_plugin.incidents == []
    assert trainer.lightning_module.calls() == steps
