"""`python -m benchmarks.hardware`, with the stand-in for a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.hardware import table
from tests.device.gpus import Usage, count_events


def hardware(*flags, python=(), **environment):
    command = [sys.executable, *python, "-m", "benchmarks.hardware", *flags]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)


@pytest.mark.long
@pytest.mark.skipif(torch.__version__ < "2.10", reason="a device in Python needs torch 2.10")
def test_the_table(tmp_path):
    run = hardware("--stand-in", "--quick", "--logs", tmp_path / "logs")
    assert run.returncode == 0, run.stdout + run.stderr
    rows = {check: cells for check, *cells in (line[2:-2].split(" | ") for line in run.stdout.splitlines())}
    assert "stand-in" in rows["Device"][1]
    assert rows["GPU tests"][1].endswith(" passed")
    assert rows["fault: large inputs"] == ["emulated: overflow in stem (forward), promoted", "the same", "ok"]
    assert rows["example: half_lstm"][1:] == ["the same", "ok"]
    assert all("MiB" in rows[f"resnet, {kind} step"][1] for kind in ("healthy", "audited", "repaired"))
    assert rows["torchs_own_layers[standin]"][1:] == ["passed", "ok"]
    assert rows["transformer, fused Adam in bf16"][0].startswith("bf16-mixed: ")
    assert "passed" in (tmp_path / "logs" / "tests.log").read_text()


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        ([], {"CUDA_VISIBLE_DEVICES": ""}, "sees no GPU"),
        ([], {"python": ["-S"]}, "pip install torch lightning"),
        (["--minutes", "0.0001"], {}, "ran out of time"),
        (["--minutes", "nan"], {}, "must be a positive number"),
        (["--logs", "."], {}, "--logs needs a folder"),
    ],
)
def test_what_stops_it_is_named(flags, options, words):
    run = hardware(*flags, **options)
    assert run.returncode
    assert words in run.stderr
    assert "Traceback" not in run.stderr


def test_no_failure_is_lost_from_the_table():
    def verdicts(ended=True, **texts):
        return [{"name": name, "verdict": text, "ended": ended} for name, text in texts.items()]

    both_raise = verdicts(ended=False, raises="raised")
    results = {
        "machine": table.Results([], None),
        "tests": table.Results([{"name": "test_a", "outcome": "failed", "error": "a | b\n<c>"}], None),
        "emulation": table.Results(verdicts(agrees="x", differs="x", late="x") + both_raise, None),
        "verdicts": table.Results(verdicts(agrees="x", differs="y") + both_raise, "ran out of time"),
        "stacks": table.Results([{"name": "a.py::test_b", "outcome": "skipped", "error": "not installed"}], None),
        "steps": table.Results([], None),
    }
    rows = table.rows(results)
    assert [row.check for row in rows if row.sound] == ["agrees"]
    assert [row.check for row in rows if not row.sound] == [
        *("GPU tests", "test_a", "b", "differs", "late", "raises", "part verdicts")
    ]
    assert r"| test_a |  | a \| b &lt;c> | FAILED |" in table.markdown(rows).splitlines()


def test_a_profilers_trace_is_added_up():
    events = [
        {"cat": "kernel", "name": "vectorized_elementwise_kernel"},
        {"cat": "gpu_memcpy", "name": "Memcpy DtoH (Device -> Pinned)", "args": {"bytes": 4}},
        {"cat": "gpu_memcpy", "name": "Memcpy HtoD (Pageable -> Device)", "args": {"bytes": 64}},
        *({"cat": "cuda_runtime", "name": f"cuda{whom}Synchronize"} for whom in ("Stream", "Device")),
    ]
    count_events(events, usage := Usage())
    assert usage == Usage(launches=1, waits=1, bytes_to_host=4, bytes_to_device=64)
