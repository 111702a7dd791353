"""Weights and other state that the user keeps in 16 bits."""

import itertools

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from tests.front_ends import in_turn
from tests.hooks import SOUND, Teacher, by_assignment, in_place
from tests.models import BF16, Regressor, batches, fit, is_finite


def half_model():
    model = Regressor(nn.Linear(16, 16)).half()
    model.middle.requires_grad_(False)
    return model


def test_trainable_half_weights_are_widened_and_frozen_ones_are_not(front_end):
    run = front_end.train(half_model())
    model = run.model
    assert (run.incident.cause, run.incident.action) == ("dtype", "widened")
    assert {model.stem.weight.dtype, model.norm.running_var.dtype, model.head.bias.dtype} == {torch.float32}
    assert model.middle.weight.dtype == torch.float16
    assert run.updates == (8, 0)


def test_half_weights_that_are_unfrozen_later_are_widened_then(front_end):
    def unfreeze(batch_idx, guard):
        if batch_idx == 3:
            model.optimizers().add_param_group({"params": model.middle.requires_grad_().parameters()})

    run = front_end.train(model := half_model(), before_batch=unfreeze)
    assert [(i.step, i.module) for i in run.incidents] == [(0, "stem"), (3, "middle")]
    assert not torch.equal(model.middle.weight, half_model().middle.weight.float())


def test_frozen_half_weights_of_a_promoted_module_are_widened_for_the_run(front_end):
    class Model(Regressor):
        def forward(self, x):
            self.dtype_in_the_step = self.stem.weight.dtype
            return super().forward(x)

    model = Model()
    model.stem.half().requires_grad_(False)
    assert front_end.train(model, batches(hot=[3])).updates == (8, 0)
    assert (model.dtype_in_the_step, model.stem.weight.dtype) == (torch.float32, torch.float16)


def test_weights_in_fp16_are_widened(front_end):
    run = front_end.train(model := Regressor().half(), batches(), BF16)
    assert run.incident.action == "widened"
    assert is_finite(model)


def test_weights_whose_updates_round_away_keep_their_dtype_and_are_reported_once(front_end):
    run = front_end.train(model := Regressor(lr=1e-5).bfloat16(), batches(4), BF16)
    assert (run.incident.cause, run.incident.action) == ("rounding", "widened")
    assert (model.head.weight != Regressor().bfloat16().head.weight).any()
    run.save("run.ckpt")
    run = front_end.train(resumed := Regressor(lr=1e-5).bfloat16(), batches(4), BF16, resume="run.ckpt", epochs=2)
    assert (len(run.incidents), resumed.head.weight.dtype) == (1, torch.bfloat16)


@in_turn(("dtype", "update"), itertools.product([torch.float16, torch.bfloat16], [in_place, by_assignment]))
def test_a_teacher_that_stalls_in_the_step_is_widened(front_end, dtype, update):
    run = front_end.train(Teacher(dtype, "training_step", update), batches(3), SOUND | {"dtype": dtype})
    assert (run.incident.cause, run.incident.action, run.incident.module) == ("rounding", "widened", "teacher")
    assert {weight.dtype for weight in run.model.teacher.parameters()} == {torch.float32}
    assert not run.plan


def test_a_widened_teacher_is_resumed_with_all_its_digits(front_end):
    def build():
        return Teacher(torch.bfloat16, "training_step", in_place)

    def note_the_teacher(batch_idx, guard):
        seen.append([weight.clone() for weight in resumed.teacher.parameters()])

    run, seen = front_end.train(build(), batches(3), BF16), []
    run.save("run.ckpt")
    front_end.train(resumed := build(), batches(3), BF16, resume="run.ckpt", epochs=2, before_batch=note_the_teacher)
    torch.testing.assert_close(seen[0], list(run.model.teacher.parameters()), rtol=0, atol=0)


class Widening(nn.Module):
    """Its author makes a product in fp32 that fp16 cannot hold."""

    def forward(self, x):
        x = 1e3 * x.float()
        return x if torch.is_autocast_enabled("cpu") else x @ x.T @ x / 1e9


def test_in_a_hook_a_half_part_with_a_plan_keeps_its_own_fp32():
    model, outputs, signal = Regressor(), [], torch.ones(4, 8).half()
    model.stem = nn.Sequential(model.stem, nn.LayerNorm(16), Widening()).half().requires_grad_(False)
    wanted = model.stem(signal)
    hook = LambdaCallback(on_train_epoch_end=lambda *_: outputs.append(model.stem(signal)))
    fit(model, batches(2), {"plan": ["stem.0"]}, callbacks=[hook])
    torch.testing.assert_close(outputs, [wanted.half()], rtol=0.01, atol=1e-3)


def test_a_buffer_in_float8_does_not_hinder_a_repair(front_end):
    (model := Regressor()).register_buffer("table", torch.ones(4).to(torch.float8_e4m3fn))
    assert front_end.train(model, batches(3, hot=[2])).incident.repaired


@in_turn("at", [0, 5])
def test_a_weight_that_a_step_sets_from_its_activations_is_widened(front_end, at):
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(16))

        def forward(self, x):
            if len(model.losses) == at:
                self.shift.data = x.mean(0).data
            return x - self.shift

    run = front_end.train(model := Regressor(Shift()), options={"init_scale": 1024})
    assert (run.incident.action, run.incident.module, run.incident.step) == ("widened", "middle", at)
    assert (model.middle.shift.dtype, run.updates) == (torch.float32, (8, 0))
