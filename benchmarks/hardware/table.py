"""From the records of all parts to one table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

_WIDEST_CELL = 160


class Results(NamedTuple):
    records: list[dict[str, Any]]
    failure: str | None
    """Why the part stopped before its end."""


class Row(NamedTuple):
    check: str
    reference: str
    found: str
    sound: bool | None = None
    """None for what is only reported."""


def rows(results: dict[str, Results]) -> list[Row]:
    machine = [Row(record["name"], "", record["value"]) for record in results["machine"].records]
    tests = _tests(results["tests"].records)
    verdicts = _verdicts(results["emulation"].records, results["verdicts"].records)
    unfinished = [Row(f"part {name}", "", part.failure, False) for name, part in results.items() if part.failure]
    return [
        *machine,
        *tests,
        *map(_stack, results["stacks"].records),
        *verdicts,
        *map(_step, results["steps"].records),
        *unfinished,
    ]


def _tests(records: list[dict[str, Any]]) -> Iterator[Row]:
    counts = Counter(record["outcome"] for record in records)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none ran"
    yield Row("GPU tests", "", summary, counts["passed"] > 0 and not counts["failed"])
    yield from (Row(record["name"], "", record["error"], False) for record in records if record["outcome"] == "failed")


def _stack(record: dict[str, Any]) -> Row:
    sound = {"passed": True, "failed": False}.get(record["outcome"])
    return Row(record["name"].rpartition("::test_")[2], "", record["error"] or record["outcome"], sound)


def _verdicts(emulated: list[dict[str, Any]], real: list[dict[str, Any]]) -> Iterator[Row]:
    sides = [{record["name"]: record for record in records} for records in (emulated, real)]
    for name in sides[0] | sides[1]:
        reference, found = (side.get(name, {"verdict": "not reached", "ended": False}) for side in sides)
        same = reference == found and found["ended"]
        yield Row(name, f"emulated: {reference['verdict']}", "the same" if same else found["verdict"], same)


def _step(record: dict[str, Any]) -> Row:
    (stock_seconds, stock_bytes), (seconds, size) = record["stock"], record["guarded"]
    stock = f"{record.get('precision', '16-mixed')}: {1e3 * stock_seconds:.1f} ms, {stock_bytes / 2**20:.1f} MiB"
    time, memory = f"{seconds / stock_seconds:.2f}x", f"{size / stock_bytes:.2f}x"
    return Row(record["name"], stock, f"{1e3 * seconds:.1f} ms ({time}), {size / 2**20:.1f} MiB ({memory})")


def markdown(rows: list[Row]) -> str:
    marks = {True: "ok", False: "FAILED", None: ""}
    lines = [("Check", "Reference", "On the device", "Result"), ("---",) * 4]
    lines += [(*map(_cell, row[:3]), marks[row.sound]) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(text: str) -> str:
    return " ".join(text.split())[:_WIDEST_CELL].replace("|", r"\|").replace("<", "&lt;")
