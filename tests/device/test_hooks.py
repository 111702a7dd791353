"""The code around the step, on a device that is not the host."""

import math

import torch

from lightning_amp_guard import GuardedPrecision
from tests.frontends.trainer.test_hooks_overflow import Sharpness
from tests.hooks import CLIPPERS, TOO_HIGH, Teacher, norm_of
from tests.models import batches, is_finite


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
