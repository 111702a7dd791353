"""Replays must fit where the fp16 step fits."""

import gc
import weakref

import lightning as L
import pytest
import torch
from torch import nn

from lightning_amp_guard._plan import Plan, weights
from lightning_amp_guard._replay import replayer as replay
from lightning_amp_guard._rollback import targets
from tests.models import Apply, Regressor, batches, count_updates, fit, only_incident


def test_a_replay_that_does_not_fit_is_repeated_with_its_activations_offloaded():
    def fits_only_offloaded(x):
        offloading = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        if not torch.is_autocast_enabled("cpu") and not offloading:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    assert only_incident(fit(Regressor(Apply(fits_only_offloaded)), batches(hot=[3]))).action == "promoted"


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


def test_a_step_that_raised_has_freed_its_activations_before_the_redo():
    class Failing(nn.Module):
        earlier = None
        alive = None

        def forward(self, x):
            Failing.alive = Failing.earlier is not None and Failing.earlier() is not None
            activation = x * 2
            Failing.earlier = Failing.earlier or weakref.ref(activation)
            return activation.masked_fill(x > 9, -1e9)

    fit(Regressor(Failing()), batches(1), {"audit": False})
    assert Failing.alive is False


@pytest.fixture
def host_memory(monkeypatch):
    def limit(size):
        for module in (replay, targets):
            monkeypatch.setattr(module, "host_budget", lambda: size)

    return limit


def test_frozen_weights_that_the_host_cannot_hold_do_not_prevent_a_repair(host_memory):
    host_memory(100_000)
    model = Regressor(nn.Sequential(nn.Linear(16, 4096), nn.Linear(4096, 16)).requires_grad_(False))
    frozen = model.middle[0].weight.clone()
    assert only_incident(fit(model, batches(hot=[3]))).action == "promoted"
    assert torch.equal(model.middle[0].weight, frozen)


def test_a_host_with_no_room_costs_the_diagnosis_and_not_the_run(host_memory):
    host_memory(100)
    trainer = fit(Regressor(), batches(nan=[3]))
    assert "too little free memory" in str(only_incident(trainer))
    assert count_updates(trainer) == [(7, 1)]


def test_an_audit_leaves_no_tensor_to_the_garbage_collector():
    class Collect(L.Callback):
        def on_train_batch_start(self, *_):
            gc.collect()
            gc.set_debug(gc.DEBUG_SAVEALL)

        def on_train_batch_end(self, *_):
            gc.collect()
            gc.set_debug(0)
            counts.append(sum(type(value) is torch.Tensor for value in gc.garbage))
            gc.garbage.clear()

    counts = []
    fit(Regressor(), batches(3), callbacks=[Collect()])
    assert counts == [0, 0, 0]


def test_no_precaution_is_taken_that_fits_only_offloaded():
    def near_limit(x):
        offloading = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        if limited and x.dtype == torch.float32 and not offloading:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.tanh() * 5e4

    for limited in (False, True):
        model = Regressor(nn.Sequential(Apply(near_limit), Apply(lambda x: x / 5e4)))
        trainer = fit(model, batches(), {"init_scale": 1024})
        assert bool(trainer.precision_plugin.plan) != limited
