"""Healthy runs and repairs on a device that is not the host."""

import lightning as L
import pytest
import torch
from torch import nn

from lightning_amp_guard import GuardedPrecision
from tests.models import Apply, Evaluated, Regressor, assert_identical, batches, is_finite, only_incident, outcome
from tests.trainer.test_repair import FAULTS


def outcome_of(gpu, model, loader, plugin):
    return outcome(gpu.fit(model, loader, plugin)), gpu.rng_state()


@pytest.mark.parametrize("fused", [False, True])
def test_a_healthy_run_equals_16_mixed(gpu, fused):
    stock = outcome_of(gpu, Regressor(fused=fused), batches(20), gpu.stock())
    assert_identical(outcome_of(gpu, Regressor(fused=fused), batches(20), GuardedPrecision()), stock)


def test_a_repaired_run_equals_one_that_was_given_the_plan(gpu):
    repaired = outcome_of(gpu, Regressor(), batches(hot=[0]), GuardedPrecision(allow_bf16=False))
    assert_identical(repaired, outcome_of(gpu, Regressor(), batches(hot=[0]), GuardedPrecision(plan=["stem"])))


@pytest.mark.parametrize("name", FAULTS)
def test_each_kind_of_fault_is_traced_to_its_line(gpu, name):
    function, cause, phase = FAULTS[name]
    plugin = GuardedPrecision(init_scale=1024, allow_bf16=False)
    incident = only_incident(gpu.fit(Regressor(Apply(function)), batches(2), plugin))
    assert (incident.cause, incident.module, incident.phase, incident.action) == (cause, "middle", phase, "promoted")
    assert "test_repair.py" in incident.source


def test_bf16_is_chosen_only_where_the_gpu_has_it(gpu):
    trainer = gpu.fit(Regressor(), batches(hot=[2]))
    native = gpu.is_real and torch.cuda.is_bf16_supported(including_emulation=False)
    assert trainer.precision_plugin.plan == ({"": torch.bfloat16} if native else {"stem": torch.float32})
    assert is_finite(trainer.model)


def test_prediction_is_repaired(gpu):
    assert all(output.isfinite().all() for output in gpu.trainer().predict(Evaluated(), batches(2, hot=[1])))


def test_the_cpu_is_left_alone(gpu):
    class Probe(L.Callback):
        def on_train_start(self, trainer, pl_module):
            with torch.autocast("cpu", torch.float16):
                self.dtype = torch.ones(2, dtype=torch.float16).sum().dtype

    gpu.fit(Regressor(), batches(1), callbacks=[probe := Probe()])
    assert probe.dtype == torch.float16


def test_an_audit_fits_where_the_fp16_step_fits(gpu):
    def widen(x):
        return x[..., None].expand(-1, -1, 2**15 if gpu.is_real else 2**6).contiguous()

    def build():
        return Regressor(nn.Sequential(Apply(widen), *(nn.Tanh() for _ in range(64)), Apply(lambda x: x.mean(-1))))

    gpu.fill(0.77, lambda: gpu.fit(build(), batches(2), gpu.stock()))
    # An audit that did not fit would warn, and warnings are errors here.
    assert gpu.fit(build(), batches(2), GuardedPrecision(init_scale=1024)).global_step == 2
