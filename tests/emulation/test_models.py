import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("emulated")

RNNS = {
    "lstm": lambda: nn.LSTM(4, 6, num_layers=2, bidirectional=True),
    "gru": lambda: nn.GRU(4, 6),
    "tanh": lambda: nn.RNN(4, 6),
    "relu": lambda: nn.RNN(4, 6, nonlinearity="relu", bias=False),
}


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("weights", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("inputs", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("kind", RNNS)
def test_rnns_run_in_fp16_whatever_they_are_given(kind, inputs, weights, packed):
    rnn, x = RNNS[kind]().to(weights), torch.randn(5, 3, 4).to(inputs)
    reference = copy.deepcopy(rnn).half().float()
    prepare = (lambda x: pack_padded_sequence(x, [5, 3, 2])) if packed else (lambda x: x)
    with torch.autocast("cpu", torch.float16):
        got = floats(rnn(prepare(x)))
    want = floats(reference(prepare(x.half().float())))
    got[0].sum().backward()
    want[0].sum().backward()
    torch.testing.assert_close(got, [tensor.half() for tensor in want])
    torch.testing.assert_close(rnn.weight_hh_l0.grad, reference.weight_hh_l0.grad.half().to(weights))


def test_an_rnn_overflows_where_fp16_does():
    rnn = nn.RNN(1, 1, nonlinearity="relu", bias=False)
    for weight in rnn.parameters():
        nn.init.constant_(weight, 10.0)
    with torch.autocast("cpu", torch.float16):
        assert rnn(torch.ones(6, 1))[0].isfinite().flatten().tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells_follow_the_autocast_dtype(cell, half):
    cell, state = cell(4, 6), None
    with torch.autocast("cpu", half):
        for x in torch.randn(3, 2, 4):
            state = cell(x, state)
    assert {tensor.dtype for tensor in floats(state)} == {half}
    floats(state)[0].sum().backward()
    assert cell.weight_hh.grad.any()


def test_transformers_leave_their_fast_path_under_autocast_only(half, monkeypatch):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, False], [False, False, True]])
    with torch.autocast("cpu", half):
        slow = encoder(x, src_key_padding_mask=padding)
        with torch.no_grad():
            torch.testing.assert_close(encoder(x, src_key_padding_mask=padding), slow, rtol=0, atol=0.05)
    fused = []
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda x, *args: fused.append(x) or x)
    with torch.no_grad():
        with torch.autocast("cpu", half):
            encoder(x)
        assert not fused
        encoder(x)
        assert fused


class Net(nn.Module):
    """Touches every cast rule and the main widened kernels."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Tanh())
        self.mix = nn.Parameter(torch.randn(8, 8) / 3)
        self.norm = nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.norm(torch.einsum("bci,ij->bcj", self.stem(x), self.mix))
        y = self.attention(x, x, x)[0]
        z = torch.fft.irfft(torch.fft.rfft(y.half()))
        return y, y.softmax(-1), torch.addcmul(y, x, y), y.pow(2).sum(-1), z


def run(net, x, half, call=None):
    net.zero_grad()
    with torch.autocast("cpu", half):
        outputs = (net if call is None else call)(x)
    sum(output.float().square().mean() for output in outputs).backward()
    return outputs, [parameter.grad for parameter in net.parameters()]


quiet_complex = pytest.mark.filterwarnings("ignore:.*ComplexHalf")


@quiet_complex
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_modes_compute_the_same(mode, half):
    net, x = Net(), torch.randn(3, 2, 8)
    want, _ = run(net, x, half)
    assert [output.dtype for output in want] == [half, torch.float32, torch.float32, torch.float32, torch.float16]
    with mode(), torch.autocast("cpu", half):
        torch.testing.assert_close(net(x), want, rtol=0.05, atol=0.02)


@quiet_complex
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant, half):
    net, x = Net(), torch.randn(3, 2, 8, requires_grad=True)
    got = run(net, x, half, lambda x: checkpoint(net, x, use_reentrant=reentrant))
    torch.testing.assert_close(got, run(net, x, half), rtol=0, atol=0)


@quiet_complex
def test_double_backward_is_close_to_fp32():
    net, x = Net(), torch.randn(3, 2, 8, requires_grad=True)

    def penalty_gradient(autocast):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            (slope,) = torch.autograd.grad(net(x)[3].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), net.mix)[0]

    got, want = penalty_gradient(True), penalty_gradient(False)
    assert 0 < (got - want).norm() / want.norm() < 0.02


def test_per_sample_gradients():
    def loss(weight, x):
        with torch.autocast("cpu", torch.float16):
            return torch.mv(weight, x).pow(2).sum()

    weight, x = torch.randn(3, 4, requires_grad=True), torch.randn(2, 4)
    got = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weight, x)
    torch.testing.assert_close(got[1], torch.autograd.grad(loss(weight, x[1]), weight)[0])


@quiet_complex
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiles_to_one_graph(backend):
    torch.compiler.reset()
    net, x = Net(), torch.randn(3, 2, 8)
    got = run(net, x, torch.float16, torch.compile(net, backend=backend, fullgraph=True))
    torch.testing.assert_close(got, run(net, x, torch.float16), rtol=0.01, atol=0.01)


def test_dynamo_does_not_compile_the_kernels_themselves():
    torch.compiler.reset()
    graphs, x = [], torch.ones(2, 2)

    @torch.compiler.disable(recursive=False)
    def eager_part(x):
        return torch.mm(x, x).exp()

    with torch.autocast("cpu", torch.float16):
        torch.compile(lambda x: eager_part(x), backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert not graphs
