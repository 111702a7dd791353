"""A repair takes no more fp32, and no lower loss scale, than its fault needs."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_amp_guard import AmpGuard, Plan, cuda_numerics
from tests.front_ends import in_turn
from tests.models import Apply, Regressor, batches
from tests.repair.support import STEM


class Hooked(nn.Linear):
    """Mixes its gradient with an fp32 tensor during backward."""

    def __init__(self, how):
        super().__init__(16, 16)
        self.how, self.basis, self.total = how, torch.eye(16), torch.zeros(16, 16)
        if how == "module":
            self.register_full_backward_hook(Hooked.observe)

    def observe(self, _, gradients):
        self.seen = gradients[0] @ self.basis

    def project(self, gradient):
        return gradient @ self.basis

    def add_up(self, gradient):
        self.total.index_add_(0, torch.arange(16), gradient)

    def forward(self, x):
        output = super().forward(x)
        if self.how != "module":
            output.register_hook(getattr(self, self.how))
        return output


@in_turn("how", ["module", "project", "add_up"])
def test_a_dtype_error_in_a_backward_hook_gets_a_cast(front_end, how):
    run = front_end.train(Regressor(Hooked(how)), batches(4), {"init_scale": 128})  # The last step is a plain one.
    if front_end.name == "manual" and how != "add_up":
        assert not run.incidents  # As in stock, `manual_backward` runs under autocast, which casts a matmul.
        return
    assert (run.incident.action, run.incident.module, run.incident.phase) == ("widened", "middle", "backward")
    assert (run.plan, run.updates) == (Plan(), (4, 0))


def test_a_fault_beside_such_a_hook_is_promoted(front_end):
    run = front_end.train(Regressor(Hooked("module")), batches(2, hot=[0]), {"init_scale": 128})
    assert (run.plan, run.updates) == (STEM, (2, 0))


def one_step(model, loss_of, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with AmpGuard(model, **options) as guard:
        guard.backward(loss_of, torch.randn(8, 8), optimizer=optimizer)
    return guard


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_without_grad_mode_is_no_hook(reentrant):
    class Late(nn.Linear):
        def inner(self, x):
            with torch.no_grad():
                offset = x.masked_fill(x > 1e3, -1e9) if torch._C._current_autograd_node() else x * 1
            return super().forward(x + offset)

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=reentrant)

    model = nn.Sequential(nn.Linear(8, 8), Late(8, 8))
    guard = one_step(model, lambda x: model(x).float().square().mean(), init_scale=128)
    assert [(incident.module, incident.phase) for incident in guard.incidents] == [("1", "forward")]


def test_the_factors_of_a_derivative_do_not_hold_the_scale_down():
    torch.manual_seed(0)
    cube = Apply(lambda x: (100 * x).float().pow(3).clamp(-1, 1).to(x.dtype) * 1e-6 + x)
    model = nn.Sequential(nn.Linear(8, 8), cube, nn.Linear(8, 8), Apply(lambda x: x * 1e7 / 1e7))
    guard = one_step(model, lambda x: model(x).float().square().mean(), init_scale=4096, audit=False)
    assert guard.incidents[0].repaired
    assert "lowered" not in str(guard.incidents[0])


def fused(*tensors):
    if any(tensor.dtype != torch.float16 for tensor in tensors):
        raise TypeError("fp16 only")
    return sum(tensors).float()


def tower(*more):
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), *more)


@pytest.mark.parametrize("more", [(), (nn.Tanh(),)], ids=["linear", "activation"])
@pytest.mark.parametrize("hot", ["left", "right"])
def test_only_what_feeds_a_half_kernel_of_the_step_is_spared(hot, more):
    torch.manual_seed(0)
    model = nn.ModuleDict({"left": tower(nn.GELU()), "right": tower(*more)})
    model[hot][0].weight.data *= 1e5
    guard = one_step(model, lambda x: fused(model.left(x), model.right(x)).square().mean(), init_scale=128)
    assert guard.plan == Plan({f"{hot}.0": "fp32"})


WRITES = {
    "data": lambda a, b: a.data.add_(1),
    "view": lambda a, b: a[1].data.fill_(5),
    "assigned": lambda a, b: setattr(a, "data", a.data + 2),
    "overlapping": lambda a, b: (a[0].data.add_(1), b[1].data.add_(3)),
    "none": lambda a, b: None,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_a_promoted_modules_writes_reach_the_caller(name, mode):
    class Write(nn.Module):
        def forward(self, a, b, expanded):
            WRITES[name](a, b)
            self.alias.data[2] = 7  # The same memory, by another way.

    def values(plan):
        model = nn.Sequential(Write())
        with mode(), plan.apply(model), cuda_numerics(), torch.autocast("cpu", torch.float16):
            model[0].alias = state = torch.zeros(3, dtype=torch.float16)
            model[0](part := state[:2], state[:2], state[:1].expand(4))
        return part.tolist(), state[2].item()

    assert values(Plan({"0": "fp32"})) == values(Plan())


def test_a_step_that_raises_ahead_of_its_backward_pass_keeps_its_loss_scale(front_end):
    class Checking(Regressor):
        def training_step(self, batch, batch_idx):
            output = self(batch[0]).tanh()
            if not output.isfinite().all():
                raise ValueError("not finite")
            return (output.float() * 1e-5 * 1e5).square().mean()  # Only gradients in fp32 are large.

    run = front_end.train(Checking(), batches(4, hot=[3]), {"init_scale": 1024})
    assert (run.plan, run.scale) == (STEM, 1024)
