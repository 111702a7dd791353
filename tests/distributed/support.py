"""Models and helpers for the scenarios."""

import contextlib
import math

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_amp_guard import GuardedPrecision, cuda_numerics

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
SETTING = {"accelerator": "cpu", "max_epochs": 1, "use_distributed_sampler": False} | QUIET
SCALE = 1024.0
AUDITED = {"audit": True}
IN_BF16 = {"dtype": torch.bfloat16}
UNUSED = {"find_unused_parameters": True}
STATIC = {"static_graph": True}
LEFT, RIGHT, SIGNAL = slice(0, 4), slice(4, 8), 8


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size() if dist.is_initialized() else 2  # Or how many are about to be spawned.


def gather(value):
    values = [None] * size()
    dist.all_gather_object(values, value)
    return values


def batches(steps=6, *, left=(), right=(), nan=(), signal=(), as_rank=None):
    """This rank's data. Faults are (rank, step) pairs: `left` and `right` overflow the layers of those names."""
    own = rank() if as_rank is None else as_rank
    x = torch.randn(steps, 16, 9, generator=torch.Generator().manual_seed(own))
    x[..., SIGNAL] = 0
    y = x[..., :2] / 2
    y = y.clone()
    for faults, columns, factor in ((left, LEFT, 9000), (right, RIGHT, 9000), (nan, LEFT, math.nan)):
        for step in (step for where, step in faults if where == own):
            x[step, :, columns] *= factor
    for step in (step for where, step in signal if where == own):
        x[step, :, SIGNAL] = 1
    return DataLoader(TensorDataset(x.flatten(0, 1), y.flatten(0, 1)), batch_size=16)


class Middle(nn.Module):
    """A place for a scenario's own code, which is told whether the batch holds the signal."""

    def __init__(self, function=None):
        super().__init__()
        self.function = function

    def forward(self, x, signal):
        return x if self.function is None else self.function(x, signal)


class Net(L.LightningModule):
    """`extra(model, prediction)` runs at the end of every step, and what it returns is added to the loss."""

    def __init__(self, middle=None, extra=None, norm=nn.LayerNorm):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = nn.Linear(4, 16), nn.Linear(4, 16)
        for layer in (self.left, self.right):
            nn.init.normal_(layer.weight, std=3.0)
        self.norm = norm(16)
        self.hidden = nn.Linear(16, 16)
        self.middle = Middle(middle)
        self.head = nn.Linear(16, 2)
        self.extra = extra

    def forward(self, x):
        features = self.norm(self.left(x[:, LEFT]).float() + self.right(x[:, RIGHT]).float())
        return self.head(self.middle(self.hidden(features), bool(x[0, SIGNAL])))

    def loss(self, batch):
        prediction = self(batch[0])
        return F.mse_loss(prediction, batch[1]) + (self.extra(self, prediction) if self.extra else 0)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)


class Evaluated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class TwoOptimizers(Net):
    """The second optimizer trains `Net`, after the first has already stepped."""

    def __init__(self, *args, afterwards=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False
        self.first = nn.Linear(2, 2)
        self.afterwards = Middle(afterwards)

    def training_step(self, batch, batch_idx):
        losses = (lambda: self.first(batch[1]).float().square().mean(), lambda: self.loss(batch))
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.afterwards(batch[1] @ torch.eye(2), bool(batch[0][0, SIGNAL]))

    def configure_optimizers(self):
        rest = [weight for name, weight in self.named_parameters() if not name.startswith("first")]
        return torch.optim.SGD(self.first.parameters(), lr=0.02), torch.optim.SGD(rest, lr=0.02)


def talkative(model, prediction):
    """One of each way in which a step may talk to the other ranks. The gather is part of the backward pass too."""
    model.log("mean", prediction.float().mean(), on_step=True, on_epoch=True, sync_dist=True)
    everyone = model.all_gather(prediction.float(), sync_grads=True)
    count = torch.ones(())
    dist.all_reduce(count)
    assert model.trainer.strategy.broadcast("word") == "word"
    assert gather("word") == ["word", "word"]
    dist.barrier()
    return 0.01 * everyone.square().mean() / count


def normalises(x, signal):
    """With the signal, the squares overflow and the output is all zeros: wrong, but finite."""
    x = x * (1000 if signal else 1)
    return x / (x * x).mean(-1, keepdim=True).sqrt()


def cancels(x, signal):
    """With the signal, bf16 rounds all of `x` away."""
    return (x + 3000) - 3000 if signal else x


def mixes_dtypes(x, signal):
    """Raises under autocast and runs in fp32."""
    return torch.zeros(x.shape).index_add(0, torch.arange(len(x)), x) if signal else x


class _MixesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return mixes_dtypes(gradient, True)


def mixes_dtypes_in_backward(x, signal):
    return _MixesInBackward.apply(x) if signal else x


def has_a_bug(x, signal):
    if signal:
        raise KeyError("the user's own")
    return x


def guarded(options=None, ddp=None, **trainer_options):
    """Audits take most of a short run's time, so they are off unless a scenario passes `AUDITED`."""
    plugin = GuardedPrecision(**{"init_scale": SCALE, "audit": False} | (options or {}))
    return _trainer([plugin], ddp, trainer_options)


def _trainer(plugins, ddp, options):
    strategy = DDPStrategy(**ddp or {})
    return L.Trainer(**SETTING | {"devices": size(), "plugins": plugins, "strategy": strategy} | options)


def fit(model, loader, options=None, ddp=None, *, val=None, **trainer_options):
    trainer = guarded(options, ddp, **trainer_options)
    trainer.fit(model, loader, val)
    return trainer


def fit_plain(model, loader, ddp=None, *, scale=None, **trainer_options):
    """Train in fp32, in a stock `precision` or, given a loss scale, under 16-mixed."""
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))] if scale else []
    trainer = _trainer(plugins, ddp, trainer_options)
    with cuda_numerics() if scale or "precision" in trainer_options else contextlib.nullcontext():
        trainer.fit(model, loader)
    return trainer


def weights(trainer):
    getattr(trainer.lightning_module, "reshard", lambda: None)()  # FSDP2 leaves the root gathered after validation.
    named = trainer.lightning_module.named_parameters()
    return {name: (w.full_tensor() if hasattr(w, "full_tensor") else w).detach().clone() for name, w in named}


def updates(trainer):
    """The (applied, skipped) updates of each optimizer."""
    return [(count["applied"], count["skipped"]) for count in trainer.precision_plugin.state_dict()["updates"]]


def agreed(trainer):
    """Check that all ranks end with the same finite weights, plan, scale and incidents. Returns the incidents."""
    plugin = trainer.precision_plugin
    state = plugin.state_dict()
    shared = {key: state[key] for key in ("plan", "training_plan", "scaler", "incidents", "updates", "audit")}
    (ours, our_weights), *others = gather((shared | {"step": trainer.global_step}, weights(trainer)))
    for theirs, their_weights in others:
        assert repr(ours) == repr(theirs), (ours, theirs)
        torch.testing.assert_close(our_weights, their_weights, rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in our_weights.values())
    return plugin.incidents


def assert_repaired(trainer, module, where, *, like=None, cause="overflow"):
    """One incident, no update lost, and weights close to those of the fp32 run `like`."""
    incidents = agreed(trainer)
    story = "\n".join(map(str, incidents))
    assert [(incident.cause, incident.module, incident.repaired) for incident in incidents] == [
        (cause, module, True)
    ], story
    assert f"it arose on {where}" in story, story
    assert not any(skipped for _, skipped in updates(trainer)), updates(trainer)
    if like is not None:
        torch.testing.assert_close(weights(trainer), weights(like), rtol=0, atol=2e-3)
