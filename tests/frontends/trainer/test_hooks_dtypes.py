"""Hooks that meet 16-bit values: dtype errors, and averages that stall."""

import copy
import pickle

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_amp_guard import cuda_numerics
from tests.hooks import SOUND, Plain, Teacher, in_place
from tests.models import assert_identical, batches, fit, fit_plain, guarded, only_incident, outcome

BOTH = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def options_for(dtype):
    return SOUND if dtype == torch.float16 else {"dtype": dtype}


class Features(Plain):
    """Its steps hand on 16-bit values."""

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "features": self.net[0](batch[0]).detach()}

    def validation_step(self, batch, batch_idx):
        return self.net(batch[0])


class Probe(L.Callback):
    def __init__(self, cast=lambda features: features):
        torch.manual_seed(1)
        self.head, self.cast, self.seen = nn.Linear(16, 2), cast, []
        self.optimizer = torch.optim.Adam(self.head.parameters(), lr=0.1)

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.seen.append(batch_idx)
        model.log("index", float(batch_idx), on_step=False, on_epoch=True, reduce_fx="sum")
        if batch_idx >= 2:
            self.optimizer.zero_grad()
            F.mse_loss(self.head(self.cast(outputs["features"])), batch[1]).backward()
            self.optimizer.step()


@BOTH
def test_an_online_probe_trains_as_one_that_casts(dtype):
    by_hand, probe = Probe(torch.Tensor.float), Probe()
    wanted = outcome(fit(Features(), options=options_for(dtype), callbacks=[by_hand]))
    trainer = fit(Features(), options=options_for(dtype), callbacks=[probe])
    assert_identical(outcome(trainer), wanted)
    assert_identical(probe.head.state_dict(), by_hand.head.state_dict())
    assert probe.seen == list(range(8))
    incident = only_incident(trainer)
    assert (incident.cause, incident.action, incident.op) == ("dtype", "widened", "Probe.on_train_batch_end()")
    assert "test_hooks_dtypes.py" in incident.source


def test_an_image_logger_leaves_the_model_training():
    class Images(L.Callback):
        def __init__(self):
            self.count, self.images = 0, []

        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            self.count += 1
            if self.count % 4 == 0:
                was_training = model.net.training
                model.net.eval()
                self.images.append(model.net[2](outputs["features"]).detach())
                model.net.train(was_training)

    images = Images()
    trainer = fit(Features(), options=SOUND, callbacks=[images])
    assert (images.count, len(images.images)) == (8, 2)
    assert all(module.training for module in trainer.model.modules())


def test_bf16_outputs_reach_numpy_outside_fit():
    class Export(L.Callback):
        def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx):
            self.array = outputs.cpu().numpy()

    trainer = guarded({"dtype": "bf16"}, callbacks=[export := Export()])
    trainer.validate(Features(), batches(2), verbose=False)
    assert export.array.dtype == "float32"
    assert (only_incident(trainer).stage, only_incident(trainer).dtype) == ("validate", "bf16")


def test_an_op_that_asks_for_float_or_double_gets_a_cast():
    class Model(Features):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.middle, self.wanted = outputs["features"].quantile(0.5), outputs["features"].float().quantile(0.5)

    assert only_incident(fit(model := Model(), options=SOUND)).action == "widened"
    assert model.middle == model.wanted


def test_a_hook_that_has_moved_weights_is_not_run_again():
    class Model(Features):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.before = self.net[2].bias.detach().clone()
            self.net[2].bias.data += 1
            self.net[2](outputs["features"])

    with pytest.raises(RuntimeError, match="same dtype") as raised:
        fit(model := Model(), options=SOUND)
    (note,) = raised.value.__notes__
    assert all(part in note for part in ("Model.on_train_batch_end()", "outside autocast", "net.2.bias", ".float()"))
    assert_identical(model.net[2].bias.detach(), model.before + 1)


def test_an_error_that_no_cast_cures_goes_up_with_a_note():
    class Model(Features):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            nn.LSTM(16, 4)(outputs["features"])

    with pytest.raises(ValueError, match="float16") as raised:
        fit(Model(), options=SOUND)
    assert "does not cure it" in raised.value.__notes__[0]


def all_at_once(slow, fast, rate):
    torch._foreach_lerp_(slow, [new.to(slow[0].dtype) for new in fast], rate)


def with_a_fixed_cast(slow, fast, rate):
    for old, new in zip(slow, fast, strict=True):
        old.lerp_(new.bfloat16() if old.dtype == torch.bfloat16 else new.half(), rate)


@BOTH
@pytest.mark.parametrize(
    ("where", "update"),
    [
        ("on_train_batch_end", in_place),
        ("on_train_batch_end", with_a_fixed_cast),
        ("optimizer_step", all_at_once),
        ("every tenth", in_place),
    ],
)
def test_a_teacher_that_stalls_is_widened(dtype, where, update):
    trainer = fit(Teacher(dtype, where, update), batches(12 if where == "every tenth" else 3), options_for(dtype))
    incident = only_incident(trainer)
    assert (incident.cause, incident.action, incident.module) == ("rounding", "widened", "teacher")
    assert {weight.dtype for weight in trainer.model.teacher.parameters()} == {torch.float32}
    assert not trainer.precision_plugin.plan


def test_a_hook_that_updates_a_teacher_and_then_raises_updates_it_once():
    class Previews(Teacher):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            super().on_train_batch_end(outputs, batch, batch_idx)
            if batch_idx == 2:
                self.net[2](self.teacher[0](batch[0].half()))

    wanted = outcome(fit(Teacher(torch.float16, rate=0.5), options=SOUND))
    assert_identical(outcome(trainer := fit(Previews(torch.float16, rate=0.5), options=SOUND)), wanted)
    assert only_incident(trainer).cause == "dtype"


def test_a_teacher_that_is_cast_back_is_reported_as_not_cured():
    def casts_back(slow, fast, rate):
        for old, new in zip(slow, fast, strict=True):
            old.data = torch.lerp(old.float(), new, rate).bfloat16()

    trainer = fit(Teacher(torch.bfloat16, update=casts_back), options={"dtype": "bf16"})
    assert [incident.action for incident in trainer.precision_plugin.incidents] == ["widened", "reported"]


def test_a_widened_teacher_resumes_exactly():
    first = fit(Teacher(torch.bfloat16), batches(3), {"dtype": "bf16"})
    first.save_checkpoint("last.ckpt")
    resumed = fit(Teacher(torch.bfloat16), batches(3), {"dtype": "bf16"}, ckpt_path="last.ckpt", max_epochs=2)
    whole = fit(Teacher(torch.bfloat16), batches(3), {"dtype": "bf16"}, max_epochs=2)
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())
    assert only_incident(resumed).module == "teacher"


def test_a_running_mean_in_a_callback_is_widened():
    class Mean(L.Callback):
        def __init__(self):
            self.means = {"target": torch.full((2,), 0.25, dtype=torch.bfloat16)}

        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            old = self.means["target"]
            self.means["target"] = 0.999 * old + 0.001 * batch[1].mean(0).to(old.dtype)

    trainer = fit(Plain(), options={"dtype": "bf16"}, callbacks=[mean := Mean()])
    assert "Mean.means" in str(only_incident(trainer))
    assert (mean.means["target"] < 0.25).all()


@pytest.mark.parametrize(("where", "rate"), [("on_train_batch_end", 0.5), ("training_step", 1.0), ("nowhere", 0.0)])
def test_a_teacher_that_keeps_up_or_never_moves_equals_stock(where, rate):
    stock = outcome(fit_plain(Teacher(torch.bfloat16, where, rate=rate), precision="bf16-mixed"))
    trainer = fit(Teacher(torch.bfloat16, where, rate=rate), options={"dtype": "bf16"})
    assert_identical(outcome(trainer), stock)
    assert not trainer.precision_plugin.incidents


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_hooks_run_beside_a_scripted_module():
    model = Teacher(torch.float32)
    model.teacher = torch.jit.script(model.teacher)
    assert not fit(model, batches(2), SOUND).precision_plugin.incidents


def test_a_mode_of_the_users_may_span_two_hooks():
    class Flops(L.Callback):
        def on_train_batch_start(self, *_):
            self.counter = FlopCounterMode(display=False).__enter__()

        def on_train_batch_end(self, *_):
            self.counter.__exit__(None, None, None)

    fit(Teacher(torch.float16, "nowhere"), batches(4), SOUND, callbacks=[flops := Flops()])
    assert flops.counter.get_total_flops() > 0


def test_a_copy_or_pickle_made_during_a_run_has_plain_hooks():
    class Copier(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            self.pickled, self.twin = pickle.dumps(model), copy.deepcopy(model)

    with cuda_numerics():
        fit(Teacher(torch.float32), batches(1), SOUND, callbacks=[copier := Copier()])
    assert b"lightning_amp_guard" not in copier.pickled
    assert copier.twin.on_train_batch_end.__self__ is copier.twin
