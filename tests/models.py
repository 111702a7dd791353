"""Small models and helpers that many tests share."""

import contextlib
import copy
import itertools
import math

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_amp_guard import GuardedPrecision, cuda_numerics

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
BATCH = 16
BF16 = {"dtype": torch.bfloat16}


def batches(steps=8, *, hot=(), nan=(), width=8):
    """A regression task. `hot` batches overflow the first layer of `Regressor`; `nan` ones hold a NaN."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(steps, BATCH, width, generator=generator)
    y = x[..., :2] / 2 + 0.1 * torch.randn(steps, BATCH, 2, generator=generator)
    for step in hot:
        x[step] *= 8000
    for step in nan:
        x[step, 0, 0] = math.nan
    return DataLoader(TensorDataset(x.flatten(0, 1), y.flatten(0, 1)), batch_size=BATCH)


def start_of(program, steps):
    """The model of one of the scoreboard's programs, and its first batches."""
    model, loader = program.build()
    return model, DataLoader(list(itertools.islice(loader, steps)), batch_size=None)


class Regressor(L.LightningModule):
    """Keeps every kind of state that a rollback has to cover. `middle` goes between its layers."""

    def __init__(self, middle=None, optimizer=torch.optim.Adam, **optimizer_options):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(8, 16)
        nn.init.normal_(self.stem.weight, std=3.0)
        self.norm = nn.BatchNorm1d(16)
        self.middle = middle or nn.Identity()
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(16, 2)
        self.error = torchmetrics.MeanAbsoluteError()
        self.losses = []
        self.seen = 0
        self.optimizer_class, self.optimizer_options = optimizer, {"lr": 1e-2} | optimizer_options

    def forward(self, x):
        return self.head(self.drop(self.middle(self.norm(self.stem(x)))))

    def training_step(self, batch, batch_idx):
        x, y = batch
        y *= 0.5  # An edit in place, which a redo must not repeat.
        prediction = self(x)
        loss = F.mse_loss(prediction, y)
        self.error.update(prediction.detach().float(), y)
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.losses.append(loss.detach())
        self.seen += len(x)
        return loss / 8  # Small enough for the first loss scale.

    def configure_optimizers(self):
        return self.optimizer_class([p for p in self.parameters() if p.requires_grad], **self.optimizer_options)


class Evaluated(Regressor):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.mse_loss(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class Apply(nn.Module):
    """A module with no weights that applies a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def guarded(options=None, **trainer_options):
    plugin = GuardedPrecision(**options or {})
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, "plugins": [plugin]} | QUIET | trainer_options)


def fit(model, loader=None, options=None, *, val=None, ckpt_path=None, **trainer_options):
    trainer = guarded(options, **trainer_options)
    trainer.fit(model, loader or batches(), val, ckpt_path=ckpt_path)
    return trainer


def fit_plain(model, loader=None, precision="16-mixed", *, ckpt_path=None, scaler=None, **trainer_options):
    """Train under a stock precision. fp16 computes as on CUDA."""
    choice = {"precision": precision}
    if precision == "16-mixed":
        choice = {"plugins": [MixedPrecision(precision, "cpu", scaler)]}
    trainer = L.Trainer(**{"accelerator": "cpu", "max_epochs": 1} | choice | QUIET | trainer_options)
    with contextlib.nullcontext() if precision == "32-true" else cuda_numerics():
        trainer.fit(model, loader or batches(), ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    """All that a run leaves behind. Call it straight after the run, as it includes the RNG."""
    model = trainer.lightning_module
    state = {"weights": model.state_dict(), "rng": torch.get_rng_state(), "logged": dict(trainer.callback_metrics)}
    state |= {"optimizers": [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]}
    state |= {name: getattr(model, name) for name in ("losses", "seen") if hasattr(model, name)}
    state |= {"metric": model.error.metric_state} if hasattr(model, "error") else {}
    return copy.deepcopy(state | {"global_step": trainer.global_step})


def assert_identical(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def is_finite(model):
    return all(value.isfinite().all() for value in model.state_dict().values())


def only_incident(trainer):
    (incident,) = trainer.precision_plugin.incidents
    return incident


def count_updates(trainer):
    """The (applied, skipped) updates of each optimizer."""
    return [(count["applied"], count["skipped"]) for count in trainer.precision_plugin.state_dict()["updates"]]
