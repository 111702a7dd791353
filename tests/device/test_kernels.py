"""Kernels that only a GPU has: some take nothing but 16 bits, and some draw from a generator of their own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from lightning_amp_guard import GuardedPrecision
from tests.device.support import Stack, assert_quiet, conv_net
from tests.models import Apply, assert_identical, count_updates, only_incident

# Asked for fp32, torch explains why each kernel declined before it raises.
pytestmark = pytest.mark.filterwarnings("ignore:.*(kernel not used|runtime disabled|Expected query, key and value)")

WIDTH = 16


def forcing(backend, dropout=0.0):
    def attend(*qkv):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*qkv, dropout_p=dropout)

    return attend


@torch.library.custom_op("device_tests::gate", mutates_args=())
def gate(values: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """Plays a kernel from another library."""
    if values.dtype == torch.float32:
        raise RuntimeError("only fp16 and bf16 are supported")
    return values * gates.tanh()


gate.register_autograd(
    lambda ctx, g: (gate(g, ctx.saved_tensors[1]), g * ctx.saved_tensors[0] * (1 - ctx.saved_tensors[1].tanh() ** 2)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def checking_first(query, key, value):
    """As the wrappers of attention libraries do."""
    assert query.dtype in (torch.float16, torch.bfloat16)
    return F.scaled_dot_product_attention(query, key, value)


KERNELS = {
    "torch's choice": F.scaled_dot_product_attention,
    "torch's choice, dropout": lambda *qkv: scaled_dot_product_attention(*qkv, dropout_p=0.2),
    "flash": forcing(SDPBackend.FLASH_ATTENTION),
    "flash, dropout": forcing(SDPBackend.FLASH_ATTENTION, 0.2),
    "cudnn": forcing(SDPBackend.CUDNN_ATTENTION),
    "cudnn, dropout": forcing(SDPBackend.CUDNN_ATTENTION, 0.25),
    "custom op": lambda query, key, value: gate(value, query + key),
    "assert on the dtype": checking_first,
}


class Attention(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, states):
        return states + self.out(self.kernel(*self.qkv(states).chunk(3, -1)))


@pytest.fixture(params=KERNELS)
def kernel(request, gpu):
    gpu.require_ampere()
    return KERNELS[request.param]


def encoder(kernel, *more):
    torch.manual_seed(0)
    return Stack(Attention(kernel), Attention(kernel), *more)


def sequences(steps):
    return list(2 * torch.randn(steps, 2, 2, 16, WIDTH, generator=torch.Generator().manual_seed(0)))


def test_a_healthy_run_raises_no_alarm_and_equals_stock(gpu, kernel):
    stock = gpu.fit(encoder(kernel), sequences(3), gpu.stock()).model.state_dict(), gpu.rng_state()
    trainer = gpu.fit(encoder(kernel), sequences(3))
    assert_quiet(trainer, 3)
    assert_identical(gpu.rng_state(), stock[1])
    # On hardware, the backward pass of attention adds in an order that differs from run to run.
    torch.testing.assert_close(trainer.model.state_dict(), stock[0], rtol=0, atol=1e-5 if gpu.is_real else 0)


def test_an_overflow_beside_the_kernel_is_repaired(gpu, kernel):
    model = encoder(kernel)
    nn.init.normal_(model.layers[1].out.weight, std=3e5)
    trainer = gpu.fit(model, sequences(2), GuardedPrecision(allow_bf16=False))
    incident = only_incident(trainer)
    assert (incident.cause, incident.module, incident.action) == ("overflow", "layers.1.out", "promoted")
    assert count_updates(trainer) == [(2, 0)]


def test_the_redo_goes_through_where_dropout_needs_a_far_lower_scale_than_the_replays_did(gpu):
    """Replays compare without attention's dropout. With it, a first token can lose all that it attends to."""
    gpu.require_ampere()
    model = encoder(lambda *qkv: scaled_dot_product_attention(*qkv, dropout_p=0.2, is_causal=True))
    nn.init.normal_(model.layers[1].out.weight, std=3e5)
    trainer = gpu.fit(model, sequences(1), GuardedPrecision(allow_bf16=False))
    assert "redid the step" in str(only_incident(trainer))
    assert count_updates(trainer) == [(1, 0)]


def test_a_silent_fault_after_the_kernel_is_found(gpu, kernel):
    model = encoder(kernel, nn.Linear(WIDTH, WIDTH), Apply(lambda x: (x + 8192) - 8192))
    incident = only_incident(gpu.fit(model, sequences(2), GuardedPrecision(init_scale=1024, allow_bf16=False)))
    assert (incident.cause, incident.module, incident.action) == ("rounding", "layers.3", "promoted")


def test_bad_data_is_not_blamed_on_the_kernel(gpu, kernel):
    batches = sequences(2)
    batches[1][0, 0, 0, 0] = torch.nan
    incident = only_incident(gpu.fit(encoder(kernel), batches))
    assert (incident.cause, incident.action) == ("data", "skipped")


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_recurrent_layers_equals_stock(gpu, layer):
    def weights_after(plugin):
        torch.manual_seed(0)
        model = Stack(layer(4, 8, num_layers=2, dropout=0.4), Apply(lambda result: result[0]))
        gpu.fit(model, list(torch.randn(5, 3, 4, 4)), plugin)
        return model.state_dict(), gpu.rng_state()

    assert_identical(weights_after(GuardedPrecision()), weights_after(gpu.stock()))


def test_the_search_for_a_loss_scale_replays_nothing_behind_cudnns_batch_norm(gpu):
    trainer = gpu.fit(conv_net(4, 8), list(torch.randn(12, 4, 3, 8, 8)), GuardedPrecision(init_scale=2.0**26))
    assert_quiet(trainer, 12)
    assert min(count_updates(trainer)[0]) > 0


# An offset of 3000 rounds away most of a signal, which shows only once the offset is gone again.
AROUND_A_KERNEL = {
    "dropout": lambda x: F.dropout((x + 3000).float() - 3000, 0.1),
    "softmax": lambda x: (x + 3000).softmax(-1),
    "log_softmax": lambda x: (x + 3000).log_softmax(-1),
    "rms_norm": lambda x: 3000 * (F.rms_norm((x + 3000).float(), [WIDTH]) - 1),
}


def assert_rounding_is_repaired(gpu, function, **options):
    torch.manual_seed(0)
    model = Stack(nn.Linear(WIDTH, WIDTH), Apply(function), nn.Linear(WIDTH, WIDTH))
    incident = only_incident(gpu.fit(model, sequences(1), GuardedPrecision(**options)))
    assert (incident.cause, incident.module, incident.action) == ("rounding", "layers.1", "promoted")


@pytest.mark.parametrize("name", AROUND_A_KERNEL)
def test_an_audit_follows_an_error_through_a_kernel_that_only_a_gpu_has(gpu, name):
    assert_rounding_is_repaired(gpu, AROUND_A_KERNEL[name], init_scale=256, allow_bf16=False)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_an_audit_sees_rounding_that_fused_attention_magnifies(gpu, backend, is_causal):
    gpu.require_ampere()
    with sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        assert_rounding_is_repaired(
            gpu,
            lambda x: scaled_dot_product_attention(x, x + 3000, x, is_causal=is_causal),
            dtype="bf16",
            allow_bf16=True,
        )


def test_the_dropout_of_unfused_attention_is_not_blamed_for_a_fault_behind_it(gpu):
    torch.manual_seed(0)
    layers = Attention(forcing(SDPBackend.MATH, 0.3)), nn.Linear(WIDTH, WIDTH), Apply(lambda x: (x + 8192) - 8192)
    plugin = GuardedPrecision(init_scale=256, allow_bf16=False)
    incident = only_incident(gpu.fit(Stack(*layers, nn.Linear(WIDTH, WIDTH)), sequences(1), plugin))
    assert incident.module == "layers.2"
    assert not any(path.startswith("layers.0") for path in plugin.plan)


@pytest.mark.cuda
def test_an_audit_leaves_alone_what_runs_on_a_stream_that_lags(gpu):
    class Aside(nn.Linear):
        def forward(self, x):
            side.wait_stream(main := torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(10**9)
                aside = x.half().tanh()
            for _ in range(200):
                x = super().forward(x).tanh()
            main.wait_stream(side)
            return x + aside

    def weights_after(plugin):
        torch.manual_seed(0)
        return gpu.fit(Stack(Aside(WIDTH, WIDTH)), batches, plugin).model.state_dict()

    side, batches = torch.cuda.Stream(), sequences(1)
    stock = weights_after(gpu.stock(torch.amp.GradScaler("cuda", 256.0)))
    assert_identical(weights_after(plugin := GuardedPrecision(init_scale=256)), stock)
    assert plugin.state_dict()["dismissed"] == 0
