"""`diagnose` leaves everything as it was."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

from lightning_amp_guard import diagnose
from tests.diagnose.support import Net, batch
from tests.models import assert_identical


def everything(model, *more):
    tensors = [*model.parameters(), *model.buffers()]
    state = {
        "values": model.state_dict(),
        "gradients": [weight.grad for weight in model.parameters()],
        "addresses": [tensor.data_ptr() for tensor in tensors],
        "flags": [module.training for module in model.modules()] + [tensor.requires_grad for tensor in tensors],
        "attributes": [len(vars(module)) for module in model.modules()],
        "generators": [torch.get_rng_state(), hash(random.getstate()), hash(pickle.dumps(np.random.get_state()))],
    }
    return copy.deepcopy(state | {"more": more})


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(16), nn.Dropout(0.1)
        self.register_buffer("queue", torch.zeros(2048, 16))
        self.history, self.generator = [], torch.Generator()

    def forward(self, x):
        self.queue[:16] += x.detach()
        self.history.append(random.random() + np.random.rand() + torch.rand(1, generator=self.generator).item())
        return self.drop(self.norm(x))


@pytest.mark.parametrize("gain", [1, 1e5, torch.nan])
@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_the_model_the_batch_and_the_generators(gain, weights):
    model, outside = Net(Restless()).to(weights), torch.ones(2, requires_grad=True)
    model.head.eval()
    data = [tensor.nan_to_num(1.0) if index else tensor for index, tensor in enumerate(batch(gain))]
    model.head.weight.grad, outside.grad = torch.ones_like(model.head.weight), torch.ones(2)

    def step(data):
        model.train()
        data[1] *= 0.5
        return (model(data[0]) * outside - data[1]).square().mean()

    def state():
        return everything(model, data[1], outside.grad, model.middle.history, model.middle.generator.get_state())

    before = state()
    report = diagnose(model, step, data)
    assert_identical(state(), before)
    assert "not exact" not in str(report)
    assert report.sound != (gain is torch.nan)


def test_a_graph_of_the_callers_is_not_freed():
    encoder, model = nn.Linear(8, 8), Net()
    x, y = batch()
    features = encoder(x).tanh()
    assert diagnose(model, model.loss, (features, y)).sound
    assert encoder.weight.grad is None
    features.sum().backward()


def test_a_function_that_makes_its_own_backward_pass():
    def step(data):
        (loss := model.loss(data)).backward()
        return loss

    model = Net()
    assert not diagnose(model, step, batch()).incidents


def test_a_function_that_steps_an_optimizer_is_refused():
    def step(data):
        model.loss(data).backward()
        optimizer.step()

    model = Net()
    optimizer, before = torch.optim.Adam(model.parameters()), everything(model)
    with pytest.raises(ValueError, match="Have it return the loss"):
        diagnose(model, step, batch())
    assert_identical(everything(model), before)
    assert not optimizer.state


def test_an_interrupt():
    def step(data):
        model.loss(data)
        raise KeyboardInterrupt

    model = Net(Restless())
    before, backward = everything(model), torch.autograd.backward
    with pytest.raises(KeyboardInterrupt):
        diagnose(model, step, batch(), plan=["stem"])
    assert_identical(everything(model), before)
    assert torch.autograd.backward is backward
