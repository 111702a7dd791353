"""Scenarios: validation and prediction under DDP."""

from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_amp_guard import AmpGuardError
from tests.distributed.support import (
    Evaluated,
    agreed,
    batches,
    fit,
    gather,
    guarded,
    has_a_bug,
    mixes_dtypes,
    rank,
    talkative,
)

NO_SANITY_CHECK = {"num_sanity_val_steps": 0}


def _story(trainer):
    return [(incident.stage, incident.module, incident.details[-1]) for incident in agreed(trainer)]


def check_one_rank_fails_in_a_batch_that_the_other_does_not_have():
    val = batches(2 + 2 * rank(), left=[(1, 3)])
    trainer = fit(Evaluated(norm=nn.BatchNorm1d), batches(3), val=val, max_epochs=2)
    assert _story(trainer) == [("validate", "left", "it arose on rank 1")]
    assert "left" in trainer.precision_plugin.plan and not trainer.precision_plugin.training_plan
    assert "not exact" not in str(trainer.precision_plugin.incidents[0])
    assert trainer.callback_metrics["val_loss"].isfinite()
    if rank() == 0:
        assert "it arose on rank 1" in Path("amp_guard/incidents.jsonl").read_text()


def check_a_redo_keeps_the_buffers_that_ddp_broadcast():
    trainer = fit(Evaluated(norm=nn.BatchNorm1d), batches(3), val=batches(2, left=[(1, 0)]), **NO_SANITY_CHECK)
    assert torch.equal(*gather(trainer.lightning_module.norm.running_mean))


def check_two_ranks_fail_in_different_modules_or_the_same():
    trainer = guarded()
    trainer.validate(Evaluated(), batches(3, left=[(0, 1)], right=[(1, 2)]), verbose=False)
    assert _story(trainer) == [("validate", "left", "it arose on rank 0"), ("validate", "right", "it arose on rank 1")]
    assert {"left", "right"} <= set(trainer.precision_plugin.plan)
    trainer = guarded()
    predictions = trainer.predict(Evaluated(), batches(3, left=[(0, 1), (1, 2)]))
    assert _story(trainer) == [("predict", "left", "it arose on ranks 0 and 1")]
    assert torch.cat(predictions).isfinite().all()


def check_a_step_with_collectives_says_that_its_redo_is_not_exact():
    for middle, faults in ((None, {"left": [(1, 1)]}), (mixes_dtypes, {"signal": [(1, 1)]})):
        trainer = fit(Evaluated(middle, talkative), batches(2), val=batches(3, **faults), **NO_SANITY_CHECK)
        (incident,) = agreed(trainer)
        assert incident.repaired and incident.details[-1] == "it arose on rank 1"
        assert ("not exact" in str(incident)) == (middle is None)  # An error here comes before the collectives.
        assert all(value.isfinite() for value in trainer.callback_metrics.values())


def check_bad_data_is_counted_on_all_ranks():
    trainer = guarded()
    trainer.predict(Evaluated(), batches(3, nan=[(1, 0), (1, 2)]))
    assert [(incident.cause, incident.count) for incident in agreed(trainer)] == [("data", 2)]


def check_raise_stops_every_rank():
    for extra in (None, talkative):
        with pytest.raises(AmpGuardError, match=r"(?s)overflow in left.*rank 1"):
            guarded({"on_fault": "raise"}).validate(Evaluated(extra=extra), batches(3, left=[(1, 1)]), verbose=False)


def check_a_bug_on_one_rank_stops_the_other():
    with pytest.raises(KeyError if rank() else AmpGuardError, match="the user's own"):
        fit(Evaluated(has_a_bug), batches(2), val=batches(4, signal=[(1, 2)]))
