"""A plan on a model that is shipped: in 16 bits, partly so, converted later, or exported."""

import contextlib
import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from lightning_amp_guard import Plan, cuda_numerics

FP16, FP32 = torch.float16, torch.float32
PLAN = Plan({"loud": FP32})
X = 50 * torch.randn(6, 8, generator=torch.Generator().manual_seed(0))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 8)

    def forward(self, x):
        return self.gru(x / 1e6)[0]


class Net(nn.Module):
    """`loud` overflows fp16, and `after` brings its values back."""

    def __init__(self, after=lambda: nn.LayerNorm(8)):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.loud, self.after, self.head = nn.Linear(8, 8), nn.Linear(8, 8), after(), nn.Linear(8, 3)
        self.loud.weight.data *= 2e4
        self.eval()

    def forward(self, x):
        return self.head(self.after(self.loud(self.stem(x))))


def assert_near(got, wanted):
    assert (got.float() - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("numerics", [contextlib.nullcontext, cuda_numerics])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("after", [lambda: nn.LayerNorm(8), lambda: nn.GroupNorm(2, 8), Recurrent])
@pytest.mark.parametrize("plan", [PLAN, Plan({"": FP32, "stem": FP16, "head": FP16})])
def test_half_before_or_after_the_plan(plan, after, autocast, numerics):
    first, second, wanted = Net(after).half(), Net(after), Net(after)(X)
    with plan.apply(first), plan.apply(second), numerics(), torch.autocast("cpu", FP16, enabled=autocast):
        output = first(X.half())
        assert_near(output, wanted)
        first.load_state_dict(second.state_dict())  # Only the early cast has rounded the promoted weights.
        assert torch.equal(second.half()(X.half()), first(X.half()))
        assert autocast or output.dtype == FP16
    torch.testing.assert_close(second.state_dict(), Net(after).half().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("convert", [nn.Module.half, nn.Module.bfloat16, lambda model: model.to("cpu", FP16)])
def test_a_later_cast_does_not_round_what_is_promoted(convert):
    model, wanted = Net(lambda: nn.BatchNorm1d(8)), Net(lambda: nn.BatchNorm1d(8))
    model.after.running_var.fill_(1e6 + 1)
    Plan(["loud", "after"]).apply(model)
    convert(model)
    assert torch.equal(model.loud.weight, wanted.loud.weight)
    assert model.after.running_var.eq(1e6 + 1).all()
    assert model.stem.weight.element_size() == 2


def test_a_process_that_ends_with_a_plan_applied_prints_nothing():
    code = "import torch, lightning_amp_guard as g; applied = g.Plan(['']).apply(torch.nn.Linear(2, 2))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_converted_on_its_own(clone):
    PLAN.apply(model := Net())
    assert_near(clone(model).half()(X.half()), Net()(X))
    assert torch.equal(model(X), Net()(X))


class Careful(nn.Module):
    """Its author keeps two layers and a product in fp32, all beyond the range of fp16."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.one, self.two = nn.Linear(8, 8).half(), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.two(self.one(1e4 * self.stem(x).float()))
        return x @ x.T


@pytest.mark.parametrize("paths", [["one"], ["one", "two"], ["stem"]])
def test_what_the_author_keeps_in_fp32_stays_there(paths):
    wanted = Careful()(X.half())
    Plan(dict.fromkeys(paths, FP32)).apply(model := Careful())
    assert_near(model(X.half()), wanted)


def test_an_output_that_fp16_cannot_hold_stays_in_fp32():
    model = Net(nn.Identity)
    model.head = nn.Identity()
    wanted = model(X)
    PLAN.apply(model.half())
    assert_near(model(X.half()), wanted)


@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_export(dtype):
    PLAN.apply(model := Net())
    exported = torch.export.export(model.to(dtype), (X.to(dtype),))
    assert_near(exported.module()(X.to(dtype)), Net()(X))


class UnderAutocast(Net):
    def forward(self, x):
        with torch.autocast("cpu", FP16):
            return super().forward(x)


def test_export_with_autocast():
    PLAN.apply(model := UnderAutocast())
    output = torch.export.export(model, (X,)).module()(X)
    assert output.dtype == FP16
    assert_near(output, Net()(X))


def test_compile():
    PLAN.apply(model := Net().half())
    assert_near(torch.compile(model, backend="eager", fullgraph=True)(X.half()), Net()(X))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "dtype"), [(Net, FP16), (UnderAutocast, FP32)])
def test_onnx(kind, dtype):
    pytest.importorskip("onnxscript")
    reference = pytest.importorskip("onnx.reference")
    PLAN.apply(model := kind().to(dtype))
    program = torch.onnx.export(model, (X.to(dtype),), input_names=["x"], verbose=False)
    (output,) = reference.ReferenceEvaluator(program.model_proto).run(None, {"x": X.to(dtype).numpy()})
    assert_near(torch.from_numpy(output), Net()(X))
