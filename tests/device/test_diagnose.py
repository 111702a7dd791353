"""`diagnose` on a device that is not the host."""

import pytest
import torch

from lightning_amp_guard import diagnose
from tests.models import Regressor, assert_identical, batches


@pytest.mark.parametrize("hot", [[], [0]])
def test_a_batch_from_the_host_is_diagnosed_and_the_generators_stay(gpu, device, hot):
    model, batch = Regressor().to(device), batches(1, hot=hot).dataset[:]
    before = gpu.rng_state()
    report = diagnose(model, batch, allow_bf16=False)
    assert report.sound
    assert report.plan == dict.fromkeys(["stem"] * len(hot), torch.float32)
    assert "on the CPU" not in str(report)
    assert_identical(gpu.rng_state(), before)
