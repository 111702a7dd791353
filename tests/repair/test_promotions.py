"""A promotion changes precision only, and only upwards; and its incident says what happened."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_amp_guard import Plan, cuda_numerics
from tests.models import (
    Apply,
    Evaluated,
    Regressor,
    batches,
    count_updates,
    fit,
    fit_plain,
    guarded,
    is_finite,
    only_incident,
)


def test_a_promoted_module_edits_the_containers_of_its_caller():
    class Consume(nn.Linear):
        def forward(self, skips, notes):
            notes["dtype"] = skips[-1].dtype
            return super().forward(skips.pop())

    model, first = nn.Sequential(Consume(4, 4)), torch.ones(4).half()
    skips, notes = [first, torch.ones(4).half()], {}
    with Plan({"0": "fp32"}).apply(model), cuda_numerics(), torch.autocast("cpu", torch.float16):
        model[0](skips, notes)
    assert notes == {"dtype": torch.float32}
    assert [id(skip) for skip in skips] == [id(first)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_the_user_keeps_in_another_dtype_stays_there(dtype):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.fast, self.exact = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            x = self.fast(x) * 1e7 / 1e7
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
                x = self.exact(x.float())
            self.dtype = x.dtype
            return x

    model = Regressor(Mixed())
    assert only_incident(fit(model, batches(3))).repaired
    assert model.middle.dtype == dtype


def test_an_op_that_only_a_trial_made_raise_is_not_blamed():
    class Routing(nn.Module):
        def __init__(self):
            super().__init__()
            self.expert = Apply(lambda x: x * 1e7 / 1e7)

        def forward(self, x):
            out, rows = torch.zeros_like(x), torch.arange(0, len(x), 2)
            out[rows] = self.expert(x[rows])
            return out

    incident = only_incident(fit(Regressor(Routing()), batches(1)))
    assert (incident.module, incident.action) == ("middle.expert", "promoted")
    assert "raises" not in str(incident)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # Forward-mode autograd scripts its decompositions.
def test_an_overflow_under_forward_mode_autograd_is_repaired():
    middle = Apply(lambda x: sum(torch.func.jvp(lambda y: y * 1e7 / 1e7, (x,), (x.sin(),))))
    trainer = fit(Regressor(middle), batches(2))
    assert (only_incident(trainer).module, count_updates(trainer)) == ("middle", [(2, 0)])


def test_complex_weights_train():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(9, dtype=torch.cfloat))

        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(x.float()) * self.weight)

    model = Regressor(Spectral())
    assert count_updates(fit(model, batches(3), {"init_scale": 256})) == [(3, 0)]
    assert (model.middle.weight != 1).any()


def test_a_module_pickled_during_a_run_does_not_name_the_package():
    class Saving(Regressor):
        def on_train_epoch_end(self):
            self.saved = pickle.dumps(self.stem)

    model = Saving()
    assert "stem" in fit(model, batches(3, hot=[1])).precision_plugin.plan
    assert b"lightning_amp_guard" not in model.saved


def test_a_plan_follows_its_model_to_the_next_trainer():
    model = Evaluated()
    plan = fit(model, batches(3, hot=[1]), val=batches(1)).precision_plugin.plan
    later = guarded()
    assert torch.cat(later.predict(model, batches(2, hot=[1]))).isfinite().all()
    assert later.precision_plugin.plan == plan
    assert not later.precision_plugin.incidents


def test_a_stock_trainer_that_leaves_the_repairs_behind_is_named(caplog):
    model = Regressor()
    plan = fit(model, batches(2, hot=[1])).precision_plugin.plan
    fit_plain(Regressor(), batches(1))
    fit_plain(model, batches(1), "32-true")
    with plan.apply(model):
        fit_plain(model, batches(1))
    assert "without the repairs" not in caplog.text
    fit_plain(model, batches(1))
    assert "repaired this Regressor, and this Trainer runs it in plain 16-mixed, without the repairs" in caplog.text


def test_below_gives_the_plan_of_a_part():
    plan = Plan({"net": "fp32", "net.body": "fp16", "net2.head": "fp32"})
    assert plan.below("net") == Plan({"": "fp32", "body": "fp16"})
    assert plan.below("net.tail") == Plan({"": "fp32"})
    assert plan.below("other") == Plan()


def test_the_options_of_a_resumed_run_win(tmp_path, caplog):
    fit(Regressor(), batches(3, hot=[1])).save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit(Regressor(), batches(3), {"never_promote": ["stem"]}, ckpt_path=tmp_path / "last.ckpt", max_epochs=2)
    assert "stem" not in resumed.precision_plugin.plan
    assert "never_promote" in caplog.text


def own_cast(x):
    return (x.float() * 1e6).half().float() / 1e6


def own_block(x):
    with torch.autocast("cuda", torch.float16):
        return F.linear(x.float(), 1e6 * torch.eye(16)).float() / 1e6


@pytest.mark.parametrize("function", [own_cast, own_block])
def test_an_overflow_in_the_users_own_fp16_is_repaired(function):
    model = Regressor(Apply(function))
    trainer = fit(model, batches(3), {"init_scale": 256})
    incident = only_incident(trainer)
    assert (incident.cause, incident.module, incident.action) == ("overflow", "middle", "promoted")
    assert f"test_promotions.py:{function.__code__.co_firstlineno + 1}" in str(incident)
    assert count_updates(trainer) == [(3, 0)]
    assert is_finite(model)


def test_a_kernel_that_takes_only_16_bits_does_not_defeat_a_diagnosis():
    def kernel(x):
        if x.dtype != torch.float16:
            raise RuntimeError("this kernel takes only fp16")
        return x.tanh()

    model = Regressor(nn.Sequential(nn.Linear(16, 16), Apply(kernel)))
    incident = only_incident(fit(model, batches(3, hot=[1])))
    assert (incident.module, incident.action) == ("stem", "promoted")


def test_a_redone_step_makes_its_update_at_the_scale_that_the_replay_proved():
    trainer = fit(Regressor(), batches(1, hot=[0]), {"init_scale": 2.0**30})
    assert "redid the step" in str(only_incident(trainer))
    assert count_updates(trainer) == [(1, 0)]


def test_a_fit_that_made_no_update_says_so(caplog):
    assert count_updates(fit(Regressor(), batches(2), {"init_scale": 2.0**30})) == [(0, 2)]
    assert "no update" in caplog.text


def test_the_line_that_lost_a_value_is_blamed_and_not_the_one_that_met_it():
    def logit(x):
        share = (20 * x).sigmoid().clamp(1e-4, 1 - 1e-4)
        return (1 - share).log()

    trainer = fit(Regressor(nn.Sequential(nn.Linear(16, 16), Apply(logit))), batches(2), {"init_scale": 64})
    assert trainer.precision_plugin.incidents[0].source.endswith(f":{logit.__code__.co_firstlineno + 1}")


@pytest.mark.parametrize(
    ("damage", "named"),
    [(lambda state: state.pop("scaler"), "scaler"), (lambda state: state["scaler"].update(scale=math.nan), "scale")],
)
def test_a_damaged_state_is_refused_with_its_cause(damage, named):
    state = fit(Regressor(), batches(1)).precision_plugin.state_dict()
    damage(state)
    with pytest.raises(ValueError, match=named):
        guarded().precision_plugin.load_state_dict(state)


def test_a_huge_plan_file_is_refused(tmp_path):
    with open(tmp_path / "plan.json", "wb") as file:
        file.write(b"{")
        file.truncate(1 << 30)
    with pytest.raises(ValueError, match="at most 16"):
        Plan.load(tmp_path / "plan.json")


def test_an_overflow_is_followed_through_complex_numbers():
    model = Regressor(Apply(lambda x: torch.fft.irfft(torch.fft.rfft(x.float()))))
    incident = only_incident(fit(model, batches(3, hot=[1])))
    assert (incident.cause, list(incident.plan)) == ("overflow", ["stem"])


def test_a_half_tensor_in_an_attribute_is_widened_in_the_reference_too():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(16).half()

        def forward(self, x):
            self.total += 3e4
            return x + self.total / 1e6

    model = Regressor(Total())
    assert only_incident(fit(model, batches(4))).action == "promoted"
    assert model.middle.total.tolist() == [12e4] * 16


def test_a_step_that_uses_the_scaler_loses_no_batch_to_a_real_overflow():
    class Penalised(Regressor):
        def training_step(self, batch, batch_idx):
            x, scaler = batch[0].requires_grad_(), self.trainer.scaler
            prediction = self(x)
            (slope,) = torch.autograd.grad(scaler.scale(prediction.float().mean()), x, create_graph=True)
            return F.mse_loss(prediction, batch[1]) + (slope / scaler.get_scale()).square().sum()

    model = Penalised()
    model.norm = nn.LayerNorm(16)
    trainer = fit(model, batches(5, hot=[3]), {"init_scale": 2.0**13})
    assert only_incident(trainer).module == "stem"
    assert count_updates(trainer) == [(5, 0)]


def test_a_result_that_fits_fp16_is_not_called_an_overflow():
    middle = Apply(lambda x: torch.logit((20 * x).sigmoid(), eps=1e-6))  # The bound 1 - eps rounds to 1.
    incident = only_incident(fit(Regressor(middle), batches(1)))
    assert (incident.module, incident.action, incident.magnitude) == ("middle", "promoted", None)
    assert "overflow" not in str(incident)
