"""What only a real GPU can show. Run with `make test-cuda`."""

import lightning as L
import pytest
import torch
from torch import nn

from lightning_amp_guard import GuardedPrecision
from tests.models import QUIET, Apply, Evaluated, Regressor, assert_identical, batches, is_finite, outcome

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def train(model, loader, *callbacks, **options):
    choice = (
        {"precision": options.pop("precision")} if "precision" in options else {"plugins": GuardedPrecision(**options)}
    )
    trainer = L.Trainer(accelerator="cuda", devices=1, max_epochs=1, callbacks=list(callbacks), **choice, **QUIET)
    trainer.fit(model, loader)
    return trainer


def full_outcome(trainer):
    return outcome(trainer), torch.cuda.get_rng_state()


@pytest.mark.parametrize("fused", [False, True])
def test_a_healthy_run_equals_16_mixed(fused):
    stock = full_outcome(train(Regressor(fused=fused), batches(20), precision="16-mixed"))
    assert_identical(full_outcome(train(Regressor(fused=fused), batches(20))), stock)


def test_a_repaired_run_equals_one_that_was_given_the_plan():
    repaired = full_outcome(train(Regressor(), batches(hot=[0]), allow_bf16=False))
    assert_identical(repaired, full_outcome(train(Regressor(), batches(hot=[0]), plan=["stem"])))


def test_a_fault_in_backward_is_traced_to_its_line():
    trainer = train(Regressor(Apply(lambda x: x + (x * 0 + 1e-10).sqrt())), batches())
    (incident,) = trainer.precision_plugin.incidents
    assert (incident.module, incident.phase, incident.action) == ("middle", "backward", "promoted")
    assert "test_cuda.py" in incident.source


def test_bf16_is_chosen_only_where_the_gpu_has_it():
    trainer = train(Regressor(), batches(hot=[2]))
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    assert trainer.precision_plugin.plan == ({"": torch.bfloat16} if native else {"stem": torch.float32})
    assert is_finite(trainer.model)


def test_prediction_is_repaired():
    trainer = L.Trainer(accelerator="cuda", devices=1, precision="guarded16", **QUIET)
    assert all(output.isfinite().all() for output in trainer.predict(Evaluated(), batches(2, hot=[1])))


def test_the_cpu_is_left_alone():
    class Probe(L.Callback):
        def on_train_start(self, trainer, pl_module):
            with torch.autocast("cpu", torch.float16):
                self.dtype = torch.ones(2, dtype=torch.float16).sum().dtype

    train(Regressor(), batches(1), probe := Probe())
    assert probe.dtype == torch.float16


def test_an_audit_fits_where_the_fp16_step_fits():
    def build():
        return Regressor(nn.Sequential(Apply(widen), *(nn.Tanh() for _ in range(64)), Apply(narrow)))

    def widen(x):
        return x[..., None].expand(-1, -1, 2**15).contiguous()

    def narrow(x):
        return x.mean(-1)

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    train(build(), batches(2), precision="16-mixed")
    limit = 1.3 * torch.cuda.max_memory_reserved() / torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(limit)
    try:
        # An audit that did not fit would warn, and warnings are errors here.
        assert train(build(), batches(2), init_scale=1024).global_step == 2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
