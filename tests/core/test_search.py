"""The search, the layout and the scale policy, with no model."""

import math

import pytest
import torch

from lightning_amp_guard import Plan
from lightning_amp_guard._diagnosis.search import ModuleTree, Trial, search
from lightning_amp_guard._run.loss_scale import LossScale
from lightning_amp_guard._run.schedule import Schedule
from lightning_amp_guard._run.trend import LossTrend

NOTHING = frozenset()


def flat(size, forbidden=()):
    flops = {f"layer{index}": 1 + index % 7 for index in range(size)}
    return ModuleTree(("", *flops), flops, frozenset(flops), Plan(), forbidden)


def run(layout, guilty, failure=None):
    probes = []

    def probe(wide):
        probes.append(wide)
        return Trial(guilty <= wide)

    return search(layout, failure or Trial(agrees=False), NOTHING, probe), len(probes)


def test_a_good_lead_takes_one_probe():
    lead = frozenset({"layer3"})
    assert run(flat(100), lead, Trial(False, "layer3", [lead])) == (lead, 1)


def test_a_lead_that_is_required_anyway_is_tried_by_itself():
    culprit, feeder = frozenset({"layer3"}), frozenset({"layer0"})
    failure = Trial(False, "layer3", [feeder, culprit])
    assert search(flat(10), failure, culprit, lambda wide: Trial(culprit <= wide)) == culprit


@pytest.mark.parametrize("size", [50, 500, 5000])
def test_with_no_lead_probes_grow_as_the_logarithm(size):
    wide, probes = run(flat(size), {"layer17"})
    assert wide == {"layer17"}
    assert probes <= 2 * math.log2(size) + 3


@pytest.mark.parametrize("unseen", [set(), {"layer1"}])
def test_leads_are_followed_while_they_cure_culprits(unseen):
    guilty = [f"layer{index}" for index in range(0, 200, 5)]
    probes = []

    def probe(wide):
        probes.append(wide)
        culprit = next((path for path in guilty if path not in wide), None)
        return Trial(unseen <= wide) if culprit is None else Trial(False, culprit, [frozenset({culprit})])

    assert search(flat(200), probe(NOTHING), NOTHING, probe) == {*guilty, *unseen}
    assert unseen or len(probes) == len(guilty) + 1


def test_a_false_lead_is_not_kept():
    failure = Trial(False, "layer1", [frozenset({"layer1"})])
    assert run(flat(20), {"layer5", "layer9"}, failure)[0] == {"layer5", "layer9"}


def test_a_forbidden_module_is_never_promoted():
    assert run(flat(20, forbidden=("layer5",)), {"layer5"})[0] is None


def test_a_plan_pins_only_the_heavy_children_of_a_widened_module():
    paths = ("", "block", "block.linear", "block.relu", "head")
    layout = ModuleTree(paths, {"block.linear": 1, "head": 1}, frozenset(paths) - {"block.relu"}, Plan())
    assert layout.plan({"block"}) == {"block": torch.float32, "block.linear": torch.float16}
    assert layout.plan({""}) == {"": torch.float32, "block": torch.float16, "head": torch.float16}
    assert layout.plan({"block", "block.linear"}) == {"block": torch.float32}


def test_the_scale_follows_grad_scaler_down_to_its_floor():
    policy = LossScale(value=1000.0, growth_factor=1.7, backoff_factor=0.3, growth_interval=3, minimum=2.0**-10)
    scale, tracker = torch.tensor(1000.0), torch.tensor(0, dtype=torch.int32)
    for overflow in torch.rand(60, generator=torch.Generator().manual_seed(0)) < 0.2:
        torch._amp_update_scale_(scale, tracker, overflow.float(), 1.7, 0.3, 3)
        policy = policy.after_overflow() if overflow else policy.after_update()
        assert (policy.value, policy.clean_steps) == (scale.item(), tracker.item())
    for _ in range(50):
        policy = policy.after_overflow()
    assert policy.value == 2.0**-10


def test_audits_thin_out_but_never_stop():
    schedule, audited = Schedule(), []
    for step in range(20_000):
        if schedule.is_due(1024.0):
            audited.append(step)
            schedule.after_due_step(1024.0)
        schedule.after_step()
    assert audited == [0, 1, 2, 4, 8, 19, 37, 70, 135, 256, 512, 1024, 2048, 4096, 8192, 12288, 16384]
    assert {step % 8 for step in audited[:9]} == set(range(8))
    assert schedule.is_due(16.0)


@pytest.mark.parametrize(
    ("losses", "runs_away"),
    [
        ([2, 1, 0.5, 0.4, 5, 50, 500, 5000], True),
        ([1, 100, 1e4, 1e6], True),
        ([1, 0.5, -5, -500, -5e4, -5e6], True),
        ([0.01, 0.02, -5, -20, -50, -60], False),
        ([2, 1, 0.5, 0.4, 0.4, 9000, 0.4], False),
        ([2, 1e-3, 1e-4, 1e-4, 1e-4, 0.5, 0.6, 0.5], False),
        ([1e-4, 0.3, -0.4, 1e-5, 0.5, 0.6, 0.5], False),
    ],
)
def test_a_runaway_loss_is_told_from_spikes_and_swings(losses, runs_away):
    trend = LossTrend()
    for loss in losses:
        trend.note(loss)
    assert bool(trend.runaway()) == runs_away
