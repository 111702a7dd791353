"""The range engine, on bare tensors and modules."""

import copy
import math
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from lightning_amp_guard._distributed.group import Group
from lightning_amp_guard._monitors.hooks import RangeHooks
from lightning_amp_guard._monitors.recorder import LOWEST_EXPONENT, RangeMetric, RangeRecorder, read_sample

CPU = torch.device("cpu")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def read(recorder, paths, scaled=True):
    metric = RangeMetric(2 * len(paths), CPU, Group().all_reduce)
    metric.update(*recorder.summarize(CPU))
    return read_sample(metric.compute(), paths, scaled=scaled)


def sample_of(*tensors, gradient=None, exposed=FLOATS, scaled=True):
    recorder = RangeRecorder(2, exposed)
    for tensor in tensors:
        recorder.record(0, tensor)
    if gradient is not None:
        recorder.record(1, gradient)
    return read(recorder, ["m"], scaled)


def measure(*tensors, **options):
    return sample_of(*tensors, **options).modules["m"].activation


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("peak", [41234.0, -43210.0])
def test_finds_a_lone_outlier(peak):
    values = noise(64, 512)
    values[17, 333] = peak
    found = measure(values)
    assert found.peak == abs(peak)
    assert found.headroom == pytest.approx(math.log2(65504 / abs(peak)))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(dtype, fill) for dtype in FLOATS for fill in (-math.inf, torch.finfo(dtype).min, torch.finfo(dtype).min / 2)]
    + [(torch.float16, fill) for fill in (-1e4, -5e4, -6e4, -65000)]
    + [(torch.float32, -1e9), (torch.float32, -1e30)],
)
@pytest.mark.parametrize("hidden", [1, 2000])
def test_masks_are_not_overflow(dtype, fill, hidden):
    mask = torch.zeros(4096, dtype=dtype)
    mask[1 : 1 + hidden] = fill
    found = measure(mask + 10 * noise(4096).to(dtype))
    assert found.finite and 20 < found.peak < 50


def test_a_rescaled_mask_and_a_mask_for_a_minimum():
    causal = torch.ones(32, 32, dtype=torch.bool).triu(1)
    scores = noise(32, 32).half()
    assert measure(scores.masked_fill(causal, -65504) / 1.41).peak < 5
    assert measure(scores.masked_fill(causal, 65504)).peak < 5


def test_values_clamped_to_the_limit_are_no_mask():
    assert measure((noise(4096) * 1e5).clamp(-65504, 65504).half()).peak == 65504
    assert measure(noise(4096) * 1e12).peak > 3e12


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_non_finite_values_leave_no_headroom(bad):
    values = noise(4096).half()
    values[5] = bad
    found = measure(values)
    assert not found.finite and found.headroom == 0 and found.peak < 5


@pytest.mark.filterwarnings("ignore:(Sparse|The PyTorch API of nested)")
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.t(),
        lambda x: x[:, ::2],
        lambda x: x.expand(10**9, 4, 4),
        lambda x: x[0, 0],
        lambda x: x.view(1, 4, 2, 2).contiguous(memory_format=torch.channels_last),
        lambda x: x.to_sparse(),
        lambda x: torch.sparse_coo_tensor([[0, 0]], x[0, :2], (3,), check_invariants=True),
        lambda x: x.to_sparse_csr(),
        lambda x: (x * 1j).conj(),
        lambda x: torch.nested.nested_tensor([x[0], x[1, :2]]),
        lambda x: torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged),
    ],
)
def test_layouts(convert):
    values = noise(4, 4)
    values[0, 0] = 777
    assert measure(convert(values)).peak == 777


def test_tensors_with_nothing_to_measure():
    nothing = [torch.empty(0, 3), torch.arange(3), torch.ones(3, dtype=torch.bool), torch.ones(3, device="meta")]
    assert not sample_of(*nothing, torch.zeros(3).to_sparse(), torch.ones(3).to(torch.float8_e4m3fn)).modules


def test_only_exposed_dtypes_set_the_peak():
    assert measure(torch.full((3,), 1e6), torch.ones(3).half(), exposed=[torch.float16]).peak == 1
    assert not measure(torch.full((3,), 1e6), exposed=[torch.float16]).exposed
    assert not measure(torch.tensor(1e6)).exposed


def test_the_sample_visits_every_channel():
    values = torch.ones(256, 64)
    values[:, 0] = 1e-6
    assert measure(values).underflow_share == pytest.approx(1 / 64, abs=0.01)


def test_underflow():
    assert measure(noise(999).relu().half()).underflow_share == 0
    assert measure((noise(999) * 3e-8).half()).underflow_share == 1
    assert sample_of(noise(9), gradient=torch.zeros(9).half()).modules["m"].gradient.underflow_share == 1


@pytest.mark.parametrize(("size", "share"), [(1e-7, 0), (1e-12, 1)])
def test_unscaled_gradients_are_judged_at_the_scale_they_would_get(size, share):
    sample = sample_of(noise(9), gradient=torch.full((9,), size), scaled=False)
    assert sample.modules["m"].gradient.underflow_share == share


def test_exponents():
    counts = sample_of(torch.tensor([0, 1, -1.5, 2, 0.25])).exponents("m", gradient=False)
    assert {index + LOWEST_EXPONENT: count for index, count in enumerate(counts) if count} == {-2: 1, 0: 2, 1: 1}


@dataclass
class Output:
    value: torch.Tensor
    note: str = ""


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def watch(model, run):
    taps = RangeHooks(model, FLOATS)
    run()
    taps.remove()
    assert taps.error is None
    assert not any(module._forward_hooks for module in model.modules())
    return read(taps.recorder, taps.paths).modules


@pytest.mark.parametrize("wrap", [lambda x: (None, x.long(), [x]), lambda x: {"a": {"b": x}}, Output])
def test_structured_outputs(wrap):
    model = Apply(lambda x: wrap(x * 7))
    assert watch(model, lambda: model(torch.ones(3)))[""].activation.peak == 7


def test_an_in_place_op_hides_neither_output_nor_gradient():
    model = nn.Sequential(Apply(lambda x: x * 3), nn.ReLU(inplace=True))
    x = torch.tensor([-5.0, 1.0], requires_grad=True)
    found = watch(model, lambda: model(x).backward(torch.tensor([9.0, 2.0])))
    assert [(entry.activation.peak, entry.gradient.peak) for entry in found.values()] == [(15, 2), (3, 9)]


def test_values_belong_to_the_module_that_made_them():
    shared = Apply(lambda x: x * 3)
    model = nn.Sequential(nn.Sequential(shared, nn.Identity()), shared, nn.Flatten(0))
    found = watch(model, lambda: model(torch.ones(2, 2)))
    assert {path: entry.activation.peak for path, entry in found.items()} == {"0.0": 9}


def test_inference_mode_and_function_transforms():
    model = nn.Linear(2, 2)
    assert watch(model, torch.inference_mode()(lambda: model(torch.ones(2))))[""].gradient is None
    assert not watch(model, lambda: torch.vmap(torch.func.grad(lambda x: model(x).sum()))(torch.ones(3, 2)))


def test_a_copy_made_during_a_sample_is_not_watched():
    model = nn.Linear(2, 2)
    assert not watch(
        model, lambda: [twin(torch.ones(2)) for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))]
    )


def test_a_frozen_transformer_keeps_its_fused_kernel():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval())
    outputs = []
    with torch.no_grad():
        watch(model, lambda: outputs.append(model(noise(2, 5, 16))))
        assert torch.equal(outputs[0], model(noise(2, 5, 16)))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")  # torchmetrics copies its defaults.
def test_stays_on_the_device(monkeypatch):
    """Fake tensors raise on any read by the host, and on any mixing of devices."""
    cuda = torch.device("cuda", 0)
    # In a CPU build of torch, the method's binding asks for a real device. The op behind it does not.
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args: torch.ops.aten.copy_.default(*args))
    with FakeTensorMode():
        recorder = RangeRecorder(2, FLOATS)
        recorder.record(0, torch.ones(9, 99, device=cuda, dtype=torch.float16))
        recorder.record(1, torch.ones(9, 99, device=cuda))
        recorder.record(1, torch.ones(9, 99))
        metric = RangeMetric(2, cuda, Group().all_reduce)
        metric.update(*recorder.summarize(cuda))
        assert metric.compute().device == cuda
