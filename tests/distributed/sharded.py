"""Scenarios: FSDP2 through ModelParallelStrategy."""

import pytest
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_amp_guard import ActivationRangeMonitor, AmpGuardError, NonFiniteDetector
from tests.distributed.support import (
    AUDITED,
    Evaluated,
    Net,
    agreed,
    assert_repaired,
    batches,
    fit,
    fit_plain,
    mixes_dtypes,
    mixes_dtypes_in_backward,
    normalises,
    rank,
    updates,
    weights,
)


class Shards:
    def configure_model(self):
        for module in (self.left, self.right, self.hidden, self):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class ShardedNet(Shards, Net):
    pass


class ShardedEvaluated(Shards, Evaluated):
    pass


def _fit(model, loader, options=None, **trainer_options):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return fit(model, loader, options, strategy=strategy, **trainer_options)


def check_a_healthy_sharded_run_is_watched_and_finds_its_scale():
    monitor = ActivationRangeMonitor()
    trainer = _fit(ShardedNet(), batches(8), AUDITED | {"init_scale": 2.0**19}, callbacks=[monitor])
    assert agreed(trainer) == []
    assert all(updates(trainer)[0])
    assert monitor.ranges["left"].activation.peak > 1
    assert weights(trainer)["left.weight"].shape == (16, 4)


def check_one_shard_overflows():
    loader = batches(left=[(1, 4)])
    trainer = _fit(ShardedNet(), loader, accumulate_grad_batches=3)
    assert_repaired(trainer, "left", "rank 1", like=fit_plain(Net(), loader, accumulate_grad_batches=3))


def check_only_the_gradients_of_one_shard_fail():
    def length(x, signal):
        return x + ((x * 1e-5) * (x * 1e-5)).sum(-1, keepdim=True).sqrt() if signal else x

    assert_repaired(_fit(ShardedNet(length), batches(3, signal=[(1, 2)])), "middle", "rank 1", cause="underflow")


def check_two_shards_overflow_in_different_modules():
    loader = batches(left=[(0, 3)], right=[(1, 3)])
    trainer = _fit(ShardedNet(), loader)
    assert_repaired(trainer, "left", "rank 0", like=fit_plain(Net(), loader))
    assert {"left", "right"} <= set(trainer.precision_plugin.plan)


def check_an_audit_sees_a_fault_on_the_second_shard():
    trainer = _fit(ShardedNet(normalises), batches(2, signal=[(1, 1)]), AUDITED)
    assert_repaired(trainer, "middle", "rank 1")


def check_bad_data_on_one_shard():
    trainer = _fit(ShardedNet(), batches(nan=[(1, 3)]))
    assert [incident.cause for incident in agreed(trainer)] == ["data"]
    assert updates(trainer) == [(5, 1)]


def check_the_detector_alone_does_not_replay_a_sharded_model():
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    with pytest.warns(match="the model is sharded, and one rank alone cannot run it"):
        fit_plain(ShardedNet(), batches(3, nan=[(0, 2), (1, 2)]), strategy=strategy, callbacks=[NonFiniteDetector()])


def check_a_dtype_error_on_all_shards():
    for middle in (mixes_dtypes, mixes_dtypes_in_backward):
        trainer = _fit(ShardedNet(middle), batches(signal=[(0, 3), (1, 3)]))
        assert_repaired(trainer, "middle", "ranks 0 and 1", cause="dtype", like=fit_plain(Net(), batches()))


def check_an_error_on_one_shard_stops_both():
    for train, val in (([(1, 3)], []), ([], [(1, 2)])):
        with pytest.raises(RuntimeError, match="index_add") as caught:
            _fit(ShardedEvaluated(mixes_dtypes), batches(4, signal=train), val=batches(3, signal=val))
        assert caught.type is (RuntimeError if rank() else AmpGuardError)


def check_weights_that_are_stored_in_16_bits_are_refused():
    trainable, frozen = ShardedNet(), ShardedNet()
    trainable.left.half()
    frozen.left.half().requires_grad_(False)
    for model in (trainable, frozen):
        with pytest.raises(ValueError, match="needs sharded weights in fp32"):
            _fit(model, batches(1))


def check_sharded_validation():
    val = batches(4, left=[(1, 2)], signal=[(0, 3), (1, 3)])
    trainer = _fit(ShardedEvaluated(mixes_dtypes), batches(3), val=val, max_epochs=2)
    story = [(incident.stage, incident.module, incident.details[-1]) for incident in agreed(trainer)]
    assert story == [("validate", "left", "it arose on rank 1"), ("validate", "middle", "it arose on ranks 0 and 1")]
    assert trainer.callback_metrics["val_loss"].isfinite()
