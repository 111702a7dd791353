"""On fake CUDA tensors, mixing devices raises, and so does any read of a value."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from lightning_amp_guard._rollback import health as watch
from lightning_amp_guard._rollback.state import ModelState
from lightning_amp_guard._rollback.window import Window
from lightning_amp_guard._utils.tensors import stack_on

CUDA = torch.device("cuda", 0)


@pytest.fixture
def cuda_rng(monkeypatch):
    """Stands in for the GPU's generator. Holds the states that were set."""
    restored = []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: f"state of {device}")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: restored.append((state, device)))
    return restored


def test_a_snapshot_holds_the_gpus_generator(cuda_rng):
    ModelState(nn.Module()).snapshot(CUDA).restore()
    assert cuda_rng == [("state of cuda:0", CUDA)]


@pytest.mark.usefixtures("cuda_rng")
def test_a_healthy_step_stays_on_the_device_until_its_one_transfer(monkeypatch):
    transfers = []

    def read(scalars, device):
        transfers.append(stack_on(scalars, device))
        return [1.0, *[0.0] * (len(scalars) - 1)]

    monkeypatch.setattr(watch, "read", read)
    monkeypatch.setattr(
        "lightning_amp_guard._utils.tensors.has_own_dispatch", lambda _: False
    )  # These stand for plain ones.
    with FakeTensorMode(), torch.no_grad():
        model = nn.Module()
        for name, dtype in {"mean": torch.float32, "half": torch.float16, "count": torch.int64}.items():
            model.register_buffer(f"{name}_buffer", torch.zeros(4, dtype=dtype, device=CUDA))
        model.register_buffer("on_host", torch.zeros(4))
        state = ModelState(model)
        window = Window(state, CUDA)
        for index in range(2):
            if index:
                window.pause()
            window.add(({"x": torch.ones(3, device=CUDA), "lengths": torch.ones(3, dtype=torch.int64)}, 0))
        loss, found_inf, scale = (torch.ones((), device=CUDA) for _ in range(3))
        reading = watch.HealthCheck(state, CUDA).read(window.start, [loss], [found_inf], scale)
    assert reading.symptom is None
    assert [(vector.device, len(vector)) for vector in transfers] == [(CUDA, 6)]
    places = [[tensor.device.type for tensor in window.arguments(index)[0].values()] for index in range(2)]
    assert places == [["cpu", "cpu"], ["cuda", "cpu"]]  # The earlier batches of a window wait on the host.
    copies = map(window.start.value_of, state.inventory.slots)
    assert [copy.device.type for copy in copies] == ["cuda", "cuda", "cuda", "cpu"]
