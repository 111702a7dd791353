"""A healthy run equals stock mixed precision bit for bit."""

import sys

import pytest
import torch
from torch import nn

from tests.front_ends import in_turn, through
from tests.harm.support import assert_equals_stock
from tests.hooks import SOUND, TOO_HIGH, Plain, on_activations
from tests.layers import MIDDLES, SecondLoader
from tests.models import BF16, Apply, Regressor, assert_identical, batches
from tests.processes import python, shares_the_server

CALLS = []


WAYS = {
    "accumulated": {"accumulate": 3},
    "clipped": {"clip": 0.01},
    "clipped by value": {"clip": 0.001, "clip_by": "value"},
    "three epochs": {"epochs": 3},
}


def test_a_plain_run(front_end):
    assert_equals_stock(front_end, Regressor)


@in_turn("how", WAYS)
def test_ways_to_train(front_end, how):
    assert_equals_stock(front_end, Regressor, **how)


@in_turn("how", {"clipped": {"clip": 0.01}, "accumulated": {"accumulate": 4}, "plain": {}})
def test_a_scale_that_backs_off_and_grows(front_end, how):
    options = {"init_scale": 2.0**22, "growth_interval": 5}
    run = assert_equals_stock(front_end, Regressor, lambda: batches(24 if "accumulate" in how else 16), options, **how)
    assert all(run.updates)


def test_fused_optimizer(front_end):
    assert_equals_stock(front_end, lambda: Regressor(fused=True))


def test_fused_optimizer_clips_like_an_unfused_one(front_end):
    fused, unfused = (
        front_end.train(Regressor(optimizer=torch.optim.SGD, lr=1.0, fused=fused), clip=0.01) for fused in (True, False)
    )
    unclipped = front_end.train(Regressor(optimizer=torch.optim.SGD, lr=1.0, fused=True))
    torch.testing.assert_close(fused.model.head.weight, unfused.model.head.weight, rtol=0, atol=1e-4)
    assert not torch.allclose(fused.model.head.weight, unclipped.model.head.weight, atol=1e-2)


@pytest.mark.filterwarnings("ignore:.*the loss scale has collapsed")
@in_turn("weight", {"down to a usual scale": 1e3, "down to a scale below 1": 3e6})
def test_the_search_for_a_loss_scale_is_left_alone(front_end, weight):
    class Summed(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * weight

    run = assert_equals_stock(front_end, Summed, lambda: batches(30))
    assert run.scale <= 2**16 / weight * 32


def around(name):
    torch.manual_seed(1)
    return Regressor(MIDDLES[name]())


@in_turn("name", [name for name in MIDDLES if name not in ("lazy", "scripted")])
def test_audits_leave_no_trace(front_end, name):
    assert_equals_stock(front_end, lambda: around(name))


@through("automatic", "loop", "scaler")  # Hugging Face's own Trainer refuses a lazy module.
@pytest.mark.parametrize("name", ["lazy", "scripted"])
def test_nor_do_they_on_a_module_that_is_built_in_another_way(front_end, name):
    assert_equals_stock(front_end, lambda: around(name))


def test_audits_do_not_advance_a_scheduler_that_the_step_drives(front_end):
    class Scheduling(Regressor):
        def training_step(self, batch, batch_idx):
            self.optimizers().param_groups[0]["lr"] *= 0.8
            return super().training_step(batch, batch_idx)

    assert_equals_stock(front_end, Scheduling)


def test_audits_take_nothing_from_an_iterator(front_end):
    assert_equals_stock(front_end, SecondLoader)


def test_a_statistic_that_is_nan_on_purpose_is_left_alone(front_end):
    class Recall(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("recall", torch.zeros(2), persistent=False)

        def forward(self, x):
            self.recall = torch.tensor([1.0, 0.0]) / torch.tensor([1.0, float(self.seen < 40)])
            return super().forward(x)

    assert assert_equals_stock(front_end, Recall).model.recall[1].isnan()


def test_audits_do_not_append_to_a_global_list(front_end):
    class Appending(Regressor):
        def training_step(self, batch, batch_idx):
            CALLS.append(batch_idx)
            return super().training_step(batch, batch_idx)

    CALLS.clear()
    front_end.train(Appending())
    assert list(range(8)) == CALLS


def test_a_healthy_step_that_would_not_fit_in_fp32_is_never_run_so(front_end):
    def needs_more_in_fp32(x):
        if x.dtype == torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    assert_equals_stock(front_end, lambda: Regressor(Apply(needs_more_in_fp32)))


BF16_RUNS = {
    "plain": (Regressor, {}),
    "accumulated and clipped": (Regressor, {"accumulate": 3, "clip": 0.01}),
    "fused": (lambda: Regressor(fused=True), {}),
    "weights in bf16": (lambda: Regressor(lr=0.1).bfloat16(), {}),
}


@in_turn(("build", "how"), BF16_RUNS)
def test_a_healthy_run_in_bf16(front_end, build, how):
    assert_equals_stock(front_end, build, options=BF16, **how)


def test_complex_weights_train(front_end):
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(9, dtype=torch.cfloat))

        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(x.float()) * self.weight)

    model = Regressor(Spectral())
    assert front_end.train(model, batches(3), {"init_scale": 256}).updates == (3, 0)
    assert (model.middle.weight != 1).any()


def test_a_mask_on_the_weights_equals_stock(front_end):
    class Masked(Plain):
        def __init__(self):
            super().__init__()
            self.net[0].weight.register_hook(lambda gradient: gradient * (torch.arange(8) % 2))

    stock = front_end.train_stock(Masked()).state
    assert_identical((run := front_end.train(Masked())).state, stock)
    assert not run.incidents


def test_a_hook_that_only_replaces_inf_equals_stock(front_end):
    def build():
        model = Plain()
        for weight in model.parameters():
            weight.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
        return model

    run = front_end.train(build(), options=TOO_HIGH)
    assert_identical(run.state, front_end.train_stock(build(), options=TOO_HIGH).state)
    assert not run.incidents


def test_a_hook_that_only_measures_activations_equals_stock(front_end):
    def build():
        model = Plain()
        model.norms = []
        on_activations(lambda gradient: model.norms.append(gradient.norm().item()))(model.net)
        return model

    run, stock = front_end.train(build()), front_end.train_stock(build())
    assert_identical(run.state, stock.state)
    assert run.model.norms == stock.model.norms
    assert not run.incidents


def test_a_hook_that_multiplies_by_a_constant_is_no_suspect(front_end):
    model = Plain()
    model.net[2].register_full_backward_hook(lambda _, inputs, outputs: (0.01 * inputs[0],))
    assert front_end.train(model, options=SOUND).dismissed == 0


@shares_the_server
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_small_model_s_audits_start_no_threads_on_which_a_fork_would_hang():
    code = """if True:
        import os, torch, lightning_amp_guard
        torch.set_num_threads(2)
        model = torch.nn.Linear(4, 1)
        model(torch.ones(4)).backward()  # In a CUDA build, this starts a thread.
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with lightning_amp_guard.AmpGuard(model, init_scale=256) as guard:
            threads = os.listdir("/proc/self/task")
            guard.backward(lambda x: model(x).square().mean(), *torch.randn(8, 8, 4), optimizer=optimizer)
            assert os.listdir("/proc/self/task") == threads
        torch.ones(2**20).sum()
        assert os.listdir("/proc/self/task") != threads  # So they would have been seen.
    """
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
