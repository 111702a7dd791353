"""`AmpGuard` under Accelerate."""

import pytest
import torch
from accelerate import Accelerator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_amp_guard import AmpGuard
from tests.front_ends import Loop
from tests.models import Regressor, assert_identical, batches


class Accelerated(Loop):
    def set_up(self, model, *optimizers):
        self.accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=".")
        self.accelerator.init_trackers("logs")
        return *self.accelerator.prepare(model, *optimizers), {"accelerator": self.accelerator}


def test_a_run_equals_the_plain_loop_and_the_trackers_get_its_incident():
    wanted = Loop().train(Regressor(), batches(hot=[3]), accumulate=2)
    got = (loop := Accelerated()).train(Regressor(), batches(hot=[3]), accumulate=2)
    loop.accelerator.end_training()
    assert_identical(got.state, wanted.state)
    assert got.incident.module == "stem"
    tags = EventAccumulator("logs").Reload().Tags()
    assert "amp_guard/incidents/text_summary" in tags["tensors"] and "amp_guard/loss_scale_log2" in tags["scalars"]


@pytest.mark.parametrize("setting", [{"mixed_precision": "bf16"}, {"gradient_accumulation_steps": 2}])
def test_an_accelerator_that_does_the_guards_work_is_refused(setting):
    with pytest.raises(ValueError, match="mixed_precision='no'"):
        AmpGuard(torch.nn.Linear(2, 2), accelerator=Accelerator(cpu=True, **setting))
