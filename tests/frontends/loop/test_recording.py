"""What `GuardedScaler` makes of a loop that does more than call its model once and go back."""

import contextlib
import copy
import gc
import pickle
import queue
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

from lightning_amp_guard import GuardedScaler, cuda_numerics
from tests.models import Regressor, assert_identical, batches

SCALE = {"init_scale": 1024.0}
ONE, HALF = torch.tensor(1.0), torch.tensor(0.5)
HOT, _ = next(iter(batches(1, hot=[0])))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.adapts, self.measures = ONE, False, False

    def forward(self, x):
        if self.adapts:
            self.gain = float(self.gain) / (1 + x.nan_to_num().abs().mean().item())
        self.last = x * self.gain
        if self.measures:
            self.peak, self.count = self.last.detach().abs().max().item(), int(self.last.isfinite().sum())
        return self.last


def error(output, y):
    return F.mse_loss(output, y) / 8


def update(model, scaler, loss_of, batch, dtype=torch.float16):
    """Returns the loss and the true gradients of one step that moves no weight."""
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype):
        loss = loss_of(model, *batch)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def plain(model, x, y):
    return error(model(x), y)


def stock(loss_of, dtype=torch.float16):
    with cuda_numerics():
        scaler = torch.amp.GradScaler("cpu", **SCALE, enabled=dtype == torch.float16)
        return update(Regressor(Gain()), scaler, loss_of, *batches(1), dtype)


def guarded(loss_of, hot=(), **options):
    with GuardedScaler(model := Regressor(Gain()), **SCALE, **options) as scaler:
        return scaler, update(model, scaler, loss_of, *batches(1, hot=hot))


def assert_like_fp32(result, loss_of):
    wanted = update(Regressor(Gain()), torch.amp.GradScaler(enabled=False), in_fp32(loss_of), *batches(1, hot=[0]))
    assert all((got - want).norm() < 0.01 * want.norm() for got, want in zip(result, wanted, strict=True))


def half():
    return torch.autocast("cpu", torch.float16)


def in_fp32(function):
    return torch.autocast("cpu", enabled=False)(function)


def reading(read):
    return lambda model, x, y: error(output := model(x), y) / (1 + read(output))


def beside(function):
    return lambda model, x, y: (function(model), plain(model, x, y))[1]


def setting(name, value, calls=(False, True)):
    """Returns a loss that calls the model several times, with that attribute set for the calls that are True."""
    path, key = name.split(".")

    def loss_of(model, x, y):
        part, losses = model.get_submodule(path), []
        usual = getattr(part, key)
        for is_set in calls:
            setattr(part, key, value if is_set else usual)
            losses.append(plain(model, x, y))
        setattr(part, key, usual)
        return sum(losses)

    return loss_of


def hooking(*calls):
    def loss_of(model, x, y):
        losses = []
        for is_hooked in calls:
            with model.head.register_forward_hook(lambda *call: call[2] / 4) if is_hooked else contextlib.nullcontext():
                losses.append(plain(model, x, y))
        return sum(losses)

    return loss_of


def measured(model):
    model.middle.measures = True
    return model


def reading_sizes(model):
    model.middle.register_forward_hook(lambda *call: call[2].isfinite().sum(0).tolist() and None)
    return model


def taking(take):
    """Returns a loss with a term that `take` makes of the middle module and of what a hook on that has kept."""

    def loss_of(model, x, y):
        kept = []
        with model.middle.register_forward_hook(lambda *call: kept.append(call[2].detach())):
            output = measured(model)(x)
        return error(output, y) * take(model.middle, kept.pop())

    return loss_of


def differentiates(model):
    grad(lambda x: model.head(x).float().sum())(torch.ones(16))


def traces(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        torch.jit.trace(model.head, torch.ones(16), check_trace=False)


def filling(fill, make=torch.zeros):
    def loss_of(model, x, y):
        fill(outputs := make((2, *y.shape)), model, x)
        return error(outputs.sum(0), y)

    return loss_of


def by_index(outputs, model, x):
    for position in range(2):
        outputs[position] = model(x / (1 + position))


def on_own_labels(model, x, y):
    scores = model(x).float().log_softmax(1)
    return F.nll_loss(scores, torch.tensor(scores.argmax(1).tolist())) / 8


def logging_each_row(model, x, y):
    rows = F.mse_loss(model(x), y, reduction="none").mean(1)
    rows.tolist()
    return rows.mean() / 8


REPAIRED = {
    "reads labels from an output that it has let go of": on_own_labels,
    "reads each row's loss": logging_each_row,
    "assigns into a new tensor": filling(by_index),
    "copies into a view of one": filling(lambda outputs, model, x: outputs[1].copy_(model(x))),
    "assigns into a tensor from outside": filling(by_index, lambda shape: torch.from_numpy(np.zeros(shape, "f"))),
    "draws from its own generator": lambda model, x, y: plain(
        model, x, y + torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    ),
    "reads one value": reading(lambda output: output[0, 0].abs().item()),
    "reads an array": reading(lambda output: float(output.detach().abs().numpy().max())),
    "reads labels": reading(lambda output: sum(output.argmax(1).tolist())),
    "tests for NaN": reading(lambda output: bool(output.isnan().any())),
    "reads a size": reading(torch.Tensor.numel),
    "torch.func beside the loss": beside(differentiates),
    "jit.trace beside the loss": beside(traces),
    "eval() for one call": setting("drop.training", False),
    "a float for the first call": setting("drop.p", 0.5, (True, False)),
    "a float that the module computes": setting("middle.adapts", True, (True, True)),
    "a number that is handed out and not used": taking(lambda middle, kept: 0.25),
    "a hook that reads a number": lambda model, x, y: F.cross_entropy(measured(model)(x), y.argmax(1)) / 8,
    "a hook that reads sizes": lambda model, x, y: plain(reading_sizes(model), x, y) * (1 / 3) / 1,
    "a copy of the input": lambda model, x, y: error(model(x.clone()), y) + 0 * HOT.sum(),
    "a hook for the first call": hooking(True, False),
    "a hook for later calls": hooking(False, True, True, False),
}


@pytest.mark.parametrize("loss_of", REPAIRED.values(), ids=REPAIRED)
def test_such_a_loop_equals_stock_when_healthy_and_fp32_when_repaired(loss_of):
    scaler, result = guarded(loss_of)
    assert_identical(result, stock(loss_of))
    assert not scaler.incidents
    scaler, result = guarded(loss_of, hot=[0])
    assert [(incident.module, incident.repaired) for incident in scaler.incidents] == [("stem", True)]
    assert_like_fp32(result, loss_of)


def masking_targets(model, x, y):
    gaps = model(x) - y.where(y > 0, torch.nan)
    return gaps[known].square().mean() / 8 if (known := ~gaps.isnan()).any() else None


def mining(model, x, y):
    rows = F.normalize(model(x).float())
    others = (rows @ rows.T).masked_fill(torch.eye(len(x), dtype=torch.bool), torch.inf)
    return others.amin(1).mean() / 8 if (others < 0).any() else None


@pytest.mark.parametrize("loss_of", [masking_targets, mining])
def test_a_read_beside_values_that_are_meant_not_to_be_finite_is_no_fault(loss_of):
    def counting(model):
        model.head.register_forward_hook(lambda *_: calls.put(None))
        return model

    calls = queue.SimpleQueue()  # No rollback reaches into it.
    scaler, result = guarded(lambda model, x, y: loss_of(counting(model), x, y))
    assert_identical(result, stock(loss_of))
    assert not scaler.incidents and calls.qsize() == 1


def test_an_output_that_the_model_masks_with_inf_costs_one_diagnosis_and_no_incident():
    def loss_of(model, x, y):
        distances = model(x).float()
        distances.argmin(1).tolist()
        return distances[:, 1].mean() / 8

    def mask(module, args, output):
        calls.put(None)
        return output.index_fill(1, torch.tensor(0), torch.inf)

    calls, model = queue.SimpleQueue(), Regressor(Gain())
    model.head.register_forward_hook(mask)
    with GuardedScaler(model, **SCALE) as scaler:
        update(model, scaler, loss_of, *batches(1))
        first = calls.qsize()
        update(model, scaler, loss_of, *batches(1))
    assert not scaler.incidents and calls.qsize() == first + 1


@pytest.mark.parametrize("modes", [(torch.no_grad, half), (half, torch.no_grad)])
def test_validation_is_repaired_and_keeps_no_batch_whichever_block_is_outermost(modes):
    with GuardedScaler(model := Regressor(Gain()).eval(), **SCALE) as scaler, modes[0](), modes[1]():
        for x, _ in batches(3, hot=[1]):
            held = weakref.ref(x)
            assert model(x * 1).isfinite().all()
        del x
        assert held() is None
    assert [(one.module, one.stage, one.repaired) for one in scaler.incidents] == [("stem", "run", True)]


def test_a_long_block_under_no_grad_keeps_no_batch_of_a_model_in_training_mode():
    with GuardedScaler(model := Regressor(Gain()), **SCALE), half(), torch.no_grad():
        inputs = list(torch.randn(20, 16, 8))
        first, outputs = weakref.ref(inputs[0]), [model(inputs.pop(0)) for _ in range(20)]
        assert first() is None and len(outputs) == 20


def test_a_bad_batch_that_a_teacher_reads_first_gets_one_incident():
    def loss_of(model, x, y):
        with torch.no_grad():
            model.head.bias.data.mul_(1.0)
            target = model(x)
        return error(model(x), target)

    with GuardedScaler(model := Regressor(Gain()), **SCALE) as scaler:
        update(model, scaler, loss_of, *batches(1, nan=[0]))
    (incident,) = scaler.incidents
    assert (incident.stage, incident.cause) == ("train", "data") and "1 value in the batch" in str(incident)


REFUSED = {
    "size": lambda model, x, y: error(output := model(x), y) / (1 + len(output[output > 0])),
    "torch.func": lambda model, x, y: vmap(lambda row: row.float().square().mean())(model(x)).mean(),
    "'bias'": lambda model, x, y: error(functional_call(model, {"head.bias": model.head.bias + 1}, x), y),
    "'gain'": setting("middle.gain", HALF),
    "may depend on a number": taking(lambda middle, kept: 1 / (1 + middle.peak)),
    "a number that": taking(lambda middle, kept: middle.count),
    "from a hook": taking(in_fp32(lambda middle, kept: 1 / (1 + kept.float().abs().mean()))),
    "a detached tensor": taking(lambda middle, kept: 1 / (1 + kept.float().abs().mean())),
}


@pytest.mark.parametrize(("reason", "loss_of"), REFUSED.items(), ids=REFUSED)
def test_such_a_loop_equals_stock_when_healthy_and_is_not_redone(reason, loss_of):
    assert_identical(guarded(loss_of)[1], stock(loss_of))
    scaler, (loss, _) = guarded(loss_of, hot=[0])
    (incident,) = scaler.incidents
    assert (incident.module, incident.action, loss.isnan()) == ("stem", "skipped", True)
    assert reason in str(incident) and "AmpGuard" in str(incident)


def test_a_number_that_was_read_from_a_wrong_but_finite_output_is_not_used_again():
    class Cancelling(Gain):
        def forward(self, x):
            return (x + 30_000) - 30_000

    with GuardedScaler(model := Regressor(Cancelling()), **SCALE) as scaler:
        update(model, scaler, reading(lambda output: output.float().abs().mean().item()), *batches(1))
    assert not scaler.plan and "a number that was read from a tensor" in str(*scaler.incidents)


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
def test_what_a_hook_of_torchs_sets_on_a_layer_is_not_taken_for_the_loops_doing():
    nn.utils.weight_norm((model := Regressor(Gain())).head)
    with GuardedScaler(model, **SCALE) as scaler:
        for batch in batches(7, hot=[6]):
            update(model, scaler, lambda model, x, y: plain(model, x, y) + plain(model, x / 2, y), batch)
    assert list(scaler.plan) == ["stem"]


def test_a_number_that_may_have_gone_anywhere_is_named():
    scaler, _ = guarded(taking(lambda middle, kept: 0.25), hot=[0])
    assert scaler.plan and "anything that Python made of it was not redone" in str(*scaler.incidents)


def test_a_state_that_one_micro_batch_hands_to_the_next_is_not_taken_for_bad_data():
    model, state = Regressor(Gain()), torch.zeros(())
    with GuardedScaler(model, **SCALE) as scaler:
        for x, y in batches(2, hot=[0]):
            with torch.autocast("cpu", torch.float16):
                loss = error(output := model(x) + state, y)
            scaler.scale(loss).backward()
            state = output.detach()
        scaler.step(torch.optim.SGD(model.parameters()))
    (incident,) = scaler.incidents
    assert incident.cause == "overflow" and "an earlier micro-batch" in str(incident)


@pytest.mark.parametrize("returned", [True, False])
def test_labels_that_a_result_inside_the_model_happens_to_equal_are_not_taken_for_it(returned):
    class Classifier(Regressor):
        def forward(self, x):
            output = super().forward(x)
            guesses = output.isfinite().all(-1).long()
            return output, guesses if returned else None

    model, (x, y) = Classifier(Gain()), next(iter(batches(1, hot=[0])))
    with torch.autocast("cpu", torch.float16), cuda_numerics():
        labels = Regressor.forward(model, x).isfinite().all(-1).long()
    with GuardedScaler(model, **SCALE) as scaler:
        update(model, scaler, lambda model, x, y: error(model(x)[0], y) + labels.float().mean(), (x, y))
    assert list(scaler.plan) == ["stem"]


def test_what_a_module_keeps_of_a_call_goes_with_the_model():
    model, (x, _) = Regressor(Gain()), next(iter(batches(1)))
    with GuardedScaler(model, audit=False), torch.autocast("cpu", torch.float16):
        model.middle(first := model.middle(model.stem(x)))
    kept = weakref.ref(first)
    del model, first
    gc.collect()
    assert kept() is None


def test_a_backward_pass_inside_the_block_does_not_undo_a_promotion():
    model, (x, y) = Regressor(Gain()), next(iter(batches(1, hot=[0])))
    with GuardedScaler(model, **SCALE, plan=["stem"]) as scaler:
        with torch.autocast("cpu", torch.float16):
            scaler.scale(plain(model, x, y)).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert not scaler.incidents
    wanted = guarded(plain, hot=[0], plan=["stem"])[1][1]
    assert_identical(model.stem.weight.grad.flatten(), wanted[: model.stem.weight.numel()])


@pytest.mark.parametrize(("given", "dtype"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_the_dtype_is_that_of_the_loop_whatever_is_given(given, dtype, caplog):
    with GuardedScaler(model := Regressor(Gain()), **SCALE, dtype=given) as scaler:
        result = update(model, scaler, plain, *batches(1), dtype)
    assert_identical(result, stock(plain, dtype=dtype))
    assert scaler.get_scale() == (1024 if dtype == torch.float16 else 1)
    assert caplog.text.count("as it would on CUDA") == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_two_models_take_turns_with_a_scaler_each(dtype):
    first, second = Regressor(Gain()), Regressor(Gain())
    with GuardedScaler(first, **SCALE) as one, GuardedScaler(second, **SCALE) as other:
        for hot in ([], [0]):
            update(first, one, plain, *batches(1, hot=hot), dtype)
            Regressor()  # It seeds dropout as for the run in fp32.
            result = update(second, other, plain, *batches(1, hot=hot))
    assert_like_fp32(result, plain)
    assert (bool(one.plan), one.get_scale()) == ((True, 1024) if dtype == torch.float16 else (False, 1))
    assert (list(other.plan), other.get_scale()) == (["stem"], 1024)


def test_a_copy_is_a_grad_scaler_with_the_same_scale():
    with GuardedScaler(Regressor(), init_scale=8.0, growth_interval=5) as scaler:
        copies = [pickle.loads(pickle.dumps(scaler)), copy.deepcopy(scaler)]
    wanted = torch.amp.GradScaler("cpu", 8.0, growth_interval=5).state_dict()
    assert [(type(one), one.state_dict(), one.scale(ONE)) for one in copies] == [(torch.amp.GradScaler, wanted, 8)] * 2
