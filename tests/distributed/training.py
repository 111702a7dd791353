"""Scenarios: DDP training in which values turn non-finite."""

import contextlib
import itertools
import json
import math
import queue
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_amp_guard import ActivationRangeMonitor, AmpGuardError, NonFiniteDetector
from lightning_amp_guard._distributed.collectives import LocalCollectives, collectives_made
from lightning_amp_guard._ops.mode import OpMode
from lightning_amp_guard._rollback.window import Window
from tests.distributed.support import (
    AUDITED,
    IN_BF16,
    SCALE,
    SIGNAL,
    STATIC,
    UNUSED,
    Net,
    TwoOptimizers,
    agreed,
    assert_repaired,
    batches,
    cancels,
    fit,
    fit_plain,
    gather,
    guarded,
    mixes_dtypes,
    normalises,
    rank,
    talkative,
    updates,
    weights,
)


class OddBuffers(Net):
    """Has a minimum that starts at inf, a mask that is made in the step, and two whose norms overflow when added."""

    def __init__(self):
        super().__init__(norm=nn.BatchNorm1d)
        self.register_buffer("lowest", torch.tensor(math.inf))
        self.register_buffer("mask", torch.zeros(1))
        for name in ("floor", "other_floor"):
            self.register_buffer(name, torch.tensor(torch.finfo().min))

    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            self.mask = torch.full((2, 2), -math.inf).triu(1)
        return self.loss(batch)


class Branching(Net):
    """Uses one layer only for batches that hold the signal."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(2, 2)

    def forward(self, x):
        return self.rare(super().forward(x)) if x[0, SIGNAL] else super().forward(x)


class CountsCollectives(L.Callback):
    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, *_):
        self.counts.append(collectives_made())

    @property
    def per_step(self):
        return [after - before for before, after in itertools.pairwise(self.counts)]


def check_a_healthy_run_equals_16_mixed():
    cases = [
        (OddBuffers, {}, {}, SCALE),
        (Net, {"gradient_as_bucket_view": True}, {"accumulate_grad_batches": 2}, 2.0**19),
        (Net, STATIC, {}, 2.0**19),
        (Branching, UNUSED, {}, 2.0**19),
        (TwoOptimizers, UNUSED, {}, SCALE),
    ]
    for make, ddp, options, scale in cases:
        loader = batches(8, signal=[(1, 2)])
        ours = fit(make(), loader, AUDITED | {"init_scale": scale}, ddp, **options)
        stock = fit_plain(make(), loader, ddp, scale=scale, **options)
        assert agreed(ours) == []
        states = (trainer.lightning_module.state_dict() for trainer in (ours, stock))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert updates(ours)[-1][0] and bool(updates(ours)[-1][1]) == (scale > SCALE)


def check_a_healthy_run_equals_bf16_mixed():
    for make, ddp, options in ((OddBuffers, {}, {"accumulate_grad_batches": 2}), (TwoOptimizers, UNUSED, {})):
        ours = fit(make(), batches(), ddp=ddp, plugins=[], precision="guarded-bf16", **options)
        stock = fit_plain(make(), batches(), ddp, precision="bf16-mixed", **options)
        assert agreed(ours) == [] and ours.precision == "bf16-mixed"
        states = (trainer.lightning_module.state_dict() for trainer in (ours, stock))
        torch.testing.assert_close(*states, rtol=0, atol=0)


def check_a_bf16_fault_on_one_rank_is_repaired_on_both():
    loader = batches(4, signal=[(1, 2)])
    plain = fit_plain(Net(), loader)
    for middle, cause in ((cancels, "rounding"), (mixes_dtypes, "dtype")):
        assert_repaired(fit(Net(middle), loader, AUDITED | IN_BF16), "middle", "rank 1", cause=cause, like=plain)
    trainer = fit(Net(), batches(4, nan=[(1, 2)]), IN_BF16)
    assert [incident.cause for incident in agreed(trainer)] == ["data"]
    assert updates(trainer) == [(3, 1)]


def check_weights_in_bf16_stay_in_step_through_replays_and_widening():
    for middle, faults, action in ((None, {"nan": [(1, 1)]}, "skipped"), (cancels, {"signal": [(1, 2)]}, "promoted")):
        model = Net(middle).bfloat16()
        model.middle.gain = nn.Parameter(torch.ones((), dtype=torch.bfloat16))
        model.extra = lambda model, prediction: (prediction * model.middle.gain).square().mean()
        trainer = fit(model, batches(5, **faults), AUDITED | IN_BF16)
        rounded, *others = agreed(trainer)
        assert "they stay in bf16" in str(rounded) and [incident.action for incident in others] == [action], others
        assert model.middle.gain.dtype == (torch.float32 if middle else torch.bfloat16)


def check_a_healthy_step_adds_no_collective():
    for make, ddp in ((OddBuffers, {}), (TwoOptimizers, UNUSED)):
        ours, stock = CountsCollectives(), CountsCollectives()
        fit(make(), batches(13), AUDITED, ddp, callbacks=[ours, ActivationRangeMonitor(every_n_steps=100)])
        fit_plain(make(), batches(13), ddp, scale=SCALE, callbacks=[stock])
        plain = (5, 6, 7, 9, 10, 11)  # Neither sampled nor audited.
        assert [ours.per_step[step] for step in plain] == [stock.per_step[step] for step in plain], ours.per_step
        assert all(stock.per_step)


def check_one_rank_overflows_in_the_middle_of_a_window():
    loader = batches(7, left=[(1, 4)])
    plain = fit_plain(Net(extra=talkative), loader, accumulate_grad_batches=3)
    for options, ddp in ((AUDITED, {}), ({}, UNUSED), ({}, {"gradient_as_bucket_view": True})):
        trainer = fit(Net(extra=talkative), loader, options, ddp, accumulate_grad_batches=3)
        assert_repaired(trainer, "left", "rank 1", like=plain)
        assert trainer.callback_metrics["mean_epoch"].isfinite()
    if rank() == 0:
        records = Path("amp_guard/incidents.jsonl").read_text().splitlines()
        assert ["it arose on rank 1" in json.loads(record)["details"] for record in records] == [True] * 3


def check_a_static_graph_is_repaired_in_any_step_and_keeps_its_hook():
    def hook(state, bucket):
        calls.put(1)
        return allreduce_hook(state, bucket)

    class Hooked(Net):
        def on_train_start(self):
            self.trainer.strategy.model.register_comm_hook(None, hook)

    for step, options in ((0, AUDITED), (1, {}), (3, {})):
        calls = queue.SimpleQueue()  # A list would be rolled back.
        loader = batches(left=[(0, step)])
        assert_repaired(fit(Hooked(), loader, options, STATIC), "left", "rank 0", like=fit_plain(Net(), loader))
        assert calls.qsize() == 7


def check_two_ranks_fail_in_different_modules():
    loader = batches(left=[(0, 3)], right=[(1, 3)])
    trainer = fit(Net(), loader)
    assert_repaired(trainer, "left", "rank 0", like=fit_plain(Net(), loader))
    assert {"left", "right"} <= set(trainer.precision_plugin.plan)
    assert "right failed too, on rank 1" in trainer.precision_plugin.incidents[0].details


def check_an_audit_on_one_rank_repairs_both():
    trainer = fit(Net(normalises), batches(signal=[(1, 2)]), AUDITED)
    assert_repaired(trainer, "middle", "rank 1")
    assert "found by an audit" in str(trainer.precision_plugin.incidents[0])


def check_a_poisoned_buffer_reaches_the_other_rank():
    class Tracks(Net):
        def __init__(self):
            super().__init__()
            self.probe = nn.Linear(4, 4).requires_grad_(False)
            self.probe.weight.fill_(5)
            self.register_buffer("level", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.level += self.probe(batch[0][:, SIGNAL:].expand(-1, 4) * 9000).float().mean()
            return self.loss(batch)

    trainer = fit(Tracks(), batches(signal=[(1, 3)]))
    assert_repaired(trainer, "probe", "rank 1")
    assert trainer.lightning_module.level.isfinite()


def check_bad_data_on_one_rank_is_left_out_by_both():
    loader = batches(8, nan=[(1, 2), (0, 6)], signal=[(1, 2)])
    trainer = fit(Branching(), loader, ddp=UNUSED)
    assert [(incident.cause, incident.count) for incident in agreed(trainer)] == [("data", 2)]
    assert updates(trainer) == [(6, 2)]
    trainer = fit(Net(extra=talkative), batches(8, nan=[(1, 2), (0, 7)]), accumulate_grad_batches=2)
    assert "left out 1 of 2" in str(agreed(trainer)[0])
    assert updates(trainer) == [(4, 0)]


def check_a_bad_loss_with_good_gradients_keeps_the_update():
    trainer = fit(Net(extra=lambda model, _: math.inf if (rank(), model.global_step) == (1, 3) else 0), batches())
    assert [(incident.cause, incident.action) for incident in agreed(trainer)] == [("model", "kept")]
    assert updates(trainer) == [(6, 0)]


def check_every_rank_stops_with_the_diagnosis():
    with pytest.raises(AmpGuardError, match=r"(?s)stopped learning.*bad values in the batch.*rank 1"):
        fit(Net(), batches(nan=[(1, step) for step in range(1, 6)]), {"patience": 2})
    with pytest.raises(AmpGuardError, match=r"(?s)overflow in left.*rank 1"):
        fit(Net(), batches(left=[(1, 3)]), {"on_fault": "raise"})


def check_the_detector_alone_names_the_fault_on_its_rank():
    detector = NonFiniteDetector()
    with pytest.warns(match="overflow in left") if rank() else contextlib.nullcontext():
        fit_plain(Net(), batches(left=[(1, 3)]), scale=256, callbacks=[detector])
    assert rank() == 0 or (detector.incidents[0].step, detector.incidents[0].op) == (3, "addmm")


def check_warn_changes_nothing():
    with contextlib.nullcontext() if rank() else pytest.warns(match="it arose on rank 1"):
        trainer = fit(Net(), batches(left=[(1, 3)]), {"on_fault": "warn"})
    assert [(incident.module, incident.action) for incident in agreed(trainer)] == [("left", "skipped")]
    assert not trainer.precision_plugin.plan


def check_two_optimizers():
    loader = batches(left=[(1, 3)])
    trainer = fit(TwoOptimizers(extra=talkative), loader, ddp=UNUSED)
    assert_repaired(trainer, "left", "rank 1", like=fit_plain(TwoOptimizers(extra=talkative), loader, UNUSED))
    trainer = fit(TwoOptimizers(), batches(nan=[(1, 3)]), ddp=UNUSED)
    assert [incident.cause for incident in agreed(trainer)] == ["data"]
    assert updates(trainer) == [(6, 0), (5, 1)]


def check_a_fault_that_needs_the_values_of_both_ranks():
    def spread_between_ranks(x, signal):
        sides = [torch.empty(()), torch.empty(())]
        dist.all_gather(sides, torch.tensor(float(rank())))
        gain = 1 + 1e5 * signal * float(sides[1] - sides[0])
        return x * gain / gain

    trainer = fit(Net(spread_between_ranks), batches(signal=[(0, 3), (1, 3)]))
    assert_repaired(trainer, "middle", "ranks 0 and 1")


def check_a_loss_that_fails_on_copies_of_its_own_values_still_finds_its_scale():
    def repel(model, prediction):
        ours, theirs = prediction.float(), model.all_gather(prediction.float().detach())[1 - rank()]
        return -0.01 * (ours - theirs).square().sum(-1).log().mean()

    trainer = fit(Net(extra=repel), batches(10), AUDITED | {"init_scale": 2.0**22})
    assert agreed(trainer) == []
    assert all(updates(trainer)[0])


def check_one_rank_cannot_record():
    def add(window, arguments):
        raise RuntimeError("no room")

    for make, ddp in ((Net, {}), (TwoOptimizers, UNUSED)):
        original = Window.add
        Window.add = add if rank() else original
        try:
            with pytest.warns(match="could not be") if rank() else contextlib.nullcontext():
                trainer = fit(make(), batches(left=[(0, 3)]), AUDITED, ddp)
        finally:
            Window.add = original
        assert "could not be recorded on rank 1" in str(*agreed(trainer))
        assert updates(trainer)[-1] == (5, 1)


def check_weights_that_ddp_does_not_reduce():
    class Unfreezes(Net):
        def on_train_start(self):
            self.late.requires_grad_()
            self.late.register_hook(lambda gradient: gradient * math.inf if (rank(), self.seen) == (1, 4) else gradient)

    model = Unfreezes(extra=lambda model, _: 0 * model.late)
    model.late, model.seen = nn.Parameter(torch.zeros(()), requires_grad=False), 0
    model.on_train_batch_start = lambda batch, batch_idx: setattr(model, "seen", batch_idx)
    trainer = fit(model, batches())
    agreed(trainer)
    assert updates(trainer) == [(5, 1)]


def check_a_compiled_model():
    loader = batches(left=[(1, 3)])
    trainer = fit(torch.compile(Net(), backend="eager"), loader)
    assert_repaired(trainer, "left", "rank 1", like=fit_plain(Net(), loader))


def check_a_resumed_run_equals_the_unbroken_one():
    loader = batches(3, left=[(1, 1)])
    unbroken = fit(Net(), loader, max_epochs=2)
    fit(Net(), loader).save_checkpoint("first.ckpt")
    resumed = guarded(max_epochs=2)
    resumed.fit(Net(), loader, ckpt_path="first.ckpt")
    assert_repaired(resumed, "left", "rank 1")
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)


def check_half_weights():
    model = Net()
    model.hidden.half()
    trainer = fit(model, batches(left=[(1, 3)]))
    assert [incident.action for incident in agreed(trainer)] == ["widened", "promoted"]
    assert weights(trainer)["hidden.weight"].dtype == torch.float32


def check_collectives_are_answered_by_one_rank_alone():
    metric = torchmetrics.MeanMetric(dist_sync_on_step=True)
    if rank() == 1:
        before, x = collectives_made(), torch.tensor([1.0, 2.0])
        with OpMode(LocalCollectives()):
            assert metric(x) == 1.5
            assert gather({"a": 1}) == [{"a": 1}] * 2
            dist.all_gather_into_tensor(both := torch.empty(4), x, async_op=True).wait()
            assert both.tolist() == [1, 2, 1, 2]
            dist.reduce_scatter_tensor(part := torch.empty(2), torch.arange(4.0), dist.ReduceOp.MAX)
            assert part.tolist() == [2, 3]
            dist.all_to_all_single(swapped := torch.empty(2), x)
            assert swapped.tolist() == [1, 2]
            assert all_reduce(x, "max", dist.group.WORLD).tolist() == [1, 2]
        assert collectives_made() == before


class ByHand(Net):
    """Accumulates three batches, and reduces the gradients only in the last."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=batch_idx == 2):
            self.manual_backward(self.loss(batch))
        if batch_idx == 2:
            optimizer.step()
            optimizer.zero_grad()


def check_a_bad_batch_among_those_accumulated_by_hand_is_left_out_on_all_ranks():
    for bad in (0, 2):
        trainer = fit(ByHand(), batches(3, nan=[(1, bad)]))
        (incident,) = agreed(trainer)
        assert "left out 1 of 3" in str(incident), incident
        assert updates(trainer) == [(1, 0)]
