"""An incident names the module, op and line that lost the value."""

import inspect

import torch
from torch import nn

from benchmarks.scoreboard.programs import vqvae_ema_codebook
from tests.front_ends import usually_through
from tests.layers import hide_overflow
from tests.models import BF16, Apply, Regressor, batches, start_of


def test_an_exception_that_a_helper_raises_again_keeps_its_first_line(front_end):
    def give_up(error):
        raise error

    def insist(x):
        try:
            assert x.dtype == torch.float32
        except AssertionError as error:
            give_up(error)
        return x

    incident = front_end.train(Regressor(Apply(insist)), batches(2), {"init_scale": 1024}).incident
    assert incident.source.endswith(f"test_blame.py:{insist.__code__.co_firstlineno + 2}")


def test_an_overflow_that_argmin_hides_is_blamed_and_not_its_victim(front_end):
    run = front_end.train(*start_of(vqvae_ema_codebook, 2))
    assert run.incident.module == "coarse_codebook"
    assert set(run.plan) == set(vqvae_ema_codebook.CULPRIT)


def test_lost_digits_are_blamed_on_the_layer_that_lost_them(front_end):
    model, loader = Regressor(), batches(12)
    loader.dataset.tensors[0].mul_(0.01).add_(48.8)
    incident = front_end.train(model, loader, {"init_scale": 1}).incident
    assert (incident.cause, incident.module) == ("rounding", "stem")


def test_an_op_that_only_a_trial_made_raise_is_not_blamed(front_end):
    class Routing(nn.Module):
        def __init__(self):
            super().__init__()
            self.expert = Apply(lambda x: x * 1e7 / 1e7)

        def forward(self, x):
            out, rows = torch.zeros_like(x), torch.arange(0, len(x), 2)
            out[rows] = self.expert(x[rows])
            return out

    incident = front_end.train(Regressor(Routing()), batches(1)).incident
    assert (incident.module, incident.action) == ("middle.expert", "promoted")
    assert "raises" not in str(incident)


def test_the_line_that_lost_a_value_is_blamed_and_not_the_one_that_met_it(front_end):
    def logit(x):
        share = (20 * x).sigmoid().clamp(1e-4, 1 - 1e-4)
        return (1 - share).log()

    run = front_end.train(Regressor(nn.Sequential(nn.Linear(16, 16), Apply(logit))), batches(2), {"init_scale": 64})
    assert run.incidents[0].source.endswith(f":{logit.__code__.co_firstlineno + 1}")


def test_a_result_that_fits_fp16_is_not_called_an_overflow(front_end):
    middle = Apply(lambda x: torch.logit((20 * x).sigmoid(), eps=1e-6))  # The bound 1 - eps rounds to 1.
    incident = front_end.train(Regressor(middle), batches(1)).incident
    assert (incident.module, incident.action, incident.magnitude) == ("middle", "promoted", None)
    assert "overflow" not in str(incident)


def test_the_line_that_rounded_is_blamed_and_not_the_one_that_showed_it(front_end):
    def shift(x):
        shifted = x + 8192
        return shifted - 8192

    incident = front_end.train(Regressor(Apply(shift)), batches(1), {"init_scale": 1024}).incident
    assert (incident.op, incident.source.rpartition(":")[2]) == ("add", str(shift.__code__.co_firstlineno + 1))


@usually_through("fabric")
def test_the_flops_of_an_rnn_count_as_16_bit(front_end):
    middle = nn.Sequential(nn.GRU(16, 64), Apply(lambda pair: hide_overflow(pair[0])), nn.Linear(64, 16))
    assert front_end.train(Regressor(middle), batches(1), {"init_scale": 1024}).incident.half_flop_share > 0.99


def test_rounding_is_blamed_on_its_module_when_the_step_magnifies_it(front_end):
    class Ranking(Regressor):
        def training_step(self, batch, batch_idx):
            scores = self.middle(self.stem(batch[0]))
            return self.head(scores - scores.flip(0)).square().mean()

    assert front_end.train(Ranking(Apply(lambda x: x + 4000)), batches(1), BF16).incident.module == "middle"


def test_an_index_that_rounds_out_of_range_is_blamed_on_the_cast(front_end):
    def look_up(x):
        steps = torch.arange(984, 1000).to(x.dtype)
        return x * torch.linspace(0, 1, 1000)[steps.long()]

    incident = front_end.train(Regressor(Apply(look_up)), batches(1), BF16).incident
    assert (incident.cause, incident.action) == ("rounding", "promoted")
    assert incident.source.endswith(f":{inspect.getsourcelines(look_up)[1] + 1}")
