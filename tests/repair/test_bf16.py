"""Runs that start in bf16, or switch to it."""

import inspect
import logging

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_amp_guard import AmpGuard, GuardedPrecision, Plan, cuda_numerics
from lightning_amp_guard._run.options import Options
from tests.models import (
    QUIET,
    Apply,
    Regressor,
    assert_identical,
    batches,
    count_updates,
    fit,
    fit_plain,
    is_finite,
    only_incident,
    outcome,
)

BF16 = {"dtype": torch.bfloat16}


def lose_digits(x):
    """The identity in fp32, and nearly so in fp16."""
    return (x + 300) - 300


class Manual(Regressor):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)
        optimizer.step()


class Skipping(Regressor):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 4 == 3 else super().training_step(batch, batch_idx)


class WithClosure(Regressor):
    def __init__(self):
        super().__init__(optimizer=torch.optim.LBFGS, max_iter=3)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := F.mse_loss(self(batch[0]), batch[1]))
            return loss

        self.optimizers().step(closure=closure)


class Sharp(torch.optim.SGD):
    """Takes its gradient a little way uphill, from a closure. With `primed`, the first one is there already."""

    primed = False

    def step(self, closure):
        loss = None if self.primed else closure()
        moves = [(weight, 0.01 * weight.grad) for weight in self.param_groups[0]["params"]]
        for weight, move in moves:
            weight.data += move
        closure()
        for weight, move in moves:
            weight.data -= move
        super().step()
        return loss


class SharpByHand(WithClosure):
    def configure_optimizers(self):
        optimizer = Sharp(self.parameters(), 0.01)
        optimizer.primed = True
        return optimizer

    def training_step(self, batch, batch_idx):
        self.manual_backward(F.mse_loss(self(batch[0]), batch[1]))
        super().training_step(batch, batch_idx)


HEALTHY = {
    "an optimizer that calls its closure twice": (lambda: Regressor(optimizer=Sharp), {}),
    "one that moves the weights first": (SharpByHand, {}),
    "plain": (Regressor, {}),
    "accumulated and clipped": (Regressor, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.01}),
    "fused": (lambda: Regressor(fused=True), {}),
    "manual": (Manual, {}),
    "weights in bf16": (lambda: Regressor(lr=0.1).bfloat16(), {}),
    "None at the end of a window": (Skipping, {"accumulate_grad_batches": 2}),
    "LBFGS": (lambda: Regressor(optimizer=torch.optim.LBFGS, max_iter=3), {}),
    "LBFGS by hand": (WithClosure, {}),
}


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("setting", HEALTHY)
def test_a_healthy_run_equals_bf16_mixed(setting):
    build, options = HEALTHY[setting]
    stock = outcome(fit_plain(build(), batches(), "bf16-mixed", **options))
    trainer = fit(build(), batches(), BF16, **options)
    assert_identical(outcome(trainer), stock)
    plugin = trainer.precision_plugin
    assert (trainer.precision, plugin.scaler, plugin.incidents, plugin.plan) == ("bf16-mixed", None, [], {})


@pytest.mark.parametrize("build", [Regressor, Manual])
def test_a_fault_is_repaired_as_if_the_plan_had_been_given(build):
    trainer = fit(build(Apply(lose_digits)), batches(), BF16)
    repaired, incident = outcome(trainer), only_incident(trainer)
    assert (incident.module, incident.dtype, incident.plan) == ("middle", "bf16", {"middle": torch.float32})
    assert "fp16" not in str(incident) and "scale" not in str(incident)
    assert_identical(repaired, outcome(fit(build(Apply(lose_digits)), batches(), BF16 | {"plan": incident.plan})))


class Line(L.LightningModule):
    """Fits targets around `offset` that have no noise, so that it ends where rounding is all that is left."""

    def __init__(self, offset):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.offset = nn.Linear(8, 32), nn.Linear(32, 1), offset
        nn.init.constant_(self.head.bias, offset)

    def training_step(self, batch, batch_idx):
        x = batch[0]
        return F.mse_loss(self.head(self.body(x)), self.offset + x[:, :1] + x[:, 1:2])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def test_a_head_that_cannot_resolve_its_targets_is_repaired():
    incident = only_incident(fit(Line(1000.0), batches(9), BF16))
    assert (incident.module, incident.action) == ("head", "promoted")


@pytest.mark.parametrize("offset", [0.0, 3.0])
def test_a_loss_that_has_fallen_to_rounding_noise_is_not_repaired(offset):
    plugin = fit(Line(offset), batches(72), BF16).precision_plugin
    assert plugin.state_dict()["dismissed"] and not plugin.incidents


def test_kinks_in_a_gradient_penalty_raise_no_suspicion():
    class Penalised(Regressor):
        def training_step(self, batch, batch_idx):
            x = batch[0].repeat(8, 1).requires_grad_()
            (slope,) = torch.autograd.grad(self(x + torch.randn_like(x)).sum(), x, create_graph=True)
            return (slope.norm(dim=1) - 1).square().mean()

    kinked = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.LeakyReLU(), nn.Linear(16, 16), nn.Hardtanh())
    plugin = fit(Penalised(kinked), batches(20), BF16).precision_plugin
    assert not (plugin.incidents or plugin.state_dict()["dismissed"])


def test_rounding_is_blamed_on_its_module_when_the_step_magnifies_it():
    class Ranking(Regressor):
        def training_step(self, batch, batch_idx):
            scores = self.middle(self.stem(batch[0]))
            return self.head(scores - scores.flip(0)).square().mean()

    assert only_incident(fit(Ranking(Apply(lambda x: x + 4000)), batches(1), BF16)).module == "middle"


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(512, 16)

    def forward(self, x):
        positions = torch.arange(400, dtype=x.dtype).long()  # Only a fifth of them collide.
        return x + self.table(positions).view(len(x), -1, 16).sum(1)


def weighs_by_ratio(x):
    """The log-ratio is zero by construction, as in the first pass over a rollout."""
    log_probs = x.float() - 200
    return x * (log_probs.to(x.dtype) - log_probs.detach()).exp()


@pytest.mark.parametrize("middle", [Positions, lambda: Apply(weighs_by_ratio)])
def test_collisions_and_ratios_are_repaired_at_once(middle):
    incident = only_incident(fit(Regressor(middle()), batches(1), BF16))
    assert (incident.module, incident.plan) == ("middle", {"middle": torch.float32})


@pytest.mark.parametrize("depth", range(4))
def test_the_rounding_of_a_weight_is_found_at_any_depth(depth):
    class Offset(nn.Linear):
        def forward(self, x):
            return super().forward(x) - self.bias.detach()

    torch.manual_seed(0)
    last = Offset(16, 16)
    last.weight.data *= 0.5
    last.bias.data = torch.linspace(300, 500, 16)
    model = Regressor(nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)), last))
    assert only_incident(fit(model, batches(1), BF16)).module == f"middle.{depth}"


def test_weights_in_bf16_go_on_training_once_they_are_promoted():
    class Late(nn.Linear):
        def forward(self, x):
            return lose_digits(super().forward(x)) if self.late else super().forward(x)

    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            self.middle.late = batch_idx >= 4
            return super().training_step(batch, batch_idx)

    trainer = fit(Model(Late(16, 16), lr=0.1).bfloat16(), batches(), BF16)
    assert (only_incident(trainer).module, count_updates(trainer)) == ("middle", [(8, 0)])


class WarmingUp(Regressor):
    def configure_optimizers(self):
        schedule = torch.optim.lr_scheduler.LinearLR(super().configure_optimizers(), 1e-5, total_iters=6)
        return [schedule.optimizer], [{"scheduler": schedule, "interval": "step"}]


def test_weights_whose_updates_round_away_are_widened_and_resumed_so():
    trainer = fit(model := Regressor(lr=1e-5).bfloat16(), batches(4), BF16)
    assert (only_incident(trainer).cause, only_incident(trainer).action) == ("rounding", "widened")
    assert (model.head.weight != Regressor().bfloat16().head.weight).all()
    trainer.save_checkpoint("run.ckpt")
    trainer = fit(resumed := Regressor(lr=1e-5).bfloat16(), batches(4), BF16, ckpt_path="run.ckpt", max_epochs=2)
    assert (len(trainer.precision_plugin.incidents), resumed.head.weight.dtype) == (1, torch.float32)


def test_a_warm_up_is_no_stall():
    assert not fit(WarmingUp(lr=0.1).bfloat16(), batches(10), BF16).precision_plugin.incidents


def test_weights_in_fp16_are_widened():
    trainer = fit(model := Regressor().half(), batches(), BF16)
    assert only_incident(trainer).action == "widened"
    assert is_finite(model)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_a_bad_batch_is_skipped_where_stock_is_ruined(weights):
    assert not is_finite(fit_plain(Regressor().to(weights), batches(nan=[3]), "bf16-mixed").model)
    trainer = fit(Regressor(lr=0.1).to(weights), batches(nan=[3]), BF16)
    assert (only_incident(trainer).cause, count_updates(trainer)) == ("data", [(7, 1)])
    assert is_finite(trainer.model)


def test_an_index_that_rounds_out_of_range_is_blamed_on_the_cast():
    def look_up(x):
        steps = torch.arange(984, 1000).to(x.dtype)
        return x * torch.linspace(0, 1, 1000)[steps.long()]

    incident = only_incident(fit(Regressor(Apply(look_up)), batches(1), BF16))
    assert (incident.cause, incident.action) == ("rounding", "promoted")
    assert incident.source.endswith(f":{inspect.getsourcelines(look_up)[1] + 1}")


def test_a_run_that_switches_to_bf16_drops_its_scale():
    class Watching(Regressor):
        def on_after_backward(self):
            self.norm_seen = self.head.weight.grad.norm()

        def on_before_optimizer_step(self, optimizer):
            self.norm_applied = self.head.weight.grad.norm()

    trainer = fit(model := Watching(), batches(hot=[2]), {"allow_bf16": True})
    assert only_incident(trainer).action == "bf16"
    assert trainer.precision_plugin.scaler.get_scale() == 1
    assert model.norm_seen == model.norm_applied > 0


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_the_precision_string_in_both_namespaces(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 16), Apply(lose_digits), nn.Linear(16, 2))

        def training_step(self, batch, batch_idx):
            return F.mse_loss(self.net(batch[0]), batch[1])

        configure_optimizers = lambda self: torch.optim.SGD(self.parameters(), 0.1)  # noqa: E731

    trainer = package.Trainer(accelerator="cpu", precision="guarded-bf16", max_epochs=1, **QUIET)
    trainer.fit(Model(), batches(2))
    assert (trainer.precision, only_incident(trainer).module) == ("bf16-mixed", "net.1")


@pytest.mark.parametrize(
    "lines",
    [
        "precision: guarded-bf16",
        "plugins: [{class_path: lightning_amp_guard.GuardedPrecision, init_args: {dtype: bfloat16}}]",
    ],
)
def test_from_yaml(lines, tmp_path, monkeypatch):
    class Model(L.LightningModule):
        pass

    monkeypatch.setattr("sys.argv", ["train"])
    (tmp_path / "run.yaml").write_text(f"trainer:\n  accelerator: cpu\n  {lines}\n")
    cli = LightningCLI(Model, run=False, seed_everything_default=0, args=["--config", str(tmp_path / "run.yaml")])
    assert isinstance(cli.trainer.precision_plugin, GuardedPrecision)
    assert cli.trainer.precision == "bf16-mixed"
    assert "bf" in cli.parser.dump(cli.config)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")
def test_a_compiled_model():
    def build(middle=None):
        model = Regressor(middle)
        model.head = torch.compile(model.head, backend="aot_eager")
        return model

    stock = outcome(fit_plain(build(), batches(3), "bf16-mixed"))
    assert_identical(outcome(fit(build(), batches(3), BF16)), stock)
    assert only_incident(fit(build(Apply(lose_digits)), batches(3), BF16)).module == "middle"


def stock_bf16(model, **options):
    return fit_plain(model, batches(4), "bf16-mixed", **options)


def guarded_bf16(model, **options):
    return fit(model, batches(4), BF16, **options)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize(("first", "second"), [(stock_bf16, guarded_bf16), (guarded_bf16, stock_bf16)])
def test_resuming_from_and_into_bf16_mixed(first, second):
    stock_bf16(Regressor()).save_checkpoint("stock.ckpt")
    wanted = outcome(stock_bf16(Regressor(), ckpt_path="stock.ckpt", max_epochs=2))
    first(Regressor()).save_checkpoint("run.ckpt")
    assert_identical(outcome(second(Regressor(), ckpt_path="run.ckpt", max_epochs=2)), wanted)


def test_a_plan_moves_between_the_dtypes_and_the_scale_does_not():
    guarded_bf16(Regressor(Apply(lose_digits))).save_checkpoint("bf16.ckpt")
    assert Plan.load("bf16.ckpt") == {"middle": torch.float32}
    trainer = fit(Regressor(Apply(lose_digits)), batches(4), {"init_scale": 512}, ckpt_path="bf16.ckpt", max_epochs=2)
    assert (trainer.precision_plugin.plan, trainer.precision_plugin.scaler.get_scale()) == (Plan.load("bf16.ckpt"), 512)
    trainer.save_checkpoint("fp16.ckpt")
    trainer = guarded_bf16(Regressor(Apply(lose_digits)), ckpt_path="fp16.ckpt", max_epochs=3)
    assert trainer.precision_plugin.state_dict()["scaler"]["scale"] == 1
    assert len(trainer.precision_plugin.incidents) == 1


def test_a_plan_from_an_fp16_run_spares_its_layers_in_bf16():
    trainer = fit(Regressor(), batches(1), BF16 | {"plan": {"": "float32", "stem": "float16"}})
    assert trainer.precision_plugin.plan == {"": torch.float32, "stem": torch.bfloat16}


def test_the_charts_show_rounding_errors_and_no_loss_scale(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    fit(Regressor(Apply(lose_digits)), batches(3), BF16, logger=logger)
    events = EventAccumulator(logger.log_dir).Reload()
    before, *after = (event.value for event in events.Scalars("amp_guard/rounding_error/middle"))
    assert before > 0.2 > 0.02 > max(after)
    assert "amp_guard/loss_scale_log2" not in events.Tags()["scalars"] and not events.Tags()["images"]
    (table,) = events.Tensors("amp_guard/rounding_errors/text_summary")
    assert all(name in table.tensor_proto.string_val[0].decode() for name in ("stem", "norm", "head"))


def test_the_summary_gives_a_call_that_stays_in_bf16(caplog):
    with caplog.at_level(logging.WARNING, "lightning_amp_guard"):
        guarded_bf16(Regressor(Apply(lose_digits)))
    assert "GuardedPrecision(dtype=torch.bfloat16, plan={'middle': 'float32'})" in caplog.text


def test_a_hand_written_loop():
    def train(middle, backward):
        model = Regressor(middle)
        optimizer = model.configure_optimizers()
        with AmpGuard(model, **BF16) as guard:
            for batch in batches():
                backward(guard, lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch, optimizer=optimizer)
                optimizer.step()
        return model.state_dict(), guard.incidents

    def stock(_, function, batch, optimizer):
        optimizer.zero_grad()
        with cuda_numerics(), torch.autocast("cpu", torch.bfloat16):
            loss = function(batch)
        loss.backward()

    assert_identical(train(None, AmpGuard.backward), train(None, stock))
    assert [incident.module for incident in train(Apply(lose_digits), AmpGuard.backward)[1]] == ["middle"]


def test_bad_choices_are_explained(monkeypatch):
    with pytest.raises(ValueError, match=r"dtype must be torch\.float16 or torch\.bfloat16"):
        GuardedPrecision(dtype=torch.float32)
    with pytest.raises(ValueError, match="disagree"):
        L.Trainer(precision="guarded-bf16", plugins=[GuardedPrecision()])
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(ValueError, match=r"no bf16 in hardware.*guarded16"):
        Options(**BF16).check_device(torch.device("cuda"))
    Options(**BF16, allow_bf16=True).check_device(torch.device("cuda"))
