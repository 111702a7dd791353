"""Faults that stay finite are found by the shadows of the real step."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.models import Apply, Regressor, batches, fit, guarded, only_incident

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


@pytest.mark.parametrize("choice", CHOICES)
def test_wrong_indices_are_blamed_on_the_module_that_chose_them(choice):
    incident = only_incident(fit(Regressor(Lookup(CHOICES[choice])), batches(3), OPTIONS))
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


ROUNDINGS = {
    "a threshold": lambda x: x * (x + 8192 > 8192.5),
    "ties for the maximum": lambda x: 4 * ((y := x + 8192) == y.amax(1, keepdim=True)).to(x.dtype) + x / 4,
    "a list of results": stack_of_twelve,
    "a result that is used much later": used_much_later,
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_rounding_that_shows_only_in_a_later_op(rounding):
    incident = only_incident(fit(Regressor(Apply(ROUNDINGS[rounding])), batches(1), OPTIONS))
    assert (incident.module, incident.cause, incident.action) == ("middle", "rounding", "promoted")


def test_an_overflow_that_the_step_tests_for_and_replaces():
    class Careful(Regressor):
        def validation_step(self, batch, batch_idx):
            size = self.middle(self.stem(batch[0])).abs().mean()
            self.log("size", size if size.isfinite() else -1.0)

    (logged,) = guarded().validate(Careful(Apply(lambda x: x * 1e5)), batches(1), verbose=False)
    assert logged["size"] > 1e5


def test_a_fault_that_only_reaches_a_python_number():
    class Measured(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("size", self.middle(self.stem(batch[0]) / 8).abs().mean().item())

    (logged,) = guarded().validate(Measured(Apply(lambda x: (x + 8192) - 8192)), batches(1), verbose=False)
    assert logged["size"] == pytest.approx(Regressor().stem(batches(1).dataset[:][0]).abs().mean().item() / 8, rel=0.01)


def test_the_line_that_rounded_is_blamed_and_not_the_one_that_showed_it():
    def shift(x):
        shifted = x + 8192
        return shifted - 8192

    incident = only_incident(fit(Regressor(Apply(shift)), batches(1), OPTIONS))
    assert (incident.op, incident.source.rpartition(":")[2]) == ("add", str(shift.__code__.co_firstlineno + 1))


@pytest.mark.parametrize("seed", range(4))
def test_a_student_that_equals_its_teacher_is_no_fault(seed):
    class Distilling(Regressor):
        def training_step(self, batch, batch_idx):
            student, teacher = (self.middle(batch[0]) for _ in range(2))
            return F.kl_div(student.log_softmax(1), teacher.softmax(1).detach(), reduction="batchmean")

    torch.manual_seed(seed)
    trainer = fit(Distilling(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16))), batches(1))
    assert not trainer.precision_plugin.incidents


def test_the_flops_of_an_rnn_count_as_16_bit():
    middle = nn.Sequential(nn.GRU(16, 64), Apply(lambda pair: hide_overflow(pair[0])), nn.Linear(64, 16))
    assert only_incident(fit(Regressor(middle), batches(1), OPTIONS)).half_flop_share > 0.99


def hide_overflow(x):
    return (x * 1e9).nan_to_num() / 1e9


def test_a_fault_in_a_small_part_of_a_large_model():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.large = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 16))
            self.small = nn.Sequential(nn.Linear(16, 4), Apply(hide_overflow), nn.Linear(4, 16))

        def forward(self, x):
            return self.large(x) + 0.01 * self.small(x)

    incident = only_incident(fit(Regressor(Branches()), batches(2), OPTIONS))
    assert (incident.step, incident.module, incident.action) == (0, "middle.small.1", "promoted")


def test_a_fault_that_only_long_batches_have():
    class Positions(Regressor):
        def training_step(self, batch, batch_idx):
            features = self.norm(self.stem(batch))
            return F.mse_loss(self.head(self.middle(features)), add_positions(batch[:, :2]))

    def add_positions(x):
        return x + torch.arange(len(x)).to(x.dtype).sin()[:, None] * 3

    torch.manual_seed(0)
    data = [torch.randn(8000 if step % 8 == 6 else 64, 8) for step in range(8)]
    incident = only_incident(fit(Positions(Apply(add_positions)), DataLoader(data, batch_size=None), OPTIONS))
    assert (incident.step, incident.module, incident.action) == (6, "middle", "promoted")


def test_a_fault_that_only_reaches_a_buffer():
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
    assert only_incident(fit(model, batches(2), OPTIONS)).module == "middle"
    assert model.middle.level.min() > 0.1


def test_a_fault_in_one_column_that_is_broadcast_into_a_buffer():
    class Keeping(Regressor):
        def training_step(self, batch, batch_idx):
            offsets = 4096 * torch.eye(16, dtype=torch.float16)[0]
            hidden = self.stem(batch[0]).detach() * (30 - 29.7 * (offsets > 0)).half() + offsets - offsets
            self.last = hidden[:, :1].expand_as(hidden).float()
            return super().training_step(batch, batch_idx)

    model = Keeping()
    model.register_buffer("last", torch.zeros(16, 16))
    assert only_incident(fit(model, batches(2), OPTIONS)).cause == "rounding"


def test_a_fault_that_only_reaches_a_metric():
    class Measured(Regressor):
        def training_step(self, batch, batch_idx):
            prediction = self(batch[0])
            self.size.update(self.measure(prediction.detach()).abs().float())
            return F.mse_loss(prediction, batch[1])

    model = Measured()
    model.size, model.measure = torchmetrics.MeanMetric(), Apply(hide_overflow)
    assert only_incident(fit(model, batches(2), OPTIONS)).module == "measure"
    assert model.size.compute() > 0.1


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scores, self.pick = nn.Linear(8, 32), Apply(CHOICES["overflow behind argmin"])

    def predict_step(self, batch, batch_idx):
        return self.pick(self.scores(batch[0]))

    validation_step = test_step = predict_step


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_the_first_batch_of_an_evaluation_outside_fit(stage):
    trainer = guarded()
    getattr(trainer, stage)(Classifier(), batches(1))
    incident = only_incident(trainer)
    assert (incident.stage, incident.module, incident.action) == (stage, "pick", "promoted")


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_a_step_that_cannot_be_replayed_has_its_fault_named():
    class Pulling(Regressor):
        def training_step(self, dataloader_iter):
            (x, y), _, _ = next(dataloader_iter)
            return F.mse_loss(self(x), y)

    trainer = fit(Pulling(nn.Sequential(nn.Linear(16, 16), Apply(hide_overflow))), batches(3), OPTIONS)
    incident = only_incident(trainer)
    assert (incident.module, incident.cause, incident.repaired) == ("middle.1", "overflow", False)


def test_shadows_last_through_the_composite_ops_of_inference_mode():
    model = Classifier()
    model.pick = nn.Sequential(Apply(lambda scores: scores + 8192), nn.Softmax(1))
    (probabilities,) = guarded().predict(model, batches(1))
    torch.testing.assert_close(probabilities, model.predict_step(next(iter(batches(1))), 0), rtol=0.01, atol=0)


def test_predictions_that_leave_as_lists_are_compared_too():
    model = Classifier()
    model.pick = Apply(lambda scores: (scores + 8192).argmin(1).tolist())
    assert guarded().predict(model, batches(1)) == [model.predict_step(next(iter(batches(1))), 0)]


def test_rounding_is_followed_through_a_write_to_a_slice():
    def shift(x):
        x = x.clone()
        x[:, :8] += 8192
        return torch.cat([x[:, :8] - 8192, x[:, 8:]], 1)

    assert only_incident(fit(Regressor(Apply(shift)), batches(1), OPTIONS)).module == "middle"


@pytest.mark.parametrize("place", range(8))
def test_a_fault_on_one_batch_in_eight_is_met_wherever_it_falls(place):
    class Cyclic(Regressor):
        def training_step(self, batch, batch_idx):
            self.middle.choose = CHOICES["tie behind argmin"] if batch_idx % 8 == place else lambda s: s.argmin(1)
            self.trainer.should_stop = bool(self.trainer.precision_plugin.incidents)
            return super().training_step(batch, batch_idx)

    assert only_incident(fit(Cyclic(Lookup(None)), batches(136), OPTIONS)).module == "middle"


def test_a_silent_fault_that_also_overflows_the_gradients_is_no_routine_overflow():
    def divide(x):
        count = x.new_zeros(1).index_add_(0, torch.zeros(20_000, dtype=torch.long), x.new_ones(20_000))
        return x * (20_000 / count)  # In fp16 the count stops at 2048.

    trainer = fit(Regressor(Apply(divide)), batches(2))
    assert (only_incident(trainer).step, only_incident(trainer).module) == (0, "middle")


def test_an_overflow_in_one_row_that_a_norm_turns_into_zeros():
    def rms_norm(x):
        x = torch.cat([x[:1] * 500, x[1:]])
        return x * torch.rsqrt((x * x).mean(1, keepdim=True))

    incident = only_incident(fit(Regressor(Apply(rms_norm)), batches(1), OPTIONS))
    assert (incident.module, incident.cause, incident.action) == ("middle", "overflow", "promoted")


@pytest.mark.parametrize("offset", [2048, 16384])
def test_rounding_that_spoils_only_a_small_term_of_the_loss(offset):
    class Auxiliary(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss + F.mse_loss(self.shift(self.side(batch[0])), batch[1]) / 1000

    model = Auxiliary()
    model.side, model.shift = nn.Linear(8, 2), Apply(lambda x: (x + offset) - offset)
    assert only_incident(fit(model, batches(1), OPTIONS)).module == "shift"


class Totalling(Regressor):
    def __init__(self, middle):
        super().__init__(middle)
        self.register_buffer("total", torch.zeros(16))

    def validation_step(self, batch, batch_idx):
        self.total += self.middle(self.stem(batch[0])).abs().mean(0)


@pytest.mark.parametrize(("function", "hot"), [(lambda x: (x + 32768) - 32768, []), (lambda x: x, [5])])
def test_a_fault_that_evaluation_only_adds_to_a_buffer(function, hot):
    model, trainer, loader = Totalling(Apply(function)), guarded(), batches(6, hot=hot)
    trainer.validate(model, loader, verbose=False)
    assert only_incident(trainer).repaired
    torch.testing.assert_close(model.total, sum(model.stem(x).abs().mean(0) for x, _ in loader), rtol=0.01, atol=0)


@pytest.mark.parametrize("place", range(8))
def test_evaluation_meets_a_fault_on_one_batch_in_eight(place):
    class Cyclic(Classifier):
        def predict_step(self, batch, batch_idx):
            return (self.scores(batch[0]) + 8192 * (batch_idx % 8 == place)).argmin(1)

    trainer = guarded()
    trainer.predict(Cyclic(), batches(136))
    assert only_incident(trainer).repaired
