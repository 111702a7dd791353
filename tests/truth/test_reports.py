"""Every front end tells the same story, and says so when a run has gone wrong."""

import logging
import re

import pytest

from tests.front_ends import FRONT_ENDS
from tests.layers import lose_digits
from tests.models import BF16, Apply, Regressor, assert_identical, batches


def rms_norm(x):
    x = 1000 * x
    return x / (x * x).mean(-1, keepdim=True).sqrt()


FAULTS = {
    "overflow": (None, {"hot": [3]}),
    "dtype error": (lambda x: x.masked_fill(x > 99, -1e9), {}),
    "underflow in backward": (lambda x: x + ((x * 1e-5) * (x * 1e-5)).sum(-1, keepdim=True).sqrt(), {}),
    "hidden overflow": (rms_norm, {}),
    "lost digits": (lambda x: (x + 3e4) - 3e4, {}),
    "bad data": (None, {"nan": [3]}),
    "singularity": (lambda x: x + (x - x).sqrt(), {"steps": 3}),  # Each step is diagnosed.
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_front_end_meets_a_fault_in_the_same_way(name):
    def meet(front_end):
        function, faults = FAULTS[name]
        return front_end().train(Regressor(function and Apply(function)), batches(**faults))

    def facts(run):
        return run.incident.headline, run.incident.op, run.incident.action, run.plan

    def text(run):
        return re.sub(r"\S+\.py:\d+", "", str(run.incident))

    runs = {name: meet(front_end) for name, front_end in FRONT_ENDS.items()}
    first = runs.pop("automatic")
    for other, run in runs.items():
        assert facts(run) == facts(first)
        assert_identical(run.weights, first.weights)
        if other == "scaler":  # By design, it spends a replay on its recording's constants, and one on a finite loss.
            assert (run.incident.replays - first.incident.replays) / run.incident.count in (1, 2)
            assert text(run).rpartition("(")[0] == text(first).rpartition("(")[0]
        elif other != "manual":  # By design, a manual step's message counts its optimizer steps.
            assert text(run) == text(first)


def test_a_fit_that_made_no_update_says_so(front_end, caplog):
    assert front_end.train(Regressor(), batches(2), {"init_scale": 2.0**30}).updates == (0, 2)
    assert "no update" in caplog.text


def test_the_summary_gives_a_call_that_stays_in_bf16(front_end, caplog):
    with caplog.at_level(logging.WARNING, "lightning_amp_guard"):
        front_end.train(Regressor(Apply(lose_digits)), batches(4), BF16)
    assert front_end.constructor + "dtype=torch.bfloat16, plan={'middle': 'float32'})" in caplog.text
