import math

import pytest
import torch

from lightning_amp_guard._report import progress

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Trainers write logs and incidents below the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_progress_lines(monkeypatch):
    """What a test finds in the log must not depend on how busy the machine is."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", math.inf)
