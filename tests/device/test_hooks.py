"""The code around the step, on a device that is not the host."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_amp_guard import ActivationRangeMonitor, GuardedPrecision, GuardedScaler
from tests.device.support import Stack
from tests.frontends.trainer.test_hooks_overflow import Sharpness
from tests.hooks import CLIPPERS, TOO_HIGH, Teacher, norm_of
from tests.models import Apply, batches, is_finite


def test_faults_in_three_hooks_of_one_run(gpu):
    class Model(Teacher):
        typical = 1.0

        def on_after_backward(self):
            CLIPPERS["norm"](self)

        def on_before_optimizer_step(self, optimizer):
            self.typical = (self.typical + norm_of(self).item()) / 2

    gpu.fit(model := Model(torch.float16), batches(), plugin := GuardedPrecision(**TOO_HIGH))
    assert {incident.action for incident in plugin.incidents} == {"skipped", "rescaled", "widened"}
    assert math.isfinite(model.typical)


def test_a_sharpness_aware_step(gpu):
    gpu.fit(model := Sharpness(), batches(3), plugin := GuardedPrecision(**TOO_HIGH))
    assert [incident.op for incident in plugin.incidents] == ["Sharpness.training_step()"]
    assert is_finite(model)


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")  # Both come from Dynamo.
def test_an_eager_sample_recomputes_a_checkpoint_eagerly_too(gpu):
    compiled = torch.compile(lambda x: F.gelu(x).sin().tanh() * x, backend="aot_eager_decomp_partition")
    model = Stack(nn.Linear(8, 8), Apply(lambda x: checkpoint(compiled, x, use_reentrant=False)))
    monitor = ActivationRangeMonitor(eager_samples=True, every_n_steps=2)
    assert gpu.fit(model, list(torch.randn(3, 4, 8)), gpu.stock(), callbacks=[monitor]).global_step == 3


def test_a_scaler_refuses_a_model_that_has_moved_since(device):
    with GuardedScaler(model := nn.Linear(8, 8)) as scaler:
        loss = model.to(device)(torch.ones(8, device=device)).sum()
        with pytest.raises(ValueError, match="Build GuardedScaler after moving the model"):
            scaler.scale(loss)
