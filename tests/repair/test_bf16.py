"""Runs that start in bf16, or switch to it."""

import torch
from torch import nn

from tests.front_ends import in_turn
from tests.harm.test_false_alarms import Line
from tests.layers import lose_digits
from tests.models import BF16, Apply, Regressor, assert_identical, batches, is_finite


def test_a_fault_is_repaired_as_if_the_plan_had_been_given(front_end):
    run = front_end.train(Regressor(Apply(lose_digits)), batches(), BF16, clip=0.01)
    incident = run.incident
    assert (incident.module, incident.dtype, incident.plan) == ("middle", "bf16", {"middle": torch.float32})
    assert "fp16" not in str(incident) and "scale" not in str(incident)
    given = front_end.train(Regressor(Apply(lose_digits)), batches(), BF16 | {"plan": incident.plan}, clip=0.01)
    assert_identical(run.state, given.state)


def test_a_head_that_cannot_resolve_its_targets_is_repaired(front_end):
    incident = front_end.train(Line(1000.0), batches(9), BF16).incident
    assert (incident.module, incident.action) == ("head", "promoted")


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(512, 16)

    def forward(self, x):
        positions = torch.arange(400, dtype=x.dtype).long()  # Only a fifth of them collide.
        return x + self.table(positions).view(len(x), -1, 16).sum(1)


def weighs_by_ratio(x):
    """The log-ratio is zero by construction, as in the first pass over a rollout."""
    log_probs = x.float() - 200
    return x * (log_probs.to(x.dtype) - log_probs.detach()).exp()


def looks_up(x):
    """The coordinates need more bits than they have, and the table is larger than the output."""
    table = torch.arange(8192.0).sin().view(1, 1, 2, -1)
    points = torch.linspace(-1, 1, 2 * x.numel()).to(x.dtype).view(1, *x.shape, 2)
    return x * nn.functional.grid_sample(table, points, align_corners=True)[0, 0]


def warps(x):
    """The transform is in fp32, and the matmul inside `affine_grid` rounds the coordinates."""
    image = torch.arange(8192.0).sin().view(1, 1, 2, -1)
    grid = nn.functional.affine_grid(0.9 * torch.eye(2, 3)[None], [1, 1, *x.shape], align_corners=True)
    return x * nn.functional.grid_sample(image, grid, align_corners=True)[0, 0]


@in_turn("middle", [Positions, lambda: Apply(weighs_by_ratio), lambda: Apply(looks_up), lambda: Apply(warps)])
def test_collisions_and_ratios_are_repaired_at_once(front_end, middle):
    incident = front_end.train(Regressor(middle()), batches(1), BF16).incident
    assert (incident.module, incident.plan) == ("middle", {"middle": torch.float32})


def test_a_schedule_whose_complement_rounds_to_zero_is_repaired(front_end):
    class Diffusing(Regressor):
        def training_step(self, batch, batch_idx):
            prediction = self(batch[0])
            signal = torch.tensor([0.9999, 0.9985]).to(prediction.dtype)
            return nn.functional.mse_loss(prediction, 100 * (1 - signal).sqrt() * batch[1])

    assert front_end.train(Diffusing(), batches(1), BF16).incident.repaired


def test_a_fault_that_raises_its_own_noise_floor_is_repaired(front_end):
    class Timed(Regressor):
        def training_step(self, batch, batch_idx):
            x, y = batch
            phases = self.middle(5000 * x[:, :1].abs())
            return (self.wide(x) * phases.cos() - y[:, :1]).square().mean() / 1024

    model = Timed(nn.Linear(1, 64))
    model.wide = nn.Linear(8, 64)
    assert front_end.train(model, batches(1)).incident.repaired


@in_turn("depth", range(6))
def test_rounding_in_the_loss_is_found_at_any_depth(front_end, depth):
    class Shifted(Regressor):
        def training_step(self, batch, batch_idx):
            return nn.functional.mse_loss(self(batch[0]) + 1000, batch[1] + 1000)

    torch.manual_seed(0)
    model = Shifted(nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth))))
    assert front_end.train(model, batches(1), BF16).incident.repaired


@in_turn("depth", range(4))
def test_the_rounding_of_a_weight_is_found_at_any_depth(front_end, depth):
    class Offset(nn.Linear):
        def forward(self, x):
            return super().forward(x) - self.bias.detach()

    torch.manual_seed(0)
    last = Offset(16, 16)
    last.weight.data *= 0.5
    last.bias.data = torch.linspace(300, 500, 16)
    model = Regressor(nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)), last))
    assert front_end.train(model, batches(1), BF16).incident.module == f"middle.{depth}"


def test_weights_in_bf16_go_on_training_once_they_are_promoted(front_end):
    class Late(nn.Linear):
        def forward(self, x):
            return lose_digits(super().forward(x)) if self.late else super().forward(x)

    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            self.middle.late = batch_idx >= 4
            return super().training_step(batch, batch_idx)

    run = front_end.train(Model(Late(16, 16), lr=0.1).bfloat16(), batches(), BF16)
    assert (run.incident.module, run.updates) == ("middle", (8, 0))


@in_turn("weights", [torch.float32, torch.bfloat16])
def test_a_bad_batch_is_skipped_where_stock_is_ruined(front_end, weights):
    assert not is_finite(front_end.train_stock(Regressor().to(weights), batches(nan=[3]), BF16).model)
    run = front_end.train(Regressor(lr=0.1).to(weights), batches(nan=[3]), BF16)
    assert (run.incident.cause, run.updates) == ("data", (7, 1))
    assert is_finite(run.model)


def test_a_plan_from_an_fp16_run_spares_its_layers_in_bf16(front_end):
    run = front_end.train(Regressor(), batches(1), BF16 | {"plan": {"": "float32", "stem": "float16"}})
    assert run.plan == {"": torch.float32, "stem": torch.bfloat16}


@in_turn(
    ("options", "plan"),
    [
        ({}, {"stem": torch.float32}),
        ({"allow_bf16": True}, {"": torch.bfloat16}),
        ({"allow_bf16": True, "max_fp32_share": 0.9}, {"stem": torch.float32}),
        ({"allow_bf16": True, "max_fp32_share": 0.9, "never_promote": "stem"}, {"": torch.bfloat16}),
    ],
)
def test_bf16_replaces_a_costly_plan_and_bad_steps_are_still_skipped(front_end, options, plan):
    run = front_end.train(Regressor(), batches(hot=[2, 4], nan=[6]), options)
    assert run.plan == plan
    assert run.updates == (7, 1)
    assert is_finite(run.model)


def test_bf16_is_refused_where_it_is_finite_but_wrong(front_end):
    identity = torch.eye(16)
    offset = Apply(lambda x: ((x.float() + 300) @ (300 * identity) - 9e4) / 300)
    run = front_end.train(Regressor(offset), options={"allow_bf16": True, "max_fp32_share": 0.0})
    assert run.plan == {"middle": torch.float32}
