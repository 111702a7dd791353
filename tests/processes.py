"""Runs Python in a new process without the seconds that importing torch and Lightning takes.

The process is forked from a server that has imported those two, but not the guard, and has run nothing. It ends
without finalizing the interpreter, so a test of what happens at exit needs `subprocess`.
"""

import contextlib
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
shares_the_server = pytest.mark.xdist_group("fork server")
"""For the tests that call `python`, since each worker that runs one starts a server."""


def python(*arguments, cwd=".", environment=None, timeout=900):
    """Run a script, `-m MODULE` or `-c CODE` on one thread, and return a `CompletedProcess` with its text.

    `environment` adds to this process's. A run that fails or times out leaves no process behind.
    """
    arguments = list(map(str, arguments))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | (environment or {})
    context = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload(["lightning", "torch._dynamo", "pytest"])
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "stdout"), Path(folder, "stderr")
        process = context.Process(target=_run, args=(arguments, os.path.abspath(cwd), environment, logs))
        process.start()
        try:
            process.join(timeout)
        finally:
            if (code := process.exitcode) != 0:
                _kill(process)
        texts = [log.read_text(encoding="utf-8") for log in logs]
    return subprocess.CompletedProcess(arguments, "timed out" if code is None else code, *texts)


def _kill(process):
    if os.name == "posix":
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _run(arguments, cwd, environment, logs):
    for descriptor, log in enumerate(logs, start=1):
        with log.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    if os.name == "posix":
        os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # It was read from the server's environment.

    import torch

    torch.set_num_threads(1)
    gc.freeze()
    first, *rest = arguments
    if first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")
