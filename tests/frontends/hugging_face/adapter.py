"""A Hugging Face Trainer for the models and loaders of the `front_end` fixture."""

import contextlib
import random
import shutil

import numpy as np
import torch
import transformers

from lightning_amp_guard import guard_trainer
from tests.frontends.hugging_face.support import QUIET


class Items:
    """A loader's batches as the keywords of a forward pass."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return ({"item": (batch, index)} for index, batch in enumerate(self.loader))


class StepTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset

    def _prepare_inputs(self, inputs):
        return inputs

    def compute_loss(self, model, inputs, **_):
        output = model(**inputs)
        return output["loss"] if isinstance(output, dict) else output

    def prediction_step(self, model, inputs, *_, **__):
        with torch.no_grad():
            return model(**inputs), None, None


class Events(transformers.TrainerCallback):
    """Does what a `Job` asks for around the step."""

    def __init__(self, job, run):
        self.job, self.run, self.index = job, run, 0

    def on_epoch_begin(self, *_, **__):
        self.index = 0

    def on_step_begin(self, *_, **__):
        window = range(self.index, min(self.index + self.job.accumulate, len(self.job.loader)))
        self.index += self.job.accumulate
        for index in window if self.job.before_batch else ():
            self.job.before_batch(index, self.run.guard)

    def on_pre_optimizer_step(self, *_, **__):
        if self.job.clip and self.job.clip_by == "value":
            torch.nn.utils.clip_grad_value_(self.job.model.parameters(), self.job.clip)


class Unscheduled(torch.optim.lr_scheduler.LRScheduler):
    """Leaves the learning rates alone, also those of groups that are added later."""

    def get_lr(self):
        return [group["lr"] for group in self.optimizer.param_groups]


@contextlib.contextmanager
def trainer_for(job, run, **keywords):
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    arguments = transformers.TrainingArguments(
        "hugging_face",
        **QUIET | {"logging_strategy": "no"},
        fp16=job.dtype == torch.float16,
        bf16=job.dtype == torch.bfloat16,
        num_train_epochs=job.epochs,
        gradient_accumulation_steps=job.accumulate,
        max_grad_norm=job.clip if job.clip and job.clip_by == "norm" else 0,
    )
    trainer = StepTrainer(job.model, arguments, train_dataset=Items(job.loader), **keywords)
    trainer.remove_callback(transformers.PrinterCallback)
    for restore, state in zip((random.setstate, np.random.set_state, torch.set_rng_state), states, strict=True):
        restore(state)  # A Trainer seeds them.
    if job.guarded:
        with guard_trainer(trainer, **job.options) as run.guard:
            yield trainer
        return
    if job.dtype == torch.float16:  # As Accelerate does on CUDA.
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, job.stock_scaler()
    yield trainer
    trainer.accelerator.unwrap_model(job.model, keep_fp32_wrapper=False)


def fit(job, run):
    optimizers = run.optimizer, Unscheduled(run.optimizer)
    with trainer_for(job, run, optimizers=optimizers, callbacks=[Events(job, run)]) as trainer:
        trainer.train(job.resume and str(job.resume))
        run.steps, scaler = trainer.state.global_step, trainer.accelerator.scaler

    def save(path):
        trainer.accelerator.scaler = scaler
        trainer._save_checkpoint(job.model, None)
        shutil.move(f"hugging_face/checkpoint-{run.steps}", path)

    run.save = save


def run_stage(job, run, stage):
    with trainer_for(job, run) as trainer:
        step, run.outputs = trainer.prediction_step, []

        def keeping_outputs(*args, **kwargs):
            run.outputs.append(step(*args, **kwargs)[0])
            return None, None, None

        trainer.prediction_step = keeping_outputs
        trainer.evaluation_loop(Items(job.loader), "Prediction" if stage == "predict" else "Evaluation")
