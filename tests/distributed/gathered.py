"""Scenarios: FSDP2 with weights that are gathered in 16 bits."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_amp_guard import AmpGuardError, cuda_numerics
from tests.distributed.support import (
    AUDITED,
    IN_BF16,
    SCALE,
    Evaluated,
    agreed,
    assert_repaired,
    batches,
    cancels,
    fit,
    fit_plain,
    mixes_dtypes,
    mixes_dtypes_in_backward,
    normalises,
    rank,
    updates,
    weights,
)

FP16 = MixedPrecisionPolicy(torch.float16)
BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)


class Gathered(Evaluated):
    """`units` are sharded by themselves and the rest with the root. `seen` has the dtypes of the latest weights."""

    def __init__(self, middle=None, policy=FP16, units=("left", "right", "hidden")):
        super().__init__(middle)
        self.policy, self.units, self.seen = policy, units, {}

    def configure_model(self):
        for name in ("left", "right", "hidden", "head"):
            self.get_submodule(name).register_forward_pre_hook(
                lambda layer, _, name=name: self.seen.update({name: layer.weight.dtype})
            )
        for name in (*self.units, ""):
            fully_shard(self.get_submodule(name), mesh=self.device_mesh["data_parallel"], mp_policy=self.policy)

    def gathered_in(self, dtype):
        return {name for name, seen in self.seen.items() if seen == dtype}


class Transformer(L.LightningModule):
    """Has tied embeddings, dropout and checkpointed layers. Token 0 is too large for fp16 until the first norm."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm, self.head = nn.Embedding(12, 16), nn.LayerNorm(16), nn.Linear(16, 12)
        self.head.weight = self.embedding.weight
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(3))

    def configure_model(self):
        for module in (*self.layers, self):
            fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=FP16)

    def forward(self, tokens):
        x = self.embedding(tokens) * (1 + 60000 * (tokens == 0)[..., None])
        x = F.layer_norm(x, x.shape[-1:]).to(self.head.weight.dtype)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return self.head(self.norm(x).flatten(0, 1))

    def training_step(self, tokens, batch_idx):
        return F.cross_entropy(self(tokens), tokens.roll(1, 1).flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _strategy():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


def _fit(model, loader, options=None, **trainer_options):
    return fit(model, loader, options, strategy=_strategy(), **trainer_options)


def check_a_healthy_run_that_gathers_in_16_bits_equals_stock():
    cases = [(FP16, {"init_scale": 2.0**19}, {"scale": 2.0**19}), (BF16, IN_BF16, {"precision": "bf16-mixed"})]
    for policy, options, stock_options in cases:
        ours = _fit(Gathered(policy=policy), batches(8), AUDITED | options, val=batches(2))
        stock = fit_plain(Gathered(policy=policy), batches(8), strategy=_strategy(), **stock_options)
        assert agreed(ours) == []
        assert updates(ours)[0][0] and bool(updates(ours)[0][1]) == (policy is FP16)
        torch.testing.assert_close(weights(ours), weights(stock), rtol=0, atol=0)


def check_only_the_unit_of_a_promoted_module_is_gathered_in_fp32():
    loader = batches(7, left=[(1, 4)])
    plain = fit_plain(Evaluated(), loader, accumulate_grad_batches=3)
    for units, widened in ((("left", "right", "hidden"), {"left"}), (("hidden",), {"left", "right", "head"})):
        trainer = _fit(model := Gathered(units=units), loader, accumulate_grad_batches=3)
        assert_repaired(trainer, "left", "rank 1", like=plain)
        assert list(trainer.precision_plugin.plan) == ["left"]
        assert model.gathered_in(torch.float32) == widened
        # The run has ended, and left the user's policy in place.
        with torch.no_grad(), cuda_numerics(), torch.autocast("cpu", torch.float16):
            model(torch.zeros(2, 9))
        assert model.gathered_in(torch.float16) == {"left", "right", "hidden", "head"}


def check_a_repaired_run_that_gathers_in_16_bits_equals_one_given_the_plan():
    loader = batches(3, left=[(1, 0)])
    repaired = _fit(Gathered(), loader)
    scale = repaired.precision_plugin.scaler.get_scale()
    planned = _fit(Gathered(), loader, {"plan": repaired.precision_plugin.plan, "init_scale": scale})
    assert agreed(planned) == []
    torch.testing.assert_close(weights(repaired), weights(planned), rtol=0, atol=0)


def check_a_weight_that_overflows_when_it_is_gathered():
    def make(model):
        model.left.bias = nn.Parameter(torch.linspace(-1e5, 1e5, 16))
        return model

    trainer = _fit(make(Gathered()), batches(2))
    assert_repaired(trainer, "left", "rank", like=fit_plain(make(Evaluated()), batches(2)))


def check_an_input_that_overflows_when_a_unit_casts_it():
    loader = batches(3)
    loader.dataset.tensors[0][16:32] *= 1e5 if rank() else 1
    trainer = _fit(Gathered(), loader)
    assert_repaired(trainer, "", "rank 1", like=fit_plain(Evaluated(), loader))


def check_the_switch_to_bf16_gathers_in_bf16():
    trainer = _fit(model := Gathered(), batches(3, left=[(1, 1)]), {"allow_bf16": True, "max_fp32_share": 0.01})
    assert_repaired(trainer, "left", "rank 1")
    assert model.gathered_in(torch.bfloat16) == {"left", "right", "hidden", "head"}


def check_a_fault_among_weights_gathered_in_bf16():
    trainer = _fit(model := Gathered(cancels, BF16), batches(3, signal=[(1, 1)]), AUDITED | IN_BF16)
    assert_repaired(trainer, "middle", "rank 1", cause="rounding")
    assert model.gathered_in(torch.bfloat16) == {"left", "right", "hidden", "head"}  # It has no weights to widen.
    trainer = _fit(Gathered(policy=BF16), batches(3, nan=[(1, 1)]), IN_BF16)
    assert [incident.cause for incident in agreed(trainer)] == ["data"]
    assert updates(trainer) == [(2, 1)]


def check_an_audit_sees_a_fault_among_gathered_weights():
    assert_repaired(_fit(Gathered(normalises), batches(2, signal=[(1, 1)]), AUDITED), "middle", "rank 1")


def check_bad_data_among_gathered_weights():
    trainer = _fit(Gathered(), batches(4, nan=[(1, 2)]))
    assert [incident.cause for incident in agreed(trainer)] == ["data"]
    assert updates(trainer) == [(3, 1)]


def check_a_rank_that_raises_goes_on_gathering_as_the_others_do():
    for middle in (mixes_dtypes, mixes_dtypes_in_backward):
        trainer = _fit(Gathered(middle), batches(4, signal=[(0, 2), (1, 2)]), {"plan": ["left"]})
        assert_repaired(trainer, "middle", "ranks 0 and 1", cause="dtype", like=fit_plain(Evaluated(), batches(4)))
    for train, val in (([(1, 3)], []), ([], [(1, 2)])):
        with pytest.raises(RuntimeError, match="index_add") as caught:
            _fit(Gathered(mixes_dtypes), batches(4, signal=train), {"plan": ["left"]}, val=batches(3, signal=val))
        assert caught.type is (RuntimeError if rank() else AmpGuardError)


def check_only_validation_gathers_in_fp32_after_a_fault_there():
    trainer = _fit(model := Gathered(), batches(2), val=batches(3, left=[(1, 2)]), max_epochs=2)
    assert [(incident.stage, incident.module, incident.repaired) for incident in agreed(trainer)] == [
        ("validate", "left", True)
    ]
    assert trainer.callback_metrics["val_loss"].isfinite() and model.gathered_in(torch.float32) == {"left"}
    stock = fit_plain(Gathered(), batches(2), scale=SCALE, strategy=_strategy(), max_epochs=2)
    torch.testing.assert_close(weights(trainer), weights(stock), rtol=0, atol=0)


def check_a_transformer_that_gathers_in_fp16():
    tokens = torch.randint(1, 12, (3, 4, 8), generator=torch.Generator().manual_seed(rank()))
    ours = _fit(Transformer(), DataLoader(tokens, None), AUDITED)
    stock = fit_plain(Transformer(), DataLoader(tokens, None), scale=SCALE, strategy=_strategy())
    assert agreed(ours) == []
    torch.testing.assert_close(weights(ours), weights(stock), rtol=0, atol=0)

    tokens[1] *= 1 - rank()
    trainer = _fit(Transformer(), DataLoader(tokens, None), AUDITED)
    assert_repaired(trainer, "", "rank 1")
    assert trainer.precision_plugin.half_flop_share > 0.5
    (incident,) = trainer.precision_plugin.incidents
    assert incident.error < 0.01
    assert "moved everything to fp32, except for " in str(incident)


def check_a_cast_by_hand_among_gathered_weights():
    def scales(x, signal):
        return (x.half() * 1e3 * 1e3).float() / 1e6 if signal else x

    loader = batches(3, signal=[(1, 1)])
    trainer = _fit(Gathered(scales), loader)
    assert_repaired(trainer, "middle", "rank 1", like=fit_plain(Evaluated(), loader))
    assert trainer.precision_plugin.plan.strict == {"middle"}
