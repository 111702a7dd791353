"""Runs scenarios on gloo ranks: `python -m tests.distributed.launch FOLDER RANKS MODULE[:WORD] ...`.

A scenario is a function named `check_...` that all ranks run. Importing torch takes longer than most of them do, so
many share one launch. Each rank leaves its result in `FOLDER/<scenario>/rank<N>.txt`.
"""

import datetime
import faulthandler
import gc
import importlib
import logging
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

from tests.processes import python

SECONDS_FOR_A_SCENARIO = 90


def run(folder, module, *arguments, timeout=900):
    """Run a module as a script, and return its exit code and its output. Leaves no process behind."""
    environment = {"TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = ["-m", f"tests.distributed.{module}", folder, *arguments]
    result = python(*command, cwd=folder, environment=environment, timeout=timeout)
    return result.returncode, result.stderr + result.stdout


def be_strict_and_quiet():
    warnings.simplefilter("error")
    for category in ("lightning.fabric.utilities.warnings", "lightning_fabric.utilities.warnings"):
        warnings.simplefilter("ignore", importlib.import_module(category).PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec.*is deprecated")
    warnings.filterwarnings("ignore", ".?torch.distributed.*is deprecated")  # Lightning's own all_gather gives it.
    warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo reads it after a graph break.
    logging.disable(logging.WARNING)


def _rank(rank, size, folder, scenarios):
    import torch.distributed as dist

    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="0")
    timeout = datetime.timedelta(seconds=2 * SECONDS_FOR_A_SCENARIO)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=size, rank=rank)
    be_strict_and_quiet()
    failed = False
    for name, scenario in scenarios:
        faulthandler.dump_traceback_later(int(os.environ.get("HANG", SECONDS_FOR_A_SCENARIO)), exit=True)
        os.makedirs(f"{folder}/{name}", exist_ok=True)
        os.chdir(f"{folder}/{name}")
        start = time.perf_counter()
        try:
            scenario()
        except BaseException:
            failed, result = True, traceback.format_exc()
            print(f"FAILED {name} on rank {rank}\n{result}", flush=True)
        else:
            result = "passed"
            if rank == 0:
                print(f"passed {name} in {time.perf_counter() - start:.1f} s", flush=True)
        Path(folder, name, f"rank{rank}.txt").write_text(result)
        dist.barrier()
    os._exit(failed)


def scenarios_in(selection):
    module, _, word = selection.partition(":")
    functions = vars(importlib.import_module(f"tests.distributed.{module}"))
    return [(name, function) for name, function in functions.items() if name.startswith("check_") and word in name]


def main(folder, size, *selections):
    import multiprocessing

    import torch._dynamo  # noqa: F401  Optimizers import it, and here that is done once for all ranks.

    scenarios = [scenario for selection in selections for scenario in scenarios_in(selection)]
    assert scenarios
    gc.freeze()  # Or each rank would copy the whole heap by walking it.
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(rank, int(size), folder, scenarios)) for rank in range(int(size))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main(*sys.argv[1:])
