"""A run that is saved and resumed keeps its repairs."""

import math

import pytest
import torch
from torch import nn

from tests.front_ends import in_turn
from tests.layers import lose_digits
from tests.models import BF16, Apply, Regressor, assert_identical, batches
from tests.runs import record_of_the_optimizer


def steady(half=False):
    """A checkpoint does not hold the RNG, so a run that is to be resumed exactly draws nothing."""
    model = Regressor()
    model.drop.p = 0.0
    return model.half() if half else model


@in_turn("half", [False, True])
def test_a_resumed_run_equals_the_unbroken_one(front_end, half):
    def train(**how):
        options = {"growth_interval": 5, "init_scale": 64}
        return front_end.train(steady(half), batches(hot=[3], nan=[5]), options, **how)

    unbroken = train(epochs=2)
    train().save("half-way.ckpt")
    resumed = train(epochs=2, resume="half-way.ckpt")
    assert_identical(resumed.weights, unbroken.weights)
    assert resumed.guard.state_dict() == unbroken.guard.state_dict()


def test_pins_are_kept_beside_a_loaded_plan(front_end):
    front_end.train(steady(), batches(hot=[3])).save("guarded.ckpt")
    run = front_end.train(steady(), options={"plan": ["head"]}, resume="guarded.ckpt", epochs=2)
    assert set(run.plan) == {"stem", "head"}


@in_turn("pinned", [False, True])
def test_the_entry_of_a_module_that_is_gone_is_dropped(front_end, pinned, caplog):
    options = {"plan": ["middle.0"]} if pinned else {}
    first = front_end.train(Regressor(nn.Sequential(Apply(lambda x: x * 1e7 / 1e7))), batches(3, hot=[1]), options)
    assert len(first.plan) == 2
    first.save("guarded.ckpt")
    resumed = front_end.train(Regressor(), batches(3), resume="guarded.ckpt", epochs=2)
    assert list(resumed.plan) == ["stem"]
    assert caplog.text.count("names middle.0, which the model no longer has") == 1


def test_the_options_of_a_resumed_run_win(front_end, tmp_path, caplog):
    front_end.train(Regressor(), batches(3, hot=[1])).save(tmp_path / "last.ckpt")
    resumed = front_end.train(
        Regressor(), batches(3), {"never_promote": ["stem"]}, resume=tmp_path / "last.ckpt", epochs=2
    )
    assert "stem" not in resumed.plan
    assert "never_promote" in caplog.text


@in_turn(
    ("damage", "named"),
    [(lambda state: state.pop("scaler"), "scaler"), (lambda state: state["scaler"].update(scale=math.nan), "scale")],
)
def test_a_damaged_state_is_refused_with_its_cause(front_end, damage, named):
    guard = front_end.train(Regressor(), batches(1)).guard
    state = guard.state_dict()
    damage(record_of_the_optimizer(state))
    with pytest.raises(ValueError, match=named):
        guard.load_state_dict(state)


def test_a_plan_moves_between_the_dtypes_and_the_scale_does_not(front_end):
    front_end.train(Regressor(Apply(lose_digits)), batches(4), BF16).save("bf16.ckpt")
    run = front_end.train(Regressor(Apply(lose_digits)), batches(4), {"init_scale": 512}, resume="bf16.ckpt", epochs=2)
    assert (run.plan, run.scale) == ({"middle": torch.float32}, 512)
    run.save("fp16.ckpt")
    run = front_end.train(Regressor(Apply(lose_digits)), batches(4), BF16, resume="fp16.ckpt", epochs=3)
    assert run.scale == 1
    assert len(run.incidents) == 1
