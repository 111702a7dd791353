"""torch.compile and activation checkpointing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.front_ends import in_turn
from tests.harm.support import assert_equals_stock
from tests.layers import lose_digits
from tests.models import BF16, Apply, Regressor, batches, is_finite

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


def partly_compiled(counter):
    model = Plain()
    model.body = torch.compile(model.body, backend=counter, fullgraph=True)
    return model


def test_a_repair_costs_one_recompile(front_end, counter):
    run = front_end.train(partly_compiled(counter), batches(20, hot=[3, 12]))
    assert run.plan == {"body.0": torch.float32}
    assert run.incident.module == "body.0"
    assert run.updates == (20, 0)
    assert is_finite(run.model)
    assert (counter.frame_count, counter.runs) == (2, 21)


def test_a_compiled_layer_in_bf16(front_end):
    def build(middle=None):
        model = Regressor(middle)
        model.head = torch.compile(model.head, backend="aot_eager")
        return model

    assert_equals_stock(front_end, build, lambda: batches(3), BF16)
    assert front_end.train(build(Apply(lose_digits)), batches(3), BF16).incident.module == "middle"


@in_turn("reentrant", [True, False])
def test_a_module_inside_a_checkpoint_is_repaired(front_end, reentrant):
    run = front_end.train(Plain(reentrant), batches(hot=[3]))
    assert run.plan == {"body.0": torch.float32}
    assert run.updates == (8, 0)
