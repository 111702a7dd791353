"""A Trainer's checkpoints."""

import logging
from pathlib import Path

import pytest
import torch

from lightning_amp_guard import Plan
from tests.models import (
    Evaluated,
    Regressor,
    assert_identical,
    batches,
    count_updates,
    fit,
    fit_plain,
    guarded,
    only_incident,
)
from tests.repair.test_resume import steady

FIXTURES = Path(__file__).parents[2] / "fixtures"
STEM = {"stem": torch.float32}


def test_the_keys_are_the_models_and_the_monitors_resume_too():
    def run(epochs, **kwargs):
        return fit(
            steady(),
            batches(hot=[3], nan=[5]),
            {"growth_interval": 5, "init_scale": 64},
            max_epochs=epochs,
            **kwargs,
        )

    unbroken = run(2)
    run(1).save_checkpoint("half-way.ckpt")
    assert list(torch.load("half-way.ckpt", weights_only=True)["state_dict"]) == list(steady().state_dict())
    resumed = run(2, ckpt_path="half-way.ckpt")
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.precision_plugin.state_dict() == unbroken.precision_plugin.state_dict()
    assert [c.state_dict() for c in resumed.callbacks] == [c.state_dict() for c in unbroken.callbacks]


def test_a_stock_checkpoint_resumes_under_the_guard():
    fit_plain(steady(), scaler=torch.amp.GradScaler("cpu", init_scale=512)).save_checkpoint("stock.ckpt")
    trainer = fit(steady(), batches(hot=[3]), ckpt_path="stock.ckpt", max_epochs=2)
    assert trainer.scaler.get_scale() == 512
    assert only_incident(trainer).step == 11


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_guarded_checkpoint_resumes_under_stock():
    fit(steady(), batches(hot=[3]), {"init_scale": 512}).save_checkpoint("guarded.ckpt")
    trainer = fit_plain(steady(), ckpt_path="guarded.ckpt", max_epochs=2)
    assert (trainer.scaler.get_scale(), trainer.global_step) == (512, 16)


def test_a_checkpoint_of_weights_only_has_the_plan():
    fit(Evaluated(), batches(2, hot=[1]), val=batches(1)).save_checkpoint("best.ckpt", weights_only=True)
    assert Plan.load("best.ckpt") == STEM
    later = guarded()
    later.predict(Evaluated(), batches(1), ckpt_path="best.ckpt")
    assert later.precision_plugin.plan == STEM


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_stock_trainer_says_that_it_does_not_follow_the_plan(caplog):
    fit(steady(), batches(2, hot=[1])).save_checkpoint("repaired.ckpt")
    fit(steady(), batches(2)).save_checkpoint("healthy.ckpt")
    fit_plain(steady(), batches(2), ckpt_path="healthy.ckpt", max_epochs=2)
    fit_plain(steady(), batches(2), "32-true", ckpt_path="repaired.ckpt", max_epochs=2)
    with Plan.load("repaired.ckpt").apply(model := steady()):
        fit_plain(model, batches(2), ckpt_path="repaired.ckpt", max_epochs=2)
    assert "does not follow" not in caplog.text
    fit_plain(steady(), batches(2), ckpt_path="repaired.ckpt", max_epochs=2)
    assert "{'stem': 'float32'}, and a Trainer in plain 16-mixed does not follow it" in caplog.text


def test_load_from_checkpoint_brings_the_plan_to_the_next_trainer(caplog):
    fit(Evaluated(), batches(2, hot=[1]), val=batches(1)).save_checkpoint("best.ckpt", weights_only=True)
    fit_plain(Regressor.load_from_checkpoint("best.ckpt"), batches(1))
    assert caplog.text.count("{'stem': 'float32'}, and a Trainer in plain 16-mixed does not follow it") == 1
    (later := guarded()).predict(Evaluated.load_from_checkpoint("best.ckpt"), batches(1, hot=[0]))
    assert (later.precision_plugin.plan, later.precision_plugin.incidents) == (STEM, [])


def test_a_collapsed_scale_is_recovered_and_poisoned_state_is_named(caplog):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**-40)
    fit_plain(steady(), batches(hot=[3]), scaler=scaler).save_checkpoint("wrecked.ckpt")
    with pytest.warns(UserWarning, match="norm.running_mean"), caplog.at_level(logging.WARNING):
        trainer = fit(steady(), ckpt_path="wrecked.ckpt", max_epochs=2)
    assert "had collapsed" in caplog.text
    assert trainer.scaler.get_scale() == 2**16
    assert count_updates(trainer) == [(8, 0)]


def test_a_checkpoint_from_a_newer_release_is_refused():
    checkpoint = torch.load(FIXTURES / "checkpoint_v1.ckpt", weights_only=True)
    checkpoint["GuardedPrecision"]["version"] = 99
    torch.save(checkpoint, "future.ckpt")
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        fit(steady(), ckpt_path="future.ckpt", max_epochs=2)
    assert_identical(dict(Regressor.load_from_checkpoint("future.ckpt").state_dict()), dict(checkpoint["state_dict"]))


def test_a_version_1_checkpoint_opens_whole():
    trainer = fit(steady(), batches(hot=[3]), ckpt_path=FIXTURES / "checkpoint_v1.ckpt", max_epochs=2)
    overflow, data = trainer.precision_plugin.incidents
    assert (overflow.step, overflow.cause, overflow.module, overflow.plan) == (3, "overflow", "stem", STEM)
    assert (data.step, data.cause, data.count) == (5, "data", 1)
    assert trainer.precision_plugin.plan == Plan.load(FIXTURES / "checkpoint_v1.ckpt") == STEM
    assert trainer.scaler.get_scale() == 512
    assert count_updates(trainer) == [(15, 1)]
