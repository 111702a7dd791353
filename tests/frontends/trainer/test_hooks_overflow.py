"""Code that reads gradients, and meets routine overflows."""

import collections
import itertools
import math
import statistics

import lightning as L
import pytest
import pytorch_lightning as legacy
import torch
from torch.nn.utils import clip_grad_norm_

from lightning_amp_guard import GuardedPrecision
from tests.hooks import CLIPPERS, SOUND, TOO_HIGH, Body, Manual, Plain, assert_like_fp32, calling, insists, norm_of
from tests.models import (
    QUIET,
    assert_identical,
    batches,
    count_updates,
    fit,
    fit_plain,
    is_finite,
    only_incident,
    outcome,
)


class RunningNorm(L.Callback):
    def __init__(self):
        self.mean, self.count = None, 0

    def observe(self, trainer, model, *_):
        self.count += 1
        norm = norm_of(model).item()
        self.mean = norm if self.mean is None else self.mean + (norm - self.mean) / self.count


@pytest.mark.parametrize("model", [Plain, Manual])
@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step", "on_train_batch_end"])
def test_a_statistic_leaves_out_the_steps_that_overflowed(hook, model):
    watcher = type("Watcher", (RunningNorm,), {hook: RunningNorm.observe})()
    trainer = fit(model(), options=TOO_HIGH, callbacks=[watcher])
    ((applied, skipped),), incident = count_updates(trainer), only_incident(trainer)
    assert math.isfinite(watcher.mean)
    assert (watcher.count, incident.count) == (applied, skipped)
    assert incident.headline == f"step 0: fp16 overflow in Watcher.{hook}()"
    assert "Watcher.mean" in str(incident)
    assert not trainer.precision_plugin.plan


def test_a_statistic_may_be_taken_after_the_update_in_optimizer_step():
    class Measuring(Plain):
        total = 0.0

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure)
            self.total += norm_of(self).item()

    stock = outcome(fit_plain(Measuring(), scaler=torch.amp.GradScaler("cpu", **TOO_HIGH)))
    trainer = fit(Measuring(), options=TOO_HIGH)
    assert_identical(outcome(trainer), stock)
    assert 0 < trainer.model.total < math.inf


def test_a_clipper_with_a_history_trains_as_one_that_checks():
    class AutoClip(Plain):
        def __init__(self, checks):
            super().__init__()
            self.checks, self.history = checks, collections.deque(maxlen=50)

        def configure_gradient_clipping(self, *_, **__):
            if not self.checks or norm_of(self).isfinite():
                self.history.append(norm_of(self).item())
                clip_grad_norm_(self.parameters(), statistics.fmean(self.history))

    checking = outcome(fit_plain(AutoClip(True), scaler=torch.amp.GradScaler("cpu", **TOO_HIGH)))
    trainer = fit(AutoClip(False), options=TOO_HIGH)
    assert_identical(outcome(trainer), checking)
    assert "history" in str(only_incident(trainer))


def test_a_hook_that_moves_weights_along_gradients_writes_no_nan():
    @torch.no_grad()
    def descend(_, model):
        for weight in model.parameters():
            weight.data = weight.data - 1e-3 * weight.grad.sign() * weight.grad.abs().sqrt()

    trainer = fit(Plain(), options=TOO_HIGH, callbacks=[calling("on_before_optimizer_step", descend)])
    assert is_finite(trainer.model)
    assert "net.2.weight" in str(only_incident(trainer))


class Amplifies(Plain):
    average = None

    def on_before_optimizer_step(self, optimizer):
        gradient = self.net[2].weight.grad
        self.average = gradient.clone() if self.average is None else 0.9 * self.average + 0.1 * gradient
        gradient += self.average


class AdaptsItsRate(Plain):
    def on_before_optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.99 + 0.01 * norm_of(self).item()


class SharpensInTheUpdate(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        weights, norm = [weight.data for weight in self.parameters()], norm_of(self)
        moves = [0.05 * weight.grad / norm for weight in self.parameters()]
        torch._foreach_add_(weights, moves)
        optimizer.step(closure=lambda: (closure(), torch._foreach_sub_(weights, moves))[0])


@pytest.mark.parametrize("model", [Amplifies, AdaptsItsRate, SharpensInTheUpdate])
def test_no_overflow_reaches_the_weights_by_a_detour(model):
    trainer = fit(model(), options=TOO_HIGH)
    ((applied, skipped),) = count_updates(trainer)
    assert is_finite(trainer.model)
    assert applied > 0
    assert only_incident(trainer).count == skipped


def test_the_epochs_mean_of_a_logged_norm_leaves_out_overflows():
    log = calling("on_before_optimizer_step", lambda _, model: model.log("norm", norm_of(model), on_epoch=True))
    assert fit(Plain(), options=TOO_HIGH, callbacks=[log]).callback_metrics["norm_epoch"].isfinite()


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step", "on_train_batch_end"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_check_for_finite_gradients_does_not_end_the_run(hook, accumulate):
    options = {"accumulate_grad_batches": accumulate}
    check = calling(hook, lambda _, model: norm_of(model).isfinite() or insists(model))
    stock = outcome(fit_plain(Plain(), batches(12), scaler=torch.amp.GradScaler("cpu", **TOO_HIGH), **options))
    trainer = fit(Plain(), batches(12), TOO_HIGH, callbacks=[check], **options)
    assert_identical(outcome(trainer), stock)
    assert "non-finite" in str(only_incident(trainer))


def test_a_check_may_raise_an_exception_of_its_own():
    class DivergedError(Exception):
        pass

    def check(_, model):
        if not norm_of(model).isfinite():
            raise DivergedError("NaN in the gradients")

    trainer = fit(Plain(), options=TOO_HIGH, callbacks=[calling("on_after_backward", check)])
    assert "DivergedError" in str(only_incident(trainer))
    assert not trainer.precision_plugin.plan


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_a_norm_that_is_handed_to_a_later_hook_is_left_as_in_stock(hook):
    class Logs(L.Callback):
        def measure(self, trainer, model, *_):
            self.latest_norm = norm_of(model).item()

        def on_train_batch_end(self, trainer, model, *_):
            seen.append(self.latest_norm)

    seen = []
    trainer = fit(Plain(), options=TOO_HIGH, callbacks=[type("Watcher", (Logs,), {hook: Logs.measure})()])
    ((applied, skipped),) = count_updates(trainer)
    assert list(map(math.isfinite, seen)) == [False] * skipped + [True] * applied
    assert not trainer.precision_plugin.incidents


def test_a_later_hook_may_miss_what_an_undone_call_would_have_stored():
    class Watcher(RunningNorm):
        on_before_optimizer_step = RunningNorm.observe

        def on_train_batch_end(self, trainer, model, *_):
            model.log("mean", self.mean)  # It refuses None.

    trainer = fit(Plain(), options=TOO_HIGH, callbacks=[Watcher()])
    assert trainer.callback_metrics["mean"].isfinite()


def test_the_check_still_raises_for_bad_data():
    check = calling("on_before_optimizer_step", lambda _, model: insists(model))
    with pytest.raises(RuntimeError, match="non-finite"):
        fit(Plain(), batches(nan=[2]), SOUND, callbacks=[check])


def test_bad_data_spoils_no_statistic_and_keeps_its_own_verdict():
    class Watcher(RunningNorm):
        on_before_optimizer_step, total = RunningNorm.observe, 0.0

        def on_train_batch_end(self, trainer, model, outputs, *_):
            self.total += outputs["loss"].item()

    trainer = fit(Plain(), batches(nan=[2]), SOUND, callbacks=[watcher := Watcher()])
    assert only_incident(trainer).cause == "data"
    assert math.isfinite(watcher.mean)
    assert math.isnan(watcher.total)


def test_an_unrelated_error_on_a_skipped_step_goes_up():
    def stop(*_):
        raise RuntimeError("the disk is full")

    with pytest.raises(RuntimeError, match="disk"):
        fit(Plain(), batches(1), TOO_HIGH, callbacks=[calling("on_train_batch_end", stop)])


def test_a_manual_step_that_checks_its_gradients_is_redone_at_a_lower_scale():
    trainer = fit(Manual(insists), options=TOO_HIGH)
    assert (only_incident(trainer).op, count_updates(trainer)) == ("Manual.training_step()", [(8, 0)])
    assert trainer.global_step == 8
    assert_like_fp32(trainer, Manual(insists))


def test_a_manual_step_that_checks_its_gradients_raises_for_bad_data():
    with pytest.raises(RuntimeError, match="non-finite"):
        fit(Manual(insists), batches(nan=[2]), SOUND)


def test_a_statistic_in_a_manual_step_stays_finite():
    def track(model):
        model.typical = 0.9 * getattr(model, "typical", 0.0) + 0.1 * norm_of(model).item()

    trainer = fit(Manual(track), options=TOO_HIGH)
    assert math.isfinite(trainer.model.typical)
    assert "typical" in str(only_incident(trainer))


class Sharpness(Manual):
    """Keeps the old weights and assigns them back, and returns the second loss."""

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        norm, old = norm_of(self), [weight.data.clone() for weight in self.parameters()]
        for weight in self.parameters():
            weight.data.add_(0.05 * weight.grad / norm)
        torch.clear_autocast_cache()  # Under older Lightning the second pass would use the old weights' casts.
        self.zero_grad()
        self.manual_backward(loss := self.loss(batch))
        for weight, values in zip(self.parameters(), old, strict=True):
            weight.data = values
        self.optimizers().step()
        self.zero_grad()
        self.log("loss", loss, on_step=False, on_epoch=True)


def test_a_sharpness_aware_step_trains_as_in_fp32():
    trainer = fit(Sharpness(), options=TOO_HIGH)
    assert only_incident(trainer).op == "Sharpness.training_step()"
    assert not trainer.precision_plugin.plan
    assert trainer.callback_metrics["loss"].isfinite()
    assert_like_fp32(trainer, Sharpness())


def test_a_sharpness_aware_step_that_begins_late_is_undone_too():
    class Late(Sharpness):
        def training_step(self, batch, batch_idx):
            (Sharpness if batch_idx > 9 else Manual).training_step(self, batch, batch_idx)
            self.zero_grad()

    trainer = fit(Late(), batches(18), SOUND | {"growth_factor": 256.0, "growth_interval": 14})
    assert only_incident(trainer).step == 14
    assert is_finite(trainer.model)


def test_the_other_namespace_is_guarded_too():
    class Model(Body, legacy.LightningModule):
        def on_after_backward(self):
            CLIPPERS["norm"](self)

    class Check(legacy.Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            insists(model)

    plugin = GuardedPrecision(**TOO_HIGH)
    trainer = legacy.Trainer(accelerator="cpu", max_epochs=1, plugins=[plugin], callbacks=[Check()], **QUIET)
    trainer.fit(Model(), batches())
    assert [incident.op for incident in plugin.incidents] == [
        "Check.on_before_optimizer_step()",
        "Model.on_after_backward()",
    ]


def record(watcher, model):
    watcher.last = norm_of(model).item()
    watcher.norms.append(watcher.last)
    model.log("norm", watcher.last)


def unscale_and_clip(_, model):
    model.trainer.scaler.unscale_(model.trainer.optimizers[0])
    clip_grad_norm_(model.parameters(), 0.01)


HEALTHY = {
    "a record": ("on_before_optimizer_step", record),
    "a record of scaled norms": ("on_after_backward", record),
    "a mask": ("on_after_backward", lambda _, model: model.net[0].weight.grad[::2].zero_()),
    "a constant factor": ("on_after_backward", lambda _, model: model.net[0].weight.grad.mul_(0.01)),
    "clipping in time": ("on_before_optimizer_step", lambda _, model: clip_grad_norm_(model.parameters(), 0.01)),
}


@pytest.mark.parametrize("model", [Plain, Manual])
@pytest.mark.parametrize(("hook", "function"), HEALTHY.values(), ids=HEALTHY)
def test_a_sound_hook_is_called_as_in_stock(hook, function, model):
    def run(train):
        calls = itertools.count()
        watcher = calling(hook, lambda *arguments: (next(calls), function(*arguments)))
        watcher.norms = []
        trainer = train(model(), callbacks=[watcher])
        assert hook not in vars(watcher)
        return trainer, outcome(trainer), (next(calls), repr(watcher.norms))

    _, stock, stock_calls = run(lambda *a, **k: fit_plain(*a, scaler=torch.amp.GradScaler("cpu", **TOO_HIGH), **k))
    trainer, ours, calls = run(lambda *a, **k: fit(*a, options=TOO_HIGH, **k))
    assert_identical(ours, stock)
    assert calls == stock_calls
    assert not trainer.precision_plugin.incidents
