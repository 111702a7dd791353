"""Repair for real, under automatic optimization."""

import inspect
import logging

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from lightning_amp_guard import Plan
from tests.harm.test_healthy import Checkpointed, MomentumTeacher, Noisy, Prototypes, SecondLoader
from tests.models import (
    QUIET,
    Apply,
    Regressor,
    assert_identical,
    batches,
    count_updates,
    fit,
    fit_plain,
    is_finite,
    only_incident,
    outcome,
)

STEM = Plan({"stem": torch.float32})


class PinAt(L.Callback):
    """Gives a run its plan at one batch, as a checkpoint would."""

    def __init__(self, batch_idx, plan):
        self.batch_idx, self.plan = batch_idx, {path: str(dtype) for path, dtype in plan.items()}

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == self.batch_idx:
            plugin = trainer.precision_plugin
            plugin.load_state_dict(plugin.state_dict() | {"plan": self.plan, "training_plan": self.plan})


def test_one_word_repairs_a_run_that_stock_fp16_poisons(caplog):
    assert not is_finite(fit_plain(Regressor(), batches(hot=[3])).model)
    trainer = L.Trainer(accelerator="cpu", precision="guarded16", max_epochs=1, **QUIET)
    with caplog.at_level(logging.WARNING, "lightning_amp_guard"):
        trainer.fit(Regressor(), batches(hot=[3]))
    incident = only_incident(trainer)
    assert is_finite(trainer.model)
    assert trainer.precision_plugin.plan == STEM
    assert count_updates(trainer) == [(8, 0)]
    assert (incident.step, incident.cause, incident.module, incident.phase) == (3, "overflow", "stem", "forward")
    assert (incident.op, incident.action, incident.replays) == ("addmm", "promoted", 3)
    assert incident.source.endswith(f"models.py:{inspect.getsourcelines(Regressor.forward)[1] + 1}")
    assert incident.magnitude > 65504
    assert incident.error < 0.01
    emulation, message, summary = (text for name, _, text in caplog.record_tuples if name == "lightning_amp_guard")
    assert "as it would on CUDA" in emulation
    assert message.startswith("amp-guard, step 3: fp16 overflow in stem (Linear), forward\n")
    assert "moved stem to fp32" in message
    assert "1 incident" in summary


class Busy(Regressor):
    """Also changes state between the batches of an accumulation window."""

    def __init__(self):
        super().__init__()
        self.tally = torchmetrics.MeanMetric()
        self.tally.persistent(True)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(torch.tensor(float(batch_idx)))
        self.tally.update(torch.rand(2))
        self.log("index", float(batch_idx), on_step=False, on_epoch=True, batch_size=1)


@pytest.mark.parametrize(
    ("build", "hot", "window", "options"),
    [
        (Regressor, 0, 1, {}),
        (Regressor, 5, 1, {}),
        (Regressor, 5, 1, {"gradient_clip_val": 0.01}),
        (lambda: Regressor(fused=True), 5, 1, {"gradient_clip_val": 0.01}),
        (Busy, 3, 3, {}),
        (Busy, 4, 3, {}),
        (Busy, 5, 3, {}),
        (Busy, 7, 3, {}),
        (lambda: Regressor(MomentumTeacher()), 5, 1, {}),
        (lambda: Regressor(Prototypes()), 5, 1, {}),
        (lambda: Regressor(Noisy()), 5, 1, {}),
        (lambda: Regressor(Checkpointed(True)), 5, 1, {}),
        (lambda: Regressor(Checkpointed(False)), 5, 1, {}),
    ],
)
@pytest.mark.parametrize("audit", [True, False])
def test_a_repaired_run_equals_one_that_was_given_the_plan(build, hot, window, options, audit):
    def run(*callbacks):
        L.seed_everything(1, verbose=False)
        settings = {"accumulate_grad_batches": window, "callbacks": list(callbacks), **options}
        trainer = fit(build(), batches(hot=[hot]), {"audit": audit, "init_scale": 1024}, **settings)
        return outcome(trainer), trainer.precision_plugin

    repaired, plugin = run()
    given, other = run(PinAt(hot - hot % window, STEM))
    assert (plugin.plan, len(plugin.incidents), other.incidents) == (STEM, 1, [])
    assert_identical(repaired, given)


def test_a_metric_that_the_step_and_a_hook_both_update_is_not_left_poisoned():
    class Both(Regressor):
        def on_train_batch_end(self, *_):
            self.error.update(torch.ones(2), torch.zeros(2))

    assert fit(Both(), batches(3, hot=[0]), accumulate_grad_batches=3).model.error.compute().isfinite()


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


@pytest.mark.parametrize("name", FAULTS)
def test_each_kind_of_fault_is_named_and_repaired(name):
    function, cause, phase = FAULTS[name]
    trainer = fit(Regressor(Apply(function)), batches(30), {"init_scale": 1024})
    incident = only_incident(trainer)
    assert (incident.cause, incident.module, incident.phase) == (cause, "middle", phase)
    assert "test_repair.py:" in incident.source
    assert trainer.precision_plugin.plan == {"middle": torch.float32}
    assert count_updates(trainer) == [(30, 0)]
    fp32 = fit_plain(Regressor(Apply(function)), batches(30), "32-true")
    assert trainer.model.losses[-1].item() == pytest.approx(fp32.model.losses[-1].item(), rel=0.1)


def test_an_exception_that_a_helper_raises_again_keeps_its_first_line():
    def give_up(error):
        raise error

    def insist(x):
        try:
            assert x.dtype == torch.float32
        except AssertionError as error:
            give_up(error)
        return x

    incident = only_incident(fit(Regressor(Apply(insist)), batches(2), {"init_scale": 1024}))
    assert incident.source.endswith(f"test_repair.py:{insist.__code__.co_firstlineno + 2}")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        h = self.project(x)
        return x + (h @ h.T).masked_fill(torch.eye(len(x), dtype=torch.bool), -1e9).softmax(-1) @ h / 8


def test_layers_inside_a_guilty_module_stay_in_fp16():
    class Scoring(Attention):
        def forward(self, x):
            h = self.project(x) * 300
            return x + (h @ h.T / 1e6).softmax(-1) @ x

    plan = fit(Regressor(Scoring())).precision_plugin.plan
    assert plan == {"middle": torch.float32, "middle.project": torch.float16}


def test_a_line_that_fails_in_every_layer_is_mended_in_all_at_once():
    trainer = fit(Regressor(nn.Sequential(*(Attention() for _ in range(12)))), batches(2), {"init_scale": 1})
    assert only_incident(trainer).replays <= 12
    assert count_updates(trainer) == [(2, 0)]


def test_modules_near_the_limit_go_along():
    def linear(gain):
        layer = nn.Linear(16, 16, bias=False)
        layer.weight.data = gain * torch.eye(16)
        return nn.Sequential(layer, nn.LayerNorm(16))

    trainer = fit(Regressor(nn.Sequential(linear(6e4), linear(2e4), linear(2e3))), batches(1))
    assert set(trainer.precision_plugin.plan) == {"middle.0.0", "middle.1.0"}
    assert only_incident(trainer).module == "middle.0.0"


def test_an_overflow_that_argmin_hides_is_blamed_and_not_its_victim():
    class Quantizer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.cat([torch.randn(8, 16), 1e5 * torch.randn(8, 16)]))

        def forward(self, x):
            nearest = (self.codes.square().sum(1) - 2 * x @ self.codes.T).argmin(1)
            return x + (self.codes[nearest] - x).detach()

    trainer = fit(Regressor(Quantizer()))
    assert only_incident(trainer).module == "middle"
    assert set(trainer.precision_plugin.plan) == {"middle"}


def test_code_outside_forward_is_promoted():
    class Codec(nn.Module):
        def encode(self, x):
            return x * 1e5 / 1e5

    class Model(Regressor):
        def forward(self, x):
            return self.head(self.middle.encode(self.norm(self.stem(x))))

    assert fit(Model(Codec())).precision_plugin.plan == {"middle": torch.float32}


def test_a_model_with_a_kernel_that_knows_only_half_is_still_repaired():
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

    assert fit(Regressor(Flash()), batches(hot=[3])).precision_plugin.plan == STEM


def test_gradients_that_underflow_get_a_higher_loss_scale_and_no_fp32():
    class Tiny(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * 1e-12

    trainer = fit(Tiny(eps=1e-20), batches(40))
    assert (only_incident(trainer).cause, only_incident(trainer).action) == ("underflow", "rescaled")
    assert not trainer.precision_plugin.plan
    assert trainer.model.losses[-1] < trainer.model.losses[0] / 5


def test_a_hidden_overflow_that_starts_between_audits_is_caught_by_a_sample():
    class Late(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            self.middle[0].gain = 1e6 if batch_idx > 33 else 1.0

    class Gain(nn.Module):
        def forward(self, x):
            return x * self.gain

    model = Late(nn.Sequential(Gain(), Apply(lambda x: x.nan_to_num() / model.middle[0].gain)))
    incident = only_incident(fit(model, batches(63)))
    assert (incident.module, incident.cause) == ("middle.0", "overflow")


def test_a_running_statistic_in_a_plain_attribute_is_watched():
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
    assert only_incident(fit(model, loader, {"audit": False})).module == "middle"
    assert model.middle.power.isfinite()


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_the_users_own_check_for_nan_does_not_hide_a_fault():
    class Wary(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss if loss.isfinite() else None

    trainer = fit(Wary(), batches(hot=[5]))
    assert (only_incident(trainer).step, only_incident(trainer).module) == (5, "stem")
    assert count_updates(trainer) == [(8, 0)]
    assert is_finite(trainer.model)


def test_a_step_that_draws_from_an_iterator_is_still_repaired():
    assert fit(SecondLoader(), batches(hot=[3]), {"audit": False}).precision_plugin.plan == STEM


def test_lost_digits_are_blamed_on_the_layer_that_lost_them():
    model, loader = Regressor(), batches(12)
    loader.dataset.tensors[0].mul_(0.01).add_(48.8)
    incident = only_incident(fit(model, loader, {"init_scale": 1}))
    assert (incident.cause, incident.module) == ("rounding", "stem")


def test_the_model_is_left_as_it_was_found():
    model = Regressor()
    before = [set(vars(module)) for module in (model.stem, model.head)], list(model.state_dict())
    fit(model, batches(hot=[3]))
    assert ([set(vars(module)) for module in (model.stem, model.head)], list(model.state_dict())) == before
