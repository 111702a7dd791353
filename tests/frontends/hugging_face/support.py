"""Tiny Hugging Face models, and Trainers that compute on a CPU as they would on CUDA."""

import contextlib
import copy

import torch
import transformers

from lightning_amp_guard import cuda_numerics, guard_trainer

SCALE = 1024.0
HOT = 31
"""A token that overflows `UP` in a model that is `fragile`."""
UP = "model.layers.0.mlp"
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}


def llama(*, fragile=False, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"vocab_size": 32} | sizes | settings))
    if fragile:  # Only that token has a first feature, and only that feature is magnified.
        with torch.no_grad():
            layer, embedding = model.model.layers[0], model.model.embed_tokens.weight
            embedding[:, 0], layer.self_attn.o_proj.weight[0] = 0, 0
            embedding[HOT, 0] = 1
            layer.mlp.gate_proj.weight[0, 0] = layer.mlp.up_proj.weight[0, 0] = 100
    return model


def rows(count=16, *, hot=()):
    tokens = torch.randint(3, HOT, (count, 6), generator=torch.Generator().manual_seed(0))
    tokens[list(hot), 2] = HOT
    return [{"input_ids": row, "labels": row} for row in tokens]


def arguments(kind=transformers.TrainingArguments, mode="fp16", **settings):
    usual = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    return kind(**{"output_dir": "out", "learning_rate": 1e-4} | usual | QUIET | {mode: True} | settings)


def trainer_of(model, data=None, kind=transformers.Trainer, mode="fp16", callbacks=None, **settings):
    return kind(model, arguments(mode=mode, **settings), train_dataset=data or rows(), callbacks=callbacks)


@contextlib.contextmanager
def stock(trainer, scale=SCALE):
    """On a CPU, Accelerate ignores fp16=True. This sets what it would set on CUDA."""
    if trainer.args.fp16:
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu", scale)
    with cuda_numerics():
        yield


def train(trainer, resume=None, **options):
    """Returns the guard, and what the run has left behind."""
    guard = guard_trainer(trainer, **{"init_scale": SCALE} | options)
    trainer.train(resume)
    return guard, outcome(trainer)


def train_stock(trainer, scale=SCALE):
    with stock(trainer, scale):
        trainer.train()
    return outcome(trainer)


def outcome(trainer):
    logs = [
        {k: v for k, v in row.items() if not k.endswith(("runtime", "second"))} for row in trainer.state.log_history
    ]
    return copy.deepcopy({"weights": trainer.model.state_dict(), "logs": logs, "rng": torch.get_rng_state()})


def assert_same(got, wanted, *, logs_within=0.0):
    torch.testing.assert_close(got["weights"], wanted["weights"], rtol=0, atol=0)
    torch.testing.assert_close(got["logs"], wanted["logs"], rtol=logs_within, atol=0, equal_nan=True)
    assert torch.equal(got["rng"], wanted["rng"])
