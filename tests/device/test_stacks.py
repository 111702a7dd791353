"""The libraries that fine-tuning runs on, with their real kernels. One that is not installed is skipped."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_amp_guard import GuardedPrecision, diagnose
from tests.device.support import Stack, assert_quiet
from tests.models import Apply, count_updates, only_incident
from tests.quantized import LAYERS, PLANTED, WIDTH, LoRA

pytestmark = pytest.mark.filterwarnings("ignore")  # These libraries warn of much.


def quantized(kind, library):
    def build():
        pytest.importorskip(library)
        return LoRA(LAYERS[kind](nn.Linear(WIDTH, WIDTH)))

    return build


def liger():
    norm = pytest.importorskip("liger_kernel.transformers").LigerRMSNorm(WIDTH)
    gate = pytest.importorskip("liger_kernel.ops.swiglu").LigerSiLUMulFunction
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), norm, Apply(lambda hidden: gate.apply(hidden, hidden.roll(1, -1))))


def flash_attn():
    attend = pytest.importorskip("flash_attn").flash_attn_func
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), Apply(lambda h: attend(*[h[None, :, None]] * 3).view(h.shape)))


BUILDERS = {
    "bitsandbytes in 4 bits": quantized("4 bits", "bitsandbytes"),
    "bitsandbytes in 4 bits stored as bf16": quantized("4 bits stored as bf16", "bitsandbytes"),
    "bitsandbytes in 8 bits": quantized("8 bits", "bitsandbytes"),
    "torchao NF4": quantized("NF4", "torchao"),
    "torchao float8": quantized("float8", "torchao"),
    "Liger": liger,
    "flash-attn": flash_attn,
    "inductor": lambda: torch.compile(LoRA(nn.Linear(WIDTH, WIDTH))),
    "CUDA graphs": lambda: torch.compile(LoRA(nn.Linear(WIDTH, WIDTH)), mode="reduce-overhead"),
}


def check_around(gpu, build):
    """A healthy run is quiet, and an overflow ahead of the layer is found by `diagnose` and repaired in training."""

    def model_with(gain):
        torch.manual_seed(0)
        model = Stack(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), build(), nn.Linear(WIDTH, WIDTH))
        model.layers[0].weight.data *= gain
        return model

    batches, options = list(torch.randn(3, 16, WIDTH)), {"init_scale": 256.0, "allow_bf16": False}
    assert gpu.fit(model_with(1.0), batches, GuardedPrecision(**options)).precision_plugin.incidents == []

    trainer = gpu.fit(model_with(PLANTED), batches, GuardedPrecision(**options))
    incident = only_incident(trainer)
    assert (incident.cause, incident.module, incident.action) == ("overflow", "layers.0", "promoted")
    assert count_updates(trainer) == [(3, 0)]

    model, twin, batch = (
        model_with(PLANTED).to(gpu.device),
        model_with(PLANTED).to(gpu.device),
        batches[0].to(gpu.device),
    )
    assert list(diagnose(model, lambda inputs: model.training_step(inputs, 0), batch).plan) == ["layers.0"]
    with torch.autocast(gpu.device.type, torch.float16):
        assert torch.equal(model.layers[2](batch), twin.layers[2](batch))


def test_torchs_own_layers(gpu):
    check_around(gpu, lambda: LoRA(nn.Linear(WIDTH, WIDTH)))


@pytest.mark.cuda
@pytest.mark.parametrize("library", BUILDERS)
def test_library(gpu, library):
    gpu.require_ampere()
    check_around(gpu, BUILDERS[library])


@pytest.mark.cuda
def test_the_fp32_replay_of_grouped_queries_needs_no_matrix_of_scores(gpu):
    gpu.require_ampere()
    length, heads = 8192, 8

    def attend(hidden):
        query = hidden.view(1, length, heads, -1).transpose(1, 2)
        attended = F.scaled_dot_product_attention(query, query[:, :2], query[:, 2:4], is_causal=True, enable_gqa=True)
        return attended.transpose(1, 2).reshape(hidden.shape)

    model = Stack(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), Apply(attend))
    model.layers[0].weight.data *= PLANTED
    gpu.take_peak()
    assert only_incident(gpu.fit(model, [torch.randn(length, WIDTH)], GuardedPrecision(allow_bf16=False))).repaired
    assert gpu.take_peak() < 4 * heads * length**2 / 2


def test_an_audit_does_not_read_activations_on_their_way_to_the_host(gpu):
    def offload(tensor):
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=gpu.is_real)
        return on_host.copy_(tensor, non_blocking=True)

    class Offloading(nn.Sequential):
        def forward(self, hidden):
            with torch.autograd.graph.saved_tensors_hooks(offload, lambda tensor: tensor.to(gpu.device)):
                return super().forward(hidden)

    model = Stack(Offloading(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)))
    assert_quiet(gpu.fit(model, list(torch.randn(3, 256, WIDTH)), GuardedPrecision(init_scale=256.0)), 3)


@pytest.mark.cuda
def test_cuda_cannot_unscale_bf16_as_the_emulation_assumes(gpu):
    weight, scaler = nn.Parameter(torch.ones(2, dtype=torch.bfloat16, device=gpu.device)), torch.amp.GradScaler()
    scaler.scale(weight.sum()).backward()
    with pytest.raises(RuntimeError, match="BFloat16"):
        scaler.unscale_(torch.optim.SGD([weight]))


@pytest.mark.cuda
def test_a_repair_on_one_rank_over_nccl(gpu, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    command = [sys.executable, "-m", "tests.device.two_ranks", "nccl", str(tmp_path)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=120)
