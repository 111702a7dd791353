"""What the guard calls fp32 has all of fp32's bits, whatever torch's TF32 switches say."""

import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_amp_guard import GuardedPrecision, Plan
from tests.models import only_incident


@pytest.fixture(autouse=True)
def _tf32_everywhere(gpu):
    gpu.require_ampere()
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


class SquaredDistances(nn.Module):
    """Expands the square, as k-means does, so that far from the origin the leading digits cancel."""

    def __init__(self, product):
        super().__init__()
        self.product = product
        self.centres = nn.Parameter(400 + torch.randn(64, 64))

    def forward(self, points):
        lengths = (points * points).sum(1, keepdim=True) + (self.centres * self.centres).sum(1)
        return lengths - 2 * self.product(points, self.centres)


PRODUCTS = {"matmul": F.linear, "convolution": lambda x, w: F.conv1d(x.T[None], w[..., None])[0].T}


class Clusters(L.LightningModule):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def training_step(self, points, batch_idx):
        return (self.layer(points).float() / 100).square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.gradient = next(self.parameters()).grad.cpu()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def error_of(got, wanted):
    return float((got.cpu() - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_repair_that_needs_every_bit_gets_them_and_claims_its_true_error(gpu, product):
    model, points = Clusters(SquaredDistances(PRODUCTS[product])), 400 + torch.randn(64, 64)
    (exact,) = torch.autograd.grad(model.double().training_step(points.double(), 0), model.layer.centres)
    incident = only_incident(gpu.fit(model.float(), [points], GuardedPrecision(init_scale=1.0)))
    assert incident.plan.strict == {"layer"}
    assert "TF32 is off in layer" in str(incident)
    assert "cast" not in str(incident)
    assert incident.error < 0.01
    assert error_of(model.gradient, exact) < 0.01
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_a_repair_that_needs_only_range_keeps_tf32_and_claims_its_true_error(gpu):
    model, points = Clusters(nn.Linear(64, 64)), 1e5 * torch.randn(64, 64)
    (exact,) = torch.autograd.grad(model.double().training_step(points.double(), 0), model.layer.weight)
    incident = only_incident(gpu.fit(model.float(), [points], GuardedPrecision(init_scale=1.0)))
    assert (dict(incident.plan), incident.plan.strict) == ({"layer": torch.float32}, set())
    assert incident.error > 1e-5
    assert incident.error == pytest.approx(error_of(model.gradient, exact), rel=0.05)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.saved_tensors[0], None


class Aside(nn.Linear):
    """Its result is left in an attribute, as auxiliary losses are."""

    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=True):  # This reads the older switches, and turns TF32 on.
            self.result = self.product(x, self.weight).tanh_()


@pytest.mark.parametrize("product", [*PRODUCTS.values(), Product.apply], ids=[*PRODUCTS, "function"])
@pytest.mark.parametrize("order", [1, 2])
def test_a_strict_module_has_tf32_off_in_backward_and_its_neighbours_do_not(device, product, order):
    layer, inputs = Aside(64, 64), torch.randn(64, 64)
    layer.product = product

    def gradient(x):
        layer(x.requires_grad_())
        result = layer.result.clone()
        for _ in range(order):
            (result,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        return result.detach()

    layer.double()
    exact = gradient(inputs.double())
    layer.to(device, torch.float32)
    with Plan({"": "float32-strict"}).apply(layer):
        assert error_of(gradient(inputs.to(device)), exact) < 1e-5
    assert error_of(gradient(inputs.to(device)), exact) > 1e-4


def test_a_backward_pass_that_raises_leaves_tf32_as_it_was(device):
    layer, x = nn.Linear(64, 64).to(device), torch.randn(64, 64, device=device, requires_grad=True)
    before = x @ x
    with Plan({"": "float32-strict"}).apply(layer):
        loss = layer(x).sum()
    with torch.no_grad():
        layer.weight.add_(1)
    with contextlib.suppress(RuntimeError):
        loss.backward()
    assert x.grad is None
    assert torch.equal(x @ x, before)


SETTINGS = """
import json, torch
from lightning_amp_guard._ops.tf32 import _SWITCHES, _tf32_off
from lightning_amp_guard._utils.torch_private import get_fp32_precision as _get
backends = torch.backends

def attempt(read):
    try:
        return read()
    except RuntimeError:
        return "mixed"

def state():
    older = [torch.get_float32_matmul_precision, torch._C._get_cublas_allow_tf32, torch._C._get_cudnn_allow_tf32]
    seen, root = list(map(attempt, older)), backends.fp32_precision
    for backends.fp32_precision in "ieee", "tf32", root:  # This shows which of them inherit.
        seen += [_get(*switch) for switch in _SWITCHES]
    return seen

for setting in [
    "",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); backends.cudnn.allow_tf32 = False",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'; backends.cudnn.rnn.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
]:
    exec(setting)
    before = state()
    with _tf32_off.applied():
        inside = {_get(*switch) for switch in _SWITCHES}, torch._C._get_cublas_allow_tf32()
    print(json.dumps([setting, inside == ({"ieee"}, False), state() == before]))
"""


@pytest.mark.standin
def test_old_and_new_switches_come_back_exactly(pytestconfig):
    """In a process of its own, since torch's defaults cannot be set again."""
    command = [sys.executable, "-c", SETTINGS]
    lines = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath).splitlines()
    assert [json.loads(line)[1:] for line in lines] == [[True, True]] * 7, lines


SUMS = PRODUCTS | {"addbmm": lambda x, w: torch.addbmm(x[0] * 0, x[None], w.T[None])}


@pytest.mark.parametrize("product", SUMS)
def test_an_audit_sees_what_tf32_would_round_as_fp16_does(gpu, product):
    class Differences(nn.Linear):
        def forward(self, points):
            matrix = torch.eye(64, device=points.device)
            return SUMS[product](super().forward(points) + 3000, matrix - matrix.roll(1, 0))

    torch.manual_seed(0)
    model = Clusters(nn.Sequential(Differences(64, 64), nn.Linear(64, 64)))
    trainer = gpu.fit(model, [torch.randn(64, 64)], GuardedPrecision(init_scale=256, allow_bf16=False))
    assert (only_incident(trainer).cause, only_incident(trainer).module) == ("rounding", "layer.0")


def test_an_audit_leaves_the_switches_alone_while_another_thread_runs_the_users_code(gpu):
    def poll():
        while not done.wait(1e-5):
            seen.add(torch.backends.cuda.matmul.fp32_precision)

    seen, done = set(), threading.Event()
    model = Clusters(nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))))
    with ThreadPoolExecutor() as pool:
        polling = pool.submit(poll)
        try:
            gpu.fit(model, [torch.randn(64, 64)], GuardedPrecision(init_scale=256))
        finally:
            done.set()
    polling.result()
    assert seen == {"tf32"}
