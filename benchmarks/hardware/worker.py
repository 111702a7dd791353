"""Runs one part, and appends each result to a file as soon as it has it.

Each part imports what it needs by itself, so that one that cannot be imported leaves the others working.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[2]
DEVICE_TESTS = ROOT / "tests" / "device"
Emit = Callable[..., None]


def machine(kind: str, quick: bool, emit: Emit) -> None:
    device = "the stand-in, so times say nothing of a GPU"
    if kind == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"torch {torch.__version__} sees no GPU. To try this command without one, add --stand-in.")
        card = torch.cuda.get_device_properties(0)
        device = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}"
        device += f", CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    emit(name="Device", value=device)
    software = f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {version('lightning')}"
    emit(name="Software", value=f"{software}, {platform.system()}")
    if (ROOT / ".git").exists() and shutil.which("git"):
        git = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
        emit(name="Commit", value=git.stdout.strip() or "unknown")


def tests(kind: str, quick: bool, emit: Emit) -> None:
    target = DEVICE_TESTS / ("test_assumptions.py" if quick else "")
    _run_pytest([str(target), "--ignore", str(DEVICE_TESTS / "test_stacks.py"), "-m", kind], emit)


def stacks(kind: str, quick: bool, emit: Emit) -> None:
    _run_pytest([str(DEVICE_TESTS / "test_stacks.py"), "-m", kind, "-k", "own_layers" if quick else ""], emit)


def _run_pytest(arguments: list[str], emit: Emit) -> None:
    import pytest

    class Reporter:
        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                crash = getattr(report.longrepr, "reprcrash", None)
                error = crash.message if crash else report.longreprtext
                if isinstance(report.longrepr, tuple):  # A skip's file, line and reason.
                    error = report.longrepr[-1]
                emit(name=report.nodeid.rpartition("/")[2], outcome=report.outcome, error=error)

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed:
                emit(name=report.nodeid, outcome="failed", error=report.longreprtext.splitlines()[-1])

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Whatever else is installed must not change the outcome.
    flags = ["-p", "no:cacheprovider", "--tb=short", "--continue-on-collection-errors"]
    code = pytest.main([*arguments, *flags], [Reporter()])
    sys.exit(0 if code == pytest.ExitCode.TESTS_FAILED else int(code))


def emulation(kind: str, quick: bool, emit: Emit) -> None:
    from benchmarks.hardware.verdicts import judge_all

    torch.set_num_threads(min(4, torch.get_num_threads()))
    judge_all(lambda: {"accelerator": "cpu", "devices": 1}, quick, emit)


def verdicts(kind: str, quick: bool, emit: Emit) -> None:
    from benchmarks.hardware.verdicts import judge_all
    from tests.device.gpus import GPUS

    judge_all(GPUS[kind]().trainer_options, quick, emit)


def steps(kind: str, quick: bool, emit: Emit) -> None:
    from benchmarks.hardware.steps import time_all, time_the_wait
    from tests.device.gpus import GPUS

    gpu = GPUS[kind]()
    time_the_wait(gpu, quick, emit)
    time_all(gpu, quick, emit)


def main(part: str, kind: str, size: str, path: str) -> None:
    with open(path, "a") as file:
        run = {function.__name__: function for function in (machine, tests, stacks, emulation, verdicts, steps)}[part]
        run(kind, size == "quick", lambda **record: print(json.dumps(record), file=file, flush=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
