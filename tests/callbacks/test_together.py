"""What all the monitors owe to a Trainer: loggers, checkpoints, options and processes."""

import csv
import math
import pickle
import re
import sys

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn

from lightning_amp_guard._frontends.callbacks.activation_range import ActivationRangeMonitor
from lightning_amp_guard._frontends.callbacks.loss_scale import LossScaleMonitor
from lightning_amp_guard._monitors import board
from tests.callbacks.support import Model, Reporter, batches, curve, events, fit, mlp


def monitors():
    return [LossScaleMonitor(), ActivationRangeMonitor(every_n_steps=3), Reporter()]


def test_the_layout_is_written_once_and_finds_its_curves(tmp_path):
    fit(Model(), monitors(), 4, logger=TensorBoardLogger(tmp_path, name="", version="", prefix="run"))
    log = events(tmp_path)
    (event,) = log.Tensors("custom_scalars__config__")
    scale_page, range_page, _ = Layout.FromString(event.tensor_proto.string_val[0]).category
    for chart in [*scale_page.chart[:2], *range_page.chart]:
        for pattern in chart.multiline.tag:
            assert any(re.match(pattern, tag) for tag in log.Tags()["scalars"]), pattern


def test_other_loggers_get_the_scalars_under_plain_names(tmp_path):
    net = nn.Sequential()
    for name in ("a/b", "a<b", "层"):
        net.add_module(name, nn.Linear(8, 8))
    fit(Model(net), monitors(), 4, logger=CSVLogger(tmp_path, name="", version=""))
    with open(tmp_path / "metrics.csv") as file:
        columns = set(next(csv.reader(file)))
    assert {board.LOSS_SCALE, board.SKIPPED, board.WORST_HEADROOM} < columns
    assert {board.HEADROOM + tag for tag in ("net.a_b", "net.a_b-2", "net._")} < columns


def test_a_failing_logger_costs_one_warning_and_spares_the_others(tmp_path):
    class Full(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise OSError(28, "No space left on device")

    loggers = [Full(tmp_path / "full"), TensorBoardLogger(tmp_path, name="", version="")]
    with pytest.warns(UserWarning, match="writing to Full failed .*No space left") as caught:
        fit(Model(), monitors(), 4, logger=loggers)
    assert sum("amp-guard" in str(entry.message) for entry in caught) == 1
    assert list(curve(tmp_path, board.WORST_HEADROOM)) == [0, 3]


def test_a_resumed_run_equals_the_unbroken_one(tmp_path):
    def train(epochs, **options):
        watching = monitors()
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=3)
        trainer = fit(Model(bad={2}), watching, 5, max_epochs=epochs, scaler=scaler, **options)
        return trainer, [monitor.state_dict() for monitor in watching]

    train(1)[0].save_checkpoint(tmp_path / "half.ckpt")
    assert len(torch.load(tmp_path / "half.ckpt", weights_only=True)["callbacks"]) == 2
    assert train(2, resume=tmp_path / "half.ckpt")[1] == train(2)[1]


def test_a_monitor_starts_afresh_in_a_new_run():
    watching = monitors()
    fit(Model(bad={1}), watching, 5)
    first = [monitor.state_dict() for monitor in watching]
    fit(Model(bad={1}), watching, 5)
    assert [monitor.state_dict() for monitor in watching] == first


@pytest.mark.parametrize("monitor", [LossScaleMonitor, ActivationRangeMonitor])
def test_a_newer_state_is_left_aside(monitor):
    with pytest.warns(UserWarning, match="format version 2.*Upgrade"):
        monitor().load_state_dict({"version": 2})


def test_can_be_pickled_in_the_middle_of_a_step():
    watching = monitors()

    class Pickles(L.Callback):
        def on_after_backward(self, trainer, model):
            copies = pickle.loads(pickle.dumps(watching))
            assert [copy.state_dict() for copy in copies] == [monitor.state_dict() for monitor in watching]

    fit(Model(), [*watching, Pickles()], 4)


@pytest.mark.parametrize(
    ("monitor", "option", "value", "error"),
    [
        (ActivationRangeMonitor, "every_n_steps", 0, ValueError),
        (ActivationRangeMonitor, "every_n_steps", 2.5, TypeError),
        (ActivationRangeMonitor, "min_headroom_bits", math.nan, ValueError),
        (ActivationRangeMonitor, "top_k", True, TypeError),
        (ActivationRangeMonitor, "eager_samples", "yes", TypeError),
        (LossScaleMonitor, "collapse_below", -1, ValueError),
        (LossScaleMonitor, "collapse_below", "1", TypeError),
        (Reporter, "save_batch", "batch.pt", TypeError),
    ],
)
def test_options_are_checked(monitor, option, value, error):
    with pytest.raises(error, match=option):
        monitor(**{option: value})


@pytest.mark.filterwarnings("ignore::DeprecationWarning:(lightning|jsonargparse)")
def test_options_from_yaml(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "run.yaml").write_text(f"""
seed_everything: false
trainer:
  callbacks:
    - class_path: {ActivationRangeMonitor.__module__}.ActivationRangeMonitor
      init_args: {{every_n_steps: 7, min_headroom_bits: 2}}
    - class_path: {LossScaleMonitor.__module__}.LossScaleMonitor
      init_args: {{collapse_below: 0.5}}
""")
    cli = LightningCLI(Model, args=["--config", str(tmp_path / "run.yaml")], run=False)
    ranges, scale = cli.trainer.callbacks[:2]
    assert (ranges.every_n_steps, ranges.min_headroom_bits, scale.collapse_below) == (7, 2, 0.5)


def test_the_pytorch_lightning_namespace(tmp_path):
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, batch_idx):
            return self.net(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pytorch_lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, callbacks=monitors(), **quiet
    )
    trainer.fit(Other(), batches(2))
    assert events(trainer.log_dir).Images(board.HEAT_MAP)
