"""Hooks on weights, modules and activations, which get gradients that carry the loss scale."""

import functools
import itertools
import math

import torch

from tests.front_ends import in_turn
from tests.hooks import INSIDE, SOUND, TOO_HIGH, Plain, hooked, limiting, on_outputs
from tests.models import assert_identical, batches


def assert_near_fp32(run, fp32):
    torch.testing.assert_close(run.weights, fp32.weights, rtol=0, atol=2e-3)


@in_turn(("where", "accumulate"), itertools.product(INSIDE, [1, 2]))
def test_a_hook_that_clips_gets_true_gradients(front_end, where, accumulate):
    class Model(Plain):
        def training_step(self, batch, batch_idx):
            """A hook on activations shows in one update and is mended from the next, so the first has no gradient."""
            return self.loss(batch) * (batch_idx >= accumulate or "activation" not in where)

    run = front_end.train(hooked(Model(), where), options=SOUND, accumulate=accumulate)
    incident = run.incident
    assert (incident.action, incident.step) == ("rescaled", int("activation" in where))
    assert incident.op == "clamp()" if "partial" in where else "tests/hooks.py:" in incident.source
    assert_near_fp32(run, front_end.train_fp32(hooked(Model(), where), accumulate=accumulate))


@in_turn("where", list(INSIDE))
def test_it_hides_no_overflow_and_is_put_back(front_end, where):
    def check(batch_idx, guard):
        tables = (model.net[2]._backward_hooks, model.net[1]._backward_pre_hooks)
        assert not any(isinstance(hook, functools.partial) for table in tables for hook in table.values())

    run = front_end.train(model := hooked(Plain(), where), batches(12), TOO_HIGH, before_batch=check)
    assert run.incident.action == "rescaled"
    assert run.scale < 2**18


@in_turn("change", [lambda g: -0.003 * g, lambda g: g / g.abs().max() * g.abs().max()])
def test_a_function_whose_gradients_follow_the_scale_is_left_alone(front_end, change):
    def model():
        result = Plain()
        on_outputs(limiting(change))(result.net)
        return result

    run = front_end.train(model(), options=SOUND)
    assert not (run.incidents or run.dismissed)
    assert_identical(run.weights, front_end.train_stock(model(), options=SOUND).weights)


def test_a_penalty_keeps_its_own_gradients_which_carry_no_scale(front_end):
    class Penalized(Plain):
        def loss(self, batch):
            inputs = batch[0].clone().requires_grad_()
            (gradient,) = torch.autograd.grad(self.net(inputs).float().sum(), inputs, create_graph=True)
            return super().loss(batch) + (gradient.norm(dim=1) - 1).square().mean()

    run = front_end.train(hooked(Penalized(), "module"), options=SOUND)
    assert run.incident.action == "rescaled"
    assert_near_fp32(run, front_end.train_fp32(hooked(Penalized(), "module")))


def test_a_buffer_that_a_tensor_hook_spoils_is_put_back_while_the_scale_backs_off(front_end):
    def model():
        result = Plain()
        result.register_buffer("size", torch.ones(()))
        result.net[0].weight.register_hook(lambda gradient: result.size.lerp_(gradient.abs().mean(), 0.1).ndim or None)
        return result

    stock = front_end.train_stock(model(), options=TOO_HIGH)
    run = front_end.train(model(), options=TOO_HIGH)
    assert 1 < run.model.size < math.inf
    if front_end.name == "manual":  # By design, a manual step is redone at a lower scale where stock skips it.
        assert "redid it at a lower loss scale" in str(run.incident)
    else:
        assert torch.equal(run.model.net[0].weight, stock.model.net[0].weight)
    assert "size" in str(run.incident)
    assert not run.plan
