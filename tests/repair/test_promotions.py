"""A promotion changes precision only, and only upwards."""

import functools
import queue
import weakref
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_amp_guard import Plan, cuda_numerics
from tests.front_ends import in_turn
from tests.models import Apply, Evaluated, Regressor, batches, count_updates, fit, guarded, is_finite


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


@in_turn("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_the_user_keeps_in_another_dtype_stays_there(front_end, dtype):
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
    assert front_end.train(model, batches(3)).incident.repaired
    assert model.middle.dtype == dtype


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # Forward-mode autograd scripts its decompositions.
def test_an_overflow_under_forward_mode_autograd_is_repaired(front_end):
    middle = Apply(lambda x: sum(torch.func.jvp(lambda y: y * 1e7 / 1e7, (x,), (x.sin(),))))
    run = front_end.train(Regressor(middle), batches(2))
    assert (run.incident.module, run.updates) == ("middle", (2, 0))


def test_a_promoted_module_shares_the_attributes_of_its_argument():
    def counts(x):
        x.visits += 1
        return x

    model, x = nn.Sequential(Apply(counts)), torch.ones(2).half()
    x.visits = 1
    Plan({"0": "float32"}).apply(model)
    with torch.autocast("cpu", torch.float16):
        assert (model(x).dtype, x.visits) == (torch.float32, 2)


def test_below_gives_the_plan_of_a_part():
    plan = Plan({"net": "fp32", "net.body": "fp16", "net2.head": "fp32"})
    assert plan.below("net") == Plan({"": "fp32", "body": "fp16"})
    assert plan.below("net.tail") == Plan({"": "fp32"})
    assert plan.below("other") == Plan()


def own_cast(x):
    return (x.float() * 1e6).half().float() / 1e6


def own_block(x):
    with torch.autocast("cuda", torch.float16):
        return F.linear(x.float(), 1e6 * torch.eye(16)).float() / 1e6


@in_turn("function", [own_cast, own_block])
def test_an_overflow_in_the_users_own_fp16_is_repaired(front_end, function):
    model = Regressor(Apply(function))
    run = front_end.train(model, batches(3), {"init_scale": 256})
    incident = run.incident
    assert (incident.cause, incident.module, incident.action) == ("overflow", "middle", "promoted")
    assert f"test_promotions.py:{function.__code__.co_firstlineno + 1}" in str(incident)
    assert run.updates == (3, 0)
    assert is_finite(model)


def test_a_kernel_that_takes_only_16_bits_does_not_defeat_a_diagnosis(front_end):
    def kernel(x):
        if x.dtype != torch.float16:
            raise RuntimeError("this kernel takes only fp16")
        return x.tanh()

    model = Regressor(nn.Sequential(nn.Linear(16, 16), Apply(kernel)))
    incident = front_end.train(model, batches(3, hot=[1])).incident
    assert (incident.module, incident.action) == ("stem", "promoted")


def test_an_overflow_is_followed_through_complex_numbers(front_end):
    model = Regressor(Apply(lambda x: torch.fft.irfft(torch.fft.rfft(x.float()))))
    incident = front_end.train(model, batches(3, hot=[1])).incident
    assert (incident.cause, list(incident.plan)) == ("overflow", ["stem"])


def test_a_half_tensor_in_an_attribute_is_widened_in_the_reference_too(front_end):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(16).half()

        def forward(self, x):
            self.total += 3e4
            return x + self.total / 1e6

    model = Regressor(Total())
    assert front_end.train(model, batches(4)).incident.action == "promoted"
    assert model.middle.total.tolist() == [12e4] * 16


def test_a_huge_plan_file_is_refused(tmp_path):
    with open(tmp_path / "plan.json", "wb") as file:
        file.write(b"{")
        file.truncate(1 << 30)
    with pytest.raises(ValueError, match="at most 16"):
        Plan.load(tmp_path / "plan.json")


def test_the_steps_own_code_is_promoted(front_end):
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0]) * 1e6 / 1e6, batch[1]) / 8

    run = front_end.train(Model())
    assert (run.incident.module, run.incident.action) == ("", "promoted")
    assert "test_promotions.py" in run.incident.source
    assert run.incident.half_flop_share > 0.7 and run.updates == (8, 0)
    if not front_end.has_trainer:
        assert run.incident.headline == "step 0: fp16 overflow in the step's own code, forward"
        assert "Lightning" not in str(run.incident)


def shallow_copy(module):
    """A copy whose weights are functions of the original's, as libraries for meta-learning make it."""
    twin = module.__new__(type(module))
    twin.__dict__ = module.__dict__ | {
        "_parameters": {name: weight.clone() for name, weight in module._parameters.items()},
        "_modules": {name: shallow_copy(child) for name, child in module._modules.items()},
    }
    return twin


class Doubling(Regressor):
    """From the batch `start` on, it computes with copies of its layers that have twice the weights."""

    def __init__(self, start):
        super().__init__(optimizer=torch.optim.SGD)
        self.norm, self.drop, self.start = nn.LayerNorm(16), nn.Identity(), start

    def forward(self, x):
        layers = [self.stem, self.head]
        if len(self.losses) >= self.start:
            layers = list(map(shallow_copy, layers))
            for layer in layers:
                layer._parameters["weight"] = 2 * layer.weight
        return layers[1](self.norm(layers[0](x)))


@pytest.mark.parametrize("start", [0, 4])
def test_a_shallow_copy_of_a_promoted_module_uses_its_own_weights(front_end, start):
    wanted = front_end.train_fp32(Doubling(start), batches(hot=[2]))
    run = front_end.train(Doubling(start), batches(hot=[2]), {"init_scale": 1024})
    assert run.updates == (8, 0)
    torch.testing.assert_close(run.weights, wanted.weights, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float32-strict"])
def test_a_shallow_copy_follows_an_applied_plan(dtype):
    model, x = nn.Sequential(nn.Linear(4, 4, bias=True)), torch.randn(3, 4)
    with Plan({"0": dtype}).apply(model), torch.autocast("cpu", torch.bfloat16):
        twin = shallow_copy(model)
        twin[0]._parameters["bias"] = model[0].bias + 1
        torch.testing.assert_close(twin(x), model(x) + 1)


class Encoder(nn.Linear):
    @torch.enable_grad()
    def forward(self, x):
        return checkpoint(self.encode, x, use_reentrant=False)

    def encode(self, x):
        return x * self.bias


def test_a_shallow_copy_uses_its_own_weights_in_decorated_methods_and_callbacks():
    model, x = Encoder(4, 4), torch.randn(4)
    with Plan([""]).apply(model):
        twin = shallow_copy(model)
        twin._parameters["bias"] = torch.full((4,), 5.0)
        assert torch.equal(twin(x), 5 * x) and torch.equal(twin.encode(x), 5 * x)
        assert torch.equal(model(x), model.bias * x)


def test_a_promoted_method_keeps_no_tensor_of_its_caller_alive():
    model, x = Encoder(4, 4).requires_grad_(False), torch.randn(4)
    with Plan([""]).apply(model):
        model.encode(x)
        reference = weakref.ref(x)
        del x
        assert reference() is None


class Halved(nn.Linear):
    def forward(self, x):
        return super().forward(x).abs() / 2


def patch_forward(model):
    forward = model.stem.forward
    model.stem.forward = lambda x: forward(x).abs()


def remove_a_patch(model):
    del model.stem.forward


def change_the_class(model):
    model.stem.__class__ = Halved


def replace_the_module(model):
    old, model.stem = model.stem, Halved(8, 16)
    model.stem.weight, model.stem.bias = old.weight, old.bias


def wrap_the_module(model):
    model.moved = nn.Sequential(model.stem)
    del model.stem
    model.stem = model.moved.forward


@in_turn("change", [patch_forward, remove_a_patch, change_the_class, replace_the_module, wrap_the_module])
def test_the_plan_follows_a_change_to_a_promoted_module(front_end, change):
    def train(how, *options):
        def before_batch(batch_idx, guard):
            if batch_idx == 0 and change is remove_a_patch:
                patch_forward(model)
            if batch_idx == 5:
                change(model)

        model = Regressor(optimizer=torch.optim.SGD)
        model.norm, model.drop = nn.LayerNorm(16), nn.Identity()
        return how(model, batches(10, hot=[2, 5, 8]), *options, before_batch=before_batch)

    wanted, run = train(front_end.train_fp32), train(front_end.train, {"init_scale": 1024})
    assert run.updates == (10, 0)
    torch.testing.assert_close(run.weights, wanted.weights, rtol=0, atol=1e-4)


def test_a_patch_that_comes_and_goes_leaves_no_region_behind():
    class Patching(Evaluated):
        def on_validation_start(self):
            self.patch = mock.patch.object(self.stem, "forward", wraps=self.stem.forward)
            self.patch.start()

        def on_validation_end(self):
            self.patch.stop()
            del self.patch

    trainer = fit(model := Patching(), batches(6, hot=[1, 4]), val=batches(1), val_check_interval=2)
    assert (len(trainer.precision_plugin.incidents), count_updates(trainer)) == (1, [(6, 0)])
    assert "forward" not in vars(model.stem)


def test_an_entry_outlasts_a_validation_without_its_module():
    class Swapping(Evaluated):
        def on_validation_start(self):
            self.middle = nn.Sequential(nn.Sequential(self.middle))

        def on_validation_end(self):
            self.middle = self.middle[0][0]

    model, dtypes = Swapping(nn.Sequential(OrderedDict(inner=nn.Linear(16, 16)))), []
    model.middle.inner.register_forward_hook(lambda _, x, out: dtypes.append(out.dtype) if model.training else None)
    fit(model, batches(6), {"plan": ["middle.inner"], "init_scale": 1024}, val=batches(1), val_check_interval=2)
    assert dtypes == [torch.float32] * 6


def test_a_change_outside_the_plan_keeps_its_regions(front_end):
    def before_batch(batch_idx, guard):
        model.middle = Apply(torch.clone)

    model, regions = Regressor(), queue.SimpleQueue()
    model.stem.register_forward_hook(lambda module, *_: regions.put(module.forward))
    front_end.train(model, batches(4), {"plan": ["stem"], "init_scale": 1024}, before_batch=before_batch)
    assert len({regions.get() for _ in range(4)}) == 1  # New ones would make torch.compile compile again.


def test_a_forward_that_is_a_partial_method_is_repaired(front_end):
    class Stem(nn.Linear):
        forward = functools.partialmethod(nn.Linear.forward)

    model = Regressor()
    model.stem.__class__ = Stem
    assert list(front_end.train(model, batches(hot=[3])).plan) == ["stem"]


def test_a_plan_that_is_applied_around_each_validation_leaves_no_region_behind():
    class Serving(Evaluated):
        def on_validation_start(self):
            self.applied = self.trainer.precision_plugin.plan.apply(self)

        def on_validation_end(self):
            self.applied.remove()
            del self.applied

    trainer = fit(model := Serving(), batches(6, hot=[1, 4]), val=batches(1), val_check_interval=2)
    assert (len(trainer.precision_plugin.incidents), count_updates(trainer)) == (1, [(6, 0)])
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_layer_that_is_replaced_in_a_shortened_sequential_gets_the_plan(front_end):
    def before_batch(batch_idx, guard):
        if batch_idx == 4:
            del model.stem[-1]
        if batch_idx == 5:
            old, model.stem[0] = model.stem[0], nn.Linear(8, 16)
            model.stem[0].weight, model.stem[0].bias = old.weight, old.bias

    model = Regressor()
    model.stem = nn.Sequential(model.stem, nn.Identity())
    run = front_end.train(model, batches(hot=[2, 6]), {"init_scale": 1024}, before_batch=before_batch)
    assert (run.incident.step, run.updates) == (2, (8, 0))


def test_evaluating_a_checkpoint_drops_only_the_entry_whose_module_is_gone():
    pins = {"plan": ["stem", "middle.0"], "init_scale": 1024}
    fit(Evaluated(nn.Sequential(nn.Tanh())), batches(2), pins).save_checkpoint("run.ckpt")
    trainer, model = guarded(), Evaluated()
    trainer.validate(model, batches(1), ckpt_path="run.ckpt", verbose=False)
    trainer.test(model, batches(1), verbose=False)
    assert list(trainer.precision_plugin.plan) == ["stem"]
