"""What a healthy run asks of the device, beside 16-mixed."""

import pytest
import torch

from lightning_amp_guard import ActivationRangeMonitor, GuardedPrecision
from tests.device.resnet import ResNet50
from tests.device.support import Meter, assert_quiet, conv_net

AUDITED, PLAIN = 4, 5


def images(gpu, count, side):
    """Activations have to outweigh an audit's fixed 300 kB, and on hardware the allocator's blocks and workspaces."""
    return [torch.randn((32, 3, 64, 64) if gpu.is_real else (4, 3, side, side))] * count


def network(gpu, depth):
    return conv_net(depth, 64 if gpu.is_real else 8)


def test_the_cost_of_an_audited_and_a_plain_step(gpu):
    def usage(plugin, *monitors):
        meter = Meter(gpu, [AUDITED, PLAIN])
        return gpu.fit(network(gpu, 40), images(gpu, 6, 40), plugin, callbacks=[meter, *monitors]), meter.usage

    _, stock = usage(gpu.stock(torch.amp.GradScaler(gpu.device.type, 64.0)))
    trainer, guarded = usage(GuardedPrecision(init_scale=64.0), ActivationRangeMonitor(every_n_steps=100))
    assert_quiet(trainer, 6)

    assert guarded[AUDITED].waits <= 6
    assert guarded[AUDITED].bus_bytes <= stock[AUDITED].bus_bytes + 64_000
    assert 2 * stock[AUDITED].launches < guarded[AUDITED].launches <= 8 * stock[AUDITED].launches
    assert guarded[AUDITED].peak_bytes <= 1.25 * stock[AUDITED].peak_bytes

    assert guarded[PLAIN].waits <= stock[PLAIN].waits
    assert guarded[PLAIN].bus_bytes <= stock[PLAIN].bus_bytes + 1000
    assert guarded[PLAIN].launches <= 1.1 * stock[PLAIN].launches
    assert guarded[PLAIN].peak_bytes <= 1.02 * stock[PLAIN].peak_bytes


def test_a_sampled_step_of_resnet_50_adds_few_launches(gpu):
    meter, batches = Meter(gpu, range(2, 12)), [(torch.randn(4, 3, 64, 64), torch.arange(4))] * 12
    plugin = GuardedPrecision(init_scale=1.0, audit=False)
    gpu.fit(ResNet50(), batches, plugin, callbacks=[meter, ActivationRangeMonitor(every_n_steps=3)])
    launches = [usage.launches for usage in meter.usage.values()]
    assert 0 < max(launches) - min(launches) <= 300


@pytest.mark.parametrize(("window", "updates"), [(32, 1), (1, 4)])
def test_a_run_that_fills_nine_tenths_of_the_card_fits(gpu, window, updates):
    def train(plugin):
        return gpu.fit(network(gpu, 4), images(gpu, window * updates, 80), plugin, accumulate_grad_batches=window)

    gpu.fill(0.9, lambda: train(gpu.stock()))
    trainer = train(GuardedPrecision())
    assert_quiet(trainer, window * updates)
    assert trainer.global_step == updates
