"""`guard_trainer` with TRL's trainers and with LoRA."""

import math

import pytest
import torch

from lightning_amp_guard import Plan

pytestmark = [pytest.mark.recipes, pytest.mark.filterwarnings("default")]


def build(kind, *, hot, lora, mode="fp16"):
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    from tests.frontends.hugging_face.support import arguments, llama, rows

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(32)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", eos_token="w2")
    texts = ["".join(f"w{token} " for token in row["input_ids"]) for row in rows(12, hot=[0] if hot else [])]
    keywords = {"processing_class": tokenizer}
    if lora:
        keywords["peft_config"] = peft.LoraConfig(r=2, target_modules=["up_proj", "q_proj"], task_type="CAUSAL_LM")
    settings = {"mode": mode, "bf16": mode == "bf16", "gradient_accumulation_steps": 2, "shuffle_dataset": False}
    if kind == "sft":
        data = datasets.Dataset.from_dict({"text": texts})
        return trl.SFTTrainer(llama(fragile=hot), arguments(trl.SFTConfig, **settings), train_dataset=data, **keywords)
    del settings["shuffle_dataset"]
    data = datasets.Dataset.from_dict({"prompt": texts, "chosen": ["w4 w5 "] * 12, "rejected": ["w6 w7 "] * 12})
    reference = None if lora else llama(fragile=hot)
    return trl.DPOTrainer(
        llama(fragile=hot), reference, arguments(trl.DPOConfig, **settings), train_dataset=data, **keywords
    )


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_healthy_run_equals_stock(kind, lora, mode):
    from tests.frontends.hugging_face.support import assert_same, stock, train, train_stock

    trainer = build(kind, hot=False, lora=lora, mode=mode)
    if mode == "fp16" and getattr(trainer, "ref_model", None):
        with stock(trainer):  # On CUDA it would have been put under autocast when the trainer was built.
            trainer.ref_model._is_accelerate_prepared = False
            trainer.accelerator.prepare_model(trainer.ref_model, evaluation_mode=True)
    wanted = train_stock(trainer)
    guard, got = train(build(kind, hot=False, lora=lora, mode=mode))
    assert not guard.incidents
    assert_same(got, wanted)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_repaired_run_equals_one_that_was_given_the_plan(kind, lora):
    from tests.frontends.hugging_face.support import assert_same, train

    guard, got = train(trainer := build(kind, hot=True, lora=lora))
    assert [(incident.action, incident.step) for incident in guard.incidents] == [("promoted", 0)]
    assert all(".mlp" in path for path, dtype in guard.plan.items() if dtype == torch.float32)
    assert all(math.isfinite(value) for row in got["logs"] for value in row.values())
    _, wanted = train(build(kind, hot=True, lora=lora), plan=guard.plan)
    assert_same(got, wanted, logs_within=1e-6)

    trainer.save_model("saved")
    saved = Plan.load("saved/amp_guard_plan.json")
    assert saved and set(saved) <= dict(trainer.model.named_modules()).keys()
