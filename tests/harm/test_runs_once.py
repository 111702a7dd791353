"""A healthy step is called once and equals stock, whatever it is made of."""

import random
import threading

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_amp_guard import AmpGuard, cuda_numerics, is_replaying
from tests.models import Apply, Evaluated, Regressor, assert_identical, batches, fit, fit_plain, outcome

WIDTH, STEPS = 16, 6


class Calls:
    """Counts where no rollback can reach, so replays and redos show."""

    def __init__(self, path):
        self.path = path

    def add(self, name):
        with open(self.path, "a") as file:
            file.write(f"{name}\n")

    def __call__(self):
        return self.path.read_text().splitlines()


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls.txt")


def assert_quiet(guard):
    assert not guard.incidents
    assert guard.state_dict()["dismissed"] == 0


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
    def __init__(self, seed, calls):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        chosen = [LAYERS[seed % len(LAYERS)], *rng.sample(LAYERS, 3)]
        layers = [layer for make in chosen for layer in (nn.Linear(WIDTH, WIDTH), make())]
        self.net = nn.Sequential(nn.Linear(8, WIDTH), *layers, nn.Linear(WIDTH, 2))
        # BatchNorm's second derivative really overflows here.
        self.penalty = rng.random() < 0.3 and not any(isinstance(layer, nn.BatchNorm1d) for layer in layers)
        self.window = rng.choice([1, 1, 2])
        self.calls = calls

    def training_step(self, batch, batch_idx):
        self.calls.add(batch_idx)
        x = batch[0].requires_grad_(self.penalty)
        prediction = self.net(x)
        loss = F.mse_loss(prediction, batch[1])
        if self.penalty:
            (slope,) = torch.autograd.grad(prediction.sum(), x, create_graph=True)
            loss = loss + 0.1 * slope.square().mean()
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


@pytest.mark.parametrize("seed", range(39))
def test_a_random_healthy_model_is_called_once_and_equals_stock(seed, calls):
    def run(train):
        model = RandomStack(seed, calls)
        return train(model, batches(STEPS), accumulate_grad_batches=model.window)

    stock = outcome(run(fit_plain))
    trainer = run(fit)
    assert_identical(outcome(trainer), stock)
    assert calls() == 2 * list(map(str, range(STEPS)))
    assert_quiet(trainer.precision_plugin)


def test_the_scale_search_and_every_stage_call_the_step_once(calls):
    class Counted(Evaluated):
        def forward(self, x):
            calls.add(self.trainer.state.stage.value)
            return super().forward(x)

    model = Counted()
    trainer = fit(model, batches(12), {"init_scale": 2.0**26}, val=batches(3))
    trainer.test(model, batches(3), verbose=False)
    trainer.predict(model, batches(3))
    assert trainer.precision_plugin.state_dict()["updates"][0]["skipped"] >= 4
    assert calls() == ["sanity_check"] * 2 + ["train"] * 12 + ["validate"] * 3 + ["test"] * 3 + ["predict"] * 3
    assert_quiet(trainer.precision_plugin)


def test_a_loop_of_your_own_is_called_once_through_the_scale_search(calls):
    model = Regressor()
    optimizer = model.configure_optimizers()

    def loss_of(batch):
        calls.add("train")
        return F.mse_loss(model(batch[0]), batch[1])

    with cuda_numerics(), AmpGuard(model, init_scale=2.0**22) as guard:
        for batch in batches(12):
            guard.backward(loss_of, batch, optimizer=optimizer)
            optimizer.step()
    assert calls() == ["train"] * 12
    assert 0 < next(iter(optimizer.state.values()))["step"] < 12
    assert_quiet(guard)


def zero_by_construction(embedding):
    return (embedding - embedding.mean(0)).mean(0).square().sum()


def hardest_triplets(embedding):
    distances = torch.cdist(embedding.float(), embedding.float())
    labels = torch.arange(len(embedding)) % 4
    same = labels[:, None] == labels
    return F.relu((distances * same).amax(1) - distances.masked_fill(same, 1e4).amin(1) + 0.2).mean()


@pytest.mark.parametrize(("term", "eps"), [(zero_by_construction, 1e-8), (hardest_triplets, 1e-8), (torch.mean, 1e-15)])
def test_sound_steps_that_look_odd_raise_no_alarm(term, eps, calls):
    class Odd(Regressor):
        def training_step(self, batch, batch_idx):
            calls.add(batch_idx)
            embedding = self.norm(self.stem(batch[0]))
            return F.mse_loss(self.head(embedding), batch[1]) + term(embedding)

    trainer = fit(Odd(eps=eps), batches(9), {"init_scale": 1024})
    assert len(calls()) == 9
    assert_quiet(trainer.precision_plugin)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_pixels_that_are_off_by_a_level_raise_no_alarm(dtype, calls):
    class Drawing(Regressor):
        def training_step(self, batch, batch_idx):
            calls.add(batch_idx)
            self.picture = (255 * self.stem(batch[0]).sigmoid()).byte()
            return super().training_step(batch, batch_idx)

    trainer = fit(Drawing(), batches(5), {"dtype": dtype, "init_scale": 1024})
    assert len(calls()) == 5
    assert_quiet(trainer.precision_plugin)


def test_audits_and_replays_leave_other_threads_alone(calls):
    def look():
        half = torch.ones(1).half()
        calls.add([id(torch.randn), id(torch.rand_like), id(F.dropout), (half @ half).dtype, is_replaying()])

    class Watched(Regressor):
        def forward(self, x):
            (thread := threading.Thread(target=look)).start()
            thread.join()
            return super().forward(x)

    look()
    fit(Watched(), batches(4, hot=[2]))
    assert len(calls()) > 6
    assert len(set(calls())) == 1


def test_rounding_at_an_optimum_is_not_repaired():
    class Converged(Regressor):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self.line(batch[0]), batch[0] + means + 0.025 * torch.randn_like(batch[0]))

    def run(train):
        model = Converged(lr=1e-4)
        model.line = nn.Linear(8, 8)
        model.line.load_state_dict({"weight": torch.eye(8), "bias": means})
        return train(model, batches(5))

    means = torch.linspace(20, 30, 8)
    stock, trainer = outcome(run(fit_plain)), run(fit)
    assert_identical(outcome(trainer), stock)
    assert trainer.precision_plugin.state_dict()["dismissed"]
