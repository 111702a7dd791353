"""Code that clips gradients while they carry the loss scale."""

import functools

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from lightning_amp_guard import AmpGuard, AmpGuardError
from tests.hooks import CLIPPERS, SOUND, TOO_HIGH, Manual, Plain, assert_like_fp32, calling
from tests.models import (
    assert_identical,
    batches,
    fit,
    fit_plain,
    guarded,
    only_incident,
    outcome,
)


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


def test_a_mask_on_the_weights_equals_stock():
    class Masked(Plain):
        def on_train_start(self):
            self.net[0].weight.register_hook(lambda gradient: gradient * (torch.arange(8) % 2))

    stock = outcome(fit_plain(Masked()))
    assert_identical(outcome(trainer := fit(Masked())), stock)
    assert not trainer.precision_plugin.incidents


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


def test_a_hook_that_only_replaces_inf_equals_stock():
    def build():
        model = Plain()
        for weight in model.parameters():
            weight.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
        return model

    trainer = fit(build(), options=TOO_HIGH)
    assert_identical(outcome(trainer), outcome(fit_plain(build(), scaler=torch.amp.GradScaler("cpu", **TOO_HIGH))))
    assert not trainer.precision_plugin.incidents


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


def clamp(gradient):
    return None if gradient is None else gradient.clamp(-0.02, 0.02)


def limit_norm(gradient):
    return gradient * (0.05 / gradient.norm()).clamp(max=1)


def on_activations(limit):
    def register(module, inputs, output):
        if output.requires_grad:
            output.register_hook(limit)

    return lambda net: net[1].register_forward_hook(register)


def after_accumulation(net):
    def clamp_in_place(weight):
        weight.grad.clamp_(-0.1, 0.1)

    for weight in net.parameters():
        weight.register_post_accumulate_grad_hook(clamp_in_place)


INSIDE = {
    "activation by value": on_activations(clamp),
    "activation by norm": on_activations(limit_norm),
    "module": lambda net: net[2].register_full_backward_hook(lambda _, inputs, outputs: tuple(map(clamp, inputs))),
    "module, before": lambda net: net[1].register_full_backward_pre_hook(lambda _, outputs: tuple(map(clamp, outputs))),
    "accumulated": after_accumulation,
    "partial": lambda net: net[0].weight.register_hook(functools.partial(torch.clamp, min=-0.02, max=0.02)),
}


def hooked(model, where):
    INSIDE[where](model.net)
    return model


@pytest.mark.parametrize("where", INSIDE)
@pytest.mark.parametrize(("model", "accumulate"), [(Plain, 1), (Plain, 2), (Manual, 1)])
def test_a_hook_inside_the_backward_pass_gets_true_gradients(where, model, accumulate):
    def build():
        """A hook on activations shows in one step and is mended from the next, so the first has no gradient."""
        result = hooked(model(), where)
        result.loss = lambda batch, loss=result.loss: (
            loss(batch) * (result.global_step > 0 or "activation" not in where)
        )
        return result

    trainer = fit(build(), options=SOUND, accumulate_grad_batches=accumulate)
    incident = only_incident(trainer)
    assert (incident.action, incident.step) == ("rescaled", int("activation" in where))
    assert incident.op == "clamp()" if where == "partial" else "test_hooks_clipping.py:" in incident.source
    assert_like_fp32(trainer, build(), accumulate_grad_batches=accumulate)


@pytest.mark.parametrize("where", INSIDE)
def test_a_hook_inside_the_backward_pass_hides_no_overflow_and_is_put_back(where):
    class Pickling(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            tables = (model.net[2]._backward_hooks, model.net[1]._backward_pre_hooks)
            assert not any(isinstance(hook, functools.partial) for table in tables for hook in table.values())

    trainer = fit(hooked(Plain(), where), batches(12), TOO_HIGH, callbacks=[Pickling()])
    assert only_incident(trainer).action == "rescaled"
    assert trainer.scaler.get_scale() < 2**18


def test_a_penalty_keeps_its_own_gradients_which_carry_no_scale():
    class Penalized(Plain):
        def loss(self, batch):
            inputs = batch[0].clone().requires_grad_()
            (gradient,) = torch.autograd.grad(self.net(inputs).float().sum(), inputs, create_graph=True)
            return super().loss(batch) + (gradient.norm(dim=1) - 1).square().mean()

    trainer = fit(hooked(Penalized(), "module"), options=SOUND)
    assert only_incident(trainer).action == "rescaled"
    assert_like_fp32(trainer, hooked(Penalized(), "module"))


def test_a_hook_that_multiplies_by_a_constant_is_no_suspect():
    model = Plain()
    model.net[2].register_full_backward_hook(lambda _, inputs, outputs: (0.01 * inputs[0],))
    assert fit(model, options=SOUND).precision_plugin.state_dict()["dismissed"] == 0


def test_a_hook_that_only_measures_activations_equals_stock():
    def build():
        model = Plain()
        model.norms = []
        on_activations(lambda gradient: model.norms.append(gradient.norm().item()))(model.net)
        return model

    trainer, stock = fit(build()), fit_plain(build())
    assert_identical(outcome(trainer), outcome(stock))
    assert trainer.model.norms == stock.model.norms
    assert not trainer.precision_plugin.incidents


@pytest.mark.parametrize("where", INSIDE)
def test_a_hook_gets_true_gradients_in_a_loop_of_ones_own(where):
    model, reference = hooked(Plain(), where), hooked(Plain(), where)
    optimizer = model.configure_optimizers()
    with AmpGuard(model, **SOUND) as guard:
        for batch in batches(3):
            guard.backward(model.loss, batch, optimizer=optimizer)
            reference.load_state_dict(model.state_dict())
            optimizer.step()
    reference.loss(batch).backward()
    assert [incident.action for incident in guard.incidents] == ["rescaled"]
    ours, wanted = ([weight.grad for weight in one.parameters()] for one in (model, reference))
    torch.testing.assert_close(ours, wanted, rtol=0.02, atol=1e-3)
