"""Faults before, inside and behind code that the dispatcher cannot see."""

import queue
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_amp_guard import AmpGuard, is_replaying
from tests.kernels import WIDTH, Amplify, Dequantized, Fused, OtherFused, Packed, Wrapped, load, stack

OVERFLOWS = 2e5


def train(build, *, steps=2, **options):
    """Return the model, the guard, and whether each step made an update."""
    torch.manual_seed(0)
    model, updates = build(), []
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1)

    def loss_of(batch):
        return (model(batch).float() - batch[:, :2]).square().mean()

    with AmpGuard(model, **{"init_scale": 64.0, "allow_bf16": False, **options}) as guard:
        for batch in torch.randn(steps, 16, WIDTH):
            updates.append(guard.backward(loss_of, batch, optimizer=optimizer).ok)
            optimizer.step()
            optimizer.zero_grad()
    return model, guard, updates


def behind_a_norm(*layers):
    return stack(nn.LayerNorm(WIDTH), *layers, gain=OVERFLOWS)


ELSEWHERE = {
    "straight into a kernel for any dtype": lambda: stack(Fused(), gain=OVERFLOWS),
    "straight into one that overwrites": lambda: stack(Fused(in_place=True), gain=OVERFLOWS),
    "a kernel reads a cast as fp16": lambda: behind_a_norm(Fused(dtype=torch.float16, casts=True)),
    "a kernel reads a matmul as fp16": lambda: behind_a_norm(nn.Linear(WIDTH, WIDTH), Fused(dtype=torch.float16)),
    "one kernel of each kind": lambda: stack(OtherFused(), nn.LayerNorm(WIDTH), Dequantized(), gain=OVERFLOWS),
    "an op refuses fp32": lambda: behind_a_norm(nn.Linear(WIDTH, WIDTH), Amplify(2.0)),
    "bytes in a subclass": lambda: behind_a_norm(Packed("subclass")),
    "bytes in a parameter": lambda: behind_a_norm(Packed("parameter")),
    "bytes in a buffer": lambda: behind_a_norm(Packed("buffer")),
    "a wrapper as a weight": lambda: behind_a_norm(Wrapped()),
    "a wrapper as a buffer": lambda: behind_a_norm(Wrapped("buffer")),
}


@pytest.mark.parametrize("case", ELSEWHERE)
def test_an_overflow_ahead_of_a_kernel_is_named_and_only_that_is_promoted(case):
    model, guard, updates = train(ELSEWHERE[case])
    assert [(each.module, each.cause, each.action) for each in guard.incidents] == [("0", "overflow", "promoted")]
    assert guard.incidents[0].error < 0.02
    assert (list(guard.plan), updates) == (["0"], [True, True])
    given, _, _ = train(ELSEWHERE[case], plan=["0"])
    torch.testing.assert_close(model[-1].weight, given[-1].weight, rtol=0, atol=1e-3)


class MixesDtypes(nn.Linear):
    def forward(self, hidden):
        return torch.lerp(super().forward(hidden), self.bias, 0.5)


def test_a_kernel_that_the_failed_step_did_not_reach_is_checked_too():
    _, guard, updates = train(lambda: stack(MixesDtypes(WIDTH, WIDTH), Dequantized()))
    assert [(each.module, each.cause, each.action) for each in guard.incidents] == [("1", "dtype", "promoted")]
    assert ("2" in guard.plan, updates) == (False, [True, True])


class ReadsItsGradientAsHalf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values * 2

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(2 * load(gradient.contiguous(), torch.float16)).to(gradient.dtype)


class ThroughDLPack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        raw = np.from_dlpack(values.detach().contiguous()).reshape(-1).view(np.float16)[: values.numel()]
        return torch.from_numpy(np.tanh(np.nan_to_num(raw))).view(values.shape).to(values.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class SideBranch(nn.Module):
    """Overflows in its own code, beside a faint branch through a function."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(WIDTH, WIDTH), function

    def forward(self, hidden):
        branch = self.linear(hidden)
        loud = (hidden.to(branch.dtype) * OVERFLOWS).float() / OVERFLOWS
        return loud + 0.03 * self.function.apply(branch)


@pytest.mark.parametrize("function", [ReadsItsGradientAsHalf, ThroughDLPack])
def test_no_repair_hands_fp32_to_a_kernel_that_misreads_it(function):
    _, guard, updates = train(lambda: stack(SideBranch(function)), steps=1)
    assert (updates, guard.incidents[0].cause, bool(guard.plan)) == ([False], "overflow", False)
    assert function.__name__ in str(guard.incidents[0])


class ThroughAnArray(nn.Module):
    def forward(self, hidden):
        hidden.detach().numpy()[:] *= -1
        return hidden


class TakesAPointer(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden) * (hidden.data_ptr() > 0) + hidden.detach().numpy().shape[0]


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it after any graph break.
def test_compiled_code_may_take_pointers():
    torch.compiler.reset()
    _, guard, updates = train(lambda: torch.compile(stack(TakesAPointer(WIDTH, WIDTH)), backend="eager"))
    assert (guard.incidents, updates) == ([], [True, True])


def test_a_subclass_still_finds_these_methods_in_its_table():
    table, answers = {torch.Tensor.numpy: "array", torch.Tensor.data_ptr: "pointer"}, set()

    class Tabled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert (function is torch.Tensor.numpy) == (table[function] == "array")
            return table[function]

    class Asks(nn.Linear):
        def forward(self, hidden):
            answers.update([hidden.as_subclass(Tabled).numpy(), hidden.as_subclass(Tabled).data_ptr()])
            return super().forward(hidden)

    _, guard, _ = train(lambda: stack(Asks(WIDTH, WIDTH)))
    assert (guard.incidents, answers) == ([], {"array", "pointer"})


def test_an_array_in_compiled_code_breaks_no_graph():
    class AddsAnArray(nn.Linear):
        def forward(self, batch):
            return super().forward(torch.from_numpy(batch.numpy() + 1))

    torch.compiler.reset()
    _, guard, updates = train(lambda: torch.compile(AddsAnArray(WIDTH, 2), backend="eager", fullgraph=True))
    assert (guard.incidents, updates) == ([], [True, True])


def test_an_overflow_inside_a_kernel_for_any_dtype_names_its_function():
    _, guard, updates = train(lambda: stack(Fused(OVERFLOWS)))
    (incident,) = guard.incidents
    assert (incident.module, incident.op, incident.cause) == ("1", "Times", "overflow")
    assert "kernels.py" in incident.source
    assert all(updates)


INSIDE = {
    "an op that refuses fp32": lambda: stack(Amplify(OVERFLOWS)),
    "a layer that unpacks to fp16": lambda: stack(Dequantized(step=4000.0), gain=10.0),
}


@pytest.mark.parametrize("case", INSIDE)
def test_an_overflow_in_code_for_16_bits_is_repaired_by_bf16(case):
    _, guard, updates = train(INSIDE[case], allow_bf16=True)
    assert [(each.module, each.cause, each.action) for each in guard.incidents] == [("1", "overflow", "bf16")]
    assert all(updates)


@pytest.mark.parametrize(
    ("build", "kernel", "allow_bf16"),
    [
        (lambda: stack(Amplify(OVERFLOWS)), "amplify", False),
        (lambda: stack(Dequantized(step=4000.0), gain=10.0), "a kernel", False),
        (lambda: stack(Fused(OVERFLOWS, torch.float16)), "Times", True),
        (lambda: stack(Fused(dtype=torch.float16), gain=OVERFLOWS), "Times", True),
    ],
)
def test_otherwise_the_incident_names_the_kernel_and_nothing_is_changed(build, kernel, allow_bf16):
    _, guard, updates = train(build, steps=1, allow_bf16=allow_bf16)
    (incident,) = guard.incidents
    assert (incident.cause, incident.action, updates) == ("overflow", "skipped", [False])
    assert any(line.startswith(f"{kernel} at ") and "cannot run in fp32" in line for line in incident.details)
    assert not guard.plan


@pytest.mark.parametrize(
    "layer", [lambda: Fused(in_place=True), lambda: Fused(dtype=torch.float16), Dequantized, Wrapped, ThroughAnArray]
)
def test_a_healthy_step_with_a_kernel_is_not_replayed(layer, monkeypatch):
    replayed = []
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda _, hidden: replayed.append(is_replaying()) or hidden)
    _, guard, updates = train(lambda: stack(layer(), nn.Linear(WIDTH, WIDTH)), steps=3)
    assert (guard.incidents, updates, replayed) == ([], [True] * 3, [False] * 3)
    assert "data_ptr" not in vars(torch.Tensor)


class HeadCounts(TorchDispatchMode):
    """Notes the dtype and the number of key heads of each attention kernel, where no rollback reaches."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in func.__name__:
            self.seen((args[0].dtype, args[1].size(1)))
        return func(*args, **kwargs or {})


def test_the_fp32_replay_gives_each_query_head_its_own_keys():
    seen = queue.SimpleQueue()

    class Grouped(nn.Linear):
        def forward(self, hidden):
            query = super().forward(hidden).view(1, -1, 4, 2).transpose(1, 2)
            with HeadCounts(seen.put):
                attended = F.scaled_dot_product_attention(query, query[:, :2], query[:, 2:], enable_gqa=True)
            return attended.transpose(1, 2).reshape(hidden.shape)

    _, guard, _ = train(lambda: behind_a_norm(Grouped(WIDTH, WIDTH)), steps=1)
    assert (list(guard.plan), guard.incidents[0].error < 0.02) == (["0"], True)
    assert {seen.get() for _ in range(seen.qsize())} == {(torch.float16, 2), (torch.float32, 4)}


class Noised(nn.Sequential):
    """About one batch in four is scaled beyond fp16's range."""

    def forward(self, batch):
        return super().forward(batch * torch.where(torch.rand(()) < 0.25, OVERFLOWS, 1.0))


def draws_more(graph, _):
    def run(*args):
        torch.rand(3)
        return graph(*args)

    return run


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("backend", [draws_more, "inductor"])
def test_a_fault_that_depends_on_a_compilers_own_draws_is_repaired(backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("inductor needs a C++ compiler")
    torch.compiler.reset()
    _, guard, updates = train(lambda: torch.compile(Noised(*stack()), backend=backend), steps=12)
    assert [(each.module, each.cause, each.action) for each in guard.incidents] == [("0", "overflow", "promoted")]
    assert all(updates)


def test_a_promotion_holds_in_a_compiled_backward_pass():
    class Loud(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch * OVERFLOWS)

    torch.compiler.reset()
    _, guard, updates = train(lambda: torch.compile(Loud(*stack()), backend="aot_eager"), plan=["0"])
    assert (guard.incidents, updates) == ([], [True, True])
