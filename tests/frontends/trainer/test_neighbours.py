"""The rest of Lightning, each on a run that needs a repair."""

import copy
import pickle
import sys

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from lightning_amp_guard import GuardedPrecision, LossScaleMonitor, cuda_numerics
from tests.models import QUIET, Evaluated, Regressor, batches, count_updates, fit, guarded, is_finite, only_incident
from tests.processes import python, shares_the_server

STEM = {"stem": torch.float32}


class SelfContained(Regressor):
    def __init__(self, batch_size: int = 16, lr: float = 1e-2):
        super().__init__()
        self.batch_size, self.lr = batch_size, lr

    def train_dataloader(self):
        return DataLoader(batches(hot=[3]).dataset, self.batch_size)


PLUGIN_YAML = """
trainer:
  plugins:
    - class_path: lightning_amp_guard.GuardedPrecision
      init_args: {plan: {head: float32}, never_promote: [norm], audit: false, init_scale: 512}
  callbacks:
    - class_path: lightning_amp_guard.NonFiniteDetector
      init_args: {on_fault: raise}
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("yaml", "paths"), [("trainer: {precision: guarded16}", {"stem"}), (PLUGIN_YAML, {"stem", "head"})]
)
def test_lightning_cli(yaml, paths, tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(yaml)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "run.yaml"])
    cli = LightningCLI(
        SelfContained, seed_everything_default=0, trainer_defaults={"accelerator": "cpu", "max_epochs": 1} | QUIET
    )
    assert set(cli.trainer.precision_plugin.plan) == paths


@pytest.mark.parametrize("choice", [lambda: {"precision": "guarded16"}, lambda: {"plugins": [GuardedPrecision()]}])
def test_the_pytorch_lightning_namespace_repairs_clips_and_resumes(choice):
    class Legacy(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = Regressor().stem, nn.LayerNorm(16)

        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx))
            return F.mse_loss(self.norm(self.stem(batch[0]))[:, :2], batch[1]) / 8

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    def run(epochs, **kwargs):
        trainer = pytorch_lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, gradient_clip_val=1e-4, **choice(), **QUIET
        )
        trainer.fit(Legacy(), batches(hot=[3]), **kwargs)
        return trainer

    trainer = run(1)
    assert trainer.precision_plugin.plan == STEM
    assert 0 < (trainer.model.norm.bias - Legacy().norm.bias).norm() <= 8e-4
    trainer.save_checkpoint("legacy.ckpt")
    assert only_incident(run(2, ckpt_path="legacy.ckpt")).step == 3


def test_lr_find_discards_what_it_provoked():
    trainer, model = guarded(), SelfContained()
    Tuner(trainer).lr_find(model, max_lr=1e12, num_training=60, early_stop_threshold=None, update_attr=False)
    assert (trainer.precision_plugin.plan, trainer.precision_plugin.incidents) == ({}, [])
    trainer.fit(model)
    assert only_incident(trainer).step == 3


def test_scale_batch_size():
    class Limited(SelfContained):
        def forward(self, x):
            if len(x) > 32:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(x)

    trainer, model = guarded(), Limited()
    Tuner(trainer).scale_batch_size(model, init_val=16, steps_per_trial=2)
    assert 16 <= model.batch_size <= 32
    trainer.fit(model)
    assert trainer.precision_plugin.plan == STEM


@pytest.mark.parametrize("name", ["StochasticWeightAveraging", "WeightAveraging"])
def test_weight_averaging(name):
    if not hasattr(callbacks, name):
        pytest.skip(f"this Lightning has no {name}")
    averaging = getattr(callbacks, name)(**{"swa_lrs": 1e-2, "swa_epoch_start": 2} if "Stoch" in name else {})
    trainer = fit(Evaluated(), batches(hot=[3]), val=batches(2), max_epochs=3, callbacks=[averaging])
    assert only_incident(trainer).module == "stem"
    assert is_finite(trainer.model)


def test_early_stopping_never_sees_the_failure():
    stopping = callbacks.EarlyStopping("val_loss", check_finite=True, patience=5)
    trainer = fit(Evaluated(), batches(hot=[3]), val=batches(2, hot=[0]), max_epochs=3, callbacks=[stopping])
    assert trainer.current_epoch == 3


def test_a_copy_taken_during_the_run_has_the_repair_and_its_own_weights():
    class Copy(L.Callback):
        def on_train_end(self, trainer, pl_module):
            self.model = copy.deepcopy(pl_module)

    trainer = fit(Regressor(), batches(hot=[3]), callbacks=[taken := Copy()])
    nn.init.constant_(taken.model.stem.weight, 1e5)
    with cuda_numerics(), torch.autocast("cpu", torch.float16):
        assert taken.model.stem(torch.ones(1, 8)).min().item() == pytest.approx(8e5, abs=1)
    assert trainer.model.stem.weight.max() < 100


def test_several_runs_with_one_trainer():
    trainer, model = guarded(), Evaluated()
    trainer.fit(model, batches(hot=[3]), batches(1))
    trainer.test(model, batches(2, hot=[1]), verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, batches(hot=[3]), batches(1))
    assert only_incident(trainer).step == 3
    assert count_updates(trainer) == [(16, 0)]
    assert sum(isinstance(callback, LossScaleMonitor) for callback in trainer.callbacks) == 1
    assert pickle.loads(pickle.dumps(trainer.precision_plugin)).plan == STEM


def test_a_monitor_that_the_user_passes_replaces_the_default():
    mine = LossScaleMonitor()
    trainer = fit(Regressor(), batches(1), callbacks=[mine])
    assert [type(callback).__name__ for callback in trainer.callbacks if callback is not mine] == [
        "ActivationRangeMonitor",
        "NonFiniteDetector",
    ]


def test_mps_is_refused(monkeypatch):
    monkeypatch.setattr(L.pytorch.accelerators.MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(
        L.pytorch.accelerators.MPSAccelerator, "parse_devices", staticmethod(CPUAccelerator.parse_devices)
    )
    monkeypatch.setattr(
        L.pytorch.accelerators.MPSAccelerator, "get_parallel_devices", staticmethod(CPUAccelerator.get_parallel_devices)
    )
    with pytest.raises(ValueError, match="not on MPSAccelerator"):
        L.Trainer(accelerator="mps", devices=1, precision="guarded16")


def test_a_missing_private_api_gets_a_clear_message(monkeypatch):
    monkeypatch.delattr("lightning.pytorch.loops.optimization.automatic._AutomaticOptimization._make_closure")
    with pytest.raises(RuntimeError, match=r"guarded16 relies on .*_make_closure"):
        L.Trainer(precision="guarded16")


@shares_the_server
def test_the_import_breaks_nothing_when_a_private_api_is_missing():
    script = """
import logging
import lightning as L
from lightning.pytorch.trainer.connectors import accelerator_connector, callback_connector
del accelerator_connector._AcceleratorConnector, callback_connector._CallbackConnector
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
import lightning_amp_guard
L.Trainer(accelerator="cpu")
try:
    lightning_amp_guard.GuardedPrecision()
except RuntimeError as error:
    print(error)
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert "guarded16 relies on" in result.stdout
    assert "GPU available" not in result.stderr
