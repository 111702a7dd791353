"""Scenarios: updates that round away or overflow."""

import functools
from unittest import mock

import pytest
import torch

from tests.distributed import sharded
from tests.distributed.support import AUDITED, IN_BF16, Net, agreed, batches, fit, rank, weights


def _with(model, optimizer):
    model.configure_optimizers = lambda: optimizer(model.parameters())
    return model


class _DividesInHalf(torch.optim.SGD):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            small = (1e-6 * weight.grad.sign() + 2e-6).half()
            weight.grad *= small / (small * small).sqrt()
        return super().step(closure)


def check_ranks_take_the_remedy_that_fits_on_all_and_round_alike():
    adam = functools.partial(torch.optim.AdamW, lr=2e-5)
    for free, remedy in ((1e9, "summed in fp32"), (0, "stochastically")):
        model = _with(Net().bfloat16(), adam)
        torch.manual_seed(rank())
        with mock.patch("lightning_amp_guard._guard.lost_updates.free_memory", return_value=free if rank() else 1e9):
            trainer = fit(model, batches(6), AUDITED | IN_BF16)
        (incident,) = agreed(trainer)
        assert remedy in str(incident), incident
        assert not torch.equal(weights(trainer)["hidden.weight"], Net().bfloat16().hidden.weight)


def check_a_first_update_is_made_again_on_all_ranks():
    for train, make in ((fit, Net), (sharded._fit, sharded.ShardedNet)):
        trainer = train(_with(make(), _DividesInHalf), batches(3))
        assert [(one.op, one.repaired) for one in agreed(trainer)] == [("_DividesInHalf.step()", True)]


def check_a_bad_batch_on_one_rank_under_lbfgs():
    model = _with(Net(), functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=2))
    assert [one.cause for one in agreed(fit(model, batches(3, nan=[(1, 1)]), IN_BF16))] == ["data"]


def check_a_weight_that_a_step_turns_to_fp16_is_refused_as_in_stock():
    def narrows(x, signal):
        if model.global_step == 3:
            model.head.bias.data = model.head.bias.data.half()
        return x

    model = Net(narrows)
    with pytest.raises(ValueError, match="unscale FP16 gradients"):
        fit(model, batches(), ddp={"find_unused_parameters": True})
