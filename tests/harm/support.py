"""The check behind the first promise."""

import random

import numpy as np

from tests.models import assert_identical, batches


def assert_equals_stock(front_end, build, loader=batches, options=None, **how):
    """Train `build()` stock and then guarded. Returns the guarded run, which must be the same and have no incident."""

    def train(method):
        random.seed(0)
        np.random.seed(0)
        run = method(build(), loader(), options, **how)
        return run, (run.state, random.random(), np.random.randn())

    _, stock = train(front_end.train_stock)
    run, ours = train(front_end.train)
    assert_identical(ours, stock)
    assert not run.incidents
    assert not run.plan
    return run


def assert_quiet(run):
    assert not run.incidents
    assert run.dismissed == 0
