"""What a loop under `GuardedScaler` does with its scaled loss, and between its backward passes and the update."""

import contextlib

import pytest
import torch
from torch import nn

from lightning_amp_guard import GuardedScaler, cuda_numerics
from tests.frontends.loop.test_recording import SCALE, Gain, plain
from tests.models import Regressor, assert_identical, batches

HOT_WINDOW = 3


def accumulate(kind, hot=(), *, before=None, backward=torch.Tensor.backward, after=None):
    """Runs windows of three micro-batches. Returns the scaler, the updates' gradients, and what `after` has given.

    The weights never move, so that each window can be compared with fp32 by itself.
    """
    model, gradients, kept = Regressor(Gain()), [], []
    model.register_buffer("offset", torch.zeros(()))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    optimizer.register_step_pre_hook(lambda *_: gradients.append(flat_gradients(model)))
    stock = torch.amp.GradScaler("cpu", **SCALE, enabled=kind == "stock")
    context = GuardedScaler(model, **SCALE) if kind == "guarded" else contextlib.nullcontext(stock)
    with cuda_numerics(), context as scaler:
        for index, (x, y) in enumerate(batches(3 * HOT_WINDOW + 3, hot=[3 * HOT_WINDOW + one for one in hot])):
            if before is not None:
                before(model, index % 3)
            with torch.autocast("cpu", torch.float16, enabled=kind != "fp32"):
                loss = plain(model, x, y + model.offset)
            backward(scaler.scale(loss))
            if after is not None:
                kept.append(after(loss))
            if index % 3 == 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return scaler, gradients, kept


def flat_gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def setting_gain(model, position):
    model.middle.gain = 1 / (1 + bool(position))


def setting_a_tensor(model, position):
    model.middle.gain = torch.tensor(1 / (1 + position))


REPAIRED = {
    "divides the scaled loss": {"backward": lambda scaled: (scaled / 3).backward()},
    "takes its mean": {"backward": lambda scaled: (0.5 * scaled.mean()).backward()},
    "logs it": {"backward": lambda scaled: (scaled.detach(), scaled.item(), scaled.backward())},
    "sets a number for later micro-batches": {"before": setting_gain},
    "sets a tensor for each": {"before": setting_a_tensor},
    "reads the loss": {"after": lambda loss: loss.item()},
    "reads what it makes of the loss": {"after": lambda loss: float((loss.detach().float() * 3).cpu())},
    "keeps a detached loss": {"after": lambda loss: loss.detach()},
    "keeps a copy": {"after": lambda loss: loss.detach().clone().mul_(3)},
}


@pytest.mark.parametrize("hot", [0, 2])
@pytest.mark.parametrize("habit", REPAIRED.values(), ids=REPAIRED)
def test_such_a_loop_equals_stock_until_the_fault_and_fp32_in_it(habit, hot):
    scaler, gradients, kept = accumulate("guarded", [hot], **habit)
    _, stock, stock_kept = accumulate("stock", **habit)
    assert_identical(gradients[:HOT_WINDOW], stock[:HOT_WINDOW])
    assert list(map(float, kept[: 3 * HOT_WINDOW])) == list(map(float, stock_kept[: 3 * HOT_WINDOW]))
    assert [(incident.step, incident.repaired) for incident in scaler.incidents] == [(HOT_WINDOW, True)]
    _, wanted, wanted_kept = accumulate("fp32", [hot], **habit)
    assert len(gradients) == len(wanted) and (gradients[-1] - wanted[-1]).norm() < 0.02 * wanted[-1].norm()
    assert list(map(float, kept)) == pytest.approx(list(map(float, wanted_kept)), rel=0.02)


UNRECORDED = {
    "uses another tensor": lambda scaled: (scaled * scaled.detach().sign()).backward(),
    "passes a gradient": lambda scaled: torch.autograd.backward([scaled], grad_tensors=[torch.ones(())]),
}


@pytest.mark.parametrize("backward", UNRECORDED.values(), ids=UNRECORDED)
def test_a_fault_behind_another_kind_of_backward_pass_is_named(backward):
    scaler, gradients, _ = accumulate("guarded", [1], backward=backward)
    assert_identical(gradients, accumulate("stock", [1], backward=backward)[1])
    (incident,) = scaler.incidents
    assert incident.action == "skipped" and "AmpGuard" in str(incident)


def test_so_is_one_behind_gradients_that_the_loop_assigns():
    model, (x, y) = Regressor(Gain()), next(iter(batches(1, hot=[0])))
    weights = [*model.stem.parameters()]
    with GuardedScaler(model, **SCALE) as scaler:
        with torch.autocast("cpu", torch.float16):
            loss = plain(model, x, y)
        for weight, gradient in zip(weights, torch.autograd.grad(scaler.scale(loss), weights), strict=True):
            weight.grad = gradient
        scaler.step(torch.optim.SGD(weights))
    (incident,) = scaler.incidents
    assert (incident.module, incident.action) == ("stem", "skipped") and "the scaled loss is used" in str(incident)


WRITES = {
    "a buffer": lambda model, position: model.offset.fill_(position),
    "a weight": lambda model, position: model.head.bias.data.add_((0.0, 1.0, -1.0)[position]),
    "other memory": lambda model, position: setattr(model.head.bias, "data", model.head.bias.data + position - 1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_the_model_within_a_window_costs_that_update_and_keeps_the_plan(write):
    scaler, gradients, _ = accumulate("guarded", [0, 1, 2], before=write)
    assert_identical(gradients, accumulate("stock", [0, 1, 2], before=write)[1])
    assert list(scaler.plan) == ["stem"] and scaler.get_scale() == SCALE["init_scale"]
    assert "skipped 1 optimizer step" in str(*scaler.incidents)


def test_a_sum_that_keeps_the_failed_loss_is_named():
    total = torch.zeros(())
    scaler, gradients, _ = accumulate("guarded", [1], after=lambda loss: total.add_(loss.detach()))
    assert len(gradients) == HOT_WINDOW + 1 and "had made of the failed results at " in str(*scaler.incidents)


def test_a_bad_batch_that_is_read_after_its_backward_pass_costs_only_itself():
    model = Regressor(Gain())
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.stem.weight.clone()
    with GuardedScaler(model, **SCALE) as scaler:
        for position, (x, y) in enumerate(batches(3)):
            x = x * (torch.nan if position == 1 else 1)
            with torch.autocast("cpu", torch.float16):
                loss = plain(model, x, y)
            scaler.scale(loss).backward()
            assert loss.isnan().item() == (position == 1)
        scaler.step(optimizer)
    assert [(incident.cause, incident.count) for incident in scaler.incidents] == [("data", 1)]
    assert model.stem.weight.isfinite().all() and not torch.equal(model.stem.weight, before)


def test_a_graph_that_serves_a_later_update_is_the_repaired_one():
    def train(dtype, scaler_for):
        generator, ((x, y),) = Regressor(Gain()), batches(1, hot=[0])
        critic = nn.Linear(y.shape[-1], 1)
        scaler = scaler_for({"generator": generator, "critic": critic})
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            critic_loss = critic((fake := generator(x)).detach()).mean()
        scaler.scale(critic_loss).backward()
        scaler.step(torch.optim.SGD(critic.parameters(), 0.0))
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            generator_loss = -critic(fake).mean()
        scaler.scale(generator_loss).backward()
        scaler.step(torch.optim.SGD(generator.parameters(), 0.0))
        return scaler, flat_gradients(generator)

    _, wanted = train(torch.float32, lambda _: torch.amp.GradScaler(enabled=False))
    scaler, gradients = train(torch.float16, lambda modules: GuardedScaler(modules, **SCALE))
    scaler.close()
    assert (gradients - wanted).norm() < 0.01 * wanted.norm()


def test_the_private_scale_can_be_read_and_set():
    with GuardedScaler(nn.Linear(1, 1), **SCALE) as scaler:
        assert scaler._scale.item() == SCALE["init_scale"]
        scaler._scale = torch.tensor(128.0)
        assert scaler.get_scale() == scaler._scale.item() == 128
