"""What the tests of code that reads gradients share."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.models import (
    batches,
    fit_plain,
)

TOO_HIGH = {"init_scale": 2.0**20}
SOUND = {"init_scale": 2.0**12}


class Body:
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))

    def loss(self, batch):
        return 4 * F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Plain(Body, L.LightningModule):
    pass


class Manual(Plain):
    """`between(model)` runs after the backward pass and before the update."""

    def __init__(self, between=lambda model: None):
        super().__init__()
        self.automatic_optimization, self.between = False, between

    def training_step(self, batch, batch_idx):
        self.toggle_optimizer(self.optimizers())
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch))
        self.between(self)
        self.optimizers().step()
        self.untoggle_optimizer(self.optimizers())
        return loss.detach()


def norm_of(model):
    return torch.nn.utils.get_total_norm([weight.grad for weight in model.net.parameters()])


def insists(model):
    clip_grad_norm_(model.parameters(), math.inf, error_if_nonfinite=True)


def calling(hook, function):
    """A callback whose `hook` calls `function(callback, model)`."""
    return type("Watcher", (L.Callback,), {hook: lambda self, trainer, model, *_: function(self, model)})()


def assert_like_fp32(trainer, reference, **options):
    wanted = fit_plain(reference, batches(), "32-true", **options).model.state_dict()
    torch.testing.assert_close(trainer.model.state_dict(), wanted, rtol=0, atol=2e-3)


CLIPPERS = {
    "norm": lambda model: clip_grad_norm_(model.parameters(), 0.5),
    "value": lambda model: clip_grad_value_(model.parameters(), 0.1),
    "one layer": lambda model: setattr(model.net[2].weight, "grad", model.net[2].weight.grad.clamp(-0.1, 0.1)),
}
