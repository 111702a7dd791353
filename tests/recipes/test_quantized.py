"""The real bitsandbytes and torchao, on their CPU kernels."""

import copy

import pytest
import torch
from torch import nn

from lightning_amp_guard import AmpGuard, diagnose
from tests.quantized import LAYERS, PLANTED, WIDTH, LoRA, four_bits

pytestmark = [pytest.mark.recipes, pytest.mark.filterwarnings("ignore:::bitsandbytes", "ignore:::torchao")]


def build(kind, gain):
    torch.manual_seed(0)
    adapted = LoRA(LAYERS[kind](nn.Linear(WIDTH, WIDTH))).to("cpu")
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), adapted, nn.Linear(WIDTH, 2))
    model[0].weight.data *= gain
    return model, torch.randn(3, 16, WIDTH)


def train(model, loss_of, batches, lr=0.05, **options):
    """Return the guard and the losses."""
    optimizer, losses = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr), []
    with AmpGuard(model, **{"init_scale": 256.0, "allow_bf16": False, **options}) as guard:
        for batch in batches:
            result = guard.backward(loss_of, batch, optimizer=optimizer)
            assert result.ok
            losses.append(float(result.loss))
            optimizer.step()
            optimizer.zero_grad()
    return guard, losses


def regression(model):
    return lambda batch: (model(batch).float() - batch[:, :2]).square().mean()


@pytest.mark.parametrize("kind", LAYERS)
def test_a_healthy_run_has_no_incident(kind):
    model, batches = build(kind, 1.0)
    assert not train(model, regression(model), batches)[0].incidents


@pytest.mark.parametrize("kind", LAYERS)
def test_an_overflow_ahead_of_the_layer_is_repaired(kind):
    model, batches = build(kind, PLANTED)
    guard, _ = train(model, regression(model), batches)
    assert [(each.module, each.cause, each.action) for each in guard.incidents] == [("0", "overflow", "promoted")]
    assert list(guard.plan) == ["0"]


@pytest.mark.parametrize("kind", LAYERS)
def test_diagnose_leaves_the_layer_as_it_was(kind):
    (model, batches), (twin, _) = build(kind, PLANTED), build(kind, PLANTED)
    report = diagnose(model, regression(model), batches[0])
    assert list(report.plan) == ["0"]
    assert [weight.dtype for weight in model.parameters()] == [weight.dtype for weight in twin.parameters()]
    assert torch.equal(model(batches[1]), twin(batches[1]))


def tiny_qlora_llama(compute):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes))
    # The input of the second layer's last projection leaves fp16's range, and its output is as large as it was.
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight.data *= 2e3
    mlp.up_proj.weight.data *= 2e3
    mlp.down_proj.weight.data /= 4e6
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, four_bits(child, compute=compute).to("cpu"))
    model.is_loaded_in_4bit = True
    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"])).train()


def test_qlora_with_a_planted_overflow_trains_like_its_fp32_twin():
    model, twin = tiny_qlora_llama(torch.float16), tiny_qlora_llama(torch.float32)
    start = copy.deepcopy({name: weight for name, weight in twin.named_parameters() if weight.requires_grad})
    batches = [torch.randint(32, (2, 12))] * 6
    guard, losses = train(model, lambda tokens: model(input_ids=tokens, labels=tokens).loss, batches, lr=1.0)

    optimizer, wanted = torch.optim.SGD([twin.get_parameter(name) for name in start], 1.0), []
    for tokens in batches:
        (loss := twin(input_ids=tokens, labels=tokens).loss).backward()
        wanted.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()

    (incident,), culprit = guard.incidents, "base_model.model.model.layers.1.mlp.down_proj"
    assert (incident.module, incident.op, incident.cause) == (culprit, "_to_copy", "overflow")
    assert list(guard.plan) == [culprit]
    assert losses == pytest.approx(wanted, rel=2e-3)
    ours, theirs = (
        torch.cat([(each.get_parameter(name) - old).flatten() for name, old in start.items()]) for each in (model, twin)
    )
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
