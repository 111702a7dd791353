"""What a loop under `GuardedScaler` does with its scaled loss, and between its backward passes and the update."""

import contextlib
import itertools
import weakref

import pytest
import torch
from torch import nn

from lightning_amp_guard import GuardedScaler, cuda_numerics
from tests.frontends.loop.test_recording import SCALE, Gain, plain
from tests.models import Regressor, assert_identical, batches

HOT_WINDOW = 3


def accumulate(kind, hot=(), *, before=None, backward=torch.Tensor.backward, after=None, between=None):
    """Runs windows of three micro-batches. Returns the scaler, the updates' gradients, and what `after` has given.

    The weights never move, so that each window can be compared with fp32 by itself.
    """
    model, gradients, kept = Regressor(Gain()), [], []
    model.register_buffer("offset", torch.zeros(()))
    model.register_buffer("unread", torch.zeros(()))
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
            scaled = scaler.scale(loss)
            if between is not None:
                kept.append(between(loss))
            backward(scaled)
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


def setting_gain_and_calling(model, position):
    if position != 2:
        setting_gain(model, position)
    with torch.autocast("cpu", torch.float16):
        model.head(torch.ones(16))


REPAIRED = {
    "divides it in place": {"backward": lambda scaled: scaled.div_(3).backward()},
    "logs a quotient": {"backward": lambda scaled: (scaled / 1024, scaled.backward())},
    "reads before the backward pass": {"between": lambda loss: loss.item()},
    "reads in inference mode": {"after": torch.inference_mode()(lambda loss: loss.item())},
    "draws between the passes": {"after": lambda loss: torch.rand(()) + torch.rand_like(loss.float())},
    "writes to a buffer that nothing reads": {"before": lambda model, position: model.unread.add_(1)},
    "makes a call that it does not use": {"before": setting_gain_and_calling},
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
    "by out=": lambda model, position: torch.add(model.offset, position - 1, out=model.offset),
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


def test_a_sum_that_begins_as_a_loss_is_not_set_back_to_that():
    totals = []

    def add(loss):
        if len(totals) % 3:
            totals.append(totals[-1].add_(loss.detach()))
        else:
            totals.append(loss.detach().clone())

    accumulate("guarded", [2], after=add)
    assert totals[-1].isnan()


def windows_of(step, count=4, hot=(3,), parts=1):
    """Calls `step` for each micro-batch, and returns the scaler and the gradients of each update."""
    model, gradients = Regressor(Gain()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    optimizer.register_step_pre_hook(lambda *_: gradients.append(flat_gradients(model)))
    with GuardedScaler(model, **SCALE) as scaler:
        for index, (x, y) in enumerate(batches(count * parts, hot=hot), 1):
            with torch.autocast("cpu", torch.float16):
                loss = plain(model, x, y)
            if step(scaler, loss, model) != "continue" and not index % parts:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return scaler, gradients


def test_a_sum_from_before_the_backward_pass_hinders_no_repair():
    total = torch.zeros(())

    def step(scaler, loss, model):
        total.add_(loss.detach())
        scaler.scale(loss).backward()

    scaler, gradients = windows_of(step, hot=[6], parts=2)
    assert len(gradients) == 4 and list(scaler.plan) == ["stem"]


def test_a_tensor_that_one_micro_batch_sets_for_the_next_is_not_blamed_on_the_model():
    def step(scaler, loss, model):
        scaler.scale(loss).backward()
        model.middle.gain = (loss.detach() + 1).reciprocal()

    (incident,) = windows_of(step, hot=[6], parts=2)[0].incidents
    assert (incident.cause, incident.action) == ("overflow", "skipped") and "an earlier micro-batch" in str(incident)


def test_a_scaled_loss_that_is_given_up_hinders_no_later_repair():
    calls = itertools.count()

    def step(scaler, loss, model):
        scaled = scaler.scale(loss)
        return "continue" if next(calls) == 2 else scaled.backward()

    scaler, gradients = windows_of(step)
    assert len(gradients) == 3 and list(scaler.plan) == ["stem"]


def test_a_retained_graph_serves_a_second_pass_after_a_repair():
    def step(scaler, loss, model):
        scaler.scale(loss).backward(retain_graph=True)
        loss.item()
        scaler.scale(loss).backward()

    twice, once = windows_of(step)[1], windows_of(lambda scaler, loss, model: scaler.scale(loss).backward())[1]
    assert len(twice) == 4 and torch.equal(twice[-1], 2 * once[-1])


def test_an_audit_keeps_nothing_in_the_frame_of_the_loop():
    def train(model):
        model.eval()  # It is not Python's `eval`, which reads the frame.
        with torch.autocast("cpu", torch.float16):
            output = model(torch.ones(2, 4))
            loss = output.float().mean()
        scaler.scale(loss).backward()
        scaler.step(torch.optim.SGD(model.parameters()))
        kept = weakref.ref(output)
        del output, loss
        return kept()

    with GuardedScaler(model := nn.Linear(4, 4), **SCALE) as scaler:
        assert train(model) is None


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
