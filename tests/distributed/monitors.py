"""Scenarios: the monitors in a stock run."""

import warnings
from pathlib import Path

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from lightning_amp_guard import ActivationRangeMonitor, LossScaleMonitor
from lightning_amp_guard._monitors import board
from lightning_amp_guard._monitors.hooks import RangeHooks
from lightning_amp_guard._monitors.recorder import EXPOSED_PEAK, RangeRecorder
from tests.callbacks.support import Model, Ops, OpsPerStep, Reporter, curve, fit, loud
from tests.callbacks.test_reporting import INCIDENT, Announces
from tests.distributed.support import gather, rank


class LoudOnOneRank(Model):
    def on_train_start(self):
        self.net[1].peak = 65504 * 4 if self.global_rank == 1 else 1


def check_a_dtensor_is_measured_by_its_shard_and_an_fsdp2_module_like_any_other():
    mesh, cpu = init_device_mesh("cpu", (2,)), torch.device("cpu")
    shards = DTensor.from_local(torch.full((3,), rank() + 1.0), mesh, [Shard(0)])
    recorder = RangeRecorder(1, [torch.float32])
    with Ops() as ops:
        recorder.record(0, shards)
    assert not any("reduce" in name or "gather" in name for name in ops.names)
    assert recorder.summarize(cpu)[0][0, EXPOSED_PEAK] == rank() + 1

    net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    for module in (*net, net):
        fully_shard(module, mesh=mesh)
    taps = RangeHooks(net, [torch.float32])
    net(torch.ones(2, 8)).sum().backward()
    taps.remove()
    assert taps.error is None
    assert taps.recorder.summarize(cpu)[0][5, EXPOSED_PEAK] == 1


def check_monitors_agree_and_only_the_first_rank_writes():
    ops, ranges = OpsPerStep(), ActivationRangeMonitor(every_n_steps=4)
    callbacks = [ops, LossScaleMonitor(), ranges, Reporter(save_batch=True), Announces(INCIDENT)]
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "amp-guard.*headroom")
        fit(LoudOnOneRank(loud(1)), callbacks, 7, precision="32-true", logger=TensorBoardLogger(".", "run"), **options)

    assert gather(ranges.flagged) == [{"net.1": 0}] * 2
    plain, *later = [step.count("allreduce_") for step in ops.steps[3:]]
    assert later == [plain + 2, plain, plain]
    (run,) = Path("run").iterdir()
    assert len(list(run.glob("events*"))) == 1
    assert curve(run, board.WORST_HEADROOM)[4] == -2
    assert {file.name for file in (run / "amp_guard").iterdir()} == {
        "incidents.jsonl",
        "report.md",
        "batch-step1-rank0.pt",
        "batch-step1-rank1.pt",
    }
    assert len((run / "amp_guard" / "incidents.jsonl").read_text().splitlines()) == 1
