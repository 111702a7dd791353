"""Faults that a test can cause only from inside the package. Unlike the behaviour tests, these use private names."""

import pytest
import torch
from torch import nn

from lightning_amp_guard import GuardedPrecision, Plan
from lightning_amp_guard._plan import weights
from lightning_amp_guard._replay import replayer as replay
from lightning_amp_guard._rollback import snapshot, targets
from lightning_amp_guard._run.options import Options
from lightning_amp_guard._tracing.shadows import Shadows
from tests.front_ends import in_turn
from tests.harm.support import assert_equals_stock
from tests.models import BF16, Regressor, batches


@in_turn(("owner", "method"), [(snapshot.Snapshot, "__init__"), (Shadows, "__init__"), (Shadows, "read")])
def test_a_fault_in_the_guard_does_not_end_the_run(front_end, owner, method, monkeypatch):
    monkeypatch.setattr(owner, method, lambda *args, **kwargs: 1 / 0)
    with pytest.warns(UserWarning, match="amp-guard"):
        assert_equals_stock(front_end, Regressor)


def test_half_weights_that_cannot_all_be_widened_go_back_to_half(monkeypatch):
    model = Regressor(nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))).half().requires_grad_(False))
    set_dtype = weights.set_dtype

    def runs_out(tensor, dtype, *values):
        if tensor is model.middle[2].weight and dtype == torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory")
        set_dtype(tensor, dtype, *values)

    monkeypatch.setattr(weights, "set_dtype", runs_out)
    with pytest.raises(torch.OutOfMemoryError):
        Plan({"middle": torch.float32}).apply(model)
    assert {weight.dtype for weight in model.middle.parameters()} == {torch.float16}


@pytest.fixture
def host_memory(monkeypatch):
    def limit(size):
        for module in (replay, targets):
            monkeypatch.setattr(module, "host_budget", lambda: size)

    return limit


def test_frozen_weights_that_the_host_cannot_hold_do_not_prevent_a_repair(front_end, host_memory):
    host_memory(100_000)
    model = Regressor(nn.Sequential(nn.Linear(16, 4096), nn.Linear(4096, 16)).requires_grad_(False))
    frozen = model.middle[0].weight.clone()
    assert front_end.train(model, batches(hot=[3])).incident.action == "promoted"
    assert torch.equal(model.middle[0].weight, frozen)


def test_a_host_with_no_room_costs_the_diagnosis_and_not_the_run(front_end, host_memory):
    host_memory(100)
    run = front_end.train(Regressor(), batches(nan=[3]))
    assert "too little free memory" in str(run.incident)
    assert run.updates == (7, 1)


@pytest.mark.parametrize("native", [True, False])
def test_bf16_is_allowed_by_default_only_where_the_gpu_has_it(native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert GuardedPrecision()._options.bf16_allowed(torch.device("cuda")) == native


def test_bf16_is_refused_on_a_gpu_without_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(ValueError, match=r"no bf16 in hardware.*guarded16"):
        Options(**BF16).check_device(torch.device("cuda"))
    Options(**BF16, allow_bf16=True).check_device(torch.device("cuda"))
