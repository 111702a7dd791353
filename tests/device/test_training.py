"""Healthy runs and repairs on a device that is not the host."""

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_amp_guard import AmpGuard, GuardedPrecision, diagnose
from tests.layers import Checkpointed
from tests.models import Apply, Evaluated, Regressor, assert_identical, batches, is_finite, only_incident, outcome
from tests.repair.test_repair import FAULTS


def outcome_of(gpu, model, loader, plugin):
    return outcome(gpu.fit(model, loader, plugin)), gpu.rng_state()


@pytest.mark.parametrize("fused", [False, True])
def test_a_healthy_run_equals_16_mixed(gpu, fused):
    stock = outcome_of(gpu, Regressor(fused=fused), batches(20), gpu.stock())
    assert_identical(outcome_of(gpu, Regressor(fused=fused), batches(20), GuardedPrecision()), stock)


def test_a_healthy_run_equals_bf16_mixed(gpu):
    gpu.require_ampere()
    stock = outcome_of(gpu, Regressor(), batches(6), MixedPrecision("bf16-mixed", gpu.device.type))
    assert_identical(outcome_of(gpu, Regressor(), batches(6), GuardedPrecision(dtype=torch.bfloat16)), stock)


@pytest.mark.parametrize(("middle", "window"), [(nn.Identity, 1), (nn.Identity, 3), (lambda: Checkpointed(False), 1)])
def test_a_repaired_run_equals_one_that_was_given_the_plan(gpu, middle, window):
    def run(**options):
        torch.manual_seed(0)
        model, loader, plugin = Regressor(middle()), batches(4, hot=[window - 1]), GuardedPrecision(**options)
        return outcome(gpu.fit(model, loader, plugin, accumulate_grad_batches=window)), gpu.rng_state()

    assert_identical(run(allow_bf16=False), run(plan=["stem"]))


def test_a_loop_of_ones_own_is_diagnosed_and_repaired(device):
    model, (inputs, _) = Regressor().to(device), next(iter(batches(1, hot=[0])))

    def loss_of(inputs):
        return model(inputs).square().mean() / 8

    assert diagnose(model, loss_of, inputs.to(device)).plan == {"stem": torch.float32}
    with AmpGuard(model, allow_bf16=False) as guard:
        result = guard.backward(loss_of, inputs.to(device), optimizer=model.configure_optimizers())
    assert (result.ok, result.incident.module) == (True, "stem")
    assert is_finite(model)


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
