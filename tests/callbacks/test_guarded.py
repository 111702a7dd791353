"""The monitors and the precision plugin together."""

import io
import json

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_amp_guard import ActivationRangeMonitor, GuardedPrecision, LossScaleMonitor, NonFiniteDetector
from lightning_amp_guard._monitors import board, charts
from tests.callbacks.support import Model, curve, events, fit, loud, same_weights


class Grows(Model):
    """Nothing limits the layers before a normalisation, so their outputs grow until fp16 overflows."""

    def __init__(self):
        torch.manual_seed(0)
        trunk = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
        net = nn.Sequential(trunk, nn.LayerNorm(64), nn.Linear(64, 8))
        super().__init__(net, optimizer=lambda parameters: torch.optim.Adam(parameters, lr=4e-2))

    def loss(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])


def readings(steps):
    generator = torch.Generator().manual_seed(0)
    signal = torch.randn(64 * steps, 16, generator=generator)
    labels = (signal @ torch.randn(16, 8, generator=generator)).argmax(1)
    return DataLoader(TensorDataset(1000 * signal, labels), batch_size=64)


def find(trainer, kind):
    (monitor,) = (callback for callback in trainer.callbacks if isinstance(callback, kind))
    return monitor


def test_a_short_healthy_run_logs_by_default_what_stock_would(tmp_path):
    stock, guarded, scale = Model(), Model(), LossScaleMonitor()
    fit(stock, [scale], 8)
    trainer = fit(guarded, [], 8, logs=tmp_path, precision="guarded16")
    assert same_weights(stock, guarded)
    assert find(trainer, LossScaleMonitor).state_dict() == scale.state_dict()
    assert set(curve(tmp_path, board.HALF_FLOP_SHARE).values()) == {1}
    assert curve(tmp_path, board.WORST_HEADROOM)
    assert find(trainer, NonFiniteDetector)
    assert [file.name for file in (tmp_path / "amp_guard").iterdir()] == ["report.md"]


@pytest.mark.filterwarnings("ignore:amp-guard, step .* overflow")
def test_a_growing_module_moves_to_fp32_before_any_step_fails(tmp_path):
    class Counts(Grows):
        failures = []  # noqa: RUF012 - A replay rolls back what an instance holds.

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch, batch_idx)
            self.failures += [batch_idx] * (not loss.isfinite())
            return loss

    monitor = ActivationRangeMonitor(every_n_steps=2)
    trainer = fit(Counts(), [monitor], 0, data=readings(80), logs=tmp_path, precision="guarded16")
    assert find(trainer, ActivationRangeMonitor) is monitor
    assert "net.0.4" in monitor.flagged and set(trainer.precision_plugin.plan) == set(monitor.flagged)
    assert (
        min(curve(tmp_path, board.HEADROOM + "net.0.4").values())
        < 0
        < min(curve(tmp_path, board.WORST_HEADROOM).values())
    )
    assert not Counts.failures
    assert curve(tmp_path, board.HALF_FLOP_SHARE)[80] < 1


def test_a_module_with_two_bits_is_left_alone():
    trainer = fit(Model(loud(1.5e4)), [ActivationRangeMonitor(every_n_steps=1)], 7, precision="guarded16")
    assert find(trainer, ActivationRangeMonitor).ranges["net.1"].activation.peak == 1.5e4
    assert not trainer.precision_plugin.plan


@pytest.mark.filterwarnings("ignore:amp-guard, step .* overflow")
def test_a_repair_shows_in_every_view(tmp_path):
    trainer = fit(Model(loud(2e5)), [], 6, logs=tmp_path, precision="guarded16")
    (incident,) = trainer.precision_plugin.incidents
    assert json.loads((tmp_path / "amp_guard" / "incidents.jsonl").read_text())["module"] == "net.1"
    log = events(tmp_path)
    assert str(incident) in log.Tensors(f"{board.INCIDENTS}/text_summary")[0].tensor_proto.string_val[0].decode()
    picture = Image.open(io.BytesIO(log.Images(board.HEAT_MAP)[-1].encoded_image_string))
    assert charts._REPAIR_COLOR in {color for _, color in picture.getcolors(10**6)}
    assert not find(trainer, ActivationRangeMonitor).ranges["net.1"].activation.exposed


@pytest.mark.filterwarnings("ignore:amp-guard, step .* overflow")
def test_a_request_to_promote_survives_a_checkpoint(tmp_path):
    def train(epochs, **options):
        callbacks = [ActivationRangeMonitor(every_n_steps=1)]
        plugins = [GuardedPrecision(audit=False)]
        return fit(
            Model(loud(4.4e4)),
            callbacks,
            1,
            precision=None,
            plugins=plugins,
            max_epochs=epochs,
            default_root_dir=tmp_path,
            **options,
        )

    first = train(1)
    assert not first.precision_plugin.plan
    first.save_checkpoint(tmp_path / "flagged.ckpt")
    resumed, unbroken = train(2, resume=tmp_path / "flagged.ckpt"), train(2)
    assert "net.1" in resumed.precision_plugin.plan
    assert same_weights(resumed.lightning_module, unbroken.lightning_module)
