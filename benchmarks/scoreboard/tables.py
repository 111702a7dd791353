"""Markdown tables of results. `results[program name][tool name]` is a `Run`, and fp32 is among the tools."""

from benchmarks.scoreboard import columns, programs
from benchmarks.scoreboard.tools import TOOLS, Fp32

WORDS = {
    columns.NOTICED: "noticed",
    columns.NAMED: "named",
    columns.LIKE_FP32: "like fp32",
    columns.FALSE_ALARMS: "false alarm",
    columns.OTHERS_NOTICED: "noticed",
}


def by_tool(results):
    rows = []
    for tool in TOOLS:
        verdicts = [verdict_on(name, runs, tool) for name, runs in results.items()]
        answers = ([verdict[column] for verdict in verdicts if column in verdict] for column in columns.COLUMNS)
        rows.append([tool.name, *(f"{sum(answer)} of {len(answer)}" for answer in answers)])
    return markdown(["Tool", *columns.COLUMNS], rows)


def by_program(results):
    rows = []
    for name, runs in results.items():
        row = [f"`{name}`", programs.load(name).KIND, ending(runs[Fp32.name])]
        for tool in TOOLS:
            words = [WORDS[column] for column, holds in verdict_on(name, runs, tool).items() if holds]
            row.append(", ".join([ending(runs[tool.name]), *words]))
        rows.append(row)
    return markdown(["Program", "Kind", Fp32.name, *(tool.name for tool in TOOLS)], rows)


def verdict_on(name, runs, tool):
    return columns.judge(programs.load(name), runs[tool.name], runs[Fp32.name])


def ending(run):
    """Return the exception, or the final losses."""
    validation = "" if run.val_loss is None else f" (validation {run.val_loss:.3g})"
    return run.error or f"{run.final_loss:.3g}{validation}"


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
