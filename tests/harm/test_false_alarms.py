"""Sound steps that look like faults get no incident."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from tests.front_ends import in_turn
from tests.harm.support import assert_quiet
from tests.models import BF16, Evaluated, Regressor, assert_identical, batches


def zero_by_construction(embedding):
    return (embedding - embedding.mean(0)).mean(0).square().sum()


def hardest_triplets(embedding):
    distances = torch.cdist(embedding.float(), embedding.float())
    labels = torch.arange(len(embedding)) % 4
    same = labels[:, None] == labels
    return F.relu((distances * same).amax(1) - distances.masked_fill(same, 1e4).amin(1) + 0.2).mean()


@in_turn(("term", "eps"), [(zero_by_construction, 1e-8), (hardest_triplets, 1e-8), (torch.mean, 1e-15)])
def test_sound_steps_that_look_odd_raise_no_alarm(front_end, term, eps):
    class Odd(Regressor):
        def training_step(self, batch, batch_idx):
            embedding = self.norm(self.stem(batch[0]))
            return F.mse_loss(self.head(embedding), batch[1]) + term(embedding)

    run = front_end.train(Odd(eps=eps), batches(9), {"init_scale": 1024})
    assert len(run.calls) == 9
    assert_quiet(run)


@in_turn("dtype", ["fp16", "bf16"])
def test_pixels_that_are_off_by_a_level_raise_no_alarm(front_end, dtype):
    class Drawing(Regressor):
        def training_step(self, batch, batch_idx):
            self.picture = (255 * self.stem(batch[0]).sigmoid()).byte()
            return super().training_step(batch, batch_idx)

    run = front_end.train(Drawing(), batches(5), {"dtype": dtype, "init_scale": 1024})
    assert len(run.calls) == 5
    assert_quiet(run)


def test_rounding_at_an_optimum_is_not_repaired(front_end):
    class Converged(Regressor):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self.line(batch[0]), batch[0] + means + 0.025 * torch.randn_like(batch[0]))

    def train(method):
        model = Converged(lr=1e-4)
        model.line = nn.Linear(8, 8)
        model.line.load_state_dict({"weight": torch.eye(8), "bias": means})
        return method(model, batches(5))

    means = torch.linspace(20, 30, 8)
    stock, run = train(front_end.train_stock).state, train(front_end.train)
    assert_identical(run.state, stock)
    assert run.dismissed


@in_turn("seed", range(4))
def test_a_student_that_equals_its_teacher_is_no_fault(front_end, seed):
    class Distilling(Regressor):
        def training_step(self, batch, batch_idx):
            student, teacher = (self.middle(batch[0]) for _ in range(2))
            return F.kl_div(student.log_softmax(1), teacher.softmax(1).detach(), reduction="batchmean")

    torch.manual_seed(seed)
    run = front_end.train(Distilling(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16))), batches(1))
    assert not run.incidents


class Line(L.LightningModule):
    """Fits targets around `offset` that have no noise, so that it ends where rounding is all that is left."""

    def __init__(self, offset):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.offset = nn.Linear(8, 32), nn.Linear(32, 1), offset
        nn.init.constant_(self.head.bias, offset)

    def training_step(self, batch, batch_idx):
        x = batch[0]
        return F.mse_loss(self.head(self.body(x)), self.offset + x[:, :1] + x[:, 1:2])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


@in_turn("offset", [0.0, 3.0])
def test_a_loss_that_has_fallen_to_rounding_noise_is_not_repaired(front_end, offset):
    run = front_end.train(Line(offset), batches(72), BF16)
    assert run.dismissed and not run.incidents


def test_kinks_in_a_gradient_penalty_raise_no_suspicion(front_end):
    class Penalised(Regressor):
        def training_step(self, batch, batch_idx):
            x = batch[0].repeat(8, 1).requires_grad_()
            (slope,) = torch.autograd.grad(self(x + torch.randn_like(x)).sum(), x, create_graph=True)
            return (slope.norm(dim=1) - 1).square().mean()

    kinked = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.LeakyReLU(), nn.Linear(16, 16), nn.Hardtanh())
    run = front_end.train(Penalised(kinked), batches(20), BF16)
    assert not (run.incidents or run.dismissed)


def test_a_warm_up_is_no_stall(front_end):
    class WarmingUp(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedules.append(torch.optim.lr_scheduler.LinearLR(optimizer, 1e-5, total_iters=6))
            return optimizer

    schedules = []
    model = WarmingUp(lr=0.1).bfloat16()
    run = front_end.train(model, batches(10), BF16, before_batch=lambda index, _: index and schedules[0].step())
    assert not run.incidents


def test_masked_predictions_are_no_fault(front_end):
    class Masking(Evaluated):
        def predict_step(self, batch, batch_idx):
            return self(batch[0]) + torch.tensor([0.0, -torch.inf])

    assert not front_end.evaluate(Masking(), batches(2)).incidents


@in_turn("dtype", ["fp16", "bf16"])
def test_a_weight_that_is_initialised_to_next_to_nothing_raises_no_alarm(front_end, dtype):
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.log_std, self.is_set = nn.Parameter(torch.zeros(8)), False

        def forward(self, x):
            if not self.is_set:
                self.log_std.data, self.is_set = (x.std(0) + 1e-6).log().data, True
            return x * (-self.log_std).exp()

    class Flow(Regressor):
        def __init__(self):
            super().__init__(nn.Linear(8, 8))
            self.first, self.second, self.stem = ActNorm(), ActNorm(), nn.Linear(8, 2)
            self.middle.requires_grad_(False).bias.zero_()
            self.middle.weight.mul_(1e-6)

        def forward(self, x):
            x = self.first(x)
            return self.stem(self.second(x + self.middle(x)))

    assert not front_end.train(Flow(), batches(3), {"dtype": dtype, "init_scale": 1024}).incidents
