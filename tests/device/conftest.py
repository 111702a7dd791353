"""Every test here runs on the stand-in (`pytest tests/device`) and on a real GPU (`pytest -m cuda`).

One that is marked `standin` or `cuda` runs only there.
"""

import pytest
import torch

from tests.device.gpus import GPUS


def pytest_generate_tests(metafunc):
    kinds = [kind for kind in GPUS if metafunc.definition.get_closest_marker(kind)] or GPUS
    metafunc.parametrize("gpu", [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in kinds], indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The stand-in changes torch for good, so its tests run only where no other test is selected."""
    others = [item for item in items if not item.get_closest_marker("standin")]
    if others:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("standin")])
        items[:] = others


@pytest.fixture(autouse=True)
def gpu(request):
    """A `Gpu` that is sound and has no limit."""
    if request.param == "standin":
        pytest.importorskip("torch", minversion="2.10", reason="a device in Python needs torch 2.10")
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    gpu = GPUS[request.param]()
    torch.manual_seed(0)
    yield gpu
    gpu.reset()


@pytest.fixture
def device(gpu):
    return gpu.device
