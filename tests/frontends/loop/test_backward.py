"""`AmpGuard.backward`: its result, several modules and optimizers, and what it does to gradients."""

import io
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_amp_guard import AmpGuard
from tests.frontends.loop.support import Gan, Net, left_behind, scales, squared_error, train, train_stock, updates
from tests.models import Apply, assert_identical, batches

SEARCH = {"init_scale": 2.0**22, "growth_interval": 5}


@pytest.mark.parametrize("how", [{"parts": 4}, {"fused": True, "clip": 0.01}], ids=str)
def test_a_healthy_run_equals_grad_scaler(how):
    guard, results, ours = train(Net(), batches(16), **how, **SEARCH)
    assert_identical(ours, train_stock(Net(), batches(16), **how, **SEARCH))
    assert not guard.incidents and not guard.plan
    assert {result.ok for result in results} == {True, False}


def halving_its_gradient_in_place(loss):
    loss.register_hook(lambda gradient: gradient.mul_(0.5))
    return loss


LOSSES = {
    "fp16": torch.Tensor.half,
    "bf16": torch.Tensor.bfloat16,
    "fp64": torch.Tensor.double,
    "a vector in fp16": lambda loss: loss.half().view(1),
    "hooked": halving_its_gradient_in_place,
}


@pytest.mark.parametrize("scale", [2.0**15, 1000.1])
@pytest.mark.parametrize("convert", LOSSES.values(), ids=LOSSES)
def test_a_plain_step_scales_any_loss_as_grad_scaler_does(convert, scale):
    """The scale keeps growing past fp16's limit."""

    def loss(model):
        return lambda batch: convert(squared_error(model)(batch)) / 64

    options = {"loss": loss, "init_scale": scale, "growth_interval": 3}
    assert_identical(train(Net(), batches(16), audit=False, **options)[2], train_stock(Net(), batches(16), **options))


def test_each_call_follows_the_switch_of_autocasts_cache():
    model, seen = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def loss(batch):
        seen.append(torch.is_autocast_cache_enabled())
        return squared_error(model)(batch)

    with AmpGuard(model, init_scale=1024) as guard:
        for cached, batch in zip([True, False, False, True], batches(4), strict=True):
            with torch.autocast("cpu", enabled=False, cache_enabled=cached):
                guard.backward(loss, batch, optimizer=optimizer)
            optimizer.step()
    assert seen == [True, False, False, True]


@pytest.mark.parametrize("how", [{}, {"parts": 4}], ids=str)
def test_the_result_of_a_repaired_call_has_its_incident(how):
    model = Net()
    guard, results, repaired = train(model, batches(hot=[0]), **how)
    (incident,) = guard.incidents
    assert (incident.step, incident.module, incident.op, incident.action) == (0, "stem", "addmm", "promoted")
    assert [result.incident for result in results] == [incident, *[None] * 7]
    assert all(result.ok and result.loss.isfinite() for result in results)
    assert model.seen == 8 * 16
    assert_identical(repaired, train(Net(), batches(hot=[0]), plan=guard.plan, **how)[2])


def test_a_healthy_gan_equals_one_grad_scaler_for_each_optimizer():
    gan = Gan()
    with gan.guard(**SEARCH) as guard:
        ours = gan.train(batches(20), guard)
    assert_identical(ours, Gan().train_stock(batches(20), **SEARCH))
    assert not guard.incidents
    assert len(scales(guard)) == 2 and all(skipped for _, skipped in updates(guard))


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


def test_micro_batches_whose_results_share_their_memory_add_up():
    memory = {"loss": torch.zeros(()).numpy(), "gradient": torch.zeros(3).numpy()}

    def through(name, values):
        memory[name][...] = values.numpy()
        return torch.from_numpy(memory[name])

    class Graph(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, x):
            ctx.x = x
            return through("loss", (weight.detach() * x).sum())

        @staticmethod
        def backward(ctx, gradient):
            return through("gradient", gradient * ctx.x), None

    model, parts = torch.nn.ParameterList([torch.ones(3)]), [torch.full((3,), value) for value in (1.0, 2.0, 6.0)]
    with AmpGuard(model, init_scale=4.0, audit=False) as guard:
        result = guard.backward(lambda x: Graph.apply(model[0], x), *parts, optimizer=torch.optim.SGD(model))
    assert (result.loss.item(), model[0].grad.tolist()) == (9, pytest.approx([3, 3, 3]))


def test_an_optimizers_own_zero_grad_is_called():
    class PerSample(torch.optim.SGD):
        def zero_grad(self, set_to_none=True):
            model.zero_grad(set_to_none=False)
            model.weight.samples = 0

    def loss_of(x):
        model.weight.samples += len(x)
        return model(x).square().mean()

    optimizer = PerSample([(model := nn.Linear(4, 2)).weight], 0.1)
    model.bias.grad = torch.ones(2)
    with AmpGuard(model, init_scale=128) as guard:
        for _ in range(3):
            guard.backward(loss_of, torch.randn(8, 4), optimizer=optimizer)
            assert model.weight.samples == 8 and model.bias.grad.eq(1).all()
            optimizer.step()
