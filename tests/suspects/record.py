"""Stores the readings of the tests in `stored.VERDICTS` again. Run `python -m tests.suspects.record` in the root.

Do so when the shadows measure something new. It leaves the expected verdicts as they are.
"""

import copy
import math
import os
import sys

import pytest

from lightning_amp_guard._tracing.suspects import Reading
from tests.suspects import stored


def name_of(item):
    """The test's name. Only under automatic optimization does it leave out the front end."""
    return item.name.replace("[automatic]", "").replace("[automatic-", "[")


class Recorder:
    """A pytest plugin that runs only the wanted tests, and keeps the first reading that each asks for suspects."""

    def __init__(self):
        self.steps = {}

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if name_of(item) in stored.VERDICTS]

    @pytest.fixture(autouse=True)
    def _keep_the_first_reading(self, request, monkeypatch):
        build, find_suspects = Reading.__init__, Reading.suspects

        def __init__(reading, results, comparisons, regrets):
            # The step may go on, and change its results.
            reading.arguments = [copy.copy(result) for result in results], comparisons, regrets
            build(reading, results, comparisons, regrets)

        def suspects(reading, negligible=math.inf):
            self.steps.setdefault(name_of(request.node), stored.Step(*reading.arguments, negligible))
            return find_suspects(reading, negligible)

        monkeypatch.setattr(Reading, "__init__", __init__)
        monkeypatch.setattr(Reading, "suspects", suspects)


def main():
    os.environ["EVERY_FRONT_END"] = "1"  # So that each case runs under automatic optimization.
    recorder = Recorder()
    # Importing the package has imported some of pytest's plugins already, which pytest warns of.
    options = ["-q", "--ignore=tests/suspects", "-Wignore::pytest.PytestAssertRewriteWarning"]
    if status := pytest.main(options, plugins=[recorder]):
        sys.exit(status)
    if missing := sorted(stored.VERDICTS.keys() - recorder.steps.keys()):
        sys.exit(f"These tests are gone, or audit no step. Rename them in stored.py: {missing}")
    stored.save({name: recorder.steps[name] for name in stored.VERDICTS})


if __name__ == "__main__":
    main()
