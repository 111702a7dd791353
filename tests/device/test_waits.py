"""A diagnosis waits for the device a few times for each replay, however many ops and tensors the step has."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_amp_guard import GuardedPrecision
from lightning_amp_guard.tracing.tracer import Tracer
from tests.models import only_incident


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


class Classifier(L.LightningModule):
    """ResNet-50's layers, with few channels. One convolution overflows."""

    def __init__(self):
        super().__init__()
        strides = [stride for depth in (4, 6, 3) for stride in (2, *[1] * (depth - 1))]
        blocks = nn.Sequential(Bottleneck(8, 1), *(Bottleneck(32, stride) for stride in (1, 1, *strides)))
        stem = nn.Sequential(*convolution(3, 8, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.net = nn.Sequential(stem, blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))
        self.path = "net.1.8.branch.3"
        self.get_submodule(self.path).weight.data *= 3e5

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def test_a_repair_of_resnet_50_waits_a_few_times_for_each_replay(gpu):
    model, batch = Classifier().to(gpu.device), (torch.randn(4, 3, 64, 64), torch.arange(4))
    model.cpu = lambda: model  # Lightning's teardown would fetch each weight.
    with gpu.measure() as usage:
        trainer = gpu.fit(model, [batch], GuardedPrecision(init_scale=16.0))
    incident = only_incident(trainer)
    assert (incident.module, incident.action) == (model.path, "promoted")
    assert usage.waits <= 12 * incident.replays < 200


class Heads(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(60))
        self.heads[7].weight.data *= 1e6

    def validation_step(self, inputs, batch_idx):
        return [head(inputs) for head in self.heads]


def test_a_repair_in_evaluation_does_not_wait_for_each_output(gpu):
    model, trainer = Heads().to(gpu.device), gpu.trainer()
    model.cpu = lambda: model
    with gpu.measure() as usage:
        trainer.validate(model, DataLoader([torch.randn(4, 8)], batch_size=None), verbose=False)
    assert only_incident(trainer).module == "heads.7"
    assert usage.waits < 40


FAULTS = {
    "overflow": lambda x: (x * 300).square().mul_(0).argmax(),
    "underflow": lambda x: (x * 1e-4 * 1e-4).log(),
    "edge": lambda x: (1 - (x * 20).sigmoid().clamp(max=1 - 1e-7)).log(),
    "mask": lambda x: (x.masked_fill(x > 0, -torch.inf)[:, :4] * 1e5).softmax(1),
    "slice": lambda x: torch.cat([x, x * 1e5])[:2].exp(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_trace_that_is_read_at_the_end_equals_one_that_waits_for_each_op(device, fault):
    inputs, traces = torch.randn(8, 8).half().to(device), []
    for deferred in (False, True):
        with Tracer(nn.Module(), deferred=deferred) as tracer:
            FAULTS[fault](inputs)
        tracer.catch_up()
        stats = {site: (s.peak, s.input_peak, repr(s.events), str(s.sample)) for site, s in tracer.trace.sites.items()}
        traces.append((stats, repr(tracer.trace.events), repr(tracer.trace.swallowed)))
    assert tracer.trace.events
    assert traces[0] == traces[1]
