"""What the stand-in takes CUDA to do. A failure on hardware means that the stand-in is wrong, not yet the guard.

Each docstring names the place in torch's source where the behaviour comes from, if there is one.
"""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def test_only_scalars_and_indices_may_come_from_the_host(device):
    values = torch.ones(3, device=device)
    assert (values * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]
    assert (values.long() * 7 % 4).tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)


def test_the_device_has_a_generator_of_its_own(gpu):
    host, before = torch.get_rng_state(), gpu.rng_state()
    drawn = torch.rand(8, device=gpu.device)
    assert torch.get_rng_state().equal(host)
    assert not drawn.cpu().equal(torch.rand(8))
    torch.get_device_module(gpu.device).set_rng_state(before, gpu.device)
    assert torch.rand(8, device=gpu.device).equal(drawn)


def test_backward_runs_on_another_thread_and_its_errors_come_back(device):
    def fail(gradient):
        raise KeyError(threading.get_ident())

    result = torch.ones(2, device=device, requires_grad=True).tanh()
    result.register_hook(fail)
    with pytest.raises(KeyError) as raised:
        result.sum().backward()
    assert raised.value.args[0] != threading.get_ident()


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda half, full: full @ full, torch.float16),
        (lambda half, full: half.exp(), torch.float32),
        (lambda half, full: half.sum(), torch.float32),
        (lambda half, full: half.softmax(0, torch.float16), torch.float16),
        (lambda half, full: half.norm(), torch.float32),
        (lambda half, full: half.atan2(full), torch.float32),
        (lambda half, full: half.mean(), torch.float16),
    ],
)
def test_autocast_follows_the_lists(device, function, dtype):
    """ATen/autocast_mode.h"""
    full = torch.ones(2, 2, device=device)
    with torch.autocast("cuda"):
        assert function(full.half(), full).dtype == dtype


def test_recurrent_layers_run_in_fp16_under_any_autocast(gpu):
    """ATen/cudnn/AutocastRNN.cpp"""
    gpu.require_ampere()
    with torch.autocast("cuda", torch.bfloat16):
        assert nn.GRU(8, 8).to(gpu.device)(torch.ones(2, 2, 8, device=gpu.device))[0].dtype == torch.float16


def test_half_products_sum_in_fp32_and_scattered_sums_do_not(device):
    """In fp16, 2048 + 1 is 2048."""
    ones = torch.ones(8, 4096, dtype=torch.float16, device=device)
    assert (ones @ ones.T).eq(4096).all()
    assert F.conv1d(ones[..., None], ones[..., None]).eq(4096).all()
    assert ones.new_zeros(1).index_add_(0, ones.new_zeros(4096, dtype=torch.long), ones[0]).item() == 2048


@pytest.mark.parametrize(
    ("function", "waits"),
    [
        (lambda x: x + 1, False),
        (lambda x: x[0].item(), True),
        (lambda x: x.nonzero(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x.cpu(), True),
        (lambda x: torch.ones(4).to(x.device), True),
        (lambda x: torch.ones(4).to(x.device, non_blocking=True), False),
    ],
)
def test_what_makes_the_host_wait(gpu, function, waits):
    """memcpy_and_sync in c10/cuda/CUDAFunctions.h"""
    values = torch.ones(4, device=gpu.device)
    with gpu.measure() as usage:
        function(values)
    assert usage.waits == waits


def test_launches_and_bytes_are_counted(gpu):
    with gpu.measure() as usage:
        torch.ones(1024).to(gpu.device).half().cpu()
    assert (usage.launches, usage.bytes_to_device, usage.bytes_to_host, usage.peak_bytes) == (1, 4096, 2048, 6144)


def test_a_foreach_op_is_one_launch_unless_its_dtypes_differ(gpu):
    """ATen/native/ForeachUtils.h"""
    tensors = [torch.ones(4, device=gpu.device) for _ in range(20)]
    for last, launches in ((tensors[0].clone(), 1), (tensors[0].half(), 21)):
        with gpu.measure() as usage:
            torch._foreach_mul_([*tensors, last], 2.0)
        assert usage.launches == launches


def test_an_op_that_runs_out_of_memory_has_done_nothing(gpu):
    values, before = torch.ones(2**23, device=gpu.device), gpu.rng_state()
    gpu.limit(values.nbytes / 2)
    with pytest.raises(torch.OutOfMemoryError):
        torch.rand_like(values)
    assert gpu.rng_state().equal(before)
    assert values[:8].sum() == 8


@pytest.mark.parametrize(
    ("product", "switch", "by_default"),
    [
        (lambda x: x @ x, torch.backends.cuda.matmul, False),
        (lambda x: F.conv2d(x.view(1, 256, 16, 16), x.view(256, 256, 1, 1)), torch.backends.cudnn.conv, True),
    ],
    ids=["matmul", "convolution"],
)
def test_tf32_follows_torchs_switches(gpu, product, switch, by_default):
    """ATen/Context.h"""
    gpu.require_ampere()
    values = torch.full((256, 256), 1 + 2.0**-13, device=gpu.device)  # In TF32 this is 1.
    assert product(values).eq(256).all() == by_default
    before = switch.fp32_precision
    try:
        for precision in ("tf32", "ieee"):
            switch.fp32_precision = precision
            assert product(values).eq(256).all() == (precision == "tf32")
    finally:
        switch.fp32_precision = before


@pytest.fixture
def heads(gpu):
    gpu.require_ampere()
    return torch.randn(3, 2, 2, 64, 64).to(gpu.device).unbind()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("backend", ["flash", "cudnn"])
def test_fused_attention_takes_only_16_bits_and_draws_from_the_device(gpu, heads, backend):
    """ATen/native/transformers/cuda/sdp_utils.cpp"""
    halves, results = [tensor.half() for tensor in heads], []
    with sdpa_kernel(getattr(SDPBackend, f"{backend.upper()}_ATTENTION")), Ops() as ops:
        with pytest.raises(RuntimeError, match=r"No (available|viable)"):
            F.scaled_dot_product_attention(*heads)
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            results.append(F.scaled_dot_product_attention(*halves, dropout_p=0.5))
    assert f"_scaled_dot_product_{backend}_attention" in ops.seen
    assert [result.equal(results[0]) for result in results] == [True, True, False]


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_fused_attention_has_the_right_values_and_gradients(heads, backend):
    def attend(tensors):
        tensors = [tensor.requires_grad_() for tensor in tensors]
        result = F.scaled_dot_product_attention(*tensors, is_causal=True)
        return [tensor.float().cpu() for tensor in (result, *torch.autograd.grad(result.square().sum(), tensors))]

    exact = attend([tensor.half().float().cpu() for tensor in heads])
    with sdpa_kernel(backend):
        torch.testing.assert_close(attend([tensor.half() for tensor in heads]), exact, rtol=0.01, atol=0.05)


def test_called_with_fp32_flash_attention_raises(heads):
    """ATen/native/transformers/cuda/flash_attn/flash_api.cpp"""
    with pytest.raises(RuntimeError, match="fp16"):
        aten._scaled_dot_product_flash_attention(*heads)


def test_called_with_fp32_cudnns_attention_returns_noise(heads):
    """ATen/native/cudnn/MHA.cpp"""
    result = aten._scaled_dot_product_cudnn_attention(*heads, None, True)[0]
    assert not result.allclose(F.scaled_dot_product_attention(*heads), atol=0.1)


@pytest.mark.parametrize(("shape", "kernel"), [((4, 8), "native_batch_norm"), ((4, 8, 5), "cudnn_batch_norm")])
def test_which_kernel_batch_norm_takes(device, shape, kernel):
    """_select_batch_norm_backend in ATen/native/Normalization.cpp"""
    with Ops() as ops:
        nn.BatchNorm1d(8).to(device)(torch.randn(shape, device=device).half()).sum().backward()
    assert {kernel, f"{kernel}_backward"} <= ops.seen


@pytest.mark.parametrize("kernel", [aten._softmax, aten._log_softmax])
def test_a_softmax_that_upcasts_takes_only_fp16(device, kernel):
    """host_softmax in ATen/native/cuda/SoftMax.cu"""
    values = torch.ones(2, 4, device=device)
    assert kernel(values.half(), -1, True).dtype == torch.float32
    with pytest.raises(RuntimeError, match="Half type only"):
        kernel(values, -1, True)


def test_dropout_is_one_kernel_whose_derivative_applies_its_mask(device):
    """is_fused_kernel_acceptable in ATen/native/Dropout.cpp"""
    values = torch.randn(64, device=device)
    with Ops() as ops:
        F.dropout(values, 0.25)
    assert "native_dropout" in ops.seen
    output, mask = aten.native_dropout(values, 0.25, True)
    torch.testing.assert_close(aten.native_dropout_backward(values, mask, 4 / 3), output)


def test_setting_the_generator_reseeds_the_dropout_of_rnns_and_swapping_it_does_not(device):
    """get_dropout_state in ATen/native/cudnn/RNN.cpp, and ATen/cuda/CUDAGeneratorImpl.cpp"""
    module, layer = torch.get_device_module(device), nn.LSTM(8, 8, 2, dropout=0.5).to(device)
    generator, inputs = module.default_generators[0], torch.ones(4, 4, 8, device=device)

    def second_result(between):
        torch.manual_seed(0)
        layer(inputs)
        between()
        return layer(inputs)[0]

    undisturbed = second_result(lambda: None)
    assert second_result(lambda: generator.graphsafe_set_state(generator.clone_state())).equal(undisturbed)
    assert not second_result(lambda: module.set_rng_state(module.get_rng_state(device), device)).equal(undisturbed)
