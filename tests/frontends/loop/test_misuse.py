"""Misuse of `AmpGuard` gets a clear error, and loses nothing."""

import gc

import pytest
import torch
from torch import nn

from lightning_amp_guard import AmpGuard
from tests.frontends.loop.support import Net, left_behind, squared_error
from tests.models import assert_identical, batches

(BATCH,) = batches(1)


@pytest.fixture
def loop():
    model = Net()
    with AmpGuard(model) as guard:
        yield model, torch.optim.Adam(model.parameters()), guard


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: None, r"returned no loss \(got None\)"),
        (lambda loss: {"error": loss}, r"no loss \(got a mapping with the keys \['error'\]"),
        (lambda loss: loss.item(), r"no loss \(got float\)"),
        (lambda loss: loss.expand(3), r"shape \(3,\); take its .mean\(\)"),
        (lambda loss: loss.detach(), "has no gradient"),
    ],
)
def test_a_function_that_returns_no_loss(loop, result, message):
    model, optimizer, guard = loop
    before = left_behind(model, optimizer)
    with pytest.raises(ValueError, match=message):
        guard.backward(lambda batch: result(squared_error(model)(batch)), BATCH, optimizer=optimizer)
    assert_identical(left_behind(model, optimizer), before)
    assert guard.backward(squared_error(model), BATCH, optimizer=optimizer).ok
    assert not guard.incidents


def test_an_optimizer_with_weights_outside_the_modules(loop):
    model, optimizer, guard = loop
    guard.backward(squared_error(model), BATCH, optimizer=optimizer)
    optimizer.step()
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3, 5))]})
    with pytest.raises(ValueError, match=r"1 weight outside the guarded modules, the first of shape \(3, 5\)"):
        guard.backward(squared_error(model), BATCH, optimizer=optimizer)
    assert model.head.weight.grad is not None


def test_a_graph_from_outside_the_call(loop):
    model, optimizer, guard = loop
    features = model.stem(BATCH[0])
    with pytest.raises(ValueError, match=r"An argument of shape \(16, 16\) has an autograd graph from outside.*detach"):
        guard.backward(lambda batch: model.head(batch["x"]).mean(), {"x": features}, optimizer=optimizer)
    with pytest.raises(ValueError, match="reads 'features', which has an autograd graph from outside"):
        guard.backward(lambda: model.head(features).mean(), optimizer=optimizer)
    assert guard.backward(lambda: model.head(features.detach()).float().mean() / 1e3, optimizer=optimizer).ok
    features.sum().backward()  # Its graph is still whole.


def test_a_second_backward_before_the_step(loop):
    model, optimizer, guard = loop
    guard.backward(squared_error(model), BATCH, optimizer=optimizer)
    gradient = model.head.weight.grad.clone()
    with pytest.raises(ValueError, match=r"has not stepped since.*pass all micro-batches to one call"):
        guard.backward(squared_error(model), BATCH, optimizer=optimizer)
    assert torch.equal(model.head.weight.grad, gradient)
    optimizer.zero_grad(set_to_none=False)
    assert guard.backward(squared_error(model), BATCH, optimizer=optimizer).ok


def test_optimizers_that_share_a_weight(loop):
    model, optimizer, guard = loop
    with pytest.raises(ValueError, match="share a weight"):
        guard.backward(squared_error(model), BATCH, optimizer=[optimizer, torch.optim.SGD(model.head.parameters())])


def test_use_after_close(loop):
    model, optimizer, guard = loop
    guard.close()
    for call in (lambda: guard.backward(squared_error(model), BATCH, optimizer=optimizer), lambda: guard.run(model)):
        with pytest.raises(ValueError, match="has been closed"):
            call()
    assert guard.state_dict()["incidents"] == []


def test_a_loss_in_place_of_its_function_and_a_nested_call(loop):
    model, optimizer, guard = loop
    with pytest.raises(TypeError, match="not its result"):
        guard.backward(squared_error(model)(BATCH), optimizer=optimizer)
    with pytest.raises(ValueError, match="from inside a guarded function"):
        guard.backward(lambda: guard.run(model, BATCH[0]).sum(), optimizer=optimizer)
    with pytest.raises(TypeError, match=r"must be a torch\.optim\.Optimizer"):
        guard.backward(squared_error(model), BATCH, optimizer=model)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ([Net()], {}, "an nn.Module, or a dict of them"),
        ({"a.b": Net()}, {}, "names with no dot"),
        (Net(), {"alow_bf16": True}, "unexpected keyword argument 'alow_bf16'. Did you mean 'allow_bf16'"),
        (Net(), {"patience": 0}, "1 or more"),
        (Net(), {"plan": ["stme"]}, "Did you mean 'stem'"),
        (Net(), {"fabric": True}, "must be the Fabric"),
        (Net().to("meta"), {}, "is on meta"),
    ],
)
def test_arguments_are_checked_at_construction(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AmpGuard(model, **options)


def test_a_guard_that_is_never_closed_lets_go_when_it_is_dropped():
    def emulating():
        with torch.autocast("cpu", torch.float16):
            return torch.ones(1).half().exp().dtype == torch.float32

    model = Net()
    guard, optimizer = AmpGuard(model), torch.optim.SGD(model.parameters())
    guard.backward(squared_error(model), BATCH, optimizer=optimizer)
    assert emulating()
    del guard
    gc.collect()
    assert not emulating() and not optimizer._optimizer_step_pre_hooks
