"""After a device-side assert the GPU is lost, so the error has to reach the user as it came."""

import json
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_amp_guard import AmpGuard
from tests.device.gpus import Cuda


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 8), nn.Linear(8, 3)

    def training_step(self, batch, batch_idx=0):
        vectors = self.words(batch[0])
        return F.cross_entropy(self.head(vectors), batch[1]) / 16

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(gpu, batches):
    gpu.fit(Tagger(), batches)


def validate(gpu, batches):
    gpu.trainer().validate(Tagger(), torch.utils.data.DataLoader(batches, batch_size=None), verbose=False)


def own_loop(gpu, batches):
    model = Tagger().to(gpu.device)
    optimizer = model.configure_optimizers()
    with AmpGuard(model) as guard:
        for batch in batches:
            guard.backward(model.training_step, [tensor.to(gpu.device) for tensor in batch], optimizer=optimizer)
            optimizer.step()


def crash(gpu, run, step, column):
    """The first error of a run with an index out of range, the line that it blames, and the guard's warnings."""
    batches = [[torch.arange(3), torch.arange(3)] for _ in range(step + 1)]
    batches[step][column][0] = 11
    with warnings.catch_warnings(record=True) as caught, pytest.raises(RuntimeError) as raised:
        warnings.simplefilter("always")
        globals()[run](gpu, batches)
    with pytest.raises(torch.AcceleratorError):
        gpu.synchronize()
    error = raised.value
    while error.__context__ and not error.__suppress_context__:  # Tearing down a Trainer meets the lost GPU too.
        error = error.__context__
    *_, line = (frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.filename == __file__)
    return str(error), line, [str(warning.message) for warning in caught if "amp-guard" in str(warning.message)]


CASES = [("fit", 0, 1), ("fit", 3, 0), ("validate", 0, 0), ("own_loop", 0, 1), ("fit", 0, 0), ("own_loop", 3, 1)]


def check(error, line, warned, column):
    assert "device-side assert" in error
    assert ("self.words", "cross_entropy")[column] in line
    assert warned == []


@pytest.mark.standin
@pytest.mark.parametrize(("run", "step", "column"), CASES)
def test_the_error_goes_straight_up_with_the_users_line(gpu, run, step, column):
    """Step 0 is audited, and step 3 is not."""
    check(*crash(gpu, run, step, column), column)


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES[:2])
def test_the_same_in_a_process_that_may_lose_its_gpu(case, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    subprocess.run([sys.executable, __file__, json.dumps(case)], timeout=120, check=False)
    check(*json.loads(Path("crash.json").read_text()), case[-1])


if __name__ == "__main__":
    Path("crash.json").write_text(json.dumps(crash(Cuda(), *json.loads(sys.argv[1]))))
