"""Models for hand-written loops, and the same loop in stock PyTorch and under the guard."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from lightning_amp_guard import AmpGuard, cuda_numerics


class Net(nn.Module):
    """`hot` batches of `tests.models.batches` overflow its stem."""

    def __init__(self, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm, self.drop, self.head = (
            nn.Linear(8, 16),
            nn.BatchNorm1d(16),
            nn.Dropout(0.1),
            nn.Linear(16, 2),
        )
        nn.init.normal_(self.stem.weight, std=3.0)
        self.middle = middle or nn.Identity()
        self.seen = 0

    def forward(self, x):
        self.seen += len(x)
        return self.head(self.drop(self.middle(self.norm(self.stem(x)))))


def squared_error(model):
    return lambda batch: F.mse_loss(model(batch[0]), batch[1]) / 8


def split(batch, parts):
    return list(zip(*(tensor.chunk(parts) for tensor in batch), strict=True))


def left_behind(model, *optimizers):
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    return copy.deepcopy({"weights": model.state_dict(), "optimizers": states, "rng": torch.get_rng_state()})


def train(model, loader, *, parts=1, clip=None, fused=False, loss=squared_error, **options):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2, fused=fused)
    with AmpGuard(model, **options) as guard:
        results = []
        for batch in loader:
            results.append(guard.backward(loss(model), *split(batch, parts), optimizer=optimizer))
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return guard, results, left_behind(model, optimizer)


def train_stock(model, loader, *, parts=1, clip=None, fused=False, loss=squared_error, **options):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=fused)
    scaler = torch.amp.GradScaler("cpu", **options)
    with cuda_numerics():
        for batch in loader:
            stock_update(loss(model), split(batch, parts), optimizer, scaler, clip)
    return left_behind(model, optimizer)


def stock_update(function, batches, optimizer, scaler, clip=None):
    optimizer.zero_grad()
    for batch in batches:
        with torch.autocast("cpu", torch.float16):
            loss = function(batch)
        scaler.scale(loss / len(batches)).backward()
    scaler.unscale_(optimizer)
    if clip:
        nn.utils.clip_grad_norm_([weight for group in optimizer.param_groups for weight in group["params"]], clip)
    scaler.step(optimizer)
    scaler.update()


class Gan:
    """A WGAN with a gradient penalty. `wrap` is applied to both networks."""

    def __init__(self, in_critic=None, in_generator=None, wrap=lambda module: module):
        torch.manual_seed(0)
        generator = nn.Sequential(nn.Linear(8, 16), in_generator or nn.Identity(), nn.Tanh(), nn.Linear(16, 2))
        critic = nn.Sequential(nn.Linear(2, 16), in_critic or nn.Identity(), nn.Tanh(), nn.Linear(16, 1))
        self.bare = nn.ModuleDict({"generator": generator, "critic": critic})
        self.generator, self.critic = wrap(generator), wrap(critic)
        self.optimizers = [torch.optim.Adam(net.parameters(), 1e-2) for net in (critic, generator)]

    def critic_loss(self, batch):
        real, fake = batch[1], self.generator(batch[0]).detach()
        blend = torch.lerp(real, fake.float(), torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(blend).sum(), blend, create_graph=True)
        return self.critic(fake).mean() - self.critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    def generator_loss(self, batch):
        return -self.critic(self.generator(batch[0])).mean()

    def guard(self, **options):
        return AmpGuard({"generator": self.generator, "critic": self.critic}, **options)

    def train(self, loader, guard, parts=2):
        for batch in loader:
            guard.backward(self.critic_loss, *split(batch, parts), optimizer=self.optimizers[0])
            nn.utils.clip_grad_norm_(self.critic.parameters(), 1.0)
            self.optimizers[0].step()
            guard.backward(self.generator_loss, batch, optimizer=self.optimizers[1])
            self.optimizers[1].step()
        return left_behind(self.bare, *self.optimizers)

    def train_stock(self, loader, parts=2, **options):
        scalers = [torch.amp.GradScaler("cpu", **options) for _ in range(2)]
        with cuda_numerics():
            for batch in loader:
                stock_update(self.critic_loss, split(batch, parts), self.optimizers[0], scalers[0], 1.0)
                stock_update(self.generator_loss, [batch], self.optimizers[1], scalers[1])
        return left_behind(self.bare, *self.optimizers)


def updates(guard):
    """The (applied, skipped) updates of each optimizer."""
    tracks = guard.state_dict()["optimizers"].values()
    return [(count["applied"], count["skipped"]) for track in tracks for count in track["updates"]]


def scales(guard):
    return [track["scaler"]["scale"] for track in guard.state_dict()["optimizers"].values()]
