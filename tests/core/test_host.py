"""The budget for host memory, read from files like those of Linux."""

import pytest
import torch

from lightning_amp_guard._utils import memory

GIB = 2**30
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def write(files):
        for name, text in {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {64 * 2**20} kB\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    for name in memory._RANKS_ON_NODE:
        monkeypatch.delenv(name, raising=False)
    return write


MACHINES = {
    "no container": (64, {"proc/self/cgroup": "0::/user\n", f"{V2}/user/memory.max": "max"}),
    "v2, with idle cache": (
        6,
        {
            "proc/self/cgroup": "0::/\n",
            f"{V2}/memory.max": 16 * GIB,
            f"{V2}/memory.current": 12 * GIB,
            f"{V2}/memory.stat": f"active_file 7\ninactive_file {2 * GIB}\n",
        },
    ),
    "v2, limited further out": (
        2,
        {
            "proc/self/cgroup": "0::/job/task\n",
            f"{V2}/job/task/memory.max": 32 * GIB,
            f"{V2}/job/memory.high": 8 * GIB,
            f"{V2}/job/memory.current": 6 * GIB,
        },
    ),
    "v1, under the host's path": (
        4,
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
            f"{V1}/memory.limit_in_bytes": 8 * GIB,
            f"{V1}/memory.usage_in_bytes": 5 * GIB,
            f"{V1}/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}\n",
        },
    ),
    "over its limit": (0, {"proc/self/cgroup": "0::/\n", f"{V2}/memory.high": GIB, f"{V2}/memory.current": 2 * GIB}),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_budget_is_a_share_of_what_the_container_has_left(machine, name):
    left, files = MACHINES[name]
    machine(files)
    assert memory.host_budget() == 0.4 * left * GIB


@pytest.mark.parametrize(("name", "value"), [("LOCAL_WORLD_SIZE", "4"), ("SLURM_STEP_TASKS_PER_NODE", "2(x16),4")])
def test_the_ranks_of_a_node_share_it(machine, monkeypatch, name, value):
    machine({})
    monkeypatch.setenv(name, value)
    assert memory.host_budget() == 0.4 * 16 * GIB


def test_copies_count_against_it_while_they_live(machine):
    machine({"proc/meminfo": "MemAvailable: 10 kB\n"})
    copy = memory.to_host(torch.ones(750))
    assert memory.host_budget() == 4096 - 3000
    assert memory.to_host(copy) is None
    del copy
    assert memory.host_budget() == 4096
