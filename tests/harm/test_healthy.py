"""Do no harm: a healthy run equals 16-mixed bit for bit."""

import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_amp_guard._rollback import snapshot
from lightning_amp_guard._tracing.shadows import Shadows
from tests.models import QUIET, Apply, Regressor, assert_identical, batches, fit, fit_plain, outcome

CALLS = []


def assert_equals_stock(build, loader=batches, options=None, **trainer_options):
    random.seed(0)
    np.random.seed(0)
    stock = outcome(fit_plain(build(), loader(), **trainer_options)), random.random(), np.random.randn()
    random.seed(0)
    np.random.seed(0)
    trainer = fit(build(), loader(), options, **trainer_options)
    assert_identical((outcome(trainer), random.random(), np.random.randn()), stock)
    assert not trainer.precision_plugin.incidents
    assert not trainer.precision_plugin.plan
    return trainer


@pytest.mark.parametrize(
    "trainer_options",
    [
        {},
        {"accumulate_grad_batches": 3},
        {"gradient_clip_val": 0.01},
        {"gradient_clip_val": 0.001, "gradient_clip_algorithm": "value"},
        {"max_epochs": 3},
    ],
    ids=str,
)
def test_trainer_options(trainer_options):
    assert_equals_stock(Regressor, **trainer_options)


def test_fused_optimizer():
    assert_equals_stock(lambda: Regressor(fused=True))


def test_fused_optimizer_clips_like_an_unfused_one():
    fused, unfused = (
        fit(Regressor(optimizer=torch.optim.SGD, lr=1.0, fused=fused), gradient_clip_val=0.01)
        for fused in (True, False)
    )
    unclipped = fit(Regressor(optimizer=torch.optim.SGD, lr=1.0, fused=True))
    torch.testing.assert_close(fused.model.head.weight, unfused.model.head.weight, rtol=0, atol=1e-4)
    assert not torch.allclose(fused.model.head.weight, unclipped.model.head.weight, atol=1e-2)


@pytest.mark.filterwarnings("ignore:.*the loss scale has collapsed")
@pytest.mark.parametrize("weight", [1e3, 3e6], ids=["down to a usual scale", "down to a scale below 1"])
def test_the_search_for_a_loss_scale_is_left_alone(weight):
    class Summed(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * weight

    trainer = assert_equals_stock(Summed, lambda: batches(30))
    assert trainer.scaler.get_scale() <= 2**16 / weight * 32


class Noisy(nn.Module):
    """Draws from every generator there is, in the dtype of its input."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)
        self.numpy = np.random.default_rng(1)

    def forward(self, x):
        shift = random.random() + np.random.randn() + self.numpy.random() + torch.rand((), generator=self.generator)
        return x + 2 * torch.randn_like(x) + 0.1 * shift


class MomentumTeacher(nn.Module):
    """Writes to its own frozen weights in every step, through `.data`."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(16, 16), nn.Linear(16, 16).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(2048, 16))

    def forward(self, x):
        self.teacher.weight.data = 0.9 * self.teacher.weight.data + 0.1 * self.student.weight.data
        self.queue.data.copy_(self.queue.roll(len(x), 0))
        self.queue[: len(x)] = x.detach()
        return self.student(x) + self.teacher(x) + self.queue.mean(0)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 1, 8, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.layer(x.view(-1, 4, 4), nn.Transformer.generate_square_subsequent_mask(4)).flatten(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 4, 4))[0].flatten(1)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.reentrant = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5)), reentrant

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


class Observer(nn.Module):
    """Holds buffers that start at infinity, one that is expanded, and one that appears on first use."""

    def __init__(self):
        super().__init__()
        self.register_buffer("low", torch.full((17,), torch.inf))
        self.register_buffer("ones", torch.ones(1).expand(16))

    def forward(self, x):
        self.low = torch.minimum(self.low, F.pad(x.detach().float().amin(0), (0, 1), value=torch.inf))
        if not hasattr(self, "mask"):
            self.register_buffer("mask", torch.full((16, 16), -torch.inf).triu(1))
        return (x @ x.T / 4 + self.mask).softmax(-1) @ x * self.ones


class Prototypes(nn.Module):
    """Keeps state in a NumPy array and in tensors within a list."""

    def __init__(self):
        super().__init__()
        self.visits = np.zeros(1)
        self.centres = [torch.zeros(16), torch.zeros(16)]

    def forward(self, x):
        self.visits += 1
        self.centres[0].lerp_(x.detach().float().mean(0), 0.5)
        return x + self.centres[0] + self.visits.item() / 10


MIDDLES = {
    "arrays and lists": Prototypes,
    "saturated gate": lambda: nn.Sequential(nn.Linear(16, 16), Apply(lambda x: (x / 8 + 12).sigmoid())),
    "noise": Noisy,
    "momentum teacher": MomentumTeacher,
    "attention dropout": Attending,
    "rnn dropout": Recurrent,
    "reentrant checkpoint": lambda: Checkpointed(True),
    "checkpoint": lambda: Checkpointed(False),
    "odd buffers": Observer,
    "lazy": lambda: nn.LazyLinear(16),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    "harmless overflow": lambda: Apply(lambda x: (x + torch.tensor([0.0, -1e9] * 8).to(x.dtype)).softmax(-1)),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_audits_leave_no_trace(name):
    def build():
        torch.manual_seed(1)
        return Regressor(MIDDLES[name]())

    assert_equals_stock(build)


def test_audits_do_not_advance_a_scheduler_that_the_step_drives():
    class Scheduling(Regressor):
        def training_step(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.8
            return super().training_step(batch, batch_idx)

    assert_equals_stock(Scheduling)


class SecondLoader(Regressor):
    def on_train_start(self):
        self.unlabelled = iter(batches(12))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.head(next(self.unlabelled)[0].repeat(1, 2)).mean() / 8


def test_audits_take_nothing_from_an_iterator():
    assert_equals_stock(SecondLoader)


def test_a_statistic_that_is_nan_on_purpose_is_left_alone():
    class Recall(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("recall", torch.zeros(2), persistent=False)

        def forward(self, x):
            self.recall = torch.tensor([1.0, 0.0]) / torch.tensor([1.0, float(self.seen < 40)])
            return super().forward(x)

    assert assert_equals_stock(Recall).model.recall[1].isnan()


def test_audits_do_not_append_to_a_global_list():
    class Appending(Regressor):
        def training_step(self, batch, batch_idx):
            CALLS.append(batch_idx)
            return super().training_step(batch, batch_idx)

    CALLS.clear()
    fit(Appending())
    assert list(range(8)) == CALLS


def test_a_network_that_amplifies_rounding_raises_no_alarm():
    def build():
        torch.manual_seed(0)
        layers = [layer for _ in range(30) for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())]
        return Regressor(nn.Sequential(*layers))

    assert_equals_stock(build, lambda: batches(20))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_step_that_returns_none_makes_no_update():
    class Skipping(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx % 3 == 1 else loss

    assert_equals_stock(Skipping)


def test_a_healthy_step_that_would_not_fit_in_fp32_is_never_run_so():
    def needs_more_in_fp32(x):
        if x.dtype == torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    assert_equals_stock(lambda: Regressor(Apply(needs_more_in_fp32)))


@pytest.mark.parametrize(
    ("owner", "method"), [(snapshot.Snapshot, "__init__"), (Shadows, "__init__"), (Shadows, "read")]
)
def test_a_fault_in_the_guard_does_not_end_the_run(owner, method, monkeypatch):
    monkeypatch.setattr(owner, method, lambda *args, **kwargs: 1 / 0)
    with pytest.warns(UserWarning, match="amp-guard"):
        assert_equals_stock(Regressor)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true", None])
def test_other_precisions_are_as_before(precision):
    trainer = L.Trainer(accelerator="cpu", precision=precision, max_epochs=1, **QUIET)
    trainer.fit(Regressor(), batches(2))
    assert type(trainer.precision_plugin).__module__.startswith("lightning.pytorch")
    assert trainer.callbacks == []
