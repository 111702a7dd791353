"""`GuardedScaler` in the textbook loop."""

import collections
import contextlib
import copy
import gc
import math
import pickle
import weakref
from unittest.mock import ANY

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_amp_guard import AmpGuard, GuardedScaler, cuda_numerics
from tests.models import Apply, Regressor, assert_identical, batches, is_finite

OPTIONS = {"init_scale": 1024.0, "growth_interval": 3}


def mse(model, x, y):
    return F.mse_loss(model(x), y) / 8


def train(
    model,
    scaler,
    loader,
    loss_of=mse,
    *,
    accumulate=1,
    clip=None,
    dtype=torch.float16,
    reads=None,
    split=False,
    after=None,
):
    """Returns the losses. With `split`, two optimizers share the weights out. `after` follows each backward pass."""
    weights = list(model.parameters())
    optimizers = [torch.optim.Adam(part, 1e-2) for part in ([weights[:2], weights[2:]] if split else [weights])]
    losses = []
    for index, (x, y) in enumerate(loader, 1):
        with torch.autocast("cpu", dtype):
            loss = loss_of(model, x, y)
        assert reads is None or reads(loss)
        scaler.scale(loss / accumulate).backward()
        if after:
            after()
        if index % accumulate == 0:
            for optimizer in optimizers:
                if clip:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        losses.append(loss.item())
    return losses


def guarded(model, loader, *args, options=OPTIONS, **how):
    with GuardedScaler(model, **options) as scaler:
        return scaler, train(model, scaler, loader, *args, **how)


LOOPS = {
    "plain": {},
    "accumulated and clipped": {"accumulate": 2, "clip": 0.1},
    "two optimizers": {"split": True, "clip": 0.1},
    "reads the loss": {"reads": lambda loss: math.isfinite(loss.item())},
    "tests the loss": {"reads": torch.isfinite, "accumulate": 3},
}


@pytest.mark.parametrize("how", LOOPS.values(), ids=LOOPS)
def test_a_healthy_loop_equals_grad_scaler(how):
    options = {"init_scale": 2.0**21, "growth_interval": 2}  # Some updates overflow.
    with cuda_numerics():
        stock, theirs = Regressor(), torch.amp.GradScaler("cpu", **options)
        wanted = train(stock, theirs, batches(12), **how), stock.state_dict(), torch.get_rng_state()
    model, calls = Regressor(), []
    model.stem.register_forward_hook(lambda *_: calls.append(None))
    scaler, losses = guarded(model, batches(12), options=options, **how)
    assert_identical((losses, model.state_dict(), torch.get_rng_state()), wanted)
    assert (scaler.incidents, len(calls)) == ([], 12)
    assert scaler.state_dict() == theirs.state_dict() | {"GuardedPrecision": ANY}


def checkpointed(model, x, y):
    return F.mse_loss(checkpoint(model, x, use_reentrant=False), y) / 8


def penalized(model, x, y):
    output = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return (F.mse_loss(output, y) + slope.square().mean()) / 8


def catching(model, x, y):
    loss = mse(model, x, y)
    with contextlib.suppress(RuntimeError):
        model.head(x)
    return loss


def detaching(model, x, y):
    """As for a critic, which learns from a generator's detached samples."""
    return F.mse_loss(model.head(model.norm(model.stem(x)).detach()), y) / 8


def carrying():
    """Returns a loss with a state that goes from one update to the next, as in truncated backpropagation."""
    carried = [torch.zeros(2)]

    def loss_of(model, x, y):
        carried.append(carried.pop().detach() / 2 + model(x))
        return F.mse_loss(carried[0], y) / 8

    return loss_of


def evaluates(model, grad):
    with torch.set_grad_enabled(grad), torch.autocast("cpu", torch.float16):
        return model.head(torch.ones(16))


def saves(model):
    return pickle.dumps(copy.deepcopy(model))


HABITS = {
    "checkpointing": lambda model: {"loss_of": checkpointed},
    "a gradient penalty": lambda model: {"loss_of": penalized},
    "a caught exception": lambda model: {"loss_of": catching},
    "detached features": lambda model: {"loss_of": detaching},
    "a detached state": lambda model: {"loss_of": carrying()},
    "no_grad before backward": lambda model: {"reads": lambda _: evaluates(model, False) is not None},
    "a forward pass after backward": lambda model: {"after": lambda: evaluates(model, True), "accumulate": 2},
    "no_grad after backward": lambda model: {"after": lambda: evaluates(model, False), "accumulate": 2},
    "saving": lambda model: {"after": lambda: saves(model.stem)},
}


@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
def test_a_loops_habits_change_nothing_and_do_not_hinder_a_repair(habit):
    with cuda_numerics():
        wanted = train(stock := Regressor(), torch.amp.GradScaler("cpu", **OPTIONS), batches(4), **habit(stock))
    scaler, losses = guarded(model := Regressor(), batches(4), **habit(model))
    assert_identical((losses, model.state_dict()), (wanted, stock.state_dict()))
    assert not scaler.incidents
    scaler, _ = guarded(model := Regressor(), batches(4, hot=[3]), **habit(model))
    assert [(incident.module, incident.repaired) for incident in scaler.incidents] == [("stem", True)]
    assert is_finite(model)


@pytest.mark.filterwarnings("ignore:.*a step is not guarded")
def test_a_compiled_function_that_calls_modules_stays_one_graph():
    (model := Regressor()).stem.register_forward_hook(lambda module, args, output: 2 * output)
    compiled, batch = torch.compile(mse, backend="eager", fullgraph=True), next(iter(batches(1)))
    before = compiled(model, *batch)
    _, losses = guarded(model, batches(3), compiled)
    after = compiled(model, *batch)
    torch.compiler.reset()
    assert len(losses) == 3 and all(map(math.isfinite, [before.item(), *losses, after.item()]))


def test_a_model_may_be_compiled_after_the_scaler_is_built():
    with GuardedScaler(model := Regressor(), **OPTIONS) as scaler:
        train(torch.compile(model, backend="eager"), scaler, batches(4, hot=[3]))
    torch.compiler.reset()
    assert scaler.incidents[0].repaired and is_finite(model)


@pytest.mark.parametrize(("dtype", "stored"), [(torch.float16, torch.float32), (torch.bfloat16, torch.bfloat16)])
def test_weights_that_are_stored_in_16_bits_are_made_to_train(dtype, stored):
    model = Regressor().to(dtype)
    with GuardedScaler(model, **OPTIONS) as scaler:
        optimizer = torch.optim.Adam(model.parameters(), 1e-5)
        for x, y in batches(4):
            with torch.autocast("cpu", dtype):
                loss = mse(model, x, y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [incident.action for incident in scaler.incidents] == ["widened"]
    assert model.stem.weight.dtype == stored


def test_a_loop_in_bf16_has_no_scale():
    with cuda_numerics():
        wanted = train(Regressor(), torch.amp.GradScaler("cpu", enabled=False), batches(), dtype=torch.bfloat16)
    scaler, losses = guarded(Regressor(), batches(), dtype=torch.bfloat16)
    assert (losses, scaler.get_scale()) == (wanted, 1)


class Mixing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x @ torch.eye(16))
    backward = staticmethod(lambda ctx, gradient: gradient @ torch.eye(16))


FAULTS = {
    "overflow": lambda x: x * 1e7 / 1e7,
    "silent": lambda x: (x * 1e9).nan_to_num() / 1e9,
    "dtype": lambda x: x.masked_fill(x > 1e4, -1e9),
    "dtype in backward": Mixing.apply,
}


@pytest.mark.parametrize("how", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_repaired_loop_equals_one_that_was_given_the_plan(fault, how):
    scaler, losses = guarded(model := Regressor(Apply(fault)), batches(6), **how)
    assert [(incident.module, incident.repaired) for incident in scaler.incidents] == [("middle", True)]
    given = Regressor(Apply(fault))
    _, wanted = guarded(given, batches(6), options=OPTIONS | {"plan": scaler.plan}, **how)
    assert_identical(model.state_dict(), given.state_dict())
    assert losses[how.get("accumulate", 1) - 1 :] == wanted[how.get("accumulate", 1) - 1 :]


class Projecting(nn.Linear):
    class Project(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: x @ weight)
        backward = staticmethod(lambda ctx, gradient: (gradient @ torch.eye(16), None))

    def forward(self, x):
        return self.Project.apply(x, self.weight)


def test_an_error_in_backward_is_named_where_autocast_caches_a_weight():
    scaler, _ = guarded(Regressor(Projecting(16, 16)), batches(2))
    assert [(incident.module, incident.repaired) for incident in scaler.incidents] == [("middle", True)]


def test_a_fault_in_the_loops_own_code_is_named_by_its_line():
    def loss_of(model, x, y):
        return ((model(x) * 1e7 / 1e7) - y).square().mean() / 8

    scaler, losses = guarded(Regressor(), batches(), loss_of)
    (incident,) = scaler.incidents
    assert incident.repaired and incident.module == "" and all(map(math.isfinite, losses))
    assert incident.source.endswith(f"test_scaler.py:{loss_of.__code__.co_firstlineno + 1}")


def test_what_the_loop_does_beside_its_torch_calls_happens_once():
    def loss_of(model, x, y):
        model.seen += len(x)
        y *= 0.5
        return mse(model, x, y)

    scaler, _ = guarded(model := Regressor(), batches(hot=[5]), loss_of)
    assert scaler.incidents[0].repaired and model.seen == 8 * 16 and is_finite(model)


class Scheduled:
    """A wrapper with no more of an optimizer than `GradScaler` asks for."""

    def __init__(self, inner):
        self.param_groups, self.step, self.zero_grad = inner.param_groups, inner.step, inner.zero_grad


def test_an_optimizer_need_not_be_one_of_torchs():
    def run(wrap):
        optimizer = wrap(torch.optim.SGD((model := Regressor()).parameters(), 0.1))
        with GuardedScaler(model, **OPTIONS) as scaler:
            for x, y in batches(4, hot=[2]):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = mse(model, x, y)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        assert scaler.plan
        return model.state_dict()

    torch.testing.assert_close(run(Scheduled), run(lambda optimizer: optimizer), rtol=0, atol=0)


def test_bad_data_is_skipped_and_named():
    scaler, _ = guarded(model := Regressor(), batches(nan=[3]))
    assert [(incident.cause, incident.action) for incident in scaler.incidents] == [("data", "skipped")]
    assert is_finite(model)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def normalizing(model, x, y):
    """Reads inf before the model has failed, when there is nothing yet to repair."""
    magnitudes = 8 * x.half().abs()
    peak = magnitudes.numpy().max().item()
    return mse(model, x, y) / max(peak, 1)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda model, x, y: F.mse_loss(Doubling.apply(model(x)), y) / 64,
        normalizing,
    ],
    ids=["autograd.Function", "a number that has left torch"],
)
def test_a_recording_that_would_not_do_what_the_loop_did_is_not_trusted(loss_of):
    scaler, _ = guarded(model := Regressor(), batches(hot=[5]), loss_of)
    (incident,) = scaler.incidents
    assert not scaler.plan and "AmpGuard" in str(incident) and is_finite(model)


def halves_gradients(model, scaler, loss):
    scaler.scale(loss).backward()
    model.head.weight.grad /= 2


def goes_back_twice(model, scaler, loss):
    scaler.scale(loss).backward(retain_graph=True)
    scaler.scale(loss).backward()


BACKWARDS = {
    "gradients are changed": halves_gradients,
    "twice": goes_back_twice,
    "two losses": lambda model, scaler, loss: torch.autograd.backward(scaler.scale([loss, loss / 2])),
    "a weighted loss": lambda model, scaler, loss: scaler.scale(loss).backward(torch.tensor(0.5)),
}


@pytest.mark.parametrize("backward", BACKWARDS.values(), ids=BACKWARDS)
def test_a_backward_pass_that_a_redo_would_not_repeat_is_not_redone(backward):
    model, (x, y) = Regressor(), next(iter(batches(1, hot=[0])))
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.head.weight.detach().clone()
    with GuardedScaler(model, **OPTIONS) as scaler:
        with torch.autocast("cpu", torch.float16):
            loss = mse(model, x, y)
        backward(model, scaler, loss)
        scaler.step(optimizer)
    (incident,) = scaler.incidents
    assert not scaler.plan and "AmpGuard" in str(incident) and is_finite(model) and model.head.weight.equal(before)


def test_gradients_that_the_loop_has_discarded_are_not_redone():
    def run(**options):
        optimizer = torch.optim.SGD((model := Regressor()).parameters(), 0.1)
        with GuardedScaler(model, **OPTIONS, **options) as scaler:
            for x, y in batches(2, hot=[1]):
                model.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = mse(model, x, y)
                scaler.scale(loss).backward()
            scaler.step(optimizer)
        return scaler.plan, list(model.parameters())

    plan, repaired = run()
    assert plan
    assert_identical(repaired, run(plan=plan)[1])


def test_evaluation_beside_a_kept_graph_leaks_nothing():
    with GuardedScaler(model := Regressor()):
        kept, seen = evaluates(model, True), []
        for x, _ in batches(3):
            with torch.no_grad(), torch.autocast("cpu", torch.float16):
                model(x)
            seen.append(weakref.ref(x))
        del x
        assert kept.grad_fn and [reference() for reference in seen] == [None] * 3


def test_one_block_around_many_forward_passes_keeps_few_of_their_batches():
    loader = [torch.zeros(1, 2).expand(2**22, 2) for _ in range(32)]
    seen = list(map(weakref.ref, loader))
    with GuardedScaler(model := Apply(lambda x: x[0, :2] + 1), audit=False), torch.autocast("cpu", torch.float16):
        outputs = [model(loader.pop()) for _ in seen]
        assert outputs and not any(reference() is not None for reference in seen)


def test_evaluation_is_repaired_too():
    model = Regressor().eval()
    with GuardedScaler(model) as scaler, torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert all(model(x).isfinite().all() for x, _ in batches(hot=[3]))
    assert scaler.incidents[0].repaired


def test_a_forward_pass_that_never_reaches_scale_leaks_nothing():
    model = Regressor()
    with GuardedScaler(model, **OPTIONS) as scaler:
        seen = []
        for x, _ in batches(3):
            with torch.autocast("cpu", torch.float16):
                output = model(x).square()
            seen += [weakref.ref(x), weakref.ref(output)]
        del x, output
        assert [reference() for reference in seen] == [None] * 6
        train(model, scaler, batches(hot=[0]))
    assert scaler.incidents[0].repaired


def test_the_state_carries_the_plan_and_goes_into_a_grad_scaler_and_back():
    scaler, _ = guarded(Regressor(), batches(hot=[2]))
    (stock := torch.amp.GradScaler("cpu")).load_state_dict(scaler.state_dict())
    for state, plan in [(scaler.state_dict(), scaler.plan), (stock.state_dict(), {})]:
        with GuardedScaler(Regressor()) as resumed:
            resumed.load_state_dict(state)
        assert (resumed.get_scale(), resumed.get_growth_interval(), resumed.plan) == (scaler.get_scale(), 3, plan)


def test_switched_off_both_front_ends_train_in_fp32():
    wanted = Regressor()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng())
        models = [wanted, copy.deepcopy(wanted), copy.deepcopy(wanted)]
        scaler, guard = GuardedScaler(models[1], enabled=False), stack.enter_context(AmpGuard(models[2], enabled=False))
        for model in models:
            torch.manual_seed(1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for batch in batches(3, hot=[1]):
                optimizer.zero_grad()
                if model is models[2]:
                    guard.backward(lambda batch: mse(models[2], *batch), batch, optimizer=optimizer)
                else:
                    (scaler.scale(mse(model, *batch)) if model is models[1] else mse(model, *batch)).backward()
                scaler.step(optimizer)
                scaler.update()
    assert_identical([model.state_dict() for model in models], [wanted.state_dict()] * 3)


def test_an_optimizer_with_weights_outside_the_model_is_refused():
    with GuardedScaler(Regressor()) as scaler, pytest.raises(ValueError, match="outside the guarded modules"):
        scaler.step(torch.optim.SGD(nn.Linear(1, 1).parameters()))


def test_a_scaler_that_is_dropped_leaves_torch_as_it_was():
    call, increment, model = nn.Module.__call__.__code__, torch.autocast_increment_nesting, Regressor()
    train(model, GuardedScaler(model, **OPTIONS), batches(2))
    gc.collect()
    assert (nn.Module.__call__.__code__, torch.autocast_increment_nesting) == (call, increment)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_fused_optimizer_that_skips_its_first_update_gets_no_warning_about_the_scheduler():
    model, (x, y) = Regressor(), next(iter(batches(1)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    with GuardedScaler(model, init_scale=2.0**26) as scaler:
        with torch.autocast("cpu", torch.float16):
            loss = mse(model, x, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()  # Warnings are errors here.
        assert scaler.get_scale() == 2.0**25


class WithMethod(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(64, 2))

    def loss(self, x, y):
        output = self.head(self.norm(self.stem(x)))
        self.bank[torch.arange(len(x))] = output.detach()  # This raises unless the method runs in fp32.
        return F.mse_loss(output, y) / 8


def test_a_method_of_a_promoted_module_is_still_recorded():
    scaler, losses = guarded(model := WithMethod(), batches(8, hot=[6]), lambda model, x, y: model.loss(x, y))
    first, second = scaler.incidents
    assert "the figures below are for its calls so far" in str(first)
    assert (second.action, second.module) == ("promoted", "stem")
    assert is_finite(model) and all(map(math.isfinite, losses))


def test_an_argument_that_cannot_be_recorded_leaves_the_step_as_in_stock():
    class Rows(collections.UserDict):
        def __setitem__(self, key, value):
            assert len(value) > 1
            super().__setitem__(key, value)

    class Model(Regressor):
        def forward(self, rows):
            return super().forward(rows["x"])

    def loss_of(model, x, y):
        return mse(model, Rows(x=x), y)

    with cuda_numerics():
        wanted = train(Model(), torch.amp.GradScaler("cpu", **OPTIONS), batches(6), loss_of)
    scaler, losses = guarded(Model(), batches(6), loss_of)
    assert (losses, scaler.incidents) == (wanted, [])
    (incident,) = guarded(Model(), batches(6, hot=[5]), loss_of)[0].incidents
    assert "cannot be recorded" in str(incident)
