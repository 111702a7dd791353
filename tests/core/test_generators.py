"""The global generators are read from a cache, which every kind of draw has to miss."""

import random

import numpy as np
import pytest

from lightning_amp_guard._rollback.generators import global_generators
from lightning_amp_guard._rollback.snapshot import Snapshot
from lightning_amp_guard._rollback.targets import Targets


@pytest.mark.parametrize(
    "draw", [random.random, lambda: random.gauss(0, 1), lambda: random.getrandbits(1), np.random.rand, np.random.randn]
)
def test_a_snapshot_goes_back_by_one_draw(draw):
    for _ in range(700):  # More than the generators have words.
        snapshot = Snapshot(Targets(opaque=global_generators([])))
        first = draw()
        snapshot.restore()
        assert draw() == first


def test_a_normal_number_that_was_put_by_is_saved_each_time_that_it_is_back():
    np.random.seed(0)
    np.random.randn()
    state, targets = np.random.get_state(), Targets(opaque=global_generators([]))
    for _ in range(2):
        np.random.set_state(state)
        snapshot, first = Snapshot(targets), np.random.randn()
        Snapshot(targets)
        snapshot.restore()
        assert np.random.randn() == first


def test_the_same_words_with_and_without_a_number_put_by_are_told_apart():
    targets = Targets(opaque=global_generators([]))
    for draws in (2, 1):
        np.random.seed(0)
        np.random.randn(draws)
        snapshot, first = Snapshot(targets), np.random.randn()
    snapshot.restore()
    assert np.random.randn() == first
