"""Manual optimization."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.scoreboard.programs import wgan_gradient_penalty
from lightning_amp_guard import AmpGuardError
from tests.models import (
    Apply,
    Regressor,
    assert_identical,
    batches,
    count_updates,
    fit,
    fit_plain,
    guarded,
    is_finite,
    only_incident,
    outcome,
    start_of,
)

SCALE = {"init_scale": 256}


class Gan(L.LightningModule):
    """Two critic steps and a generator step a batch, with toggled optimizers, a penalty and a scheduler."""

    def __init__(self, in_critic=None, in_generator=None):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(8, 16), in_generator or nn.Identity(), nn.Tanh(), nn.Linear(16, 2))
        self.critic = nn.Sequential(nn.Linear(2, 16), in_critic or nn.Identity(), nn.Tanh(), nn.Linear(16, 1))

    def descend(self, optimizer, loss):
        self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(loss())
        optimizer.step()
        self.untoggle_optimizer(optimizer)

    def critic_loss(self, x, real):
        fake = self.generator(x).detach()
        blend = torch.lerp(real, fake.float(), torch.rand(len(x), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(blend).sum(), blend, create_graph=True)
        return self.critic(fake).mean() - self.critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        x, real = batch
        for _ in range(2):
            self.descend(self.optimizers()[0], lambda: self.critic_loss(x, real))
        self.descend(self.optimizers()[1], lambda: self.generator_loss(x, real))
        self.lr_schedulers().step()

    def generator_loss(self, x, real):
        loss = F.mse_loss(self.generator(x), real) - self.critic(self.generator(x)).mean()
        self.log("generator_loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(net.parameters(), lr=1e-2) for net in (self.critic, self.generator)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.9)]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("init_scale", [2.0**8, 2.0**22], ids=["at once", "after a search for the scale"])
def test_a_healthy_gan_equals_stock(init_scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=init_scale, growth_interval=5)
    stock = outcome(fit_plain(Gan(), scaler=scaler))
    trainer = fit(Gan(), options={"init_scale": init_scale, "growth_interval": 5})
    assert_identical(outcome(trainer), stock)
    assert not trainer.precision_plugin.incidents


@pytest.mark.parametrize(
    "fault", [lambda x: x * 1e6 / 1e6, lambda x: x.masked_fill(x > 99, -1e9)], ids=["overflow", "exception"]
)
def test_a_repaired_gan_equals_one_that_was_given_the_plan(fault):
    trainer = fit(Gan(in_generator=Apply(fault)), options=SCALE)
    repaired = outcome(trainer)
    assert only_incident(trainer).module == "generator.1"
    assert "not exact" not in str(only_incident(trainer))
    assert count_updates(trainer) == [(16, 0), (8, 0)]
    assert all(weight.requires_grad for weight in trainer.model.parameters())
    given = fit(Gan(in_generator=Apply(fault)), options=SCALE | {"plan": trainer.precision_plugin.plan})
    assert_identical(repaired, outcome(given))


def test_a_fault_after_an_applied_step_repeats_no_update():
    class Model(Gan):
        def generator_loss(self, x, real):
            return self.extra(super().generator_loss(x, real).to(self.generator(x).dtype))

    model = Model()
    model.extra = Apply(lambda loss: loss * 1e7 / 1e7)
    trainer = fit(model, options=SCALE)
    assert "skipped" not in str(only_incident(trainer))
    steps = [int(next(iter(optimizer.state.values()))["step"]) for optimizer in trainer.optimizers]
    assert steps == [16, 8]
    assert trainer.global_step == 24
    assert trainer.optimizers[1].param_groups[0]["lr"] == pytest.approx(1e-2 * 0.9**8)


@pytest.mark.parametrize("hot", [4, 6], ids=["audited", "plain"])
def test_what_the_hooks_of_an_applied_update_did_is_there_once_after_a_redo(hot, tmp_path):
    class Counting(L.Callback):
        calls = 0

        def on_before_optimizer_step(self, *_):
            self.calls += 1

    class Model(Gan):
        calls = steps = failures = 0

        def training_step(self, batch, batch_idx):
            x, real = batch
            self.descend(self.optimizers()[0], lambda: self.critic(real).mean())
            self.descend(self.optimizers()[1], lambda: F.mse_loss(self.generator(8 * x), real))
            self.failures += not self.generator(8 * x).isfinite().all()

        def on_before_optimizer_step(self, optimizer):
            self.calls += 1
            with (tmp_path / "rows").open("a") as file:
                file.write(".")

        def after_step(self, *_):
            self.steps += 1
            self.average.data.add_(1)

        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(self.after_step)

    model, callback = Model(in_generator=Apply(torch.square)), Counting()
    model.generator.insert(2, Apply(torch.sin))
    model.register_buffer("average", torch.zeros(()))
    assert only_incident(fit(model, batches(7, hot=[hot]), SCALE, callbacks=[callback])).repaired
    assert (model.steps, model.average.item(), model.calls, callback.calls, model.failures) == (7, 7, 14, 14, 0)
    assert (tmp_path / "rows").read_text() == 14 * "."


FROM_OLD_WEIGHTS = {
    "tensor": lambda early: early,
    "float": lambda early: early[0].item(),
    "arithmetic": lambda early: early.float().std().item() ** -2,
    "a new tensor": lambda early: torch.tensor(early[0].item()),
    "an array": lambda early: round(float(early.float().numpy()[0, 0]), 3),
    "only read": lambda early: early[0].item() and 3**-0.5,
    "not used": lambda early: 1,
}


@pytest.mark.parametrize(
    "fault", [lambda x: x * 1e7 / 1e7, lambda x: x.masked_fill(x > 1e3, -1e9)], ids=["inf", "raises"]
)
@pytest.mark.parametrize("use", FROM_OLD_WEIGHTS)
def test_an_update_that_needs_weights_from_before_an_earlier_one_is_skipped(use, fault):
    class Model(Gan):
        def training_step(self, batch, batch_idx):
            x, real = batch
            early = FROM_OLD_WEIGHTS[use](self.critic(real).detach())
            self.descend(self.optimizers()[0], lambda: self.critic_loss(x, real))
            weight = early * self.critic(real).detach()
            self.descend(self.optimizers()[1], lambda: (weight * self.extra(self.generator(x))).mean())

    model = Model()
    model.critic.insert(1, nn.BatchNorm1d(16))
    model.extra = Apply(fault)
    trainer = fit(model, batches(2), SCALE)
    is_stale = use not in ("only read", "not used")
    assert ("skipped 1 optimizer step of this batch" in str(only_incident(trainer))) == is_stale
    assert count_updates(trainer) == [(2, 0), (1, 1) if is_stale else (2, 0)]


def test_an_update_that_goes_past_the_optimizer_is_named_and_so_is_its_bad_batch():
    class Model(Gan):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.critic(batch[1] * (torch.nan if batch_idx == 4 else 1)).mean() / 256)
            with torch.no_grad():
                for weight in self.critic.parameters():
                    weight -= 1e-3 * weight.grad
            self.zero_grad()

    with pytest.warns(UserWarning, match=r"moves the weights with no call of self.optimizers\(\).step"):
        trainer = fit(model := Model(), batches(6), SCALE)
    assert only_incident(trainer).count == 1 and all(weight.isfinite().all() for weight in model.parameters())


def test_running_statistics_from_before_an_update_cost_no_later_one():
    class Model(Gan):
        def training_step(self, batch, batch_idx):
            x, real = batch
            self.critic.train()
            self.descend(self.optimizers()[0], lambda: self.critic_loss(x, real))
            self.critic.eval()
            self.descend(self.optimizers()[1], lambda: self.critic(self.extra(self.generator(x))).mean())

    model = Model()
    model.critic.insert(1, nn.BatchNorm1d(16, momentum=0.5))
    model.extra = Apply(lambda x: x * 1e7 / 1e7)
    trainer = fit(model, batches(2), SCALE)
    assert only_incident(trainer).repaired and count_updates(trainer) == [(2, 0), (2, 0)]


@pytest.mark.parametrize(("net", "write"), [(0, "mul_"), (0, "clamp_max_"), (1, "mul_")])
def test_a_redo_neither_repeats_a_write_to_a_weight_nor_takes_back_an_update(net, write):
    class Model(Gan):
        def training_step(self, batch, batch_idx):
            x, real = batch
            self.descend(self.optimizers()[0], lambda: self.critic(real).mean())
            if batch_idx == 6:
                getattr((self.critic, self.generator)[net][0].weight.data, write)(0.5)
            self.descend(self.optimizers()[1], lambda: F.mse_loss(self.generator(8 * x), real))

    trainer = fit(Model(), batches(7, hot=[6]), SCALE)
    given = fit(Model(), batches(7, hot=[6]), SCALE | {"plan": trainer.precision_plugin.plan})
    for got, wanted in zip(trainer.model.parameters(), given.model.parameters(), strict=True):
        assert (got - wanted).abs().mean() < 1e-3
    assert ("not exact" in str(only_incident(trainer))) == (write == "mul_")


def test_a_second_derivative_that_overflows_at_any_scale_is_repaired():
    trainer = fit(*start_of(wgan_gradient_penalty, 8), SCALE)
    assert (only_incident(trainer).module, only_incident(trainer).phase) == ("critic.3", "backward")
    assert count_updates(trainer)[0][0] >= 6
    assert is_finite(trainer.model)


def test_an_optimizer_that_never_steps_is_diagnosed_and_starves_no_other():
    class Model(Gan):
        def critic_loss(self, x, real):
            score = self.critic(real).float()
            return super().critic_loss(x, real) + (score - score).sqrt().mean()

    trainer = guarded(SCALE)
    with pytest.raises(AmpGuardError, match="Optimizer 0 has stopped learning") as raised:
        trainer.fit(Model(), batches(30))
    assert raised.value.incident.cause == "model"
    assert count_updates(trainer) == [(0, 20), (9, 0)]
    assert trainer.scaler.get_scale() == 256


def test_a_bad_batch_is_skipped_by_every_optimizer():
    trainer = fit(Gan(in_generator=nn.BatchNorm1d(16)), batches(nan=[3]), SCALE)
    assert only_incident(trainer).cause == "data"
    assert count_updates(trainer) == [(14, 2), (7, 1)]
    assert trainer.global_step == 24
    assert is_finite(trainer.model)
    assert trainer.callback_metrics["generator_loss_epoch"].isfinite()


class TwoHalves(Regressor):
    """One backward pass, then two optimizers that clip and step."""

    def __init__(self, clip=None, algorithm="norm", every=1):
        super().__init__()
        self.automatic_optimization = False
        self.clip, self.algorithm, self.every = clip, algorithm, every

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers() if (batch_idx + 1) % self.every == 0 else ():
            self.clip_gradients(optimizer, self.clip, self.algorithm)
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        first = [*self.stem.parameters(), *self.norm.parameters()]
        return [torch.optim.SGD(weights, lr=0.5) for weights in (first, self.head.parameters())]


@pytest.mark.parametrize(("clip", "algorithm"), [(None, "norm"), (0.02, "norm"), (0.002, "value")])
def test_every_optimizer_gets_true_gradients_while_the_scale_changes(clip, algorithm):
    trainer = fit(TwoHalves(clip, algorithm), batches(4), SCALE | {"growth_interval": 1})
    fp32 = fit_plain(TwoHalves(clip, algorithm), batches(4), "32-true")
    assert trainer.scaler.get_scale() == 2**16
    torch.testing.assert_close(trainer.model.head.weight, fp32.model.head.weight, rtol=0, atol=5e-4)


def test_a_loss_with_several_values_trains_as_in_stock():
    class Vector(TwoHalves):
        def manual_backward(self, loss):
            super().manual_backward(loss * torch.ones(3), gradient=torch.full((3,), 0.3))

    stock = outcome(fit_plain(Vector()))
    assert_identical(outcome(fit(Vector())), stock)


def test_clipping_by_value_does_not_hide_an_overflow():
    trainer = fit(TwoHalves(0.002, "value"), batches(1), {"init_scale": 2.0**30})
    assert count_updates(trainer) == [(0, 1), (0, 1)]


def test_gradients_accumulated_by_hand_survive_a_repair():
    repaired = outcome(fit(TwoHalves(every=3), batches(6, hot=[1]), SCALE))
    assert_identical(repaired, outcome(fit(TwoHalves(every=3), batches(6, hot=[1]), SCALE | {"plan": ["stem"]})))


@pytest.mark.parametrize("bad", [4, 5, 7])
@pytest.mark.parametrize("style", ["counts its batches", "zeroes in the first batch"])
def test_a_bad_batch_among_those_accumulated_by_hand_keeps_its_control_flow(style, bad):
    class Summing(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.count = False, 0
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, x, batch_idx):
            if style == "zeroes in the first batch" and self.count % 4 == 0:
                self.optimizers().zero_grad(set_to_none=False)
            self.manual_backward(self.weight * x)
            self.count += 1
            if self.count % 4 == 0:
                self.optimizers().step()
                if style == "counts its batches":
                    self.optimizers().zero_grad()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    values = torch.ones(12).index_fill(0, torch.tensor(bad), torch.nan)
    trainer = fit(model := Summing(), torch.utils.data.DataLoader(values, batch_size=None), SCALE)
    assert (model.weight.item(), trainer.global_step) == (-11, 3)


def test_a_finite_fault_in_a_step_that_takes_the_iterator_is_reported():
    class Fetching(Gan):
        def training_step(self, dataloader_iter):
            (x, real), _, _ = next(dataloader_iter)
            self.descend(self.optimizers()[1], lambda: F.mse_loss(self.generator(x), real))

    with pytest.warns(Warning, match="dataloader_iter"):
        trainer = fit(Fetching(in_generator=Apply(lambda x: (x * 1e9).nan_to_num() / 1e9)), options=SCALE)
    assert (only_incident(trainer).module, only_incident(trainer).action) == ("generator.1", "reported")
    assert count_updates(trainer)[1] == (8, 0)


def test_no_nan_loss_gets_out_of_a_batch_that_only_accumulates():
    class Returning(TwoHalves):
        def on_train_batch_end(self, *_):
            assert self.losses[-1].isfinite()

    assert only_incident(fit(Returning(every=3), batches(6, hot=[4]), SCALE)).module == "stem"


def test_the_users_own_check_for_nan_does_not_hide_a_fault():
    class Wary(TwoHalves):
        def training_step(self, batch, batch_idx):
            if self(batch[0]).isfinite().all():
                super().training_step(batch, batch_idx)

    trainer = fit(Wary(), batches(hot=[5]), SCALE)
    assert only_incident(trainer).module == "stem"
    assert count_updates(trainer) == [(8, 0), (8, 0)]


def test_the_scheduler_can_be_held_back():
    trainer = fit(Gan(), batches(nan=[3]), SCALE | {"hold_scheduler_on_skip": True})
    assert trainer.optimizers[1].param_groups[0]["lr"] == pytest.approx(1e-2 * 0.9**7)
    assert "step" not in trainer.lr_scheduler_configs[0].scheduler.state_dict()
