"""Faults that stay finite are found by the shadows of the real step."""

import contextlib

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.front_ends import in_turn, usually_through
from tests.layers import hide_overflow
from tests.models import Apply, Regressor, batches

OPTIONS = {"init_scale": 1024}


class Lookup(nn.Module):
    """Adds the rows that `choose` picks, so its output is finite whatever the choice was."""

    def __init__(self, choose):
        super().__init__()
        torch.manual_seed(1)
        self.keys, self.rows = nn.Linear(16, 64, bias=False), nn.Embedding(64, 16)
        self.choose = choose

    def forward(self, x):
        return x + 3 * self.rows(self.choose(self.keys(x)))


CHOICES = {
    "overflow behind argmin": lambda scores: ((scores.abs() + 1) * 7e4).argmin(1),
    "tie behind argmin": lambda scores: (scores + 8192).argmin(1),
    "tie behind topk": lambda scores: (scores + 8192).topk(2).indices[:, 0],
    "tie behind argsort": lambda scores: (scores + 8192).argsort(1)[:, 0],
    "tie behind a draw": lambda scores: (4 * scores + 32768).softmax(1).multinomial(1)[:, 0],
    "rounding behind a cast of few": lambda scores: ((scores[:4, 0] * 8 + 30000).long() % 64).repeat(4),
    "rounding behind a cast to bytes": lambda scores: (8 * (scores[:, 0].abs() + 8192 - 8192)).byte().long() % 64,
    "rounding behind a cast": lambda scores: (scores[:, 0] * 8 + 30000).long() % 64,
}


@in_turn("choice", list(CHOICES))
def test_wrong_indices_are_blamed_on_the_module_that_chose_them(front_end, choice):
    incident = front_end.train(Regressor(Lookup(CHOICES[choice])), batches(3), OPTIONS).incident
    assert (incident.step, incident.module, incident.action) == (0, "middle", "promoted")
    assert incident.cause == ("overflow" if "overflow" in choice else "rounding")
    assert "test_silent_faults.py" in incident.source


def stack_of_twelve(x):
    return torch.stack([x + 8192 + index for index in range(12)])[:2].mean(0) - 8192


def used_much_later(x):
    shifted, other = x + 8192, x
    for _ in range(12):
        other = other.tanh()
    return shifted - 8192 + other


def with_a_diagonal_filled(x):
    shifted = x.repeat(4, 2) + 8192
    shifted.diagonal().fill_(8192)
    return (shifted - 8192)[: len(x), : x.shape[1]]


ROUNDINGS = {
    "a small write in between": with_a_diagonal_filled,
    "a threshold": lambda x: x * (x + 8192 > 8192.5),
    "ties for the maximum": lambda x: 4 * ((y := x + 8192) == y.amax(1, keepdim=True)).to(x.dtype) + x / 4,
    "a list of results": stack_of_twelve,
    "a result that is used much later": used_much_later,
    "a bound from finfo": lambda x: (x - 8).sigmoid().clamp_min(torch.finfo(x.dtype).eps).log() + 8,
    "an offset from finfo": lambda x: ((x - 12).exp() + torch.finfo(x.dtype).tiny).log() + 12,
}


@in_turn("rounding", list(ROUNDINGS))
def test_rounding_that_shows_only_in_a_later_op(front_end, rounding):
    incident = front_end.train(Regressor(Apply(ROUNDINGS[rounding])), batches(1), OPTIONS).incident
    assert (incident.module, incident.cause, incident.action) == ("middle", "rounding", "promoted")


@usually_through("loop")
def test_a_fault_in_a_small_part_of_a_large_model(front_end):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.large = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 16))
            self.small = nn.Sequential(nn.Linear(16, 4), Apply(hide_overflow), nn.Linear(4, 16))

        def forward(self, x):
            return self.large(x) + 0.01 * self.small(x)

    incident = front_end.train(Regressor(Branches()), batches(2), OPTIONS).incident
    assert (incident.step, incident.module, incident.action) == (0, "middle.small.1", "promoted")


@usually_through("fabric")
def test_a_fault_that_only_long_batches_have(front_end):
    class Positions(Regressor):
        def training_step(self, batch, batch_idx):
            features = self.norm(self.stem(batch))
            return F.mse_loss(self.head(self.middle(features)), add_positions(batch[:, :2]))

    def add_positions(x):
        return x + torch.arange(len(x)).to(x.dtype).sin()[:, None] * 3

    torch.manual_seed(0)
    data = [torch.randn(8000 if step % 8 == 6 else 64, 8) for step in range(8)]
    incident = front_end.train(Positions(Apply(add_positions)), DataLoader(data, batch_size=None), OPTIONS).incident
    assert (incident.step, incident.module, incident.action) == (6, "middle", "promoted")


def test_a_fault_that_only_reaches_a_buffer(front_end):
    class Statistic(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(16, 16)
            self.register_buffer("level", torch.zeros(16))

        def forward(self, x):
            x = self.mix(x)
            self.level.lerp_(hide_overflow(x.detach()).abs().mean(0).float(), 0.5)
            return x

    model = Regressor(Statistic())
    assert front_end.train(model, batches(2), OPTIONS).incident.module == "middle"
    assert model.middle.level.min() > 0.1


def test_a_fault_in_one_column_that_is_broadcast_into_a_buffer(front_end):
    class Keeping(Regressor):
        def training_step(self, batch, batch_idx):
            offsets = 4096 * torch.eye(16, dtype=torch.float16)[0]
            hidden = self.stem(batch[0]).detach() * (30 - 29.7 * (offsets > 0)).half() + offsets - offsets
            self.last = hidden[:, :1].expand_as(hidden).float()
            return super().training_step(batch, batch_idx)

    model = Keeping()
    model.register_buffer("last", torch.zeros(16, 16))
    assert front_end.train(model, batches(2), OPTIONS).incident.cause == "rounding"


def test_a_fault_that_only_reaches_a_metric(front_end):
    class Measured(Regressor):
        def training_step(self, batch, batch_idx):
            prediction = self(batch[0])
            self.size.update(self.measure(prediction.detach()).abs().float())
            return F.mse_loss(prediction, batch[1])

    model = Measured()
    model.size, model.measure = torchmetrics.MeanMetric(), Apply(hide_overflow)
    assert front_end.train(model, batches(2), OPTIONS).incident.module == "measure"
    assert model.size.compute() > 0.1


def test_rounding_is_followed_through_a_write_to_a_slice(front_end):
    def shift(x):
        x = x.clone()
        x[:, :8] += 8192
        return torch.cat([x[:, :8] - 8192, x[:, 8:]], 1)

    assert front_end.train(Regressor(Apply(shift)), batches(1), OPTIONS).incident.module == "middle"


@in_turn("place", range(8))
def test_a_fault_on_one_batch_in_eight_is_met_wherever_it_falls(front_end, place):
    class Cyclic(Regressor):
        def training_step(self, batch, batch_idx):
            self.middle.choose = CHOICES["tie behind argmin"] if batch_idx % 8 == place else lambda s: s.argmin(1)
            return super().training_step(batch, batch_idx)

    class FoundError(Exception):
        pass

    def stop_once_found(batch_idx, guard):
        if guard.incidents:
            raise FoundError

    with contextlib.suppress(FoundError):
        front_end.train(Cyclic(Lookup(None)), batches(136), OPTIONS, before_batch=stop_once_found)
    assert front_end.latest.incident.module == "middle"


def test_a_hidden_overflow_that_starts_between_audits_is_caught_by_a_sample(front_end):
    class Gain(nn.Module):
        def forward(self, x):
            return x * self.gain

    def set_gain(batch_idx, guard):
        model.middle[0].gain = 1e6 if batch_idx > 33 else 1.0

    model = Regressor(nn.Sequential(Gain(), Apply(lambda x: x.nan_to_num() / model.middle[0].gain)))
    incident = front_end.train(model, batches(63), before_batch=set_gain).incident
    assert (incident.module, incident.cause) == ("middle.0", "overflow")


def test_a_silent_fault_that_also_overflows_the_gradients_is_no_routine_overflow(front_end):
    def divide(x):
        count = x.new_zeros(1).index_add_(0, torch.zeros(20_000, dtype=torch.long), x.new_ones(20_000))
        return x * (20_000 / count)  # In fp16 the count stops at 2048.

    run = front_end.train(Regressor(Apply(divide)), batches(2))
    assert (run.incident.step, run.incident.module) == (0, "middle")


def test_an_overflow_in_one_row_that_a_norm_turns_into_zeros(front_end):
    def rms_norm(x):
        x = torch.cat([x[:1] * 500, x[1:]])
        return x * torch.rsqrt((x * x).mean(1, keepdim=True))

    incident = front_end.train(Regressor(Apply(rms_norm)), batches(1), OPTIONS).incident
    assert (incident.module, incident.cause, incident.action) == ("middle", "overflow", "promoted")


@in_turn("offset", [2048, 16384])
def test_rounding_that_spoils_only_a_small_term_of_the_loss(front_end, offset):
    class Auxiliary(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss + F.mse_loss(self.shift(self.side(batch[0])), batch[1]) / 1000

    model = Auxiliary()
    model.side, model.shift = nn.Linear(8, 2), Apply(lambda x: (x + offset) - offset)
    assert front_end.train(model, batches(1), OPTIONS).incident.module == "shift"


def test_a_fault_in_an_average_that_is_kept_in_a_trained_weight(front_end):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.level = nn.Parameter(torch.ones(16))

        def forward(self, x):
            output = x * self.level.clone()
            self.level.data.lerp_(((x.detach() + 2048) - 2048).abs().mean(0).float(), 0.2)
            return output

    run = front_end.train(Regressor(Average()), batches(8), {"init_scale": 1024})
    assert "middle" in run.plan and run.incident.step <= 1
