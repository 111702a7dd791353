"""A healthy step is called once and equals stock, whatever it is made of."""

import queue
import random
import threading

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.scoreboard.programs import healthy_scaler_calibration
from lightning_amp_guard import is_replaying
from tests.front_ends import in_turn
from tests.harm.support import assert_quiet
from tests.models import Apply, Regressor, assert_identical, batches, start_of

WIDTH, STEPS = 16, 6


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        tokens = x.view(4, -1, WIDTH)
        return x + super().forward(tokens, tokens, tokens)[0].reshape(x.shape)


class FusedAttention(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).view(2, 2, -1, WIDTH)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True).reshape(x.shape)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def edit_a_view(x):
    x = x.clone()
    x[:, :4].mul_(0.5).add_(1)
    return x


LAYERS = (
    lambda: nn.Dropout(0.2),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.GroupNorm(2, WIDTH),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.AlphaDropout(0.1),
    lambda: Apply(edit_a_view),
    lambda: Apply(lambda x: x + 0.1 * torch.randn_like(x)),
    lambda: Apply(lambda x: x + x.sigmoid().cumprod(1)),
    lambda: Apply(lambda x: x * x[:, :3].sigmoid().prod(1, keepdim=True)),
    lambda: Attention(WIDTH, 2, dropout=0.1),
    lambda: FusedAttention(WIDTH, WIDTH),
    lambda: Checkpointed(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.GELU()),
)


class RandomStack(L.LightningModule):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        chosen = [LAYERS[seed % len(LAYERS)], *rng.sample(LAYERS, 3)]
        layers = [layer for make in chosen for layer in (nn.Linear(WIDTH, WIDTH), make())]
        self.net = nn.Sequential(nn.Linear(8, WIDTH), *layers, nn.Linear(WIDTH, 2))
        # BatchNorm's second derivative really overflows here.
        self.penalty = rng.random() < 0.3 and not any(isinstance(layer, nn.BatchNorm1d) for layer in layers)
        self.window = rng.choice([1, 1, 2])

    def training_step(self, batch, batch_idx):
        x = batch[0].requires_grad_(self.penalty)
        prediction = self.net(x)
        loss = F.mse_loss(prediction, batch[1])
        if self.penalty:
            (slope,) = torch.autograd.grad(prediction.sum(), x, create_graph=True)
            loss = loss + 0.1 * slope.square().mean()
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


@in_turn("seed", range(2 * len(LAYERS)))
def test_a_random_healthy_model_is_called_once_and_equals_stock(front_end, seed):
    def train(method):
        model = RandomStack(seed)
        return method(model, batches(STEPS), accumulate=model.window)

    stock, run = train(front_end.train_stock), train(front_end.train)
    assert_identical(run.state, stock.state)
    assert run.calls == stock.calls == list(range(STEPS))
    assert_quiet(run)


def test_the_scale_search_calls_the_step_once(front_end):
    run = front_end.train(*start_of(healthy_scaler_calibration, 12))
    applied, skipped = run.updates
    assert run.calls == list(range(12))
    assert skipped >= 4 and 0 < applied == next(iter(run.optimizer.state.values()))["step"]
    assert_quiet(run)


def test_audits_and_replays_leave_other_threads_alone(front_end):
    sights = queue.SimpleQueue()  # No rollback reaches into it.

    def look():
        half = torch.ones(1).half()
        sights.put((id(torch.randn), id(torch.rand_like), id(F.dropout), (half @ half).dtype, is_replaying()))

    class Watched(Regressor):
        def forward(self, x):
            (thread := threading.Thread(target=look)).start()
            thread.join()
            return super().forward(x)

    look()
    front_end.train(Watched(), batches(4, hot=[2]))
    assert sights.qsize() > 6
    assert len({sights.get() for _ in range(sights.qsize())}) == 1
