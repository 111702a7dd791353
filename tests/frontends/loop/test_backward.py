"""`AmpGuard.backward`: healthy runs, repairs, and faults that are not about precision."""

import io
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_amp_guard import AmpGuard, AmpGuardError
from tests.frontends.loop.support import (
    Gan,
    Net,
    left_behind,
    scales,
    split,
    squared_error,
    train,
    train_stock,
    updates,
)
from tests.models import Apply, Regressor, assert_identical, batches, fit, is_finite, only_incident

SEARCH = {"init_scale": 2.0**22, "growth_interval": 5}


@pytest.mark.parametrize("how", [{}, {"parts": 4}, {"clip": 0.01}, {"fused": True, "clip": 0.01}], ids=str)
def test_a_healthy_run_equals_grad_scaler(how):
    guard, results, ours = train(Net(), batches(16), **how, **SEARCH)
    assert_identical(ours, train_stock(Net(), batches(16), **how, **SEARCH))
    assert not guard.incidents and not guard.plan
    assert {result.ok for result in results} == {True, False}


def test_a_healthy_gan_equals_one_grad_scaler_for_each_optimizer():
    gan = Gan()
    with gan.guard(**SEARCH) as guard:
        ours = gan.train(batches(20), guard)
    assert_identical(ours, Gan().train_stock(batches(20), **SEARCH))
    assert not guard.incidents
    assert len(scales(guard)) == 2 and all(skipped for _, skipped in updates(guard))


@pytest.mark.parametrize("how", [{}, {"parts": 4}, {"fused": True, "clip": 0.01}], ids=str)
def test_a_repaired_run_equals_one_that_was_given_the_plan(how):
    model = Net()
    guard, results, repaired = train(model, batches(hot=[0]), **how)
    (incident,) = guard.incidents
    assert (incident.step, incident.module, incident.op, incident.action) == (0, "stem", "addmm", "promoted")
    assert [result.incident for result in results] == [incident, *[None] * 7]
    assert all(result.ok and result.loss.isfinite() for result in results)
    assert model.seen == 8 * 16
    assert_identical(repaired, train(Net(), batches(hot=[0]), plan=guard.plan, **how)[2])


def rms_norm(x):
    x = 1000 * x
    return x / (x * x).mean(-1, keepdim=True).sqrt()


FAULTS = {
    "overflow": (None, {"hot": [3]}),
    "dtype error": (lambda x: x.masked_fill(x > 99, -1e9), {}),
    "underflow in backward": (lambda x: x + ((x * 1e-5) * (x * 1e-5)).sum(-1, keepdim=True).sqrt(), {}),
    "hidden overflow": (rms_norm, {}),
    "lost digits": (lambda x: (x + 3e4) - 3e4, {}),
    "bad data": (None, {"nan": [3]}),
    "singularity": (lambda x: x + (x - x).sqrt(), {}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_meets_each_kind_of_fault_as_the_plugin_does(name):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return squared_error(self)(batch)

    def text(incident):
        return re.sub(r"\S+\.py:\d+", "", str(incident))

    function, faults = FAULTS[name]
    trainer = fit(Module(function and Apply(function)), batches(**faults))
    torch.manual_seed(0)
    model = Module(function and Apply(function))
    guard, _, state = train(model, batches(**faults))
    assert list(map(text, guard.incidents)) == [text(only_incident(trainer))]
    assert guard.plan == trainer.precision_plugin.plan
    assert_identical(state["weights"], trainer.model.state_dict())


def test_the_functions_own_code_is_promoted():
    def loss(model):
        return lambda batch: F.mse_loss(model(batch[0]) * 1e6 / 1e6, batch[1]) / 8

    guard, results, _ = train(Net(), batches(), loss=loss)
    (incident,) = guard.incidents
    assert incident.headline == "step 0: fp16 overflow in the step's own code, forward"
    assert "test_backward.py" in incident.source and "Lightning" not in str(incident)
    assert incident.half_flop_share > 0.7 and all(result.ok for result in results)


def test_a_gradient_penalty_is_repaired_in_the_module_of_its_key():
    def build():
        gan = Gan(in_critic=nn.BatchNorm1d(16))
        gan.critic[0].weight.data *= 0.02
        return gan

    gan = build()
    with gan.guard(init_scale=16) as guard:
        repaired = gan.train(batches(), guard)
    assert [(incident.module, incident.phase) for incident in guard.incidents] == [("critic.1", "backward")]
    assert updates(guard) == [(8, 0), (8, 0)]
    gan = build()
    with gan.guard(init_scale=16, plan=guard.plan) as given:
        assert_identical(gan.train(batches(), given), repaired)


def test_a_skipped_update_leaves_no_gradients_and_no_damage():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    before = left_behind(model, optimizer)
    with AmpGuard(model) as guard:
        result = guard.backward(squared_error(model), *batches(1, nan=[0]), optimizer=optimizer)
    optimizer.step()
    assert (result.ok, result.incident.cause) == (False, "data")
    assert all(weight.grad is None for weight in model.parameters())
    assert_identical(left_behind(model, optimizer) | {"rng": 0}, before | {"rng": 0})


def test_a_bad_micro_batch_does_not_cost_the_others():
    _, (result,), _ = train(Net(), batches(1, nan=[0]), parts=4)
    assert result.ok and "left out 1 of 4" in str(result.incident)
    assert result.outputs[0] is None and result.loss == torch.stack(result.outputs[1:]).mean()


def test_a_run_that_has_stopped_learning_ends_with_the_diagnosis():
    with pytest.raises(AmpGuardError, match=r"(?s)The run has stopped learning.*bad values in the batch"):
        train(Net(), batches(nan=range(8)), patience=3)


def test_on_fault():
    with pytest.warns(UserWarning, match=r"AmpGuard\(\.\.\., plan=\{'stem': 'float32'\}\)"):
        guard, _, _ = train(Net(), batches(hot=[3]), on_fault="warn")
    assert updates(guard) == [(7, 1)] and not guard.plan
    model = Net()
    with pytest.raises(AmpGuardError, match="step 3: fp16 overflow in stem"):
        train(model, batches(hot=[3]), on_fault="raise")
    assert is_finite(model)


def test_results_are_detached_and_other_gradients_are_kept():
    gan = Gan()
    (batch,) = batches(1)

    def generator_loss(batch):
        fake = gan.generator(batch[0])
        return {"loss": -gan.critic(fake).mean(), "fake": fake}

    with gan.guard(init_scale=16) as guard:
        guard.backward(gan.critic_loss, batch, optimizer=gan.optimizers[0])
        pending = [weight.grad.clone() for weight in gan.critic.parameters()]
        result = guard.backward(generator_loss, batch, optimizer=gan.optimizers[1])
    assert_identical([weight.grad for weight in gan.critic.parameters()], pending)
    (output,) = result.outputs
    assert output["fake"].shape == (16, 2) and not output["fake"].requires_grad
    assert result.loss == output["loss"] and not result.loss.requires_grad


def test_two_optimizers_can_share_a_backward_pass():
    model = Net()
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    optimizers = [torch.optim.Adam(weights, 1e-2) for weights in (matrices, others)]
    with AmpGuard(model) as guard:
        for batch in batches(hot=[3]):
            guard.backward(squared_error(model), batch, optimizer=optimizers)
            for optimizer in optimizers:
                optimizer.step()
    assert_identical(model.state_dict(), train(Net(), batches(hot=[3]))[2]["weights"])


def test_a_function_may_take_no_batch():
    model = nn.Linear(8, 1)
    with AmpGuard(model, init_scale=1) as guard:
        result = guard.backward(lambda: model(torch.ones(8)).sum(), optimizer=torch.optim.SGD(model.parameters()))
    assert result.ok and torch.equal(model.weight.grad, torch.ones(1, 8))


def test_half_weights_are_widened_and_frozen_ones_stay():
    model = Net(nn.Linear(16, 16).requires_grad_(False)).half()
    guard, results, _ = train(model, batches())
    assert [incident.action for incident in guard.incidents] == ["widened"]
    assert (model.stem.weight.dtype, model.middle.weight.dtype) == (torch.float32, torch.float16)
    assert all(result.ok for result in results)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method", "ignore:The .grad attribute of a Tensor")
def test_a_compiled_model_is_repaired_with_one_recompile():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    net = Net()
    model = torch.compile(nn.Sequential(net.stem, net.norm, net.head), backend=counter, fullgraph=True)
    guard, results, _ = train(model, batches(12, hot=[3, 9]))
    torch.compiler.reset()
    assert guard.plan == {"0": torch.float32} and all(result.ok for result in results)
    assert counter.frame_count == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
def test_a_layer_that_a_compiled_model_shares_gets_no_range_hook(tmp_path):
    net, hooks = Net(), []
    model = torch.compile(nn.Sequential(net.stem, net.norm, net.head), backend="eager")

    def loss_of(batch):
        hooks.append(len(net.stem._forward_hooks))
        return squared_error(model)(batch)

    optimizer = torch.optim.SGD(model.parameters())
    with AmpGuard({"stem": net.stem, "all": model}, log_dir=tmp_path, audit=False, init_scale=256) as guard:
        for batch in batches(8):
            guard.backward(loss_of, batch, optimizer=optimizer)
            optimizer.step()
    torch.compiler.reset()
    assert hooks == [0] * 8


def test_the_plan_is_on_the_model_only_during_a_call():
    model = Net()
    with AmpGuard(model, plan=["stem"]) as guard:
        guard.backward(squared_error(model), *batches(1), optimizer=torch.optim.SGD(model.parameters()))
        assert b"lightning_amp_guard" not in pickle.dumps(model)


def test_a_resumed_run_equals_the_unbroken_one():
    def resume(saved, loader):
        gan = Gan(in_generator=Apply(lambda x: x + (x * 1e6 - x * 1e6)))
        with gan.guard(**SEARCH) as guard:
            if saved:
                saved.seek(0)
                state = torch.load(saved, weights_only=True)
                gan.bare.load_state_dict(state["weights"])
                guard.load_state_dict(state["guard"])
                torch.set_rng_state(state["rng"])
                for optimizer, own in zip(gan.optimizers, state["optimizers"], strict=True):
                    optimizer.load_state_dict(own)
            state = gan.train(loader, guard)
            file = io.BytesIO()
            optimizers = [optimizer.state_dict() for optimizer in gan.optimizers]
            torch.save(state | {"optimizers": optimizers, "guard": guard.state_dict()}, file)
            return state, guard.state_dict(), file

    data = list(batches(16))
    unbroken, resumed = resume(None, data), resume(resume(None, data[:9])[2], data[9:])
    assert_identical(resumed[0], unbroken[0])
    assert resumed[1] == unbroken[1] and resumed[1]["incidents"]


def test_micro_batches_of_a_redone_step_draw_what_they_would_have():
    def run(**options):
        model = Net(nn.Dropout(0.5))
        data = [(torch.cat([a[0], b[0]]), torch.cat([a[1], b[1]])) for a, b in [list(batches(2, hot=[1]))]]
        assert split(data[0], 2)[1][0].abs().max() > 1000
        return train(model, data, parts=2, **options)[2]

    assert_identical(run(), run(plan=["stem"]))
