"""torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.models import Regressor, batches, count_updates, fit, fit_plain, is_finite, only_incident

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script_method", "ignore:The .grad attribute of a Tensor")


class Plain(Regressor):
    """With nothing in its step that Dynamo cannot trace."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.body = nn.Sequential(self.stem, self.norm, nn.Linear(16, 16), self.head)
        del self.stem, self.norm, self.head
        self.reentrant = reentrant

    def training_step(self, batch, batch_idx):
        if self.reentrant is None:
            return F.mse_loss(self.body(batch[0]), batch[1]) / 8
        x = batch[0].detach().requires_grad_()
        return F.mse_loss(checkpoint(self.body, x, use_reentrant=self.reentrant), batch[1]) / 8

    def validation_step(self, batch, batch_idx):
        return self.body(batch[0])


class Counter(CompileCounterWithBackend):
    """Also counts how often the compiled code runs."""

    runs = 0

    def __call__(self, graph, inputs):
        compiled = super().__call__(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


@pytest.fixture
def counter():
    torch.compiler.reset()
    yield Counter("aot_eager")
    torch.compiler.reset()


def compiled(part, counter):
    model = Plain()
    if part == "whole":
        return torch.compile(model, backend=counter, fullgraph=True)
    model.body = torch.compile(model.body, backend=counter, fullgraph=True)
    return model


@pytest.mark.parametrize("part", ["whole", "part"])
def test_a_repair_costs_one_recompile(part, counter):
    trainer = fit(compiled(part, counter), batches(20, hot=[3, 12]), limit_val_batches=0)
    assert trainer.precision_plugin.plan == {"body.0": torch.float32}
    assert only_incident(trainer).module == "body.0"
    assert count_updates(trainer) == [(20, 0)]
    assert is_finite(trainer.model)
    assert (counter.frame_count, counter.runs) == (2, 21)


def test_a_healthy_compiled_run_equals_stock(counter):
    stock = fit_plain(compiled("whole", counter), limit_val_batches=0).model.state_dict()
    torch.compiler.reset()
    ours = fit(compiled("whole", counter), limit_val_batches=0).model.state_dict()
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert counter.frame_count == 2


@pytest.mark.parametrize("part", ["whole", "part"])
def test_nested_regions_and_validation_compile_once_each(part, counter):
    plan = {"": "float32", "body": "float16", "body.0": "float32"}
    trainer = fit(compiled(part, counter), batches(4, hot=[1]), {"plan": plan}, val=batches(2), max_epochs=3)
    assert not trainer.precision_plugin.incidents
    assert counter.frame_count == 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_module_inside_a_checkpoint_is_repaired(reentrant):
    trainer = fit(Plain(reentrant), batches(hot=[3]), limit_val_batches=0)
    assert trainer.precision_plugin.plan == {"body.0": torch.float32}
    assert count_updates(trainer) == [(8, 0)]
