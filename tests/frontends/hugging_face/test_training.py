"""`guard_trainer` with real Trainers and models of transformers."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import DistributedType
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers.integrations import MLflowCallback

from lightning_amp_guard import Plan, guard_trainer
from tests.frontends.hugging_face.support import (
    HOT,
    UP,
    arguments,
    assert_same,
    llama,
    rows,
    stock,
    train,
    train_stock,
    trainer_of,
)


class Overriding(transformers.Trainer):
    """Has its own loss and step, and keeps a metric as TRL's trainers do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.peaks, self.tokens = {"train": []}, 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        self.peaks["train"].append(outputs.logits.max().item())
        loss = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.tokens += inputs["input_ids"].numel()
        return super().training_step(model, inputs, num_items_in_batch)

    def log(self, logs, *args):
        super().log(logs | {"peaks": sum(self.peaks["train"]), "tokens": self.tokens}, *args)
        self.peaks["train"].clear()


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_substep_end(self, args, state, control, model, **_):
        self.seen.append(("substep", model.lm_head.weight.grad is not None))

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.seen.append(("update", model.lm_head.weight.grad.norm().item()))


CASES = {
    "plain": {},
    "accumulated": {"gradient_accumulation_steps": 3, "max_grad_norm": 0.1, "include_num_input_tokens_seen": "all"},
    "checkpointed": {"activation_checkpointing": True},
    "overridden": {"kind": Overriding, "gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_a_healthy_run_equals_stock(case, mode):
    def build(events):
        return trainer_of(llama(attention_dropout=0.1), mode=mode, callbacks=[events], **CASES[case])

    wanted = train_stock(build(theirs := Events()))
    guard, got = train(build(ours := Events()))
    assert_same(got, wanted)
    assert ours.seen == theirs.seen and not guard.incidents


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_routine_overflow_does_to_the_update_and_the_scheduler_what_it_does_in_stock(optim):
    wanted = train_stock(trainer_of(llama(), optim=optim), scale=2.0**19)
    guard, got = train(trainer_of(llama(), optim=optim), init_scale=2.0**19)
    assert not math.isfinite(wanted["logs"][0]["grad_norm"]) and math.isfinite(wanted["logs"][-2]["grad_norm"])
    assert_same(got, wanted)
    assert not guard.incidents


@pytest.mark.parametrize("case", CASES)
def test_a_repaired_run_equals_one_that_was_given_the_plan_at_that_window(case):
    def build():
        return trainer_of(llama(fragile=True), rows(hot=[0]), **CASES[case])

    guard, got = train(build())
    (incident,) = guard.incidents
    assert (incident.action, incident.module, incident.step) == ("promoted", UP, 0)
    assert "modeling_llama.py" in incident.source
    again, wanted = train(build(), plan=guard.plan)
    assert_same(got, wanted, logs_within=1e-6)
    assert not again.incidents and all(row.get("loss", 1) > 0 for row in got["logs"])


def test_a_late_fault_loses_no_batch_and_counts_none_twice():
    trainer = trainer_of(llama(fragile=True), rows(hot=[12]), **CASES["overridden"])
    guard, got = train(trainer, audit=False)
    wanted = train_stock(trainer_of(llama(fragile=True), rows(hot=[12]), mode="bf16", **CASES["overridden"]))
    assert [incident.step for incident in guard.incidents] == [3]
    torch.testing.assert_close(got["logs"], wanted["logs"], rtol=0.05, atol=0)


@pytest.mark.parametrize("row", [4, 6])
def test_a_micro_batch_that_fails_in_fp32_too_is_left_out_of_the_update_and_the_log(row):
    class Spoiling(transformers.Trainer):
        def compute_loss(self, model, inputs, **keywords):
            return super().compute_loss(model, inputs, **keywords) * (math.nan if HOT in inputs["input_ids"] else 1)

    guard, got = train(trainer_of(llama(), rows(8, hot=[row]), Spoiling, gradient_accumulation_steps=2))
    (incident,) = guard.incidents
    assert incident.cause == "model" and "Lightning" not in str(incident)
    assert got["logs"][1]["loss"] == pytest.approx(math.log(32), rel=0.05) and got["logs"][1]["grad_norm"] > 0


def test_weights_may_be_cast_for_evaluation_after_a_repair():
    guard, _ = train(trainer := trainer_of(llama(fragile=True), rows(2, hot=[0]), fp16_full_eval=True))
    assert math.isfinite(trainer.evaluate(rows(2, hot=[0]))["eval_loss"]) and len(guard.incidents) == 1


class Distilling(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        with torch.no_grad(), self.accelerator.autocast():
            target = self.teacher(inputs["input_ids"]).logits.float()
        return (model(inputs["input_ids"]).logits - target).square().mean()


def test_a_teacher_is_guarded_too():
    trainer = trainer_of(llama(), rows(4, hot=[2]), Distilling)
    trainer.teacher = llama(fragile=True).half().requires_grad_(False)
    guard, _ = train(trainer)
    assert [(incident.action, incident.module) for incident in guard.incidents] == [("promoted", f"teacher.{UP}")]


def test_a_half_teacher_that_is_not_frozen_is_left_as_it_is():
    trainer = trainer_of(llama(), rows(4), Distilling)
    trainer.teacher = llama(num_hidden_layers=2).half()
    guard, _ = train(trainer)
    assert not guard.incidents and trainer.teacher.dtype == torch.float16


def test_the_code_of_the_root_module_can_be_promoted():
    class Squaring(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(32, 8)

        def forward(self, input_ids, labels):
            large = 200 * self.embedding(input_ids)
            return {"loss": (large @ large.mT).mean() / 1e5}

    guard, got = train(trainer_of(Squaring()))
    assert guard.plan[""] == torch.float32 and not guard.plan.strict
    assert all(math.isfinite(row["grad_norm"]) for row in got["logs"][:-1])


@pytest.mark.parametrize(("method", "stage"), [("evaluate", "validate"), ("predict", "predict")])
def test_evaluation_is_repaired(method, stage):
    def loss_of(trainer):
        result = getattr(trainer, method)(rows(hot=[9]))
        return result["eval_loss"] if method == "evaluate" else result.metrics["test_loss"]

    with stock(trainer := trainer_of(llama(fragile=True), logging_nan_inf_filter=False)):
        assert math.isnan(loss_of(trainer))
    wanted = loss_of(trainer_of(llama(fragile=True), mode="do_eval"))
    with guard_trainer(trainer := trainer_of(llama(fragile=True))) as guard:
        assert loss_of(trainer) == pytest.approx(wanted, rel=1e-3)
    assert [(incident.stage, incident.module) for incident in guard.incidents] == [(stage, UP)]
    assert guard.plan and not guard.training_plan


def test_a_seq2seq_trainer_that_evaluates_as_it_trains_equals_stock():
    def build():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=32, **sizes))
        model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 0
        settings = {
            "predict_with_generate": True,
            "generation_max_length": 4,
            "eval_strategy": "steps",
            "eval_steps": 2,
        }
        return transformers.Seq2SeqTrainer(
            model,
            arguments(transformers.Seq2SeqTrainingArguments, **settings),
            train_dataset=rows(8),
            eval_dataset=rows(4),
            compute_metrics=lambda result: {"tokens": int(result.predictions.sum())},
        )

    guard, got = train(build())
    assert_same(got, train_stock(build()))
    assert "eval_tokens" in got["logs"][2] and not guard.incidents


def test_a_resumed_run_has_the_plan_and_the_saved_model_needs_no_guard():
    def build(**more):
        return trainer_of(llama(fragile=True), rows(hot=[2, 12]), **more)

    first, wanted = train(build(save_strategy="steps", save_steps=4), growth_interval=3)
    trainer = build()
    resumed, got = train(trainer, "out/checkpoint-4", growth_interval=3)
    torch.testing.assert_close(got["weights"], wanted["weights"], rtol=0, atol=0)
    assert resumed.plan == first.plan and resumed.incidents == first.incidents
    assert trainer.accelerator.scaler.get_scale() == first.state_dict()["scaler"]["scale"]

    trainer.save_model("saved")
    assert not [file for file in Path("saved").iterdir() if b"lightning_amp_guard" in file.read_bytes()]
    model = transformers.AutoModelForCausalLM.from_pretrained("saved")
    with Plan.load("saved/amp_guard_plan.json").apply(model), torch.autocast("cpu", torch.float16):
        assert model(torch.tensor([[HOT]])).logits.isfinite().all()


def test_the_checkpoints_of_stock_and_guarded_runs_resume_each_other():
    train_stock(trainer_of(llama(), save_strategy="steps", save_steps=2, max_steps=2), scale=64.0)
    train(trainer := trainer_of(llama(), save_strategy="steps", save_steps=4, max_steps=4), True)
    assert trainer.accelerator.scaler.get_scale() == 64
    with stock(trainer := trainer_of(llama())):
        trainer.train(True)
    assert trainer.accelerator.scaler.get_scale() == 64


def test_incidents_and_the_scale_reach_the_integrations():
    class Tracker(MLflowCallback):
        def __init__(self):
            self.rows, self._initialized, self._auto_end_run, self._log_artifacts = [], True, False, False

        def on_log(self, args, state, control, logs, **_):
            self.rows += [(state.global_step, name) for name in logs]

    trainer = trainer_of(llama(fragile=True), rows(hot=[4]), callbacks=[tracker := Tracker()], report_to="tensorboard")
    _, got = train(trainer)
    assert {(2, "amp_guard/incidents"), (0, "amp_guard/loss_scale_log2")} <= set(tracker.rows)
    assert len(got["logs"]) == 9 and "amp_guard" not in str(got["logs"])
    (folder,) = Path("out/runs").iterdir()
    tags = EventAccumulator(str(folder)).Reload().Tags()
    assert {"train/loss", "amp_guard/loss_scale_log2", "amp_guard/worst_headroom_bits"} <= set(tags["scalars"])
    assert "amp_guard/incidents/text_summary" in tags["tensors"] and "amp_guard/headroom_map" in tags["images"]
    assert json.loads(Path("out/amp_guard/incidents.jsonl").read_text())["module"] == UP


def test_the_model_follows_the_plan_until_the_guard_closes():
    trainer, hot = trainer_of(llama(fragile=True), rows(4, hot=[0])), torch.tensor([[HOT]])
    before = set(vars(trainer))
    guard, _ = train(trainer)
    twin = copy.deepcopy(trainer.model)
    torch.nn.init.zeros_(twin.lm_head.weight)
    assert trainer.model(hot).logits.isfinite().all() and not twin(hot).logits.any()
    guard.close()
    assert not [name for name in set(vars(trainer)) - before if callable(getattr(trainer, name))]
    assert not [module for module in trainer.model.modules() if "forward" in vars(module)]
    train(trainer)


def test_a_new_trainer_takes_over_the_model_of_an_earlier_one():
    first, _ = train(earlier := trainer_of(model := llama(fragile=True), rows(4, hot=[0])))
    second, _ = train(trainer_of(model, rows(4, hot=[0])))
    assert second.incidents and second.plan == first.plan and earlier.accelerator.scaler is None


def test_a_compiled_model_is_repaired():
    guard, got = train(trainer_of(llama(fragile=True), rows(6, hot=[2]), torch_compile_backend="eager"))
    torch.compiler.reset()
    assert [incident.module for incident in guard.incidents] == [UP]
    assert all(math.isfinite(row["grad_norm"]) for row in got["logs"][:-1])


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        ("accelerator.state", "distributed_type", DistributedType.DEEPSPEED, "DeepSpeed, which scales"),
        ("args", "fp16", False, "no 16-bit mode"),
        ("args", "_n_gpu", 2, "DataParallel"),
        ("args", "optim", "adalomo", "during the backward pass"),
        ("", "model_init", llama, "model_init"),
        ("", "is_fsdp_enabled", True, "FSDP"),
    ],
)
def test_what_cannot_be_guarded_is_refused_with_nothing_changed(monkeypatch, owner, name, value, message):
    target = trainer = trainer_of(llama(), mode="do_train" if name == "fp16" else "fp16")
    for part in filter(None, owner.split(".")):
        target = getattr(target, part)
    monkeypatch.setattr(target, name, value)
    before = dict(vars(trainer))
    with pytest.raises(ValueError, match=message):
        guard_trainer(trainer)
    assert vars(trainer) == before and trainer.accelerator.scaler is None


def test_misuse_gets_a_clear_error():
    trainer = trainer_of(llama())
    with pytest.raises(TypeError, match="takes a Hugging Face Trainer"):
        guard_trainer(trainer.model)
    with pytest.raises(ValueError, match="leave out dtype"):
        guard_trainer(trainer, dtype="bf16")
    guard_trainer(trainer)
    with pytest.raises(ValueError, match="guarded already"):
        guard_trainer(trainer)
    trainer.optimizer = torch.optim.SGD([*trainer.model.parameters(), torch.zeros(3, requires_grad=True)], lr=0.1)
    with pytest.raises(ValueError, match=r"1 weight outside the guarded modules, the first of shape \(3,\)"):
        trainer.train()


def test_a_backward_pass_that_bypasses_the_accelerator_is_refused_only_where_it_lacks_a_scale():
    class Direct(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    with pytest.raises(ValueError, match=r"accelerator\.backward"):
        train(trainer_of(llama(), kind=Direct))
    _, got = train(trainer_of(llama(), kind=Direct, mode="bf16"))
    assert_same(got, train_stock(trainer_of(llama(), kind=Direct, mode="bf16")))
