"""A step that fails is located, moved to fp32 as narrowly as possible, and redone."""

import inspect
import itertools
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.scoreboard.programs import gradient_underflow
from tests.front_ends import in_turn, usually_through
from tests.layers import Checkpointed, MomentumTeacher, Noisy, Prototypes, SecondLoader
from tests.models import BATCH, Apply, Regressor, batches, is_finite, start_of
from tests.repair.support import STEM, assert_equals_a_run_with_the_plan


def test_a_run_that_stock_fp16_poisons_is_repaired(front_end, caplog):
    assert not is_finite(front_end.train_stock(Regressor(), batches(hot=[3])).model)
    with caplog.at_level(logging.WARNING, "lightning_amp_guard"):
        run = front_end.train(Regressor(), batches(hot=[3]))
    incident = run.incident
    assert is_finite(run.model)
    assert run.plan == STEM
    assert run.updates == (8, 0)
    assert run.model.seen == 8 * BATCH
    assert run.calls == [0, 1, 2, 3, *[3] * incident.replays, 3, 4, 5, 6, 7]
    assert (incident.step, incident.cause, incident.module, incident.phase) == (3, "overflow", "stem", "forward")
    assert (incident.op, incident.action) == ("addmm", "promoted")
    assert incident.source.endswith(f"models.py:{inspect.getsourcelines(Regressor.forward)[1] + 1}")
    assert incident.magnitude > 65504
    assert incident.error < 0.01
    emulation, message, summary = (text for name, _, text in caplog.record_tuples if name == "lightning_amp_guard")
    assert "as it would on CUDA" in emulation
    assert message.startswith("amp-guard, step 3: fp16 overflow in stem (Linear), forward\n")
    assert "moved stem to fp32" in message
    assert "1 incident" in summary


RUNS = {
    "first batch": (Regressor, 0, {}),
    "later batch": (Regressor, 5, {}),
    "clipped": (Regressor, 5, {"clip": 0.01}),
    "fused and clipped": (lambda: Regressor(fused=True), 5, {"clip": 0.01}),
    "first of a window": (Regressor, 0, {"accumulate": 4}),
    "middle of a window": (lambda: Regressor(nn.Dropout(0.5)), 4, {"accumulate": 3}),
    "end of a window": (lambda: Regressor(nn.Dropout(0.5)), 5, {"accumulate": 3}),
    "momentum teacher": (lambda: Regressor(MomentumTeacher()), 5, {}),
    "arrays and lists": (lambda: Regressor(Prototypes()), 5, {}),
    "noise": (lambda: Regressor(Noisy()), 5, {}),
    "reentrant checkpoint": (lambda: Regressor(Checkpointed(True)), 5, {}),
    "checkpoint": (lambda: Regressor(Checkpointed(False)), 5, {}),
}


@in_turn(("name", "audit"), itertools.product(RUNS, [True, False]))
def test_a_repaired_run_equals_one_that_was_given_the_plan(front_end, name, audit):
    build, hot, how = RUNS[name]
    assert_equals_a_run_with_the_plan(front_end, build, hot, audit, **how)


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ torch.eye(16, device=gradient.device)  # Autocast is off in backward.


def needs_finite_input(x):
    if not (x * 1e5).isfinite().all():
        raise ValueError("array must not contain infs or NaNs")
    return x


def put_into_fp32(x):
    out = torch.zeros(x.shape, device=x.device)
    out[torch.arange(len(x))] = x
    return out


FAULTS = {
    "square overflows": (lambda x: (x * 300) * (x * 300) / 9e4, "overflow", "forward"),
    "epsilon underflows": (lambda x: x + (x - x) / (x - x + 1e-9), "underflow", "forward"),
    "sqrt of zero": (lambda x: x + (x * 0 + 1e-10).sqrt(), "underflow", "backward"),
    "masked row": (lambda x: x + (x + torch.full((16,), -1e9).to(x)).softmax(-1) * 0, "overflow", "forward"),
    "masked_fill": (lambda x: x.masked_fill(x > 9, -1e9), "dtype", "forward"),
    "index_put": (put_into_fp32, "dtype", "forward"),
    "no half kernel": (lambda x: torch.fft.irfft(torch.fft.rfft(x, 18), 18)[:, :16], "dtype", "forward"),
    "bce": (lambda x: x + F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)), "dtype", "forward"),
    "error in backward": (Recompute.apply, "dtype", "backward"),
    "library handed an inf": (needs_finite_input, "overflow", "forward"),
    "clamp hides overflow": (lambda x: (x * 3e5).nan_to_num() / 3e5, "overflow", "forward"),
    "lost digits": (lambda x: (x + 8192) - 8192, "rounding", "forward"),
}


@in_turn("name", list(FAULTS))
def test_each_kind_of_fault_is_named_and_repaired(front_end, name):
    function, cause, phase = FAULTS[name]
    run = front_end.train(Regressor(Apply(function)), batches(30), {"init_scale": 1024})
    if (front_end.name, name) == ("manual", "error in backward"):
        assert not run.incidents  # As in stock, `manual_backward` runs under autocast, where this is no error.
        return
    incident = run.incident
    assert (incident.cause, incident.module, incident.phase) == (cause, "middle", phase)
    assert "test_repair.py:" in incident.source
    assert run.plan == {"middle": torch.float32}
    assert run.updates == (30, 0)
    fp32 = front_end.train_fp32(Regressor(Apply(function)), batches(30))
    assert run.model.losses[-1].item() == pytest.approx(fp32.model.losses[-1].item(), rel=0.1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        h = self.project(x)
        return x + (h @ h.T).masked_fill(torch.eye(len(x), dtype=torch.bool), -1e9).softmax(-1) @ h / 8


def test_layers_inside_a_guilty_module_stay_in_fp16(front_end):
    class Scoring(Attention):
        def forward(self, x):
            h = self.project(x) * 300
            return x + (h @ h.T / 1e6).softmax(-1) @ x

    plan = front_end.train(Regressor(Scoring())).plan
    assert plan == {"middle": torch.float32, "middle.project": torch.float16}


@usually_through("manual")
def test_a_line_that_fails_in_every_layer_is_mended_in_all_at_once(front_end):
    run = front_end.train(Regressor(nn.Sequential(*(Attention() for _ in range(12)))), batches(2), {"init_scale": 1})
    assert run.incident.replays <= 12
    assert run.updates == (2, 0)


def test_modules_near_the_limit_go_along(front_end):
    def linear(gain):
        layer = nn.Linear(16, 16, bias=False)
        layer.weight.data = gain * torch.eye(16)
        return nn.Sequential(layer, nn.LayerNorm(16))

    run = front_end.train(Regressor(nn.Sequential(linear(6e4), linear(2e4), linear(2e3))), batches(1))
    assert set(run.plan) == {"middle.0.0", "middle.1.0"}
    assert run.incident.module == "middle.0.0"


def test_code_outside_forward_is_promoted(front_end):
    class Codec(nn.Module):
        def encode(self, x):
            return x * 1e5 / 1e5

    class Model(Regressor):
        def forward(self, x):
            return self.head(self.middle.encode(self.norm(self.stem(x))))

    assert front_end.train(Model(Codec())).plan == {"middle": torch.float32}


def test_a_model_with_a_kernel_that_knows_only_half_is_still_repaired(front_end):
    def half_only(x):
        if x.dtype != torch.float16:
            raise RuntimeError("this kernel only supports fp16")
        return x

    class Flash(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(16, 16)

        def forward(self, x):
            return half_only(self.project(x))

    assert front_end.train(Regressor(Flash()), batches(hot=[3])).plan == STEM


def test_gradients_that_underflow_get_a_higher_loss_scale_and_no_fp32(front_end):
    model, loader = start_of(gradient_underflow, 40)
    batch = next(iter(loader))
    before = model.training_step(batch, 0).item()
    run = front_end.train(model, loader)
    assert (run.incident.cause, run.incident.action) == ("underflow", "rescaled")
    assert not run.plan
    assert model.training_step(batch, 0) < before / 5


def test_a_running_statistic_in_a_plain_attribute_is_watched(front_end):
    class Normalizer(nn.Module):
        def __init__(self):
            super().__init__()
            self.power = None

        def forward(self, x):
            power = (x * x).detach().amax().float()
            self.power = power if self.power is None else torch.maximum(self.power, power)
            return x / self.power.sqrt()

    model, loader = Regressor(Normalizer()), batches()
    model.norm = nn.Identity()
    loader.dataset.tensors[0][5 * 16] *= 100
    assert front_end.train(model, loader, {"audit": False}).incident.module == "middle"
    assert model.middle.power.isfinite()


def test_a_step_that_draws_from_an_iterator_is_still_repaired(front_end):
    assert front_end.train(SecondLoader(), batches(hot=[3]), {"audit": False}).plan == STEM


def test_a_redone_step_makes_its_update_at_the_scale_that_the_replay_proved(front_end):
    run = front_end.train(Regressor(), batches(1, hot=[0]), {"init_scale": 2.0**30})
    assert "redid the step" in str(run.incident)
    assert run.updates == (1, 0)
