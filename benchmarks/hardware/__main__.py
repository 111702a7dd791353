"""Check the guard on this machine's GPU, and print one table to paste into a bug report.

Run `python -m benchmarks.hardware` in a clone. It installs and downloads nothing, and ends within twelve minutes.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.hardware import table

ROOT = Path(__file__).parents[2]
PACKAGES = {name: name for name in ("torch", "lightning", "torchmetrics", "tensorboard", "numpy", "pytest")}
PACKAGES |= {"PIL": "pillow", "sklearn": "scikit-learn"}
DEADLINES = {"machine": 0.1, "verdicts": 0.25, "tests": 0.5, "emulation": 0.5, "stacks": 0.8, "steps": 0.97}
"""The share of the time by which each part has to be over. One that is early leaves more to the next."""


class Part:
    """One job of worker.py in a process of its own, so that a lost GPU or a hang costs only the rest of that job."""

    def __init__(self, name: str, folder: Path, options: argparse.Namespace) -> None:
        self.name = name
        self._records, self._log = folder / f"{name}.jsonl", folder / f"{name}.log"
        self._records.touch()
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        kind = "standin" if options.stand_in else "cuda"
        command = [sys.executable, "-m", "benchmarks.hardware.worker", name, kind, options.size, str(self._records)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, stdout=log, stderr=log
            )

    def finish(self, deadline: float) -> table.Results:
        try:
            code = self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.stop()
            failure = "ran out of time"
        else:
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            failure = f"ended with code {code}: {last_words}" if code else None
        # What follows the last line break is empty, or a record that was cut off.
        records: list[dict[str, Any]] = list(map(json.loads, self._records.read_text().split("\n")[:-1]))
        return table.Results(records, failure)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def run_parts(options: argparse.Namespace, folder: Path) -> dict[str, table.Results]:
    start, parts, results = time.monotonic(), {}, {}
    try:
        for name, share in DEADLINES.items():
            print(f"{name} ...", file=sys.stderr, flush=True)
            # The emulation needs no GPU, so it runs beside the others. Only the timed steps have to run alone.
            for starting in {name, *["emulation"] * (name == "verdicts")} - parts.keys():
                parts[starting] = Part(starting, folder, options)
            results[name] = parts[name].finish(start + 60 * options.minutes * share)
            if name == "machine" and results[name].failure:
                sys.exit(f"Nothing was checked: the first look at the machine {results[name].failure}")
    finally:
        for part in parts.values():
            part.stop()
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hardware", description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="use the tests' stand-in device, which needs no GPU")
    parser.add_argument("--quick", dest="size", action="store_const", const="quick", default="full", help="a sample")
    parser.add_argument("--minutes", type=float, default=12, help="the time limit (default: %(default)s)")
    parser.add_argument("--logs", type=Path, help="a new folder in which to keep each part's output")
    options = parser.parse_args()
    if not 0 < options.minutes < 10_000:
        parser.error(f"--minutes must be a positive number below 10000, got {options.minutes}")
    if missing := [package for module, package in PACKAGES.items() if importlib.util.find_spec(module) is None]:
        parser.error(f"{sys.executable} lacks some packages. Run: pip install {' '.join(missing)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.logs or Path(scratch, "logs")).resolve()
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            parser.error(f"--logs needs a folder that it can create: {error}")
        results = run_parts(options, folder)
    rows = table.rows(results)
    print(table.markdown(rows))
    return int(any(row.sound is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
