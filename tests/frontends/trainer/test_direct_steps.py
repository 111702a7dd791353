"""Manual steps that call an optimizer's `step` past Lightning."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.hooks import SOUND, TOO_HIGH, Manual, assert_like_fp32
from tests.models import (
    BF16,
    Apply,
    assert_identical,
    batches,
    count_updates,
    fit,
    fit_plain,
    is_finite,
    only_incident,
    outcome,
)


def overflow(x):
    return x * 1e7 / 1e7


def with_last_layer(model):
    """Append a layer whose `function` a step can swap for `overflow`."""
    model.net.append(Apply(torch.clone))
    return model


class Bare(Manual):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.between(self)
        self.trainer.optimizers[0].step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)


class Sam(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.base = torch.optim.SGD(self.param_groups, lr=0.02, momentum=0.5)
        self.weights = self.param_groups[0]["params"]

    @torch.no_grad()
    def first_step(self):
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in self.weights])
        for weight in self.weights:
            self.state[weight]["old"] = weight.clone()
            weight.add_(0.05 * weight.grad / norm)
        torch.clear_autocast_cache()
        self.zero_grad()

    def second_step(self):
        for weight in self.weights:
            weight.data = self.state[weight]["old"]
        self.base.step()
        self.zero_grad()


class Sharp(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().first_step()
        self.manual_backward(self.loss(batch))
        self.optimizers().second_step()

    def configure_optimizers(self):
        return Sam(self.parameters())


class Clearing(torch.optim.SGD):
    def step(self, closure=None, *, loss=None, zero_grad=False):
        super().step(closure)
        if zero_grad:
            self.zero_grad()


class WithArguments(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.loss(batch))
        self.trainer.optimizers[0].step(loss=loss, zero_grad=np.bool_(True))

    def configure_optimizers(self):
        return Clearing(self.parameters(), lr=0.02, momentum=0.5)


def clipping():
    return Bare(lambda model: model.clip_gradients(model.optimizers(), 0.5))


@pytest.mark.parametrize("build", [Bare, Sharp, WithArguments, clipping])
def test_the_update_gets_true_gradients(build):
    trainer = fit(build(), options=SOUND)
    assert f"calls {'Clearing' if build is WithArguments else 'SGD'}.step() past Lightning" in str(
        only_incident(trainer)
    )
    assert count_updates(trainer) == [(8, 0)]
    assert "step" not in vars(trainer.optimizers[0])
    assert_like_fp32(trainer, build())


@pytest.mark.parametrize("build", [Bare, Sharp, WithArguments])
@pytest.mark.parametrize(("options", "bad"), [(TOO_HIGH, []), (SOUND, [0]), (SOUND, [3]), (BF16, [3])])
def test_an_overflow_or_a_bad_batch_reaches_no_momentum(build, options, bad):
    trainer = fit(build(), batches(nan=bad), options)
    ((applied, skipped),), optimizer = count_updates(trainer), trainer.optimizers[0]
    assert applied + skipped == 8 and (skipped == 1 if bad else applied > 1)
    assert all(
        state["momentum_buffer"].isfinite().all() for state in getattr(optimizer, "base", optimizer).state.values()
    )
    assert "model" not in [incident.cause for incident in trainer.precision_plugin.incidents]


@pytest.mark.parametrize("build", [Bare, Sharp])
def test_a_fault_is_repaired(build):
    def faulty():
        model = build()
        model.net = nn.Sequential(*model.net, Apply(overflow))
        return model

    trainer = fit(faulty(), options=SOUND)
    assert list(trainer.precision_plugin.plan) == ["net.3"]
    assert count_updates(trainer) == [(8, 0)]
    assert_like_fp32(trainer, faulty())


class Unscaled(Manual):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.loss(batch).backward()
        self.trainer.optimizers[0].step()


class UnscaledAndClipped(Manual):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.loss(batch).backward()
        self.clip_gradients(self.optimizers(), 0.1)
        self.trainer.optimizers[0].step()


class ScaledByHand(Manual):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.trainer.scaler.scale(self.loss(batch)).backward()
        self.optimizers().step()


class WithScaler(Manual):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.trainer.scaler.step(self.trainer.optimizers[0])
        self.trainer.scaler.update()


def dividing():
    return Bare(lambda model: [weight.grad.data.div_(256) for weight in model.parameters()])


class Cancelling(Bare):
    def loss(self, batch):
        return super().loss(batch) / self.trainer.scaler.get_scale()


@pytest.mark.parametrize("build", [Unscaled, UnscaledAndClipped, ScaledByHand, WithScaler, dividing, Cancelling])
def test_code_that_sees_to_the_scale_itself_runs_as_in_stock(build):
    stock = outcome(fit_plain(build(), scaler=torch.amp.GradScaler("cpu", 256)))
    trainer = fit(build(), options={"init_scale": 256})
    assert_identical(outcome(trainer), stock)
    assert not trainer.precision_plugin.incidents


@pytest.mark.parametrize("build", [Bare, Sharp])
def test_in_bf16_it_equals_stock(build):
    stock = outcome(fit_plain(build(), precision="bf16-mixed"))
    trainer = fit(build(), options=BF16)
    assert_identical(outcome(trainer), stock)
    assert not trainer.precision_plugin.incidents


def test_a_scheduler_that_is_made_later_keeps_nothing_of_the_run():
    class Scheduled(Bare):
        def on_train_start(self):
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.trainer.optimizers[0], 100)

    trainer = fit(model := Scheduled(), options=SOUND)
    model.zero_grad()
    model.net[0].bias.grad = torch.ones(16)
    trainer.optimizers[0].step()
    assert model.net[0].bias.grad.eq(1).all()


@pytest.mark.parametrize("through_lightning", [True, False])
def test_a_redo_leaves_out_the_batches_that_a_hook_has_applied(through_lightning):
    class InHook(Manual):
        def training_step(self, batch, batch_idx):
            self.net[-1].function = overflow if batch_idx == 3 else torch.clone
            self.manual_backward(self.loss(batch))

        def on_train_batch_end(self, *_):
            self.optimizers(through_lightning).step()
            self.zero_grad()

    trainer = fit(with_last_layer(InHook()), options=SOUND)
    assert count_updates(trainer) == [(8, 0)]
    assert_like_fp32(trainer, with_last_layer(InHook()))


def zero_data(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad.data.zero_()


class Zeroing(torch.optim.SGD):
    def __init__(self, weights, clear, **options):
        super().__init__(weights, lr=0.02, **options)
        self.clear = clear

    def step(self, closure=None):
        super().step(closure)
        self.clear(self)


@pytest.mark.parametrize("clear", [zero_data, lambda optimizer: optimizer.zero_grad(set_to_none=False)])
def test_a_skipped_step_clears_what_it_would_have(clear):
    class Model(Manual):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.trainer.optimizers[0].step()

        def configure_optimizers(self):
            return Zeroing(self.parameters(), clear, foreach=True)

    assert count_updates(fit(Model(), batches(nan=[3]), SOUND)) == [(7, 1)]


class EverySecond(torch.optim.SGD):
    def step(self, closure=None, *, applies=True):
        if applies:
            super().step(closure)
            self.zero_grad()


class Carrying(Manual):
    """Every second call leaves the gradients for the next backward pass to add to."""

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.trainer.optimizers[0].step(applies=batch_idx % 2 == 1)

    def configure_optimizers(self):
        return EverySecond(self.parameters(), lr=0.02)


class Sharing(Manual):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.trainer.optimizers:
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.parameters(), lr=0.02) for _ in range(2)]


@pytest.mark.parametrize("build", [Carrying, Sharing])
@pytest.mark.parametrize("growth_interval", [3, 2000])
def test_gradients_that_a_step_leaves_are_unscaled_once(build, growth_interval):
    assert_like_fp32(fit(build(), options={"init_scale": 64, "growth_interval": growth_interval}), build())


@pytest.mark.parametrize(("build", "optimizers"), [(Carrying, 1), (Sharing, 2)])
@pytest.mark.parametrize("bad", [0, 5, 6])
@pytest.mark.parametrize("options", [BF16, SOUND])
def test_a_bad_batch_costs_each_optimizer_one_update(build, optimizers, bad, options):
    assert count_updates(fit(build(), batches(nan=[bad]), options)) == [(7, 1)] * optimizers


class TwoHeads(Manual):
    """Each optimizer has the trunk and one head, and clears the gradients in its step."""

    def __init__(self):
        super().__init__()
        self.other = nn.Linear(16, 2)

    def training_step(self, batch, batch_idx):
        for head, optimizer in zip((self.net[2], self.other), self.trainer.optimizers, strict=True):
            self.manual_backward(4 * nn.functional.mse_loss(head(self.net[:2](batch[0])), batch[1]))
            optimizer.step(zero_grad=True)

    def configure_optimizers(self):
        return [Clearing([*self.net[0].parameters(), *head.parameters()], 0.02) for head in (self.net[2], self.other)]


@pytest.mark.parametrize(("options", "bad"), [(TOO_HIGH, []), (BF16, [0]), (BF16, [3])])
def test_optimizers_with_a_common_trunk_recover_from_a_skipped_step(options, bad):
    trainer = fit(TwoHeads(), batches(nan=bad), options)
    assert all(skipped == 1 if bad else applied > 1 for applied, skipped in count_updates(trainer))
    assert is_finite(trainer.model)


class Reading(Bare):
    """Weighs each weight by its gradient and its update, as synaptic intelligence does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("importance", torch.zeros(16, 8))

    def training_step(self, batch, batch_idx):
        weight = self.net[0].weight
        before = weight.detach().clone()
        super().training_step(batch, batch_idx)
        self.importance -= weight.grad * (weight.detach() - before)


class Optimistic(torch.optim.SGD):
    """Keeps each gradient itself for the next step."""

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight -= 0.02 * (2 * weight.grad - self.state[weight].get("last", weight.grad))
            self.state[weight]["last"] = weight.grad


class Keeping(Bare):
    def configure_optimizers(self):
        return Optimistic(self.parameters())


@pytest.mark.parametrize("build", [Reading, Keeping])
def test_code_that_reads_gradients_after_the_step_gets_true_ones(build):
    assert_like_fp32(fit(build(), options=SOUND), build())


def test_a_skipped_step_gives_momentum_no_zeros_to_run_on():
    class Model(WithArguments):
        def loss(self, batch):
            return super().loss(batch) + (self.extra.sum() if len(seen) < 4 else 0)

        def on_train_batch_end(self, *_):
            seen.append(self.extra.item())

    model, seen = Model(), []
    model.extra = nn.Parameter(torch.ones(1))
    fit(model, batches(nan=[3]), SOUND)
    assert seen[1] > seen[2] == seen[-1]


@pytest.mark.parametrize("hot", [2, 3])
def test_gradients_that_one_optimizer_carries_outlast_the_repair_of_another(hot):
    class Model(Carrying):
        def __init__(self):
            super().__init__()
            self.other = nn.Sequential(nn.Linear(8, 2), Apply(torch.clone))

        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.other[1].function = overflow if batch_idx == hot else torch.clone
            self.manual_backward(nn.functional.mse_loss(self.other(batch[0]), batch[1]))
            self.trainer.optimizers[1].step(zero_grad=True)

        def configure_optimizers(self):
            return [EverySecond(self.net.parameters(), lr=0.02), Clearing(self.other.parameters(), lr=0.02)]

    trainer = fit(Model(), options=SOUND)
    assert list(trainer.precision_plugin.plan) == ["other.1"]
    assert_like_fp32(trainer, Model())


class InTurn(Manual):
    """Updates `net` and calls `between`, then updates `other`, which overflows in batch 3 if it is `hot`."""

    def __init__(self, between, *, hot=False):
        super().__init__(between)
        self.other, self.hot = nn.Sequential(nn.Linear(8, 2), Apply(torch.clone)), hot

    def training_step(self, batch, batch_idx):
        self.other[1].function = overflow if self.hot and batch_idx == 3 else torch.clone
        self.manual_backward(self.loss(batch))
        self.trainer.optimizers[0].step()
        self.between(self)
        self.manual_backward(nn.functional.mse_loss(self.other(batch[0]), batch[1]))
        self.trainer.optimizers[1].step(zero_grad=True)

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net.parameters(), lr=0.02), Clearing(self.other.parameters(), lr=0.02)]


def test_a_redo_clears_the_gradients_of_an_update_that_has_been_made():
    class Model(InTurn):
        def configure_optimizers(self):
            return [Zeroing(self.net.parameters(), zero_data), super().configure_optimizers()[1]]

    assert_like_fp32(fit(Model(id, hot=True), options=SOUND), Model(id, hot=True))


def test_a_gradient_can_be_changed_in_place_after_the_step():
    def decay(model):
        for weight in model.net.parameters():
            weight.grad.mul_(0.5)

    assert_like_fp32(fit(InTurn(decay), options=SOUND), InTurn(decay))


def test_a_scaled_gradient_that_was_put_by_is_unscaled():
    class Twice(Bare):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            kept = {weight: weight.grad.clone() for weight in self.parameters()}
            self.trainer.optimizers[0].step()
            for weight, gradient in kept.items():
                weight.grad = gradient
            self.trainer.optimizers[0].step()

    assert_like_fp32(fit(Twice(), options=SOUND), Twice())


@pytest.mark.parametrize("options", [TOO_HIGH, {"init_scale": 64, "growth_interval": 1}])
def test_a_second_optimizer_is_taken_in_though_the_first_has_moved_the_scale(options):
    class Halves(Sharing):
        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters(), lr=0.02) for index in (0, 2)]

    trainer = fit(Halves(), options=options)
    assert all(applied > 1 and applied + skipped == 8 for applied, skipped in count_updates(trainer))
    assert len(count_updates(trainer)) == 2 and trainer.model.net[2].weight.abs().max() < 1


def test_a_step_without_gradients_is_not_taken_to_clear_them():
    class Idling(Bare):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                self.zero_grad()
                self.trainer.optimizers[0].step()
            else:
                super().training_step(batch, batch_idx)
                assert self.net[0].weight.grad is not None

    assert count_updates(fit(Idling(), batches(nan=[3]), SOUND)) == [(7, 1)]


def test_a_sparse_gradient_that_overflowed_is_zeroed():
    class Sparse(WithArguments):
        def loss(self, batch):
            return super().loss(batch) + self.table(torch.arange(2)).half().sum()

    model = Sparse()
    model.table = nn.Embedding(4, 2, sparse=True)
    ((applied, skipped),) = count_updates(fit(model, options=TOO_HIGH))
    assert applied > 1 and skipped > 0


class ReadingAtTheEnd(InTurn):
    def __init__(self):
        super().__init__(id)
        self.register_buffer("total", torch.zeros(16, 8))

    def on_train_batch_end(self, *_):
        self.total += self.net[0].weight.grad
        self.zero_grad()


def test_left_gradients_stay_true_as_another_optimizer_grows_the_scale():
    assert_like_fp32(fit(ReadingAtTheEnd(), options={"init_scale": 64, "growth_interval": 4}), ReadingAtTheEnd())


def test_gradients_that_overflowed_can_be_read_after_another_backward_pass():
    trainer = fit(ReadingAtTheEnd(), options=TOO_HIGH)
    assert count_updates(trainer)[0][1] > 0
    assert is_finite(trainer.model)


def backward_past_lightning(model, batch):
    model.loss(batch).backward()


def add_a_second_loss(model, batch):
    model.manual_backward(model.loss(batch) / 2)
    (model.loss(batch) / 2).backward()


def assign_gradients(model, batch):
    weights = list(model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(model.loss(batch), weights), strict=True):
        weight.grad = gradient


def add_weight_decay(model, batch):
    model.manual_backward(model.loss(batch))
    for weight in model.parameters():
        weight.grad = weight.grad + 0.5 * weight.detach()


def clip_by_value(model, batch):
    model.manual_backward(model.loss(batch))
    nn.utils.clip_grad_value_(model.parameters(), 0.1)


def divide_by_the_scale(model, batch):
    model.manual_backward(model.loss(batch))
    for weight in model.parameters():
        weight.grad /= model.trainer.scaler.get_scale() if model.trainer.scaler else 1


def cut_the_graph(model, batch):
    hidden = model.net[:2](batch[0])
    leaf = hidden.detach().requires_grad_()
    model.manual_backward(4 * nn.functional.mse_loss(model.net[2](leaf), batch[1]))
    hidden.backward(leaf.grad)


def take_them_from_a_hook(model, batch):
    model.manual_backward(model.loss(batch))
    for weight, gradient in model.after_backward.items():
        weight.grad = gradient


def keep_a_lowest_scale(model, batch):
    model.manual_backward(model.loss(batch))
    if model.trainer.scaler and model.trainer.scaler.get_scale() < 128:
        model.trainer.scaler.update(128.0)


class Changing(Bare):
    """Makes its gradients in the `later` way from the third batch on."""

    def __init__(self, later):
        super().__init__()
        self.later = later

    def on_after_backward(self):
        self.after_backward = {weight: weight.grad.clone() for weight in self.parameters() if weight.grad is not None}

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        if batch_idx < 2:
            self.manual_backward(self.loss(batch))
        else:
            self.later(self, batch)
        self.trainer.optimizers[0].step()


LATER = [
    backward_past_lightning,
    add_a_second_loss,
    assign_gradients,
    add_weight_decay,
    clip_by_value,
    divide_by_the_scale,
    cut_the_graph,
    take_them_from_a_hook,
    keep_a_lowest_scale,
]


@pytest.mark.parametrize("later", LATER)
def test_code_may_come_by_its_gradients_in_any_way_after_the_first_step(later):
    trainer = fit(Changing(later), options={"init_scale": 1024, "growth_interval": 3})
    assert "past Lightning" in str(only_incident(trainer))
    assert count_updates(trainer) == [(8, 0)]
    assert_like_fp32(trainer, Changing(later))


def test_clipping_by_value_hides_no_overflow():
    class Overflowing(Changing):
        def loss(self, batch):
            self.net[0].bias.register_hook(lambda gradient: gradient / (self.trainer.fit_loop.batch_idx != 5))
            return super().loss(batch)

    assert count_updates(fit(Overflowing(clip_by_value), options=SOUND)) == [(7, 1)]


@pytest.mark.parametrize("later", [add_a_second_loss, add_weight_decay])
def test_a_later_fault_is_repaired_beside_gradients_of_another_origin(later):
    class Hot(Changing):
        def training_step(self, batch, batch_idx):
            self.net[-1].function = overflow if batch_idx >= 3 else torch.clone
            super().training_step(batch, batch_idx)

    trainer = fit(with_last_layer(Hot(later)), options=SOUND)
    assert list(trainer.precision_plugin.plan) == ["net.3"]
    assert count_updates(trainer) == [(8, 0)]
    assert_like_fp32(trainer, with_last_layer(Hot(later)))


class Fisher(Bare):
    """Sums the squares of the gradients ahead of each update, and reads the optimizer's state after it."""

    def __init__(self):
        super().__init__(lambda model: model.fisher.add_(model.net[2].bias.grad.square()))
        self.register_buffer("fisher", torch.zeros(2))
        self.register_buffer("speed", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.speed += self.trainer.optimizers[0].state[self.net[2].bias]["momentum_buffer"].norm() / 8


def test_what_the_first_step_keeps_of_its_gradients_is_true():
    trainer = fit(Fisher(), options=SOUND)
    assert count_updates(trainer) == [(8, 0)]
    wanted = fit_plain(Fisher(), batches(), "32-true").model.state_dict()
    torch.testing.assert_close(trainer.model.state_dict(), wanted, rtol=2e-3, atol=2e-3)


def test_an_exception_after_the_first_step_goes_up():
    class Failing(Bare):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        fit(Failing(), options=SOUND)


@pytest.mark.parametrize("build", [Bare, Carrying])
def test_a_fault_that_stays_finite_is_repaired(build):
    def faulty():
        model = build()
        model.net.insert(2, Apply(lambda x: (x + 1000) - 1000))
        return model

    trainer = fit(faulty(), options=SOUND)
    assert list(trainer.precision_plugin.plan) == ["net.2"]
    assert_like_fp32(trainer, faulty())


@pytest.mark.parametrize("through_lightning", [True, False])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("hot", [2, 4])
def test_a_redo_leaves_out_the_batches_whose_gradients_a_hook_has_cleared(through_lightning, set_to_none, hot):
    class Accumulating(Manual):
        def training_step(self, batch, batch_idx):
            self.net[-1].function = overflow if batch_idx == hot else torch.clone
            self.manual_backward(self.loss(batch))
            if batch_idx % 3 == 2:
                self.optimizers(through_lightning).step()
                self.zero_grad()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % 2:  # Lightning does so ahead of validation.
                self.zero_grad(set_to_none)

    trainer = fit(with_last_layer(Accumulating()), options=SOUND)
    assert list(trainer.precision_plugin.plan) == ["net.3"]
    assert_like_fp32(trainer, with_last_layer(Accumulating()))


def test_gradients_that_never_had_the_scale_are_refused_by_lightnings_step():
    class Model(Manual):
        def training_step(self, batch, batch_idx):
            self.loss(batch).backward()
            self.log("scale", self.trainer.scaler.get_scale())
            self.optimizers().step()

    with pytest.raises(AssertionError, match="_scale is None"):
        fit_plain(Model(), scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(ValueError, match=r"without the loss scale.*self\.manual_backward"):
        fit(model := Model())
    assert_identical(model.state_dict(), Model().state_dict())


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_a_step_that_goes_wholly_past_lightning_is_repaired(momentum):
    class Hot(Unscaled):
        def training_step(self, batch, batch_idx):
            self.net[-1].function = overflow if batch_idx >= 5 else torch.clone
            super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.02, momentum=momentum)

    trainer = fit(with_last_layer(Hot()))
    assert only_incident(trainer).repaired
    assert_like_fp32(trainer, with_last_layer(Hot()))


def test_gradients_that_are_scaled_by_hand_and_applied_in_a_hook_are_repaired():
    class Model(Manual):
        def training_step(self, batch, batch_idx):
            self.net[-1].function = overflow if batch_idx >= 3 else torch.clone
            loss = self.loss(batch)
            (self.trainer.scaler.scale(loss) if self.trainer.scaler else loss).backward()

        def on_train_batch_end(self, *_):
            self.optimizers().step()
            self.zero_grad()

    trainer = fit(with_last_layer(Model()), options=SOUND)
    assert count_updates(trainer) == [(8, 0)]
    assert_like_fp32(trainer, with_last_layer(Model()))
