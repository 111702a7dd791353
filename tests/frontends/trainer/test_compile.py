"""A LightningModule that is compiled whole, and validation beside compiled training."""

import pytest
import torch

from tests.models import batches, count_updates, fit, fit_plain, is_finite, only_incident
from tests.repair.test_compile import Counter, Plain, partly_compiled

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script_method", "ignore:The .grad attribute of a Tensor")


@pytest.fixture
def counter():
    torch.compiler.reset()
    yield Counter("aot_eager")
    torch.compiler.reset()


def compiled(part, counter):
    return torch.compile(Plain(), backend=counter, fullgraph=True) if part == "whole" else partly_compiled(counter)


def test_a_repair_costs_one_recompile(counter):
    trainer = fit(compiled("whole", counter), batches(20, hot=[3, 12]), limit_val_batches=0)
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
