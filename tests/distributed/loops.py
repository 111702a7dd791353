"""Scenarios: `AmpGuard` under DDP, by hand and through Fabric, and `GuardedScaler`."""

import contextlib
import functools
import itertools
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_amp_guard import AmpGuard, AmpGuardError, GuardedScaler, Plan, cuda_numerics
from lightning_amp_guard._distributed.collectives import collectives_made
from tests.distributed.support import (
    SCALE,
    Net,
    batches,
    gather,
    has_a_bug,
    mixes_dtypes,
    mixes_dtypes_in_backward,
    normalises,
    rank,
)
from tests.frontends.loop.support import Gan, split, updates
from tests.models import Apply, assert_identical
from tests.models import batches as gan_batches


def _loss(model):
    return lambda batch: F.mse_loss(model(batch[0]), batch[1])


def _train(bare, loader, parts=1, model=None, optimizer=None, **options):
    model = model or DistributedDataParallel(bare)
    optimizer = optimizer or torch.optim.SGD(bare.parameters(), lr=0.02)
    with AmpGuard(model, **{"init_scale": SCALE} | options) as guard:
        for batch in loader:
            guard.backward(_loss(model), *split(batch, parts), optimizer=optimizer)
            optimizer.step()
    weights = {
        name: (w.full_tensor() if hasattr(w, "full_tensor") else w).detach() for name, w in bare.named_parameters()
    }
    ours, theirs = gather((guard.plan, guard.incidents, updates(guard)))
    assert ours == theirs
    assert_identical(*gather(weights))
    return guard, weights


def _story(guard):
    return [(i.cause, i.module, next(line for line in i.details if "it arose" in line)) for i in guard.incidents]


def check_a_healthy_loop_equals_grad_scaler_and_adds_no_collective():
    bare = Net()
    model, optimizer = DistributedDataParallel(bare), torch.optim.SGD(bare.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
    with cuda_numerics():
        for batch in batches(8):
            optimizer.zero_grad()
            for index, part in enumerate(split(batch, 2)):
                model.require_backward_grad_sync = index == 1
                with torch.autocast("cpu", torch.float16):
                    loss = _loss(model)(part)
                scaler.scale(loss / 2).backward()
            scaler.step(optimizer)
            scaler.update()
    guard, weights = _train(Net(), batches(8), parts=2, init_scale=2.0**19)
    assert_identical(weights, dict(bare.named_parameters()))
    assert not guard.incidents and all(updates(guard)[0])

    with AmpGuard(model, init_scale=SCALE) as guard:
        for batch in batches(12):  # The last is neither audited nor sampled.
            before = collectives_made()
            guard.backward(_loss(model), *split(batch, 2), optimizer=optimizer)
            optimizer.step()
    assert collectives_made() - before == 1


def check_a_loop_repairs_a_fault_on_one_rank_as_if_given_the_plan():
    loader = batches(left=[(1, 0)])
    guard, repaired = _train(Net(), loader, parts=2)
    assert _story(guard) == [("overflow", "left", "it arose on rank 1")] and updates(guard) == [(6, 0)]
    assert_identical(repaired, _train(Net(), loader, parts=2, plan=guard.plan)[1])


def check_a_rank_stops_replaying_before_the_others_time_out():
    with mock.patch("time.monotonic", itertools.count(step=1e6).__next__):
        guard, _ = _train(Net(), batches(left=[(1, 0)]))
    assert "raise the process group's timeout" in str(guard.incidents[0]) and updates(guard) == [(5, 1)]


def check_a_loop_repairs_errors_and_hidden_faults_on_one_rank():
    for middle, step, cause in (
        (mixes_dtypes, 0, "dtype"),
        (mixes_dtypes, 3, "dtype"),
        (mixes_dtypes_in_backward, 3, "dtype"),
        (normalises, 2, "overflow"),
    ):
        for parts in (1, 2):
            guard, _ = _train(Net(middle), batches(signal=[(1, step)]), parts)
            assert _story(guard) == [(cause, "middle", "it arose on rank 1")] and updates(guard) == [(6, 0)]


def check_a_loop_skips_bad_data_and_stops_at_a_bug_on_all_ranks():
    guard, _ = _train(Net(), batches(nan=[(1, 3)]))
    assert _story(guard) == [("data", "left", "it arose on rank 1")] and updates(guard) == [(5, 1)]
    with pytest.raises(KeyError if rank() else AmpGuardError, match="the user's own"):
        _train(Net(has_a_bug), batches(signal=[(1, 3)]))


def check_a_loop_with_half_weights_that_ddp_already_holds():
    bare = Net()
    bare.hidden.half()
    guard, weights = _train(bare, batches())
    assert [incident.action for incident in guard.incidents] == ["widened"]
    assert_identical(weights, _train(Net().apply(_round_hidden), batches())[1])


def _round_hidden(module):
    if isinstance(module, Net):
        module.hidden.half().float()


def check_a_gan_with_a_wrapper_for_each_network():
    loader = list(gan_batches(8))[rank() :: 2]
    gan = Gan(wrap=DistributedDataParallel)
    with gan.guard(init_scale=16) as guard:
        gan.train(loader, guard)
    assert not guard.incidents and updates(guard) == [(4, 0), (4, 0)]
    assert_identical(*gather(gan.bare.state_dict()))

    def run(**options):
        gain = 1e6 if rank() else 1.0
        gan = Gan(in_generator=Apply(lambda x: x + (x * gain - x * gain)), wrap=DistributedDataParallel)
        with gan.guard(init_scale=16, **options) as guard:
            return guard, gan.train(loader, guard)

    guard, repaired = run()
    assert _story(guard) == [("overflow", "generator.1", "it arose on rank 1")]
    assert_identical(*gather(repaired["weights"]))
    assert_identical(repaired, run(plan=guard.plan)[1])


def check_one_optimizer_for_two_wrappers():
    first, second = Net(mixes_dtypes), torch.nn.Linear(2, 2)
    both = torch.nn.Sequential(DistributedDataParallel(first), DistributedDataParallel(second))
    guard, _ = _train(both, batches(left=[(0, 1)], signal=[(1, 3)]), model=both)
    assert [incident.cause for incident in guard.incidents] == ["overflow", "dtype"] and updates(guard) == [(6, 0)]


def check_one_rank_may_sample_alone():
    model = DistributedDataParallel(Net(norm=torch.nn.BatchNorm1d)).eval()
    with AmpGuard(model) as guard, torch.inference_mode():
        before = collectives_made()
        if rank() == 1:
            assert guard.run(model, next(iter(batches(1, left=[(1, 0)])))[0]).isfinite().all()
        assert collectives_made() == before
    assert len(guard.incidents) == rank()
    with Plan({"left": "fp32"}).apply(model), torch.autocast("cpu", torch.float16):
        assert model.module.left(torch.ones(4)).dtype == torch.float32


def check_a_wrapper_whose_weights_join_the_optimizer_later_is_reduced():
    both = torch.nn.Sequential(DistributedDataParallel(Net()), DistributedDataParallel(torch.nn.Linear(2, 2)))
    optimizer = torch.optim.SGD(both[0].parameters(), lr=0.02)
    with AmpGuard(both, init_scale=SCALE) as guard:
        for step, batch in enumerate(batches()):
            if step == 2:
                optimizer.add_param_group({"params": both[1].parameters()})
            guard.backward(_loss(both), batch, optimizer=optimizer)
            optimizer.step()
    assert_identical(*gather(both.state_dict()))


def check_a_gan_equals_grad_scaler_down_to_its_buffers():
    def build():
        return Gan(in_generator=torch.nn.BatchNorm1d(16), wrap=DistributedDataParallel)

    loader, gan = list(gan_batches(8))[rank() :: 2], build()
    with gan.guard(init_scale=16) as guard:
        ours = gan.train(loader, guard, parts=1)
    assert_identical(ours, build().train_stock(loader, parts=1, init_scale=16))


def _fabric(bare, **options):
    fabric = L.Fabric(**{"accelerator": "cpu", "devices": 2, "strategy": "ddp"} | options)
    fabric.strategy.cluster_environment.set_global_rank(rank())
    fabric.launch()
    model = fabric.setup_module(bare)
    return fabric, model, fabric.setup_optimizers(torch.optim.SGD(bare.parameters(), lr=0.02))


def check_fabric_on_two_ranks_with_save_and_load():
    data = list(batches(left=[(1, 1), (0, 4)]))
    _, wanted = _train(Net(), data, parts=2)

    fabric, model, optimizer = _fabric(bare := Net())
    guard, _ = _train(bare, data[:3], 2, model, optimizer, fabric=fabric)
    fabric.save("last.ckpt", {"model": model, "guard": guard})

    fabric, model, optimizer = _fabric(bare := Net())
    with AmpGuard(model, fabric=fabric) as guard:
        fabric.load("last.ckpt", {"model": model, "guard": guard})
        for batch in data[3:]:
            guard.backward(_loss(model), *split(batch, 2), optimizer=optimizer)
            optimizer.step()
    assert _story(guard) == [("overflow", "left", "it arose on rank 1")] and updates(guard) == [(6, 0)]
    assert_identical(dict(bare.named_parameters()), wanted)


def check_fabric_with_fsdp2():
    for policy in (MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.float16)):

        def shard(net, mesh, policy=policy):
            for module in (net.left, net.hidden, net):
                fully_shard(module, mesh=mesh["data_parallel"], mp_policy=policy)
            return net

        strategy = ModelParallelStrategy(shard, data_parallel_size=2, tensor_parallel_size=1)
        fabric, model, optimizer = _fabric(bare := Net(), strategy=strategy)
        with torch.no_grad(), cuda_numerics(), torch.autocast("cpu", torch.float16):
            bare(torch.zeros(2, 9))  # This leaves the root gathered.
        guard, _ = _train(bare, batches(left=[(1, 3)]), 2, model, optimizer, fabric=fabric)
        assert _story(guard) == [("overflow", "left", "it arose on rank 1")] and updates(guard) == [(6, 0)]


def _train_with(scaler_of, loader, bare=None, aside=lambda bare: None, around=contextlib.nullcontext):
    """The textbook loop. It calls `aside` before each micro-batch and each update."""
    model = DistributedDataParallel(bare := bare or Net())
    optimizer, scaler = torch.optim.SGD(bare.parameters(), lr=0.02), scaler_of(model)
    with cuda_numerics(), around(model):
        for batch in loader:
            optimizer.zero_grad()
            for index, part in enumerate(split(batch, 2)):
                aside(bare)
                model.require_backward_grad_sync = index == 1
                with torch.autocast("cpu", torch.float16):
                    loss = _loss(model)(part)
                scaler.scale(loss / 2).backward()
            aside(bare)
            scaler.step(optimizer)
            scaler.update()
    getattr(scaler, "close", lambda: None)()
    assert_identical(*gather([weight.detach() for weight in bare.parameters()]))
    return scaler, bare.state_dict()


def check_a_guarded_scaler_equals_grad_scaler_and_repairs_a_fault_on_one_rank():
    _, stock = _train_with(lambda _: torch.amp.GradScaler("cpu", init_scale=2.0**19), batches(8))
    assert_identical(_train_with(lambda model: GuardedScaler(model, init_scale=2.0**19), batches(8))[1], stock)

    loader = batches(left=[(1, 3)])
    scaler, repaired = _train_with(lambda model: GuardedScaler(model, init_scale=SCALE), loader)
    assert _story(scaler) == [("overflow", "left", "it arose on rank 1")]
    assert_identical(repaired, _train(Net(), loader, parts=2)[1])


def check_under_a_guarded_scaler_one_rank_may_run_the_model_alone():
    def aside(bare, grad):
        if rank() == 0:
            with torch.set_grad_enabled(grad), torch.autocast("cpu", torch.float16):
                bare.eval()(next(iter(batches(1)))[0])
            bare.train()
        torch.distributed.barrier()

    def train(scaler_of, loader, **how):
        return _train_with(scaler_of, loader, Net(norm=torch.nn.BatchNorm1d), **how)

    guarded = functools.partial(GuardedScaler, init_scale=SCALE)
    _, stock = train(lambda _: torch.amp.GradScaler("cpu", init_scale=SCALE), batches(8))
    _, repaired = train(guarded, batches(left=[(1, 3)]))
    for grad in (True, False):
        alone = functools.partial(aside, grad=grad)
        assert_identical(train(guarded, batches(8), aside=alone)[1], stock)
        scaler, weights = train(guarded, batches(left=[(1, 3)]), aside=alone)
        assert _story(scaler) == [("overflow", "left", "it arose on rank 1")]
        assert_identical(weights, repaired)


def check_a_guarded_scaler_stands_down_under_join_and_needs_the_wrapper():
    with pytest.warns(UserWarning, match="join"):
        _train_with(GuardedScaler, batches(3 + 2 * rank()), around=DistributedDataParallel.join)
    with GuardedScaler(bare := Net()), pytest.raises(ValueError, match="without its DDP wrapper"):
        DistributedDataParallel(bare)(None)


def check_a_guarded_scaler_equals_grad_scaler_where_the_loop_reduces_by_hand():
    def train(model, scaler):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        for batch in batches(nan=[(1, 1)]):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = _loss(model)(batch)
            scaler.scale(loss).backward()
            for weight in model.parameters():
                torch.distributed.all_reduce(weight.grad)
            scaler.step(optimizer)
            scaler.update()
        return dict(model.named_parameters()), scaler.get_scale()

    with GuardedScaler(model := Net(), init_scale=SCALE) as scaler, pytest.warns(UserWarning, match="Wrap the model"):
        ours = train(model, scaler)
    with cuda_numerics():
        assert_identical(ours, train(Net(), torch.amp.GradScaler("cpu", SCALE)))


def check_ranks_with_different_numbers_of_micro_batches_leave_out_a_bad_one():
    loader = list(batches())
    if rank():
        loader[3][0][-1, 0] = torch.nan
    model = DistributedDataParallel(bare := Net())
    optimizer = torch.optim.SGD(bare.parameters(), lr=0.02)
    with AmpGuard(model, init_scale=SCALE) as guard:
        for batch in loader:
            guard.backward(_loss(model), *split(batch, 2 + 2 * rank()), optimizer=optimizer)
            optimizer.step()
    assert_identical(*gather(bare.state_dict()))
    assert f"left out 1 of {2 + 2 * rank()} " in str(guard.incidents[0])
    assert [incident.cause for incident in guard.incidents] == ["data"] and updates(guard) == [(6, 0)]


def check_a_loop_under_join_runs_as_under_grad_scaler():
    model = DistributedDataParallel(bare := Net())
    optimizer = torch.optim.SGD(bare.parameters(), lr=0.02)
    with AmpGuard(model, init_scale=SCALE) as guard, model.join(), pytest.warns(UserWarning, match="join"):
        for batch in batches(3 + 4 * rank(), nan=[(1, 1)]):
            guard.backward(_loss(model), batch, optimizer=optimizer)
            optimizer.step()
    assert_identical(*gather(bare.state_dict()))
