"""A run that is given its plan, to compare a repaired one with."""

import lightning as L
import torch

from lightning_amp_guard import Plan
from tests.models import assert_identical, batches

STEM = Plan({"stem": torch.float32})


def pin_at(first_batch, plan):
    """A `before_batch` that gives a run its plan at one batch, as a checkpoint would."""
    entries = {path: str(dtype) for path, dtype in plan.items()}

    def pin(batch_idx, guard):
        if batch_idx == first_batch:
            guard.load_state_dict(guard.state_dict() | {"plan": entries, "training_plan": entries})

    return pin


def assert_equals_a_run_with_the_plan(front_end, build, hot, audit, accumulate=1, **how):
    """Batch `hot` overflows the stem of `build()`."""

    def train(before_batch=None):
        L.seed_everything(1, verbose=False)
        loader, options = batches(hot=[hot]), {"audit": audit, "init_scale": 1024}
        return front_end.train(build(), loader, options, accumulate=accumulate, before_batch=before_batch, **how)

    repaired, given = train(), train(pin_at(hot - hot % accumulate, STEM))
    assert (repaired.plan, len(repaired.incidents), given.incidents) == (STEM, 1, [])
    assert_identical(repaired.state, given.state)
