import pytest
import torch

from lightning_amp_guard._emulation import cuda_numerics


@pytest.fixture
def emulated():
    torch.manual_seed(0)
    with cuda_numerics():
        yield


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def half(request):
    return request.param
