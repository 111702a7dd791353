import logging
import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """The examples are scripts: they put their seed in the environment and turn Lightning's logging down."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    with mock.patch.dict(os.environ):
        yield
    logger.setLevel(level)


@pytest.fixture
def run(tmp_path):
    def run(example, precision, steps, *flags):
        return example.main(["--precision", precision, "--steps", str(steps), "--output", str(tmp_path), *flags])

    return run
