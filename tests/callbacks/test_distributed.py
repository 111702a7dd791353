"""Two real processes on gloo."""

import json
import warnings

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_amp_guard._frontends.callbacks.activation_range import ActivationRangeMonitor
from lightning_amp_guard._frontends.callbacks.loss_scale import LossScaleMonitor
from lightning_amp_guard._monitors import board
from lightning_amp_guard._monitors.recorder import EXPOSED_PEAK, RangeRecorder
from tests.callbacks.support import Model, Ops, OpsPerStep, Reporter, curve, fit, loud
from tests.callbacks.test_reporting import INCIDENT, Announces


class LoudOnOneRank(Model):
    def on_train_start(self):
        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", "amp-guard.*headroom")
        self.net[1].peak = 65504 * 4 if self.global_rank == 1 else 1


class Reports(L.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_end(self, trainer, model):
        ops, _, monitor = trainer.callbacks[:3]
        findings = {
            "flagged": monitor.flagged,
            "reductions": [step.count("allreduce_") for step in ops.steps],
            "sharded": sharded_peaks(trainer.global_rank),
        }
        (self.folder / f"rank{trainer.global_rank}.json").write_text(json.dumps(findings))


def sharded_peaks(rank):
    """A DTensor is measured by its local shard, and an FSDP2 module like any other."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Shard

    from lightning_amp_guard._monitors.hooks import RangeHooks

    mesh, cpu = init_device_mesh("cpu", (2,)), torch.device("cpu")
    shards = DTensor.from_local(torch.full((3,), rank + 1.0), mesh, [Shard(0)])
    recorder = RangeRecorder(1, [torch.float32])
    with Ops() as ops:
        recorder.record(0, shards)
    assert not any("reduce" in name or "gather" in name for name in ops.names)

    net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    for module in (*net, net):
        fully_shard(module, mesh=mesh)
    taps = RangeHooks(net, [torch.float32])
    net(torch.ones(2, 8)).sum().backward()
    taps.remove()
    assert taps.error is None
    return [recorder.summarize(cpu)[0][0, EXPOSED_PEAK].item(), taps.recorder.summarize(cpu)[0][5, EXPOSED_PEAK].item()]


def test_ranks_agree_and_only_the_first_writes(tmp_path):
    watching = [LossScaleMonitor(), ActivationRangeMonitor(every_n_steps=4), Reporter(save_batch=True)]
    callbacks = [OpsPerStep(), *watching, Announces(INCIDENT), Reports(tmp_path)]
    options = {"strategy": "ddp_spawn", "devices": 2, "use_distributed_sampler": False}
    fit(LoudOnOneRank(loud(1)), callbacks, 7, precision="32-true", logger=TensorBoardLogger(tmp_path, "run"), **options)

    for rank in (0, 1):
        findings = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert findings["flagged"] == {"net.1": 0}
        assert findings["sharded"] == [rank + 1, 1]
        plain = findings["reductions"][3]
        assert findings["reductions"][3:] == [plain, plain + 2, plain, plain]
    (run,) = (tmp_path / "run").iterdir()
    assert len(list(run.glob("events*"))) == 1
    assert curve(run, board.WORST_HEADROOM)[4] == -2
    assert {file.name for file in (run / "amp_guard").iterdir()} == {
        "incidents.jsonl",
        "report.md",
        "batch-step1-rank0.pt",
        "batch-step1-rank1.pt",
    }
    assert len((run / "amp_guard" / "incidents.jsonl").read_text().splitlines()) == 1
