"""Run small faulty and healthy programs under each tool, and print what the tools noticed, named and cured."""

import argparse
import collections
import difflib
import importlib.util
import logging
import multiprocessing
import sys

import torch

from benchmarks.scoreboard import programs, runs, tables
from benchmarks.scoreboard.tools import TOOLS, Fp32


def main(arguments=None):
    options = parse(arguments)
    results = measure(list(dict.fromkeys(options.names or programs.NAMES)), options.device, options.processes)
    print(tables.by_tool(results))
    if options.by_program:
        print(f"\n{tables.by_program(results)}")


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.scoreboard", description=__doc__)
    parser.add_argument("names", nargs="*", help="files of benchmarks/scoreboard/programs, less .py (default: all)")
    parser.add_argument("--by-program", action="store_true", help="also print a table with each program's results")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="a CPU emulates CUDA (default: cpu)")
    parser.add_argument("--processes", type=int, default=2, help="how many runs at a time (default: 2)")
    options = parser.parse_args(arguments)
    for name in options.names:
        if name not in programs.NAMES:
            close = difflib.get_close_matches(name, programs.NAMES)
            hint = f"Did you mean {' or '.join(close)}?" if close else f"There are: {', '.join(programs.NAMES)}"
            parser.error(f"no program is called {name!r}. {hint}")
    if options.processes < 1:
        parser.error("--processes must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Leave out --device to emulate CUDA on the CPU")
    if not importlib.util.find_spec("transformers"):
        parser.error('DebugUnderflowOverflow needs transformers: pip install --editable ".[huggingface]"')
    return options


def measure(names, device, processes):
    """Return `results[program name][tool name]`."""
    jobs = [(name, tool, device) for name in names for tool in [Fp32(), *TOOLS]]
    results = collections.defaultdict(dict)
    # An index out of range ruins a process's CUDA context, so on a GPU each run gets a process of its own.
    with multiprocessing.get_context("spawn").Pool(processes, maxtasksperchild=1 if device == "cuda" else None) as pool:
        for (name, tool, _), run in zip(jobs, pool.imap(run_job, jobs), strict=True):
            if name not in results:
                print(f"{len(results) + 1}/{len(names)} {name}", file=sys.stderr)
            results[name][tool.name] = run
    return results


def run_job(job):
    name, tool, device = job
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    return runs.train(programs.load(name), tool, device)[0]
