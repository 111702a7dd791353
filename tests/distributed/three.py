"""Scenarios: three ranks, so that some rank neither leads nor fails, and weights do not shard evenly."""

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_amp_guard import AmpGuardError
from tests.distributed.gathered import Gathered
from tests.distributed.support import (
    AUDITED,
    Evaluated,
    Net,
    agreed,
    assert_repaired,
    batches,
    fit,
    fit_plain,
    has_a_bug,
    mixes_dtypes,
    normalises,
    rank,
    updates,
    weights,
)


def check_three_healthy_ranks_equal_16_mixed():
    ours = fit(Net(), batches(8), AUDITED | {"init_scale": 2.0**19})
    assert agreed(ours) == [] and all(updates(ours)[0])
    torch.testing.assert_close(weights(ours), weights(fit_plain(Net(), batches(8), scale=2.0**19)), rtol=0, atol=0)


def check_two_of_three_ranks_fail_in_different_modules():
    loader = batches(4, left=[(1, 2)], right=[(2, 3)])
    trainer = fit(Net(), loader, accumulate_grad_batches=2)
    assert_repaired(trainer, "left", "rank 1", like=fit_plain(Net(), loader, accumulate_grad_batches=2))
    assert "right failed too, on rank 2" in trainer.precision_plugin.incidents[0].details


def check_an_audit_on_the_third_rank_repairs_all():
    assert_repaired(fit(Net(normalises), batches(2, signal=[(2, 1)]), AUDITED), "middle", "rank 2")


def check_two_of_three_ranks_raise_in_fp16():
    trainer = fit(Net(mixes_dtypes), batches(4, signal=[(0, 2), (2, 2)]))
    assert_repaired(trainer, "middle", "ranks 0 and 2", cause="dtype", like=fit_plain(Net(), batches(4)))


def check_a_bug_on_the_third_rank_stops_all():
    with pytest.raises(KeyError if rank() == 2 else AmpGuardError, match="the user's own"):
        fit(Net(has_a_bug), batches(4, signal=[(2, 2)]))


def check_bad_data_on_one_of_three_ranks():
    trainer = fit(Net(), batches(4, nan=[(1, 2)]))
    assert [incident.cause for incident in agreed(trainer)] == ["data"]
    assert updates(trainer) == [(3, 1)]


def check_three_ranks_validate_different_numbers_of_batches():
    trainer = fit(Evaluated(), batches(2), val=batches(2 + rank(), left=[(2, 3)]))
    assert_repaired(trainer, "left", "rank 2")
    assert trainer.callback_metrics["val_loss"].isfinite()


def check_three_uneven_shards_that_gather_in_fp16():
    loader = batches(3, left=[(2, 1)])
    trainer = fit(Gathered(), loader, AUDITED, strategy=ModelParallelStrategy(3, 1))
    assert_repaired(trainer, "left", "rank 2", like=fit_plain(Evaluated(), loader))
