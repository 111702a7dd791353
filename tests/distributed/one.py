"""Scenarios: FSDP2 on a single rank, as when a sharded run is debugged."""

from lightning.pytorch.strategies import ModelParallelStrategy

from tests.distributed.gathered import Gathered
from tests.distributed.support import AUDITED, agreed, batches, fit, mixes_dtypes, updates


def check_a_single_shard_is_repaired_in_training_and_validation():
    loader, val = batches(3, left=[(0, 1)]), batches(4, right=[(0, 2)], signal=[(0, 3)])
    trainer = fit(Gathered(mixes_dtypes), loader, AUDITED, strategy=ModelParallelStrategy(1, 1), val=val, max_epochs=2)
    story = [(incident.stage, incident.module) for incident in agreed(trainer) if incident.repaired]
    assert story == [("train", "left"), ("validate", "right"), ("validate", "middle")]
    assert updates(trainer) == [(6, 0)]
