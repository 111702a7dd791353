"""A long diagnosis shows that it is at work."""

import itertools
from types import SimpleNamespace

import pytest

from lightning_amp_guard import Plan, is_replaying
from lightning_amp_guard._report import listener
from tests.models import Regressor, batches, fit


@pytest.fixture
def lines(monkeypatch):
    """The progress lines, on a clock by which each replay takes three seconds."""
    found = []

    def warning(message, *arguments):
        assert not is_replaying()
        found.append(message % arguments)

    monkeypatch.setattr(listener, "time", SimpleNamespace(monotonic=itertools.count(-3, 3).__next__))
    monkeypatch.setattr(listener, "log", SimpleNamespace(warning=warning))
    monkeypatch.setattr(listener, "QUIET_SECONDS", 5)
    return found


def test_a_slow_repair_in_a_training_run(lines):
    fit(Regressor(), batches(2, hot=[1]), {"init_scale": 1024})
    assert lines[0].startswith("amp-guard: still diagnosing, after 1 replay in 6 s; now running the step")


def test_the_lines_are_few(lines):
    log = listener.ProgressLog()
    for _ in range(60):
        log(Plan(dict.fromkeys("abc", "float32")), False)
    assert len(lines) == 6
    assert lines[-1].endswith("now trying a and 2 more in fp32")
