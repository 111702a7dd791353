"""Scenarios for `guard_trainer` under DDP."""

import math
import os

import torch
import torch.distributed as dist

from tests.frontends.hugging_face.support import UP, assert_same, llama, rows, train, train_stock, trainer_of
from tests.frontends.hugging_face.test_training import Overriding


class Gathering(Overriding):
    """Makes a collective in each step, as TRL's trainers do."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.tokens += int(self.accelerator.gather(inputs["labels"].sum()[None]).sum())
        return super().compute_loss(model, inputs, *args, **kwargs)


def on_ranks(model, data=None, **settings):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    trainer = trainer_of(model, data, Gathering, gradient_accumulation_steps=2, **settings)
    assert trainer.accelerator.num_processes == 2
    return trainer


def check_a_healthy_hugging_face_run_equals_stock():
    guard, got = train(trainer := on_ranks(llama(), rows(24)))
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert_same(got, train_stock(on_ranks(llama(), rows(24))))
    assert not guard.incidents


def check_a_hugging_face_fault_on_one_rank_is_repaired_on_both():
    guard, got = train(on_ranks(llama(fragile=True), rows(16, hot=[2])))
    assert [(incident.module, incident.step) for incident in guard.incidents] == [(UP, 0)]
    _, wanted = train(on_ranks(llama(fragile=True), rows(16, hot=[2])), plan=guard.plan)
    assert_same(got, wanted, logs_within=1e-6)


def check_a_late_hugging_face_fault_leaves_the_ranks_with_one_model():
    guard, got = train(trainer := on_ranks(llama(fragile=True), rows(32, hot=[30])), audit=False)
    assert [(incident.module, incident.step) for incident in guard.incidents] == [(UP, 3)]
    assert math.isfinite(got["logs"][3]["grad_norm"])
    ours, theirs = trainer.accelerator.gather(trainer.model.lm_head.weight.detach()[None])
    assert torch.equal(ours, theirs)


def check_hugging_face_evaluation_is_repaired_on_one_rank():
    guard, _ = train(trainer := on_ranks(llama(fragile=True), rows(8), logging_nan_inf_filter=False))
    assert math.isfinite(trainer.evaluate(rows(32, hot=[10]))["eval_loss"])
    assert len(guard.incidents) == dist.get_rank()
