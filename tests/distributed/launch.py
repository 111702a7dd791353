"""Runs scenarios on gloo ranks: `python -m tests.distributed.launch FOLDER RANKS MODULE[:WORD] ...`.

A scenario is a function named `check_...` that all ranks run. Importing torch takes longer than most of them do, so
many share one launch. Each rank leaves its result in `FOLDER/<scenario>/rank<N>.txt`.
"""

import datetime
import faulthandler
import importlib
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS_FOR_A_SCENARIO = 90


def run(folder, module, *arguments, timeout=900):
    """Run a module as a script, and return its exit code and its output. Leaves no process behind."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-m", f"tests.distributed.{module}", str(folder), *arguments]
    log = Path(folder) / "output.txt"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        code = process.wait(timeout)
    except subprocess.TimeoutExpired:
        code = "timed out"
    finally:
        if process.poll() != 0:
            try:  # noqa: SIM105
                os.killpg(process.pid, signal.SIGKILL)
            except ProcessLookupError:
                pass
            process.wait()
    return code, log.read_text()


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
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(rank, int(size), folder, scenarios)) for rank in range(int(size))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main(*sys.argv[1:])
