"""Replays must fit where the fp16 step fits."""

import weakref

import torch
from torch import nn

from tests.front_ends import usually_through
from tests.models import Apply, Regressor, batches


def test_a_replay_that_does_not_fit_is_repeated_with_its_activations_offloaded(front_end):
    def fits_only_offloaded(x):
        offloading = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        if not torch.is_autocast_enabled("cpu") and not offloading:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    assert front_end.train(Regressor(Apply(fits_only_offloaded)), batches(hot=[3])).incident.action == "promoted"


def test_a_step_that_raised_has_freed_its_activations_before_the_redo(front_end):
    class Failing(nn.Module):
        earlier = None
        alive = None

        def forward(self, x):
            Failing.alive = Failing.earlier is not None and Failing.earlier() is not None
            activation = x * 2
            Failing.earlier = Failing.earlier or weakref.ref(activation)
            return activation.masked_fill(x > 9, -1e9)

    front_end.train(Regressor(Failing()), batches(1), {"audit": False})
    assert Failing.alive is False


@usually_through("automatic")
def test_no_precaution_is_taken_that_fits_only_offloaded(front_end):
    def near_limit(x):
        offloading = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        if limited and x.dtype == torch.float32 and not offloading:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.tanh() * 5e4

    for limited in (False, True):
        model = Regressor(nn.Sequential(Apply(near_limit), Apply(lambda x: x / 5e4)))
        run = front_end.train(model, batches(), {"init_scale": 1024})
        assert bool(run.plan) != limited
