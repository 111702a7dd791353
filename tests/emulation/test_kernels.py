import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = [pytest.mark.usefixtures("emulated"), pytest.mark.filterwarnings("ignore:.*ComplexHalf")]

REPEATED = torch.arange(3000) % 2

ROUNDED_ONCE = {
    "mm": (torch.mm, [(5, 64), (64, 7)]),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), [(7,), (5, 64), (64, 7)]),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b), [(5, 7), (5, 64), (64, 7)]),
    "bmm": (torch.bmm, [(2, 5, 64), (2, 64, 7)]),
    "baddbmm": (torch.baddbmm, [(2, 5, 7), (2, 5, 64), (2, 64, 7)]),
    "mv": (torch.mv, [(5, 64), (64,)]),
    "dot": (torch.dot, [(64,), (64,)]),
    "conv1d": (F.conv1d, [(2, 4, 9), (3, 4, 3)]),
    "conv2d": (F.conv2d, [(2, 4, 9, 9), (3, 4, 3, 3), (3,)]),
    "conv_transpose3d": (F.conv_transpose3d, [(2, 4, 3, 3, 3), (4, 3, 2, 2, 2), (3,)]),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 2), [(1, 2, 4, 4, 4)]),
    "antialias": (lambda x: F.interpolate(x, size=3, mode="bilinear", antialias=True), [(1, 2, 8, 8)]),
    "grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), [(1, 2, 8, 8), (1, 4, 4, 2)]),
    "embedding": (lambda table: F.embedding(REPEATED, table), [(2, 4)]),
    "instance_norm": (F.instance_norm, [(2, 3, 16)]),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), [(8, 3, 4), (3,), (3,)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (16,), w, b), [(4, 16), (16,), (16,)]),
}


@pytest.mark.parametrize("name", ROUNDED_ONCE)
def test_results_and_gradients_are_the_fp32_ones_rounded_once(name, half):
    function, shapes = ROUNDED_ONCE[name]
    narrow = [torch.randn(shape).to(half).requires_grad_() for shape in shapes]
    wide = [tensor.detach().float().requires_grad_() for tensor in narrow]
    got, want = function(*narrow), function(*wide)
    upstream = torch.randn_like(got)
    got.backward(upstream)
    want.backward(upstream.float())
    assert torch.equal(got, want.to(half))
    for a, b in zip(narrow, wide, strict=True):
        assert torch.equal(a.grad, b.grad.to(half))


def test_out_forms_round_once_and_resize(half):
    a, b, out = torch.randn(5, 64).to(half), torch.randn(64, 7).to(half), torch.empty(0, dtype=half)
    assert torch.mm(a, b, out=out) is out
    assert torch.equal(out, (a.float() @ b.float()).to(half))


def test_mixed_dtypes_and_bad_shapes_still_raise():
    narrow, wide = torch.ones(2, 2, dtype=torch.float16), torch.ones(2, 2)
    for call in (
        lambda: narrow @ wide,
        lambda: narrow @ narrow.bfloat16(),
        lambda: wide.addmm_(narrow, narrow),
        lambda: narrow[:1].addmm_(narrow, narrow),
        lambda: torch.mm(narrow, narrow, out=wide),
        lambda: F.conv1d(narrow[None], wide[None]),
    ):
        with pytest.raises(RuntimeError):
            call()


@pytest.mark.parametrize("masked", [False, True])
def test_attention_keeps_its_logits_in_fp32(masked):
    q, k, v = ((scale * torch.randn(1, 2, 6, 8)).half().requires_grad_() for scale in (300, 300, 1))
    mask = torch.ones(6, 6, dtype=torch.bool).tril() if masked else None
    got = F.scaled_dot_product_attention(q, k, v, mask)
    assert torch.equal(got, F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask).half())
    got.sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (q, k, v))


def test_cross_entropy_takes_more_classes_than_fp16_can_count():
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(torch.zeros(1, 100_000, dtype=torch.float16), torch.tensor([0]))
    assert loss.item() == pytest.approx(11.513, abs=0.01)


def test_channels_last_batch_norm_sums_its_gradients_in_fp32():
    norm = nn.BatchNorm2d(16)
    x = (500 * torch.randn(8, 16, 16, 16)).half().contiguous(memory_format=torch.channels_last).requires_grad_()
    norm(x).backward(x.detach() / 10)
    assert x.grad.isfinite().all()
    assert norm.weight.grad.isfinite().all()


def test_half_batch_norm_updates_its_running_statistics(half):
    narrow, wide, x = nn.BatchNorm1d(3).to(half), nn.BatchNorm1d(3), torch.randn(8, 3).to(half)
    narrow(x), wide(x.float())
    assert torch.equal(narrow.running_var, wide.running_var.to(half))
    assert narrow.eval()(x).dtype == half


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.GroupNorm(2, 4)], ids=["layer", "group"])
def test_layer_and_group_norm_refuse_mixed_dtypes_outside_autocast(norm):
    with pytest.raises(RuntimeError, match="expected scalar type Half but found Float"):
        norm(torch.ones(3, 4, dtype=torch.float16))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.overloadpacket.__name__, {a.dtype for a in args if isinstance(a, torch.Tensor)}))
        return op(*args, **(kwargs or {}))


def test_dispatch_modes_see_half_tensors_and_no_widening(half):
    x, kernel, weight = (torch.randn(s).to(half).requires_grad_() for s in ((2, 3, 4), (3, 3, 4), (3, 3)))
    with Recorder() as outer, Recorder() as inner:
        y = F.linear(F.conv1d(x, kernel).flatten(1), weight, weight[0])
        y.backward(torch.ones_like(y))
    for calls in (outer.calls, inner.calls):
        assert {"convolution", "addmm", "mm", "convolution_backward"} <= {name for name, _ in calls}
        assert all(name != "_to_copy" and dtypes <= {half} for name, dtypes in calls)


@pytest.mark.parametrize("rank", ["", "2", "n"])
@pytest.mark.parametrize("family", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_fp16_ffts_need_powers_of_two(family, rank):
    transform = getattr(torch.fft, family + rank)
    # These two take half a spectrum: 5 values stand for a signal of 8.
    extra = family in ("irfft", "hfft")
    x = torch.randn(2, 4 + extra).half()
    got, want = transform(x), transform(x.float())
    assert got.dtype == (torch.float16 if extra else torch.complex32)
    torch.testing.assert_close(got.to(want.dtype), want, rtol=1e-3, atol=1e-3)
    with pytest.raises(RuntimeError, match=r"powers of two.*6\]"):
        transform(torch.ones(2, 4 if extra else 6).half())
    with pytest.raises(RuntimeError, match="BFloat16"):
        transform(x.bfloat16())


def test_fft_lengths_follow_the_arguments():
    x = torch.randn(3, 6).half()
    with torch.inference_mode():
        assert torch.fft.rfft(x, n=8).shape == (3, 5)
    assert torch.fft.fftn(x, s=(4,)).shape == (3, 4)
    with pytest.raises(RuntimeError, match=r"\[3\]"):
        torch.fft.rfft(x, dim=0)


def test_an_fft_stays_in_fp16_under_autocast_and_has_gradients():
    x = torch.randn(2, 16).half().requires_grad_()
    with torch.autocast("cpu", torch.float16):
        y = torch.fft.irfft(torch.fft.rfft(x))
        assert torch.stft(x, 8, window=torch.ones(8).half(), return_complex=True).dtype == torch.complex32
    y.backward(torch.ones_like(y))
    torch.testing.assert_close(y, x, rtol=0, atol=5e-3)
    torch.testing.assert_close(x.grad, torch.ones_like(x))


def test_a_gradient_in_bf16_cannot_be_unscaled():
    weight, scaler = nn.Parameter(torch.ones(2, dtype=torch.bfloat16)), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    with pytest.raises(NotImplementedError, match="BFloat16"):
        scaler.unscale_(torch.optim.SGD([weight]))
