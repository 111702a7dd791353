"""A diagnosis waits for the device a few times for each replay, however many ops and tensors the step has."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_amp_guard import GuardedPrecision
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._tracing.tracer import Tracer
from tests.device.resnet import ResNet50
from tests.models import only_incident


def test_a_repair_of_resnet_50_waits_a_few_times_for_each_replay(gpu):
    model, batch = ResNet50().to(gpu.device), (torch.randn(4, 3, 64, 64), torch.arange(4))
    model.get_submodule(path := "net.1.8.branch.3").weight.data *= 3e5
    model.cpu = lambda: model  # Lightning's teardown would fetch each weight.
    with gpu.measure() as usage:
        trainer = gpu.fit(model, [batch], GuardedPrecision(init_scale=16.0))
    incident = only_incident(trainer)
    assert (incident.module, incident.action) == (path, "promoted")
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
        with OpMode(tracer := Tracer(nn.Module(), deferred=deferred)):
            FAULTS[fault](inputs)
        tracer.catch_up()
        stats = {site: (s.peak, s.input_peak, repr(s.events), str(s.sample)) for site, s in tracer.trace.sites.items()}
        traces.append((stats, repr(tracer.trace.events), repr(tracer.trace.swallowed)))
    assert tracer.trace.events
    assert traces[0] == traces[1]
