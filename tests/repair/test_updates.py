"""What an optimizer makes of the gradients: updates that round away, that overflow, and that call a closure."""

import contextlib
import functools
import queue

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import ASGD, LBFGS, SGD, Adafactor, AdamW, Optimizer
from torch.utils.data import DataLoader

from lightning_amp_guard import AmpGuardError
from tests.front_ends import in_turn, through
from tests.models import BF16, Regressor, assert_identical, batches, fit, is_finite, only_incident

X = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
QUIET_SCALE = {"init_scale": 1.0}


def repeated(count, batch=X):
    return DataLoader([batch] * count, batch_size=None)


class Net(LightningModule):
    def __init__(self, optimizer, norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(16, 64), nn.LayerNorm(64) if norm else nn.Identity()
        self.last, self.make_optimizer = nn.Linear(64, 16), optimizer

    def forward(self, x):
        return self.last(self.norm(self.first(x)))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch).float(), batch)

    def configure_optimizers(self):
        return self.make_optimizer([weight for weight in self.parameters() if weight.requires_grad])

    def loss(self):
        weights = {name: weight.float() for name, weight in self.named_parameters()}
        return F.mse_loss(torch.func.functional_call(self, weights, X), X).item()


class ByRule(Optimizer):
    """Calls `rule(weight, change, state)` for each weight, with a change of `lr` against the gradient's sign."""

    def __init__(self, weights, rule, lr=2e-5):
        super().__init__(weights, {"lr": lr})
        self.rule = rule

    def step(self, closure=None):
        loss = closure and closure()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                if weight.grad is not None:
                    self.rule(weight, -self.param_groups[0]["lr"] * weight.grad.sign(), self.state[weight])
        return loss


def by_rule(rule, **options):
    return functools.partial(ByRule, rule=rule, **options)


def through_fp32(weight, change, state):
    weight.copy_(weight.float() + change)


def out_of_place(weight, change, state):
    weight.data = weight + change


def with_a_master(weight, change, state):
    weight.copy_(state.setdefault("master", weight.float()).add_(change))


def kahan(weight, change, state):
    carry, before = state.setdefault("carry", torch.zeros_like(weight)).add_(change), weight.clone()
    carry.add_(before - weight.add_(carry))


def kahan_out_of_place(weight, change, state):
    change = change + state.get("carry", 0)
    total = weight + change
    state["carry"] = change - (total - weight)
    weight.copy_(total)


def stochastic(weight, change, state):
    bits = (weight.float() + change).view(torch.int32)
    weight.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -65536).view(torch.float32))


def kahan_through_a_cast(weight, change, state):
    change, before = change.float() + state.get("carry", 0), weight.float()
    weight.add_(change.bfloat16())
    state["carry"] = change - (weight.float() - before)


class Lookahead(Optimizer):
    def __init__(self, weights, inner=lambda weights: AdamW(weights, 4e-5)):
        super().__init__(weights, {"lr": 4e-5})
        self.inner, self.slow, self.count = inner(weights), [weight.detach().clone() for weight in weights], 0

    def step(self, closure=None):
        loss, self.count = self.inner.step(closure), self.count + 1
        if self.count % 3 == 0:
            for weight, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
                weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss


def leave_free(monkeypatch, size):
    monkeypatch.setattr("lightning_amp_guard._guard.lost_updates.free_memory", lambda _: size)


ADAM = functools.partial(AdamW, lr=2e-5)
ROOM = {"summed in fp32": 1e9, "stochastically": 0}
LOSSY = {
    "foreach": functools.partial(ADAM, foreach=True),
    "fused": functools.partial(ADAM, fused=True),
    "SGD": functools.partial(SGD, lr=2e-4, momentum=0.9),
    "averaged": functools.partial(ASGD, lr=2e-3, foreach=True),
    "Lookahead": Lookahead,
    "Adafactor": functools.partial(Adafactor, lr=2e-4),
    "through fp32": by_rule(through_fp32),
}


@in_turn(("optimizer", "remedy"), {f"{o}, {r}": (LOSSY[o], r) for o in LOSSY for r in ROOM})
def test_updates_that_round_away_are_kept_in_the_memory_that_there_is(front_end, monkeypatch, optimizer, remedy):
    leave_free(monkeypatch, ROOM[remedy])
    start, wanted = Net(optimizer).bfloat16().loss(), Net(optimizer).bfloat16().float()
    front_end.train_fp32(wanted, repeated(60))
    run = front_end.train(model := Net(optimizer).bfloat16(), repeated(60), BF16)
    assert remedy in str(run.incident)
    assert model.last.weight.dtype == torch.bfloat16
    assert start - model.loss() > (0.9 if ROOM[remedy] else 0.85) * (start - wanted.loss())
    assert not hasattr(run.optimizer.step, "watcher")  # A scheduler may have put its own there.


@in_turn("rule", [with_a_master, kahan, kahan_out_of_place, kahan_through_a_cast, stochastic])
def test_an_optimizer_that_makes_up_for_rounding_is_left_alone(front_end, rule):
    stock = front_end.train_stock(Net(by_rule(rule)).bfloat16(), repeated(5), BF16)
    run = front_end.train(Net(by_rule(rule)).bfloat16(), repeated(5), BF16)
    assert not run.incidents
    assert_identical(run.state, stock.state)


def test_rounding_that_is_out_of_reach_is_reported_with_its_cost(front_end, monkeypatch):
    leave_free(monkeypatch, 0)
    run = front_end.train(Net(by_rule(out_of_place, lr=1e-6)).bfloat16(), repeated(3), BF16)
    assert run.incident.action == "reported"
    assert "% of the updates" in str(run.incident) and "1.7e4 more bytes" in str(run.incident)


def test_weights_out_of_reach_are_widened_with_all_that_wrapped_optimizers_keep(front_end):
    def rule(weight, change, state):
        out_of_place(weight, state.setdefault("mean", change.clone()).lerp_(change, 0.1), state)

    wrapped = functools.partial(Lookahead, inner=by_rule(rule, lr=1e-6))
    run = front_end.train(model := Net(wrapped).bfloat16(), repeated(4), BF16)
    assert "stored in fp32" in str(run.incident) and model.last.weight.dtype == torch.float32


@in_turn("write", [torch.Tensor.zero_, lambda values: values.mul_(2**-10), lambda values: values.fill_(0.5)])
def test_what_is_carried_does_not_outlive_the_users_write(front_end, write):
    def overwrite(batch_idx, guard):
        if batch_idx == 5:
            written.append(write(model.last.weight.data).clone())
            model.optimizers().param_groups[0]["lr"] = 0.0

    written = []
    run = front_end.train(model := Net(ADAM).bfloat16(), repeated(7), BF16, before_batch=overwrite)
    assert "summed in fp32" in str(run.incident)
    assert torch.equal(model.last.weight, written[0])


def test_an_optimizer_that_prunes_leaves_zeros(front_end):
    def rule(weight, change, state):
        state["steps"] = state.get("steps", 0) + 1
        weight.add_(change).mul_(float(state["steps"] < 4))

    assert front_end.train(model := Net(by_rule(rule)).bfloat16(), repeated(4), BF16).incident.repaired
    assert not model.last.weight.any()


def test_gains_near_one_are_seen_and_the_model_keeps_one_dtype(front_end):
    model = Net(by_rule(torch_add, lr=1.5e-3), norm=True).bfloat16()
    run = front_end.train(model, repeated(8), BF16)
    assert run.incident.module == "norm" and (model.norm.weight != 1).any()
    assert model(X.bfloat16()).dtype == torch.bfloat16


def torch_add(weight, change, state):
    weight.add_(change)


def test_frozen_weights_stay_as_they_are(front_end):
    model = Net(ADAM).bfloat16()
    frozen = model.first.requires_grad_(False).weight.clone()
    assert front_end.train(model, repeated(3), BF16).incident.repaired
    assert_identical(model.first.weight.detach(), frozen)


def test_a_rate_that_decays_is_seen_between_audits(front_end):
    def decay(batch_idx, guard):
        if batch_idx == 10:
            model.optimizers().param_groups[0]["lr"] = 1e-5

    run = front_end.train(model := Net(by_rule(torch_add, lr=4e-3)).bfloat16(), repeated(12), BF16, before_batch=decay)
    assert (run.incident.step, run.incident.action) == (11, "widened")


@in_turn(("decay", "incidents"), [(1.8e-3, 1), (1e-5, 0)])
def test_weight_decay_counts_where_it_adds_up(front_end, decay, incidents):
    def rule(weight, change, state):
        stochastic(weight.mul_(1 - decay), change, state)

    run = front_end.train(Net(by_rule(rule)).bfloat16(), repeated(40), BF16)
    assert ["weight decay" in str(incident) for incident in run.incidents] == [True] * incidents


def normalized_in_half(weight, change, state):
    state["steps"] = state.get("steps", 0) + 1
    half = change.half()
    weight.add_(half / (half * half).sqrt(), alpha=1e-2)  # The square underflows.


@in_turn("options", [QUIET_SCALE, BF16])
def test_a_first_update_that_overflows_is_made_again_in_fp32(front_end, options):
    def watch(batch_idx, guard):
        if not batch_idx and not hooked:
            optimizer = model.optimizers()
            hooked.append(getattr(optimizer, "optimizer", optimizer).register_step_post_hook(note))

    def note(*_):
        seen.append(is_finite(model))

    model, hooked, seen = Net(by_rule(normalized_in_half)), [], []
    run = front_end.train(model, repeated(6), options, before_batch=watch)
    assert (run.incident.op, run.incident.module, run.incident.repaired) == ("ByRule.step()", "first", True)
    assert run.incident.headline.endswith("in ByRule.step()")
    assert "first in div" in str(run.incident) and "test_updates.py" in run.incident.source
    assert seen == [True] * 6 and run.optimizer.state[model.last.bias]["steps"] == 6
    run.save("run.ckpt")
    run = front_end.train(model := Net(by_rule(normalized_in_half)), repeated(6), options, resume="run.ckpt", epochs=2)
    assert len(run.incidents) == 1 and is_finite(model)


@through("hugging_face")  # Accelerate replaces `step` around each update.
def test_the_first_update_is_checked_after_skipped_ones_too(front_end):
    run = front_end.train(model := Net(by_rule(normalized_in_half)), repeated(12), {"init_scale": 2.0**24})
    assert run.updates[1] > 1 and run.incident.repaired and is_finite(model)


@in_turn("bad_step", [1, 4])
def test_an_update_that_cannot_be_repaired_stops_the_run_at_the_next_step(front_end, bad_step):
    def rule(weight, change, state):
        state["steps"] = state.get("steps", 0) + 1
        weight.add_(change * (torch.nan if state["steps"] == bad_step else 1))

    with pytest.raises(AmpGuardError) as caught:
        front_end.train(Net(by_rule(rule)), repeated(6), QUIET_SCALE)
    assert (caught.value.incident.op, caught.value.incident.step) == ("ByRule.step()", bad_step)


def test_a_last_update_that_spoils_the_weights_is_named_at_the_end(front_end):
    def rule(weight, change, state):
        state["steps"] = state.get("steps", 0) + 1
        weight.add_(change * (torch.nan if state["steps"] == 3 else 1))

    with contextlib.suppress(AmpGuardError):  # A loop is over by then, and only gets the incident.
        front_end.train(Net(by_rule(rule)), repeated(3), QUIET_SCALE)
    assert front_end.latest.incident.headline.endswith("NaN or inf in ByRule.step()")


def test_an_update_that_is_made_again_appends_once(front_end, tmp_path):
    def rule(weight, change, state):
        normalized_in_half(weight, change, state)
        with open(tmp_path / "rows", "a") as rows:
            rows.write("x")

    assert front_end.train(Net(by_rule(rule)), repeated(2), QUIET_SCALE).incident.repaired
    assert (tmp_path / "rows").read_text() == "x" * 8


class Saturated(LightningModule):
    """One minus its sigmoid is 0 in bf16 once the bias is about 7. The loss draws the bias to `goal`."""

    def __init__(self, bias, goal, manual):
        super().__init__()
        self.layer, self.goal, self.automatic_optimization = nn.Linear(16, 1), goal, not manual
        nn.init.zeros_(self.layer.weight).requires_grad_(False)
        nn.init.constant_(self.layer.bias, bias)

    def loss(self, x):
        return ((1 - self.layer(x).sigmoid()).log() + self.goal).square().mean()

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        return self.loss(batch) if self.automatic_optimization else self.optimizers().step(closure=closure)

    def configure_optimizers(self):
        return LBFGS([self.layer.bias], max_iter=5)


@pytest.mark.parametrize(("bias", "goal", "manual"), [(9, 7, False), (9, 7, True), (1, 8, False), (1, 8, True)])
def test_a_fault_in_any_call_of_a_closure_is_repaired(bias, goal, manual):
    trainer = fit(model := Saturated(bias, goal, manual), repeated(4), BF16)
    assert trainer.precision_plugin.incidents[-1].action == "promoted"
    assert model.layer.bias.item() == pytest.approx(goal, abs=0.1)


@pytest.mark.parametrize("manual", [False, True])
def test_a_bad_batch_makes_no_update_under_lbfgs(manual):
    trainer = fit(model := Saturated(0, 1, manual), repeated(1, X * torch.nan), BF16)
    assert (only_incident(trainer).cause, model.layer.bias.item()) == ("data", 0)


class Uphill(SGD):
    """Takes its gradient from the closure, a little way along the one that is there already."""

    def step(self, closure):
        bias = self.param_groups[0]["params"][0]
        start = bias.detach().clone()
        bias.data += 0.01 * bias.grad
        closure()
        bias.data.copy_(start)
        super().step()


def test_weights_that_an_optimizer_moved_before_a_failed_closure_are_taken_back():
    class Model(Saturated):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return Uphill([self.layer.bias], 0.1)

    trainer = fit(model := Model(0, 1, manual=True), repeated(1, X * torch.nan), BF16)
    assert (only_incident(trainer).cause, model.layer.bias.item()) == ("data", 0)


def test_a_weight_that_is_rounded_in_pieces_gets_the_same_update(monkeypatch):
    leave_free(monkeypatch, ROOM["summed in fp32"])
    fit(whole := Net(ADAM).bfloat16(), repeated(6), BF16)
    monkeypatch.setattr("lightning_amp_guard._guard.weight_writes._PIECE", 200)
    fit(pieces := Net(ADAM).bfloat16(), repeated(6), BF16)
    assert_identical(pieces.state_dict(), whole.state_dict())


def test_an_optimizer_that_refuses_a_second_first_update_gets_a_note(front_end):
    class Once(torch.optim.SGD):
        def step(self, closure=None):
            if not calls.empty():
                raise ValueError("these gradients have been used")
            calls.put(None)
            self.param_groups[0]["params"][0].detach().fill_(torch.nan)

    calls = queue.SimpleQueue()  # No rollback reaches into it.
    with pytest.raises(ValueError, match=r"Once.step\(\) had made stem.weight non-finite, and was run again"):
        front_end.train(Regressor(optimizer=Once), batches(2), {"init_scale": 128})
