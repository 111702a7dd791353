"""Scenarios: DDP training in which the step raises."""

import warnings

import pytest
from torch import nn

from lightning_amp_guard import AmpGuardError
from tests.distributed.support import (
    STATIC,
    UNUSED,
    Net,
    TwoOptimizers,
    agreed,
    assert_repaired,
    batches,
    fit,
    fit_plain,
    has_a_bug,
    mixes_dtypes,
    mixes_dtypes_in_backward,
    rank,
    talkative,
    updates,
)

# The head's gradients fill a bucket of their own, which is on its way when the backward pass raises.
SMALL_BUCKETS = {"bucket_cap_mb": 1e-5}


def _repairs(middle, signal, where, ddp=None, make=Net, extra=talkative, **options):
    loader = batches(6 if options else max(step for _, step in signal) + 2, signal=signal)
    trainer = fit(make(middle, extra, nn.BatchNorm1d), loader, ddp=ddp, **options)
    plain = fit_plain(make(None, extra, nn.BatchNorm1d), loader, ddp, **options)
    assert_repaired(trainer, "middle", where, cause="dtype", like=plain)


def check_a_dtype_error_on_all_ranks():
    every_step = [(where, step) for where in (0, 1) for step in range(2)]
    for middle in (mixes_dtypes, mixes_dtypes_in_backward):
        _repairs(middle, every_step, "ranks 0 and 1")
    _repairs(mixes_dtypes, every_step, "ranks 0 and 1", UNUSED, TwoOptimizers)


def check_a_dtype_error_in_one_forward_pass():
    for ddp, step in (({}, 0), ({}, 1), (UNUSED, 1), (STATIC, 0), (STATIC, 2)):
        _repairs(mixes_dtypes, [(1, step)], "rank 1", ddp)
    _repairs(mixes_dtypes, [(0, 4)], "rank 0", extra=None, accumulate_grad_batches=3)


def check_a_dtype_error_in_one_backward_pass():
    for ddp, step in ((SMALL_BUCKETS, 2), (SMALL_BUCKETS | UNUSED, 1), (STATIC, 0), (SMALL_BUCKETS | STATIC, 2)):
        _repairs(mixes_dtypes_in_backward, [(1, step)], "rank 1", ddp)
    _repairs(mixes_dtypes_in_backward, [(0, 4)], "rank 0", {"gradient_as_bucket_view": True}, accumulate_grad_batches=3)


def check_a_dtype_error_between_two_collectives():
    def extra(model, prediction):
        first = talkative(model, prediction)
        return first + model.middle(prediction, (rank(), model.global_step) == (1, 3)).mean() * talkative(
            model, prediction
        )

    trainer = fit(Net(mixes_dtypes, extra), batches())
    assert_repaired(trainer, "middle", "rank 1", cause="dtype", like=fit_plain(Net(None, extra), batches()))


def check_a_dtype_error_after_the_first_optimizer_has_stepped():
    for middle in (mixes_dtypes, mixes_dtypes_in_backward):
        _repairs(middle, [(1, 1)], "rank 1", SMALL_BUCKETS | UNUSED, TwoOptimizers)


def check_a_dtype_error_after_the_last_backward_pass_is_settled_in_the_next_step():
    trainer = fit(TwoOptimizers(afterwards=mixes_dtypes), batches(signal=[(1, 3)]), ddp=UNUSED)
    assert_repaired(trainer, "afterwards", "rank 1", cause="dtype", like=fit_plain(TwoOptimizers(), batches(), UNUSED))
    assert trainer.global_step == 12


def check_manual_accumulation():
    class Accumulates(Net):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    model = Accumulates(mixes_dtypes)
    model.automatic_optimization = False
    assert_repaired(fit(model, batches(4, signal=[(1, 0)])), "middle", "rank 1", cause="dtype")


def check_a_bug_on_one_rank_goes_up_there_and_stops_the_other():
    for ddp, where, options in (({}, 1, {}), (UNUSED, 0, {}), (STATIC, 1, {}), ({}, 1, {"accumulate_grad_batches": 2})):
        expected = KeyError if rank() == where else AmpGuardError
        with pytest.raises(expected, match="the user's own") as caught:
            fit(Net(has_a_bug), batches(signal=[(where, 4)]), ddp=ddp, **options)
        if rank() == where:
            assert caught.value.args == ("the user's own",)
            assert caught.traceback[-1].name == "has_a_bug"
        else:
            assert (caught.value.incident.cause, caught.value.incident.module) == ("model", "middle")
            assert f"on rank {where}" in str(caught.value)


def check_a_bug_in_one_backward_pass():
    def in_backward(x, signal):
        x.register_hook(lambda gradient: has_a_bug(gradient, signal))
        return x

    with pytest.raises(KeyError if rank() else AmpGuardError, match="the user's own"):
        fit(Net(in_backward), batches(signal=[(1, 3)]), ddp=SMALL_BUCKETS)


def check_a_bug_on_all_ranks_goes_up_on_all():
    for step in (0, 3):
        with pytest.raises(KeyError, match="the user's own"):
            fit(Net(has_a_bug), batches(signal=[(0, step), (1, step)]))


def check_a_dtype_error_that_may_not_be_repaired():
    for on_fault, own in (("warn", RuntimeError), ("raise", AmpGuardError)):
        with warnings.catch_warnings(), pytest.raises(RuntimeError) as caught:
            warnings.filterwarnings("ignore", "amp-guard, step 3: dtype error")
            fit(Net(mixes_dtypes, talkative), batches(signal=[(1, 3)]), {"on_fault": on_fault})
        assert caught.type is (own if rank() else AmpGuardError)


def check_an_error_on_one_rank_and_an_overflow_on_the_other():
    trainer = fit(Net(mixes_dtypes), batches(left=[(0, 3)], signal=[(1, 3)]))
    assert "middle failed too, on rank 1" in str(*agreed(trainer))
    assert updates(trainer) == [(6, 0)]
