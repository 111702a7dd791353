"""What the tests of code that reads gradients share."""

import copy
import functools
import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

from tests.models import batches, fit_plain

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


def clamp(gradient):
    return None if gradient is None else gradient.clamp(-0.02, 0.02)


def limit_norm(gradient):
    return gradient * (0.05 / gradient.norm()).clamp(max=1)


def on_activations(limit):
    def register(module, inputs, output):
        if output.requires_grad:
            output.register_hook(limit)

    return lambda net: net[1].register_forward_hook(register)


def on_outputs(change):
    """`change` gets the hidden activations, and may return others."""
    return lambda net: net[1].register_forward_hook(lambda _, inputs, out: change(out) if out.requires_grad else None)


def limiting(limit):
    class Limit(torch.autograd.Function):
        @staticmethod
        def forward(ctx, unused, hidden):
            return hidden.clone()

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return None, limit(gradient)

    return lambda hidden: Limit.apply(0, hidden)


def on_node(hidden):
    hidden.grad_fn.register_hook(lambda inputs, outputs: tuple(map(clamp, inputs)))


def before_node(hidden):
    hidden.grad_fn.register_prehook(lambda outputs: tuple(map(limit_norm, outputs)))


def in_checkpoint(where):
    def change(net):
        INSIDE[where](net)
        net.forward = lambda x: checkpoint(net[1:], net[0](x), use_reentrant=True)

    return change


def after_accumulation(net):
    def clamp_in_place(weight):
        weight.grad.clamp_(-0.1, 0.1)

    for weight in net.parameters():
        weight.register_post_accumulate_grad_hook(clamp_in_place)


INSIDE = {
    "activation by value": on_activations(clamp),
    "activation by norm": on_activations(limit_norm),
    "activation, by a bare partial": on_activations(functools.partial(torch.clamp, min=-0.02, max=0.02)),
    "activation's node": on_outputs(on_node),
    "activation's node, before": on_outputs(before_node),
    "activation, in a function by value": on_outputs(limiting(clamp)),
    "activation, in a function by norm": on_outputs(limiting(limit_norm)),
    "activation in a checkpoint": in_checkpoint("activation by value"),
    "activation in a checkpoint, in a function": in_checkpoint("activation, in a function by value"),
    "module": lambda net: net[2].register_full_backward_hook(lambda _, inputs, outputs: tuple(map(clamp, inputs))),
    "module, before": lambda net: net[1].register_full_backward_pre_hook(lambda _, outputs: tuple(map(clamp, outputs))),
    "accumulated": after_accumulation,
    "partial": lambda net: net[0].weight.register_hook(functools.partial(torch.clamp, min=-0.02, max=0.02)),
}


def hooked(model, where):
    INSIDE[where](model.net)
    return model


def in_place(slow, fast, rate):
    for old, new in zip(slow, fast, strict=True):
        old.mul_(1 - rate).add_(new, alpha=rate)


def by_assignment(slow, fast, rate):
    for old, new in zip(slow, fast, strict=True):
        old.data = (rate * new + (1 - rate) * old.float()).to(old.dtype)


class Teacher(Plain):
    """The teacher lies a tenth from the student, and follows it in the method `where`."""

    def __init__(self, dtype, where="on_train_batch_end", update=in_place, rate=1e-3):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        torch._foreach_mul_(list(self.teacher.parameters()), 1.1)
        self.teacher.to(dtype)
        self.where, self.update, self.rate = where, update, rate

    @torch.no_grad()
    def follow(self, where):
        if where == self.where:
            self.update(list(self.teacher.parameters()), list(self.net.parameters()), self.rate)

    def training_step(self, batch, batch_idx):
        self.follow("training_step")
        return self.loss(batch) + F.mse_loss(self.net(batch[0]), self.teacher(batch[0]))

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.follow("optimizer_step")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.follow("on_train_batch_end")
        if batch_idx % 10 == 9:
            self.follow("every tenth")
