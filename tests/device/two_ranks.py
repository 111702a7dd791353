"""A plain loop on two ranks that never sets the current GPU. The second has a fault. Pass a backend and a folder."""

import datetime
import sys

import torch
import torch.distributed as dist
from torch import nn

from lightning_amp_guard import AmpGuard


def train(rank, backend, folder):
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    dist.init_process_group(backend, f"file://{folder}/store", datetime.timedelta(seconds=60), world_size=2, rank=rank)
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)).to(device)
    model, optimizer = nn.parallel.DistributedDataParallel(layers), torch.optim.SGD(layers.parameters(), 0.01)
    with AmpGuard(model, init_scale=64.0, allow_bf16=False) as guard:
        for step, batch in enumerate(torch.randn(3, 16, 8, device=device)):
            inputs = batch * (1e5 if (step, rank) == (1, 1) else 1.0)
            assert guard.backward(lambda x: model(x).float().square().mean(), inputs, optimizer=optimizer).ok
            optimizer.step()
    assert list(guard.plan) == ["0"]
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, tuple(sys.argv[1:]), nprocs=2)
