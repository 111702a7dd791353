"""Scenarios: faults in the code around the step, under DDP."""

import math

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.nn.utils import clip_grad_norm_

from tests.distributed.sharded import ShardedNet
from tests.distributed.support import AUDITED, Net, agreed, batches, fit, fit_plain, gather, rank, updates, weights

TOO_HIGH = {"init_scale": 2.0**19}


def insists(model):
    return clip_grad_norm_(model.parameters(), math.inf, error_if_nonfinite=True)


class Manual(Net):
    def __init__(self, between):
        super().__init__()
        self.automatic_optimization, self.between = False, between

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.between(self, batch)
        self.optimizers().step()


def sharpens(model, batch):
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    moves = [0.01 * weight.grad / norm for weight in model.parameters()]
    torch._foreach_add_([weight.data for weight in model.parameters()], moves)
    model.zero_grad()
    model.manual_backward(model.loss(batch))
    torch._foreach_sub_([weight.data for weight in model.parameters()], moves)


def assert_like_fp32(trainer, model, **options):
    torch.testing.assert_close(weights(trainer), weights(fit_plain(model, batches(), **options)), rtol=0, atol=2e-3)


def check_an_overflow_in_a_callback_that_one_rank_has():
    class Check(L.Callback):
        def on_after_backward(self, trainer, model):
            insists(model)

    trainer = fit(Net(), batches(12), TOO_HIGH, callbacks=[Check()] * rank(), accumulate_grad_batches=2)
    (incident,) = agreed(trainer)
    assert (incident.op, incident.count) == ("Check.on_after_backward()", updates(trainer)[0][1])
    assert "it arose on rank 1" in str(incident)


class Bare(Manual):
    def training_step(self, batch, batch_idx):
        self.zero_grad(set_to_none=False)
        self.manual_backward(self.loss(batch))
        self.between(self, batch)
        self.trainer.optimizers[0].step()


def check_steps_past_lightning():
    for ddp in ({}, {"gradient_as_bucket_view": True}):
        trainer = fit(Bare(lambda *_: None), batches(), {"init_scale": 1024}, ddp)
        (incident,) = agreed(trainer)
        assert "past Lightning" in str(incident) and updates(trainer) == [(6, 0)]
        assert_like_fp32(trainer, Bare(lambda *_: None))
    trainer = fit(Bare(lambda *_: None), batches(12), TOO_HIGH)
    ((applied, skipped),) = updates(trainer)
    assert len(agreed(trainer)) == 1 and applied > 1 and skipped > 0


def check_a_step_past_lightning_where_one_rank_asks_for_the_scale():
    model = Bare(lambda model, _: rank() or model.trainer.scaler.get_scale())
    assert not agreed(fit(model, batches(), {"init_scale": 2}))


def check_an_overflow_in_a_manual_step():
    for between in (sharpens, lambda model, _: insists(model), lambda model, _: rank() or insists(model)):
        trainer = fit(Manual(between), batches(), TOO_HIGH)
        (incident,) = agreed(trainer)
        assert (incident.op, updates(trainer)) == ("Manual.training_step()", [(6, 0)])
        assert not trainer.precision_plugin.plan
        assert_like_fp32(trainer, Manual(between))


def check_hooks_of_a_sharded_model():
    class Model(ShardedNet):
        typical = 1.0

        def on_after_backward(self):
            clip_grad_norm_(self.parameters(), 0.5)

        def on_before_optimizer_step(self, optimizer):
            self.typical = (self.typical + insists(self).full_tensor().item()) / 2

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = fit(Model(), batches(8), AUDITED | TOO_HIGH, strategy=strategy)
    assert [incident.action for incident in agreed(trainer)] == ["skipped", "rescaled"]
    assert math.isfinite(trainer.lightning_module.typical)


def check_clipping_of_scaled_gradients():
    class Early(Net):
        def on_after_backward(self):
            clip_grad_norm_(self.parameters(), 0.5)

    for make in (Early, lambda: Manual(lambda model, _: clip_grad_norm_(model.parameters(), 0.5))):
        trainer = fit(make(), batches(), AUDITED)
        assert [incident.action for incident in agreed(trainer)] == ["rescaled"]
        assert_like_fp32(trainer, make())


def check_a_dtype_error_in_a_hook_on_one_rank():
    class Preview(Net):
        def on_train_epoch_end(self):
            if rank() == 1:
                self.preview = self.head(torch.ones(16, dtype=torch.float16))

    (incident,) = agreed(fit(Preview(), batches(2)))
    assert (incident.action, incident.details[-1]) == ("widened", "it arose on rank 1")


def check_a_buffer_that_stalls_on_one_rank_is_widened_on_both():
    class Averaging(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", (self.head.bias.data + 1).half())

        def on_train_batch_end(self, *_):
            if rank() == 0:
                self.mean.mul_(0.9999).add_(self.head.bias.data, alpha=1e-4)

    trainer = fit(Averaging(), batches(), AUDITED)
    assert [incident.cause for incident in agreed(trainer)] == ["rounding"]
    assert gather(trainer.lightning_module.mean.dtype) == [torch.float32] * 2
