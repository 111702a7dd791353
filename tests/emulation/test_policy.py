"""The oracle is torch's own CUDA autocast, which decides dtypes for fake CUDA tensors without a GPU."""

import contextlib
import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_amp_guard._emulation import cuda_numerics
from lightning_amp_guard._emulation.casting import POLICY
from lightning_amp_guard._emulation.overrides import find_op, ops_with_kernel
from tests.emulation.policy_samples import IMAGE, LABELS, SAMPLES, VOLUME, M, materialize

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore:.*ComplexHalf")

CUDA_OPS = ops_with_kernel("AutocastCUDA")
NEWER = {"linalg_matrix_sqrth"}  # Since torch 2.14.
NO_CPU_KERNEL = {name for name in POLICY if name.startswith(("cudnn_", "_thnn_", "_scaled_dot_product_flash"))}


@pytest.fixture(scope="module", autouse=True)
def _emulated():
    with cuda_numerics():
        yield


@contextlib.contextmanager
def autocast(device, dtype):
    # torch.autocast("cuda") turns itself off when there is no GPU.
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_enabled(device, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


class Arrived(Exception):
    pass


class StopAt(TorchDispatchMode):
    """Ends the call when `op` gets past autocast, with the dtypes that it then has."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket is self.op.overloadpacket:
            leaves = [getattr(leaf, "dtype", leaf) for leaf in tree_leaves((args, kwargs))]
            raise Arrived(op, [leaf for leaf in leaves if isinstance(leaf, torch.dtype)])
        return op(*args, **(kwargs or {}))


def decision(device, half, name, sample, dtypes, **kwargs):
    """What autocast hands on for one call: the overload and its dtypes, or the start of its error."""
    op = find_op(name)
    # In inference mode composite ops reach a dispatch mode whole, so no device's kernel blurs the comparison.
    with FakeTensorMode(), torch.inference_mode():
        args = materialize(sample, itertools.chain(dtypes, itertools.repeat(dtypes[-1])), device)
        with autocast(device, half), StopAt(op), pytest.raises((Arrived, RuntimeError)) as raised:
            op(*args, **kwargs)
    return raised.value.args if raised.type is Arrived else str(raised.value)[:50]


def test_the_table_lists_every_op_that_cuda_autocast_handles():
    # Builds with cuDNN or MIOpen add their RNN op, which has no CPU counterpart to list.
    missing = CUDA_OPS - POLICY.keys() - {"_cudnn_rnn", "miopen_rnn"}
    # Older versions also list overloads for named tensors, which forward to the ones in the table.
    assert not {name for name in missing if "name" not in name.partition(".")[2].lower()}
    assert SAMPLES.keys() == POLICY.keys()


@pytest.mark.parametrize("name", [name for name in POLICY if name not in NEWER or find_op(name) is not None])
def test_each_op_is_cast_as_on_cuda(name, half):
    other_half = torch.bfloat16 if half == torch.float16 else torch.float16
    for dtypes in (
        [half],
        [torch.float32],
        [half, torch.float32],
        [torch.float32, other_half],
        [other_half],
        [torch.float64, half],
        [torch.int64],
    ):
        call = (half, name, SAMPLES[name], dtypes)
        assert decision("cpu", *call) == decision("cuda", *call), dtypes


@pytest.mark.parametrize("name", sorted((CUDA_OPS & POLICY.keys()) - NO_CPU_KERNEL - {"binary_cross_entropy"}))
def test_each_op_runs_on_real_tensors_and_has_gradients(name, half):
    args = materialize(SAMPLES[name], itertools.repeat(half), "cpu")
    first = next(leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)).requires_grad_()
    with torch.autocast("cpu", half):
        output = tree_leaves(find_op(name)(*args))[0]
    output.sum().backward()
    assert first.grad.dtype == half


def test_a_dtype_that_the_caller_chose_is_kept(half):
    for call, kwargs in (
        ((half, "sum", (M,), [half]), {"dtype": half}),
        ((half, "softmax.int", (M, 0, half), [half]), {}),
    ):
        assert decision("cpu", *call, **kwargs) == decision("cuda", *call, **kwargs)


ONLY_CPU_AUTOCAST_CASTS = {
    "cat": ([M, M],),
    "stack": ([M, M],),
    "index_copy": (M, 0, LABELS, M),
    "avg_pool3d": (VOLUME, [2, 2, 2]),
    "max_pool3d": (VOLUME, [2, 2, 2]),
    "reflection_pad2d": (IMAGE, [1, 1, 1, 1]),
    "cross_entropy_loss": (M, LABELS),
    "linalg_inv": (M,),
    "trace": (M,),
}


@pytest.mark.parametrize("name", ONLY_CPU_AUTOCAST_CASTS)
def test_ops_that_only_cpu_autocast_casts_are_left_alone(name, half):
    call = (half, name, ONLY_CPU_AUTOCAST_CASTS[name], [half, torch.float32])
    assert decision("cpu", *call) == decision("cuda", *call)


def test_every_op_outside_the_table_falls_through():
    for name in ops_with_kernel("AutocastCPU") - CUDA_OPS:
        assert torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(f"aten::{name}", "AutocastCPU"), name


def test_binary_cross_entropy_is_refused_only_under_autocast(half):
    probabilities = torch.full((3,), 0.5)
    with torch.autocast("cpu", half):
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            torch.nn.BCELoss()(probabilities, probabilities)
        with torch.autocast("cpu", enabled=False):
            assert torch.nn.BCELoss()(probabilities, probabilities).isfinite()


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("use", [torch.mm, lambda a, b: torch.einsum("ij,jk->ik", a, b)], ids=["mm", "einsum"])
def test_uses_of_a_weight_share_one_cast_and_add_their_gradients_in_half(use, cache):
    weight, x = torch.ones(1, 1, requires_grad=True), torch.full((1, 1), 40000.0)
    with torch.autocast("cpu", torch.float16, cache_enabled=cache):
        loss = torch.mm(x, weight).float() + use(x, weight).float()
    loss.backward()
    assert weight.grad.item() == (float("inf") if cache else 80000)


def test_a_cached_cast_lasts_until_autocast_exits():
    weight = torch.ones(1, 1, requires_grad=True)
    for expected in (1, 2):
        with torch.autocast("cpu", torch.float16):
            assert torch.mv(weight, torch.ones(1)).item() == expected
            weight.data += 1
            assert torch.mv(weight, torch.ones(1)).item() == expected
