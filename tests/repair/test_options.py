"""The user's say in a repair: pins, `never_promote` and `on_fault`."""

import re

import pytest
import torch
from torch import nn

from lightning_amp_guard import AmpGuardError
from tests.front_ends import in_turn
from tests.models import Regressor, batches, is_finite


@in_turn(
    ("plan", "paths"),
    [
        ("stem", ["stem"]),
        (["st*", "head"], ["head", "stem"]),
        (nn.Linear, ["head", "stem"]),
        ({"stem": "fp32"}, ["stem"]),
    ],
)
def test_pinned_modules_never_fail(front_end, plan, paths):
    run = front_end.train(Regressor(), batches(3, hot=[1]), {"plan": plan})
    assert (list(run.plan), run.incidents) == (paths, [])


@in_turn(
    ("options", "message"),
    [
        ({"plan": ["stme"]}, "'stme' in plan matches no module of Regressor. Did you mean 'stem'"),
        ({"never_promote": ["haed.*"]}, "in never_promote matches no module"),
        ({"plan": [nn.Conv2d]}, "Its modules are of the classes BatchNorm1d"),
        ({"plan": "plan.json"}, "Plan.load"),
        ({"plan": ["stem"], "never_promote": [nn.Linear]}, "Remove it from one"),
    ],
)
def test_a_pattern_that_matches_nothing_suggests_names(front_end, options, message):
    with pytest.raises(ValueError, match=message):
        front_end.train(Regressor(), options=options)


def test_never_promote_is_respected_and_the_batch_skipped(front_end):
    run = front_end.train(Regressor(), batches(hot=[3]), {"never_promote": ["stem"]})
    assert not run.plan
    assert "never_promote" in str(run.incident)
    assert run.updates == (7, 1)
    assert is_finite(run.model)


def test_warn_suggests_the_plan_once_and_changes_nothing(front_end):
    with pytest.warns(UserWarning, match=re.escape(front_end.constructor + "plan={'stem': 'float32'})")) as caught:
        run = front_end.train(Regressor(), batches(hot=[2, 3, 5]), {"on_fault": "warn"})
    incident = run.incident
    assert (sum("amp-guard" in str(warning.message) for warning in caught), incident.count, incident.plan) == (
        1,
        3,
        {"stem": torch.float32},
    )
    assert not run.plan
    assert run.updates == (5, 3)
    assert is_finite(run.model)


def test_raise_stops_at_the_first_fault_with_the_plan(front_end):
    model = Regressor()
    with pytest.raises(AmpGuardError, match="step 3: fp16 overflow in stem") as raised:
        front_end.train(model, batches(hot=[3]), {"on_fault": "raise"})
    assert raised.value.incident.plan == {"stem": torch.float32}
    assert is_finite(model)
