import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Trainers write logs and incidents below the working directory."""
    monkeypatch.chdir(tmp_path)
