"""Lightning hooks and manual steps that clip gradients while they carry the loss scale."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from lightning_amp_guard import AmpGuardError
from tests.hooks import CLIPPERS, SOUND, TOO_HIGH, Manual, Plain, assert_like_fp32, calling, clamp
from tests.models import assert_identical, batches, fit, fit_plain, guarded, only_incident, outcome


@pytest.mark.parametrize("clip", CLIPPERS.values(), ids=CLIPPERS)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_callback_that_clips_after_backward_gets_true_gradients(clip, accumulate):
    options = {"callbacks": [calling("on_after_backward", lambda _, model: clip(model))]}
    trainer = fit(Plain(), options=SOUND, accumulate_grad_batches=accumulate, **options)
    assert only_incident(trainer).headline == "step 0: clipping of scaled gradients in Watcher.on_after_backward()"
    assert_like_fp32(trainer, Plain(), accumulate_grad_batches=accumulate, callbacks=options["callbacks"][:1])


@pytest.mark.parametrize("clip", CLIPPERS.values(), ids=CLIPPERS)
def test_a_manual_step_that_clips_gets_true_gradients(clip):
    trainer = fit(Manual(clip), options=SOUND)
    assert (only_incident(trainer).op, only_incident(trainer).action) == ("Manual.training_step()", "rescaled")
    assert_like_fp32(trainer, Manual(clip))


class ClipsInBackward(Plain):
    def backward(self, loss):
        loss.backward()
        CLIPPERS["norm"](self)


class ClipsOnTheWeights(Plain):
    def on_train_start(self):
        for weight in self.parameters():
            weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))


@pytest.mark.parametrize(
    ("model", "hook"), [(ClipsInBackward, "backward()"), (ClipsOnTheWeights, "on_train_start.<lambda>()")]
)
def test_clipping_during_the_backward_pass_gets_true_gradients(model, hook):
    trainer = fit(model(), options=SOUND)
    assert only_incident(trainer).op == f"{model.__name__}.{hook}"
    assert_like_fp32(trainer, model())
    assert fit(model(), batches(12), TOO_HIGH).scaler.get_scale() < 2**18
    assert all(
        type(hook) is not functools.partial for hook in (trainer.model.net[0].bias._backward_hooks or {}).values()
    )


@pytest.mark.parametrize("manual", [False, True])
def test_clipping_by_value_hides_no_overflow(manual):
    model = Manual(CLIPPERS["value"]) if manual else Plain()
    hook = calling("on_after_backward", lambda _, model: manual or CLIPPERS["value"](model))
    trainer = fit(model, batches(12), TOO_HIGH, callbacks=[hook])
    assert only_incident(trainer).action == "rescaled"
    assert trainer.scaler.get_scale() < 2**18


@pytest.mark.parametrize("inside", [False, True])
def test_clipping_is_found_at_once_though_every_gradient_holds_an_inf(inside):
    model = Plain()
    model.net, model.loss = nn.Linear(8, 64, bias=False), lambda batch: model.net(batch[0]).float().square().sum() / 8
    if inside:
        model.net.weight.register_hook(clamp)
    hook = calling("on_after_backward", lambda _, model: inside or CLIPPERS["value"](model))
    trainer = fit(model, batches(4), {"init_scale": 2.0**17}, callbacks=[hook])
    assert (only_incident(trainer).action, only_incident(trainer).step <= 1) == ("rescaled", True)
    assert trainer.scaler.get_scale() < 2**17


def test_a_manual_step_that_clips_is_repaired_when_a_layer_overflows():
    def model():
        result = Manual(CLIPPERS["norm"])
        result.net[0].weight.data *= 10
        result.net[1] = nn.LayerNorm(16)
        return result

    trainer = fit(model(), batches(hot=[5]), SOUND)
    assert [incident.action for incident in trainer.precision_plugin.incidents] == ["rescaled", "promoted"]
    assert "net.0" in trainer.precision_plugin.plan


def test_a_resumed_run_goes_on_giving_true_gradients():
    fit(Manual(CLIPPERS["norm"]), options=SOUND).save_checkpoint("last.ckpt")
    trainer = fit(Manual(CLIPPERS["norm"]), options=SOUND, ckpt_path="last.ckpt", max_epochs=2)
    assert only_incident(trainer).step == 0
    assert_like_fp32(trainer, Manual(CLIPPERS["norm"]), max_epochs=2)


def test_clipping_is_only_reported_or_stops_the_run_if_asked():
    stock = outcome(fit_plain(Manual(CLIPPERS["norm"]), scaler=torch.amp.GradScaler("cpu", **SOUND)))
    with pytest.warns(UserWarning, match="clipping of scaled gradients"):
        assert_identical(outcome(fit(Manual(CLIPPERS["norm"]), options=SOUND | {"on_fault": "warn"})), stock)
    with pytest.raises(AmpGuardError, match="clipping of scaled gradients"):
        fit(Manual(CLIPPERS["norm"]), options=SOUND | {"on_fault": "raise"})


def test_clipping_that_allows_for_the_scale_is_dismissed():
    def clip(model):
        clip_grad_norm_(model.parameters(), 0.01 * model.trainer.scaler.get_scale())

    stock = fit_plain(Manual(clip), scaler=torch.amp.GradScaler("cpu", **SOUND))
    trainer = guarded(SOUND)
    trainer.fit(Manual(clip), batches())
    torch.testing.assert_close(trainer.model.state_dict(), stock.model.state_dict())
    assert not trainer.precision_plugin.incidents
    assert trainer.precision_plugin.state_dict()["dismissed"] == 1
